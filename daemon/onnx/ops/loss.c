/* loss.c: the losses of classification. */
#include "onnx/formula.h"
#include "onnx/operators.h"

/* `logs` is [batch, classes, ...]. Inputs 1 and 2 are the targets and the classes' weights. */
static struct value *negative_log_likelihood(struct builder *b, const struct node *node,
                                             struct value *logs)
{
    enum {
        MEAN,
        SUM,
        NONE
    };
    const int reduction = attr_choice(b, node, "reduction", "mean sum none");
    struct value *targets = ir_cast(b, node_indices(b, node, 1), GPUD_INT64);
    struct value *ignored = ir_int(b, GPUD_BOOL, 0), *zero = like(b, logs, 0);
    if (attr_find(node, "ignore_index")) {
        ignored =
            map2(b, MAP_EQ, targets, ir_int(b, GPUD_INT64, attr_int(b, node, "ignore_index", 0)));
        targets = ir_where(b, ignored, like(b, targets, 0), targets);
    }
    struct value *weights = filled(b, logs->dtype, targets->shape, 1);
    if (node_optional(node, 2) &&
        require_rank(b, node_input(b, node, 2), "the weights' tensor", 1, 1))
        weights = take(b, ir_cast(b, node_input(b, node, 2), logs->dtype), targets, 0);

    struct value *losses = squeeze(b, ir_gather(b, logs, unsqueeze(b, targets, 1), 1), 1U << 1);
    losses = ir_where(b, ignored, zero, map1(b, MAP_NEG, multiply(b, losses, weights)));
    if (reduction == NONE)
        return losses;
    const unsigned all = axis_range(0, targets->shape.rank);
    losses = ir_reduce(b, MAP_ADD, losses, all);
    if (reduction == MEAN)
        losses = divide(b, losses, ir_reduce(b, MAP_ADD, ir_where(b, ignored, zero, weights), all));
    return squeeze(b, losses, all);
}

static struct value *lower_negative_log_likelihood(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    require_rank(b, x, "the input", 2, MAX_RANK);
    return ir_cast(b, negative_log_likelihood(b, node, widened(b, x)), x->dtype);
}

static struct value *lower_softmax_cross_entropy(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    require_rank(b, x, "the scores' tensor", 2, MAX_RANK);
    struct value *logs = log_softmax(b, widened(b, x), 1U << 1);
    node_set_output(node, 1, ir_cast(b, logs, x->dtype));
    return ir_cast(b, negative_log_likelihood(b, node, logs), x->dtype);
}

const struct op_def loss_ops[] = {
    {"NegativeLogLikelihoodLoss", .inputs = {2, 3}, .attributes = "ignore_index reduction",
     .lower = lower_negative_log_likelihood},
    {"SoftmaxCrossEntropyLoss", .inputs = {2, 3}, .outputs = 2,
     .attributes = "ignore_index reduction", .lower = lower_softmax_cross_entropy},
    {0},
};
