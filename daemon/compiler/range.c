/* range.c: finds the values that a constant beyond float16's range, such as a mask's 1e8, may
 * have made too large to narrow. */
#include <math.h>

#include "compiler/rewrite.h"

#define FLOAT16_MAX 65504.0F

static bool has_large_element(const struct value *v)
{
    size_t count = (size_t)value_count(v), large = 0;
    if (v->dtype == GPUD_FLOAT32) {
        const float *elements = v->data;
        for (size_t i = 0; i < count; i++)
            large += fabsf(elements[i]) > FLOAT16_MAX;
    } else if (v->dtype == GPUD_FLOAT64) {
        const double *elements = v->data;
        for (size_t i = 0; i < count; i++)
            large += fabs(elements[i]) > FLOAT16_MAX;
    }
    return large > 0;
}

static bool is_wide_map(const struct value *v, const bool *wide)
{
    const struct value *x = v->operands[0], *y = v->operands[v->operand_count - 1];
    switch (v->attr.op) {
    case MAP_EXP: /* Only a large negative operand gives a finite result. */
    case MAP_LOG:
    case MAP_TANH:
    case MAP_SIGMOID:
    case MAP_ERF:
    case MAP_SIN:
    case MAP_COS:
        return false;
    case MAP_DIV: /* By a large number, as in normalising. */
        return wide[x->position] && !wide[y->position];
    case MAP_MAX:
    case MAP_MIN: /* A large constant here is a bound that is not reached. */
        return (x->varies && wide[x->position]) || (y->varies && wide[y->position]);
    case MAP_WHERE:
        return wide[v->operands[1]->position] || wide[y->position];
    default:
        return wide[x->position] || wide[y->position];
    }
}

bool *find_wide_values(struct builder *b, const struct walk *walk, enum precision precision)
{
    bool *wide = builder_alloc(b, walk->count, sizeof *wide);
    if (!wide || (precision != PRECISION_FP16 && precision != PRECISION_BF16))
        return wide;
    for (size_t at = 0; at < walk->count; at++) {
        const struct value *v = walk->values[at];
        if (!dtype_is_float(v->dtype))
            continue;
        if (v->data) {
            wide[at] = has_large_element(v);
        } else if (v->prim == PRIM_MAP) {
            wide[at] = is_wide_map(v, wide);
        } else {
            for (int i = 0; i < v->operand_count; i++)
                wide[at] |= v->operands[i] && wide[v->operands[i]->position];
        }
    }
    return wide;
}
