/* The generated CUDA source compiles for each generation of GPU. That needs NVRTC, but no GPU. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cubin.h"
#include "backend/cuda/source/quick.h"
#include "sample.h"
#include "tests/unit/unit.h"

#define MOST_KINDS 512

struct generation {
    const char *name;
    const struct recipe *recipes;
    enum precision precision;
    int arch;
    int kind_words; /* Of a kernel's name. One of each kind is compiled; with 0, all are. */
    bool is_mixed;
};

/* The last word of a name is a digest, which would make every kernel a kind of its own. */
static size_t kind_length(const char *name, int words)
{
    if (words == 0)
        return strlen(name);
    size_t length = 0;
    for (int i = 0; i < words && name + length < strrchr(name, '_'); i++)
        length += 1 + strcspn(name + length + 1, "_");
    return length;
}

static void kernels_compile(void **state)
{
    const struct generation *g = *state;
    const struct gpu_traits gpu = gpu_traits_like(g->arch, 132);
    struct target target = gpu_target(&gpu, g->precision);
    target.reports_overflow = true;
    static struct digest kinds[MOST_KINDS];
    size_t kind_count = 0;
    for (const struct recipe *recipe = g->recipes; recipe->name; recipe++) {
        struct sample *s = sample_open(recipe, 3);
        struct plan *plan = sample_compile(s, target);
        plan->is_mixed = g->is_mixed;
        struct schedule schedule;
        gpud_error err;
        assert_int_equal(schedule_make(plan, &gpu, &schedule, NULL), GPUD_OK);
        for (const struct kernel_source *k = schedule.kernels;
             k < schedule.kernels + schedule.kernel_count; k++) {
            struct digest kind = {0};
            size_t known = 0;
            digest_add(&kind, k->name, kind_length(k->name, g->kind_words));
            while (known < kind_count && !digest_equal(kinds[known], kind))
                known++;
            if (known < kind_count)
                continue;
            assert_true(kind_count < MOST_KINDS && k->shared_bytes <= gpu.shared_bytes);
            kinds[kind_count++] = kind;
            void *cubin = NULL;
            if (cubin_compile(k->text, g->arch, g->arch, NULL, NULL, &cubin, &err) != GPUD_OK)
                fail_msg("%s, %s: %s", recipe->name, k->name, err.message);
            free(cubin);
        }
        schedule_free(&schedule);
        plan_free(plan);
        sample_close(s);
    }
}

static int count_variants(const struct node *nodes, size_t count, const char *name)
{
    int found = 0;
    for (const struct node *node = nodes; node < nodes + count; node++) {
        bool has_one = false;
        for (int i = 0; i < node->variant_count; i++)
            has_one |= strncmp(node->variants[i].name, name, strlen(name)) == 0;
        found += has_one + count_variants(node->children, node->child_count, name);
    }
    return found;
}

/* A kernel that is not offered is not checked either, and only a benchmark would miss it. */
static void fast_kernels_are_offered(void **state)
{
    static const struct {
        const char *recipe, *variant;
        enum precision precision;
        int nodes;
    } cases[] = {
        {"gated recurrence", "recurrence", PRECISION_FP16, 4},
        {"gated recurrence", "recurrence", PRECISION_FP32, 4},
        {"two directions", "recurrence", PRECISION_FP16, 1},
        {"messages", "rows", PRECISION_FP16, 2},
        {"summed messages", "wide_rows", PRECISION_FP16, 1},
        {"board layers", "line", PRECISION_FP16, 4},
        {"volume layers", "line", PRECISION_FP16, 2},
        {"volume layers", "wgmma", PRECISION_FP32, 3},
        {"grouped layers", "halo", PRECISION_FP16, 6},
        {"grouped layers", "wgmma", PRECISION_FP16, 1},
        {"volume groups", "halo", PRECISION_FP16, 2},
        {"volume groups", "depthwise", PRECISION_FP16, 1},
        {"causal layers", "wgmma", PRECISION_FP16, 4},
        {"causal layers", "depthwise", PRECISION_FP16, 1},
        {"long attention", "split", PRECISION_FP32, 4},
        {"steep attention", "pipeline", PRECISION_FP16, 3},
        {"feed forward", "wide_rows", PRECISION_FP16, 1},
        {"feed forward", "cluster", PRECISION_FP16, 1},
        {"depthwise layers", "depthwise_mma", PRECISION_FP16, 4},
    };
    const struct gpu_traits gpu = gpu_traits_like(90, 132);
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct sample *s = sample_open(recipe_named(cases[i].recipe), 3);
        struct target target = gpu_target(&gpu, cases[i].precision);
        target.reports_overflow = true;
        struct plan *plan = sample_compile(s, target);
        struct schedule schedule;
        assert_int_equal(schedule_make(plan, &gpu, &schedule, NULL), GPUD_OK);
        const int found = count_variants(schedule.nodes, schedule.node_count, cases[i].variant);
        if (found != cases[i].nodes)
            fail_msg("%s: %d nodes have %s", cases[i].recipe, found, cases[i].variant);
        schedule_free(&schedule);
        plan_free(plan);
        sample_close(s);
    }
}

static void the_quick_tier_takes_every_recipe_and_compiles_for_turing(void **state)
{
    const struct gpu_traits gpu = gpu_traits_like(75, 40);
    const struct recipe *const lists[] = {type_recipes, network_recipes, rewrite_recipes};
    struct schedule schedule;
    gpud_error err;
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        for (const struct recipe *recipe = lists[i]; recipe->name; recipe++) {
            struct sample *s = sample_open(recipe, 3);
            struct plan *plan = sample_compile(s, gpu_target(&gpu, PRECISION_FP16));
            if (schedule_make_quick(plan, &gpu, &schedule, &err) != GPUD_OK)
                fail_msg("%s: %s", recipe->name, err.message);
            schedule_free(&schedule);
            plan_free(plan);
            sample_close(s);
        }
    }
    assert_int_equal(schedule_make_quick(NULL, &gpu, &schedule, NULL), GPUD_OK);
    for (size_t i = SERVICE_KERNELS; i < schedule.kernel_count; i++) {
        void *cubin = NULL;
        if (cubin_compile(schedule.kernels[i].text, 75, 75, NULL, NULL, &cubin, &err) != GPUD_OK)
            fail_msg("%s: %s", schedule.kernels[i].name, err.message);
        free(cubin);
    }
    schedule_free(&schedule);
}

static void a_compile_that_fails_or_is_cancelled_says_so(void **state)
{
    void *cubin = NULL;
    gpud_error err;
    assert_int_equal(cubin_compile("no_such_type x;", 80, 80, NULL, NULL, &cubin, &err),
                     GPUD_INTERNAL);
    assert_non_null(strstr(err.message, "no_such_type"));
    const struct compile_watch cancelled = {true, NEVER},
                               late = {false, clock_now_ns() + NS_PER_MS};
    assert_int_equal(cubin_compile("", 80, 80, NULL, &late, &cubin, &err), GPUD_UNSUPPORTED);
    assert_int_equal(cubin_compile("", 80, 80, NULL, &cancelled, &cubin, &err), GPUD_CANCELLED);
    assert_null(cubin);
}

int main(int argc, char **argv)
{
    static struct generation generations[] = {
        {"every_operation_on_every_type", type_recipes, PRECISION_FP32, 75, 0},
        {"turing", network_recipes, PRECISION_FP16, 75, 2},
        {"ampere", network_recipes, PRECISION_FP32, 80, 2},
        {"hopper", network_recipes, PRECISION_FP16, 90, 3},
        {"rewrites", rewrite_recipes, PRECISION_FP16, 90, 2},
        {"mixed_batches", network_recipes, PRECISION_FP16, 90, 1, true},
        {"blackwell", network_recipes, PRECISION_BF16, 120, 2},
    };
    struct CMUnitTest tests[3 + ARRAY_LEN(generations)] = {
        cmocka_unit_test(the_quick_tier_takes_every_recipe_and_compiles_for_turing),
        cmocka_unit_test(a_compile_that_fails_or_is_cancelled_says_so),
        cmocka_unit_test(fast_kernels_are_offered)};
    for (size_t i = 0; i < ARRAY_LEN(generations); i++)
        tests[3 + i] = (struct CMUnitTest){generations[i].name, kernels_compile,
                                           .initial_state = &generations[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
