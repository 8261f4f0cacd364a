#include "ir/counts.h"

#include "ir/graph.h"

/* Lowering drops much of the work on an axis of size 1, so probes keep to larger sizes. */
#define LEAST_SIZE 2
#define LEAST_SPREAD 13

/* The first probes lie at the ends of the range, where a size that is clamped shows. */
static int64_t choose_size(const struct counts *counts, int64_t bound)
{
    const size_t index = counts->count;
    if (counts->forced == index + 1)
        return counts->forced_size;
    if (counts->probe == 0)
        return max_i64(bound, LEAST_SIZE);
    if (counts->probe == 1)
        return LEAST_SIZE;
    if (counts->probe == 2)
        return max_i64(bound - 1, LEAST_SIZE + 1);
    struct digest draw = {0};
    digest_add_word(&draw, (uint64_t)counts->probe * MAX_COUNTS + index);
    const int64_t spread = counts->probe % 3 ? max_i64(bound - 1, LEAST_SPREAD) : LEAST_SPREAD;
    return LEAST_SIZE + (int64_t)(draw.high % (uint64_t)spread);
}

/* Unlike ir_pad() and ir_slice(), it adds the primitive even if that changes nothing, so that all
 * probes have the same primitives. */
static struct value *resized(struct builder *b, enum prim prim, struct value *x, int axis,
                             int64_t size)
{
    struct value sketch = {prim, x->dtype, x->shape, {.axis = axis}, 1, &x};
    sketch.shape.dims[axis] = size;
    if (prim == PRIM_SLICE)
        sketch.attr.step = 1;
    return graph_add(b, &sketch);
}

struct value *ir_trim(struct builder *b, struct value *x, int axis, struct value *count)
{
    if (!graph_has_axis(b, x, axis) || !graph_can_add(b, &count, 1))
        return graph_failure(b);
    if (builder_is_symbolic(b))
        return builder_fail(b, GPUD_UNSUPPORTED, "the size of its result depends on data");
    if (count->turn)
        return builder_fail(b, GPUD_UNSUPPORTED, "a size within a loop depends on data");
    const int64_t bound = x->shape.dims[axis];
    if (bound == 0)
        return x;

    struct counts *counts = builder_counts(b);
    count = ir_reshape(b, ir_cast(b, count, GPUD_INT64), SCALAR_SHAPE);
    size_t at = 0;
    while (at < counts->count && counts->values[at] != count)
        at++;
    if (at == MAX_COUNTS)
        return builder_fail(b, GPUD_UNSUPPORTED, "more than %d sizes depend on data", MAX_COUNTS);
    if (at == counts->count) {
        counts->sizes[at] = choose_size(counts, bound);
        counts->values[at] = count;
        counts->origins[at] = builder_set_origin(b, NULL);
        builder_set_origin(b, counts->origins[counts->count++]);
    }
    x = resized(b, PRIM_PAD, x, axis, max_i64(bound, counts->sizes[at]));
    return resized(b, PRIM_SLICE, x, axis, counts->sizes[at]);
}
