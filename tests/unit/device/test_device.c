#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "rig.h"

#define MAX_TEST_ELEMENTS 1200

/* A request in ordinary memory, as the socket's are. */
struct trial {
    struct request request;
    size_t count; /* Of elements. */
    float *x, *y;
    float x_room[MAX_TEST_ELEMENTS], y_room[MAX_TEST_ELEMENTS];
    bool retried;
    atomic_int ends;
};

static struct trial trials[QUEUE_LIMIT + 8];

static gpud_status place(struct request *request, gpud_error *err)
{
    request->outputs[0].span.host = (char *)CONTAINER_OF(request, struct trial, request)->y;
    return GPUD_OK;
}

static void finish(struct request *request)
{
    request_free(request);
    CONTAINER_OF(request, struct trial, request)->ends++;
}

/* Each trial gets numbers of its own. */
static struct trial *fill(size_t index, struct shape shape)
{
    static const struct request_ops ops = {place, finish};
    struct trial *t = &trials[index];
    *t = (struct trial){{&ops}, (size_t)shape_count(&shape), t->x_room, t->y_room};
    for (size_t i = 0; i < ARRAY_LEN(t->x_room); i++)
        t->x[i] = (float)(index * 1000 + i);
    return t;
}

static struct trial *send_filled(struct trial *t, int client, uint32_t model, struct shape shape)
{
    struct span data = {(char *)t->x, NULL, t->count * sizeof(float)};
    if (request_begin(&t->request, rig.clients[client], model, 1) &&
        request_set_input(&t->request, 0, model == LOOKUP ? GPUD_INT32 : GPUD_FLOAT32,
                          (size_t)shape.rank, shape.dims, data))
        request_want_output(&t->request, 0, SIZE_MAX);
    t->request.retried = t->retried;
    request_submit(&t->request);
    return t;
}

static struct trial *send_rows(size_t index, int client, int64_t rows)
{
    return send_filled(fill(index, SHAPE(rows, WIDTH)), client, DOUBLER, SHAPE(rows, WIDTH));
}

static struct trial *send_length(size_t index, int client, int64_t length)
{
    struct shape shape = SHAPE(1, length, WIDTH);
    return send_filled(fill(index, shape), client, SEQUENCES, shape);
}

static void expect_end(struct trial *t, gpud_status status)
{
    AWAIT(t->ends > 0);
    if (t->request.error.status != status || t->ends != 1)
        fail_msg("%s: %s", status_name(t->request.error.status), t->request.error.message);
}

static void expect_doubled(struct trial *t)
{
    expect_end(t, GPUD_OK);
    for (size_t i = 0; i < t->count; i++)
        assert_true(t->y[i] == 2 * t->x[i]);
}

/* Starts as many batches as one plan may, with trials 0 and 1, so that later requests wait. */
static void occupy_plan(uint32_t model)
{
    gpu.hold_batches = true;
    for (size_t i = 0; i < 2; i++) {
        long before = gpu.launches;
        struct trial *t = fill(i, SHAPE(1, WIDTH));
        memset(t->x, 0, ROW_BYTES);
        send_filled(t, 0, model, SHAPE(1, WIDTH));
        AWAIT(gpu.launches > before);
    }
}

static void waiting_requests_share_a_batch_and_keep_their_answers(void **state)
{
    occupy_plan(DOUBLER);
    for (size_t i = 2; i < 12; i++)
        send_rows(i, i % 2, (int64_t)i);
    rig_sync();
    gpu.hold_batches = false;
    for (size_t i = 0; i < 12; i++)
        expect_doubled(&trials[i]);
    assert_int_equal(gpu.launches, 3);
    assert_int_equal(gpu.last_units, 65);
    const struct model_stats *stats = &rig.model_stats[DOUBLER - 1];
    assert_int_equal(stats->requests[GPUD_OK], 12);
    assert_int_equal(stats->units, 67);
    assert_int_equal(stats->batch_units.counts[7], 1);
}

/* Trial 0, too large for its own room. The caller frees its `x`. */
static struct trial *fill_large(struct shape shape)
{
    struct trial *large = fill(0, shape);
    large->x = calloc(2 * large->count, sizeof(float));
    assert_non_null(large->x);
    large->y = large->x + large->count;
    for (size_t i = 0; i < large->count; i++)
        large->x[i] = (float)i;
    return large;
}

static void a_large_request_is_spread_over_the_streams(void **state)
{
    int64_t rows = 6 * rig.models[DOUBLER - 1].summary->max_units + 5;
    struct trial *large = fill_large(SHAPE(rows, WIDTH));
    gpu.hold_batches = true;
    send_filled(large, 0, DOUBLER, SHAPE(rows, WIDTH));
    AWAIT(gpu.launches == MAX_STREAMS);
    send_rows(1, 0, 1);
    rig_sync();
    gpu.hold_batches = false;
    expect_doubled(large);
    expect_doubled(&trials[1]);
    assert_int_equal(gpu.launches, 8);
    assert_int_equal(gpu.last_units, 5); /* So the small one did not wait for the end. */
    free(large->x);
}

static void a_fault_fails_only_its_own_request(void **state)
{
    static const int32_t indices[][WIDTH] = {{3, 2, 1, 0}, {1, 4, 0, 0}, {1, 1, 1, 2}};
    occupy_plan(LOOKUP);
    for (size_t i = 0; i < 3; i++) {
        struct trial *t = fill(2 + i, SHAPE(1, WIDTH));
        memcpy(t->x, indices[i], sizeof indices[i]);
        send_filled(t, 0, LOOKUP, SHAPE(1, WIDTH));
    }
    rig_sync();
    gpu.hold_batches = false;
    expect_end(&trials[2], GPUD_OK);
    expect_end(&trials[3], GPUD_INVALID);
    expect_end(&trials[4], GPUD_OK);
    assert_int_equal(gpu.last_units, 3);
    assert_true(trials[2].y[0] == 30 && trials[4].y[3] == 20);
    assert_true(trials[3].y[0] == 0); /* Nothing was copied out. */
}

static void a_full_queue_refuses_the_client_that_filled_it(void **state)
{
    occupy_plan(DOUBLER);
    for (size_t i = 2; i < QUEUE_LIMIT; i++)
        send_rows(i, 0, 1);
    expect_end(send_rows(QUEUE_LIMIT, 0, 1), GPUD_BUSY);
    struct trial *light = send_rows(QUEUE_LIMIT + 1, 1, 1);
    rig_sync();
    gpu.hold_batches = false;
    expect_doubled(light);
    for (size_t i = 0; i < QUEUE_LIMIT; i++)
        expect_doubled(&trials[i]);
    expect_doubled(send_rows(0, 0, 1));
}

static void a_request_past_its_deadline_never_launches(void **state)
{
    occupy_plan(DOUBLER);
    struct trial *late = fill(2, SHAPE(1, WIDTH));
    late->request.timeout_us = 1;
    send_filled(late, 0, DOUBLER, SHAPE(1, WIDTH));
    rig_sync();
    uint64_t passed_ns = clock_now_ns() + NS_PER_US;
    AWAIT(clock_now_ns() > passed_ns);
    rig_sync();
    gpu.hold_batches = false;
    expect_end(late, GPUD_TIMEOUT);
    assert_int_equal(gpu.launches, 2);
}

static void a_client_that_leaves_has_its_waiting_requests_cancelled(void **state)
{
    occupy_plan(DOUBLER);
    gpu.hold_prepares = true;
    send_rows(2, 0, 1);
    send_length(3, 0, 5);
    send_length(4, 1, 5);
    device_client_leave(rig.clients[0]);
    device_client_release(rig.clients[0]);
    rig.clients[0] = NULL;
    expect_end(&trials[2], GPUD_CANCELLED);
    expect_end(&trials[3], GPUD_CANCELLED);
    assert_int_equal(trials[0].ends, 0); /* The device still has its memory. */
    gpu.hold_batches = gpu.hold_prepares = false;
    expect_end(&trials[0], GPUD_CANCELLED);
    expect_doubled(&trials[4]);
}

static void a_compile_holds_up_only_those_that_need_it(void **state)
{
    expect_doubled(send_length(0, 0, 2));
    long prepares = gpu.prepares;
    gpu.hold_prepares = true;
    for (size_t i = 1; i <= 6; i++)
        send_length(i, i % 2, i <= 4 ? 3 : REFUSED_LENGTH);
    expect_doubled(send_length(7, 0, 2));
    expect_doubled(send_rows(8, 0, 1));
    assert_int_equal(trials[1].ends, 0);

    gpu.hold_prepares = false;
    for (size_t i = 1; i <= 4; i++)
        expect_doubled(&trials[i]);
    expect_end(&trials[5], GPUD_UNSUPPORTED);
    expect_end(&trials[6], GPUD_UNSUPPORTED);
    assert_non_null(strstr(trials[6].request.error.message, "unlucky"));
    assert_int_equal(gpu.prepares, prepares + 1);
}

static void the_plan_cache_is_bounded_and_its_plans_share_weights(void **state)
{
    struct served_model *model = &rig.models[SEQUENCES - 1];
    expect_doubled(send_length(0, 0, 2));
    size_t weight_bytes = model->weight_bytes;
    assert_true(weight_bytes > 0);
    long prepares = gpu.prepares;
    for (int64_t length = 20; length < 24 + MAX_PLANS; length++) {
        expect_doubled(send_length(0, 0, length));
        expect_doubled(send_length(0, 0, 2));
    }
    assert_int_equal(gpu.prepares, prepares + 4 + MAX_PLANS); /* The one in use stayed. */
    AWAIT(model->plan_count == MAX_PLANS); /* A compiler trims after its call has been let go. */
    assert_int_equal(model->weight_bytes, weight_bytes);
}

static void mark_drained(struct task *task)
{
    trials[9].ends++;
}

static void draining_refuses_new_requests_and_finishes_open_ones(void **state)
{
    struct task drained = {.run = mark_drained};
    fill(9, SHAPE(0));
    occupy_plan(DOUBLER);
    send_rows(2, 0, 1);
    device_drain(rig.device, &drained);
    expect_end(send_rows(3, 0, 1), GPUD_UNAVAILABLE);
    rig_sync();
    assert_int_equal(trials[9].ends, 0);
    gpu.hold_batches = false;
    AWAIT(trials[9].ends == 1);
    assert_int_equal(trials[2].ends, 1);
    expect_doubled(&trials[2]);
}

static void a_lost_device_blames_only_the_requests_that_it_ran(void **state)
{
    occupy_plan(DOUBLER);
    send_rows(2, 0, 1);
    rig_sync();
    gpu.lost = true;
    for (size_t i = 0; i < 3; i++)
        expect_end(&trials[i], i < 2 ? GPUD_INTERNAL : GPUD_UNAVAILABLE);
    expect_end(send_rows(3, 0, 1), GPUD_UNAVAILABLE);
    assert_int_equal(rig.losses, 1);
    assert_int_equal(gpu.launches, 2);
}

/* On the device thread, so that it next polls the streams in order. */
static void fail_after_one_batch(void *unused)
{
    gpu.is_failing = true;
    gpu.hold_batches = false;
}

static void a_lost_device_keeps_the_answers_that_helpers_are_copying(void **state)
{
    const struct shape shape = SHAPE(1, 32768, WIDTH);
    gpu.hold_batches = true;
    struct trial *large = send_filled(fill_large(shape), 0, SEQUENCES, shape);
    AWAIT(gpu.launches == 1);
    send_rows(1, 0, 1);
    AWAIT(gpu.launches == 2);
    device_call(rig.device, fail_after_one_batch, NULL);
    expect_end(&trials[1], GPUD_INTERNAL);
    expect_doubled(large);
    free(large->x);
}

static void send_retried(size_t index)
{
    struct trial *t = fill(index, SHAPE(1, WIDTH));
    t->retried = true;
    send_filled(t, 0, DOUBLER, SHAPE(1, WIDTH));
    rig_sync();
}

static void a_retried_request_runs_with_nothing_beside_it(void **state)
{
    occupy_plan(DOUBLER);
    send_retried(2);
    assert_int_equal(gpu.launches, 2); /* Though two streams are free. */
    gpu.hold_batches = false;
    expect_doubled(&trials[2]);

    gpu.hold_batches = true;
    send_retried(3);
    send_retried(4);
    send_rows(5, 1, 1);
    rig_sync();
    assert_int_equal(gpu.launches, 4);
    gpu.lost = true;
    expect_end(&trials[3], GPUD_INTERNAL);
    expect_end(&trials[4], GPUD_UNAVAILABLE);
    expect_end(&trials[5], GPUD_UNAVAILABLE);
}

static void requests_that_only_say_they_are_retried_cannot_keep_the_streams_empty(void **state)
{
    for (int i = 0; i < 500; i++) {
        send_retried(2);
        expect_doubled(&trials[2]);
    }
    gpu.hold_batches = true;
    long before = gpu.launches;
    send_retried(2);
    send_retried(3);
    send_retried(4);
    assert_true(gpu.launches - before >= 2);
    gpu.hold_batches = false;
    for (size_t i = 2; i <= 4; i++)
        expect_doubled(&trials[i]);
}

static void any_allocation_of_a_first_call_may_fail(void **state)
{
    long refusals = 0;
    for (long nth = 0;; nth++) {
        gpu.allocations_left = nth;
        struct trial *t = send_length(0, 0, 60);
        AWAIT(t->ends > 0);
        bool none_failed = atomic_exchange(&gpu.allocations_left, -1) >= 0;
        if (t->request.error.status != GPUD_OK) {
            expect_end(t, GPUD_NO_MEMORY);
            refusals++;
            send_length(0, 0, 60);
        }
        expect_doubled(t);
        if (none_failed)
            break;
        rig_clear_model(SEQUENCES);
        rig_start_model(SEQUENCES);
    }
    assert_true(refusals > 10);
}

/* A call beyond the first padded plan compiles another, and one within it only needs a binding. */
static void any_allocation_for_a_padded_call_may_fail(void **state)
{
    static const int64_t lengths[] = {60, 300};
    rig.pads = true;
    for (size_t i = 0; i < ARRAY_LEN(lengths); i++) {
        long nth = 0;
        for (bool none_failed = false; !none_failed; nth++) {
            rig_clear_model(SEQUENCES);
            rig_start_model(SEQUENCES);
            gpu.allocations_left = nth;
            struct trial *t = send_length(0, 0, lengths[i]);
            AWAIT(t->ends > 0);
            none_failed = atomic_exchange(&gpu.allocations_left, -1) >= 0;
            if (t->request.error.status != GPUD_OK) {
                expect_end(t, GPUD_NO_MEMORY);
                send_length(0, 0, lengths[i]);
            }
            expect_doubled(t);
        }
        assert_true(nth > 5);
    }
    assert_true(rig.model_stats[SEQUENCES - 1].padding_bytes > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(waiting_requests_share_a_batch_and_keep_their_answers),
        RIG_TEST(a_large_request_is_spread_over_the_streams),
        RIG_TEST(a_fault_fails_only_its_own_request),
        RIG_TEST(a_full_queue_refuses_the_client_that_filled_it),
        RIG_TEST(a_request_past_its_deadline_never_launches),
        RIG_TEST(a_client_that_leaves_has_its_waiting_requests_cancelled),
        RIG_TEST(a_compile_holds_up_only_those_that_need_it),
        RIG_TEST(the_plan_cache_is_bounded_and_its_plans_share_weights),
        RIG_TEST(draining_refuses_new_requests_and_finishes_open_ones),
        RIG_TEST(a_lost_device_blames_only_the_requests_that_it_ran),
        RIG_TEST(a_lost_device_keeps_the_answers_that_helpers_are_copying),
        RIG_TEST(a_retried_request_runs_with_nothing_beside_it),
        RIG_TEST(requests_that_only_say_they_are_retried_cannot_keep_the_streams_empty),
        RIG_TEST(any_allocation_of_a_first_call_may_fail),
        RIG_TEST(any_allocation_for_a_padded_call_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
