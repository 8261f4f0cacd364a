/* What the compiler decides: the unit of batching, what is fused, and what stays wide. */
#include <math.h>
#include <string.h>

#include "compiler/fold.h"
#include "sample.h"
#include "tests/unit/unit.h"

static const struct target gpu_like = {PRECISION_FP16, true, 1e11};

static struct value *row_count(struct canvas *c)
{
    return ir_sizes(c->b, c->in[0]->shape.dims, 1);
}

static void merges_and_splits_rows(struct canvas *c)
{
    int64_t merged;
    fold_sizes(c->b, map2(c->b, MAP_MUL, row_count(c), ir_int(c->b, GPUD_INT64, 3)), &merged, 1);
    struct value *pairs = softmax(c, ir_reshape(c->b, c->in[0], SHAPE(merged, 2)));
    give(c, ir_reshape(c->b, pairs, c->in[0]->shape));
}

static void moves_rows_inwards(struct canvas *c)
{
    int64_t rows = c->in[0]->shape.dims[0];
    give(c, ir_reshape(c->b, ir_move_axis(c->b, c->in[0], 0, 1), SHAPE(6 * rows)));
}

static void reshapes_across_rows(struct canvas *c)
{
    give(c, ir_reshape(c->b, c->in[0], SHAPE(6, c->in[0]->shape.dims[0])));
}

static void adds_rows_in_two_orders(struct canvas *c)
{
    struct shape flat = SHAPE(6 * c->in[0]->shape.dims[0]);
    give(c, map2(c->b, MAP_ADD, ir_reshape(c->b, c->in[0], flat),
                 ir_reshape(c->b, ir_move_axis(c->b, c->in[0], 0, 1), flat)));
}

static void sums_rows(struct canvas *c)
{
    give(c, ir_reduce(c->b, MAP_ADD, c->in[0], 1 << 0));
}

static void pairs_rows(struct canvas *c)
{
    give(c, ir_matmul(c->b, c->in[0], ir_move_axis(c->b, c->in[0], 0, 1)));
}

static void reverses_rows(struct canvas *c)
{
    int64_t rows = c->in[0]->shape.dims[0];
    give(c, ir_slice(c->b, c->in[0], 0, rows - 1, rows, -1));
}

static void numbers_rows(struct canvas *c)
{
    give(c, ir_iota(c->b, c->in[0]->shape.dims[0]));
}

static void divides_by_the_row_count(struct canvas *c)
{
    give(c, map2(c->b, MAP_DIV, c->in[0], ir_cast(c->b, row_count(c), GPUD_FLOAT32)));
}

static void branches_on_the_row_count(struct canvas *c)
{
    int64_t few = 0;
    fold_ints(c->b, map2(c->b, MAP_LT, row_count(c), ir_int(c->b, GPUD_INT64, 100)), &few, 1);
    give(c, map1(c->b, few ? MAP_EXP : MAP_TANH, c->in[0]));
}

static void shares_a_draw(struct canvas *c)
{
    give(c, map2(c->b, MAP_ADD, c->in[0], ir_random(c->b, SHAPE(6))));
}

static void rows_are_the_unit_only_when_proved_independent(void **state)
{
    static const struct {
        const char *name;
        void (*draw)(struct canvas *c);
        const char *reason; /* NULL: rows are the unit. */
    } cases[] = {
        {"merged and split", merges_and_splits_rows, NULL},
        {"moved inwards", moves_rows_inwards, NULL},
        {"reshaped across", reshapes_across_rows, "reshapes across rows"},
        {"in two orders", adds_rows_in_two_orders, "pairs rows"},
        {"summed", sums_rows, "along the rows"},
        {"paired", pairs_rows, "pairs rows"},
        {"reversed", reverses_rows, "along the rows"},
        {"numbered", numbers_rows, "numbers the rows"},
        {"counted", divides_by_the_row_count, "number of rows"},
        {"branched on", branches_on_the_row_count, "number of rows"},
        {"one draw for all", shares_a_draw, "random draw"},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        /* With one row, none of these mixes anything. The proof must not depend on the call. */
        struct recipe recipe = {cases[i].name, cases[i].draw, {{2, {ROWS, 6}}}};
        struct sample *s = sample_open(&recipe, 1);
        struct plan *plan = sample_compile(s, gpu_like);
        const char *reason = plan->batching == BATCH_ROWS ? NULL : plan->batching_reason;
        if (cases[i].reason ? !reason || !strstr(reason, cases[i].reason) : reason != NULL)
            fail_msg("%s: %s", cases[i].name, reason ? reason : "batched by rows");
        plan_free(plan);
        sample_close(s);
    }
}

static void residual_layer(struct canvas *c)
{
    struct value *h = dense_layer(c, c->in[0], 16);
    h = map2(c->b, MAP_MUL, h, weights(c, 1, SHAPE(16)));
    h = map1(c->b, MAP_RELU, h);
    give(c, map1(c->b, MAP_RELU, map2(c->b, MAP_ADD, dense_layer(c, h, 16), h)));
}

static void lone_softmax(struct canvas *c)
{
    give(c, softmax(c, c->in[0]));
}

static void three_heads(struct canvas *c)
{
    for (int64_t width = 1; width <= 3; width++)
        give(c, dense_layer(c, c->in[0], width));
}

struct census {
    int kernels, matmuls, convs, attentions, tower_length;
    int kernel_launches; /* Those that are no product's epilogue. */
    int64_t most_iterations, attended_diagonals;
    double flops;
};

static struct census take_census(const struct recipe *recipe)
{
    struct sample *s = sample_open(recipe, 2);
    struct plan *plan =
        sample_compile(s, (struct target){PRECISION_FP16, true, 1e11, 1U << GPUD_FLOAT16, 512});
    struct census census = {.flops = plan->unit_flops};
    for (size_t i = 0; i < plan->program.step_count; i++) {
        const struct step *step = &plan->program.steps[i];
        bool is_region = step->kind == STEP_REGION;
        census.kernels += step->kind == STEP_KERNEL;
        census.kernel_launches += (step->kind == STEP_KERNEL && !step->joins_previous) -
                                  (is_region && step->region.kind == REGION_EPILOGUE);
        if (step->kind == STEP_KERNEL)
            census.most_iterations = max_i64(census.most_iterations, step->kernel.iterations);
        census.matmuls += step->kind == STEP_MATMUL;
        census.convs += step->kind == STEP_CONV;
        census.attentions += is_region && step->region.kind == REGION_ATTENTION;
        if (is_region && step->region.kind == REGION_ATTENTION)
            census.attended_diagonals +=
                step->region.attention->band.last - step->region.attention->band.first + 1;
        census.tower_length +=
            is_region && step->region.kind == REGION_TOWER ? (int)step->body_count : 0;
    }
    plan_free(plan);
    sample_close(s);
    return census;
}

static void steps_are_as_few_as_the_patterns_allow(void **state)
{
    static const struct {
        struct recipe recipe;
        int kernels, matmuls;
    } cases[] = {
        {{"scale, bias, residual and ReLU", residual_layer, {{2, {ROWS, 13}}}}, 2, 2},
        {{"softmax", lone_softmax, {{3, {ROWS, 5, 33}}}}, 1, 0},
        {{"heads", three_heads, {{2, {ROWS, 13}}}}, 4, 1},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct census got = take_census(&cases[i].recipe);
        if (got.kernels != cases[i].kernels || got.matmuls != cases[i].matmuls)
            fail_msg("%s: %d kernels, %d matmuls", cases[i].recipe.name, got.kernels, got.matmuls);
    }
}

static void towers_and_attentions_are_found(void **state)
{
    struct census tower = take_census(recipe_named("tower of 64"));
    assert_int_equal(tower.convs, 5);
    assert_int_equal(tower.tower_length, 4);
    assert_int_equal(take_census(recipe_named("odd convolutions")).tower_length, 0);
    assert_int_equal(take_census(recipe_named("attention")).attentions, 4);
    assert_int_equal(take_census(recipe_named("shared attention")).attentions, 2);
    assert_int_equal(take_census(recipe_named("learned queries")).attentions, 1);
    assert_int_equal(take_census(recipe_named("stored constants")).attentions, 1);
}

static void rows_end_with_the_scatter_that_adds_them(void **state)
{
    struct sample *s = sample_open(recipe_named("summed messages"), 3);
    struct plan *plan = sample_compile(s, gpu_like);
    int found = 0;
    for (size_t i = 0; i < plan->program.step_count; i++) {
        const struct step *step = &plan->program.steps[i];
        found += step->kind == STEP_REGION && step->region.kind == REGION_ROWS &&
                 step[step->body_count].kind == STEP_SCATTER;
    }
    assert_int_equal(found, 2);
    plan_free(plan);
    sample_close(s);
}

static void attention_leaves_out_only_the_keys_that_a_band_hides(void **state)
{
    assert_int_equal(take_census(recipe_named("banded attention")).attended_diagonals,
                     333 + 80 + 2 * 665);
}

static void small_groups_and_ensembles_take_few_steps(void **state)
{
    /* One kernel pads the input, one is the norm, and one cuts the output. */
    assert_int_equal(take_census(recipe_named("small group norm")).kernels, 3);
    struct census ensemble = take_census(recipe_named("ensemble"));
    assert_int_equal(ensemble.matmuls, 1);
    assert_int_equal(ensemble.convs, 2);
    assert_int_equal(take_census(recipe_named("cell for each token")).matmuls, 1);
}

/* Each count includes a kernel for the input and one for the output. */
static void rewrites_spare_passes_over_memory(void **state)
{
    static const struct {
        const char *recipe;
        int kernel_launches;
    } cases[] = {
        {"odd norms", 5},         {"odd depthwise", 2},   {"gates", 2},
        {"rotary embedding", 2},  {"shifted windows", 3}, {"repeated edges", 3},
        {"explicit zeros", 2},    {"causal layers", 2},   {"latent for each point", 2},
        {"ragged group norm", 5}, {"long columns", 2},    {"two states", 3},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const int got = take_census(recipe_named(cases[i].recipe)).kernel_launches;
        if (got != cases[i].kernel_launches)
            fail_msg("%s: %d launches of kernels", cases[i].recipe, got);
    }
}

static void no_work_is_repeated_for_each_column_or_point(void **state)
{
    assert_in_range(take_census(recipe_named("norm of an input")).most_iterations, 301, 304);
    assert_true(take_census(recipe_named("latent for each point")).flops < 53 * 200 * 40);
}

static void masks_and_scales(struct canvas *c)
{
    struct value *large = ir_float(c->b, GPUD_FLOAT32, 1e8), *h = dense_layer(c, c->in[0], 8);
    struct value *scaled = map2(c->b, MAP_MUL, h, large);
    give(c, map2(c->b, MAP_MUL, dense_layer(c, h, 3), ir_float(c->b, GPUD_FLOAT32, 6e4)));
    give(c, map2(c->b, MAP_SUB, dense_layer(c, h, 5), large));
    give(c, dense_layer(c, scaled, 2));
}

static void numbers_beyond_float16_stay_wide(void **state)
{
    static const struct recipe recipe = {"wide", masks_and_scales, {{2, {ROWS, 4}}}};
    struct sample *s = sample_open(&recipe, 50);
    struct backend *cpu = NULL;
    struct answer narrow, wide;
    assert_int_equal(backend_open(&(struct backend_options){"cpu"}, &cpu, NULL), GPUD_OK);
    assert_int_equal(sample_run(s, cpu, gpu_like, &narrow, NULL), GPUD_OK);
    assert_int_equal(sample_run(s, cpu, cpu->target, &wide, NULL), GPUD_OK);
    static const float scales[] = {6e4F, 1e4F, 1e8F};
    for (size_t o = 0; o < ARRAY_LEN(scales); o++) {
        for (size_t i = 0; i < narrow.elements[o]; i++) {
            float got = ((float *)narrow.data[o])[i], wanted = ((float *)wide.data[o])[i];
            if (!(fabsf(got - wanted) < scales[o] / 100))
                fail_msg("output %zu, element %zu: %g, not %g", o, i, got, wanted);
        }
    }
    cpu->ops->close(cpu);
    sample_close(s);
}

static void wide_product(struct canvas *c)
{
    struct value *large = ir_expand(c->b, ir_float(c->b, GPUD_FLOAT16, 255), SHAPE(300, 2));
    struct value *x = map2(c->b, MAP_MAX, ir_cast(c->b, c->in[0], GPUD_FLOAT16),
                           ir_float(c->b, GPUD_FLOAT16, 127));
    give(c, ir_matmul_wide(c->b, x, large));
}

static void a_product_of_halves_may_keep_its_float32_sums(void **state)
{
    static const struct recipe recipe = {"wide", wide_product, {{2, {ROWS, 300}}}};
    struct sample *s = sample_open(&recipe, 2);
    struct backend *cpu = NULL;
    struct answer got;
    assert_int_equal(backend_open(&(struct backend_options){"cpu"}, &cpu, NULL), GPUD_OK);
    assert_int_equal(sample_run(s, cpu, (struct target){PRECISION_FP32, true, 1e9}, &got, NULL),
                     GPUD_OK);
    assert_int_equal(got.dtypes[0], GPUD_FLOAT32);
    assert_true(((float *)got.data[0])[3] == 127 * 255 * 300);
    cpu->ops->close(cpu);
    sample_close(s);
}

static void a_builder_takes_bounded_memory(void **state)
{
    struct builder *b = builder_create(false);
    assert_non_null(builder_alloc(b, 2, MIB));
    assert_null(builder_alloc(b, 4095, MIB)); /* It is the total that counts. */
    assert_int_equal(builder_status(b, NULL), GPUD_UNSUPPORTED);
    builder_free(b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_are_the_unit_only_when_proved_independent),
        cmocka_unit_test(steps_are_as_few_as_the_patterns_allow),
        cmocka_unit_test(towers_and_attentions_are_found),
        cmocka_unit_test(rows_end_with_the_scatter_that_adds_them),
        cmocka_unit_test(attention_leaves_out_only_the_keys_that_a_band_hides),
        cmocka_unit_test(small_groups_and_ensembles_take_few_steps),
        cmocka_unit_test(rewrites_spare_passes_over_memory),
        cmocka_unit_test(no_work_is_repeated_for_each_column_or_point),
        cmocka_unit_test(numbers_beyond_float16_stay_wide),
        cmocka_unit_test(a_product_of_halves_may_keep_its_float32_sums),
        cmocka_unit_test(a_builder_takes_bounded_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
