#include "server/metrics.h"

#include <inttypes.h>
#include <string.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/log_queue.h"

struct family {
    const char *name, *type, *help;
    size_t offset; /* Of its field, in the struct that its table describes. */
};

static const struct family daemon_families[] = {
    {"gpud_restarts_total", "counter", "Times that the daemon lost its device and started afresh.",
     offsetof(struct stats, restarts)},
    {"gpud_connections", "gauge", "Open connections of the native protocol.",
     offsetof(struct stats, connections)},
    {"gpud_pool_used_bytes", "gauge", "Device memory that the pool has lent out.",
     offsetof(struct stats, pool_used_bytes)},
    {"gpud_pool_reserved_bytes", "gauge", "Device memory that the pool holds, lent or not.",
     offsetof(struct stats, pool_reserved_bytes)},
    {"gpud_pool_limit_bytes", "gauge", "The most device memory that the pool may hold.",
     offsetof(struct stats, pool_limit_bytes)},
    {"gpud_pool_tensor_bytes", "gauge", "Device memory in clients' tensors.",
     offsetof(struct stats, tensor_bytes)},
    {"gpud_pool_tensor_limit_bytes", "gauge",
     "The room that models and the reserve leave for tensors.",
     offsetof(struct stats, tensor_limit_bytes)},
    {"gpud_pool_waiting_allocations", "gauge", "Allocations of device tensors that wait for room.",
     offsetof(struct stats, waiting_allocations)},
    {"gpud_plan_host_bytes", "gauge", "Host memory that compiled plans are estimated to hold.",
     offsetof(struct stats, plan_host_bytes)},
    {"gpud_pinned_bytes", "gauge", "Host memory that is pinned for the device.",
     offsetof(struct stats, pinned_bytes)},
    {"gpud_device_allocations_total", "counter", "Times that the pool took memory from the device.",
     offsetof(struct stats, device_allocations)},
};

static const struct family model_families[] = {
    {"gpud_batches_total", "counter", "Batches that have run, by model.",
     offsetof(struct model_stats, batches)},
    {"gpud_mixed_batches_total", "counter",
     "Those of gpud_batches_total that were shared with other models or versions.",
     offsetof(struct model_stats, mixed_batches)},
    {"gpud_batches_ahead_total", "counter",
     "Those of gpud_batches_total that were launched before their calls came.",
     offsetof(struct model_stats, batches_ahead)},
    {"gpud_fp16_overflows_total", "counter",
     "Requests that left the range of fp16, and were run again in tf32.",
     offsetof(struct model_stats, overflows)},
    {"gpud_result_cache_hits_total", "counter", "Rows that the result cache spared the device.",
     offsetof(struct model_stats, cache_hits)},
    {"gpud_result_cache_misses_total", "counter", "Rows that the result cache lacked.",
     offsetof(struct model_stats, cache_misses)},
    {"gpud_compiles_total", "counter", "Plans that were compiled, or failed to be, by model.",
     offsetof(struct model_stats, compiles)},
    {"gpud_tuning_plans", "gauge", "Plans that are still being tuned, and are slow meanwhile.",
     offsetof(struct model_stats, tunings)},
    {"gpud_plan_evictions_total", "counter", "Idle plans that were freed to make room, by model.",
     offsetof(struct model_stats, evictions)},
    {"gpud_input_bytes_total", "counter", "Bytes of inputs that went to plans, with their padding.",
     offsetof(struct model_stats, input_bytes)},
    {"gpud_padding_bytes_total", "counter", "The padding among gpud_input_bytes_total.",
     offsetof(struct model_stats, padding_bytes)},
};

static const struct family client_families[] = {
    {"gpud_client_tensor_bytes", "gauge", "Device memory in one connection's tensors.",
     offsetof(struct client_stats, tensor_bytes)},
    {"gpud_client_pinned_bytes", "gauge", "Host memory that is pinned for one connection.",
     offsetof(struct client_stats, pinned_bytes)},
};

static const struct family reading_families[] = {
    {"gpud_device_memory_used_bytes", "gauge", "Device memory in use, by all processes.",
     offsetof(struct device_readings, memory_used_bytes)},
    {"gpud_device_memory_total_bytes", "gauge", "All of the device's memory.",
     offsetof(struct device_readings, memory_total_bytes)},
    {"gpud_device_utilization_ratio", "gauge", "The share of recent time in which a kernel ran.",
     offsetof(struct device_readings, utilization_ratio)},
    {"gpud_device_power_watts", "gauge", "The power that the device draws.",
     offsetof(struct device_readings, power_watts)},
    {"gpud_device_temperature_celsius", "gauge", "The device's temperature.",
     offsetof(struct device_readings, temperature_celsius)},
};

static const struct histogram_family {
    struct family family;
    size_t bounds;    /* How many of the histogram's bounds are shown. */
    uint64_t step;    /* The first bound, in the units of the histogram's sum. */
    uint64_t divisor; /* From those units to the metric's. */
} histogram_families[] = {
    {{"gpud_queue_duration_seconds", "histogram", "From a request's arrival to its first batch.",
      offsetof(struct model_stats, queue_time)},
     HISTOGRAM_BOUNDS,
     NS_PER_US,
     NS_PER_S},
    {{"gpud_run_duration_seconds", "histogram", "From a batch's launch to its end.",
      offsetof(struct model_stats, run_time)},
     HISTOGRAM_BOUNDS,
     NS_PER_US,
     NS_PER_S},
    {{"gpud_batch_size", "histogram", "Rows in a batch, or requests if the model mixes its rows.",
      offsetof(struct model_stats, batch_units)},
     17,
     1,
     1},
};

static const void *field(const void *record, const struct family *family)
{
    return (const char *)record + family->offset;
}

static void write_heading(struct text *out, const struct family *family)
{
    text_printf(out, "# HELP %s %s\n# TYPE %s %s\n", family->name, family->help, family->name,
                family->type);
}

static void write_label(struct text *out, const char *name, const char *value)
{
    text_printf(out, "%s=\"", name);
    for (;; value++) {
        size_t plain = strcspn(value, "\\\"\n");
        text_printf(out, "%.*s", (int)plain, value);
        value += plain;
        if (!*value)
            break;
        text_printf(out, "\\%c", *value == '\n' ? 'n' : *value);
    }
    text_printf(out, "\"");
}

/* Leaves the labels open. */
static void start_sample(struct text *out, const struct family *family, const char *suffix,
                         const struct model_stats *model)
{
    text_printf(out, "%s%s{", family->name, suffix);
    write_label(out, "model", model->name);
}

static void write_info(struct text *out, const struct backend *backend)
{
    static const struct family info = {"gpud_info", "gauge", "Always 1; see its labels."};
    write_heading(out, &info);
    text_printf(out, "%s{release=\"%s\",precision=\"%s\",device=\"%s\",", info.name, GPUD_VERSION,
                precision_names[backend->target.precision], backend->kind);
    write_label(out, "device_name", backend->name);
    text_printf(out, "} 1\n");
}

static void write_dropped_log_lines(struct text *out)
{
    static const struct family dropped = {"gpud_log_dropped_lines_total", "counter",
                                          "Log lines that standard error did not take."};
    write_heading(out, &dropped);
    text_printf(out, "%s %" PRIu64 "\n", dropped.name, log_queue_dropped_lines());
}

static void write_compile_seconds(struct text *out, const struct model_stats *models)
{
    static const struct family seconds = {"gpud_compile_seconds_total", "counter",
                                          "Time spent making plans, by model."};
    write_heading(out, &seconds);
    for (const struct model_stats *model = models; model; model = model->next) {
        start_sample(out, &seconds, "", model);
        text_printf(out, "} %.15g\n", (double)atomic_load(&model->compile_ns) / NS_PER_S);
    }
}

static void write_model_counters(struct text *out, const struct model_stats *models)
{
    static const struct family requests = {"gpud_requests_total", "counter",
                                           "Requests that have ended, by model and outcome."};
    write_heading(out, &requests);
    for (const struct model_stats *model = models; model; model = model->next) {
        for (int status = 0; status < STATUS_COUNT; status++) {
            start_sample(out, &requests, "", model);
            text_printf(out, ",outcome=\"%s\"} %" PRIu64 "\n", status_name((gpud_status)status),
                        atomic_load(&model->requests[status]));
        }
    }
    for (size_t i = 0; i < ARRAY_LEN(model_families); i++) {
        const struct family *family = &model_families[i];
        write_heading(out, family);
        for (const struct model_stats *model = models; model; model = model->next) {
            const _Atomic uint64_t *value = field(model, family);
            start_sample(out, family, "", model);
            text_printf(out, "} %" PRIu64 "\n", atomic_load(value));
        }
    }
}

/* Each count is read once, so the buckets and the total agree while the device thread adds more. */
static void write_histogram(struct text *out, const struct histogram_family *kind,
                            const struct model_stats *model)
{
    const struct family *family = &kind->family;
    const struct histogram *histogram = field(model, family);
    uint64_t total = 0;
    for (size_t i = 0; i <= HISTOGRAM_BOUNDS; i++) {
        total += atomic_load(&histogram->counts[i]);
        if (i < kind->bounds) {
            double bound = (double)(kind->step << i) / (double)kind->divisor;
            start_sample(out, family, "_bucket", model);
            text_printf(out, ",le=\"%.15g\"} %" PRIu64 "\n", bound, total);
        }
    }
    start_sample(out, family, "_bucket", model);
    text_printf(out, ",le=\"+Inf\"} %" PRIu64 "\n", total);
    start_sample(out, family, "_sum", model);
    text_printf(out, "} %.15g\n", (double)atomic_load(&histogram->sum) / (double)kind->divisor);
    start_sample(out, family, "_count", model);
    text_printf(out, "} %" PRIu64 "\n", total);
}

/* Each connection is a new series, so only those that hold something are shown. */
static void write_clients(struct text *out, const struct family *family,
                          const struct client_stats *clients)
{
    write_heading(out, family);
    for (const struct client_stats *client = clients; client; client = client->next) {
        uint64_t value = atomic_load((const _Atomic uint64_t *)field(client, family));
        if (value == 0)
            continue;
        text_printf(out, "%s{client=\"%" PRIu64 "\",pid=\"%d\",", family->name, client->id,
                    client->pid);
        write_label(out, "name", client->name);
        text_printf(out, "} %" PRIu64 "\n", value);
    }
}

void metrics_write(struct text *out, const struct stats *stats, const struct backend *backend,
                   const struct device_readings *readings)
{
    write_info(out, backend);
    write_dropped_log_lines(out);
    write_model_counters(out, stats->models);
    write_compile_seconds(out, stats->models);
    for (size_t i = 0; i < ARRAY_LEN(histogram_families); i++) {
        write_heading(out, &histogram_families[i].family);
        for (const struct model_stats *model = stats->models; model; model = model->next)
            write_histogram(out, &histogram_families[i], model);
    }
    for (size_t i = 0; i < ARRAY_LEN(daemon_families); i++) {
        const struct family *family = &daemon_families[i];
        const _Atomic uint64_t *value = field(stats, family);
        write_heading(out, family);
        text_printf(out, "%s %" PRIu64 "\n", family->name, atomic_load(value));
    }
    for (size_t i = 0; i < ARRAY_LEN(client_families); i++)
        write_clients(out, &client_families[i], stats->clients);
    for (size_t i = 0; readings && i < ARRAY_LEN(reading_families); i++) {
        const struct family *family = &reading_families[i];
        const double *value = field(readings, family);
        if (*value >= 0) {
            write_heading(out, family);
            text_printf(out, "%s %.15g\n", family->name, *value);
        }
    }
}
