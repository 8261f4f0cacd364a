/* The GPU, and the GPU's layouts on the CPU, against the plain CPU backend. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "sample.h"
#include "tests/unit/unit.h"

#define MOST_ELEMENTS 200000

/* Against fp32 these cover what rounding does to a whole network, which is much in bf16. So each
 * candidate for a step is also checked alone, on numbers whose sums are exact: see main(). */
static const double tolerances[PRECISION_COUNT] = {1e-4, 2e-2, 2e-2, 2e-1};

static const char *wanted_recipe = "";

static struct backend *open_or_skip(const char *device, enum precision precision)
{
    struct backend *backend = NULL;
    gpud_error err;
    if (backend_open(&(struct backend_options){device, precision}, &backend, &err) != GPUD_OK) {
        assert_int_equal(err.status, GPUD_UNAVAILABLE);
        skip();
    }
    return backend;
}

/* Goes on past a failure, and returns how many there were. */
static int compare(const struct recipe *recipes, int64_t most_rows, struct backend *backend,
                   struct target target)
{
    struct backend *cpu = open_or_skip("cpu", PRECISION_FP32);
    int failures = 0;
    for (const struct recipe *recipe = recipes; recipe->name; recipe++) {
        if (!strstr(recipe->name, wanted_recipe))
            continue;
        const struct shape *first = &recipe->inputs[0];
        int64_t rows = min_i64(most_rows, MOST_ELEMENTS / shape_span(first, 1, first->rank));
        struct sample *s = sample_open(recipe, rows);
        struct answer got, expected;
        gpud_error err;
        const char *why = err.message;
        if (sample_run(s, cpu, cpu->target, &expected, &err) == GPUD_OK &&
            sample_run(s, backend, target, &got, &err) == GPUD_OK)
            why = answer_mismatch(&got, &expected, tolerances[target.precision]);
        if (why)
            print_error("%s, %d rows, %s: %s\n", recipe->name, (int)rows,
                        precision_names[target.precision], why);
        failures += why != NULL;
        sample_close(s);
    }
    cpu->ops->close(cpu);
    return failures;
}

static void padding_and_narrowing_keep_results(void **state)
{
    for (enum precision precision = 0; precision < PRECISION_COUNT; precision++) {
        struct backend *cpu = open_or_skip("cpu", precision);
        const struct target target = {precision, true, 1e9, .reports_overflow = true};
        assert_int_equal(
            compare(network_recipes, 3, cpu, target) + compare(rewrite_recipes, 3, cpu, target), 0);
        cpu->ops->close(cpu);
    }
}

static void cuda_matches_cpu_on_every_type(void **state)
{
    struct backend *gpu = open_or_skip("cuda", PRECISION_FP32);
    assert_int_equal(compare(type_recipes, 5, gpu, gpu->target), 0);
    gpu->ops->close(gpu);
}

static void cuda_matches_cpu_on_networks(void **state)
{
    struct backend *gpu = open_or_skip("cuda", *(enum precision *)*state);
    assert_int_equal(compare(network_recipes, 700, gpu, gpu->target) +
                         compare(rewrite_recipes, 700, gpu, gpu->target),
                     0);
    gpu->ops->close(gpu);
}

static void the_comparison_rejects_a_stray_nan(void **state)
{
    float right[] = {1, 2, NAN}, stray[] = {1, NAN, NAN}, missing[] = {1, 2, 3};
    struct answer expected = {1, {GPUD_FLOAT32}, {3}, {right}}, got = expected;
    assert_null(answer_mismatch(&got, &expected, 1e-4));
    got.data[0] = stray;
    assert_non_null(answer_mismatch(&got, &expected, 1e-4));
    got.data[0] = missing;
    assert_non_null(answer_mismatch(&got, &expected, 1e-4));
}

#define AT_PRECISION(name, which)                                                                 \
    {                                                                                             \
        "cuda_matches_cpu_in_" name, cuda_matches_cpu_on_networks, NULL, NULL, &precisions[which] \
    }

/* An argument selects tests by a pattern such as "*fp16", and a second selects recipes by a part of
 * their names. */
int main(int argc, char **argv)
{
    static enum precision precisions[] = {PRECISION_FP32, PRECISION_TF32, PRECISION_FP16,
                                          PRECISION_BF16};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_comparison_rejects_a_stray_nan),
        cmocka_unit_test(padding_and_narrowing_keep_results),
        cmocka_unit_test(cuda_matches_cpu_on_every_type),
        AT_PRECISION("fp32", PRECISION_FP32),
        AT_PRECISION("tf32", PRECISION_TF32),
        AT_PRECISION("fp16", PRECISION_FP16),
        AT_PRECISION("bf16", PRECISION_BF16),
    };
    setenv("GPUD_CUDA_TEST", "check-all", false);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (argc > 2)
        wanted_recipe = argv[2];
    return cmocka_run_group_tests(tests, NULL, NULL);
}
