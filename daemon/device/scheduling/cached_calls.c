#include "device/scheduling/cached_calls.h"

#include <string.h>

#include "device/clients/client.h"
#include "device/plans/runner.h"
#include "device/state.h"
#include "proto/row_hash.h"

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

size_t cached_input_bytes(const struct runner *runner)
{
    size_t bytes = 0;
    for (size_t i = 0; i < runner->plan->signature->input_count; i++)
        bytes += runner->plan->inputs[i].unit_bytes;
    return bytes;
}

size_t cached_output_bytes(const struct runner *runner, size_t port)
{
    return runner->is_sampled[port] ? 0 : runner->plan->outputs[port].unit_bytes;
}

uint64_t cached_row_hash(const struct runner *runner, const char *const *parts)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < runner->plan->signature->input_count; i++)
        hash = row_hash_add(hash, parts[i], runner->plan->inputs[i].unit_bytes);
    return hash;
}

bool cached_row_matches(const struct runner *runner, const char *const *parts,
                        const struct result_entry *entry)
{
    const char *kept = entry->bytes;
    for (size_t i = 0; i < runner->plan->signature->input_count; i++) {
        const size_t bytes = runner->plan->inputs[i].unit_bytes;
        if (bytes > 0 && memcmp(kept, parts[i], bytes) != 0)
            return false;
        kept += bytes;
    }
    return true;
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

/* A client takes every input to have rows. */
static bool has_given_hashes(const struct request *request)
{
    const struct plan *plan = request->runner->plan;
    for (size_t i = 0; request->fit.units > 1 && i < plan->signature->input_count; i++) {
        if (plan->inputs[i].shared)
            return false;
    }
    return request->lookup.hashes.count == (uint64_t)request->fit.units;
}

void request_row(const struct request *request, int64_t unit, const char **parts)
{
    const struct plan *plan = request->runner->plan;
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        const size_t offset =
            plan->inputs[i].shared ? 0 : (size_t)unit * plan->inputs[i].unit_bytes;
        parts[i] = offset ? request->inputs[i].host + offset : request->inputs[i].host;
    }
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

/* Thread: the device thread or a helper. */
static void hash_rows(struct request *request)
{
    const char *parts[MAX_PORTS];
    for (int64_t unit = 0; unit < request->fit.units; unit++) {
        request_row(request, unit, parts);
        request->lookup.hashes.of_row[unit] = cached_row_hash(request->runner, parts);
    }
    request->lookup.is_hashed = true;
}

/* Returns whether every row has a complete entry, and if so pins them. */
static bool find_entries(struct request *request)
{
    struct result_cache *cache = request->model->result_cache;
    struct lookup *lookup = &request->lookup;
    for (int64_t unit = 0; unit < request->fit.units; unit++) {
        const struct result_key key = {request->client->user, request->runner->digest,
                                       lookup->hashes.of_row[unit]};
        lookup->entries[unit] = result_cache_find(cache, &key, 0);
        if (!lookup->entries[unit])
            return false;
    }
    for (int64_t unit = 0; unit < request->fit.units; unit++)
        result_cache_pin(cache, lookup->entries[unit], &lookup->pin);
    return true;
}

/* Gives the request its outputs if all its rows are those of their entries.
 * Thread: the device thread or a helper. */
static void compare_rows(struct request *request)
{
    struct lookup *lookup = &request->lookup;
    const char *parts[MAX_PORTS];
    lookup->is_compared = true;
    for (int64_t unit = 0; unit < request->fit.units; unit++) {
        request_row(request, unit, parts);
        if (!cached_row_matches(request->runner, parts, lookup->entries[unit]))
            return;
    }
    const size_t input_bytes = cached_input_bytes(request->runner);
    for (int64_t unit = 0; unit < request->fit.units; unit++)
        give_value(request, unit, lookup->entries[unit]->bytes + input_bytes);
    lookup->is_answered = true;
}

static void end_help(struct task *task)
{
    request_copied(CONTAINER_OF(task, struct request, task), &(gpud_error){GPUD_OK});
}

static void help(struct task *task)
{
    struct request *request = CONTAINER_OF(task, struct request, task);
    (request->lookup.is_hashed ? compare_rows : hash_rows)(request);
    task->run = end_help;
    device_post(request->client->device, task);
}

/* Returns whether a helper takes the lookup's next step. */
static bool ask_for_help(struct request *request)
{
    struct device *device = request->client->device;
    if (cached_input_bytes(request->runner) * (size_t)request->fit.units < LARGE_INPUT_BYTES ||
        device->open_requests <= FEW_REQUESTS)
        return false;
    request->copies++;
    request->task.run = help;
    workers_post(device->row_helpers, &request->task);
    return true;
}

enum lookup_outcome cached_call_look_up(struct request *request)
{
    struct lookup *lookup = &request->lookup;
    if (request->fit.units > MAX_HASHED_ROWS || !request_may_use_cache(request) ||
        !is_laid_out_as_staged(request))
        return LOOKUP_MISSED;
    lookup->is_hashed |= has_given_hashes(request);
    if (!lookup->is_hashed) {
        if (ask_for_help(request))
            return LOOKUP_STARTED;
        hash_rows(request);
    }
    if (!lookup->is_compared && find_entries(request)) {
        if (ask_for_help(request))
            return LOOKUP_STARTED;
        compare_rows(request);
    }
    result_pin_release(&lookup->pin);
    if (!lookup->is_answered)
        return LOOKUP_MISSED;
    counter_add(&request->model->stats->cache_hits, (uint64_t)request->fit.units);
    return LOOKUP_ANSWERED;
}

void cached_call_release(struct request *request)
{
    struct lookup *lookup = &request->lookup;
    result_pin_release(&lookup->pin);
    lookup->hashes.count = 0;
    lookup->is_hashed = lookup->is_compared = lookup->is_answered = false;
}
