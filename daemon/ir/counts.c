#include "ir/counts.h"

#include <string.h>

#include "ir/graph.h"

#define SMALL_SPREAD 13

void counts_choose_probe(struct builder *b, int probe)
{
    struct counts *counts = builder_counts(b);
    counts->probe = probe;
    counts->forced = 0;
    counts->given_sizes = NULL;
}

int counts_find_twin(const struct counts *own, size_t count, const struct counts *other)
{
    size_t earlier = 0;
    for (size_t i = 0; i < count; i++)
        earlier += own->origins[i] == own->origins[count];
    for (size_t i = 0; i < other->count; i++)
        if (other->origins[i] == own->origins[count] && earlier-- == 0)
            return (int)i;
    return -1;
}

/* The first probes lie at the ends of the range, where a size that is clamped shows. */
static int64_t choose_size(const struct counts *counts, size_t index, int64_t bound)
{
    if (counts->forced == index + 1)
        return counts->forced_size;
    const int twin = counts->given_sizes ? counts_find_twin(counts, index, counts->at_bound) : -1;
    if (twin >= 0 && counts->given_sizes[twin] != SIZE_AT_BOUND)
        return counts->given_sizes[twin];
    const bool is_coarse = counts->deferrals && counts->deferrals->is_coarse;
    const int64_t least = is_coarse ? LEAST_COARSE_SIZE : LEAST_PROBED_SIZE;
    bound = max_i64(bound, LEAST_BOUND / LEAST_PROBED_SIZE * least);
    if (counts->probe == 0)
        return bound;
    if (counts->probe >= FIRST_CODED_PROBE)
        return (index + 1) >> (counts->probe - FIRST_CODED_PROBE) & 1 ? least : bound;
    if (counts->probe >= FIRST_STEPPED_PROBE)
        return min_i64(least + (counts->probe - FIRST_STEPPED_PROBE + 1 + (int)index % 2) / 2,
                       bound);
    if (counts->probe == PROBE_OF_LEAST_SIZES)
        return least;
    if (counts->probe == PROBE_BELOW_BOUND)
        return bound - 1;
    struct digest draw = {0};
    digest_add_word(&draw, (uint64_t)counts->probe * MAX_COUNTS + index);
    const int64_t all = bound + 1 - least,
                  spread = counts->probe % 3 ? all : min_i64(all, SMALL_SPREAD);
    return least + (int64_t)(draw.high % (uint64_t)spread);
}

/* Unlike ir_pad() and ir_slice(), it adds the primitive even if that changes nothing, so that all
 * probes have the same primitives. */
static struct value *resized(struct builder *b, enum prim prim, struct value *x, int axis,
                             int64_t size)
{
    struct value sketch = {prim, x->dtype, x->shape, {.axis = axis}, 1, &x};
    sketch.shape.dims[axis] = size;
    if (prim == PRIM_SLICE)
        sketch.attr.step = 1;
    return graph_add(b, &sketch);
}

static const char *current_origin(struct builder *b)
{
    const char *origin = builder_set_origin(b, NULL);
    builder_set_origin(b, origin);
    return origin;
}

const struct value *counts_loop_of(struct builder *b, const struct value *v)
{
    const struct counts *counts = builder_counts(b);
    const struct value *open = *graph_open_loop(b);
    const struct value *last = counts->count ? counts->turns[counts->count - 1] : NULL;
    for (const struct value *turn = open; turn; turn = turn->operands[0])
        if (turn == last)
            return open;
    return v->turn ? open : NULL;
}

struct value *ir_trim(struct builder *b, struct value *x, int axis, struct value *count)
{
    if (!graph_has_axis(b, x, axis) || !graph_can_add(b, &count, 1))
        return graph_failure(b);
    if (builder_is_symbolic(b))
        return builder_fail(b, GPUD_UNSUPPORTED, "the size of its result depends on data");
    const struct value *turn = counts_loop_of(b, count);
    if (turn && turn->operands[0])
        return builder_fail(b, GPUD_UNSUPPORTED, "a size within nested loops depends on data");
    const int64_t bound = x->shape.dims[axis];
    if (bound == 0)
        return x;

    struct counts *counts = builder_counts(b);
    count = ir_reshape(b, ir_cast(b, count, GPUD_INT64), SCALAR_SHAPE);
    size_t at = counts_deferral(b) && counts->deferrals->keeps_apart ? counts->count : 0;
    while (at < counts->count && counts->values[at] != count)
        at++;
    if (at == MAX_COUNTS)
        return builder_fail(b, GPUD_UNSUPPORTED, "more than %d sizes depend on data", MAX_COUNTS);
    if (at == counts->count) {
        counts->turns[at] = turn;
        counts->values[at] = count;
        counts->origins[counts->count++] = current_origin(b);
        counts->sizes[at] = choose_size(counts, at, bound);
    }
    x = resized(b, PRIM_PAD, x, axis, max_i64(bound, counts->sizes[at]));
    return resized(b, PRIM_SLICE, x, axis, counts->sizes[at]);
}

void counts_note(struct builder *b, struct shape shape)
{
    struct counts *counts = builder_counts(b);
    if (counts->count == 0 || builder_failed(b))
        return;
    if (counts->note_count == counts->note_room) {
        const size_t room = 2 * counts->note_room + MAX_COUNTS;
        struct shape_note *notes = builder_alloc(b, room, sizeof *notes);
        if (!notes)
            return;
        if (counts->note_count > 0)
            memcpy(notes, counts->notes, counts->note_count * sizeof *notes);
        counts->notes = notes;
        counts->note_room = room;
    }
    counts->notes[counts->note_count++] =
        (struct shape_note){current_origin(b), shape, counts->branches, counts->trends};
}

void counts_note_both_branches(struct builder *b)
{
    struct counts *counts = builder_counts(b);
    const size_t at = counts->note_count;
    counts_note(b, SCALAR_SHAPE);
    if (counts->note_count > at)
        counts->notes[at].runs_both_branches = true;
}

bool counts_ran_both_branches(struct builder *b)
{
    const struct counts *bound = builder_counts(b)->at_bound;
    for (size_t i = 0; bound && i < bound->note_count; i++)
        if (bound->notes[i].runs_both_branches && bound->notes[i].origin == current_origin(b))
            return true;
    return false;
}

void counts_note_trend(struct builder *b, int64_t number)
{
    struct counts *counts = builder_counts(b);
    if (counts->count > 0)
        digest_add_word(&counts->trends, (uint64_t)number);
}

void counts_note_misfit(struct builder *b, int from_end, uint8_t leader)
{
    struct deferral *misfit = &builder_counts(b)->misfit;
    misfit->origin = current_origin(b);
    misfit->leaders[from_end] = (uint8_t)(leader + 1);
}

const struct deferral *counts_deferral(struct builder *b)
{
    const struct counts *counts = builder_counts(b);
    const struct deferrals *all = counts->count ? counts->deferrals : NULL;
    for (size_t i = 0; all && i < all->count; i++)
        if (all->nodes[i].origin == current_origin(b))
            return &all->nodes[i];
    return NULL;
}

unsigned counts_deferred_axes(struct builder *b)
{
    const struct deferral *d = counts_deferral(b);
    return d ? d->axes : 0;
}
