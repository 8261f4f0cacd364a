/* The algorithms of cuBLAS and cuDNN that are never tried. This needs neither library. */
#include "backend/cuda/libraries/known_faults.h"
#include "tests/unit/unit.h"

static void known_faults_are_excluded_only_where_they_occur(void **state)
{
    const struct library_versions hopper = {90, 130100, 91300}, blackwell = {100, 130100, 91600};
    assert_true(blas_is_faulty(hopper, (struct blas_algorithm){66, 4, 11528}));
    assert_false(blas_is_faulty(hopper, (struct blas_algorithm){66, 4, 11520}));
    assert_false(blas_is_faulty(hopper, (struct blas_algorithm){66, 1, 11528}));
    assert_true(blas_is_faulty(blackwell, (struct blas_algorithm){66, 1, 64}));
    assert_true(dnn_is_faulty(hopper, 23, true));
    assert_false(dnn_is_faulty(hopper, 23, false));
    assert_false(dnn_is_faulty(blackwell, 23, true));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_faults_are_excluded_only_where_they_occur),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
