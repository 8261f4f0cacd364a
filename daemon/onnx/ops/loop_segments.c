/* loop_segments.c: lowers, for all its turns at once, a Loop in which turn i reduces
 * x[offsets[i]:offsets[i + 1]]. Exporters write nn.EmbeddingBag so.
 *
 * Each tensor of the body is *lifted* to a value that stands for it in every turn. One that cannot
 * be leaves the loop to the other forms. */
#include "compiler/fold.h"
#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/computed.h"
#include "onnx/container.h"
#include "onnx/formula.h"
#include "onnx/ops/loop.h"
#include "onnx/ops/segments.h"

/* A tensor is lifted again for each use, so this bounds the work and the recursion. */
#define MAX_VISITS 1024
#define MAX_INPUTS 5
#define MAX_SHIFT INT32_MAX

#define MAPS "Abs Add Cast Div Equal Exp Greater Less Max Min Mul Neg Not Relu Sigmoid Sub Tanh"
#define RESHAPES "Reshape Squeeze Unsqueeze"

/* How a lifted value stands for the tensor. */
enum lifting {
    UNLIFTED,
    INVARIANT, /* It is the tensor. */
    TURN,      /* The tensor is the turn's number plus the value, which has one element. */
    OFFSET,    /* Likewise, but it is the offset that has that number. */
    STACKED,   /* The value's first axis runs through the turns. */
    SEGMENTED, /* The tensor is the turn's segment of the value's first axis. */
};

struct lifted {
    enum lifting kind;
    struct value *value;
    bool marks_last_turn; /* It is a condition that holds there alone. */
};

struct lifter {
    struct builder *b;
    const struct loop_node *loop;
    int64_t turns;
    int visits;
    struct value *offsets;
    struct segments segments;
};

/* The body, or a branch within it. */
struct scope {
    const struct graph *graph;
    const struct scope *outer;
    bool is_last_turn;
};

static struct lifted lift(struct lifter *f, const struct scope *scope, const struct slot *slot);

/* Is it one integer that is known now? */
static bool read_number(struct builder *b, struct value *v, int64_t *number)
{
    return v && !as_container(v) && !v->varies && !dtype_is_float(v->dtype) &&
           value_count(v) == 1 && fold_ints(b, v, number, 1) == 1;
}

static bool is_number(struct lifter *f, struct lifted x, enum lifting kind, int64_t number)
{
    int64_t found;
    return x.kind == kind && read_number(f->b, x.value, &found) && found == number;
}

/* A list's elements from the turn's number plus `shift` on, for each turn. */
static struct lifted lift_offset(struct lifter *f, struct value *list, struct value *shift)
{
    int64_t first;
    if (list->shape.rank != 1 || list->dtype != GPUD_INT64 || !read_number(f->b, shift, &first) ||
        first < 0 || first > list->shape.dims[0] - f->turns)
        return (struct lifted){UNLIFTED};
    if (list->prim == PRIM_SLICE && list->attr.step == 1) {
        first += list->attr.start;
        list = list->operands[0];
    }
    f->offsets = f->offsets ? f->offsets : list;
    return (struct lifted){list == f->offsets ? OFFSET : UNLIFTED,
                           ir_reshape(f->b, int64_of(f->b, first), shift->shape)};
}

/* The tensors of all turns, with `rank` axes each; or NULL. An invariant keeps an axis of 1. */
static struct value *stack(struct lifter *f, struct lifted x, int rank)
{
    struct builder *b = f->b;
    int64_t first;
    if (x.kind == UNLIFTED || x.kind == SEGMENTED || rank >= MAX_RANK)
        return NULL;
    struct value *all = x.value;
    if (x.kind == TURN)
        all = add(b, ir_iota(b, f->turns), ir_reshape(b, x.value, SCALAR_SHAPE));
    else if (x.kind == OFFSET && read_number(b, x.value, &first))
        all = ir_slice(b, f->offsets, 0, first, f->turns, 1);
    else if (x.kind == INVARIANT)
        all = unsqueeze(b, all, 0);
    while (all->shape.rank <= rank && !builder_failed(b))
        all = unsqueeze(b, all, 1);
    return all;
}

static int turn_rank(struct lifted x)
{
    return x.value->shape.rank - (x.kind == STACKED);
}

static struct value *lower_on(struct lifter *f, const struct graph_node *n, struct value **inputs)
{
    struct node node = n->node;
    node.lowering = f->loop->node->lowering;
    node.taken = f->loop->node->taken;
    return node_lower_as(f->b, &node, node.op->name, inputs, node.input_count);
}

/* Does it work along the first axis alone? Without an attribute, input `index` says so. */
static bool takes_first_axis(struct lifter *f, const struct graph_node *n, const struct lifted *in,
                             size_t index)
{
    size_t count;
    const int64_t *axes = attr_ints(f->b, &n->node, "axes", &count);
    if (count > 0)
        return count == 1 && axes[0] == 0;
    return index < n->node.input_count ? is_number(f, in[index], INVARIANT, 0)
                                       : node_is(&n->node, "Slice");
}

static void require_last_offset(struct lifter *f, int64_t total)
{
    struct builder *b = f->b;
    struct value *last = ir_reshape(b, ir_slice(b, f->offsets, 0, f->turns, 1, 1), SCALAR_SHAPE);
    require_of_call(b, f->loop->node, map2(b, MAP_EQ, last, int64_of(b, total)),
                    "the last offset must be the length of the axis");
}

static struct lifted lift_slice(struct lifter *f, const struct scope *scope,
                                const struct graph_node *n, const struct lifted *in)
{
    struct builder *b = f->b;
    struct value *x = in[0].value;
    int64_t first;
    if (in[0].kind != INVARIANT || x->shape.rank == 0 || n->node.input_count < 3 ||
        !takes_first_axis(f, n, in, 3) ||
        (n->node.input_count > 4 && !is_number(f, in[4], INVARIANT, 1)))
        return (struct lifted){UNLIFTED};
    if (in[1].kind == TURN && read_number(b, in[1].value, &first) && first < MAX_SHIFT &&
        is_number(f, in[2], TURN, first + 1))
        return lift_offset(f, x, ir_reshape(b, in[1].value, SHAPE(1)));

    const int64_t total = x->shape.dims[0];
    const bool takes_rest = scope->is_last_turn && is_number(f, in[2], INVARIANT, total);
    if (total == 0 || !is_number(f, in[1], OFFSET, 0) ||
        !(takes_rest || is_number(f, in[2], OFFSET, 1)))
        return (struct lifted){UNLIFTED};
    if (f->segments.total == 0)
        f->segments = segments_create(b, f->loop->node,
                                      ir_slice(b, f->offsets, 0, 0, f->turns + 1, 1), total);
    if (takes_rest && !f->segments.length)
        require_last_offset(f, total);
    return (struct lifted){f->segments.total == total ? SEGMENTED : UNLIFTED, x};
}

/* An index that no turn would use must not fail the call, so a branch may have no such gather. */
static struct lifted lift_gather(struct lifter *f, const struct scope *scope,
                                 const struct graph_node *n, const struct lifted *in)
{
    if (in[0].kind != INVARIANT || attr_is_set(&n->node, "axis"))
        return (struct lifted){UNLIFTED};
    if (in[1].kind == TURN)
        return lift_offset(f, in[0].value, in[1].value);
    if (in[1].kind != SEGMENTED || scope->outer || value_count(in[0].value) == 0)
        return (struct lifted){UNLIFTED};
    struct value *inputs[] = {in[0].value, segments_mask(f->b, &f->segments, in[1].value)};
    return (struct lifted){SEGMENTED, lower_on(f, n, inputs)};
}

static struct lifted lift_reduction(struct lifter *f, const struct graph_node *n,
                                    const struct lifted *in)
{
    struct builder *b = f->b;
    struct value *x = in[0].value;
    if (in[0].kind != SEGMENTED || !dtype_is_float(x->dtype) || !takes_first_axis(f, n, in, 1))
        return (struct lifted){UNLIFTED};
    struct value *y = node_is(&n->node, "ReduceMean")
                          ? segments_mean(b, &f->segments, x)
                          : segments_reduce(b, &f->segments, n->node.op->map, x);
    y = ir_cast(b, y, x->dtype);
    return (struct lifted){STACKED, attr_int(b, &n->node, "keepdims", 1) ? unsqueeze(b, y, 1) : y};
}

static struct lifted lift_reshape(struct lifter *f, const struct graph_node *n,
                                  const struct lifted *in, struct value **values)
{
    if (n->node.input_count > 1 && (in[1].kind != INVARIANT || values[1]->varies))
        return (struct lifted){UNLIFTED};
    if (in[0].kind == TURN || in[0].kind == OFFSET)
        return (struct lifted){in[0].kind, lower_on(f, n, values)};
    /* An axis after a vector's own, as for the weights of its rows. */
    const bool is_column = in[0].kind == SEGMENTED && node_is(&n->node, "Unsqueeze") &&
                           values[0]->shape.rank == 1 && is_number(f, in[1], INVARIANT, 1);
    return is_column ? (struct lifted){SEGMENTED, unsqueeze(f->b, values[0], 1)}
                     : (struct lifted){UNLIFTED};
}

static struct lifted lift_map(struct lifter *f, const struct graph_node *n, const struct lifted *in,
                              struct value **values)
{
    const size_t count = n->node.input_count;
    int64_t step;
    if (node_is(&n->node, "Add") && in[0].kind == TURN && in[1].kind == INVARIANT &&
        read_number(f->b, values[1], &step))
        return (struct lifted){TURN, lower_on(f, n, values)};

    int rank = 0;
    bool has_segments = false;
    for (size_t i = 0; i < count; i++) {
        rank = (int)max_i64(rank, turn_rank(in[i]));
        has_segments |= in[i].kind == SEGMENTED;
    }
    for (size_t i = 0; i < count; i++) {
        const bool spans = turn_rank(in[i]) == rank;
        if (!has_segments)
            values[i] = stack(f, in[i], rank);
        else if (in[i].kind == SEGMENTED
                     ? !spans
                     : in[i].kind != INVARIANT || (spans && values[i]->shape.dims[0] != 1))
            values[i] = NULL;
        if (!values[i])
            return (struct lifted){UNLIFTED};
    }
    return (struct lifted){has_segments ? SEGMENTED : STACKED, lower_on(f, n, values),
                           node_is(&n->node, "Equal") && is_number(f, in[0], TURN, 0) &&
                               is_number(f, in[1], INVARIANT, f->turns - 1)};
}

static struct lifted lift_if(struct lifter *f, const struct scope *scope,
                             const struct graph_node *n, struct lifted condition)
{
    struct lifted results[2];
    for (int i = 0; i < 2; i++) {
        const struct scope branch = {attr_graph(f->b, &n->node, i ? "else_branch" : "then_branch"),
                                     scope,
                                     scope->is_last_turn || (i == 0 && condition.marks_last_turn)};
        if (!branch.graph || branch.graph->output_count != 1)
            return (struct lifted){UNLIFTED};
        results[i] = lift(f, &branch, branch.graph->outputs[0]);
        if (results[i].kind == UNLIFTED)
            return results[i];
    }
    if (results[0].kind == results[1].kind && results[0].value == results[1].value)
        return (struct lifted){results[0].kind, results[0].value};

    const int rank = turn_rank(results[0]);
    struct value *holds = stack(f, condition, 0), *yes = stack(f, results[0], rank),
                 *no = stack(f, results[1], rank);
    if (!holds || !yes || !no || turn_rank(results[1]) != rank ||
        value_count(holds) != holds->shape.dims[0])
        return (struct lifted){UNLIFTED};
    struct shape shape = yes->shape;
    shape.dims[0] = no->shape.dims[0];
    if (!shape_equal(&shape, &no->shape))
        return (struct lifted){UNLIFTED};
    shape.dims[0] = f->turns;
    holds = along_axis(f->b, ir_reshape(f->b, holds, SHAPE(value_count(holds))), 0, rank + 1);
    return (struct lifted){STACKED, ir_expand(f->b, ir_where(f->b, holds, yes, no), shape)};
}

static struct lifted lift_node(struct lifter *f, const struct scope *scope,
                               const struct graph_node *n)
{
    const struct node *node = &n->node;
    struct lifted in[MAX_INPUTS] = {0};
    struct value *values[MAX_INPUTS] = {0};
    bool is_invariant = true;
    if (node->input_count > MAX_INPUTS || node->narrow_input || node->narrow_output)
        return (struct lifted){UNLIFTED};
    for (size_t i = 0; i < node->input_count; i++) {
        in[i] = lift(f, scope, n->inputs[i]);
        if (in[i].kind == UNLIFTED)
            return in[i];
        values[i] = in[i].value;
        is_invariant &= in[i].kind == INVARIANT || (i == 1 && node_is(node, "CastLike"));
    }
    if (node_is(node, "Identity"))
        return in[0];
    if (node_is(node, "If"))
        return lift_if(f, scope, n, in[0]);
    if (is_invariant && node_is(node, MAPS " " RESHAPES " CastLike Constant Shape"))
        return (struct lifted){INVARIANT, lower_on(f, n, values)};
    if (node_is(node, "Slice"))
        return lift_slice(f, scope, n, in);
    if (node_is(node, "Gather"))
        return lift_gather(f, scope, n, in);
    if (node_is(node, "ReduceMax ReduceMean ReduceMin ReduceSum"))
        return lift_reduction(f, n, in);
    if (node_is(node, RESHAPES))
        return lift_reshape(f, n, in, values);
    return node_is(node, MAPS) ? lift_map(f, n, in, values) : (struct lifted){UNLIFTED};
}

/* A carried number is taken to count the turns. lift_result() checks that it does. */
static struct lifted lift_input(struct lifter *f, const struct slot *slot)
{
    const struct loop_node *l = f->loop;
    int64_t start;
    if (slot == l->body->inputs[IN_TRIPS])
        return (struct lifted){TURN, int64_of(f->b, 0)};
    if (slot == l->body->inputs[IN_CONDITION])
        return (struct lifted){INVARIANT, ir_int(f->b, GPUD_BOOL, 1)};
    for (size_t i = 0; i < l->carried_count; i++) {
        if (slot == l->body->inputs[FIRST_CARRIED + i] && l->initial[i]->dtype == GPUD_INT64 &&
            read_number(f->b, l->initial[i], &start) && start == 0)
            return (struct lifted){TURN, l->initial[i]};
    }
    return (struct lifted){UNLIFTED};
}

static struct lifted lift(struct lifter *f, const struct scope *scope, const struct slot *slot)
{
    const struct node *loop = f->loop->node;
    if (!slot || ++f->visits > MAX_VISITS || builder_failed(f->b))
        return (struct lifted){UNLIFTED};
    while (scope && scope->graph != slot->owner)
        scope = scope->outer;
    struct lifted x;
    if (!scope || slot->initializer)
        x = (struct lifted){INVARIANT, graph_slot_value(f->b, slot, loop->lowering, loop->taken)};
    else
        x = slot->producer ? lift_node(f, scope, slot->producer) : lift_input(f, slot);
    return builder_failed(f->b) || as_container(x.value) ? (struct lifted){UNLIFTED} : x;
}

/* 0 unless the limit, or the body's condition `i + 1 < n`, gives the number. */
static int64_t count_turns(struct lifter *f, const struct scope *body)
{
    const struct slot *again = body->graph->outputs[0];
    const struct graph_node *less = slot_made_by(again, "Less");
    int64_t starts, limit, end;
    if (!read_number(f->b, f->loop->condition, &starts) || !starts ||
        !read_number(f->b, f->loop->limit, &limit))
        return 0;
    if (!less || again->owner != body->graph)
        return is_number(f, lift(f, body, again), INVARIANT, 1) ? limit : 0;
    const struct lifted bound = lift(f, body, less->inputs[1]);
    return is_number(f, lift(f, body, less->inputs[0]), TURN, 1) && bound.kind == INVARIANT &&
                   read_number(f->b, bound.value, &end)
               ? min_i64(limit, end)
               : 0;
}

/* NULL unless it is a counter, a list that grows or a stack. */
static struct value *lift_result(struct lifter *f, const struct scope *body, size_t index)
{
    const struct loop_node *l = f->loop;
    const struct slot *next = l->body->outputs[1 + index];
    const bool is_carried = index < l->carried_count;
    if (is_carried && !loop_collects(l, index)) {
        const struct lifted before = lift_input(f, l->body->inputs[FIRST_CARRIED + index]),
                            after = lift(f, body, next);
        return before.kind == TURN && is_number(f, after, TURN, 1) &&
                       shape_equal(&before.value->shape, &after.value->shape)
                   ? add(f->b, before.value, int64_of(f->b, f->turns))
                   : NULL;
    }
    const struct graph_node *insert = slot_made_by(next, "SequenceInsert");
    const struct lifted item = lift(f, body,
                                    !is_carried ? next
                                    : insert    ? insert->inputs[1]
                                                : NULL);
    if (item.kind != STACKED)
        return NULL;
    return is_carried ? container_unstack(f->b, item.value) : item.value;
}

bool loop_lower_segments(struct builder *b, const struct loop_node *l)
{
    /* After a size from data, shapes could agree in one lowering and not in another. */
    if (builder_counts(b)->count > 0 || l->node->deferred_axes || *graph_open_loop(b))
        return false;
    const struct scope body = {l->body};
    struct lifter f = {b, l};
    f.turns = count_turns(&f, &body);
    bool is_lifted = f.turns > 0 && f.turns <= INT32_MAX;
    for (size_t i = 0; is_lifted && i < l->carried_count + l->stacked_count; i++)
        is_lifted = (l->results[i] = lift_result(&f, &body, i)) != NULL;
    return is_lifted && f.segments.total > 0 && !builder_failed(b);
}
