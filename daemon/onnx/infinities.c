#include "onnx/infinities.h"

#include <math.h>

/* Bounds the work on conditions that share their parts. */
#define MAX_DEPTH 4

/* A value that is infinite wherever the condition holds, or NULL. */
static const struct value *tested_within(const struct value *condition, int depth)
{
    const struct value *v = value_elements(condition);
    if (v->data || v->prim != PRIM_MAP || v->operand_count != 2 || depth == MAX_DEPTH)
        return NULL;
    /* Nothing equals a NaN, so a comparison with one does no harm. */
    if (v->attr.op == MAP_EQ)
        return isfinite(value_number(v->operands[1], 0)) ? NULL : v->operands[0];
    if (v->attr.op != MAP_AND && v->attr.op != MAP_OR)
        return NULL;
    const struct value *x = tested_within(v->operands[0], depth + 1),
                       *y = tested_within(v->operands[1], depth + 1);
    if (v->attr.op == MAP_AND)
        return x ? x : y;
    return x == y ? x : NULL;
}

/* The softmax's NaN may have been replaced already. */
bool tests_softmax_for_infinity(const struct value *condition)
{
    const struct value *v = tested_within(condition, 0);
    for (int i = 0; v && i < MAX_DEPTH && !v->data && dtype_is_float(v->dtype); i++) {
        if (value_is_map(v, MAP_DIV)) {
            const struct value *sum =
                v->operands[1]->prim == PRIM_EXPAND ? v->operands[1]->operands[0] : NULL;
            return sum && sum->prim == PRIM_REDUCE && sum->attr.op == MAP_ADD &&
                   sum->operands[0] == v->operands[0] && value_is_map(v->operands[0], MAP_EXP);
        }
        if (value_is_map(v, MAP_WHERE) && value_number(v->operands[1], 1) == 0)
            v = v->operands[2];
        else
            v = value_is_map(v, MAP_CAST) ? v->operands[0] : NULL;
    }
    return false;
}
