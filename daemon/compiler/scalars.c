/* scalars.c: the rules that depend on the value of a constant scalar: a mask's fill, a small
 * exponent, and an attention's scale. */
#include <math.h>

#include "compiler/rewrite.h"

#define MAX_MOVEMENTS 4
#define MODEST_SCALE 32.0
#define SCALE_TOLERANCE 1e-6

/* The number may be a weight, since exporters also store their constants as initializers. A plan
 * that builds such a number in is lost when new weights change it, so that is done only for numbers
 * that training would not give. */
double broadcast_number(const struct value *v)
{
    return value_number(v, NAN);
}

/* Masks are recognised by their zeros and infinities. */
static struct value *with_literal_fill(struct builder *b, struct value *x)
{
    const double number = x->is_weight && dtype_is_float(x->dtype) ? broadcast_number(x) : NAN;
    return number == 0 || isinf(number) ? ir_expand(b, ir_float(b, x->dtype, number), x->shape) : x;
}

struct value *simplified_map(struct builder *b, const struct value *old, struct value **operands)
{
    for (int i = 0; (old->attr.op == MAP_WHERE || old->attr.op == MAP_EQ) && i < old->operand_count;
         i++)
        operands[i] = with_literal_fill(b, operands[i]);
    struct value *x = operands[0];
    const double exponent = old->attr.op == MAP_POW ? broadcast_number(operands[1]) : NAN;
    if (exponent == 2 || exponent == 3) {
        struct value *square = map2(b, MAP_MUL, x, x);
        return exponent == 2 ? square : map2(b, MAP_MUL, square, x);
    }
    struct value sketch = *old;
    sketch.shape = x->shape;
    return graph_copy(b, &sketch, operands);
}

/* Is it the scale that attention usually has for heads of this size, or the root of that? */
static bool is_usual_scale(double scale, int64_t head_size)
{
    const double usual = 1 / sqrt((double)head_size);
    return fabs(scale / usual - 1) < SCALE_TOLERANCE ||
           fabs(scale * scale / usual - 1) < SCALE_TOLERANCE;
}

/* The value without the number that scales it, by which `*factor` is multiplied. */
static struct value *unscaled(struct builder *b, struct value *v, int64_t head_size, double *factor,
                              int depth)
{
    if (value_rearranges(v) && depth > 0)
        return graph_copy(
            b, v, (struct value *[]){unscaled(b, v->operands[0], head_size, factor, depth - 1)});
    if (!value_is_map(v, MAP_MUL) && !value_is_map(v, MAP_DIV))
        return v;
    const double number = broadcast_number(v->operands[1]),
                 scale = v->attr.op == MAP_MUL ? number : 1 / number;
    if (!(fabs(number) >= 1 / MODEST_SCALE && fabs(number) <= MODEST_SCALE) ||
        (v->operands[1]->is_weight && !is_usual_scale(scale, head_size)))
        return v;
    *factor *= scale;
    return v->operands[0];
}

struct value *sink_scales(struct builder *b, const struct value *old, struct value **operands)
{
    double factor = 1;
    for (int i = PRODUCT_LEFT; i <= PRODUCT_RIGHT && operands[PRODUCT_LEFT]->varies &&
                               operands[PRODUCT_RIGHT]->varies && old->dtype == GPUD_FLOAT32;
         i++)
        operands[i] =
            unscaled(b, operands[i], operands[PRODUCT_LEFT]->shape.dims[2], &factor, MAX_MOVEMENTS);
    struct value *product = graph_copy(b, old, operands);
    return factor == 1 ? product : map2(b, MAP_MUL, product, ir_float(b, old->dtype, factor));
}
