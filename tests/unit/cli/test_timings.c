#include "tests/unit/unit.h"

#include <math.h>

#include "cli/timings.h"

static void a_time_is_kept_to_a_fifth_of_a_percent(void **state)
{
    for (uint64_t ns = 1; ns < UINT64_C(1000000000000); ns += ns / 7 + 1) {
        struct timings t = {0};
        timings_add(&t, 5, 5 + ns);
        double kept_ns = 1000 * timings_quantile_us(&t, 0.5);
        if (fabs(kept_ns - (double)ns) > 0.002 * (double)ns)
            fail_msg("%llu ns became %f", (unsigned long long)ns, kept_ns);
    }
}

static void merged_timings_cover_all_calls(void **state)
{
    struct timings fast = {0}, slow = {0}, none = {0}, all = {0};
    for (uint64_t i = 1; i <= 50; i++) {
        timings_add(&fast, 1000 * i, 1000 * i + i);
        timings_add(&slow, 2000 * i, 2000 * i + 50 + i);
    }
    timings_merge(&all, &slow);
    timings_merge(&all, &none);
    timings_merge(&all, &fast);

    assert_int_equal(all.calls, 100);
    assert_int_equal(all.first_start_ns, 1000);
    assert_int_equal(all.last_end_ns, 100100);
    assert_int_equal(lround(1000 * timings_quantile_us(&all, 0.5)), 50);
    assert_int_equal(lround(1000 * timings_quantile_us(&all, 0.99)), 99);
    assert_int_equal(lround(1000 * timings_quantile_us(&all, 1)), 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_time_is_kept_to_a_fifth_of_a_percent),
        cmocka_unit_test(merged_timings_cover_all_calls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
