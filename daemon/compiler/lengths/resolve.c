/* resolve.c: makes one plan for all the values of a model's counts. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "compiler/lengths/edges.h"
#include "compiler/lengths/formulas.h"
#include "compiler/lengths/joint_edges.h"
#include "compiler/rewrite.h"

#define COUNT_PROBES 12
#define STEPPED_PROBES 8
#define MAX_ROUNDS 6

/* A probe may fail only because the other counts happen to be small. */
#define MAX_FAILURES 3

/* A plan that is wrong for some results is worse than one that is wrong for empty ones. */
#define FLAWS_OF_A_FULL_RESULT MAX_COUNTS

#define NO_FORMULA "no formula was found for a size that follows from its result"

/* A model, with some of its nodes deferred. */
struct deferring_source {
    struct source source;
    const struct source *model;
    struct deferrals deferrals;
};

struct resolution {
    struct probing probing;
    struct deferrals suspects;     /* Those that are deferred already, and more. */
    int flaws;                     /* Weighs the values of the counts at which calls fail. */
    uint32_t unprobed[MAX_COUNTS]; /* A bit for each small value in doubt. */
    struct missed_points missed;
};

#define WRONG_THEN ", for which the model fails, takes another branch or gives other shapes"
#define VERY_FEW "it gave very few elements" WRONG_THEN

static const char *edge_message(uint32_t wrong_at)
{
    if (wrong_at == 1)
        return "it gave no elements" WRONG_THEN;
    return wrong_at == 2 ? "it gave one element" WRONG_THEN : VERY_FEW;
}

static struct value *check_limit(struct masking *m, struct joint_limit limit)
{
    struct builder *b = m->b;
    struct value *sum = ir_int(b, GPUD_INT64, 0);
    for (int k = 0; k < m->formulas->count; k++) {
        if (!(limit.counts >> k & 1))
            continue;
        builder_set_origin(b, builder_counts(b)->origins[k]);
        sum = map2(b, MAP_ADD, sum,
                   m->formulas->least[k] ? m->formulas->least[k] : count_value(m, k));
    }
    return ir_check(b, map2(b, MAP_LE, ir_int(b, GPUD_INT64, limit.least_sum), sum), CHECK_VALID,
                    __builtin_popcountll(limit.counts) > 1
                        ? "it and other nodes gave very few elements" WRONG_THEN
                        : VERY_FEW);
}

/* An int64 1, whose computation fails the call at the counts that the plan is not right for. */
static struct value *check_counts(struct masking *m)
{
    struct builder *b = m->b;
    const struct formulas *known = m->formulas;
    struct value *all = ir_int(b, GPUD_BOOL, 1);
    for (int k = 0; k < known->count; k++) {
        if (!known->wrong_at[k])
            continue;
        builder_set_origin(b, builder_counts(b)->origins[k]);
        struct value *holds = known->was_right[k] ? known->was_right[k] : count_is_served(m, k);
        all = map2(b, MAP_AND, all,
                   ir_check(b, holds, CHECK_VALID, edge_message(known->wrong_at[k])));
    }
    for (int i = 0; i < known->limit_count; i++)
        all = map2(b, MAP_AND, all, check_limit(m, known->limits[i]));
    for (int i = 0; i < known->stacked_count; i++) {
        builder_set_origin(b, known->stacked[i].origin);
        all = map2(b, MAP_AND, all,
                   ir_check(b, known->stacked[i].agrees, CHECK_VALID,
                            "its turns give results of different shapes"));
    }
    builder_set_origin(b, NULL);
    return ir_cast(b, all, GPUD_INT64);
}

/* The sizes of the outputs' padded axes, with room for one more value. NULL on failure. */
static struct value **output_sizes(struct masking *m, const struct lowering *lowering,
                                   size_t *count)
{
    struct value **sizes =
        builder_alloc(m->b, lowering->result_count * MAX_RANK + 1, sizeof(struct value *));
    for (size_t i = 0; sizes && i < lowering->result_count && !builder_failed(m->b); i++) {
        const struct template_node *node = &m->t->nodes[m->t->roots[i]];
        builder_set_origin(m->b, node->sample->origin);
        for (int axis = 0; axis < node->rank; axis++) {
            if (lowering->outputs[i].padded_axes >> axis & 1)
                sizes[(*count)++] = ir_reshape(m->b, size_value(m, node->dims[axis]), SHAPE(1));
        }
    }
    builder_set_origin(m->b, NULL);
    return sizes;
}

static void name_counts(struct masking *m, const struct probing *p)
{
    const struct counts *counts = builder_counts(m->b);
    for (; (size_t)m->formulas->count < counts->count; m->formulas->count++) {
        const int k = m->formulas->count;
        int64_t at[MAX_PROBES] = {0};
        probing_sizes_of_count(p, (size_t)k, at);
        m->formulas->count_sizes[k] = template_size(m->t, at);
        if (m->formulas->count_sizes[k] == NO_INDEX)
            builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
    }
}

static gpud_status add_probes(struct lowering_request probe, struct probing *p, gpud_error *err)
{
    const struct counts *bound = builder_counts(p->probes[0].builder);
    /* A small probe may fail, as it does for a model that takes the third element. */
    for (probe.probe = 1; probe.probe < COUNT_PROBES; probe.probe++) {
        const bool is_added = probing_add(p, &probe);
        p->unmatched |= (uint32_t)(!is_added && p->has_branches) << probe.probe;
        if (p->has_branches &&
            !(digest_equal(p->branches, bound->branches) && digest_equal(p->trends, bound->trends)))
            return error_set(err, GPUD_UNSUPPORTED,
                             "%s: the size of its result decides a branch or an amount of padding",
                             bound->origins[0]);
        if (!is_added &&
            (probe.probe == PROBE_BELOW_BOUND || probe.probe - p->count >= COUNT_PROBES / 3))
            return error_set(err, GPUD_UNSUPPORTED, "%s, and %s gives a size that depends on data",
                             p->refusal.message, bound->origins[0]);
    }
    return GPUD_OK;
}

static bool has_size_seen_once(const struct size_template *t)
{
    for (const struct size *size = t->sizes; size < t->sizes + t->size_count; size++) {
        int others = 0;
        for (int p = 1; p < t->probe_count; p++)
            others += size->at[p] != size->at[0];
        if (others == 1)
            return true;
    }
    return false;
}

/* A size that shrinks only in the probe where all counts are small could follow from any. */
static void tell_counts_apart(struct lowering_request probe, struct probing *p)
{
    const size_t counts = builder_counts(p->probes[0].builder)->count;
    edges_add_noted_sizes(p);
    if (counts == 1 || !has_size_seen_once(p->t))
        return;
    for (int bit = 0; counts >> bit; bit++) {
        probe.probe = FIRST_CODED_PROBE + bit;
        probing_add(p, &probe);
    }
}

/* Doubts are found only in the formulas of one count. Those of a sum of counts, which may be
 * clamped or divided, are settled by probes whose sums are small and consecutive. */
static void step_through_sums(struct lowering_request probe, struct probing *p)
{
    for (int step = 0; builder_counts(p->probes[0].builder)->count > 1 && step < STEPPED_PROBES;
         step++) {
        probe.probe = FIRST_STEPPED_PROBE + step;
        probing_add(p, &probe);
    }
}

static void add_missed_points(struct lowering_request probe, struct resolution *r)
{
    probe.at_bound = builder_counts(r->probing.probes[0].builder);
    for (int i = 0; i < r->missed.count; i++) {
        probe.given_sizes = r->missed.sizes[i];
        probing_add(&r->probing, &probe);
    }
}

/* Adds probes where the formulas are in doubt. A small value that cannot be probed becomes
 * an edge. */
static gpud_status settle_doubts(struct lowering_request probe, struct resolution *r,
                                 gpud_error *err)
{
    struct probing *p = &r->probing;
    const struct counts *bound = builder_counts(p->probes[0].builder);
    tell_counts_apart(probe, p);
    step_through_sums(probe, p);
    add_missed_points(probe, r);
    probe.probe = COUNT_PROBES;
    edges_add_noted_sizes(p);
    for (size_t k = 0, failures = 0; k < bound->count; probe.probe++) {
        int64_t at[MAX_PROBES] = {0};
        probing_sizes_of_count(p, k, at);
        probe.forced_count = k + 1;
        probe.forced_size = counts_find_doubt(p->t, at, r->unprobed[k]);
        if (probe.forced_size < 0) {
            r->unprobed[k++] |= counts_find_steep_lines(p->t, at);
            failures = 0;
        } else if (probing_add(p, &probe) && digest_equal(p->branches, bound->branches)) {
            edges_add_noted_sizes(p);
            failures = 0;
        } else if (p->count == MAX_PROBES || !digest_equal(p->branches, bound->branches) ||
                   (++failures == MAX_FAILURES && probe.forced_size >= MAX_EDGE_SIZES)) {
            return error_set(err, GPUD_UNSUPPORTED, "%s: " NO_FORMULA, bound->origins[k]);
        } else if (probe.forced_size < MAX_EDGE_SIZES) {
            r->unprobed[k] |= 1U << probe.forced_size;
            failures = 0;
        }
    }
    return GPUD_OK;
}

static void refuse_count(struct builder *b, int count)
{
    builder_set_origin(b, builder_counts(b)->origins[count]);
    builder_fail(b, GPUD_UNSUPPORTED, NO_FORMULA);
}

/* Adds a hidden output, which has the outputs' sizes and then the checks. */
static void write_plan(const struct lowering_request *request, struct resolution *r,
                       struct masking *m)
{
    struct lowering *bound = &r->probing.probes[0];
    size_t count = 0;
    mask_lowering(m, bound);
    struct value **parts = output_sizes(m, bound, &count);

    r->probing.masking = m;
    if (!joint_edges_check(*request, &r->probing, &r->suspects, &r->missed))
        refuse_count(m->b, 0);
    r->probing.masking = NULL;
    r->flaws += m->formulas->limit_count;
    if (builder_failed(m->b))
        return;

    parts[count++] = ir_reshape(m->b, check_counts(m), SHAPE(1));
    struct value *hidden = ir_concat(m->b, parts, count, 0);
    bound->results[bound->result_count++] = hidden;
    add_hidden_port(m, bound, true, hidden);
}

static gpud_status mask_counts(const struct lowering_request *request, struct resolution *r,
                               gpud_error *err)
{
    struct probing *p = &r->probing;
    struct lowering *bound = &p->probes[0];
    struct builder *b = bound->builder;
    struct formulas formulas = {.first_root = (int)bound->signature->output_count,
                                .node_limit = p->t->node_count,
                                .unfitted = NO_INDEX};
    struct masking m = {b, p->t, request->target->zeroes_padding, .formulas = &formulas};
    name_counts(&m, p);
    for (int k = 0; k < formulas.count && !builder_failed(b); k++) {
        const uint32_t wrong = formulas.wrong_at[k] =
            edges_check(*request, p, (size_t)k, r->unprobed[k], &r->suspects);
        r->flaws += (int)(wrong & 1) + FLAWS_OF_A_FULL_RESULT * __builtin_popcount(wrong >> 1);
        if (!edges_hold_beyond(*request, p, (size_t)k, &r->suspects))
            refuse_count(b, k);
    }
    if (!builder_failed(b) &&
        !edges_explain_unmatched(*request, p, formulas.wrong_at, &r->suspects))
        refuse_count(b, 0);
    if (!builder_failed(b))
        write_plan(request, r, &m);
    if (formulas.unfitted != NO_INDEX)
        edges_find_source(p, formulas.unfitted, &r->suspects);
    /* A loop that gives nothing but a size is never ended. */
    for (size_t i = 0; i < bound->result_count && !builder_failed(b); i++) {
        if (bound->results[i]->turn) {
            builder_set_origin(b, bound->results[i]->turn->origin);
            counts_refuse(&m);
        }
    }

    /* The scalars that were left unfolded for the probes' sake can be folded now. */
    struct row_axis places[MAX_PORTS + 1];
    builder_counts(b)->count = 0;
    if (!builder_failed(b))
        separate_rows(b, (struct outputs){bound->results, bound->result_count}, places);
    return builder_status(b, err);
}

static gpud_status resolve_once(const struct lowering_request *request, struct lowering *bound,
                                struct resolution *r, gpud_error *err)
{
    struct probing *p = memset(&r->probing, 0, sizeof r->probing);
    r->flaws = 0;
    memset(r->unprobed, 0, sizeof r->unprobed);
    p->probes[p->count++] = *bound;
    gpud_status status = add_probes(*request, p, err);
    if (status == GPUD_OK)
        status = settle_doubts(*request, r, err);
    if (status == GPUD_OK)
        status = mask_counts(request, r, err);
    probing_finish(p);
    *bound = p->probes[0];
    if (status == GPUD_UNSUPPORTED)
        edges_find_obstacle(*request, bound, &r->suspects);
    r->suspects.keeps_apart |= status != GPUD_OK && p->counts_differ && r->suspects.count > 0;
    return status;
}

/* Starts again for each point that the probes turn out to have missed. */
static gpud_status resolve(const struct lowering_request *request, struct lowering *bound,
                           struct resolution *r, gpud_error *err)
{
    for (r->missed.count = 0;;) {
        const int known = r->missed.count;
        gpud_status status = resolve_once(request, bound, r, err);
        if (r->missed.count == known)
            return status;
        lowering_free(bound);
        status = lower_call(request, bound, err);
        if (status != GPUD_OK)
            return status;
    }
}

static void lower_deferring(const struct source *source, struct builder *b,
                            struct value *const *inputs, struct value **outputs)
{
    const struct deferring_source *d = CONTAINER_OF(source, struct deferring_source, source);
    builder_counts(b)->deferrals = &d->deferrals;
    d->model->lower(d->model, b, inputs, outputs);
    builder_counts(b)->deferrals = NULL;
}

static bool are_same(const struct deferrals *x, const struct deferrals *y)
{
    bool same =
        x->count == y->count && x->is_coarse == y->is_coarse && x->keeps_apart == y->keeps_apart;
    for (size_t i = 0; same && i < x->count; i++)
        same = x->nodes[i].axes == y->nodes[i].axes &&
               memcmp(x->nodes[i].leaders, y->nodes[i].leaders, MAX_RANK) == 0;
    return same;
}

bool lengths_has_counts(const struct lowering *l)
{
    if (!l->builder)
        return false;
    const gpud_status status = builder_status(l->builder, NULL);
    const struct counts *counts = builder_counts(l->builder);
    return status == GPUD_OK ? counts->count > 0 : status == GPUD_INVALID && counts->misfit.origin;
}

static size_t count_misfits(const struct deferrals *all)
{
    static const uint8_t none[MAX_RANK];
    size_t count = 0;
    for (size_t i = 0; i < all->count; i++)
        count += memcmp(all->nodes[i].leaders, none, MAX_RANK) != 0;
    return count;
}

/* Each round defers the nodes that the last one found at fault. The best plan is kept. */
gpud_status lengths_resolve_counts(const struct lowering_request *request, struct lowering *bound,
                                   gpud_error *err)
{
    struct resolution *r = calloc(1, sizeof *r);
    if (!r)
        return error_no_memory(err);
    gpud_status status = edges_add_misfit(bound, &r->suspects) ? builder_status(bound->builder, err)
                                                               : resolve(request, bound, r, err);
    int flaws = status == GPUD_OK ? r->flaws : INT_MAX;

    struct deferring_source d = {*request->source, request->source};
    struct lowering_request again = *request;
    d.source.lower = lower_deferring;
    again.source = &d.source;
    for (int round = 1; round < MAX_ROUNDS && flaws > 0; round++) {
        const bool is_stuck = are_same(&d.deferrals, &r->suspects);
        for (size_t i = 0; is_stuck && i < r->suspects.count; i++)
            r->suspects.nodes[i].axes |= r->suspects.nodes[i].varying_axes;
        r->suspects.is_coarse |= status != GPUD_OK && are_same(&d.deferrals, &r->suspects);
        if (are_same(&d.deferrals, &r->suspects))
            break;
        d.deferrals = r->suspects;
        struct lowering other;
        gpud_error failure;
        const size_t misfits = count_misfits(&r->suspects);
        gpud_status outcome = lower_call(&again, &other, &failure);
        /* Edges are tried one count at a time, which shows too little of several coarse ones. */
        if (outcome == GPUD_OK && d.deferrals.is_coarse && builder_counts(other.builder)->count > 1)
            outcome = GPUD_UNSUPPORTED;
        else if (outcome == GPUD_OK)
            outcome = resolve(&again, &other, r, &failure);
        else
            edges_add_misfit(&other, &r->suspects);
        /* Each layer of a network may have one, and they are found one by one. */
        round -= count_misfits(&r->suspects) > misfits ||
                 (outcome != GPUD_OK && r->suspects.count > d.deferrals.count);
        if (outcome == GPUD_OK && r->flaws < flaws) {
            const struct lowering worse = *bound;
            *bound = other;
            other = worse;
            flaws = r->flaws;
            status = GPUD_OK;
        }
        lowering_free(&other);
    }
    free(r);
    return status;
}
