/* counts.c: computes, on the device, the sizes that follow from counts. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "compiler/lengths/layout.h"
#include "compiler/lengths/probing.h"
#include "compiler/rewrite.h"

#define COUNT_PROBES 12
#define MAX_TABLE_ELEMENTS 64
#define MAX_DIVISOR 32

struct formulas {
    int count_sizes[MAX_COUNTS], count;
    int first_root; /* That of the first count. */
    int node_limit; /* Only the nodes before this one are looked into for sums. */
};

/* clamp((times * base + plus) / divisor, least, most) */
struct formula {
    int64_t times, plus, divisor, least, most;
};

/* Sets the formula's limits to those that the probes show. */
static bool fits(const struct masking *m, const int64_t *base, const int64_t *at, struct formula *f)
{
    int64_t least = INT64_MAX, most = INT64_MIN;
    for (int p = 0; p < m->t->probe_count; p++) {
        least = min_i64(least, at[p]);
        most = max_i64(most, at[p]);
    }
    f->least = INT64_MIN;
    f->most = INT64_MAX;
    bool is_seen = false;
    for (int p = 0; p < m->t->probe_count; p++) {
        int64_t value;
        if (__builtin_mul_overflow(f->times, base[p], &value) ||
            __builtin_add_overflow(value, f->plus, &value))
            return false;
        value /= f->divisor;
        f->least = value < least ? least : f->least;
        f->most = value > most ? most : f->most;
        is_seen |= value == at[p];
        if (min_i64(max_i64(value, least), most) != at[p])
            return false;
    }
    /* With two limits, a steep enough line would pass for any step. */
    return is_seen && (f->least == INT64_MIN || f->most == INT64_MAX);
}

/* Prefers the formulas that need no limit. */
static bool find_formula(const struct masking *m, const int64_t *base, const int64_t *at,
                         bool may_clamp, struct formula *f)
{
    const int probes = m->t->probe_count;
    const int lines = probes * probes, quotients = MAX_DIVISOR * 2 * MAX_DIVISOR;
    for (int i = -1; i < lines + quotients; i++) {
        *f = (struct formula){1, 0, 1};
        if (i >= lines) {
            f->divisor = 2 + (i - lines) / (2 * MAX_DIVISOR);
            f->plus = (i - lines) % (2 * MAX_DIVISOR) - MAX_DIVISOR;
        } else if (i >= 0) {
            const int p = i / probes, q = i % probes;
            if (base[p] >= base[q] || at[p] == at[q] || llabs(at[p]) > INT32_MAX ||
                llabs(at[q]) > INT32_MAX)
                continue;
            f->times = (at[q] - at[p]) / (base[q] - base[p]);
            f->plus = at[p] - f->times * base[p];
        }
        if (fits(m, base, at, f) && (may_clamp || (f->least == INT64_MIN && f->most == INT64_MAX)))
            return true;
    }
    return false;
}

static struct value *apply(struct builder *b, struct formula f, struct value *x)
{
    const struct {
        enum map_op op;
        int64_t operand, identity;
    } steps[] = {{MAP_MUL, f.times, 1},
                 {MAP_ADD, f.plus, 0},
                 {MAP_DIV, f.divisor, 1},
                 {MAP_MAX, f.least, INT64_MIN},
                 {MAP_MIN, f.most, INT64_MAX}};
    for (size_t i = 0; i < ARRAY_LEN(steps); i++) {
        if (steps[i].operand != steps[i].identity)
            x = map2(b, steps[i].op, x, ir_int(b, GPUD_INT64, steps[i].operand));
    }
    return x;
}

/* The size of a written concatenation along its axis. */
static struct value *joined_size(struct masking *m, const struct template_node *node)
{
    struct value *sum = ir_int(m->b, GPUD_INT64, 0);
    const int node_limit = m->formulas->node_limit;
    m->formulas->node_limit = (int)(node - m->t->nodes);
    for (int i = 0; i < node->operand_count; i++)
        sum = map2(m->b, MAP_ADD, sum,
                   size_value(m, m->t->nodes[node->operands[i]].dims[node->axis]));
    m->formulas->node_limit = node_limit;
    return sum;
}

/* A number with these values in the probes, as a formula of a count or of a sum of sizes. */
static struct value *fit_number(struct masking *m, const int64_t *at)
{
    const struct formulas *known = m->formulas;
    const struct size_template *t = m->t;
    struct formula f;
    for (int may_clamp = 0; may_clamp < 2; may_clamp++) {
        for (int k = 0; k < known->count; k++) {
            struct value *count = m->made[t->roots[known->first_root + k]].value;
            if (count && find_formula(m, t->sizes[known->count_sizes[k]].at, at, may_clamp, &f))
                return apply(m->b, f, count);
        }
        for (const struct template_node *n = t->nodes; n < t->nodes + known->node_limit; n++) {
            if (n->prim == PRIM_CONCAT && n->kind == NODE_PRIMITIVE &&
                varies(m, n->dims[n->axis]) &&
                find_formula(m, t->sizes[n->dims[n->axis]].at, at, may_clamp, &f))
                return apply(m->b, f, joined_size(m, n));
        }
    }
    return NULL;
}

static struct value *refuse(struct masking *m)
{
    return builder_fail(
        m->b, GPUD_UNSUPPORTED,
        "it works with a size that depends on data, in a way that is not supported");
}

struct value *counts_size(struct masking *m, int size)
{
    struct value *value = fit_number(m, m->t->sizes[size].at);
    for (int i = 0; !value && i < m->t->equation_count; i++) {
        const struct equation e = m->t->equations[i];
        if (e.product == size && varies(m, e.inner))
            value = map2(m->b, MAP_MUL, size_value(m, e.outer), size_value(m, e.inner));
    }
    if (!value)
        return refuse(m);
    if (!m->t->sizes[size].is_extent)
        return value;
    return apply(m->b, (struct formula){1, 0, 1, 0, INT64_MAX}, value);
}

struct value *counts_table(struct masking *m, int node)
{
    const struct value *const *tables = m->t->nodes[node].tables, *first = tables[0];
    struct value *elements[MAX_TABLE_ELEMENTS];
    for (int p = 0; p < m->t->probe_count; p++) {
        if (!shape_equal(&tables[p]->shape, &first->shape) ||
            value_count(first) > MAX_TABLE_ELEMENTS || first->dtype == GPUD_BOOL)
            return refuse(m);
    }
    for (size_t i = 0; i < (size_t)value_count(first); i++) {
        int64_t at[MAX_PROBES];
        bool differs = false, is_whole = true;
        for (int p = 0; p < m->t->probe_count; p++) {
            const double number = element_get_float(first->dtype, tables[p]->data, i);
            at[p] = element_get_int(first->dtype, tables[p]->data, i);
            differs |= number != element_get_float(first->dtype, first->data, i);
            is_whole &= number == floor(number);
        }
        const void *own = (const char *)first->data + i * dtype_size(first->dtype);
        struct value *element = differs ? NULL : ir_constant(m->b, first->dtype, SHAPE(1), own);
        element = differs && is_whole ? fit_number(m, at) : element;
        if (!element)
            return refuse(m);
        elements[i] = ir_reshape(m->b, ir_cast(m->b, element, first->dtype), SHAPE(1));
    }
    return ir_reshape(m->b, ir_concat(m->b, elements, (size_t)value_count(first), 0), first->shape);
}

/* Probes cannot have a count of 0 or 1. Does the model take the same branches there, and give
 * results of the same ranks? */
static bool behaves_alike(struct lowering_request request, const struct lowering *bound,
                          size_t count, int64_t size)
{
    request.forced_count = count + 1;
    request.forced_size = size;
    struct lowering edge;
    bool alike = lower_call(&request, &edge, NULL) == GPUD_OK &&
                 digest_equal(builder_counts(edge.builder)->branches,
                              builder_counts(bound->builder)->branches);
    for (size_t i = 0; alike && i < request.source->signature.output_count; i++)
        alike = edge.outputs[i].shape.rank == bound->outputs[i].shape.rank;
    lowering_free(&edge);
    return alike;
}

/* An int64 1, whose computation fails the call at the counts that the plan is not right for. */
static struct value *check_edges(struct masking *m, const struct lowering_request *request,
                                 const struct lowering *bound)
{
    struct builder *b = m->b;
    struct value *all = ir_int(b, GPUD_BOOL, 1);
    for (int k = 0; k < m->formulas->count; k++) {
        for (int64_t size = 0; size < 2 && !builder_failed(b); size++) {
            if (behaves_alike(*request, bound, (size_t)k, size))
                continue;
            struct value *count = m->made[m->t->roots[m->formulas->first_root + k]].value;
            builder_set_origin(b, builder_counts(b)->origins[k]);
            struct value *holds =
                map1(b, MAP_NOT, map2(b, MAP_EQ, count, ir_int(b, GPUD_INT64, size)));
            all = map2(b, MAP_AND, all,
                       ir_check(b, holds, CHECK_VALID,
                                size ? "it gave one element, for which the model fails, takes "
                                       "another branch or changes an output's rank"
                                     : "it gave no elements, for which the model fails, takes "
                                       "another branch or changes an output's rank"));
        }
    }
    builder_set_origin(b, NULL);
    return ir_cast(b, all, GPUD_INT64);
}

/* The hidden output has the size of each padded axis of each output, and then the checks. */
static void add_sizes_output(struct masking *m, struct lowering *lowering, struct value *checks)
{
    struct value **parts =
        builder_alloc(m->b, lowering->result_count * MAX_RANK + 1, sizeof(struct value *));
    size_t count = 0;
    for (size_t i = 0; parts && i < lowering->result_count; i++) {
        const struct template_node *node = &m->t->nodes[m->t->roots[i]];
        builder_set_origin(m->b, node->sample->origin);
        for (int axis = 0; axis < node->rank; axis++) {
            if (lowering->outputs[i].padded_axes >> axis & 1)
                parts[count++] = ir_reshape(m->b, size_value(m, node->dims[axis]), SHAPE(1));
        }
    }
    builder_set_origin(m->b, NULL);
    if (!parts)
        return;
    parts[count++] = ir_reshape(m->b, checks, SHAPE(1));
    struct value *sizes = ir_concat(m->b, parts, count, 0);
    lowering->results[lowering->result_count++] = sizes;
    add_hidden_port(m, lowering, true, sizes);
}

static void name_counts(struct masking *m, const struct probing *p)
{
    const struct counts *counts = builder_counts(m->b);
    for (; (size_t)m->formulas->count < counts->count; m->formulas->count++) {
        const int k = m->formulas->count;
        int64_t at[MAX_PROBES] = {0};
        for (int i = 0; i < p->count; i++)
            at[i] = builder_counts(p->probes[i].builder)->sizes[k];
        m->formulas->count_sizes[k] = template_size(m->t, at);
        if (m->formulas->count_sizes[k] == NO_INDEX)
            builder_fail(m->b, GPUD_NO_MEMORY, "out of host memory");
    }
}

static gpud_status resolve(const struct lowering_request *request, struct probing *p,
                           gpud_error *err)
{
    struct lowering *bound = &p->probes[0];
    struct builder *b = bound->builder;
    struct lowering_request probe = *request;
    /* Only the smallest probe may fail, as a model that takes the third element would. */
    for (probe.probe = 1; probe.probe < COUNT_PROBES; probe.probe++) {
        if (!probing_add(p, &probe) &&
            (probe.probe == 2 || probe.probe - p->count >= COUNT_PROBES / 3))
            return error_set(err, GPUD_UNSUPPORTED, "%s, and %s gives a size that depends on data",
                             p->refusal.message, builder_counts(b)->origins[0]);
        if (!digest_equal(builder_counts(p->probes[p->count - 1].builder)->branches,
                          builder_counts(b)->branches))
            return error_set(err, GPUD_UNSUPPORTED, "%s: the size of its result decides a branch",
                             builder_counts(b)->origins[0]);
    }
    struct formulas formulas = {.first_root = (int)bound->signature->output_count,
                                .node_limit = p->t->node_count};
    struct masking m = {b, p->t, .formulas = &formulas};
    name_counts(&m, p);
    if (!builder_failed(b))
        mask_lowering(&m, bound);
    if (!builder_failed(b))
        add_sizes_output(&m, bound, check_edges(&m, request, bound));

    /* The scalars that were left unfolded for the probes' sake can be folded now. */
    struct row_axis places[MAX_PORTS + 1];
    builder_counts(b)->count = 0;
    if (!builder_failed(b))
        separate_rows(b, (struct outputs){bound->results, bound->result_count}, places);
    return builder_status(b, err);
}

gpud_status lengths_resolve_counts(const struct lowering_request *request, struct lowering *bound,
                                   gpud_error *err)
{
    struct probing *p = calloc(1, sizeof *p);
    if (!p)
        return error_no_memory(err);
    p->probes[p->count++] = *bound;
    gpud_status status = resolve(request, p, err);
    probing_finish(p);
    *bound = p->probes[0];
    free(p);
    return status;
}
