/* sources.c: the primitives that have no operands. */
#include "ir/graph.h"

struct value *ir_input(struct builder *b, size_t index, gpud_dtype dtype, struct shape shape)
{
    return graph_add(
        b, &(struct value){
               .prim = PRIM_INPUT, .dtype = dtype, .shape = shape, .attr.index = (int64_t)index});
}

static struct value *add_constant(struct builder *b, struct value sketch)
{
    for (int axis = 0; axis < sketch.shape.rank && axis < MAX_RANK; axis++)
        builder_require_fixed(b, sketch.shape.dims[axis]);
    sketch.prim = PRIM_CONSTANT;
    return graph_add(b, &sketch);
}

struct value *ir_weight(struct builder *b, gpud_dtype dtype, struct shape shape, const void *data)
{
    return add_constant(
        b, (struct value){.dtype = dtype, .shape = shape, .data = data, .is_weight = true});
}

struct value *ir_constant(struct builder *b, gpud_dtype dtype, struct shape shape, const void *data)
{
    return add_constant(b, (struct value){.dtype = dtype, .shape = shape, .data = data});
}

struct value *ir_float(struct builder *b, gpud_dtype dtype, double value)
{
    uint64_t element = 0;
    element_set_float(dtype, &element, 0, value);
    return ir_constant(b, dtype, SCALAR_SHAPE, &element);
}

struct value *ir_int(struct builder *b, gpud_dtype dtype, int64_t value)
{
    uint64_t element = 0;
    element_set_int(dtype, &element, 0, value);
    return ir_constant(b, dtype, SCALAR_SHAPE, &element);
}

struct value *ir_sizes(struct builder *b, const int64_t *sizes, int count)
{
    struct value sketch = {.dtype = GPUD_INT64, .shape = SHAPE(count), .data = sizes};
    for (int i = 0; i < count; i++) {
        if (!builder_counts_rows(b, sizes[i]))
            continue;
        sketch.counts_rows = true;
        /* Folding takes every such size to be in proportion to the rows, which a square is not. */
        builder_require_fixed(b, sizes[i] / SYMBOLIC_ROWS);
    }
    return add_constant(b, sketch);
}

struct value *ir_iota(struct builder *b, int64_t count)
{
    return graph_add(
        b, &(struct value){.prim = PRIM_IOTA, .dtype = GPUD_INT64, .shape = SHAPE(count)});
}
