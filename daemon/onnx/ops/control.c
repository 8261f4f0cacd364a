/* Branches, and operators that pass their input on. */
#include "compiler/fold.h"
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
    graph_lower(b, graph, node->slots, taken, outputs);
    return builder_failed(b) ? NULL : outputs;
}

static struct value *within(struct builder *b, const struct node *node, struct value *condition)
{
    return node->taken ? map2(b, MAP_AND, node->taken, condition) : condition;
}

static struct value *choose(struct builder *b, struct value *condition, struct value *yes,
                            struct value *no)
{
    const struct container *first = as_container(yes), *second = as_container(no);
    if (!first && !second && shape_equal(&yes->shape, &no->shape))
        return ir_where(b, condition, yes, no);
    if (!first && !second)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "the condition depends on computed data, and an output is %s in one "
                            "branch and %s in the other",
                            shape_label(&yes->shape).chars, shape_label(&no->shape).chars);
    if (!first || !second || first->kind != second->kind || first->count != second->count)
        return builder_fail(b, GPUD_UNSUPPORTED,
                            "the condition depends on computed data, and the branches give "
                            "sequences of different lengths");
    struct container *chosen = container_create(b, first->kind, first->count);
    for (size_t i = 0; chosen && i < chosen->count; i++)
        chosen->items[i] = choose(b, condition, first->items[i], second->items[i]);
    return container_handle(b, chosen);
}

static struct value *lower_if(struct builder *b, const struct node *node)
{
    struct value *condition = ir_reshape(b, node_input(b, node, 0), SCALAR_SHAPE);
    if (fold_is_decidable(b, condition)) {
        struct value **outputs = lower_branch(b, node, is_nonzero(b, condition), node->taken);
        for (size_t i = 0; outputs && i < node->output_count; i++)
            node_set_output(node, i, outputs[i]);
        return node->outputs[0];
    }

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
     .lower = lower_if, .limits = "on computed data, both branches run and must give equal shapes"},
    {0},
};
