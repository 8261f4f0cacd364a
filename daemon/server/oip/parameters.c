#include "server/oip/parameters.h"

#include <string.h>

#include "common/clock.h"

static gpud_status take_count(struct parameter parameter, uint64_t *field, gpud_error *err)
{
    if (!parameter.is_count)
        return error_set(err, GPUD_INVALID, "the parameter '%s' must be a whole number from 0",
                         parameter.key);
    *field = parameter.value;
    return GPUD_OK;
}

static gpud_status take_flag(struct parameter parameter, bool *field, gpud_error *err)
{
    if (!parameter.is_flag)
        return error_set(err, GPUD_INVALID, "the parameter '%s' must be true or false",
                         parameter.key);
    *field = parameter.value;
    return GPUD_OK;
}

gpud_status parameter_read(struct oip_call *call, struct parameter parameter, gpud_error *err)
{
    const char *key = parameter.key;
    if (strcmp(key, "priority") == 0)
        return take_count(parameter, &call->priority, err);
    if (strcmp(key, "timeout") == 0)
        return take_count(parameter, &call->timeout_us, err);
    if (strcmp(key, "sequence_start") == 0)
        return take_flag(parameter, &call->starts_sequence, err);
    if (strcmp(key, "sequence_end") == 0)
        return take_flag(parameter, &call->ends_sequence, err);
    if (strcmp(key, "sequence_id") != 0)
        return GPUD_OK;
    if (!parameter.text)
        return take_count(parameter, &call->sequence_id, err);
    const char *text = call_keep(call, parameter.text, err);
    call->sequence_text = text ? text : "";
    return text ? GPUD_OK : err->status;
}

gpud_status parameter_read_for_tensor(struct call_output *output, struct parameter parameter,
                                      gpud_error *err)
{
    if (strcmp(parameter.key, "shared_memory_region") == 0)
        return error_set(err, GPUD_UNSUPPORTED, "the parameter '%s' is unimplemented",
                         parameter.key);
    if (strcmp(parameter.key, "classification") != 0)
        return GPUD_OK;
    return output ? take_count(parameter, &output->class_count, err)
                  : error_set(err, GPUD_INVALID, "the parameter 'classification' is for outputs");
}

/* ---- Scheduling ---- */

/* The model's policy for a level may give a timeout, which a request can only shorten. */
static uint64_t timeout_of(const struct text_field *batching, uint64_t level, uint64_t asked_us)
{
    const struct text_field *policy = field_get(batching, "default_queue_policy");
    FIELD_EACH (entry, batching, "priority_queue_policy") {
        if ((uint64_t)field_integer(entry, "key") == level)
            policy = field_get(entry, "value");
    }
    if (!policy)
        return asked_us;
    if (strcmp(field_text(policy, "timeout_action"), "DELAY") == 0)
        return 0;
    uint64_t limit_us = (uint64_t)field_integer(policy, "default_timeout_microseconds");
    bool shortens = asked_us > 0 && (limit_us == 0 || asked_us < limit_us);
    return shortens && field_integer(policy, "allow_timeout_override") ? asked_us : limit_us;
}

/* The protocol counts down from 1, and has 0 for the default. Levels above the default one are
 * high, and those below it are low. */
void parameters_schedule(struct oip_call *call, const struct triton_config *config)
{
    const struct text_field *batching = config ? field_get(config->root, "dynamic_batching") : NULL;
    uint64_t levels = (uint64_t)field_integer(batching, "priority_levels");
    uint64_t usual = levels ? (uint64_t)field_integer(batching, "default_priority_level") : 2;
    uint64_t level =
        call->priority == 0 || (levels && call->priority > levels) ? usual : call->priority;
    struct request *request = &call->request;
    request->priority = level < usual   ? GPUD_PRIORITY_HIGH
                        : level > usual ? GPUD_PRIORITY_LOW
                                        : GPUD_PRIORITY_NORMAL;

    uint64_t timeout_us = timeout_of(batching, level, call->timeout_us);
    uint64_t deadline_ns = call->deadline_ns;
    if (timeout_us)
        deadline_ns = min_size(deadline_ns, clock_after_us(call->arrival_ns, timeout_us));
    if (deadline_ns != NEVER)
        request->timeout_us = clock_left_ns(deadline_ns) / NS_PER_US + 1;
}
