/* layout.c: lets permutes and reshapes float towards the outputs.
 *
 * Each convolution is lowered between two permutes. Sinking one until it meets the next cancels
 * both, so images stay channels-last, and a map comes to stand directly after its product.
 */
#include "compiler/indexing.h"
#include "compiler/rewrite.h"

/* How many movements one map is lifted over. */
#define MAX_LIFTS 4

static void order_of(const struct value *permute, int *order)
{
    for (int i = 0; i < permute->shape.rank; i++)
        order[i] = (unsigned char)permute->attr.order[i];
}

static struct value *permute_like(struct builder *b, struct value *x, const struct value *permute)
{
    int order[MAX_RANK] = {0};
    order_of(permute, order);
    return ir_permute(b, x, order);
}

static struct value *undo_permute(struct builder *b, struct value *x, const struct value *permute)
{
    int inverse[MAX_RANK] = {0};
    for (int i = 0; i < permute->shape.rank; i++)
        inverse[permute->attr.order[i]] = i;
    return ir_permute(b, x, inverse);
}

/* Reshapes a permuted value before its permute, if the axes that merge are neighbours there. */
static struct value *sink_into_reshape(struct builder *b, struct value *x, struct shape shape)
{
    if (x->prim == PRIM_RESHAPE)
        x = x->operands[0];
    if (x->prim != PRIM_PERMUTE)
        return ir_reshape(b, x, shape);

    /* Each new axis's stride in the source tells its place there. */
    struct view source = view_of_movement(x), view = {.shape = shape};
    struct access access = access_of_view(&source);
    if (!access_as_view(&access, &view))
        return ir_reshape(b, x, shape);
    int order[MAX_RANK] = {0};
    struct shape unpermuted = shape;
    for (int i = 0; i < shape.rank; i++)
        view.strides[i] = shape.dims[i] == 1 ? INT64_MAX : view.strides[i];
    for (int i = 0; i < shape.rank; i++) {
        for (int j = 0; j < shape.rank; j++)
            order[i] +=
                view.strides[j] > view.strides[i] || (view.strides[j] == view.strides[i] && j < i);
        unpermuted.dims[order[i]] = shape.dims[i];
    }
    return ir_permute(b, ir_reshape(b, x->operands[0], unpermuted), order);
}

/* A broadcast or a constant takes any layout for free. */
static bool has_no_layout(const struct value *v)
{
    for (int i = 0; i < MAX_LIFTS && value_rearranges(v); i++)
        v = v->operands[0];
    return !v->varies || v->prim == PRIM_EXPAND;
}

/* The permute that all operands with a layout have come through, or NULL. */
static struct value *common_permute(struct value **operands, int count)
{
    struct value *found = NULL;
    for (int i = 0; i < count; i++) {
        if (has_no_layout(operands[i]))
            continue;
        if (operands[i]->prim != PRIM_PERMUTE)
            return NULL;
        if (!found)
            found = operands[i];
    }
    return found;
}

/* The value behind the reshaped operand that matters most, or NULL. */
static struct value *reshaped_source(struct value **operands, int count)
{
    struct value *found = NULL;
    for (int i = 0; i < count; i++) {
        if (has_no_layout(operands[i]))
            continue;
        bool reshaped = operands[i]->prim == PRIM_RESHAPE;
        struct value *source = reshaped ? operands[i]->operands[0] : operands[i];
        if (!found || source->id > found->id)
            found = source;
    }
    return found && !shape_equal(&found->shape, &operands[0]->shape) ? found : NULL;
}

/* A map of broadcasts is a broadcast of a smaller map. NULL if it is no smaller. */
static struct value *sink_expands(struct builder *b, const struct value *old,
                                  struct value **operands)
{
    struct shape joint = SCALAR_SHAPE;
    for (int i = 0; i < old->operand_count; i++) {
        if (operands[i]->prim != PRIM_EXPAND)
            return NULL;
        joint = ir_broadcast(b, joint, operands[i]->operands[0]->shape);
    }
    if (shape_equal(&joint, &old->shape))
        return NULL;
    for (int i = 0; i < old->operand_count; i++)
        operands[i] = ir_expand(b, operands[i]->operands[0], joint);
    return ir_expand(b, simplified_map(b, old, operands), old->shape);
}

static struct value *sink_past_map(struct builder *b, const struct value *old,
                                   struct value **operands)
{
    struct {
        const struct value *permute; /* Or NULL, for a reshape to `shape`. */
        struct shape shape;
    } lifted[MAX_LIFTS];
    int lifts = 0, count = old->operand_count;
    for (; lifts < MAX_LIFTS && !builder_failed(b); lifts++) {
        struct value *permute = common_permute(operands, count);
        struct value *source = permute ? NULL : reshaped_source(operands, count);
        if (!permute && !source)
            break;
        lifted[lifts].permute = permute;
        lifted[lifts].shape = operands[0]->shape;
        for (int i = 0; i < count; i++)
            operands[i] = permute ? undo_permute(b, operands[i], permute)
                                  : ir_reshape(b, operands[i], source->shape);
    }
    struct value *result = simplified_map(b, old, operands);
    while (lifts-- > 0)
        result = lifted[lifts].permute ? permute_like(b, result, lifted[lifts].permute)
                                       : ir_reshape(b, result, lifted[lifts].shape);
    return result;
}

/* For the primitives that work along attr.axis and keep the rank. */
static struct value *sink_past_axis(struct builder *b, const struct value *old,
                                    struct value **operands)
{
    const struct value *permute = common_permute(operands, old->operand_count);
    if (!permute)
        return graph_copy(b, old, operands);
    struct value sketch = *old;
    sketch.attr.axis = (unsigned char)permute->attr.order[old->attr.axis];
    for (int i = 0; i < old->shape.rank; i++)
        sketch.shape.dims[permute->attr.order[i]] = old->shape.dims[i];
    for (int i = 0; i < old->operand_count; i++)
        operands[i] = undo_permute(b, operands[i], permute);
    return permute_like(b, graph_copy(b, &sketch, operands), permute);
}

static bool is_pointwise(const struct value *conv)
{
    const struct conv_geometry *g = &conv->attr.conv;
    for (int i = 0; i < CONV_AXES; i++) {
        if (conv->operands[PRODUCT_RIGHT]->shape.dims[i + 1] != 1 || g->strides[i] != 1 ||
            g->pads[i] || g->more_after[i])
            return false;
    }
    return g->groups == 1;
}

static struct value *conv_as_matmul(struct builder *b, const struct value *old,
                                    struct value **operands)
{
    struct value *filters = operands[PRODUCT_RIGHT];
    int64_t n = filters->shape.dims[0], k = value_count(filters) / n;
    struct value *left = ir_reshape(b, operands[PRODUCT_LEFT], SHAPE(value_count(old) / n, k));
    struct value *right = ir_move_axis(b, ir_reshape(b, filters, SHAPE(n, k)), 0, 1);
    return ir_reshape(b, ir_matmul(b, left, right), old->shape);
}

/* Flattening an image for a dense layer permutes the layer's weights instead of the image. */
static void absorb_flatten(struct builder *b, struct value **operands)
{
    struct value *left = operands[PRODUCT_LEFT], *right = operands[PRODUCT_RIGHT];
    if (right->varies || right->shape.dims[0] != 1 || left->prim != PRIM_RESHAPE ||
        left->operands[0]->prim != PRIM_PERMUTE || left->operands[0]->shape.rank == MAX_RANK)
        return;
    const struct value *permute = left->operands[0];
    int rank = permute->shape.rank, first = rank;
    int64_t k = right->shape.dims[1];
    while (first > 0 && shape_span(&permute->shape, first, rank) < k)
        first--;
    if (shape_span(&permute->shape, first, rank) != k)
        return;

    /* The axes that form k must be the source's last, and the others must keep their order. */
    struct view view = view_of_movement(permute);
    struct shape split = {.rank = rank + 1};
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++) {
        if (i < first && view.shape.dims[i] > 1 &&
            view.strides[i] != shape_span(&view.shape, i + 1, rank))
            return;
        split.dims[i] = i < first ? 1 : view.shape.dims[i];
        order[permute->attr.order[i]] = i;
    }
    split.dims[rank] = right->shape.dims[2];
    order[rank] = rank;
    operands[PRODUCT_LEFT] = ir_reshape(b, permute->operands[0], left->shape);
    operands[PRODUCT_RIGHT] =
        ir_reshape(b, ir_permute(b, ir_reshape(b, right, split), order), right->shape);
}

static struct value *sink(void *context, struct builder *b, const struct value *old,
                          struct value **operands)
{
    (void)context;
    struct value *sunk;
    switch (old->prim) {
    case PRIM_RESHAPE:
        return sink_into_reshape(b, operands[0], old->shape);
    case PRIM_PERMUTE:
        return permute_like(b, operands[0], old);
    case PRIM_MAP:
        sunk = sink_expands(b, old, operands);
        return sunk ? sunk : sink_past_map(b, old, operands);
    case PRIM_REDUCE:
        sunk = reduce_in_source_layout(b, old, operands[0]);
        return sunk ? sunk : graph_copy(b, old, operands);
    case PRIM_SLICE:
    case PRIM_PAD:
    case PRIM_CONCAT:
    case PRIM_GATHER:
        return sink_past_axis(b, old, operands);
    case PRIM_CONV:
        return is_pointwise(old) ? conv_as_matmul(b, old, operands) : graph_copy(b, old, operands);
    case PRIM_MATMUL:
        absorb_flatten(b, operands);
        return sink_scales(b, old, operands);
    default:
        return graph_copy(b, old, operands);
    }
}

void sink_movements(struct builder *b, struct outputs outputs, const struct target *target)
{
    (void)target;
    rewrite_all(b, outputs, sink, NULL);
}
