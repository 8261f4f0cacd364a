/* lines.c: cuts a long scan or TopK into pieces that run side by side. A backend gives each line
 * one warp or one block. */
#include <math.h>

#include "compiler/rewrite.h"

#define SCAN_PIECE 512
#define SORT_PIECE 2048

static int64_t line_length(const struct value *x)
{
    return x->shape.dims[x->shape.rank - 1];
}

/* As [lines, pieces, piece], with `fill` after the end. */
static struct value *cut(struct builder *b, struct value *x, int64_t piece, const void *fill)
{
    const int64_t length = line_length(x), lines = value_count(x) / length,
                  pieces = ceil_div(length, piece);
    x = ir_pad(b, ir_reshape(b, x, SHAPE(lines, length)), 1, 0, pieces * piece - length, fill);
    return ir_reshape(b, x, SHAPE(lines, pieces, piece));
}

struct value *scan_in_stages(struct builder *b, struct value *x)
{
    if (builder_failed(b) || line_length(x) <= 4 * SCAN_PIECE || dtype_is_half(x->dtype))
        return ir_cumsum(b, x);
    struct value *within = ir_cumsum(b, cut(b, x, SCAN_PIECE, NULL));
    const int64_t lines = within->shape.dims[0], pieces = within->shape.dims[1];
    struct value *totals =
        ir_reshape(b, ir_slice(b, within, 2, SCAN_PIECE - 1, 1, 1), SHAPE(lines, pieces));
    struct value *before =
        scan_in_stages(b, ir_pad(b, ir_slice(b, totals, 1, 0, pieces - 1, 1), 1, 1, 0, NULL));
    struct value *sums = map2(b, MAP_ADD, within, ir_reshape(b, before, SHAPE(lines, pieces, 1)));
    return ir_reshape(b,
                      ir_slice(b, ir_reshape(b, sums, SHAPE(lines, pieces * SCAN_PIECE)), 1, 0,
                               line_length(x), 1),
                      x->shape);
}

/* As [lines, count]. The first of each piece go on to the next round, in which ties still keep
 * their order. */
static struct value *first_in_order(struct builder *b, struct value *x, int64_t count,
                                    bool descending)
{
    const int64_t length = line_length(x), lines = builder_failed(b) ? 0 : value_count(x) / length;
    if (builder_failed(b) || length <= 2 * SORT_PIECE || 2 * count > SORT_PIECE)
        return ir_slice(b, ir_argsort(b, ir_reshape(b, x, SHAPE(lines, length)), descending), 1, 0,
                        count, 1);
    /* The filling sorts last, and loses every tie. */
    uint64_t last = map_identity(descending ? MAP_MAX : MAP_MIN, x->dtype);
    if (!descending && dtype_is_float(x->dtype))
        element_set_float(x->dtype, &last, 0, NAN);
    struct value *pieces = cut(b, x, SORT_PIECE, &last),
                 *order = ir_slice(b, ir_argsort(b, pieces, descending), 2, 0, count, 1);
    const struct shape round = SHAPE(lines, pieces->shape.dims[1] * count);
    struct value *starts =
        map2(b, MAP_MUL, ir_iota(b, pieces->shape.dims[1]), ir_int(b, GPUD_INT64, SORT_PIECE));
    struct value *places =
        map2(b, MAP_ADD, order, ir_reshape(b, starts, SHAPE(pieces->shape.dims[1], 1)));
    struct value *winners =
        first_in_order(b, ir_reshape(b, ir_gather(b, pieces, order, 2), round), count, descending);
    return ir_gather(b, ir_reshape(b, places, round), winners, 1);
}

struct value *top_in_stages(struct builder *b, const struct value *slice, struct value *x)
{
    if (x->prim != PRIM_SORT || slice->attr.axis != x->shape.rank - 1 || slice->attr.start != 0 ||
        slice->attr.step != 1 || line_length(x) <= 2 * SORT_PIECE ||
        2 * line_length(slice) > SORT_PIECE)
        return NULL;
    return ir_reshape(b, first_in_order(b, x->operands[0], line_length(slice), x->attr.descending),
                      slice->shape);
}
