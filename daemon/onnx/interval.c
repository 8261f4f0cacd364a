#include "onnx/interval.h"

#include <math.h>
#include <stdlib.h>

#include "compiler/fold.h"
#include "ir/graph.h"

/* A larger constant is a network's weight, which says little about a size. */
#define MAX_SCANNED_ELEMENTS 65536

/* From a detector's box to where it was clipped to the image. Beyond this, nothing is known. */
#define MAX_DEPTH 96

static const struct interval everything = {-INFINITY, INFINITY};

static struct interval hull(struct interval x, struct interval y)
{
    return (struct interval){fmin(x.low, y.low), fmax(x.high, y.high)};
}

static struct interval point(double number)
{
    return (struct interval){number, number};
}

/* Zero times an end that is only infinite for lack of knowledge is zero. */
static double times(double x, double y)
{
    return x == 0 || y == 0 ? 0 : x * y;
}

static struct interval product(struct interval x, struct interval y)
{
    return hull(hull(point(times(x.low, y.low)), point(times(x.low, y.high))),
                hull(point(times(x.high, y.low)), point(times(x.high, y.high))));
}

/* Is its interval found without those of its operands? */
static bool is_leaf(const struct value *v)
{
    if (v->dtype == GPUD_BOOL || v->data || (!v->varies && v->prim != PRIM_EXPAND))
        return true;
    return !value_only_moves(v) && v->prim != PRIM_MAP && v->prim != PRIM_REDUCE &&
           v->prim != PRIM_GATHER && v->prim != PRIM_CONCAT && v->prim != PRIM_AT_TURN;
}

static struct interval of_leaf(struct builder *b, struct value *v)
{
    if (v->dtype == GPUD_BOOL)
        return (struct interval){0, 1};
    if (v->prim == PRIM_IOTA)
        return (struct interval){0, (double)value_count(v)};
    if (v->varies || value_count(v) > MAX_SCANNED_ELEMENTS || v->counts_rows)
        return everything;
    void *folded = v->data ? NULL : malloc(value_bytes(v));
    if (folded)
        fold_into(b, v, folded);
    const void *data = v->data ? v->data : folded;
    struct interval all = everything;
    for (size_t i = 0; data && !builder_failed(b) && i < (size_t)value_count(v); i++) {
        const struct interval one = point(element_get_float(v->dtype, data, i));
        all = i ? hull(all, one) : one;
    }
    free(folded);
    return all;
}

static struct interval of_map(enum map_op op, const struct interval *operands)
{
    const struct interval x = operands[0], y = operands[1];
    switch (op) {
    case MAP_CAST:
        return x;
    case MAP_FLOOR:
    case MAP_CEIL:
    case MAP_ROUND:
        return (struct interval){floor(x.low), ceil(x.high)};
    case MAP_RELU:
        return (struct interval){fmax(x.low, 0), fmax(x.high, 0)};
    case MAP_SIGMOID:
        return (struct interval){0, 1};
    case MAP_MIN:
        return (struct interval){fmin(x.low, y.low), fmin(x.high, y.high)};
    case MAP_MAX:
        return (struct interval){fmax(x.low, y.low), fmax(x.high, y.high)};
    case MAP_WHERE:
        return hull(y, operands[2]);
    case MAP_ADD:
        return (struct interval){x.low + y.low, x.high + y.high};
    case MAP_SUB:
        return (struct interval){x.low - y.high, x.high - y.low};
    case MAP_MUL:
        return product(x, y);
    case MAP_DIV:
        return y.low > 0 ? product(x, (struct interval){1 / y.high, 1 / y.low}) : everything;
    default:
        return everything;
    }
}

static struct interval of_primitive(const struct value *v, const struct interval *operands)
{
    const struct interval x = operands[0];
    if (v->prim == PRIM_MAP)
        return of_map(v->attr.op, operands);
    if (v->prim == PRIM_REDUCE && v->attr.op == MAP_ADD) {
        const double terms = (double)value_count(v->operands[0]) / (double)value_count(v);
        return product(x, (struct interval){0, terms});
    }
    if (v->prim == PRIM_REDUCE)
        return v->attr.op == MAP_MUL ? everything : x;
    if (v->prim == PRIM_PAD)
        return hull(x, point(element_get_float(v->dtype, &v->attr.fill, 0)));
    return v->prim == PRIM_AT_TURN ? operands[1] : x;
}

/* The intervals that are known so far, by the values' ids. */
struct search {
    struct builder *b;
    struct interval *intervals;
    bool *is_known;
};

static struct interval find(struct search *s, struct value *v, int depth)
{
    if (s->is_known[v->id])
        return s->intervals[v->id];
    struct interval result = everything, operands[3] = {everything, everything, everything};
    if (is_leaf(v)) {
        result = of_leaf(s->b, v);
    } else if (depth > 0 && v->prim == PRIM_CONCAT) {
        result = find(s, v->operands[0], depth - 1);
        for (int i = 1; i < v->operand_count; i++)
            result = hull(result, find(s, v->operands[i], depth - 1));
    } else if (depth > 0) {
        for (int i = 0; i < (v->prim == PRIM_GATHER ? 1 : v->operand_count); i++)
            operands[i] = find(s, v->operands[i], depth - 1);
        result = of_primitive(v, operands);
    }
    if (!dtype_is_float(v->dtype))
        result = (struct interval){floor(result.low), ceil(result.high)};
    s->is_known[v->id] = true;
    return s->intervals[v->id] = result.low <= result.high ? result : everything;
}

struct interval interval_of(struct builder *b, struct value *v)
{
    struct search s = {b, calloc(v->id + 1, sizeof *s.intervals), calloc(v->id + 1, sizeof(bool))};
    struct interval result = everything;
    if (!s.intervals || !s.is_known)
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
    else if (!builder_failed(b))
        result = find(&s, v, MAX_DEPTH);
    free(s.intervals);
    free(s.is_known);
    return result;
}
