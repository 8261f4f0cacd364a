#include "compiler/columns.h"

#include "compiler/indexing.h"

/* A width is padded by less than this, to a multiple of half of it. */
#define MOST_ALIGNMENT 8

#define MAX_MOVEMENTS 8

static int last_axis(const struct value *v)
{
    return v->shape.rank - 1;
}

static int64_t width_of(const struct value *v)
{
    return v->shape.rank > 0 ? v->shape.dims[last_axis(v)] : 1;
}

/* Widening a value that is mostly padding would multiply its work. */
struct value *columns_uncut(const struct value *x)
{
    if (x->prim != PRIM_SLICE || !x->varies || x->attr.axis != last_axis(x) || x->attr.start != 0 ||
        x->attr.step != 1)
        return NULL;
    const int64_t wide = width_of(x->operands[0]), extra = wide - width_of(x);
    return wide % (MOST_ALIGNMENT / 2) == 0 && extra < MOST_ALIGNMENT && 2 * extra <= wide
               ? x->operands[0]
               : NULL;
}

/* ---- Masks ---- */

static struct value *masked(struct builder *b, struct value *wide, int64_t columns, uint64_t fill)
{
    return ir_where(b, ir_expand(b, ir_prefix_mask(b, columns, width_of(wide)), wide->shape), wide,
                    ir_constant(b, wide->dtype, SCALAR_SHAPE, &fill));
}

static bool is_zero_beyond(struct builder *b, const struct value *wide, int64_t columns)
{
    while ((wide->prim == PRIM_RESHAPE && columns_can_widen(wide)) || value_is_map(wide, MAP_CAST))
        wide = wide->operands[0];
    return value_is_map(wide, MAP_WHERE) && wide == masked(b, wide->operands[1], columns, 0);
}

/* ---- Widening ---- */

/* A broadcast is widened before it is spread, and a constant once, as a weight. */
static struct value *widen_axis(struct builder *b, struct value *x, int axis, int64_t size,
                                int movements)
{
    const struct shape shape = shape_with_size(x->shape, axis, size);
    struct value *wide = axis == last_axis(x) ? columns_uncut(x) : NULL;
    if (wide && width_of(wide) == size)
        return wide;
    const int source_axis = x->data || movements == 0 ? -1
                            : x->prim == PRIM_EXPAND  ? axis
                            : x->prim == PRIM_PERMUTE ? x->attr.order[axis]
                            : x->prim == PRIM_RESHAPE
                                ? axis_after_reshape(&x->shape, axis, &x->operands[0]->shape)
                                : -1;
    if (source_axis < 0) {
        const int64_t extra = size - x->shape.dims[axis];
        if (x->varies)
            return ir_pad(b, x, axis, 0, extra, NULL);
        struct value *zeros =
            ir_expand(b, ir_int(b, x->dtype, 0), shape_with_size(shape, axis, extra));
        return ir_concat(b, (struct value *[]){x, zeros}, 2, axis);
    }
    struct value *source = x->operands[0], sketch = *x;
    if (x->prim != PRIM_EXPAND || source->shape.dims[axis] > 1)
        source = widen_axis(b, source, source_axis, size, movements - 1);
    sketch.shape = shape;
    return graph_copy(b, &sketch, &source);
}

struct value *columns_widen(struct builder *b, struct value *x, int64_t width)
{
    return width_of(x) == width ? x : widen_axis(b, x, last_axis(x), width, MAX_MOVEMENTS);
}

struct value *columns_zero_extend(struct builder *b, struct value *x, int64_t width)
{
    struct value *wide = columns_uncut(x);
    /* A product's own result keeps the guards by which its epilogue is found. */
    if (!wide || width_of(wide) != width ||
        value_is_product(wide->prim == PRIM_RESHAPE ? wide->operands[0] : wide))
        return ir_pad(b, x, last_axis(x), 0, width - width_of(x), NULL);
    return is_zero_beyond(b, wide, width_of(x)) ? wide : masked(b, wide, width_of(x), 0);
}

/* ---- Sinking ---- */

bool columns_can_widen(const struct value *v)
{
    return v->prim == PRIM_MAP || v->prim == PRIM_REDUCE || v->prim == PRIM_EXPAND ||
           (v->prim == PRIM_RESHAPE && width_of(v) == width_of(v->operands[0]));
}

/* A half type that is not finite would be taken for an overflow, so its extra columns are zeros. */
static struct value *widen_map(struct builder *b, const struct value *sketch,
                               struct value **operands, int64_t columns)
{
    for (int i = 0; i < sketch->operand_count; i++)
        operands[i] = columns_widen(b, operands[i], width_of(sketch));
    if (!dtype_is_half(sketch->dtype))
        return graph_copy(b, sketch, operands);
    return sketch->attr.op == MAP_CAST
               ? ir_cast(b, masked(b, operands[0], columns, 0), sketch->dtype)
               : masked(b, graph_copy(b, sketch, operands), columns, 0);
}

struct value *columns_sink_cut(struct builder *b, const struct value *old, struct value **operands)
{
    struct value *wide = NULL, sketch = *old;
    for (int i = 0; i < old->operand_count && !wide; i++)
        wide = columns_uncut(operands[i]);
    if (!wide)
        return NULL;
    const int last = last_axis(old);
    const int64_t columns = width_of(operands[0]);
    if (old->prim == PRIM_REDUCE && old->attr.axes >> last & 1) {
        wide = masked(b, wide, columns, map_identity(old->attr.op, old->dtype));
        return graph_copy(b, old, &wide);
    }
    sketch.shape.dims[last] = width_of(wide);
    wide = old->prim == PRIM_MAP       ? widen_map(b, &sketch, operands, columns)
           : old->prim == PRIM_RESHAPE ? ir_reshape(b, wide, sketch.shape)
                                       : graph_copy(b, &sketch, &wide);
    return ir_slice(b, wide, last, 0, columns, 1);
}
