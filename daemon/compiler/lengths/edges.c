#include "compiler/lengths/edges.h"

#include "compiler/lengths/formulas.h"

#define SMALL_PROBES 3

/* Lists the node if it has axes at fault, or has taken another branch than at the bound. */
static bool suspect(struct deferrals *suspects, const struct shape_note *note,
                    const struct shape_note *at_bound, unsigned axes)
{
    const bool branches = !digest_equal(note->branches, at_bound->branches);
    if (!axes && !branches)
        return false;
    struct deferral *d = suspects->nodes;
    while (d < suspects->nodes + suspects->count && d->origin != note->origin)
        d++;
    if (d == suspects->nodes + MAX_DEFERRALS)
        return true;
    if (d == suspects->nodes + suspects->count)
        suspects->nodes[suspects->count++] = (struct deferral){note->origin};
    d->axes |= branches ? DEFERRED_BRANCH : axes;
    for (int axis = 0; branches && axis < note->shape.rank; axis++)
        d->varying_axes |= (unsigned)(note->shape.dims[axis] != at_bound->shape.dims[axis]) << axis;
    return true;
}

/* Finds the note of the same node from `*at` on. A branch may have nodes that the other lacks. */
static bool find_twin(const struct counts *counts, const struct shape_note *note, size_t *at)
{
    for (size_t i = *at; i < counts->note_count; i++) {
        if (counts->notes[i].origin == note->origin) {
            *at = i;
            return true;
        }
    }
    return false;
}

/* One axis of a note, in each probe. Returns whether it varies. */
static bool noted_size(const struct probing *p, size_t note, int axis, int64_t at[MAX_PROBES])
{
    const struct counts *first = builder_counts(p->probes[0].builder);
    bool varies = false;
    for (int i = 0; i < p->count; i++) {
        const struct counts *own = builder_counts(p->probes[i].builder);
        at[i] = (own->note_count == first->note_count ? own : first)->notes[note].shape.dims[axis];
        varies |= at[i] != at[0];
    }
    return varies;
}

void edges_add_noted_sizes(const struct probing *p)
{
    const struct counts *first = builder_counts(p->probes[0].builder);
    for (size_t note = 0; note < first->note_count; note++) {
        for (int axis = 0; axis < first->notes[note].shape.rank; axis++) {
            int64_t at[MAX_PROBES] = {0};
            const int size = noted_size(p, note, axis, at) ? template_size(p->t, at) : NO_INDEX;
            if (size != NO_INDEX)
                p->t->sizes[size].is_extent = true;
        }
    }
}

/* What the probes say of one axis of a note where a count is `size`, or -1. */
static int64_t predict(const struct probing *p, size_t note, int axis, size_t count, int64_t size)
{
    int64_t at[MAX_PROBES] = {0}, sizes[MAX_PROBES];
    if (!noted_size(p, note, axis, at))
        return at[0];
    probing_sizes_of_count(p, count, sizes);
    return counts_predict(p->t, sizes, at, size);
}

static bool has_predicted_shapes(const struct probing *p, const struct counts *edge, size_t count,
                                 struct deferrals *suspects)
{
    const struct counts *bound = builder_counts(p->probes[0].builder);
    size_t at = 0;
    for (const struct shape_note *n = edge->notes; n < edge->notes + edge->note_count; n++) {
        if (!find_twin(bound, n, &at))
            continue;
        const struct shape_note *twin = &bound->notes[at];
        unsigned axes = 0;
        for (int axis = 0; n->shape.rank == twin->shape.rank && axis < n->shape.rank; axis++) {
            const int64_t expected = predict(p, at, axis, count, edge->forced_size);
            axes |= (unsigned)(expected >= 0 && expected != n->shape.dims[axis]) << axis;
        }
        at++;
        if (suspect(suspects, n, twin, axes))
            return false;
    }
    return true;
}

static bool is_right(const struct lowering_request *request, const struct probing *p,
                     struct deferrals *suspects)
{
    const struct lowering *bound = &p->probes[0];
    struct lowering edge;
    bool alike = lower_call(request, &edge, NULL) == GPUD_OK;
    if (edge.builder)
        alike &= has_predicted_shapes(p, builder_counts(edge.builder), request->forced_count - 1,
                                      suspects);
    alike = alike && digest_equal(builder_counts(edge.builder)->branches,
                                  builder_counts(bound->builder)->branches);
    for (size_t i = 0; alike && i < request->source->signature.output_count; i++)
        alike = edge.outputs[i].shape.rank == bound->outputs[i].shape.rank;
    lowering_free(&edge);
    return alike;
}

/* The size after a wrong one is tried too, since all are wrong up to an index that the model takes.
 */
uint32_t edges_check(struct lowering_request request, const struct probing *p, size_t count,
                     uint32_t unprobed, struct deferrals *suspects)
{
    uint32_t wrong = 0;
    unprobed |= (1U << LEAST_PROBED_SIZE) - 1;
    request.forced_count = count + 1;
    for (int size = 0; size < MAX_EDGE_SIZES; size++) {
        request.forced_size = size;
        if ((unprobed | wrong << 1) >> size & 1)
            wrong |= (uint32_t)!is_right(&request, p, suspects) << size;
    }
    return wrong;
}

static bool find_growth(const struct counts *bound, const struct counts *small,
                        struct deferrals *suspects)
{
    size_t at = 0;
    for (const struct shape_note *n = small->notes; n < small->notes + small->note_count; n++) {
        if (!find_twin(bound, n, &at))
            continue;
        const struct shape_note *twin = &bound->notes[at++];
        unsigned axes = 0;
        for (int axis = 0; n->shape.rank == twin->shape.rank && axis < n->shape.rank; axis++)
            axes |= (unsigned)(n->shape.dims[axis] > twin->shape.dims[axis]) << axis;
        if (suspect(suspects, n, twin, axes))
            return true;
    }
    return false;
}

void edges_find_obstacle(struct lowering_request request, const struct lowering *bound,
                         struct deferrals *suspects)
{
    bool found = false;
    for (request.probe = 1; !found && request.probe <= SMALL_PROBES; request.probe++) {
        struct lowering small;
        lower_call(&request, &small, NULL);
        found = small.builder && find_growth(builder_counts(bound->builder),
                                             builder_counts(small.builder), suspects);
        lowering_free(&small);
    }
}
