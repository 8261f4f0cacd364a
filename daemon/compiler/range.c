/* range.c: finds the values that a half type would harm. rewrite.h says what each flag means. */
#include <math.h>
#include <string.h>

#include "backend/cpu/registers.h"
#include "compiler/rewrite.h"

/* Beside an offset of more than this, a half type keeps too few bits of a signal of
 * ordinary size. */
#define LARGE_OFFSET 64.0F

/* As integers, the bits are in the order of the magnitudes, and the loop is vectorised. */
VECTORISED static float greatest_float(const int32_t *elements, size_t count)
{
    const int32_t infinite = 0x7f800000;
    int32_t most = 0;
    for (size_t i = 0; i < count; i++) {
        const int32_t bits = elements[i] & INT32_MAX, counted = bits <= infinite ? bits : 0;
        most = counted > most ? counted : most;
    }
    float value;
    memcpy(&value, &most, sizeof value);
    return value;
}

/* Infinities count, and NaN does not. */
static double greatest_magnitude(const struct value *v)
{
    const size_t count = (size_t)value_count(v);
    if (v->dtype != GPUD_FLOAT32) {
        double most = 0;
        for (size_t i = 0; v->dtype == GPUD_FLOAT64 && i < count; i++)
            most = fmax(most, fabs(((const double *)v->data)[i]));
        return v->dtype == GPUD_FLOAT64 ? most : 1;
    }
    if (!v->magnitude)
        return greatest_float(v->data, count);
    if (*v->magnitude < 0)
        *v->magnitude = greatest_float(v->data, count);
    return *v->magnitude;
}

static bool is_narrow_constant(const struct value *v, const struct range *ranges)
{
    return !v->varies && !ranges[v->position].wide;
}

/* Does the maximum or minimum bound its operand on the side that the one before it left open? */
static bool is_clamp(const struct value *v, const struct range *ranges)
{
    const struct value *inner = v->operands[0];
    return !inner->data && value_is_map(inner, v->attr.op == MAP_MAX ? MAP_MIN : MAP_MAX) &&
           is_narrow_constant(v->operands[1], ranges) &&
           is_narrow_constant(inner->operands[1], ranges);
}

static bool is_wide_map(const struct value *v, const struct range *ranges)
{
    const struct value *x = v->operands[0], *y = v->operands[v->operand_count - 1];
    const bool x_wide = ranges[x->position].wide, y_wide = ranges[y->position].wide;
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
        return x_wide && !y_wide;
    case MAP_MAX:
    case MAP_MIN: /* A large constant here is a bound that is not reached. */
        return !is_clamp(v, ranges) && ((x->varies && x_wide) || (y->varies && y_wide));
    case MAP_WHERE:
        return ranges[v->operands[1]->position].wide || y_wide;
    default:
        return x_wide || y_wide;
    }
}

/* What a maximum or a minimum chooses from, without the infinities that mask parts of it. */
static const struct value *unmasked(const struct value *x)
{
    for (x = value_viewed(x); !x->data && value_is_map(x, MAP_WHERE);
         x = value_viewed(x->operands[1])) {
        const struct value *fill = value_viewed(x->operands[2]);
        if (!fill->data || value_count(fill) != 1 || !isinf(greatest_magnitude(fill)))
            break;
    }
    return x;
}

/* A sum over one number, which in a padded plan is an input. */
static bool is_mean(const struct value *v)
{
    return value_is_map(v, MAP_DIV) && value_viewed(v->operands[0])->prim == PRIM_REDUCE &&
           value_count(value_viewed(v->operands[1])) == 1;
}

/* Does it bring the wide operand in as a mask is: as a fill, or as a term beside an activation? */
static bool masks_with(const struct value *v, int operand, const struct range *ranges)
{
    if (value_is_map(v, MAP_WHERE) || v->prim == PRIM_SCATTER)
        return !v->operands[operand]->varies;
    if (!value_is_map(v, MAP_ADD) && !value_is_map(v, MAP_SUB))
        return false;
    const struct value *other = v->operands[1 - operand];
    return other->varies && !ranges[other->position].wide;
}

/* With `reruns`, a call that overflows runs again. */
static struct range range_of(const struct value *v, const struct range *ranges, bool reruns)
{
    if (v->data) {
        const double most = greatest_magnitude(v);
        return (struct range){.wide = most > FLOAT16_MAX,
                              .large = most > LARGE_OFFSET,
                              .tiny = most > 0 && most < FLOAT16_FINE};
    }
    if (v->prim == PRIM_RESULT)
        return ranges[v->operands[0]->operands[v->attr.start]->position];
    struct range range = {.precise = v->prim == PRIM_INPUT || v->prim == PRIM_RANDOM ||
                                     v->prim == PRIM_CARRIED,
                          .masked = reruns};
    const bool chooses = v->prim == PRIM_REDUCE && (v->attr.op == MAP_MAX || v->attr.op == MAP_MIN);
    const bool adds = value_is_map(v, MAP_ADD) || value_is_map(v, MAP_SUB);
    const bool maps_wide = v->prim == PRIM_MAP && is_wide_map(v, ranges);
    if (value_only_moves(v) || value_is_product(v))
        range.tiny = ranges[v->operands[value_is_product(v) ? PRODUCT_RIGHT : 0]->position].tiny;
    for (int i = 0; i < v->operand_count; i++) {
        const struct value *x = v->operands[i];
        const struct range from = x ? ranges[x->position] : (struct range){0};
        const bool is_factor = x && x->varies && value_is_product(v) && i <= PRODUCT_RIGHT;
        range.wide |= x && chooses ? ranges[unmasked(x)->position].wide
                                   : from.wide && !(is_factor && from.masked);
        range.masked &= !from.wide || from.masked || masks_with(v, i, ranges);
        range.large |= from.large && !v->varies;
        range.precise |= from.precise || (from.large && adds && v->varies);
        range.precise |=
            x && value_is_map(v, MAP_CAST) && !dtype_is_float(x->dtype) && x->dtype != GPUD_BOOL;
    }

    if (v->prim == PRIM_MAP)
        range.wide = maps_wide;
    if (is_mean(v))
        range.precise = ranges[v->operands[0]->position].precise;
    if (value_is_product(v)) {
        range.precise = range.tiny || range.wide;
    }
    return range;
}

struct range *find_ranges(struct builder *b, const struct walk *walk, const struct target *target)
{
    const enum precision precision = target->precision;
    const bool reruns = precision == PRECISION_FP16 && target->reports_overflow;
    struct range *ranges = builder_alloc(b, walk->count, sizeof *ranges);
    for (size_t at = 0;
         ranges && at < walk->count && (precision == PRECISION_FP16 || precision == PRECISION_BF16);
         at++) {
        if (dtype_is_float(walk->values[at]->dtype))
            ranges[at] = range_of(walk->values[at], ranges, reruns);
    }
    return ranges;
}
