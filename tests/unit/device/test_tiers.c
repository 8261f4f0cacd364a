/* A plan serves on its quick executable while it is tuned, and tuning and batches take turns. */
#include <unistd.h>

#include "client.h"
#include "device/plans/handles.h"
#include "device/plans/runner.h"
#include "device/state.h"

static struct test_call call;

static void submit(uint32_t model, int64_t length)
{
    call_fill(&call, rig.clients[0], model, 1, (struct placement){0});
    if (length < CALL_ROWS) {
        call.request.arguments[0].shape.dims[1] = length;
        call.request.inputs[0].bytes = (size_t)length * ROW_BYTES;
    }
    request_submit(&call.request);
}

static void expect_answer(int64_t length)
{
    assert_int_equal(call_await(&call), GPUD_OK);
    for (int64_t i = 0; i < length * WIDTH; i++)
        assert_true(call.y[i] == 2 * call.x[i]);
}

/* Returns whether the quick tier answered. */
static bool ask(uint32_t model, int64_t length)
{
    const long quick_launches = gpu.quick_launches;
    submit(model, length);
    expect_answer(length);
    return gpu.quick_launches > quick_launches;
}

static uint64_t tunings(void)
{
    return rig.model_stats[SEQUENCES - 1].tunings;
}

static int start_with_tuning_held(void **state)
{
    rig_start(state);
    gpu.has_tiers = gpu.hold_prepares = true;
    return 0;
}

static int stop(void **state)
{
    gpu.hold_trials = false;
    rig_stop(state);
    assert_int_equal(gpu.quick_executables, 0);
    return 0;
}

static void a_new_shape_is_answered_before_it_is_tuned(void **state)
{
    assert_true(ask(SEQUENCES, 3));
    assert_true(ask(SEQUENCES, 5));
    assert_int_equal(tunings(), 2);
    gpu.hold_prepares = false;
    AWAIT(tunings() == 0);
    assert_int_equal(gpu.quick_executables, 0);
    assert_false(ask(SEQUENCES, 3));
    assert_false(ask(SEQUENCES, 5));
}

static void a_quick_executable_outlasts_its_batch(void **state)
{
    ask(SEQUENCES, 3);
    gpu.hold_batches = true;
    submit(SEQUENCES, 3);
    AWAIT(gpu.running_batches == 1);
    gpu.hold_prepares = false;
    for (int i = 0; i < 200; i++)
        rig_sync();
    assert_int_equal(gpu.quick_executables, 1);
    gpu.hold_batches = false;
    expect_answer(3);
    AWAIT(gpu.quick_executables == 0);
}

static void a_plan_with_no_quick_tier_waits_for_the_tuned_one(void **state)
{
    const long prepares = gpu.prepares;
    gpu.declines_quick = true;
    submit(SEQUENCES, 3);
    AWAIT(gpu.prepares > prepares);
    assert_int_equal(call.ends, 0);
    gpu.hold_prepares = false;
    expect_answer(3);
    assert_int_equal(gpu.quick_launches, 0);
}

static void retiring_a_version_cancels_its_tunings(void **state)
{
    static struct task released;
    for (int64_t length = 1; length <= CALL_ROWS; length++)
        ask(SEQUENCES, length);
    struct served_model *model = &rig.models[SEQUENCES - 1];
    model_hold(model);
    handle_close(rig.device, SEQUENCES);
    model_retire(model, &released);
    AWAIT(model->holds == 1);
    assert_int_equal(tunings(), 0);
}

static void a_load_that_is_slow_to_tune_starts_on_the_quick_tier(void **state)
{
    rig_clear_model(DOUBLER);
    rig_start_model(DOUBLER);
    assert_true(ask(DOUBLER, CALL_ROWS));
    gpu.hold_prepares = false;
    AWAIT(gpu.quick_executables == 0);
    rig_clear_model(DOUBLER);
    rig_start_model(DOUBLER);
    assert_int_equal(gpu.quick_executables, 0);
    assert_false(ask(DOUBLER, CALL_ROWS));
}

static void *release_prepares_late(void *argument)
{
    usleep(LOAD_PATIENCE_NS / NS_PER_US + 100000);
    gpu.hold_prepares = false;
    return NULL;
}

static void a_new_version_of_a_serving_model_waits_until_it_is_tuned(void **state)
{
    const struct served_model *before = &rig.models[DOUBLER - 1];
    struct served_model model = {rig.device, before->source,          before->stats, before->usage,
                                 8,          .target = before->target};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, release_prepares_late, NULL), 0);
    assert_int_equal(model_start(&model, &(struct model_origin){.previous = before}, NULL),
                     GPUD_OK);
    assert_false(gpu.hold_prepares);
    assert_int_equal(gpu.quick_executables, 0);
    pthread_join(thread, NULL);
    model_clear(&model);
}

static void a_longer_tuned_plan_serves_while_a_shorter_one_is_tuned(void **state)
{
    rig.pads = true;
    rig_clear_model(SEQUENCES);
    rig_start_model(SEQUENCES);
    gpu.hold_prepares = false;
    AWAIT(tunings() == 0);
    gpu.hold_prepares = true;
    while (gpu.quick_executables == 0 || rig.models[SEQUENCES - 1].plan_count < 2)
        assert_false(ask(SEQUENCES, 3));
    for (int i = 0; i < 100; i++)
        assert_false(ask(SEQUENCES, 3));
    AWAIT(tunings() == 1);

    gpu.hold_prepares = false;
    AWAIT(tunings() == 0);
    const uint64_t padding_bytes = rig.model_stats[SEQUENCES - 1].padding_bytes;
    assert_false(ask(SEQUENCES, 3));
    assert_int_equal(rig.model_stats[SEQUENCES - 1].padding_bytes, padding_bytes);
}

static void a_quick_call_counts_for_every_plan_with_room_for_it(void **state)
{
    struct served_model *model = &rig.models[SEQUENCES - 1];
    const struct served_model settings = {rig.device, model->source, model->stats, model->usage,
                                          .target = device_backend(rig.device)->target};
    rig_clear_model(SEQUENCES);
    *model = settings;
    assert_int_equal(model_start(model, &(struct model_origin){.is_lazy = true}, NULL), GPUD_OK);
    const int64_t lengths[] = {2, 4, 8, 3, 3, 3};
    for (size_t i = 0; i < ARRAY_LEN(lengths); i++)
        assert_true(ask(SEQUENCES, lengths[i]));
    assert_int_equal(model->plan_count, 3);
    LIST_EACH (link, &model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        assert_int_equal(RIG_GET(runner->tuning.calls), plan_is_padded(runner->plan) ? 4 : 1);
    }
}

static void the_most_called_plan_is_tuned_without_waiting_for_others(void **state)
{
    const long prepares = gpu.prepares;
    RIG_SET(rig.device->plans.compiler_count, 2);
    for (int64_t length = 1; length <= 3; length++)
        ask(SEQUENCES, length);
    assert_int_equal(RIG_GET(rig.device->plans.running_tunings), 1);
    ask(SEQUENCES, 3);
    AWAIT(gpu.prepares == prepares + 2);
    for (int i = 0; i < 5; i++)
        ask(SEQUENCES, 2);
    assert_int_equal(RIG_GET(rig.device->plans.running_tunings), 2);
}

static void trials_and_batches_take_turns(void **state)
{
    gpu.makes_trials = true;
    for (int calls = 0; calls < 20 || gpu.trials < 20; calls++)
        assert_true(ask(SEQUENCES, 3));
    assert_int_equal(gpu.disturbed_trials, 0);
}

static void a_trial_that_hangs_holds_no_call_for_ever(void **state)
{
    gpu.makes_trials = gpu.hold_trials = true;
    ask(SEQUENCES, 3);
    AWAIT(gpu.trials == 1);
    assert_false(ask(DOUBLER, CALL_ROWS));
}

#define TIERS_TEST(name) cmocka_unit_test_setup_teardown(name, start_with_tuning_held, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TIERS_TEST(a_new_shape_is_answered_before_it_is_tuned),
        TIERS_TEST(a_quick_executable_outlasts_its_batch),
        TIERS_TEST(a_plan_with_no_quick_tier_waits_for_the_tuned_one),
        TIERS_TEST(retiring_a_version_cancels_its_tunings),
        TIERS_TEST(a_load_that_is_slow_to_tune_starts_on_the_quick_tier),
        TIERS_TEST(a_new_version_of_a_serving_model_waits_until_it_is_tuned),
        TIERS_TEST(a_longer_tuned_plan_serves_while_a_shorter_one_is_tuned),
        TIERS_TEST(a_quick_call_counts_for_every_plan_with_room_for_it),
        TIERS_TEST(the_most_called_plan_is_tuned_without_waiting_for_others),
        TIERS_TEST(trials_and_batches_take_turns),
        TIERS_TEST(a_trial_that_hangs_holds_no_call_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
