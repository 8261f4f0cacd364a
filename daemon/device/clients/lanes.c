#include "device/clients/lanes.h"

#include <stdlib.h>

#include "device/clients/slot_request.h"
#include "device/memory/pinned.h"
#include "device/state.h"

/* Waking a helper thread costs as much as waking a caller, so the device thread wakes the callers
 * of this many lanes itself. */
#define LANES_WOKEN_DIRECTLY 2

/* Of a slot's cache lines, those that a small call uses. */
#define SLOT_HOT_BYTES (6 * CACHE_LINE)

struct served_lane {
    struct list in_device, in_client, in_answered;
    struct lane *shared;
    uint64_t heard;    /* The doorbell, as of the requests that were taken. */
    uint64_t open;     /* Slots that were taken, and whose answers are not yet published. */
    uint64_t answered; /* Those of them whose answers are written. */
    struct device_client *client;
    struct span memory;

    /* Shared with the wakers. */
    struct task wake;
    atomic_bool wake_is_posted, bell_is_due;

    struct slot_request requests[LANE_SLOTS];
};

static void tell_callers(struct served_lane *lane)
{
    if (atomic_exchange(&lane->bell_is_due, false))
        bell_ring(lane->client->bell);
    lane_wake(lane->shared, 1);
    device_client_drop(lane->client);
}

static void wake_from_waker(struct task *task)
{
    struct served_lane *lane = CONTAINER_OF(task, struct served_lane, wake);
    lane->wake_is_posted = false;
    tell_callers(lane);
}

static void note_answer(struct slot_request *request)
{
    struct served_lane *lane = CONTAINER_OF(request - request->index, struct served_lane, requests);
    if (!lane->answered) {
        device_client_hold(lane->client);
        list_append(&lane->client->device->answered_lanes, &lane->in_answered);
    }
    lane->answered |= slot_bit(request->index);
}

static void free_lane(struct served_lane *lane)
{
    for (size_t i = 0; i < LANE_SLOTS; i++)
        request_free(&lane->requests[i].request);
    pinned_disown(lane->client, lane->memory);
    free(lane);
}

static void start_polling(void *argument)
{
    struct served_lane *lane = argument;
    list_init(&lane->in_device);
    list_append(&lane->client->lanes, &lane->in_client);
    if (!lane->client->left)
        list_append(&lane->client->device->lanes, &lane->in_device);
}

gpud_status lanes_add(struct device_client *client, int *memfd, gpud_error *err)
{
    if (client->lane_count == MAX_LANES)
        return error_set(err, GPUD_BUSY, "this client has %d lanes, which is the limit", MAX_LANES);
    struct served_lane *lane = calloc(1, sizeof *lane);
    if (!lane)
        return error_no_memory(err);
    lane->client = client;
    lane->wake.run = wake_from_waker;
    gpud_status status = pinned_share(client, sizeof(struct lane), &lane->memory, memfd, err);
    if (status != GPUD_OK) {
        free_lane(lane);
        return status;
    }
    lane->shared = (struct lane *)lane->memory.host;
    for (size_t i = 0; i < LANE_SLOTS; i++)
        slot_request_init(&lane->requests[i], &lane->memory, i, note_answer);
    client->lane_count++;
    device_call(client->device, start_polling, lane);
    return GPUD_OK;
}

void lanes_free(struct device_client *client)
{
    LIST_EACH (link, &client->lanes)
        free_lane(CONTAINER_OF(link, struct served_lane, in_client));
}

void lanes_stop_polling(struct device_client *client)
{
    LIST_EACH (link, &client->lanes)
        list_remove(&CONTAINER_OF(link, struct served_lane, in_client)->in_device);
}

static void take_requests(struct served_lane *lane, uint64_t rung)
{
    lane->heard ^= rung;
    lane->open |= rung;
    /* The slots were written by other cores. Fetched together, they cost about one miss. */
    for (uint64_t left = rung; left;) {
        const char *slot = (const char *)&lane->shared->slots[take_lowest_bit(&left)];
        for (size_t offset = 0; offset < SLOT_HOT_BYTES; offset += CACHE_LINE)
            __builtin_prefetch(slot + offset);
    }
    while (rung) {
        struct slot_request *request = &lane->requests[take_lowest_bit(&rung)];
        if (slot_request_read(request, lane->client))
            request_admit(&request->request);
    }
}

/* The state says whether the slot still holds the call that the bit was set for. */
static void cancel_requests(struct served_lane *lane, uint64_t unwanted)
{
    for (unwanted &= lane->open & ~lane->answered; unwanted;) {
        size_t index = take_lowest_bit(&unwanted);
        if (lane->shared->slots[index].state == SLOT_UNWANTED)
            request_fail(&lane->requests[index].request, &request_cancelled);
    }
}

bool lanes_poll(struct device *device)
{
    bool any = false;
    LIST_EACH (link, &device->lanes) {
        struct served_lane *lane = CONTAINER_OF(link, struct served_lane, in_device);
        /* Cancellations are read before the doorbell, so that each call that they name has been
         * taken by the time they are applied. */
        uint64_t unwanted =
            lane->shared->unwanted ? atomic_exchange(&lane->shared->unwanted, 0) : 0;
        uint64_t rung = (atomic_load(&lane->shared->doorbell) ^ lane->heard) & ~lane->open;
        if (rung)
            take_requests(lane, rung);
        if (unwanted)
            cancel_requests(lane, unwanted);
        any |= rung || unwanted;
    }
    return arrivals_poll(device) || any;
}

/* Returns whether any of the callers must be told by a system call. */
static bool publish(struct served_lane *lane)
{
    uint64_t sleepers = 0, ended = 0;
    lane->open &= ~lane->answered;
    while (lane->answered) {
        size_t index = take_lowest_bit(&lane->answered);
        uint32_t before = atomic_exchange(&lane->shared->slots[index].state, SLOT_DONE);
        sleepers |= before == SLOT_SLEEPING ? slot_bit(index) : 0;
        ended |= before == SLOT_WATCHED || before == SLOT_UNWANTED ? slot_bit(index) : 0;
    }
    if (sleepers)
        atomic_fetch_or(&lane->shared->sleepers, sleepers);
    bool ring = ended && atomic_fetch_or(&lane->shared->ended, ended) == 0;
    if (ring)
        lane->bell_is_due = true;
    return sleepers || ring;
}

void lanes_publish(struct device *device)
{
    size_t count = 0;
    LIST_EACH (link, &device->answered_lanes) {
        struct served_lane *lane = CONTAINER_OF(link, struct served_lane, in_answered);
        if (publish(lane)) {
            count++;
        } else {
            list_remove(link);
            device_client_drop(lane->client);
        }
    }
    for (struct list *link; (link = list_pop(&device->answered_lanes));) {
        struct served_lane *lane = CONTAINER_OF(link, struct served_lane, in_answered);
        if (count <= LANES_WOKEN_DIRECTLY)
            tell_callers(lane);
        else if (!atomic_exchange(&lane->wake_is_posted, true))
            workers_post(device->wakers, &lane->wake);
        else
            device_client_drop(lane->client);
    }
}

void lanes_set_asleep(struct device *device, bool asleep)
{
    LIST_EACH (link, &device->lanes)
        atomic_store(&CONTAINER_OF(link, struct served_lane, in_device)->shared->asleep, asleep);
}
