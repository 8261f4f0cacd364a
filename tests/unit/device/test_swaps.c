/* A version's end, and how a later one takes over its executables. */
#include "client.h"
#include "device/plans/handles.h"
#include "device/plans/runner.h"

static atomic_int releases;
static struct test_call call;

static void count_release(struct task *task)
{
    releases++;
}

static void submit(void)
{
    call_fill(&call, rig.clients[0], DOUBLER, 1, (struct placement){0});
    request_submit(&call.request);
}

static void a_retired_version_is_released_only_after_its_running_batch(void **state)
{
    struct task released = {.run = count_release};
    releases = 0;
    gpu.hold_batches = true;
    submit();
    AWAIT(gpu.launches == 1);
    handle_close(rig.device, DOUBLER);
    model_retire(&rig.models[DOUBLER - 1], &released);
    rig_sync();
    assert_int_equal(releases, 0);
    assert_null(handle_find(rig.device, DOUBLER, NULL));

    gpu.hold_batches = false;
    AWAIT(releases == 1);
    model_clear(&rig.models[DOUBLER - 1]);
    assert_int_equal(call.ends, 1);
    assert_true(call_is_doubled(&call));
}

static void lower_tripler(const struct source *self, struct builder *b, struct value *const *inputs,
                          struct value **outputs)
{
    static const float thrice[WIDTH][WIDTH] = {{3}, {0, 3}, {0, 0, 3}, {0, 0, 0, 3}};
    outputs[0] = ir_matmul(b, inputs[0], ir_weight(b, GPUD_FLOAT32, SHAPE(WIDTH, WIDTH), thrice));
    outputs[1] = map1(b, MAP_NEG, inputs[0]);
}

/* Starts a version that reuses the doubler as its spare, and lets its Nth allocation fail. */
static gpud_status start_tripler(struct served_model *model, long nth)
{
    static struct source source;
    struct served_model *spare_weights = &rig.models[DOUBLER - 1];
    source = (struct source){spare_weights->source->signature, lower_tripler};
    *model = (struct served_model){rig.device,           &source, spare_weights->stats,
                                   spare_weights->usage, 8,       .target = spare_weights->target};
    gpu.allocations_left = nth;
    return model_start(
        model, &(struct model_origin){.previous = spare_weights, .spare_weights = spare_weights},
        NULL);
}

static void expect_tripled(struct served_model *model)
{
    handle_aim(rig.device, DOUBLER, model);
    submit();
    assert_int_equal(call_await(&call), GPUD_OK);
    for (size_t i = 0; i < ARRAY_LEN(call.y); i++)
        assert_true(call.y[i] == 3 * call.x[i]);
    AWAIT(model->holds <= 1); /* A compile ends after the calls that it serves. */
    rig_sync();
}

static void a_swap_prepares_nothing_and_takes_no_device_memory(void **state)
{
    struct served_model model;
    long prepares = gpu.prepares;
    uint64_t used_bytes = rig.stats.pool_used_bytes;
    assert_int_equal(start_tripler(&model, -1), GPUD_OK);
    assert_int_equal(gpu.prepares, prepares);
    assert_int_equal(rig.stats.pool_used_bytes, used_bytes);
    expect_tripled(&model);
    model_clear(&model);
}

static void any_allocation_of_a_swap_may_fail(void **state)
{
    long refusals = 0;
    for (long nth = 0, left = -1; left < 0; nth++) {
        struct served_model model;
        gpud_status status = start_tripler(&model, nth);
        left = atomic_exchange(&gpu.allocations_left, -1);
        if (status == GPUD_OK)
            expect_tripled(&model);
        else
            assert_int_equal(status, GPUD_NO_MEMORY);
        refusals += status != GPUD_OK;
        model_clear(&model);
        rig_start_model(DOUBLER);
    }
    assert_true(refusals > 0);
}

static void a_models_priority_is_that_of_its_calls(void **state)
{
    RIG_SET(rig.models[DOUBLER - 1].priority, GPUD_PRIORITY_HIGH);
    gpu.hold_batches = true;
    submit();
    AWAIT(gpu.launches == 1);
    rig_sync();
    struct runner *runner = call.request.runner;
    int running = RIG_GET(runner->queues.joined[0].running_batches);
    gpu.hold_batches = false;
    assert_int_equal(call_await(&call), GPUD_OK);
    assert_int_equal(running, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_retired_version_is_released_only_after_its_running_batch),
        RIG_TEST(a_swap_prepares_nothing_and_takes_no_device_memory),
        RIG_TEST(any_allocation_of_a_swap_may_fail),
        RIG_TEST(a_models_priority_is_that_of_its_calls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
