/* counts.c: computes, on the device, the sizes that follow from counts. */
#include <math.h>
#include <stdlib.h>

#include "compiler/lengths/formulas.h"

#define MAX_DIVISOR 32

/* Quotients that differ at all do so below this. */
#define MAX_DOUBTED_SIZE 2048

/* clamp((times * base + plus) / divisor, least, most) */
struct formula {
    int64_t times, plus, divisor, least, most;
};

/* The values of a number, and of the size that it may follow from, in each probe. */
struct samples {
    const int64_t *base, *at;
    int count;
};

/* Sets the formula's limits to those that the probes show. */
static bool fits(struct samples s, struct formula *f)
{
    int64_t least = INT64_MAX, most = INT64_MIN;
    for (int p = 0; p < s.count; p++) {
        least = min_i64(least, s.at[p]);
        most = max_i64(most, s.at[p]);
    }
    f->least = INT64_MIN;
    f->most = INT64_MAX;
    bool is_seen = false;
    for (int p = 0; p < s.count; p++) {
        int64_t value;
        if (__builtin_mul_overflow(f->times, s.base[p], &value) ||
            __builtin_add_overflow(value, f->plus, &value))
            return false;
        value /= f->divisor;
        f->least = value < least ? least : f->least;
        f->most = value > most ? most : f->most;
        is_seen |= value == s.at[p];
        if (min_i64(max_i64(value, least), most) != s.at[p])
            return false;
    }
    /* With two limits, a steep enough line would pass for any step. */
    return is_seen && (f->least == INT64_MIN || f->most == INT64_MAX);
}

static bool is_clamped(struct formula f)
{
    return f.least != INT64_MIN || f.most != INT64_MAX;
}

/* Finds the next formula that fits, among the lines and then the quotients. `*next` starts at 0. */
static bool next_formula(struct samples s, int *next, struct formula *f)
{
    const int lines = s.count * s.count, quotients = MAX_DIVISOR * 2 * MAX_DIVISOR;
    while (*next <= lines + quotients) {
        const int i = (*next)++ - 1;
        *f = (struct formula){1, 0, 1};
        if (i >= lines) {
            f->divisor = 2 + (i - lines) / (2 * MAX_DIVISOR);
            f->plus = (i - lines) % (2 * MAX_DIVISOR) - MAX_DIVISOR;
        } else if (i >= 0) {
            const int p = i / s.count, q = i % s.count;
            if (s.base[p] >= s.base[q] || s.at[p] == s.at[q] || llabs(s.at[p]) > INT32_MAX ||
                llabs(s.at[q]) > INT32_MAX)
                continue;
            /* If one of the two lies at a limit, a slope of 1 through the other may still fit. */
            const int64_t rise = s.at[q] - s.at[p], run = s.base[q] - s.base[p];
            f->times = rise / min_i64(llabs(rise), run);
            f->plus = s.at[p] - f->times * s.base[p];
        }
        if (fits(s, f))
            return true;
    }
    return false;
}

/* Prefers the formulas that need no limit. */
static bool find_formula(const struct size_template *t, const int64_t *base, const int64_t *at,
                         bool may_clamp, struct formula *f)
{
    for (int next = 0; next_formula((struct samples){base, at, t->probe_count}, &next, f);) {
        if (may_clamp || !is_clamped(*f))
            return true;
    }
    return false;
}

static int64_t evaluate(struct formula f, int64_t x)
{
    return min_i64(max_i64((f.times * x + f.plus) / f.divisor, f.least), f.most);
}

static bool is_monotonic(struct samples s)
{
    bool rises = false, falls = false;
    for (int i = 0; i < s.count * s.count && !(rises && falls); i++) {
        const int p = i / s.count, q = i % s.count;
        rises |= s.base[p] <= s.base[q] && s.at[p] < s.at[q];
        falls |= s.base[p] <= s.base[q] && s.at[p] > s.at[q];
    }
    return !(rises && falls);
}

int64_t counts_predict(const struct size_template *t, const int64_t *count, const int64_t *at,
                       int64_t value)
{
    struct formula f;
    if (!is_monotonic((struct samples){count, at, t->probe_count}) ||
        (!find_formula(t, count, at, false, &f) && !find_formula(t, count, at, true, &f)))
        return -1;
    return max_i64(evaluate(f, value), 0);
}

uint32_t counts_find_steep_lines(const struct size_template *t, const int64_t *count)
{
    uint32_t values = 0;
    for (const struct size *size = t->sizes; size < t->sizes + t->size_count; size++) {
        const struct samples s = {count, size->at, t->probe_count};
        struct formula f;
        if (!size->varies || !is_monotonic(s) || !next_formula(s, &(int){0}, &f) ||
            !is_clamped(f) || llabs(f.times) == 1)
            continue;
        for (int x = 0; x < min_i64(count[0], MAX_EDGE_SIZES); x++)
            values |= (uint32_t)(evaluate(f, x) == f.times * x + f.plus) << x;
    }
    return values;
}

int64_t counts_find_doubt(const struct size_template *t, const int64_t *count, uint32_t ignored)
{
    for (const struct size *size = t->sizes; size < t->sizes + t->size_count; size++) {
        const struct samples s = {count, size->at, t->probe_count};
        struct formula first, other;
        int next = 0;
        if (!size->varies || !is_monotonic(s) || !next_formula(s, &next, &first) ||
            (first.divisor == 1 && !is_clamped(first)))
            continue;
        while (next_formula(s, &next, &other)) {
            for (int64_t x = LEAST_PROBED_SIZE; x < min_i64(count[0], MAX_DOUBTED_SIZE); x++) {
                if (evaluate(first, x) != evaluate(other, x) &&
                    !(x < MAX_EDGE_SIZES && ignored >> x & 1))
                    return x;
            }
        }
    }
    return -1;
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

/* Is the number, in every probe, the sum of two sizes or their product, less `less`? */
static bool combines(const struct size_template *t, const int64_t *at, enum map_op op, int less,
                     const struct size *x, const struct size *y)
{
    bool is_fit = x->is_extent && y->is_extent && x->varies && y->varies &&
                  max_i64(x->at[0], y->at[0]) < min_i64(at[0], INT32_MAX);
    for (int p = 0; is_fit && p < t->probe_count; p++)
        is_fit = at[p] + less == (op == MAP_ADD ? x->at[p] + y->at[p] : x->at[p] * y->at[p]);
    return is_fit;
}

/* A number from two smaller sizes, such as a merged axis or its last index. NULL if it is none. */
static struct value *fit_pair(struct masking *m, const int64_t *at)
{
    static const struct {
        enum map_op op;
        int less;
    } forms[] = {{MAP_MUL, 0}, {MAP_MUL, 1}, {MAP_ADD, 0}};
    for (size_t f = 0; f < ARRAY_LEN(forms); f++) {
        for (int i = 0; i < m->t->size_count; i++) {
            for (int k = i; k < m->t->size_count; k++) {
                if (combines(m->t, at, forms[f].op, forms[f].less, &m->t->sizes[i],
                             &m->t->sizes[k]))
                    return apply(m->b, (struct formula){1, -forms[f].less, 1, INT64_MIN, INT64_MAX},
                                 map2(m->b, forms[f].op, size_value(m, i), size_value(m, k)));
            }
        }
    }
    return NULL;
}

/* A number with these values in the probes, as a formula of a count or of a sum or a product of
 * sizes. */
static struct value *fit_number(struct masking *m, const int64_t *at)
{
    const struct formulas *known = m->formulas;
    const struct size_template *t = m->t;
    struct formula f;
    for (int may_clamp = 0; may_clamp < 2; may_clamp++) {
        for (int k = 0; k < known->count; k++) {
            struct value *count = known->was_right[k] ? NULL : count_value(m, k);
            if (count && find_formula(t, t->sizes[known->count_sizes[k]].at, at, may_clamp, &f))
                return apply(m->b, f, count);
        }
        for (int i = 0; i < known->stacked_count; i++) {
            if (find_formula(t, t->sizes[known->stacked[i].size].at, at, may_clamp, &f))
                return apply(m->b, f, known->stacked[i].value);
        }
        for (const struct template_node *n = t->nodes; n < t->nodes + known->node_limit; n++) {
            if (n->prim == PRIM_CONCAT && n->kind == NODE_PRIMITIVE &&
                varies(m, n->dims[n->axis]) &&
                find_formula(t, t->sizes[n->dims[n->axis]].at, at, may_clamp, &f))
                return apply(m->b, f, joined_size(m, n));
        }
    }
    return fit_pair(m, at);
}

static struct value *as_size(struct masking *m, int size, struct value *value)
{
    if (m->t->sizes[size].is_extent)
        value = apply(m->b, (struct formula){1, 0, 1, 0, INT64_MAX}, value);
    written_sizes_add(m, size, value);
    return value;
}

/* Several formulas may fit a number that follows from a sum of counts, and only those of noted
 * sizes are checked. So another number, such as a last index, is made from a noted size if it can
 * be. */
static struct value *fit_unnoted(struct masking *m, const int64_t *at)
{
    const struct size_template *t = m->t;
    struct formula f;
    for (int k = 0; k < m->formulas->count; k++) {
        if (find_formula(t, t->sizes[m->formulas->count_sizes[k]].at, at, false, &f))
            return fit_number(m, at);
    }
    for (int size = 0; size < t->size_count; size++) {
        const int64_t *base = t->sizes[size].at;
        const bool is_fit =
            t->sizes[size].is_noted && find_formula(t, base, at, false, &f) && f.divisor == 1;
        struct value *value = is_fit ? fit_number(m, base) : NULL;
        if (value)
            return apply(m->b, f, as_size(m, size, value));
    }
    return fit_number(m, at);
}

struct value *counts_refuse(struct masking *m)
{
    return builder_fail(
        m->b, GPUD_UNSUPPORTED,
        "it works with a size that depends on data, in a way that is not supported");
}

struct value *counts_size(struct masking *m, int size)
{
    struct value *value =
        (m->t->sizes[size].is_noted ? fit_number : fit_unnoted)(m, m->t->sizes[size].at);
    for (int i = 0; !value && i < m->t->equation_count; i++) {
        const struct equation e = m->t->equations[i];
        if (e.product == size && varies(m, e.inner))
            value = map2(m->b, MAP_MUL, size_value(m, e.outer), size_value(m, e.inner));
    }
    if (!value) {
        if (!builder_failed(m->b))
            m->formulas->unfitted = size;
        return counts_refuse(m);
    }
    return as_size(m, size, value);
}

struct value *counts_table(struct masking *m, int node)
{
    const struct value *const *tables = m->t->nodes[node].tables, *first = tables[0];
    struct value *elements[MAX_FITTED_ELEMENTS];
    for (int p = 0; p < m->t->probe_count; p++) {
        if (!shape_equal(&tables[p]->shape, &first->shape) ||
            value_count(first) > MAX_FITTED_ELEMENTS || first->dtype == GPUD_BOOL)
            return counts_refuse(m);
    }
    for (size_t i = 0; i < (size_t)value_count(first); i++) {
        int64_t at[MAX_PROBES] = {0};
        bool differs = false, is_whole = true;
        for (int p = 0; p < m->t->probe_count; p++) {
            const double number = element_get_float(first->dtype, tables[p]->data, i);
            at[p] = element_get_int(first->dtype, tables[p]->data, i);
            differs |= number != element_get_float(first->dtype, first->data, i);
            is_whole &= number == floor(number);
        }
        const void *own = (const char *)first->data + i * dtype_size(first->dtype);
        struct value *element = differs ? NULL : ir_constant(m->b, first->dtype, SHAPE(1), own);
        if (differs && is_whole) {
            /* The size of an axis stops at 0. */
            const int size = template_size(m->t, at);
            element = size != NO_INDEX && m->t->sizes[size].is_extent ? counts_size(m, size)
                                                                      : fit_unnoted(m, at);
        }
        if (!element)
            return counts_refuse(m);
        elements[i] = ir_reshape(m->b, ir_cast(m->b, element, first->dtype), SHAPE(1));
    }
    return ir_reshape(m->b, ir_concat(m->b, elements, (size_t)value_count(first), 0), first->shape);
}

struct value *count_is_served(struct masking *m, int count)
{
    struct builder *b = m->b;
    struct value *bits = ir_int(b, GPUD_INT64, m->formulas->wrong_at[count]);
    bits =
        map2(b, MAP_AND, map2(b, MAP_SHR, bits, count_value(m, count)), ir_int(b, GPUD_INT64, 1));
    return map2(b, MAP_EQ, bits, ir_int(b, GPUD_INT64, 0));
}
