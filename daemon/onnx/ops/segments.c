#include "onnx/ops/segments.h"

#include "compiler/fold.h"
#include "onnx/computed.h"
#include "onnx/formula.h"

static int64_t common_length(struct builder *b, struct value *offsets, int64_t count, int64_t total)
{
    const int64_t *known = offsets->varies || total % count != 0 ? NULL : fold_data(b, offsets);
    for (int64_t i = 0; known && i <= count; i++) {
        if (known[i] != total / count * i)
            return 0;
    }
    return known ? total / count : 0;
}

struct segments segments_create(struct builder *b, const struct node *node, struct value *offsets,
                                int64_t total)
{
    struct segments s = {value_count(offsets) - 1, total};
    offsets = ir_cast(b, offsets, GPUD_INT64);
    if (builder_failed(b) || (s.length = common_length(b, offsets, s.count, total)))
        return s;

    struct value *zero = int64_of(b, 0), *edges = computed_edge(b, offsets, total, 0, total);
    s.lengths =
        subtract(b, ir_slice(b, edges, 0, 1, s.count, 1), ir_slice(b, edges, 0, 0, s.count, 1));
    struct value *shortest = ir_reshape(b, ir_reduce(b, MAP_MIN, s.lengths, 1), SCALAR_SHAPE);
    edges = checked(b, node, edges, map2(b, MAP_LE, zero, shortest), CHECK_VALID,
                    "the offsets of its segments must not decrease");

    /* An element's number is that of the edges up to it. */
    struct value *marks = ir_scatter(b, MAP_ADD, filled(b, GPUD_INT64, SHAPE(total + 1), 0), edges,
                                     filled(b, GPUD_INT64, edges->shape, 1), 0);
    s.numbers = ir_slice(b, ir_cumsum(b, marks), 0, 0, total, 1);
    return s;
}

struct value *segments_mask(struct builder *b, const struct segments *s, struct value *x)
{
    if (s->length)
        return x;
    struct value *inside = both(b, map2(b, MAP_LT, int64_of(b, 0), s->numbers),
                                map2(b, MAP_LE, s->numbers, int64_of(b, s->count)));
    return ir_where(b, along_axis(b, inside, 0, x->shape.rank), x, like(b, x, 0));
}

struct value *segments_reduce(struct builder *b, const struct segments *s, enum map_op op,
                              struct value *x)
{
    x = widened(b, x);
    if (s->length)
        return squeeze(b, ir_reduce(b, op, split_axis(b, x, 0, s->count, s->length), 2), 2);
    struct shape shape = x->shape;
    shape.dims[0] = s->count + 2;
    const uint64_t identity = map_identity(op, x->dtype);
    struct value *start = ir_expand(b, ir_constant(b, x->dtype, SCALAR_SHAPE, &identity), shape);
    struct value *all = ir_scatter(b, op, start, along_axis(b, s->numbers, 0, shape.rank), x, 0);
    return ir_slice(b, all, 0, 1, s->count, 1);
}

struct value *segments_mean(struct builder *b, const struct segments *s, struct value *x)
{
    if (s->length)
        return squeeze(b, mean(b, split_axis(b, x, 0, s->count, s->length), 2), 2);
    struct value *sums = segments_reduce(b, s, MAP_ADD, x);
    struct value *terms = ir_cast(b, map2(b, MAP_MAX, s->lengths, int64_of(b, 1)), sums->dtype);
    return divide(b, sums, along_axis(b, terms, 0, sums->shape.rank));
}
