#include "lib/transport/client_slot.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "lib/memory/scratch.h"
#include "lib/transport/link.h"
#include "proto/memfd.h"

/* Sleeping adds about 7 us to a call, so a caller spins if the host has a core to spare for it. */
#define SPIN_NS NS_PER_MS
#define CRAMPED_SPIN_NS (3 * NS_PER_US)
#define SPINS_PER_CLOCK_READ 32

/* A daemon that has just been woken may be waiting for this very core. */
#define WAKING_SPIN_NS (150 * NS_PER_US)

#define ALL_TAKEN UINT64_MAX

/* The client slot that this thread had last, whose memory is likely to be in its cache. */
static _Thread_local size_t favourite;

void client_slots_init(struct link *link)
{
    int cores = core_count();
    link->spin_ns = cores > CRAMPED_CORES ? SPIN_NS : CRAMPED_SPIN_NS;
    link->max_spinners = (size_t)cores / 2;
    list_init(&link->spare_scratch);
}

void client_slots_add_lane(struct link *link, int memfd)
{
    if (link->lane_count == MAX_LANES || memfd < 0)
        return;
    struct client_lane *lane = &link->lanes[link->lane_count];
    struct client_slot *client_slots = aligned_alloc(CACHE_LINE, LANE_SLOTS * sizeof *client_slots);
    void *memory;
    if (!client_slots || memfd_map(memfd, sizeof *lane->shared, &memory, NULL) != GPUD_OK) {
        free(client_slots);
        return;
    }
    madvise(memory, sizeof *lane->shared, MADV_DONTFORK);
    lane->shared = memory;
    lane->client_slots = client_slots;
    for (size_t i = 0; i < LANE_SLOTS; i++)
        client_slots[i] = (struct client_slot){link, lane, &lane->shared->slots[i], i};
    link->lane_count++;
}

static struct client_slot *take_in_lane(struct client_lane *lane, size_t wanted)
{
    for (uint64_t bit = slot_bit(wanted); atomic_fetch_or(&lane->taken, bit) & bit;) {
        uint64_t vacant = ~atomic_load_explicit(&lane->taken, memory_order_relaxed);
        if (!vacant)
            return NULL;
        wanted = take_lowest_bit(&vacant);
        bit = slot_bit(wanted);
    }
    return &lane->client_slots[wanted];
}

static struct client_slot *take_any(struct link *link, size_t lane_count)
{
    size_t lane = favourite / LANE_SLOTS;
    for (size_t tried = 0; tried < lane_count; tried++, lane++) {
        lane = lane < lane_count ? lane : 0;
        struct client_slot *client_slot = take_in_lane(&link->lanes[lane], favourite % LANE_SLOTS);
        if (client_slot) {
            favourite = lane * LANE_SLOTS + client_slot->index;
            return client_slot;
        }
    }
    return NULL;
}

static gpud_status ask_for_lane(struct link *link, uint64_t deadline_ns, gpud_error *err)
{
    size_t before = link->lane_count;
    Gpud__OpenLane open_lane = GPUD__OPEN_LANE__INIT;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_OPEN_LANE;
    request.open_lane = &open_lane;
    struct pending answer;
    gpud_status status = link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, err);
    pending_free(&answer);
    if (status == GPUD_OK && link->lane_count == before)
        return error_set(err, GPUD_NO_MEMORY, "cannot map a lane: out of memory or descriptors");
    return status;
}

gpud_status client_slot_take(struct link *link, uint64_t deadline_ns, struct client_slot **out,
                             gpud_error *err)
{
    for (;;) {
        size_t lane_count = link->lane_count;
        *out = take_any(link, lane_count);
        if (*out)
            return GPUD_OK;
        if (link->dead)
            return link_failure(link, GPUD_UNAVAILABLE, err);
        if (lane_count == MAX_LANES)
            return error_set(err, GPUD_BUSY, "this client has %d calls open, which is the limit",
                             MAX_LANES * LANE_SLOTS);
        gpud_status status = lock_by(&link->setup_lock, deadline_ns, link->interrupt, err);
        if (status != GPUD_OK)
            return status;
        if (link->lane_count == lane_count)
            status = ask_for_lane(link, deadline_ns, err);
        pthread_mutex_unlock(&link->setup_lock);
        if (status != GPUD_OK)
            return status;
    }
}

static void vacate(struct client_slot *client_slot)
{
    atomic_fetch_and(&client_slot->lane->taken, ~slot_bit(client_slot->index));
}

void client_slot_release(struct client_slot *client_slot)
{
    if (!client_slot)
        return;
    if (client_slot->borrowed) {
        pthread_mutex_lock(&client_slot->link->lock);
        scratch_set_aside(client_slot);
        pthread_mutex_unlock(&client_slot->link->lock);
    }
    vacate(client_slot);
}

void client_slot_reclaim(struct client_slot *client_slot)
{
    if (!client_slot->abandoned)
        return;
    client_slot->abandoned = false;
    if (client_slot->borrowed)
        scratch_set_aside(client_slot);
    vacate(client_slot);
}

/* The slot's last answer says how many callers the daemon has, in all processes. */
static bool should_spin(const struct client_slot *client_slot)
{
    uint64_t taken = atomic_load_explicit(&client_slot->lane->taken, memory_order_relaxed);
    size_t callers =
        max_size((size_t)__builtin_popcountll(taken), client_slot->shared->recent_concurrency);
    return callers <= client_slot->link->max_spinners;
}

/* Returns whether the answer came. */
static bool spin(const struct client_slot *client_slot, uint64_t spin_ns, uint64_t deadline_ns)
{
    uint64_t until_ns = min_size(clock_now_ns() + spin_ns, deadline_ns);
    do {
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            if (client_slot->shared->state == SLOT_DONE)
                return true;
            spin_pause();
        }
    } while (clock_now_ns() < until_ns);
    return false;
}

/* Returns false if the answer has come. */
static bool change_state(struct slot *slot, enum slot_state state)
{
    for (uint32_t seen = slot->state; seen != SLOT_DONE;) {
        if (seen == state || atomic_compare_exchange_weak(&slot->state, &seen, state))
            return true;
    }
    return false;
}

static bool abandon(struct client_slot *client_slot)
{
    struct link *link = client_slot->link;
    pthread_mutex_lock(&link->lock);
    bool abandoned = client_slot->abandoned =
        !link->dead && change_state(client_slot->shared, SLOT_WATCHED);
    pthread_mutex_unlock(&link->lock);
    return abandoned;
}

static gpud_status await_answer(struct client_slot **client_slot, uint64_t spin_ns,
                                uint64_t deadline_ns, gpud_error *err)
{
    struct link *link = (*client_slot)->link;
    struct lane *lane = (*client_slot)->lane->shared;
    size_t index = (*client_slot)->index;
    if (spin_ns > 0 && spin(*client_slot, spin_ns, deadline_ns))
        return GPUD_OK;

    uint64_t ask_ns = interrupt_due_ns(link->interrupt);
    /* The reader sets `dead` and then wakes the sleepers, so either this thread sees `dead` or the
     * reader sees it sleeping. */
    while (change_state(&lane->slots[index], SLOT_SLEEPING)) {
        if (link->dead && lane->slots[index].state != SLOT_DONE)
            return link_failure(link, GPUD_UNAVAILABLE, err);
        if (clock_left_ns(deadline_ns) > 0) {
            if (interrupt_is_asked(link->interrupt, &ask_ns))
                deadline_ns = 0;
            lane_sleep(lane, index, min_size(deadline_ns, ask_ns));
        } else if (abandon(*client_slot)) {
            *client_slot = NULL;
            return link_failure(link, GPUD_TIMEOUT, err);
        }
    }
    return GPUD_OK;
}

gpud_status client_slot_call(struct client_slot **client_slot, uint64_t deadline_ns,
                             gpud_error *err)
{
    const struct client_slot *own = *client_slot;
    uint64_t spin_ns = should_spin(own) ? own->link->spin_ns : 0;
    if (lane_submit(own->lane->shared, own->index, spin_ns ? SLOT_SPINNING : SLOT_SLEEPING,
                    own->link->bell))
        spin_ns = min_size(spin_ns, WAKING_SPIN_NS);
    return await_answer(client_slot, spin_ns, deadline_ns, err);
}

gpud_status client_slot_await(struct client_slot **client_slot, uint64_t deadline_ns,
                              gpud_error *err)
{
    return await_answer(client_slot, (*client_slot)->link->spin_ns, deadline_ns, err);
}

void client_slots_evacuate(struct link *link)
{
    for (size_t i = 0; i < link->lane_count; i++) {
        struct client_lane *lane = &link->lanes[i];
        for (size_t index = 0; index < LANE_SLOTS; index++) {
            client_slot_reclaim(&lane->client_slots[index]);
            lane_rouse(lane->shared, index);
        }
    }
}

bool client_slots_retire(struct link *link)
{
    bool all = true;
    for (size_t i = 0; i < link->lane_count; i++) {
        struct client_lane *lane = &link->lanes[i];
        uint64_t none = 0;
        if (!lane->shared)
            continue;
        if (!atomic_compare_exchange_strong(&lane->taken, &none, ALL_TAKEN)) {
            all = false;
            continue;
        }
        for (size_t index = 0; index < LANE_SLOTS; index++)
            scratch_free(lane->client_slots[index].kept);
        munmap(lane->shared, sizeof *lane->shared);
        free(lane->client_slots);
        lane->shared = NULL;
    }
    for (struct list *item; all && (item = list_pop(&link->spare_scratch));)
        scratch_free(CONTAINER_OF(item, struct scratch, in_link));
    return all;
}
