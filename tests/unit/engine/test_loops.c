/* Loop steps: against the same work unrolled, and in a batch whose units leave at
 * different turns. */
#include <math.h>

#include "backend/cpu/cpu.h"
#include "sample.h"
#include "tests/unit/unit.h"

#define STEPS 5

static struct value *turn_of_swap(struct canvas *c, struct value *x, struct value **state)
{
    struct value *first = state[0];
    state[0] = state[1];
    state[1] = map1(c->b, MAP_TANH, map2(c->b, MAP_ADD, first, x));
    return first;
}

static void swap_in_loop(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = c->in[0], *turn = ir_loop_begin(b, STEPS);
    struct value *carried[] = {ir_carried(b, turn, ir_slice(b, x, 1, 0, 1, 1)),
                               ir_carried(b, turn, ir_slice(b, x, 1, 1, 1, 1))};
    struct value *state[] = {carried[0], carried[1]};
    struct value *kept = turn_of_swap(c, ir_at_turn(b, turn, x, 1, true), state);
    struct value *loop = ir_loop_end(b, turn, &(struct loop_body){2, 1, carried, state, &kept});
    give(c, ir_loop_final(b, loop, 0));
    give(c, ir_loop_stacked(b, loop, 0, 1, false));
}

static void swap_unrolled(struct canvas *c)
{
    struct value *x = c->in[0], *kept[STEPS];
    struct value *state[] = {ir_slice(c->b, x, 1, 0, 1, 1), ir_slice(c->b, x, 1, 1, 1, 1)};
    for (int i = 0; i < STEPS; i++)
        kept[i] = turn_of_swap(c, ir_slice(c->b, x, 1, STEPS - 1 - i, 1, 1), state);
    give(c, state[0]);
    give(c, ir_concat(c->b, kept, STEPS, 1));
}

static struct value *mix(struct canvas *c, struct value *h, struct value *x)
{
    return softmax(c, map2(c->b, MAP_SUB, x, h));
}

static void nested_loops(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *outer = ir_loop_begin(b, STEPS),
                 *h = ir_carried(b, outer, ir_slice(b, c->in[0], 1, 0, 1, 1));
    struct value *x = ir_at_turn(b, outer, c->in[0], 1, false);
    struct value *inner = ir_loop_begin(b, 3), *g = ir_carried(b, inner, h), *next = mix(c, g, x);
    next = ir_loop_final(b, ir_loop_end(b, inner, &(struct loop_body){1, 0, &g, &next}), 0);
    give(c, ir_loop_final(b, ir_loop_end(b, outer, &(struct loop_body){1, 0, &h, &next}), 0));
}

static void nested_unrolled(struct canvas *c)
{
    struct value *h = ir_slice(c->b, c->in[0], 1, 0, 1, 1);
    for (int i = 0; i < 3 * STEPS; i++)
        h = mix(c, h, ir_slice(c->b, c->in[0], 1, i / 3, 1, 1));
    give(c, h);
}

static struct answer answer_of(struct sample *s, bool tensor_cores)
{
    struct backend *cpu = NULL;
    struct answer answer;
    gpud_error err;
    assert_int_equal(cpu_backend_open(PRECISION_FP32, &cpu, NULL), GPUD_OK);
    if (sample_run(s, cpu, (struct target){PRECISION_FP32, tensor_cores, 1e9}, &answer, &err) !=
        GPUD_OK)
        fail_msg("%s: %s", s->recipe->name, err.message);
    cpu->ops->close(cpu);
    return answer;
}

static void a_loop_gives_what_its_unrolled_form_gives(void **state)
{
    static const struct recipe pairs[][2] = {
        {{"swap", swap_in_loop, {{3, {ROWS, STEPS, 7}}}},
         {"", swap_unrolled, {{3, {ROWS, STEPS, 7}}}}},
        {{"nested", nested_loops, {{3, {ROWS, STEPS, 7}}}},
         {"", nested_unrolled, {{3, {ROWS, STEPS, 7}}}}},
    };
    for (size_t i = 0; i < 2 * ARRAY_LEN(pairs); i++) {
        struct sample *looped = sample_open(&pairs[i / 2][0], 9),
                      *unrolled = sample_open(&pairs[i / 2][1], 9);
        struct plan *plan = sample_compile(looped, (struct target){.batch_flops = 1e9});
        assert_int_equal(plan->batching, BATCH_ROWS);
        struct answer got = answer_of(looped, i % 2), expected = answer_of(unrolled, false);
        const char *why = answer_mismatch(&got, &expected, 1e-6);
        if (why)
            fail_msg("%s: %s", looped->recipe->name, why);
        plan_free(plan);
        sample_close(looped);
        sample_close(unrolled);
    }
}

/* Doubles a number until it reaches 100. */
static void doubling(struct canvas *c)
{
    struct builder *b = c->b;
    struct value *x = ir_reshape(b, c->in[0], SCALAR_SHAPE),
                 *limit = ir_float(b, GPUD_FLOAT32, 100);
    struct value *turn = ir_loop_begin(b, INT32_MAX);
    struct value *carried[] = {ir_carried(b, turn, x),
                               ir_carried(b, turn, map2(b, MAP_LT, x, limit))};
    struct value *twice = map2(b, MAP_ADD, carried[0], carried[0]);
    struct value *next[] = {twice, map2(b, MAP_LT, twice, limit)};
    give(c,
         ir_loop_final(
             b,
             ir_loop_end(b, turn, &(struct loop_body){2, 0, carried, next, .active = carried[1]}),
             0));
}

static void each_unit_leaves_a_loop_by_itself_and_may_have_its_own_addresses(void **state)
{
    static const struct recipe recipe = {"doubling", doubling, {{1, {1}}}};
    struct sample *s = sample_open(&recipe, 1);
    struct plan *plan = sample_compile(s, (struct target){.batch_flops = 1e9});
    float x[] = {3, 200, NAN}, y[3], own_x = 60, own_y = 0;
    uint32_t faults[3] = {0};
    struct launch launch = {3,
                            (void *[]){x},
                            (void *[]){y},
                            faults,
                            .unit_inputs = (void *const *[]){(void *[]){NULL, NULL, &own_x}},
                            .unit_outputs = (void *const *[]){(void *[]){&own_y, NULL, NULL}}};
    assert_int_equal(cpu_run_program(&plan->program, NULL, &launch, NULL), GPUD_OK);
    assert_true(own_y == 192 && y[1] == 200 && y[2] == 120);
    plan_free(plan);
    sample_close(s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loop_gives_what_its_unrolled_form_gives),
        cmocka_unit_test(each_unit_leaves_a_loop_by_itself_and_may_have_its_own_addresses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
