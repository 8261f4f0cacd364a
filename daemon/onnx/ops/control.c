/* Branches, and operators that pass their input on. */
#include "compiler/fold.h"
#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/computed.h"
#include "onnx/container.h"
#include "onnx/formula.h"
#include "onnx/graph.h"
#include "onnx/operators.h"

#define FIRST_BOOL_MASK_OPSET 10

static bool is_nonzero(struct builder *b, struct value *scalar)
{
    int64_t flag = 0;
    return fold_ints(b, ir_cast(b, scalar, GPUD_BOOL), &flag, 1) == 1 && flag;
}

static struct value *lower_dropout(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    struct value *ratio = node_optional(node, 1), *training = node_optional(node, 2);
    if (training && is_nonzero(b, training) && (!ratio || is_nonzero(b, ratio)))
        return builder_fail(b, GPUD_UNSUPPORTED, "training mode is not supported");
    gpud_dtype mask = node->opset >= FIRST_BOOL_MASK_OPSET ? GPUD_BOOL : x->dtype;
    node_set_output(node, 1, filled(b, mask, x->shape, 1));
    return x;
}

/* Returns the branch's outputs, or NULL on failure. */
static struct value **lower_branch(struct builder *b, const struct node *node, bool which,
                                   struct value *taken)
{
    const char *name = which ? "then_branch" : "else_branch";
    const struct graph *graph = attr_require(b, node, name) ? attr_graph(b, node, name) : NULL;
    struct value **outputs = builder_alloc(b, node->output_count, sizeof *outputs);
    if (graph && graph->output_count != node->output_count)
        builder_fail(b, GPUD_INVALID, "%s has %zu outputs; expected %zu", name, graph->output_count,
                     node->output_count);
    if (!graph || builder_failed(b))
        return NULL;
    graph_lower(b, graph, node->lowering, taken, outputs);
    return builder_failed(b) ? NULL : outputs;
}

static struct value *within(struct builder *b, const struct node *node, struct value *condition)
{
    return node->taken ? map2(b, MAP_AND, node->taken, condition) : condition;
}

/* An axis whose size differs between the two gets a size from data, as do those in `axes`. */
static struct value *choose_tensor(struct builder *b, struct value *condition, struct value *yes,
                                   struct value *no, unsigned axes)
{
    const struct shape first = yes->shape, second = no->shape;
    struct shape joint = first;
    for (int axis = 0; axis < first.rank; axis++) {
        joint.dims[axis] += second.dims[axis];
        axes |= (unsigned)(first.dims[axis] != second.dims[axis]) << axis;
        if (!(axes >> axis & 1))
            continue;
        yes = ir_pad(b, yes, axis, 0, second.dims[axis], NULL);
        no = ir_pad(b, no, axis, 0, first.dims[axis], NULL);
    }
    struct value *y = ir_where(b, condition, yes, no);
    counts_note(b, joint);
    for (int axis = 0; axis < first.rank; axis++) {
        if (axes >> axis & 1)
            y = ir_trim(b, y, axis,
                        ir_where(b, condition, ir_int(b, GPUD_INT64, first.dims[axis]),
                                 ir_int(b, GPUD_INT64, second.dims[axis])));
    }
    return y;
}

/* Gives two sequences as stacks, whose lengths may then differ. False if they have no such form. */
static bool stack_both(struct builder *b, const struct container *first,
                       const struct container *second, struct value *stacks[2])
{
    const struct container *lists[] = {first, second};
    for (int i = 0; i < 2; i++)
        stacks[i] = container_stack(b, lists[i]);
    for (int i = 0; i < 2; i++) {
        if (!stacks[i] && stacks[!i] && lists[i]->kind == CONTAINER_SEQUENCE &&
            lists[i]->count == 0)
            stacks[i] = ir_slice(b, stacks[!i], 0, 0, 0, 1);
    }
    return stacks[0] && stacks[1] && stacks[0]->shape.rank == stacks[1]->shape.rank;
}

static struct value *choose(struct builder *b, struct value *condition, struct value *yes,
                            struct value *no)
{
    const struct container *first = as_container(yes), *second = as_container(no);
    if (!first && !second && yes->shape.rank == no->shape.rank)
        return choose_tensor(b, condition, yes, no, counts_deferred_axes(b));
    if (!first && !second)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "the condition depends on computed data, and an output is %s in one "
                            "branch and %s in the other",
                            shape_label(&yes->shape).chars, shape_label(&no->shape).chars);
    struct value *stacks[2];
    if (first && second && (first->count != second->count || first->stack || second->stack) &&
        stack_both(b, first, second, stacks))
        return container_unstack(
            b, choose_tensor(b, condition, stacks[0], stacks[1], counts_deferred_axes(b)));
    if (!first || !second || first->kind != second->kind || first->count != second->count)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "the condition depends on computed data, and the branches give "
                            "sequences that differ in their lengths and their shapes");
    struct container *chosen = container_create(b, first->kind, first->count);
    for (size_t i = 0; chosen && i < chosen->count; i++)
        chosen->items[i] = choose(b, condition, first->items[i], second->items[i]);
    return container_handle(b, chosen);
}

static bool is_same_nothing(const struct value *x, const struct value *y)
{
    return !as_container(x) && value_count(x) == 0 && x->dtype == y->dtype &&
           shape_equal(&x->shape, &y->shape);
}

static bool is_shorter(struct builder *b, const struct node *node, bool which)
{
    const struct graph *yes = attr_graph(b, node, "then_branch"),
                       *no = attr_graph(b, node, "else_branch");
    return yes && no && (yes->node_count < no->node_count) == which;
}

/* Detectors skip their last steps if no box is left, and the compiler asks whether a count of 0
 * takes the usual branches. It may as well, if the longer branch gives the same empty results. */
static void excuse_empty_shortcut(struct builder *b, const struct node *node, bool taken,
                                  struct value *const *outputs, struct digest before)
{
    bool is_alike = is_shorter(b, node, taken);
    for (size_t i = 0; i < node->output_count; i++)
        is_alike &= is_same_nothing(outputs[i], outputs[i]);
    if (!is_alike)
        return;
    const struct counts saved = *builder_counts(b);
    builder_counts(b)->branches = before;
    struct value **others =
        lower_branch(b, node, is_nonzero(b, ir_int(b, GPUD_BOOL, !taken)), node->taken);
    for (size_t i = 0; i < node->output_count; i++)
        is_alike &= others && is_same_nothing(outputs[i], others[i]);
    builder_retract_error(b);
    if (!is_alike)
        *builder_counts(b) = saved;
}

/* Do the branches give tensors of different ranks? Leaves no trace of them. */
static bool differ_in_rank(struct builder *b, const struct node *node)
{
    const struct counts saved = *builder_counts(b);
    struct value *open = *graph_open_loop(b);
    struct value **yes = lower_branch(b, node, true, node->taken);
    struct value **no = lower_branch(b, node, false, node->taken);
    bool differ = false;
    for (size_t i = 0; yes && no && i < node->output_count; i++)
        differ |= yes[i]->shape.rank != no[i]->shape.rank;
    builder_retract_refusal(b);
    *builder_counts(b) = saved;
    *graph_open_loop(b) = open;
    return differ;
}

/* Takes the shorter branch, in a call that fails if the model would take the other. */
static void avoid_longer_branch(struct builder *b, const struct node *node, struct value *condition)
{
    const bool which = is_nonzero(b, ir_int(b, GPUD_BOOL, is_shorter(b, node, true)));
    struct value **outputs = lower_branch(b, node, which, node->taken);
    require_of_call(b, node, which ? condition : map1(b, MAP_NOT, condition),
                    "the rest of the model does not fit the results of the branch that it takes");
    for (size_t i = 0; outputs && i < node->output_count; i++)
        node_set_output(node, i, outputs[i]);
}

static struct value *lower_if(struct builder *b, const struct node *node)
{
    struct value *condition = ir_reshape(b, node_input(b, node, 0), SCALAR_SHAPE);
    const bool may_follow_count = builder_counts(b)->count > 0 && !condition->varies;
    node->lowering->has_counted_branches |= may_follow_count;
    if (may_follow_count && node->lowering->avoids_odd_branches && !*graph_open_loop(b) &&
        differ_in_rank(b, node)) {
        avoid_longer_branch(b, node, condition);
        return node->outputs[0];
    }
    if (!node->deferred_axes && fold_is_decidable(b, condition) && !is_computed(b, condition) &&
        (condition->varies || !counts_ran_both_branches(b))) {
        const struct digest before = builder_counts(b)->branches;
        const struct digest earlier = builder_counts(b)->trends;
        const bool taken = is_nonzero(b, condition);
        /* The first note to have the condition's trends must be this node's. */
        const struct digest trends = builder_counts(b)->trends;
        builder_counts(b)->trends = earlier;
        struct value **outputs = lower_branch(b, node, taken, node->taken);
        digest_add(&builder_counts(b)->trends, &trends, sizeof trends);
        if (outputs && (builder_counts(b)->forced || builder_counts(b)->given_sizes) &&
            !condition->varies)
            excuse_empty_shortcut(b, node, taken, outputs, before);
        for (size_t i = 0; outputs && i < node->output_count; i++)
            node_set_output(node, i, outputs[i]);
        return node->outputs[0];
    }

    counts_note_both_branches(b);
    struct value **yes = lower_branch(b, node, true, within(b, node, condition));
    struct value **no = lower_branch(b, node, false, within(b, node, map1(b, MAP_NOT, condition)));
    for (size_t i = 0; yes && no && i < node->output_count; i++)
        node_set_output(node, i, choose(b, condition, yes[i], no[i]));
    return node->outputs[0];
}

const struct op_def control_ops[] = {
    {"Dropout", .inputs = {1, 3}, .outputs = 2, .attributes = "is_test ratio seed",
     .lower = lower_dropout, .limits = "not in training mode"},
    {"Identity", .inputs = {1, 1}, .takes_containers = true},
    {"If", .inputs = {1, 1}, .outputs = VARIADIC, .attributes = "then_branch else_branch",
     .lower = lower_if, .limits = "on computed data, both branches run and must give equal ranks"},
    {0},
};
