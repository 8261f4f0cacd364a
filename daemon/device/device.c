#include "device/device.h"

#include <errno.h>
#include <limits.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/clock.h"
#include "device/clients/lanes.h"
#include "device/idle_spin.h"
#include "device/plans/handles.h"
#include "device/state.h"
#include "proto/lane.h"

/* See struct scheduler. With two, one batch runs while the next is launched. */
#define EAGER_BATCHES 2

/* How long the thread goes on polling after its last work. */
#define SPIN_NS (300 * NS_PER_US)
#define SHORT_SPIN_NS (10 * NS_PER_US)

/* Waking a row helper takes about as long as its copies, so with cores to spare it polls from one
 * batch to the next. */
#define ROW_HELPER_SPIN_NS NS_PER_MS
#define ROOMY_CORES 8

/* Empty slabs go back after a sleep this long, so that a run of loads can reuse them. */
#define TRIM_AFTER_MS 200

/* A thread that never sleeps that long gives back those that stay empty for one to two of these. */
#define AGEING_INTERVAL_NS NS_PER_S

/* On the CPU, a long batch is only slow, so there is no default. */
#define GPU_BATCH_TIMEOUT_MS 30000

#define CORES_PER_WAKER 6
#define CORES_PER_ROW_HELPER 4 /* They look large rows up, and copy them. */
#define COPIERS 2              /* One for each direction of the bus. */

struct backend *device_backend(const struct device *device)
{
    return device->backend;
}

void device_post(struct device *device, struct task *task)
{
    mailbox_post(&device->mailbox, task);
    if (device->asleep && atomic_exchange(&device->asleep, false))
        eventfd_write(device->alarm, 1);
}

void device_post_to_loader(struct device *device, struct task *task)
{
    workers_post(device->loaders, task);
}

void device_post_to_pinner(struct device *device, struct task *task)
{
    workers_post(device->pinner, task);
}

/* A task that another thread waits for. */
struct device_work {
    struct task task;
    void (*work)(void *argument); /* May be NULL. */
    void *argument;
    sem_t done;
};

static void run_call(struct task *task)
{
    struct device_work *call = CONTAINER_OF(task, struct device_work, task);
    if (call->work)
        call->work(call->argument);
    sem_post(&call->done);
}

static void post_and_wait(struct device *device, void (*post)(struct device *, struct task *),
                          void (*work)(void *argument), void *argument)
{
    struct device_work call = {{.run = run_call}, work, argument};
    sem_init(&call.done, 0, 0);
    post(device, &call.task);
    while (sem_wait(&call.done) != 0)
        continue;
    sem_destroy(&call.done);
}

void device_call(struct device *device, void (*work)(void *argument), void *argument)
{
    post_and_wait(device, device_post, work, argument);
}

static void begin_draining(struct task *task)
{
    struct device *device = CONTAINER_OF(task, struct device, drain);
    device->draining = true;
    tunings_cancel(device, NULL);
    plan_groups_cancel(&device->groups);
    alloc_queue_dismiss_all(&device->alloc_queue, &device_stopping);
    device->drained = device->drain_asker;
}

void device_drain(struct device *device, struct task *drained)
{
    device->drain_asker = drained;
    device->drain.run = begin_draining;
    device_post(device, &device->drain);
}

void device_settle(struct device *device)
{
    post_and_wait(device, device_drain, NULL, NULL);
}

static void tend_memory(struct device *device)
{
    alloc_queue_serve(&device->alloc_queue, device->now_ns);
    if (device->now_ns >= device->ageing_ns && !device->lost) {
        pool_age(&device->pool);
        device->ageing_ns = device->now_ns + AGEING_INTERVAL_NS;
    }
}

/* Nobody looked for requests during a launch that blocked, and a slot does not say when it was
 * filled. So for their queue time, those that came meanwhile are taken to have come halfway. */
static void admit_latecomers(struct device *device)
{
    uint64_t launched_ns = device->now_ns;
    device->now_ns = clock_now_ns();
    device->unseen_ns = (device->now_ns - launched_ns) / 2;
    mailbox_run(&device->mailbox);
    lanes_poll(device);
    device->unseen_ns = 0;
}

/* One turn of everything. Returns whether there was anything to do. */
static bool take_turn(struct device *device)
{
    bool busy = streams_poll(device);
    lanes_publish(device);
    busy |= mailbox_run(&device->mailbox);
    busy |= lanes_poll(device);
    if (device->now_ns >= device->expiry_ns)
        requests_expire(device);
    /* A launch may take long, and refusals should not wait for it. */
    lanes_publish(device);
    busy |= streams_advance_copies(device);
    launch_ahead_tend(device);
    if (!pause_holds_batches(device))
        busy |= streams_launch(device);
    /* Nothing would wake the thread when a pause begins or ends. */
    busy |= device->open_requests > 0 && (device->pause.is_open || device->pause.waiter);
    if (device->backend->launch_blocks && device->running_batches > 0)
        admit_latecomers(device);
    lanes_publish(device);
    tend_memory(device);

    struct task *drained = device->drained;
    if (drained && device->open_requests == 0 && device->compiles == 0 && device->copies == 0 &&
        !device->ahead.runner) {
        device->drained = NULL;
        drained->run(drained);
    }
    return busy;
}

static void set_heartbeat(struct device *device, uint64_t now_ns)
{
    atomic_store_explicit(&device->stats->heartbeat_ns, now_ns, memory_order_relaxed);
}

/* For epoll_wait(), and rounded up. */
static int timeout_ms(uint64_t deadline_ns)
{
    if (deadline_ns == NEVER)
        return -1;
    return (int)min_size(clock_left_ns(deadline_ns) / NS_PER_MS + 1, INT_MAX);
}

/* A sleep ends up to a millisecond late, so the end of a batching delay is spun for. */
static uint64_t delay_alarm_ns(const struct device *device)
{
    uint64_t due_ns = scheduler_next_due_ns(&device->scheduler);
    return due_ns == NEVER ? NEVER : due_ns - NS_PER_MS;
}

static void wait_for_bells(struct device *device)
{
    struct epoll_event events[64];
    bool may_trim = !list_is_empty(&device->pool.empty_slabs) && !device->lost;
    uint64_t trim_ns = may_trim ? device->now_ns + TRIM_AFTER_MS * NS_PER_MS : NEVER;
    uint64_t wake_ns = min_size(trim_ns, min_size(device->expiry_ns, device->alloc_queue.wake_ns));
    wake_ns = min_size(wake_ns, delay_alarm_ns(device));
    set_heartbeat(device, 0);
    int count = epoll_wait(device->epoll, events, ARRAY_LEN(events), timeout_ms(wake_ns));
    uint64_t now_ns = clock_now_ns();
    set_heartbeat(device, now_ns);
    if (count == 0 && now_ns >= trim_ns)
        pool_trim(&device->pool);
    for (int i = 0; i < count; i++) {
        if (events[i].data.fd != device->alarm)
            bell_quiet(events[i].data.fd);
    }
}

static void sleep_until_work(struct device *device)
{
    device->asleep = true;
    lanes_set_asleep(device, true);
    if (mailbox_is_empty(&device->mailbox) && !lanes_poll(device))
        wait_for_bells(device);
    device->asleep = false;
    lanes_set_asleep(device, false);
}

static void serve(struct device *device)
{
    struct idle_spin spin = idle_spin_make(SPIN_NS, SHORT_SPIN_NS);
    uint64_t busy_ns = 0;
    bool busy = true, spins_idly = false;
    while (!device->stopping) {
        device->now_ns = clock_now_ns();
        if (busy) {
            busy_ns = device->now_ns;
            set_heartbeat(device, busy_ns);
        }
        busy = take_turn(device);
        if (busy && spins_idly)
            idle_spin_note_success(&spin);
        spins_idly = !busy && device->running_batches == 0;
        if (busy)
            continue;
        if (device->running_batches > 0 || device->ahead.runner ||
            device->now_ns - busy_ns < idle_spin_limit_ns(&spin) ||
            device->now_ns >= delay_alarm_ns(device)) {
            spin_pause();
        } else {
            sleep_until_work(device);
            idle_spin_note_sleep(&spin, clock_now_ns() - device->now_ns);
            spins_idly = false;
        }
    }
}

struct opening {
    struct device *device;
    gpud_status status;
    gpud_error *err;
    sem_t done;
};

static uint64_t batch_timeout_ns(const struct device *device)
{
    if (device->options.batch_timeout_ms)
        return device->options.batch_timeout_ms * NS_PER_MS;
    return strcmp(device->backend->kind, "cpu") == 0 ? NEVER : GPU_BATCH_TIMEOUT_MS * NS_PER_MS;
}

static uint64_t random_number(void)
{
    uint64_t number;
    return getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number ? number
                                                                             : clock_now_ns();
}

static void init_memory(struct device *device)
{
    const struct device_options *options = &device->options;
    size_t limit_bytes = options->memory_limit_bytes, reserve_bytes = limit_bytes / 8;
    if (!limit_bytes) {
        limit_bytes = device->backend->memory_bytes;
        /* The CPU's memory is the host's, and the kernel kills a process that takes it all. */
        reserve_bytes = limit_bytes / (strcmp(device->backend->kind, "cpu") == 0 ? 2 : 8);
    }
    pool_init(&device->pool, device->backend, device->stats, limit_bytes,
              options->plan_reserve_bytes ? options->plan_reserve_bytes : reserve_bytes);
    size_t quota_bytes = options->client_memory_limit_bytes;
    alloc_queue_init(&device->alloc_queue, &device->pool, quota_bytes ? quota_bytes : SIZE_MAX);
    device->alloc_queue.make_room = tensor_room_make;

    /* Handles count from a random place, so that they are not those of another daemon. */
    device->last_tensor = random_number() / 2;
}

static void *run_device(void *argument)
{
    struct opening *opening = argument;
    struct device *device = opening->device;
    const struct device_options *options = &device->options;
    gpud_status status = options->open_backend(&options->backend, &device->backend, opening->err);
    if (status == GPUD_OK) {
        scheduler_init(&device->scheduler, EAGER_BATCHES, device->backend->streams);
        if (core_count() > CRAMPED_CORES)
            launch_ahead_init(&device->ahead, device->backend->gate_wait_ns);
        device->batch_timeout_ns = batch_timeout_ns(device);
        init_memory(device);
    }
    opening->status = status;
    sem_post(&opening->done);
    if (status == GPUD_OK) {
        serve(device);
        pool_trim(&device->pool);
        device->backend->ops->close(device->backend);
    }
    return NULL;
}

static gpud_status start_device_thread(struct device *device, gpud_error *err)
{
    struct opening opening = {device, .err = err};
    sem_init(&opening.done, 0, 0);
    gpud_status status = thread_start(&device->thread, "gpud-device", run_device, &opening, err);
    if (status == GPUD_OK) {
        while (sem_wait(&opening.done) != 0)
            continue;
        status = opening.status;
        if (status != GPUD_OK)
            pthread_join(device->thread, NULL);
    }
    sem_destroy(&opening.done);
    return status;
}

static gpud_status open_alarm(struct device *device, gpud_error *err)
{
    device->epoll = epoll_create1(EPOLL_CLOEXEC);
    device->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* It is edge-triggered, so each write is an event and the count need never be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = device->alarm};
    if (device->epoll < 0 || device->alarm < 0 ||
        epoll_ctl(device->epoll, EPOLL_CTL_ADD, device->alarm, &event) != 0)
        return error_set(err, GPUD_INTERNAL, "cannot open descriptors for the device thread: %s",
                         strerror(errno));
    return GPUD_OK;
}

static void init_device(struct device *device, const struct device_options *options,
                        struct stats *stats)
{
    memset(device, 0, sizeof *device);
    device->options = *options;
    device->stats = stats;
    device->pinned_limit_bytes = host_memory_bytes() / 2;
    if (!options->client_pinned_limit_bytes)
        device->options.client_pinned_limit_bytes = device->pinned_limit_bytes / 2;
    pthread_mutex_init(&device->staging_lock, NULL);
    list_init(&device->stagings);
    list_init(&device->arenas);
    list_init(&device->groups.all);
    list_init(&device->lanes);
    list_init(&device->answered_lanes);
    list_init(&device->requests);
    list_init(&device->arriving);
    device->expiry_ns = NEVER;
    device->seed = random_number();
}

/* In this order, since loaders and wakers may leave work for the pinner. */
static void stop_workers(struct device *device)
{
    plan_cache_stop(&device->plans);
    workers_stop(device->loaders);
    workers_stop(device->groups.preparer);
    workers_stop(device->copiers);
    workers_stop(device->row_helpers);
    workers_stop(device->wakers);
    workers_stop(device->pinner);
}

static void free_device(struct device *device)
{
    if (device->epoll >= 0)
        close(device->epoll);
    if (device->alarm >= 0)
        close(device->alarm);
    pthread_mutex_destroy(&device->staging_lock);
    free(device->handles);
    free(device);
}

gpud_status device_start(const struct device_options *options, struct stats *stats,
                         struct device **out, gpud_error *err)
{
    struct device *device = aligned_alloc(CACHE_LINE, sizeof *device);
    if (!device)
        return error_no_memory(err);
    init_device(device, options, stats);
    int cores = core_count();
    gpud_status status = open_alarm(device, err);
    device->handles = calloc(MAX_HANDLES, sizeof *device->handles);
    if (status == GPUD_OK && !device->handles)
        status = error_no_memory(err);
    if (status == GPUD_OK)
        status = workers_start("gpud-loader", cores, &device->loaders, err);
    if (status == GPUD_OK)
        status = plan_cache_start(&device->plans, options, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-mixer", 1, &device->groups.preparer, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-pinner", 1, &device->pinner, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-waker", (int)min_i64(1 + cores / CORES_PER_WAKER, 4),
                               &device->wakers, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-copier", COPIERS, &device->copiers, err);
    if (status == GPUD_OK)
        status = workers_start("gpud-rows", (int)min_i64(1 + cores / CORES_PER_ROW_HELPER, 6),
                               &device->row_helpers, err);
    if (status == GPUD_OK && cores >= ROOMY_CORES)
        workers_spin(device->row_helpers, ROW_HELPER_SPIN_NS);
    if (status == GPUD_OK)
        status = start_device_thread(device, err);
    if (status != GPUD_OK) {
        stop_workers(device);
        free_device(device);
        return status;
    }
    *out = device;
    return GPUD_OK;
}

static void stop_serving(void *argument)
{
    struct device *device = argument;
    device->stopping = true;
}

void device_stop(struct device *device)
{
    if (!device)
        return;
    device_settle(device);
    stop_workers(device);
    device_call(device, stop_serving, device);
    pthread_join(device->thread, NULL);
    free_device(device);
}
