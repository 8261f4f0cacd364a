/* The generated CUDA source compiles. That needs NVRTC, but no GPU. */
#include <stdlib.h>

#include "backend/cuda/cubin.h"
#include "backend/cuda/source/schedule.h"
#include "sample.h"
#include "tests/unit/unit.h"

static void compile_all(const struct recipe *recipes, enum precision precision, int arch)
{
    const struct gpu_traits gpu = {arch, 132, arch >= 90 ? 227 * KIB : 64 * KIB};
    for (const struct recipe *recipe = recipes; recipe->name; recipe++) {
        struct sample *s = sample_open(recipe, 3);
        struct plan *plan = sample_compile(s, (struct target){precision, true, 1e11});
        struct schedule schedule;
        void *cubin = NULL;
        gpud_error err;
        if (schedule_make(plan, &gpu, &schedule, &err) != GPUD_OK ||
            cubin_compile(schedule.source.chars, arch, NULL, &cubin, &err) != GPUD_OK)
            fail_msg("%s: %s", recipe->name, err.message);
        free(cubin);
        schedule_free(&schedule);
        plan_free(plan);
        sample_close(s);
    }
}

static void every_operation_compiles_for_every_type(void **state)
{
    compile_all(type_recipes, PRECISION_FP32, 75);
}

static void networks_compile_for_turing(void **state)
{
    compile_all(network_recipes, PRECISION_FP16, 75);
}

static void networks_compile_for_ampere(void **state)
{
    compile_all(network_recipes, PRECISION_TF32, 80);
}

static void networks_compile_for_hopper(void **state)
{
    compile_all(network_recipes, PRECISION_FP16, 90);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operation_compiles_for_every_type),
        cmocka_unit_test(networks_compile_for_turing),
        cmocka_unit_test(networks_compile_for_ampere),
        cmocka_unit_test(networks_compile_for_hopper),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
