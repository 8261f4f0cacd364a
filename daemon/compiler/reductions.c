/* reductions.c: gives reductions the layout of their operand, and splits long ones so that they
 * fill a GPU. */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

#define MAX_MOVEMENTS 8
#define MAX_MASKED_AXES 4

/* A block's share of a column, and of a row, that is worth no second kernel; and the
 * pieces that longer ones are cut into. */
#define SHORT_COLUMN 1024
#define COLUMN_PIECE 128
#define SHORT_ROW 32768
#define ROW_PIECE 4096

/* A group norm's group of up to this size, in whole packets, stays with one block. */
#define SMALL_GROUP 8192

/* A block sums this many elements for one result at once, however they lie. */
#define FEW_TERMS 1024

/* Fewer neighbours than this do not fill a warp's reads. */
#define FEW_NEIGHBOURS 64

/* A shape in which neighbouring axes that are both reduced, or both kept, are one. */
struct grouping {
    struct shape shape;
    unsigned axes;
};

static struct grouping group_axes(const struct shape *shape, unsigned axes)
{
    struct grouping g = {0};
    for (int axis = 0; axis < shape->rank; axis++) {
        const unsigned reduced = axes >> axis & 1;
        if (shape->dims[axis] == 1)
            continue;
        if (g.shape.rank > 0 && (g.axes >> (g.shape.rank - 1) & 1) == reduced) {
            g.shape.dims[g.shape.rank - 1] *= shape->dims[axis];
        } else {
            g.axes |= reduced << g.shape.rank;
            g.shape.dims[g.shape.rank++] = shape->dims[axis];
        }
    }
    return g;
}

/* Cuts the access's loop dimensions where the grouping's axes end. Innermost first. */
static bool cut(const struct access *a, struct grouping g, struct view *pieces, unsigned *reduced)
{
    int axis = g.shape.rank - 1;
    for (int d = a->loop_dims - 1; d >= 0; d--) {
        for (int64_t size = a->sizes[d], stride = a->at.strides[d]; size > 1;) {
            const int64_t part = min_i64(size, g.shape.dims[axis]);
            if (max_i64(size, g.shape.dims[axis]) % part != 0 || pieces->shape.rank == MAX_RANK)
                return false;
            *reduced |= (g.axes >> axis & 1) << pieces->shape.rank;
            pieces->strides[pieces->shape.rank] = stride;
            pieces->shape.dims[pieces->shape.rank++] = part;
            size /= part;
            stride *= part;
            g.shape.dims[axis] /= part;
            axis -= g.shape.dims[axis] == 1;
        }
    }
    return true;
}

struct value *reduce_in_source_layout(struct builder *b, const struct value *old, struct value *x)
{
    struct access access = access_identity(value_count(x));
    struct value *source = x;
    for (int i = 0; i < MAX_MOVEMENTS && value_rearranges(source); i++) {
        const struct view view = view_of_movement(source);
        if (!access_through(&access, &view))
            return NULL;
        source = source->operands[0];
    }
    struct view pieces = {0};
    unsigned reduced = 0, axes = 0;
    if (access_is_identity(&access) ||
        !cut(&access, group_axes(&x->shape, (unsigned)old->attr.axes), &pieces, &reduced))
        return NULL;

    /* A piece's stride tells its place in the source. */
    const int rank = pieces.shape.rank;
    struct shape shape = {.rank = rank};
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++) {
        int *place = &order[rank - 1 - i];
        for (int j = 0; j < rank; j++)
            *place += pieces.strides[j] > pieces.strides[i];
        shape.dims[*place] = pieces.shape.dims[i];
        axes |= (reduced >> i & 1) << *place;
    }
    struct value *result = ir_reduce(b, old->attr.op, ir_reshape(b, source, shape), axes);
    return ir_reshape(b, ir_permute(b, result, order), old->shape);
}

/* ---- Splitting ---- */

struct split {
    struct grouping whole;
    int axis;      /* It becomes two: the pieces, and the elements of one. */
    int64_t piece; /* The last may be shorter. */
};

/* The divisor nearest to `wanted`, if one is near. */
static int64_t piece_length(int64_t size, int64_t wanted)
{
    for (int64_t off = 0; off < wanted * 7 / 8; off++) {
        if (size % (wanted - off) == 0)
            return wanted - off;
        if (size % (wanted + off) == 0)
            return wanted + off;
    }
    return min_i64(size, wanted);
}

static bool find_split(const struct shape *shape, unsigned axes, struct split *s)
{
    *s = (struct split){group_axes(shape, axes), -1};
    const int64_t *dims = s->whole.shape.dims;
    const int last = s->whole.shape.rank - 1;
    if (last < 0 || last + 1 == MAX_RANK)
        return false;
    for (int axis = 0; axis < last; axis++) {
        if (s->whole.axes >> axis & 1 && (s->axis < 0 || dims[axis] > dims[s->axis]))
            s->axis = axis;
    }
    const bool ends_reduced = s->whole.axes >> last & 1;
    if (ends_reduced && (s->axis < 0 || dims[last] >= FEW_NEIGHBOURS)) {
        const bool is_long = dims[last] * (s->axis < 0 ? 1 : dims[s->axis]) > SHORT_ROW;
        s->axis = last;
        s->piece = piece_length(dims[last], ROW_PIECE);
        return is_long;
    }
    if (s->axis < 0 || dims[s->axis] <= (ends_reduced ? COLUMN_PIECE : SHORT_COLUMN) ||
        (ends_reduced &&
         dims[last] * dims[s->axis] <= (dims[last] % 8 == 0 ? SMALL_GROUP : FEW_TERMS)))
        return false;
    /* Longer pieces spare a third stage. */
    const int64_t longer = ceil_div(dims[s->axis], SHORT_COLUMN / 4);
    s->piece = piece_length(dims[s->axis], dims[s->axis] > SHORT_COLUMN / 2 * COLUMN_PIECE &&
                                                   longer <= SHORT_COLUMN
                                               ? longer
                                               : COLUMN_PIECE);
    return true;
}

/* `fill` completes the last piece. */
static struct value *in_pieces(struct builder *b, struct value *x, const struct split *s,
                               const void *fill)
{
    struct shape shape = s->whole.shape;
    const int64_t size = shape.dims[s->axis], count = ceil_div(size, s->piece);
    x = ir_pad(b, ir_reshape(b, x, shape), s->axis, 0, count * s->piece - size, fill);
    for (int axis = shape.rank++; axis > s->axis; axis--)
        shape.dims[axis] = shape.dims[axis - 1];
    shape.dims[s->axis] = count;
    shape.dims[s->axis + 1] = s->piece;
    return ir_reshape(b, x, shape);
}

static struct value *reduce_in_stages(struct builder *b, enum map_op op, struct value *x,
                                      unsigned axes);

/* Combines the results of the pieces. */
static struct value *reduce_rest(struct builder *b, enum map_op op, struct value *parts,
                                 const struct split *s)
{
    const unsigned before = (2U << s->axis) - 1;
    return reduce_in_stages(b, op, parts,
                            (s->whole.axes & before) | (s->whole.axes & ~before) << 1);
}

/* The value with the reduced axes cut to size 1, if it is the same all along them; or NULL. */
static struct value *constant_along(struct builder *b, struct value *v, const struct grouping *g)
{
    struct access access;
    if (!access_of_movements(v, &access))
        return NULL;
    struct view pieces = {0};
    unsigned reduced = 0;
    if (access.guard_count > 0 || !cut(&access, *g, &pieces, &reduced))
        return NULL;
    for (int i = 0; i < pieces.shape.rank; i++) {
        if (reduced >> i & 1 && pieces.strides[i] != 0)
            return NULL;
    }
    v = ir_reshape(b, v, g->shape);
    for (int axis = 0; axis < g->shape.rank; axis++)
        v = g->axes >> axis & 1 ? ir_slice(b, v, axis, 0, 1, 1) : v;
    return v;
}

/* A shape that broadcasts to that of in_pieces(). */
static struct shape along_pieces(const struct split *s, int64_t piece)
{
    struct shape shape = {.rank = s->whole.shape.rank + 1};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = 1;
    shape.dims[s->axis] = ceil_div(s->whole.shape.dims[s->axis], s->piece);
    shape.dims[s->axis + 1] = piece;
    return shape;
}

static struct value *piece_lengths(struct builder *b, const struct split *s, gpud_dtype dtype)
{
    const int64_t size = s->whole.shape.dims[s->axis], whole = size / s->piece;
    if (size % s->piece == 0)
        return ir_int(b, dtype, s->piece);
    struct value *parts[] = {ir_expand(b, ir_int(b, dtype, s->piece), SHAPE(whole)),
                             ir_expand(b, ir_int(b, dtype, size % s->piece), SHAPE(1))};
    return ir_reshape(b, ir_concat(b, parts, 2, 0), along_pieces(s, 1));
}

/* A variance's terms: (y - mean)^2 where the mask is true, and 0 elsewhere. */
struct squares {
    struct value *y, *mean;
    struct value *mask; /* May be NULL. */
};

/* Is it true at the start of each axis, up to a length? With another mask, a piece might have no
 * element to be measured from. */
static bool masks_ends(const struct value *mask, int depth)
{
    mask = value_elements(mask);
    if (depth > 0 && value_is_map(mask, MAP_AND))
        return masks_ends(mask->operands[0], depth - 1) && masks_ends(mask->operands[1], depth - 1);
    return value_is_map(mask, MAP_LT) && mask->operands[0]->prim == PRIM_IOTA;
}

static bool find_squares(struct builder *b, struct value *x, const struct split *s,
                         struct squares *q)
{
    *q = (struct squares){0};
    x = x->prim == PRIM_RESHAPE ? x->operands[0] : x;
    if (value_is_map(x, MAP_WHERE) && !x->operands[2]->is_weight &&
        broadcast_number(x->operands[2]) == 0 && masks_ends(x->operands[0], MAX_MASKED_AXES)) {
        q->mask = x->operands[0];
        x = x->operands[1];
    }
    if (!value_is_map(x, MAP_MUL) || x->operands[0] != x->operands[1] ||
        !value_is_map(x->operands[0], MAP_SUB) || !dtype_is_float(x->dtype) ||
        dtype_is_half(x->dtype))
        return false;
    for (int side = 0; side < 2 && !q->mean; side++) {
        q->y = x->operands[0]->operands[side];
        q->mean = constant_along(b, x->operands[0]->operands[1 - side], &s->whole);
    }
    return q->mean != NULL;
}

/* Of the elements in pieces, those that count; or NULL for all. */
static struct value *counted_in(struct builder *b, struct value *mask, const struct split *s)
{
    const int64_t size = s->whole.shape.dims[s->axis];
    if (mask || size % s->piece == 0)
        return mask ? in_pieces(b, mask, s, NULL) : NULL;
    struct value *inside = ir_prefix_mask(b, size, ceil_div(size, s->piece) * s->piece);
    return ir_reshape(b, inside, along_pieces(s, s->piece));
}

static struct value *zero_unless(struct builder *b, struct value *condition, struct value *x)
{
    return condition ? ir_where(b, condition, x, ir_int(b, x->dtype, 0)) : x;
}

/* A mask is often the same for all channels, and is then counted for one. */
static struct value *count_in_pieces(struct builder *b, struct value *mask, const struct split *s,
                                     gpud_dtype dtype)
{
    const unsigned others = ((1U << s->whole.shape.rank) - 1) & ~(1U << s->axis);
    struct value *line = constant_along(b, mask, &(struct grouping){s->whole.shape, others});
    struct split own = *s;
    own.whole.shape = line ? line->shape : s->whole.shape;
    struct value *pieces = in_pieces(b, line ? line : mask, &own, NULL);
    return ir_reduce(b, MAP_ADD, ir_cast(b, pieces, dtype), 2U << s->axis);
}

/* The first element of each piece. Where the mask hides that, it may be NaN, so the first of all
 * the pieces stands in, or else 0. Each `use` from 0 to 2 gets a value of its own, since one with
 * several users would be stored. */
static struct value *pivot_of(struct builder *b, struct value *y, struct value *mask,
                              const struct split *s, int use)
{
    y = ir_slice(b, y, s->axis + 1, 0, 1, 1);
    if (!mask)
        return y;
    mask = ir_slice(b, mask, s->axis + 1, 0, 1, 1);
    struct value *parts[] = {mask, y, ir_slice(b, mask, s->axis, 0, 1, 1),
                             ir_slice(b, y, s->axis, 0, 1, 1)};
    const struct shape flat = {use + 1, {value_count(y), 1, 1}};
    for (size_t i = 0; i < ARRAY_LEN(parts); i++)
        parts[i] = ir_reshape(b, ir_expand(b, parts[i], y->shape), flat);
    return ir_reshape(b, ir_where(b, parts[0], parts[1], zero_unless(b, parts[2], parts[3])),
                      y->shape);
}

/* A variance's sum, from sums that do not wait for the mean, so that y is read once. Each piece is
 * measured from its own first element, which keeps the sums from cancelling. */
static struct value *sum_squares(struct builder *b, struct squares q, const struct split *s)
{
    const unsigned within = 2U << s->axis;
    struct value *y = in_pieces(b, q.y, s, NULL), *counted = counted_in(b, q.mask, s),
                 *mask = q.mask ? counted : NULL;
    /* The two differences are not one value, which would be stored. */
    struct value *forward = map2(b, MAP_SUB, y, pivot_of(b, y, mask, s, 0)),
                 *reversed = map2(b, MAP_SUB, pivot_of(b, y, mask, s, 1), y);
    struct value *sum = ir_reduce(b, MAP_ADD, zero_unless(b, counted, forward), within);
    reversed = zero_unless(b, counted, reversed);
    struct value *squares = ir_reduce(b, MAP_ADD, map2(b, MAP_MUL, reversed, reversed), within);
    struct shape of_mean = sum->shape;
    for (int axis = 0; axis < of_mean.rank; axis++)
        of_mean.dims[axis] = q.mean->shape.dims[axis - (axis > s->axis)];
    struct value *count =
        mask ? count_in_pieces(b, q.mask, s, y->dtype) : piece_lengths(b, s, y->dtype);
    struct value *shift =
        map2(b, MAP_SUB, pivot_of(b, y, mask, s, 2), ir_reshape(b, q.mean, of_mean));
    /* The mean of no elements is NaN. */
    shift = zero_unless(b, mask ? map2(b, MAP_LT, ir_int(b, y->dtype, 0), count) : NULL, shift);
    struct value *cross =
        map2(b, MAP_ADD, map2(b, MAP_ADD, sum, sum), map2(b, MAP_MUL, shift, count));
    return reduce_rest(b, MAP_ADD, map2(b, MAP_ADD, squares, map2(b, MAP_MUL, shift, cross)), s);
}

/* The result's shape is unspecified. */
static struct value *reduce_in_stages(struct builder *b, enum map_op op, struct value *x,
                                      unsigned axes)
{
    struct split s;
    if (builder_failed(b) || !find_split(&x->shape, axes, &s) ||
        (dtype_is_half(x->dtype) && op != MAP_MAX && op != MAP_MIN))
        return ir_reduce(b, op, x, axes);
    struct squares squares;
    if (op == MAP_ADD && find_squares(b, x, &s, &squares))
        return sum_squares(b, squares, &s);
    const uint64_t identity = map_identity(op, x->dtype);
    return reduce_rest(b, op, ir_reduce(b, op, in_pieces(b, x, &s, &identity), 2U << s.axis), &s);
}

static struct value *split(void *context, struct builder *b, const struct value *old,
                           struct value **operands)
{
    (void)context;
    if (old->prim == PRIM_SCAN && old->varies)
        return scan_in_stages(b, operands[0]);
    struct value *top =
        old->prim == PRIM_SLICE && old->varies ? top_in_stages(b, old, operands[0]) : NULL;
    if (top)
        return top;
    if (old->prim != PRIM_REDUCE || !old->varies)
        return graph_copy(b, old, operands);
    return ir_reshape(b, reduce_in_stages(b, old->attr.op, operands[0], (unsigned)old->attr.axes),
                      old->shape);
}

void split_reductions(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, split, NULL);
}
