#include "device/scheduling/cached_rows.h"

#include <stdlib.h>
#include <string.h>

#include "device/clients/client.h"
#include "device/memory/result_cache.h"
#include "device/scheduling/staging.h"

/* A larger call is looked up a batch at a time, in its turn. */
#define MAX_ANSWERED_UNITS 64

/* What becomes of one unit of a batch. The array lies where the unused tables would. */
struct cached_row {
    uint64_t position; /* Of the entry that a computed row is to fill, or 0. */
    int32_t source;    /* The unit that computes it: itself, an earlier one, or FROM_CACHE. */
    int32_t place;     /* Where a computed row is in the launch. */
};

#define FROM_CACHE (-1)

/* ---- Sampled outputs ---- */

static bool reads_sample(const struct step *step, const bool *is_sample)
{
    for (int i = 0; step->kind == STEP_KERNEL && i < step->kernel.instruction_count; i++) {
        if (step->kernel.instructions[i].kind == OP_RANDOM)
            return true;
    }
    int reads[MAX_STEP_READS];
    for (int i = step_reads(step, reads); i-- > 0;) {
        if (is_sample[reads[i]])
            return true;
    }
    return step->kind == STEP_LOOP && step->loop.active != NO_BUFFER &&
           is_sample[step->loop.active];
}

/* Returns whether it found another buffer. A sample that ends a loop decides all that it writes. */
static bool spread_samples(const struct program *program, bool *is_sample)
{
    bool found = false;
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        if (!reads_sample(s, is_sample))
            continue;
        for (const struct step *inner = s; inner < step_after(s); inner++) {
            int writes[MAX_STORES];
            for (int i = step_writes(inner, writes); i-- > 0;) {
                found |= !is_sample[writes[i]];
                is_sample[writes[i]] = true;
            }
        }
    }
    return found;
}

gpud_status find_sampled_outputs(const struct plan *plan, bool *is_sampled, gpud_error *err)
{
    const struct program *program = &plan->program;
    bool *is_sample = calloc(program->buffer_count + 1, sizeof *is_sample);
    if (!is_sample)
        return error_no_memory(err);
    while (spread_samples(program, is_sample))
        continue;
    for (size_t i = 0; i < program->buffer_count; i++) {
        if (program->buffers[i].storage == STORAGE_OUTPUT)
            is_sampled[program->buffers[i].index] |= is_sample[i];
    }
    free(is_sample);
    return GPUD_OK;
}

static bool may_use_cache(const struct request *request)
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

/* ---- A call that needs no batch ---- */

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

static void give_value(const struct request *request, int64_t unit, const char *value)
{
    const struct plan *plan = request->runner->plan;
    for (size_t i = 0; i < plan->signature->output_count; i++) {
        if (request->outputs_by_port[i])
            plan_port_unpack(&plan->outputs[i], value, request->fit.units, unit, 1,
                             request->outputs_by_port[i]->span.host);
        value += request->runner->is_sampled[i] ? 0 : plan->outputs[i].unit_bytes;
    }
}

/* This only reads the cache, so a client that changes its inputs meanwhile misleads only itself. */
bool cached_rows_answer(struct request *request)
{
    const struct plan *plan = request->runner->plan;
    if (request->fit.units > MAX_ANSWERED_UNITS || !may_use_cache(request) ||
        !is_laid_out_as_staged(request))
        return false;
    const char *parts[MAX_PORTS];
    size_t part_bytes[MAX_PORTS];
    struct result_key key = {request->client->user, request->runner->digest,
                             plan->signature->input_count, parts, part_bytes};
    for (int64_t unit = 0; unit < request->fit.units; unit++) {
        for (size_t i = 0; i < key.part_count; i++) {
            part_bytes[i] = plan->inputs[i].unit_bytes;
            parts[i] = request->inputs[i].host +
                       (plan->inputs[i].shared ? 0 : (size_t)unit * part_bytes[i]);
        }
        struct result_entry *entry = result_cache_find(request->model->result_cache, &key, 0);
        if (!entry)
            return false;
        give_value(request, unit, result_entry_value(entry));
    }
    counter_add(&request->model->stats->cache_hits, (uint64_t)request->fit.units);
    return true;
}

/* ---- Batches ---- */

bool cached_rows_apply(const struct stream *stream)
{
    bool has_cache = false;
    for (size_t i = 0; i < stream->batch.share_count; i++)
        has_cache |= share_runner(&stream->batch.shares[i])->model->result_cache != NULL;
    if (!has_cache || stream->runner->plan->signature->output_count == 0)
        return false;
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        if (!may_use_cache(piece_request(&stream->batch.pieces[i])))
            return false;
    }
    return true;
}

static struct cached_row *rows_of(const struct stream *stream)
{
    _Static_assert(sizeof(struct cached_row) <= 2 * sizeof(void *), "it must fit in two tables");
    return (struct cached_row *)(stream->staging.host + stream->runner->tables_offset);
}

static char *staged_input(const struct stream *stream, size_t port, int64_t unit)
{
    return stream->staging.host + stream->runner->input_offsets[port] +
           (size_t)unit * stream->runner->plan->inputs[port].unit_bytes;
}

static char *staged_output(const struct stream *stream, size_t port, int64_t unit)
{
    return stream->staging.host + stream->runner->output_offsets[port] +
           (size_t)unit * stream->runner->plan->outputs[port].unit_bytes;
}

/* The bytes of an output that the cache keeps. */
static size_t kept_bytes(const struct runner *runner, size_t port)
{
    return runner->is_sampled[port] ? 0 : runner->plan->outputs[port].unit_bytes;
}

static void copy_value(const struct stream *stream, int64_t unit, char *value, bool keeps)
{
    for (size_t i = 0; i < stream->runner->plan->signature->output_count; i++) {
        char *staged = staged_output(stream, i, unit);
        memcpy(keeps ? value : staged, keeps ? staged : value, kept_bytes(stream->runner, i));
        value += kept_bytes(stream->runner, i);
    }
}

static void swap_outputs(const struct stream *stream, int64_t a, int64_t b)
{
    for (size_t i = 0; i < stream->runner->plan->signature->output_count; i++) {
        char *restrict ours = staged_output(stream, i, a), *restrict theirs =
                                                               staged_output(stream, i, b);
        char spare[512];
        for (size_t left = kept_bytes(stream->runner, i), bytes; left > 0; left -= bytes) {
            bytes = min_size(left, sizeof spare);
            memcpy(spare, ours + left - bytes, bytes);
            memcpy(ours + left - bytes, theirs + left - bytes, bytes);
            memcpy(theirs + left - bytes, spare, bytes);
        }
    }
}

static struct cached_row look_up(const struct stream *stream, const struct request *request,
                                 int32_t unit, uint64_t batch_id)
{
    const struct runner *runner = request->runner;
    if (!runner->model->result_cache)
        return (struct cached_row){0, unit, unit};
    const struct signature *signature = runner->plan->signature;
    const char *parts[MAX_PORTS];
    size_t part_bytes[MAX_PORTS], value_bytes = 0;
    for (size_t i = 0; i < signature->input_count; i++) {
        parts[i] = staged_input(stream, i, unit);
        part_bytes[i] = runner->plan->inputs[i].unit_bytes;
    }
    struct result_key key = {request->client->user, runner->digest, signature->input_count, parts,
                             part_bytes};
    struct result_entry *entry = result_cache_find(runner->model->result_cache, &key, batch_id);
    if (entry && entry->batch)
        return (struct cached_row){.source = (int32_t)entry->unit};
    if (entry) {
        copy_value(stream, unit, result_entry_value(entry), false);
        return (struct cached_row){.source = FROM_CACHE};
    }
    for (size_t i = 0; i < signature->output_count; i++)
        value_bytes += kept_bytes(runner, i);
    entry = result_cache_add(runner->model->result_cache, &key, value_bytes);
    if (entry) {
        entry->batch = batch_id;
        entry->unit = unit;
    }
    return (struct cached_row){entry ? entry->position : 0, unit, unit};
}

/* Returns how many of its units, which start at `unit`, must be computed. */
static int64_t look_up_share(const struct stream *stream, const struct share *share, int32_t unit,
                             uint64_t batch_id)
{
    struct cached_row *rows = rows_of(stream);
    int64_t computed = 0;
    for (const struct piece *p = share->pieces; p < share->pieces + share->piece_count; p++) {
        for (int64_t i = 0; i < p->count; i++, unit++) {
            rows[unit] = look_up(stream, piece_request(p), unit, batch_id);
            computed += rows[unit].source == unit;
        }
    }
    const struct served_model *model = share_runner(share)->model;
    if (model->result_cache) {
        counter_add(&model->stats->cache_hits, (uint64_t)(share->units - computed));
        counter_add(&model->stats->cache_misses, (uint64_t)computed);
    }
    return computed;
}

int64_t cached_rows_remove(struct stream *stream, uint64_t batch_id)
{
    const struct batch *batch = &stream->batch;
    const struct plan *plan = stream->runner->plan;
    struct cached_row *rows = rows_of(stream);
    int32_t units = 0, computed = 0;
    for (size_t i = 0; i < batch->share_count; i++) {
        stream->launched_share_units[i] = look_up_share(stream, &batch->shares[i], units, batch_id);
        computed += (int32_t)stream->launched_share_units[i];
        units += (int32_t)batch->shares[i].units;
    }
    /* Each computed row at the back changes places with a row at the front that is not computed. */
    for (int32_t back = computed, front = 0; back < units; back++) {
        if (rows[back].source != back)
            continue;
        while (rows[front].source == front)
            front++;
        for (size_t i = 0; i < plan->signature->input_count; i++)
            memcpy(staged_input(stream, i, front), staged_input(stream, i, back),
                   plan->inputs[i].unit_bytes);
        if (stream->mixer)
            memcpy((void *)staged_weights(stream, front), (void *)staged_weights(stream, back),
                   plan->weight_count * sizeof(void *));
        swap_outputs(stream, front, back);
        rows[back].place = front++;
    }
    return computed;
}

void cached_rows_restore(struct stream *stream)
{
    const struct runner *runner = stream->runner;
    const struct cached_row *rows = rows_of(stream);
    uint32_t *faults = (uint32_t *)(stream->staging.host + runner->faults_offset);
    for (int32_t unit = 0; unit < stream->batch.units; unit++) {
        if (rows[unit].source != unit || rows[unit].place == unit)
            continue;
        swap_outputs(stream, unit, rows[unit].place);
        faults[unit] = faults[rows[unit].place];
        faults[rows[unit].place] = 0;
    }
    const struct share *share = stream->batch.shares;
    for (int64_t unit = 0, share_end = share->units; unit < stream->batch.units; unit++) {
        if (unit == share_end)
            share_end += (++share)->units;
        struct result_cache *cache = share_runner(share)->model->result_cache;
        int32_t source = rows[unit].source;
        struct result_entry *entry = cache ? result_cache_at(cache, rows[unit].position) : NULL;
        if (entry && (runner->plan->fault_count == 0 || faults[unit] == 0)) {
            copy_value(stream, unit, result_entry_value(entry), true);
            entry->batch = 0;
        } else if (source != unit && source != FROM_CACHE) {
            faults[unit] = faults[source];
            for (size_t i = 0; i < runner->plan->signature->output_count; i++)
                memcpy(staged_output(stream, i, unit), staged_output(stream, i, source),
                       kept_bytes(runner, i));
        }
    }
}
