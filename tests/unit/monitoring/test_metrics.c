#include "../unit.h"

#include <string.h>

#include "common/clock.h"
#include "server/metrics.h"

static const struct backend gpu = {
    .kind = "cuda", .name = "A \"big\" card", .target.precision = PRECISION_FP16};

static void numbers_appear_in_their_units_and_buckets(void **state)
{
    static const char *const lines[] = {
        "gpud_requests_total{model=\"net\",outcome=\"ok\"} 18446744073709551615\n",
        "gpud_requests_total{model=\"net\",outcome=\"timeout\"} 2\n",
        "gpud_requests_total{model=\"a\\\\b\\\"c\\nd\",outcome=\"ok\"} 0\n",
        "gpud_batches_total{model=\"net\"} 3\n",
        "gpud_queue_duration_seconds_bucket{model=\"net\",le=\"1e-06\"} 0\n",
        "gpud_queue_duration_seconds_bucket{model=\"net\",le=\"2e-06\"} 1\n",
        "gpud_queue_duration_seconds_bucket{model=\"net\",le=\"4e-06\"} 2\n",
        "gpud_queue_duration_seconds_bucket{model=\"net\",le=\"16.777216\"} 2\n",
        "gpud_queue_duration_seconds_bucket{model=\"net\",le=\"+Inf\"} 3\n",
        "gpud_queue_duration_seconds_sum{model=\"net\"} 20.000004001\n",
        "gpud_queue_duration_seconds_count{model=\"net\"} 3\n",
        "gpud_run_duration_seconds_count{model=\"net\"} 0\n",
        "gpud_batch_size_bucket{model=\"net\",le=\"32\"} 0\n",
        "gpud_batch_size_bucket{model=\"net\",le=\"65536\"} 1\n",
        "gpud_batch_size_count{model=\"net\"} 2\n",
        "gpud_batch_size_sum{model=\"net\"} 100064\n",
        "\ngpud_connections 4\n",
        "\ngpud_pool_used_bytes 5\n",
        "\ngpud_pool_reserved_bytes 6\n",
        "\ngpud_device_allocations_total 7\n",
        "\ngpud_device_memory_total_bytes 85899345920\n",
        "\ngpud_device_utilization_ratio 0\n",
        "\ngpud_device_temperature_celsius 41.5\n",
        "precision=\"fp16\",device=\"cuda\",device_name=\"A \\\"big\\\" card\"} 1\n",
    };
    struct model_stats odd = {.name = "a\\b\"c\nd"};
    struct model_stats net = {.name = "net",
                              .next = &odd,
                              .requests = {[GPUD_OK] = UINT64_MAX, [GPUD_TIMEOUT] = 2},
                              .batches = 3};
    histogram_add(&net.queue_time, 2000, NS_PER_US);
    histogram_add(&net.queue_time, 2001, NS_PER_US);
    histogram_add(&net.queue_time, 20 * NS_PER_S, NS_PER_US);
    histogram_add(&net.batch_units, 64, 1);
    histogram_add(&net.batch_units, 100000, 1);
    struct stats stats = {.models = &net,
                          .connections = 4,
                          .pool_used_bytes = 5,
                          .pool_reserved_bytes = 6,
                          .device_allocations = 7};
    struct device_readings readings = {
        .memory_total_bytes = 80.0 * GIB, .power_watts = -1, .temperature_celsius = 41.5};

    struct text out = {0};
    metrics_write(&out, &stats, &gpu, &readings);
    for (size_t i = 0; i < ARRAY_LEN(lines); i++) {
        if (!strstr(out.chars, lines[i]))
            fail_msg("missing: %s", lines[i]);
    }
    assert_null(strstr(out.chars, "gpud_device_power_watts"));
    text_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_appear_in_their_units_and_buckets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
