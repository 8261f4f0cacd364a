#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/clock.h"
#include "device/clients/lanes.h"
#include "proto/lane.h"
#include "proto/memfd.h"
#include "proto/row_hash.h"
#include "rig.h"

#define LANES 4
#define DATA_AT 256 /* In a slot's bytes. */
#define ROOM_AT 512
#define REGION_BYTES (64 * KIB)

/* The client's side of the rig's first client. */
static struct lane *lanes[LANES];
static int bell;

static int start(void **state)
{
    rig_start(state);
    assert_int_equal(device_client_open_bell(rig.clients[0], &bell, NULL), GPUD_OK);
    for (size_t i = 0; i < LANES; i++) {
        int memfd;
        assert_int_equal(lanes_add(rig.clients[0], &memfd, NULL), GPUD_OK);
        assert_int_equal(memfd_map(memfd, sizeof(struct lane), (void **)&lanes[i], NULL), GPUD_OK);
        assert_int_equal(ftruncate(memfd, 0), -1);
        close(memfd);
    }
    return 0;
}

static int stop(void **state)
{
    for (size_t i = 0; i < LANES; i++)
        munmap(lanes[i], sizeof(struct lane));
    close(bell);
    return rig_stop(state);
}

/* One row, which starts with `first`. */
static struct slot *fill(struct lane *lane, size_t index, float first)
{
    struct slot *slot = &lane->slots[index];
    size_t base = (size_t)(slot->bytes - (char *)lane);
    slot->call = (struct slot_call){DOUBLER, 1, 1, .room_offset = base + ROOM_AT, .room_bytes = 64};
    slot->tensors[0] = (struct slot_tensor){
        REGION_LANE, .dtype = GPUD_FLOAT32, .rank = 2, base + DATA_AT, ROW_BYTES, {1, WIDTH}};
    slot->tensors[1] = (struct slot_tensor){REGION_ROOM, .bytes = UINT64_MAX};
    memcpy(slot->bytes + DATA_AT, (float[WIDTH]){first, 1, 2, 3}, ROW_BYTES);
    return slot;
}

static bool is_doubled(const struct slot *slot, float first)
{
    float row[WIDTH];
    memcpy(row, slot->bytes + ROOM_AT, sizeof row);
    return slot->status == GPUD_OK && row[0] == 2 * first && row[3] == 6;
}

static void submit(struct lane *lane, size_t index)
{
    lane_submit(lane, index, SLOT_SLEEPING, bell);
}

/* With no deadline, so that a lost wake hangs the test. */
static unsigned await_answer(struct lane *lane, size_t index)
{
    while (lane->slots[index].state != SLOT_DONE)
        lane_sleep(lane, index, NEVER);
    return lane->slots[index].status;
}

static unsigned call(size_t index)
{
    submit(lanes[0], index);
    return await_answer(lanes[0], index);
}

static void expect_good_call(void)
{
    struct slot *slot = fill(lanes[0], 0, 21);
    assert_int_equal(call(0), GPUD_OK);
    assert_true(is_doubled(slot, 21));
}

static void a_warm_call_runs_where_it_lies_and_allocates_nothing(void **state)
{
    expect_good_call();
    const struct slot *slot = &lanes[0]->slots[0];
    assert_true(slot->version == 7 && slot->tensors[1].rank == 2 &&
                slot->tensors[1].shape[1] == WIDTH && slot->tensors[1].bytes == ROW_BYTES);
    assert_int_equal(gpu.last_output - gpu.last_input, ROOM_AT - DATA_AT);

    long allocations = gpu.allocations;
    for (int i = 0; i < 100; i++)
        expect_good_call();
    assert_int_equal(gpu.allocations, allocations);
}

static void a_sleeping_device_thread_is_woken_by_the_bell(void **state)
{
    for (int i = 0; i < 20; i++) {
        AWAIT(lanes[0]->asleep && rig.stats.heartbeat_ns == 0);
        expect_good_call();
    }
}

static void a_watched_slot_rings_the_clients_bell(void **state)
{
    struct slot *slot = fill(lanes[1], 9, 4);
    lane_submit(lanes[1], 9, SLOT_WATCHED, bell);
    assert_int_equal(poll(&(struct pollfd){bell, POLLIN}, 1, -1), 1);
    assert_int_equal(lanes[1]->ended, slot_bit(9));
    assert_true(slot->state == SLOT_DONE && is_doubled(slot, 4));
}

static void too_little_room_is_answered_with_the_size_before_running(void **state)
{
    struct slot *slot = fill(lanes[0], 0, 1);
    slot->call.room_bytes = 63;
    assert_int_equal(call(0), ANSWER_NEEDS_ROOM);
    assert_int_equal(slot->needed_bytes, 64);
    assert_int_equal(gpu.launches, 0);
    assert_int_equal(rig.model_stats[0].requests[GPUD_INVALID], 0);
}

#define FIELD(name) offsetof(struct slot, name), sizeof((struct slot *)0)->name

static void a_malformed_slot_gets_an_error_and_the_lane_goes_on(void **state)
{
    static const struct {
        size_t offset, bytes;
        uint64_t value;
        const char *error; /* NULL if it is valid. */
    } cases[] = {
        {FIELD(call.model), 0, "no model has the handle 0"},
        {FIELD(call.model), MODEL_COUNT + 1, "no model has the handle 4"},
        {FIELD(call.input_count), 2, "expected 1 inputs, got 2"},
        {FIELD(call.output_count), UINT16_MAX, "up to 32 tensors"},
        {FIELD(call.flags), 0x100, "known flags"},
        {FIELD(call.flags), SLOT_ALLOC_TENSOR | SLOT_SEEDED, "known flags"},
        {FIELD(call.flags), SLOT_RETRIED},
        {FIELD(call.flags), SLOT_HASHED},
        {FIELD(call.priority), 1},
        {FIELD(call.priority), 2, "priority from -1 to 1, got 2"},
        {FIELD(call.room_region), REGION_DEVICE, "no region"},
        {FIELD(tensors[0].region), REGION_DEVICE, "no device tensor 0"},
        {FIELD(tensors[1].region), REGION_DEVICE, "no device tensor 0"},
        {FIELD(call.room_region), 5, "no region 5"},
        {FIELD(call.room_region), REGION_ROOM, "no region"},
        {FIELD(call.room_bytes), UINT64_MAX, "do not fit"},
        {FIELD(call.timeout_us), UINT64_MAX},
        {FIELD(tensors[0].region), REGION_ROOM, "no region"},
        {FIELD(tensors[0].offset), sizeof(struct lane) - ROW_BYTES},
        {FIELD(tensors[0].offset), sizeof(struct lane) - ROW_BYTES - 3},
        {FIELD(tensors[0].offset), sizeof(struct lane) - ROW_BYTES + 1, "do not fit"},
        {FIELD(tensors[0].offset), UINT64_MAX - 3, "do not fit"},
        {FIELD(tensors[0].bytes), 15, "expected 16 bytes for float32 [1, 4], got 15"},
        {FIELD(tensors[0].dtype), 8, "expected a type"},
        {FIELD(tensors[0].dtype), GPUD_INT32, "expected float32 [?, 4], got int32 [1, 4]"},
        {FIELD(tensors[0].rank), 9, "rank from 0 to 8, got 9"},
        {FIELD(tensors[0].shape[0]), UINT64_MAX, "negative"},
        {FIELD(tensors[0].shape[0]), (UINT64_C(1) << 62) + 1, "too large"},
        {FIELD(tensors[1].port), 2, "position 2, of 2"},
        {FIELD(tensors[1].bytes), 15, "needs 16 bytes, got 15"},
        {FIELD(tensors[1].region), REGION_LANE, "do not fit"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct slot *slot = fill(lanes[0], 0, 1);
        memcpy((char *)slot + cases[i].offset, &cases[i].value, cases[i].bytes);
        unsigned status = call(0);
        if (cases[i].error ? status == GPUD_OK || !strstr(slot->error, cases[i].error)
                           : status != GPUD_OK)
            fail_msg("case %zu: status %u: %s", i, status, slot->error);
        expect_good_call();
    }
}

static float *add_region(struct device_client *client, uint32_t *id)
{
    int memfd;
    void *memory;
    assert_int_equal(memfd_make("test", REGION_BYTES, &memfd, NULL), GPUD_OK);
    assert_int_equal(memfd_map(memfd, REGION_BYTES, &memory, NULL), GPUD_OK);
    assert_int_equal(device_client_add_region(client, memfd, REGION_BYTES, id, NULL), GPUD_OK);
    close(memfd);
    return memory;
}

static void fill_from_region(uint32_t id)
{
    struct slot *slot = fill(lanes[0], 0, 0);
    slot->tensors[0].region = id;
    slot->tensors[0].offset = 0;
    slot->tensors[1] = (struct slot_tensor){id, .offset = 1024, .bytes = ROW_BYTES};
}

static void a_region_outlives_its_transfer_and_its_id_does_not(void **state)
{
    uint32_t id, foreign, next;
    munmap(add_region(rig.clients[1], &foreign), REGION_BYTES);
    fill_from_region(foreign);
    assert_int_equal(call(0), GPUD_INVALID);

    long pins = gpu.pins;
    float *memory = add_region(rig.clients[0], &id);
    memory[0] = 8;
    gpu.hold_batches = true;
    fill_from_region(id);
    submit(lanes[0], 0);
    AWAIT(gpu.launches == 1);
    assert_int_equal(gpu.last_output - gpu.last_input, 1024);
    assert_int_equal(device_client_remove_region(rig.clients[0], id, NULL), GPUD_OK);
    assert_int_equal(device_client_remove_region(rig.clients[0], id, NULL), GPUD_NOT_FOUND);
    assert_int_equal(gpu.pins, pins + 1);
    gpu.hold_batches = false;
    assert_int_equal(await_answer(lanes[0], 0), GPUD_OK);
    assert_true(memory[256] == 16);
    AWAIT(gpu.pins == pins);
    munmap(memory, REGION_BYTES);

    munmap(add_region(rig.clients[0], &next), REGION_BYTES);
    fill_from_region(id);
    assert_int_equal(call(0), GPUD_INVALID);
    fill_from_region(next);
    assert_int_equal(call(0), GPUD_OK);
}

static void only_a_memfd_that_cannot_shrink_is_mapped(void **state)
{
    static const struct {
        int seals;
        size_t bytes;
        const char *error;
    } cases[] = {
        {0, REGION_BYTES, "sealed against shrinking"},
        {F_SEAL_GROW, REGION_BYTES, "sealed against shrinking"},
        {F_SEAL_SHRINK, REGION_BYTES + 1, "1 to 65536 bytes, got 65537"},
        {F_SEAL_SHRINK, 0, "got 0"},
        {F_SEAL_SHRINK | F_SEAL_WRITE, REGION_BYTES, "cannot map"},
    };
    uint32_t id;
    gpud_error err;
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        int memfd = memfd_create("test", MFD_ALLOW_SEALING);
        assert_true(ftruncate(memfd, REGION_BYTES) == 0 &&
                    fcntl(memfd, F_ADD_SEALS, cases[i].seals) == 0);
        assert_int_equal(device_client_add_region(rig.clients[0], memfd, cases[i].bytes, &id, &err),
                         GPUD_INVALID);
        if (!strstr(err.message, cases[i].error))
            fail_msg("case %zu: %s", i, err.message);
        close(memfd);
    }
    assert_int_equal(device_client_add_region(rig.clients[0], bell, 1, &id, &err), GPUD_INVALID);
}

#define CALLERS 48
#define CALLS_EACH 300

static void *call_often(void *argument)
{
    size_t caller = (size_t)argument, wrong = 0;
    struct lane *lane = lanes[1 + caller % (LANES - 1)];
    for (size_t i = 0; i < CALLS_EACH; i++) {
        float first = (float)(caller * CALLS_EACH + i);
        const struct slot *slot = fill(lane, caller, first);
        submit(lane, caller);
        await_answer(lane, caller);
        wrong += !is_doubled(slot, first);
    }
    return (void *)wrong;
}

/* Rewrites its slots, states and doorbell while the daemon reads them. */
static void scribble(struct lane *lane, unsigned *seed)
{
    size_t index = (size_t)rand_r(seed) % LANE_SLOTS;
    char *slot = (char *)fill(lane, index, 0);
    lane_submit(lane, index, (enum slot_state)(rand_r(seed) % 5), bell);
    slot[(size_t)rand_r(seed) % (64 + 2 * sizeof(struct slot_tensor))] = (char)rand_r(seed);
    lane->sleepers = lane->unwanted = UINT64_MAX;
}

static void no_wake_is_lost_among_many_callers_and_a_scribbler(void **state)
{
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i], NULL, call_often, (void *)i), 0);
    unsigned seed = 1;
    for (int i = 0; i < 20000; i++) {
        scribble(lanes[0], &seed);
        if (i % 64 == 0)
            sched_yield();
    }
    for (size_t i = 0; i < CALLERS; i++) {
        void *wrong;
        pthread_join(callers[i], &wrong);
        assert_null(wrong);
    }
}

static void await_bell(struct lane *lane, size_t index)
{
    while (!(lane->ended & slot_bit(index))) {
        assert_int_equal(poll(&(struct pollfd){bell, POLLIN}, 1, -1), 1);
        bell_quiet(bell);
    }
    lane->ended = 0;
    assert_int_equal(lane->slots[index].state, SLOT_DONE);
}

/* Each of the doorbell's bits wraps at every second call. */
static void calls_and_cancels_keep_their_sequence_as_the_daemon_sleeps_and_wakes(void **state)
{
    struct lane *lane = lanes[0];
    unsigned seed = 1;
    for (int i = 0; i < 3000; i++) {
        uint64_t until_ns = clock_now_ns() + (uint64_t)rand_r(&seed) % (20 * NS_PER_US);
        AWAIT(i % 100 == 0 ? lane->asleep : clock_now_ns() >= until_ns);
        bool cancels = rand_r(&seed) % 2, held = cancels && i % 4 == 0;
        const struct slot *slot = fill(lane, 0, (float)i);
        gpu.hold_batches = held;
        lane_submit(lane, 0, SLOT_WATCHED, bell);
        if (cancels)
            lane_cancel(lane, 0, bell);
        else
            lane->unwanted |= slot_bit(0); /* A late cancel of the previous call does this. */
        if (held)
            rig_sync();
        gpu.hold_batches = false;
        await_bell(lane, 0);
        bool cancelled = slot->status == GPUD_CANCELLED;
        assert_true(cancelled ? cancels : !held && is_doubled(slot, (float)i));
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

static void a_streamed_call_waits_for_its_inputs_or_its_deadline(void **state)
{
    struct slot *slot = fill(lanes[0], 0, 1), *stalled = fill(lanes[0], 1, 1);
    slot->call.flags = stalled->call.flags = SLOT_STREAMED;
    stalled->call.timeout_us = 1000;
    submit(lanes[0], 0);
    submit(lanes[0], 1);
    assert_int_equal(await_answer(lanes[0], 1), GPUD_TIMEOUT);
    assert_int_equal(gpu.launches, 0);
    memcpy(slot->bytes + DATA_AT, &(float){7}, sizeof(float));
    lane_note_steps(lanes[0], 0, STREAM_STEPS, bell);
    await_answer(lanes[0], 0);
    assert_true(is_doubled(slot, 7));
}

static struct slot *fill_hashed(size_t index, float first, uint64_t count, uint64_t hash)
{
    struct slot *slot = fill(lanes[0], index, first);
    slot->call.flags = SLOT_HASHED;
    slot->row_hashes = (struct row_hashes){count, {hash}};
    return slot;
}

static void a_wrong_hash_costs_a_hit_and_never_gives_a_wrong_answer(void **state)
{
    const uint64_t of_21 = row_hash_add(0, (float[WIDTH]){21, 1, 2, 3}, ROW_BYTES);
    const struct {
        const char *name;
        uint64_t count, hash;
        float first;
        bool hits;
    } cases[] = {
        {"the daemon's own hash", 1, of_21, 21, true},
        {"too many hashes", UINT64_MAX, 5, 21, true},
        {"another hash", 1, 5, 21, false},
        {"another row's hash", 1, of_21, 22, false},
    };
    struct served_model *model = &rig.models[DOUBLER - 1];
    struct result_cache *cache;
    assert_int_equal(result_cache_new(MIB, &cache, NULL), GPUD_OK);
    RIG_SET(model->result_cache, cache);
    expect_good_call();
    assert_int_equal(lanes[0]->slots[0].call.flags, SLOT_HASHED);
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const uint64_t hits = model->stats->cache_hits;
        const struct slot *slot = fill_hashed(0, cases[i].first, cases[i].count, cases[i].hash);
        call(0);
        if (!is_doubled(slot, cases[i].first) || model->stats->cache_hits - hits != cases[i].hits)
            fail_msg("%s", cases[i].name);
    }

    /* One ring of the doorbell puts these in one batch. */
    const float firsts[] = {30, 31, 31};
    const uint64_t hits = model->stats->cache_hits;
    for (size_t i = 0; i < ARRAY_LEN(firsts); i++)
        fill_hashed(i, firsts[i], 1, 6)->state = SLOT_SLEEPING;
    lanes[0]->doorbell ^= 7;
    rig_sync();
    for (size_t i = 0; i < ARRAY_LEN(firsts); i++) {
        await_answer(lanes[0], i);
        assert_true(is_doubled(&lanes[0]->slots[i], firsts[i]));
    }
    assert_int_equal(model->stats->cache_hits, hits + 1);

    RIG_SET(model->result_cache, NULL);
    result_cache_free(cache);
    const struct slot *slot = fill_hashed(0, 21, 1, of_21);
    assert_int_equal(call(0), GPUD_OK);
    assert_int_equal(slot->call.flags, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_warm_call_runs_where_it_lies_and_allocates_nothing),
        TEST(a_sleeping_device_thread_is_woken_by_the_bell),
        TEST(a_watched_slot_rings_the_clients_bell),
        TEST(too_little_room_is_answered_with_the_size_before_running),
        TEST(a_malformed_slot_gets_an_error_and_the_lane_goes_on),
        TEST(a_streamed_call_waits_for_its_inputs_or_its_deadline),
        TEST(a_wrong_hash_costs_a_hit_and_never_gives_a_wrong_answer),
        TEST(a_region_outlives_its_transfer_and_its_id_does_not),
        TEST(only_a_memfd_that_cannot_shrink_is_mapped),
        TEST(calls_and_cancels_keep_their_sequence_as_the_daemon_sleeps_and_wakes),
        TEST(no_wake_is_lost_among_many_callers_and_a_scribbler),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
