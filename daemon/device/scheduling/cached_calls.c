#include "device/scheduling/cached_calls.h"

#include "device/clients/client.h"
#include "device/plans/runner.h"
#include "device/state.h"

/* Less than this takes the device thread no longer than waking a helper does. */
#define LARGE_INPUT_BYTES (8 * KIB)

/* With no more calls open than this, the device thread has time, and a helper only adds delay. */
#define FEW_REQUESTS 2

bool request_may_use_cache(const struct request *request)
{
    const struct runner *runner = request->runner;
    const struct signature *signature = request_signature(request);
    for (size_t i = 0; i < runner->plan->signature->output_count; i++) {
        /* An output past the model's own holds the sizes of the others. */
        if (runner->is_sampled[i] && (i >= signature->output_count || request->outputs_by_port[i]))
            return false;
    }
    return request->device_operand_count == 0 && signature->input_count > 0;
}

size_t cached_output_bytes(const struct runner *runner, size_t port)
{
    return runner->is_sampled[port] ? 0 : runner->plan->outputs[port].unit_bytes;
}

size_t cached_value_bytes(const struct runner *runner)
{
    size_t bytes = 0;
    for (size_t i = 0; i < runner->plan->signature->output_count; i++)
        bytes += cached_output_bytes(runner, i);
    return bytes;
}

/* Does each unit of the call lie in its tensors as it would in a batch? */
static bool is_laid_out_as_staged(const struct request *request)
{
    const struct plan *plan = request->runner->plan;
    const struct signature *signature = request_signature(request);
    for (size_t i = 0; request->fit.units > 1 && i < signature->input_count; i++) {
        if (!plan_port_is_dense(&plan->inputs[i]) && !plan->inputs[i].shared)
            return false;
    }
    return plan->signature->input_count == signature->input_count &&
           plan->signature->output_count == signature->output_count;
}

const char *request_unit_input(const struct request *request, size_t port, int64_t unit)
{
    const struct plan_port *input = &request->runner->plan->inputs[port];
    return request->inputs[port].host + (input->shared ? 0 : (size_t)unit * input->unit_bytes);
}

static void give_value(const struct request *request, int64_t unit, const char *value)
{
    const struct plan *plan = request->runner->plan;
    for (size_t i = 0; i < plan->signature->output_count; i++) {
        if (request->outputs_by_port[i])
            plan_port_unpack(&plan->outputs[i], value, request->fit.units, unit, 1,
                             request->outputs_by_port[i]->span.host);
        value += cached_output_bytes(request->runner, i);
    }
}

/* Gives the request its outputs if the cache has them all. Unless it `adds`, it stops at a miss.
 * Thread: the device thread or a helper. */
static void look_up(struct request *request, bool adds)
{
    const struct runner *runner = request->runner;
    struct result_cache *cache = request->model->result_cache;
    struct lookup *lookup = &request->lookup;
    const char *parts[MAX_PORTS];
    size_t part_bytes[MAX_PORTS];
    const struct result_key key = {request->client->user, runner->digest,
                                   runner->plan->signature->input_count, parts, part_bytes};
    bool has_all = true;
    for (int64_t unit = 0; unit < request->fit.units && (adds || has_all); unit++) {
        for (size_t i = 0; i < key.part_count; i++) {
            parts[i] = request_unit_input(request, i, unit);
            part_bytes[i] = runner->plan->inputs[i].unit_bytes;
        }
        const struct result_entry *entry = lookup->entries[unit] =
            adds ? result_cache_find_or_add(cache, &key, cached_value_bytes(runner), &lookup->pin)
                 : result_cache_find(cache, &key, &lookup->pin);
        has_all &= entry && entry->has_value;
    }
    for (int64_t unit = 0; has_all && unit < request->fit.units; unit++)
        give_value(request, unit, result_entry_value(lookup->entries[unit]));
    if (has_all || !adds)
        result_pin_release(&lookup->pin);
    lookup->has_entries = adds;
    lookup->has_all_values = has_all;
}

/* Otherwise the rows that are missing are added with their batch. */
static bool is_worth_entries(const struct request *request)
{
    const size_t units = (size_t)request->fit.units,
                 input_bytes = plan_input_bytes(request->runner->plan);
    return input_bytes * units >= LARGE_INPUT_BYTES &&
           (input_bytes + cached_value_bytes(request->runner)) * units <=
               result_cache_pin_bytes(request->model->result_cache);
}

static void end_lookup(struct task *task)
{
    request_copied(CONTAINER_OF(task, struct request, task), &(gpud_error){GPUD_OK});
}

static void run_lookup(struct task *task)
{
    struct request *request = CONTAINER_OF(task, struct request, task);
    look_up(request, true);
    task->run = end_lookup;
    device_post(request->client->device, task);
}

enum lookup_outcome cached_call_look_up(struct request *request)
{
    struct device *device = request->client->device;
    if (!request->lookup.has_entries) {
        if (request->fit.units > MAX_LOOKED_UP_UNITS || !request_may_use_cache(request) ||
            !is_laid_out_as_staged(request))
            return LOOKUP_MISSED;
        const bool adds = is_worth_entries(request);
        if (adds && device->open_requests > FEW_REQUESTS) {
            request->copies++;
            request->task.run = run_lookup;
            workers_post(device->row_helpers, &request->task);
            return LOOKUP_STARTED;
        }
        look_up(request, adds);
    }
    if (!request->lookup.has_all_values)
        return LOOKUP_MISSED;
    counter_add(&request->model->stats->cache_hits, (uint64_t)request->fit.units);
    return LOOKUP_ANSWERED;
}

void cached_call_release(struct request *request)
{
    result_pin_release(&request->lookup.pin);
    request->lookup.has_entries = false;
}
