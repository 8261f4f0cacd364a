#include "compiler/lengths/edges.h"

#include "compiler/lengths/formulas.h"

#define SMALL_PROBES 3

/* What the lowerings of the sizes between the probes may add up to. */
#define SURVEYED_VALUES 100000
#define MAX_SURVEYED_SIZES 256

/* The node's entry, which is added if there is room; or NULL. */
static struct deferral *listed(struct deferrals *suspects, const char *origin)
{
    struct deferral *d = suspects->nodes;
    while (d < suspects->nodes + suspects->count && d->origin != origin)
        d++;
    if (d == suspects->nodes + MAX_DEFERRALS)
        return NULL;
    if (d == suspects->nodes + suspects->count)
        suspects->nodes[suspects->count++] = (struct deferral){origin};
    return d;
}

bool edges_add_misfit(const struct lowering *l, struct deferrals *suspects)
{
    if (!l->builder || !builder_failed(l->builder))
        return false;
    const struct deferral *misfit = &builder_counts(l->builder)->misfit;
    struct deferral *d = misfit->origin ? listed(suspects, misfit->origin) : NULL;
    bool is_new = false;
    for (int i = 0; d && i < MAX_RANK; i++) {
        is_new |= misfit->leaders[i] && !d->leaders[i];
        d->leaders[i] = d->leaders[i] ? d->leaders[i] : misfit->leaders[i];
    }
    return is_new;
}

/* Lists the node if it has axes at fault, or has taken another branch than at the bound. */
static bool suspect(struct deferrals *suspects, const struct shape_note *note,
                    const struct shape_note *at_bound, unsigned axes)
{
    const bool branches =
        axes & DEFERRED_BRANCH || !digest_equal(note->branches, at_bound->branches);
    if (!axes && !branches)
        return false;
    struct deferral *d = listed(suspects, note->origin);
    if (!d)
        return true;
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
                p->t->sizes[size].is_extent = p->t->sizes[size].is_noted = true;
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
    if (edge->given_sizes && size != NO_INDEX)
        return written_sizes_evaluate(p->masking, size, edge, actual);
    if (!edge->forced)
        return -1;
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

bool edges_is_right(struct lowering_request request, const struct probing *p, bool may_fail,
                    struct deferrals *suspects)
{
    const struct lowering *bound = &p->probes[0];
    struct lowering edge;
    request.at_bound = builder_counts(bound->builder);
    bool alike = lower_call(&request, &edge, NULL) == GPUD_OK;
    if (!alike && may_fail) {
        lowering_free(&edge);
        return true;
    }
    if (edge.builder)
        alike &= has_predicted_shapes(p, builder_counts(edge.builder), suspects);
    alike = alike && digest_equal(builder_counts(edge.builder)->branches,
                                  builder_counts(bound->builder)->branches);
    for (size_t i = 0; alike && i < request.source->signature.output_count; i++)
        alike = edge.outputs[i].shape.rank == bound->outputs[i].shape.rank;
    lowering_free(&edge);
    return alike;
}

int64_t edges_affordable(const struct probing *p)
{
    return SURVEYED_VALUES / graph_serial(p->probes[1].builder);
}

/* How many sizes of a count are all tried, from 0 up. */
static int64_t affordable_sizes(const struct probing *p, size_t count)
{
    const struct counts *counts = builder_counts(p->probes[0].builder);
    const int64_t share = edges_affordable(p) / (int64_t)counts->count;
    return min_i64(min_i64(share, MAX_SURVEYED_SIZES), counts->sizes[count]);
}

/* The size after a wrong one is tried too: a model that takes element k is wrong at every size up
 * to k. */
uint32_t edges_check(struct lowering_request request, const struct probing *p, size_t count,
                     uint32_t unprobed, struct deferrals *suspects)
{
    uint32_t wrong = 0;
    int64_t probed[MAX_PROBES], least = MAX_EDGE_SIZES;
    probing_sizes_of_count(p, count, probed);
    for (int i = 0; i < p->count; i++)
        least = min_i64(least, probed[i]);
    least = max_i64(least, min_i64(affordable_sizes(p, count), MAX_EDGE_SIZES));
    unprobed |= (uint32_t)((UINT64_C(1) << least) - 1);
    request.forced_count = count + 1;
    for (int size = 0; size < MAX_EDGE_SIZES; size++) {
        request.forced_size = size;
        if ((unprobed | wrong << 1) >> size & 1)
            wrong |= (uint32_t)!edges_is_right(request, p, false, suspects) << size;
    }
    return wrong;
}

static bool has_wrong_count(const struct counts *counts, const uint32_t *wrong_at)
{
    bool found = false;
    for (size_t k = 0; k < counts->count; k++)
        found |= counts->sizes[k] < MAX_EDGE_SIZES && wrong_at[k] >> counts->sizes[k] & 1;
    return found;
}

bool edges_explain_unmatched(struct lowering_request request, const struct probing *p,
                             const uint32_t *wrong_at, struct deferrals *suspects)
{
    bool explained = true;
    for (request.probe = 1; explained && p->unmatched >> request.probe; request.probe++) {
        if (!(p->unmatched >> request.probe & 1))
            continue;
        struct lowering other;
        explained = lower_call(&request, &other, NULL) == GPUD_OK &&
                    (has_wrong_count(builder_counts(other.builder), wrong_at) ||
                     has_predicted_shapes(p, builder_counts(other.builder), suspects));
        lowering_free(&other);
    }
    return explained;
}

bool edges_hold_beyond(struct lowering_request request, const struct probing *p, size_t count,
                       struct deferrals *suspects)
{
    const int64_t end = affordable_sizes(p, count);
    bool holds = true;
    request.forced_count = count + 1;
    for (request.forced_size = MAX_EDGE_SIZES; holds && request.forced_size < end;
         request.forced_size++)
        holds = edges_is_right(request, p, true, suspects);
    return holds;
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
        unsigned axes = digest_equal(n->trends, twin->trends) ? 0 : DEFERRED_BRANCH;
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
        found = found || edges_add_misfit(&small, suspects);
        lowering_free(&small);
    }
}

/* Suspects the first note with the size; or, given an origin, that node's with any that varies. */
static bool find_note(const struct probing *p, int size, const char *origin,
                      struct deferrals *suspects)
{
    const struct counts *first = builder_counts(p->probes[0].builder);
    for (size_t note = 0; note < first->note_count; note++) {
        const struct shape_note *n = &first->notes[note];
        unsigned axes = 0;
        for (int axis = 0; axis < n->shape.rank; axis++) {
            int64_t at[MAX_PROBES] = {0};
            if (noted_size(p, note, axis, at) &&
                (origin ? n->origin == origin : template_size(p->t, at) == size))
                axes |= 1U << axis | DEFERRED_UNFITTED;
        }
        if (suspect(suspects, n, n, axes))
            return true;
    }
    return false;
}

void edges_find_source(const struct probing *p, int size, struct deferrals *suspects)
{
    if (find_note(p, size, NULL, suspects))
        return;
    for (const struct template_node *n = p->t->nodes; n < p->t->nodes + p->t->node_count; n++) {
        for (int axis = 0; axis < n->rank; axis++) {
            if (n->dims[axis] == size && find_note(p, size, n->sample->origin, suspects))
                return;
        }
    }
}
