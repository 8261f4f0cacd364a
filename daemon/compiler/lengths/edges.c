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

/* A table's elements get formulas too, so they must be probed as well as sizes are. */
static void add_table_elements(struct size_template *t, const struct value *const *tables)
{
    for (int p = 0; p < t->probe_count; p++) {
        if (value_count(tables[p]) != value_count(tables[0]))
            return;
    }
    for (int64_t i = 0; i < min_i64(value_count(tables[0]), MAX_FITTED_ELEMENTS); i++) {
        int64_t at[MAX_PROBES] = {0};
        for (int p = 0; p < t->probe_count; p++)
            at[p] = element_get_int(tables[p]->dtype, tables[p]->data, (size_t)i);
        template_size(t, at);
    }
}

void edges_add_noted_sizes(const struct probing *p)
{
    for (int i = 0; i < p->t->node_count; i++) {
        if (p->t->nodes[i].kind == NODE_TABLE)
            add_table_elements(p->t, p->t->nodes[i].tables);
    }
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

/* What the probes say of one axis of a note at an edge, or -1. Axes that have one size in the
 * probes must have one there too, so `seen` keeps 1 more than the first value of each size. */
static int64_t predict(const struct probing *p, const struct counts *edge, size_t note, int axis,
                       int64_t actual, int64_t seen[MAX_SIZES])
{
    int64_t at[MAX_PROBES] = {0}, sizes[MAX_PROBES];
    if (!noted_size(p, note, axis, at))
        return at[0];
    const int size = template_size(p->t, at);
    if (size != NO_INDEX && seen[size])
        return seen[size] - 1;
    if (size != NO_INDEX)
        seen[size] = actual + 1;
    probing_sizes_of_count(p, edge->forced - 1, sizes);
    return counts_predict(p->t, sizes, at, edge->forced_size);
}

static bool has_predicted_shapes(const struct probing *p, const struct counts *edge,
                                 struct deferrals *suspects)
{
    const struct counts *bound = builder_counts(p->probes[0].builder);
    int64_t seen[MAX_SIZES] = {0};
    size_t at = 0;
    for (size_t i = 0; i < edge->note_count; i++) {
        const struct shape_note *n = &edge->notes[i];
        if (!find_twin(bound, n, &at))
            continue;
        const struct shape_note *twin = &bound->notes[at];
        unsigned axes = 0;
        for (int axis = 0; n->shape.rank == twin->shape.rank && axis < n->shape.rank; axis++) {
            const int64_t expected = predict(p, edge, at, axis, n->shape.dims[axis], seen);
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
        alike &= has_predicted_shapes(p, builder_counts(edge.builder), suspects);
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
    for (size_t i = 0; i < small->note_count; i++) {
        const struct shape_note *n = &small->notes[i];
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
