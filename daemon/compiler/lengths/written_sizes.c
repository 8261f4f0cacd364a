/* written_sizes.c: computes on the host what a plan's formulas give for a size. */
#include "compiler/lengths/formulas.h"

#define UNKNOWN INT64_MIN

/* A formula may use its parts many times over. */
#define MAX_VISITS 4096

struct written_size {
    const struct value *value;
    const struct written_size *earlier;
};

void written_sizes_add(struct masking *m, int size, struct value *value)
{
    const struct written_size **last = &m->formulas->written[size];
    for (const struct written_size *w = *last; w; w = w->earlier) {
        if (w->value == value)
            return;
    }
    struct written_size *added = builder_alloc(m->b, 1, sizeof *added);
    if (added) {
        *added = (struct written_size){value, *last};
        *last = added;
    }
}

/* If the edge lacks one of a node's counts, it is not known which. */
static int64_t size_at_edge(const struct counts *bound, size_t count, const struct counts *edge)
{
    for (size_t k = count; k < bound->count; k++) {
        if (bound->origins[k] == bound->origins[count] && counts_find_twin(bound, k, edge) < 0)
            return UNKNOWN;
    }
    return edge->sizes[counts_find_twin(bound, count, edge)];
}

static int64_t combine(enum map_op op, int64_t x, int64_t y)
{
    int64_t result;
    switch (op) {
    case MAP_ADD:
        return __builtin_add_overflow(x, y, &result) ? UNKNOWN : result;
    case MAP_MUL:
        return __builtin_mul_overflow(x, y, &result) ? UNKNOWN : result;
    case MAP_DIV:
        return y > 0 ? x / y : UNKNOWN;
    case MAP_MAX:
        return max_i64(x, y);
    case MAP_MIN:
        return min_i64(x, y);
    default:
        return UNKNOWN;
    }
}

static int64_t evaluate(const struct masking *m, const struct value *v, const struct counts *edge,
                        int *visits)
{
    int matches = 0, count = 0;
    for (int k = 0; k < m->formulas->count; k++) {
        if (count_value(m, k) == v && matches++ == 0)
            count = k;
    }
    if (matches > 0)
        return matches == 1 ? size_at_edge(builder_counts(m->b), (size_t)count, edge) : UNKNOWN;
    if (v->prim == PRIM_CONSTANT && v->data)
        return element_get_int(v->dtype, v->data, 0);
    if (v->prim != PRIM_MAP || v->operand_count != 2 || ++*visits > MAX_VISITS)
        return UNKNOWN;
    const int64_t x = evaluate(m, v->operands[0], edge, visits);
    const int64_t y = evaluate(m, v->operands[1], edge, visits);
    return x == UNKNOWN || y == UNKNOWN ? UNKNOWN : combine(v->attr.op, x, y);
}

int64_t written_sizes_evaluate(const struct masking *m, int size, const struct counts *edge,
                               int64_t actual)
{
    for (const struct written_size *w = m->formulas->written[size]; w; w = w->earlier) {
        const int64_t value = evaluate(m, w->value, edge, &(int){0});
        if (value != UNKNOWN && value != actual)
            return max_i64(value, 0);
    }
    return actual;
}
