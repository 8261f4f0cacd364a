#include "device/plans/pause.h"

#include "device/plans/runner.h"
#include "device/state.h"

/* A pause takes trials for twice as long as it waited for batches, within these bounds. */
#define SHORTEST_PAUSE_NS (2 * NS_PER_MS)
#define LONGEST_PAUSE_NS (30 * NS_PER_MS)

/* Batches then get as long, up to this. */
#define LONGEST_TURN_NS (10 * NS_PER_MS)

/* A trial that takes longer holds up nothing any more. */
#define LONGEST_TRIAL_NS (200 * NS_PER_MS)

/* A loop that ends by a condition may go on for seconds, so an older one is not waited for. */
#define OLDEST_LOOP_NS (50 * NS_PER_MS)

static bool has_batches_to_await(const struct device *device)
{
    for (const struct stream *s = device->streams; s < device->streams + MAX_STREAMS; s++) {
        if (s->runner && (!s->runner->plan->program.loop_fault ||
                          device->now_ns - s->launched_ns < OLDEST_LOOP_NS))
            return true;
    }
    return device->ahead.runner != NULL;
}

static void open_pause(struct pause *p, uint64_t now_ns)
{
    p->is_open = true;
    p->opened_ns = now_ns;
    p->ends_ns = now_ns + min_size(max_size(2 * (now_ns - p->asked_ns), SHORTEST_PAUSE_NS),
                                   LONGEST_PAUSE_NS);
    p->asked_ns = 0;
}

bool pause_holds_batches(struct device *device)
{
    struct pause *p = &device->pause;
    const uint64_t now_ns = device->now_ns;
    if (p->is_open && now_ns >= (p->has_trial ? p->trial_ns + LONGEST_TRIAL_NS : p->ends_ns)) {
        p->is_open = false;
        p->next_ns = p->ends_ns + min_size(p->ends_ns - p->opened_ns, LONGEST_TURN_NS);
    }
    if (!p->waiter)
        return p->is_open;
    if (!p->is_open) {
        if (!p->asked_ns && now_ns < p->next_ns && device->open_requests > 0)
            return false;
        p->asked_ns = p->asked_ns ? p->asked_ns : now_ns;
        if (has_batches_to_await(device))
            return true;
        open_pause(p, now_ns);
    }
    p->has_trial = true;
    p->trial_ns = now_ns;
    sem_post(p->waiter);
    p->waiter = NULL;
    return true;
}

struct asking {
    struct device *device;
    sem_t granted;
};

static void ask(void *argument)
{
    struct asking *asking = argument;
    asking->device->pause.waiter = &asking->granted;
}

static void end_trial(void *argument)
{
    struct device *device = argument;
    device->pause.has_trial = false;
    device->pause.ends_ns = max_size(device->pause.ends_ns, device->now_ns);
}

static void hold_batches(void *device, bool holds)
{
    if (!holds) {
        device_call(device, end_trial, device);
        return;
    }
    struct asking asking = {device};
    sem_init(&asking.granted, 0, 0);
    device_call(device, ask, &asking);
    while (sem_wait(&asking.granted) != 0)
        continue;
    sem_destroy(&asking.granted);
}

static void call_device(void *device, void (*work)(void *argument), void *argument)
{
    device_call(device, work, argument);
}

struct device_call device_call_of(struct device *device)
{
    return (struct device_call){call_device, device, hold_batches};
}
