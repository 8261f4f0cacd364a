/* A lone caller's batches are launched before its calls, and a wrong guess changes no answer. */
#include "client.h"
#include "device/state.h"

#define STREAK 20

static struct test_call call;
static float next_number;

static void submit(uint32_t model, struct placement placement)
{
    call_fill(&call, rig.clients[0], model, next_number++, placement);
    request_submit(&call.request);
}

static void expect_answer(void)
{
    assert_int_equal(call_await(&call), GPUD_OK);
    assert_true(call_is_doubled(&call));
}

static void ask(uint32_t model)
{
    submit(model, (struct placement){0});
    expect_answer();
}

static uint64_t batches_ahead(void)
{
    return rig.model_stats[DOUBLER - 1].batches_ahead;
}

static bool holds_a_batch(void)
{
    return RIG_GET(rig.device->ahead.runner) != NULL;
}

/* No test depends on the clock: a batch waits for ever, unless something else withdraws it. */
static int start_with_a_batch_ahead(void **state)
{
    rig_start(state);
    RIG_SET(rig.device->ahead.max_gap_ns, UINT64_MAX);
    RIG_SET(rig.device->ahead.max_run_ns, UINT64_MAX);
    for (int i = 0; i < STREAK; i++)
        ask(DOUBLER);
    assert_true(holds_a_batch());
    return 0;
}

static void each_call_of_a_streak_gets_its_own_answer(void **state)
{
    const uint64_t before = batches_ahead();
    for (int i = 0; i < STREAK; i++)
        ask(DOUBLER);
    assert_int_equal(batches_ahead(), before + STREAK);
    assert_int_equal(rig.model_stats[DOUBLER - 1].batches, 2 * STREAK);
    assert_int_equal(gpu.withdrawals, 0);
}

static void another_model_does_not_wait_for_the_withdrawn_batch(void **state)
{
    const int stream = gpu.last_stream;
    const long launches = gpu.launches;
    gpu.hold_batches = true;
    submit(SEQUENCES, (struct placement){0});
    AWAIT(gpu.launches > launches);
    assert_int_equal(gpu.withdrawals, 1);
    assert_int_not_equal(gpu.last_stream, stream);
    assert_true(holds_a_batch());
    gpu.hold_batches = false;
    expect_answer();
    AWAIT(!holds_a_batch());
}

static void fewer_rows_withdraw_it(void **state)
{
    call_fill(&call, rig.clients[0], DOUBLER, 1, (struct placement){0});
    call.request.arguments[0].shape.dims[0] = 1;
    call.request.inputs[0].bytes = ROW_BYTES;
    request_submit(&call.request);
    assert_int_equal(call_await(&call), GPUD_OK);
    assert_true(call.y[0] == 2 && call.y[WIDTH] == 0);
    assert_int_equal(gpu.withdrawals, 1);
    assert_int_equal(gpu.last_units, 1);
}

static void other_addresses_withdraw_it(void **state)
{
    submit(DOUBLER, (struct placement){expect_tensor(rig.clients[0], 2 * CALL_BYTES)});
    assert_int_equal(call_await(&call), GPUD_OK);
    assert_int_equal(gpu.withdrawals, 1);
}

static void buffers_that_take_turns_are_foreseen(void **state)
{
    const uint64_t tensor = expect_tensor(rig.clients[0], 6 * CALL_BYTES);
    uint64_t before = 0;
    for (uint64_t i = 0; i < 3 * STREAK; i++) {
        if (i == 2 * STREAK)
            before = batches_ahead();
        submit(DOUBLER, (struct placement){tensor, i % 3 * 2 * CALL_BYTES});
        assert_int_equal(call_await(&call), GPUD_OK);
    }
    assert_int_equal(batches_ahead(), before + STREAK);
}

static void a_batch_that_gave_up_is_launched_again(void **state)
{
    const uint64_t before = batches_ahead();
    gpu.misses_gates = true;
    for (int i = 0; i < 3 * STREAK; i++)
        ask(DOUBLER);
    assert_true(gpu.withdrawals >= 3);
    assert_int_equal(batches_ahead(), before);
    assert_int_equal(rig.model_stats[DOUBLER - 1].batches, 4 * STREAK);
}

static void a_caller_that_stops_leaves_nothing_waiting(void **state)
{
    RIG_SET(rig.device->ahead.max_gap_ns, 1);
    AWAIT(!holds_a_batch());
    assert_int_equal(gpu.withdrawals, 1);
    assert_int_equal(rig.models[DOUBLER - 1].holds, 1);
}

static void long_batches_are_not_launched_ahead(void **state)
{
    RIG_SET(rig.device->ahead.max_run_ns, 0);
    ask(DOUBLER);
    const long launches_ahead = gpu.launches_ahead;
    for (int i = 0; i < STREAK; i++)
        ask(DOUBLER);
    assert_int_equal(gpu.launches_ahead, launches_ahead);
}

static void a_timed_trial_has_the_device_to_itself(void **state)
{
    const struct device_call device = device_call_of(rig.device);
    device.hold_batches(device.self, true);
    assert_false(holds_a_batch());
    device.hold_batches(device.self, false);
}

static void a_lost_device_lets_go_of_it(void **state)
{
    gpu.lost = true;
    submit(DOUBLER, (struct placement){0});
    assert_int_equal(call_await(&call), GPUD_INTERNAL);
    AWAIT(!holds_a_batch());
}

#define AHEAD_TEST(name) cmocka_unit_test_setup_teardown(name, start_with_a_batch_ahead, rig_stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        AHEAD_TEST(each_call_of_a_streak_gets_its_own_answer),
        AHEAD_TEST(another_model_does_not_wait_for_the_withdrawn_batch),
        AHEAD_TEST(fewer_rows_withdraw_it),
        AHEAD_TEST(other_addresses_withdraw_it),
        AHEAD_TEST(buffers_that_take_turns_are_foreseen),
        AHEAD_TEST(a_batch_that_gave_up_is_launched_again),
        AHEAD_TEST(a_caller_that_stops_leaves_nothing_waiting),
        AHEAD_TEST(long_batches_are_not_launched_ahead),
        AHEAD_TEST(a_timed_trial_has_the_device_to_itself),
        AHEAD_TEST(a_lost_device_lets_go_of_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
