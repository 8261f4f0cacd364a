#include "device/scheduling/cached_rows.h"

#include <stdlib.h>
#include <string.h>

#include "device/clients/client.h"
#include "device/memory/result_cache.h"
#include "device/scheduling/staging.h"

/* What becomes of one unit of a batch. The array lies where the unused tables would. */
struct cached_row {
    uint64_t position; /* Of the entry that a computed row is to fill, or 0. */
    int32_t source;    /* The unit that computes it: itself, an earlier one, or FROM_CACHE. */
    int32_t place;     /* Where its inputs are in the staging, or IN_REQUEST. */
};

#define FROM_CACHE (-1)
#define IN_REQUEST (-1)

/* The copies to the cache have as long as the batch runs, so they leave most helpers free. */
#define KEEPING_HELPERS 2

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

/* ---- Batches ---- */

bool cached_rows_apply(const struct stream *stream)
{
    bool has_cache = false;
    for (size_t i = 0; i < stream->batch.share_count; i++)
        has_cache |= share_runner(&stream->batch.shares[i])->model->result_cache != NULL;
    if (!has_cache || stream->runner->plan->signature->output_count == 0)
        return false;
    for (size_t i = 0; i < stream->batch.piece_count; i++) {
        if (!request_may_use_cache(piece_request(&stream->batch.pieces[i])))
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

static void copy_value(const struct stream *stream, int64_t unit, char *value, bool keeps)
{
    for (size_t i = 0; i < stream->runner->plan->signature->output_count; i++) {
        char *staged = staged_output(stream, i, unit);
        memcpy(keeps ? value : staged, keeps ? staged : value,
               cached_output_bytes(stream->runner, i));
        value += cached_output_bytes(stream->runner, i);
    }
}

static void swap_outputs(const struct stream *stream, int64_t a, int64_t b)
{
    for (size_t i = 0; i < stream->runner->plan->signature->output_count; i++) {
        char *restrict ours = staged_output(stream, i, a), *restrict theirs =
                                                               staged_output(stream, i, b);
        char spare[512];
        for (size_t left = cached_output_bytes(stream->runner, i), bytes; left > 0; left -= bytes) {
            bytes = min_size(left, sizeof spare);
            memcpy(spare, ours + left - bytes, bytes);
            memcpy(ours + left - bytes, theirs + left - bytes, bytes);
            memcpy(theirs + left - bytes, spare, bytes);
        }
    }
}

/* Where a unit's inputs are. `own` is its unit in its request. */
static void find_row(const struct stream *stream, const struct request *request, int64_t own,
                     int32_t unit, const char **parts)
{
    if (rows_of(stream)[unit].place == IN_REQUEST) {
        request_row(request, own, parts);
        return;
    }
    for (size_t i = 0; i < stream->runner->plan->signature->input_count; i++)
        parts[i] = staged_input(stream, i, unit);
}

/* Is the row the one that an earlier unit of the batch computes? That one is staged first, so that
 * its caller cannot change it after the comparison. */
static bool repeats(const struct stream *stream, const char *const *parts,
                    const struct result_entry *entry)
{
    const struct plan *plan = stream->runner->plan;
    struct cached_row *first = &rows_of(stream)[entry->unit];
    const char *theirs[MAX_PORTS];
    find_row(stream, piece_request(&stream->batch.pieces[entry->piece]), entry->request_unit,
             entry->unit, theirs);
    bool is_same = true;
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        char *staged = staged_input(stream, i, entry->unit);
        const size_t bytes = plan->inputs[i].unit_bytes;
        if (bytes > 0 && first->place == IN_REQUEST)
            memcpy(staged, theirs[i], bytes);
        is_same = is_same && (bytes == 0 || memcmp(staged, parts[i], bytes) == 0);
    }
    first->place = entry->unit;
    return is_same;
}

static size_t entry_bytes(const struct runner *runner)
{
    size_t bytes = cached_input_bytes(runner);
    for (size_t i = 0; i < runner->plan->signature->output_count; i++)
        bytes += cached_output_bytes(runner, i);
    return bytes;
}

static char *value_of(const struct stream *stream, struct result_entry *entry)
{
    return entry->bytes + cached_input_bytes(stream->runner);
}

/* Decides what becomes of a unit. */
static void look_up(const struct stream *stream, const struct piece *piece, int64_t own,
                    int32_t unit, uint64_t batch_id)
{
    const struct request *request = piece_request(piece);
    const struct runner *runner = request->runner;
    const struct lookup *lookup = &request->lookup;
    struct result_cache *cache = runner->model->result_cache;
    struct cached_row *row = &rows_of(stream)[unit];
    *row = (struct cached_row){.source = unit, .place = lookup->is_hashed ? IN_REQUEST : unit};
    if (!cache)
        return;
    const char *parts[MAX_PORTS];
    find_row(stream, request, own, unit, parts);
    const struct result_key key = {request->client->user, runner->digest,
                                   lookup->is_hashed ? lookup->hashes.of_row[own]
                                                     : cached_row_hash(runner, parts)};
    struct result_entry *entry = result_cache_find(cache, &key, batch_id);
    if (entry && entry->is_complete && cached_row_matches(runner, parts, entry)) {
        copy_value(stream, unit, value_of(stream, entry), false);
        row->source = FROM_CACHE;
    } else if (entry && !entry->is_complete && repeats(stream, parts, entry)) {
        row->source = entry->unit;
    } else if ((entry = result_cache_add(cache, &key, entry_bytes(runner)))) {
        row->position = entry->position;
        entry->batch = batch_id;
        entry->piece = (uint16_t)(piece - stream->batch.pieces);
        entry->request_unit = own;
        entry->unit = unit;
    }
}

/* Gives a computed row its place in the launch. */
static void place_row(struct stream *stream, const struct request *request, int64_t own,
                      int32_t unit, int32_t place)
{
    const struct plan *plan = stream->runner->plan;
    struct cached_row *row = &rows_of(stream)[unit];
    const char *parts[MAX_PORTS];
    find_row(stream, request, own, unit, parts);
    for (size_t i = 0; row->place != place && i < plan->signature->input_count; i++)
        copy_list_add(&stream->copies, staged_input(stream, i, place), parts[i],
                      plan->inputs[i].unit_bytes);
    row->place = place;
    if (place == unit)
        return;
    if (stream->mixer)
        memcpy((void *)staged_weights(stream, place), (void *)staged_weights(stream, unit),
               plan->weight_count * sizeof(void *));
    swap_outputs(stream, place, unit);
}

/* Returns how many of its units, which start at `unit`, must be computed. */
static int64_t look_up_share(const struct stream *stream, const struct share *share, int32_t unit,
                             uint64_t batch_id)
{
    int64_t computed = 0;
    for (const struct piece *p = share->pieces; p < share->pieces + share->piece_count; p++) {
        for (int64_t own = p->first; own < p->first + p->count; own++, unit++) {
            look_up(stream, p, own, unit, batch_id);
            computed += rows_of(stream)[unit].source == unit;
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
    struct cached_row *rows = rows_of(stream);
    int32_t units = 0, computed = 0;
    for (size_t i = 0; i < batch->share_count; i++) {
        stream->launched_share_units[i] = look_up_share(stream, &batch->shares[i], units, batch_id);
        computed += (int32_t)stream->launched_share_units[i];
        units += (int32_t)batch->shares[i].units;
    }
    /* Each computed row at the back changes places with a row at the front that is not computed. */
    int32_t unit = 0, front = 0;
    for (const struct piece *p = batch->pieces; p < batch->pieces + batch->piece_count; p++) {
        for (int64_t own = p->first; own < p->first + p->count; own++, unit++) {
            if (rows[unit].source != unit)
                continue;
            while (unit >= computed && rows[front].source == front)
                front++;
            place_row(stream, piece_request(p), own, unit, unit >= computed ? front++ : unit);
        }
    }
    return computed;
}

void cached_rows_keep_inputs(struct stream *stream, struct workers *helpers)
{
    const struct plan *plan = stream->runner->plan;
    const struct cached_row *row = rows_of(stream);
    for (size_t i = 0; i < stream->batch.share_count; i++) {
        struct result_cache *cache = share_runner(&stream->batch.shares[i])->model->result_cache;
        for (int64_t left = stream->batch.shares[i].units; left > 0; left--, row++) {
            /* Later rows may have overwritten it. */
            struct result_entry *entry = cache ? result_cache_at(cache, row->position) : NULL;
            if (!entry)
                continue;
            result_cache_pin(cache, entry, &stream->pins[i]);
            char *next = entry->bytes;
            for (size_t port = 0; port < plan->signature->input_count; port++) {
                copy_list_add(&stream->copies, next, staged_input(stream, port, row->place),
                              plan->inputs[port].unit_bytes);
                next += plan->inputs[port].unit_bytes;
            }
        }
    }
    copy_list_start(&stream->copies, helpers, KEEPING_HELPERS, false);
}

static void keep_value(const struct stream *stream, const struct piece *piece, int64_t unit)
{
    struct result_entry *entry =
        result_cache_at(piece_request(piece)->model->result_cache, rows_of(stream)[unit].position);
    if (!entry)
        return;
    copy_value(stream, unit, value_of(stream, entry), true);
    entry->is_complete = true;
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
    const struct piece *piece = stream->batch.pieces;
    for (int64_t unit = 0, own = piece->first; unit < stream->batch.units; unit++, own++) {
        if (own == piece->first + piece->count)
            own = (++piece)->first;
        const int32_t source = rows[unit].source;
        if (rows[unit].position && (runner->plan->fault_count == 0 || faults[unit] == 0)) {
            keep_value(stream, piece, unit);
        } else if (source != unit && source != FROM_CACHE) {
            faults[unit] = faults[source];
            for (size_t i = 0; i < runner->plan->signature->output_count; i++)
                memcpy(staged_output(stream, i, unit), staged_output(stream, i, source),
                       cached_output_bytes(runner, i));
        }
    }
}

void cached_rows_release(struct stream *stream)
{
    for (size_t i = 0; i < stream->batch.share_count; i++)
        result_pin_release(&stream->pins[i]);
}
