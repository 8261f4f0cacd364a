#include "config/model_settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/choices.h"

static gpud_status check_limits(const gpud_load_options *options, gpud_error *err)
{
    const struct {
        const char *name;
        uint64_t value, limit;
    } numbers[] = {
        {"the largest batch", options->max_batch, MAX_BATCH_LIMIT},
        {"the batching delay, in microseconds,", options->batch_delay_us, MAX_BATCH_DELAY_US},
        {"the number of versions to keep", options->keep_versions, MAX_KEPT_VERSIONS},
        {"the length of the warm-up calls", options->warm_up ? strlen(options->warm_up) : 0,
         sizeof((struct model_settings *)NULL)->warm_up - 1},
    };
    for (size_t i = 0; i < ARRAY_LEN(numbers); i++) {
        if (numbers[i].value > numbers[i].limit)
            return error_set(err, GPUD_INVALID, "%s is %" PRIu64 ", and the limit is %" PRIu64,
                             numbers[i].name, numbers[i].value, numbers[i].limit);
    }
    if (options->result_cache && (options->result_cache < MIB || options->result_cache > INT64_MAX))
        return error_set(err, GPUD_INVALID,
                         "expected a result cache of 1 MiB or more, got %" PRIu64 " bytes",
                         options->result_cache);
    if (options->priority < GPUD_PRIORITY_LOW || options->priority > GPUD_PRIORITY_HIGH)
        return error_set(err, GPUD_INVALID, "expected a priority of -1, 0 or 1, got %" PRId32,
                         options->priority);
    return GPUD_OK;
}

gpud_status model_settings_read(const gpud_load_options *options, struct model_settings *out,
                                gpud_error *err)
{
    *out = (struct model_settings){NULL, options->max_batch, options->batch_delay_us,
                                   options->priority, options->keep_versions};
    out->result_cache_bytes = options->result_cache;
    out->is_reproducible = options->flags & GPUD_LOAD_REPRODUCIBLE;
    snprintf(out->warm_up, sizeof out->warm_up, "%s", options->warm_up ? options->warm_up : "");
    const char *precision = options->precision ? options->precision : "";
    for (size_t i = 0; i < PRECISION_COUNT; i++) {
        if (strcmp(precision, precision_names[i]) == 0)
            out->precision = precision_names[i];
    }
    if (precision[0] && !out->precision)
        return error_set(err, GPUD_INVALID,
                         "expected the precision fp32, tf32, fp16 or bf16, got '%.64s'", precision);
    return check_limits(options, err);
}

void model_settings_apply(struct model_settings *settings, const struct model_settings *chosen)
{
    if (chosen->precision)
        settings->precision = chosen->precision;
    if (chosen->max_batch)
        settings->max_batch = chosen->max_batch;
    if (chosen->batch_delay_us || chosen->has_batch_delay)
        settings->batch_delay_us = chosen->batch_delay_us;
    if (chosen->priority || chosen->has_priority)
        settings->priority = chosen->priority;
    if (chosen->keep_versions)
        settings->keep_versions = chosen->keep_versions;
    if (chosen->result_cache_bytes || chosen->has_result_cache)
        settings->result_cache_bytes = chosen->result_cache_bytes;
    settings->is_reproducible |= chosen->is_reproducible;
    if (chosen->warm_up[0])
        memcpy(settings->warm_up, chosen->warm_up, sizeof settings->warm_up);
}
