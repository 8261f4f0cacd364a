/* Loop and Scan.
 *
 * Each becomes a loop of the IR if its body lowers the same way in every turn. One whose shapes
 * change from turn to turn is unrolled if its trip count is known, and otherwise
 * carries buffers. One whose turns only reduce their own segments needs no loop. */
#include <inttypes.h>

#include "compiler/fold.h"
#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/computed.h"
#include "onnx/container.h"
#include "onnx/formula.h"
#include "onnx/graph.h"
#include "onnx/operators.h"
#include "onnx/ops/loop_buffers.h"

/* More turns than this, with those of the loops around them, must heed the deadline. */
#define MAX_UNWATCHED_TRIPS 65536
#define MAX_UNROLLED_TRIPS 16384
#define FIRST_UNBATCHED_SCAN_OPSET 9

/* The IR's loop carries these before the node's values. */
enum {
    OWN_TURNS,
    OWN_ACTIVE,
    OWN_COUNT
};

/* One lowering of the body as a loop of the IR. */
struct trace {
    struct value *turn;
    struct loop_body body;
    struct value **carried, **next, **stacked;
    struct value *again; /* The body's own condition. */
    bool has_counts;     /* Sizes within it depend on data. */
};

static int appended_axis(struct builder *b, const struct node *concat, const struct value *x)
{
    return attr_axis(b, concat, "axis", 0, x->shape.rank);
}

static struct value *scalar(struct builder *b, struct value *x, gpud_dtype dtype)
{
    return ir_cast(b, ir_reshape(b, require_tensor(b, x), SCALAR_SHAPE), dtype);
}

static void call_body(struct builder *b, const struct loop_node *l, struct value *turns,
                      struct value *taken)
{
    l->inputs[IN_TRIPS] = turns;
    l->inputs[IN_CONDITION] = ir_int(b, GPUD_BOOL, 1);
    if (l->buffers)
        loop_buffers_call(b, l, taken);
    else
        graph_call(b, l->body, l->node->lowering, taken, l->inputs, l->outputs);
}

/* ---- As a loop of the IR ---- */

static void refuse_ragged(struct builder *b)
{
    builder_fail(b, GPUD_UNSUPPORTED,
                 "it collects results whose sizes may depend on data, for a number of turns that "
                 "does too");
}

/* Without `is_watched`, it makes exactly `trips` turns. False on failure. */
static bool trace_body(struct builder *b, const struct loop_node *l, int64_t trips, bool is_watched,
                       struct trace *t)
{
    const size_t most = OWN_COUNT + l->carried_count + l->stacked_count;
    *t = (struct trace){ir_loop_begin(b, trips),
                        .carried = builder_alloc(b, 3 * most, sizeof(struct value *))};
    if (builder_failed(b))
        return false;
    t->next = t->carried + most;
    t->stacked = t->next + most;
    t->body = (struct loop_body){0, 0, t->carried, t->next, t->stacked};
    struct value *zero = ir_int(b, GPUD_INT64, 0), *turns, *taken = l->node->taken;
    if (is_watched) {
        struct value *starts = both(b, l->condition, map2(b, MAP_LT, zero, l->limit));
        turns = t->carried[OWN_TURNS] = ir_carried(b, t->turn, zero);
        taken = t->body.active = t->carried[OWN_ACTIVE] =
            ir_carried(b, t->turn, both(b, taken, starts));
        t->body.carried_count = OWN_COUNT;
    } else {
        turns = scalar(b, ir_at_turn(b, t->turn, ir_iota(b, trips), 0, false), GPUD_INT64);
    }
    for (size_t i = 0; i < l->carried_count; i++) {
        const bool stays = loop_keeps(l, i) || loop_collects(l, i);
        if (loop_appender(l, i)) {
            l->inputs[FIRST_CARRIED + i] = filled(b, l->initial[i]->dtype, SHAPE(0), 0);
            continue;
        }
        if (!stays && as_container(l->initial[i]))
            builder_fail(b, GPUD_UNSUPPORTED,
                         "the body changes a sequence, other than by appending "
                         "to an empty one, for a number of turns that depends on data");
        l->inputs[FIRST_CARRIED + i] =
            stays ? l->initial[i] : ir_carried(b, t->turn, l->initial[i]);
    }
    struct model_lowering *lowering = l->node->lowering;
    const struct turn_counter counter = {t->turn, turns, lowering->counter};
    lowering->counter = &counter;
    call_body(b, l, turns, taken);
    lowering->counter = counter.outer;
    if (builder_failed(b))
        return false;

    t->again = scalar(b, l->outputs[0], GPUD_BOOL);
    const struct counts *counts = builder_counts(b);
    t->has_counts = counts->count > 0 && counts->turns[counts->count - 1] == t->turn;
    if (is_watched) {
        t->next[OWN_TURNS] = add(b, turns, like(b, turns, 1));
        t->next[OWN_ACTIVE] = both(b, t->again, map2(b, MAP_LT, t->next[OWN_TURNS], l->limit));
    }
    for (size_t i = 0; i < l->carried_count + l->stacked_count && !builder_failed(b); i++) {
        struct value *y = l->outputs[1 + i];
        if (i < l->carried_count && loop_appender(l, i)) {
            const int axis = appended_axis(b, loop_appender(l, i), y);
            if (t->has_counts && y->shape.dims[axis] != 1)
                refuse_ragged(b);
            t->stacked[t->body.stacked_count++] = unsqueeze(b, y, axis);
        } else if (i >= l->carried_count || loop_collects(l, i)) {
            if (t->has_counts && i < l->carried_count)
                refuse_ragged(b);
            y = i < l->carried_count ? as_container(y)->items[0] : require_tensor(b, y);
            t->stacked[t->body.stacked_count++] = unsqueeze(b, y, 0);
        } else if (!loop_keeps(l, i)) {
            if (!shape_equal(&y->shape, &l->initial[i]->shape))
                builder_fail(b, GPUD_UNSUPPORTED, "it carries a value that is %s and then %s",
                             shape_label(&l->initial[i]->shape).chars,
                             shape_label(&y->shape).chars);
            t->carried[t->body.carried_count] = l->inputs[FIRST_CARRIED + i];
            t->next[t->body.carried_count++] = require_tensor(b, y);
        }
    }
    return !builder_failed(b);
}

static bool is_outside_loops(const struct value *v)
{
    return !v->turn;
}

static void swap(struct value **list, size_t i, size_t k)
{
    struct value *first = list[i];
    list[i] = list[k];
    list[k] = first;
}

/* Keeps only the carried values that decide when the loop ends, and evaluates what they read from
 * outside. False if that depends on the call. */
static bool isolate_control(struct builder *b, struct trace *t)
{
    size_t count = OWN_COUNT, before = 0;
    bool is_alike = true;
    while (count > before && is_alike) {
        struct walk walk = graph_walk(b, t->next, before = count, is_outside_loops);
        for (size_t i = 0; i < walk.count; i++) {
            const struct value *v = walk.values[i];
            is_alike &= v->turn ? v->turn == t->turn : !v->varies;
            for (size_t k = count; k < t->body.carried_count; k++) {
                if (t->carried[k] != v)
                    continue;
                swap(t->carried, k, count);
                swap(t->next, k, count);
                count++;
            }
        }
        walk_free(&walk);
    }
    t->body.carried_count = count;
    t->body.stacked_count = 0;
    return is_alike && !t->carried[OWN_ACTIVE]->operands[1]->varies;
}

/* The number of turns if it is the same for every call, and otherwise -1. This uses up
 * the trace. */
static int64_t count_trips(struct builder *b, const struct loop_node *l, struct trace *t)
{
    int64_t flags[2] = {0}, trips = -1;
    *graph_open_loop(b) = t->turn->operands[0];
    if (l->limit->varies || l->condition->varies || l->buffers)
        return -1;
    if (!t->again->varies) {
        fold_ints(b, l->condition, &flags[0], 1);
        fold_ints(b, t->again, &flags[1], 1);
        fold_ints(b, l->limit, &trips, 1);
        return min_i64(max_i64(trips, 0), flags[0] && flags[1] ? INT64_MAX : flags[0]);
    }
    if (t->turn->operands[0] || !isolate_control(b, t))
        return -1;

    /* Exporters write a counted loop as a condition on counters, which can be run now. */
    struct value *is_short =
        map2(b, MAP_LE, t->next[OWN_TURNS], ir_int(b, GPUD_INT64, MAX_UNWATCHED_TRIPS));
    t->next[OWN_ACTIVE] = both(b, t->next[OWN_ACTIVE], is_short);
    struct value *turns = ir_loop_final(b, ir_loop_end(b, t->turn, &t->body), OWN_TURNS);
    /* Only what the loop reads is folded, since a length may come from a shape that has rows. */
    struct walk walk = graph_walk(b, &turns, 1, value_is_fixed);
    struct value **parts = walk.values;
    for (size_t i = 0; i < walk.count; i++)
        if (!parts[i]->varies)
            fold_data(b, parts[i]);
    walk_free(&walk);
    if (!builder_failed(b))
        fold_into(b, turns, &trips);
    return trips <= MAX_UNWATCHED_TRIPS ? trips : -1;
}

static bool needs_watching(struct builder *b, int64_t trips)
{
    double total = (double)trips;
    for (const struct value *turn = *graph_open_loop(b); turn; turn = turn->operands[0])
        total *= (double)turn->attr.trips;
    return total > MAX_UNWATCHED_TRIPS;
}

/* `turns` is how many of the stacked rows count. */
static void set_results(struct builder *b, const struct loop_node *l, const struct trace *t,
                        struct value *loop, struct value *turns, struct value *has_ended)
{
    size_t carried = t->body.active ? OWN_COUNT : 0, stacked = 0;
    const char *too_long = "the loop makes more turns than the plan has room for";
    if (has_ended)
        turns = checked(b, l->node, turns, has_ended, CHECK_BOUND, too_long);
    for (size_t i = 0; i < l->carried_count + l->stacked_count && !builder_failed(b); i++) {
        struct value *y;
        if (i < l->carried_count && loop_appender(l, i)) {
            const int axis = appended_axis(b, loop_appender(l, i), l->outputs[1 + i]);
            y = ir_loop_stacked(b, loop, stacked++, axis, false);
            y = merge_axes(b, turns ? keep_first(b, y, axis, turns) : y, axis, axis + 2);
            if (value_count(l->initial[i]) > 0)
                y = ir_concat(b, (struct value *[]){l->initial[i], y}, 2, axis);
        } else if (i >= l->carried_count || loop_collects(l, i)) {
            y = ir_loop_stacked(b, loop, stacked++, 0, false);
            y = turns ? keep_first(b, y, 0, turns) : y;
            y = i < l->carried_count ? container_unstack(b, y) : y;
        } else if (loop_keeps(l, i)) {
            y = l->initial[i];
        } else {
            y = ir_loop_final(b, loop, carried++);
            y = has_ended ? checked(b, l->node, y, has_ended, CHECK_BOUND, too_long) : y;
        }
        l->results[i] = y;
    }
}

static bool lower_rolled(struct builder *b, const struct loop_node *l)
{
    /* The first trace only decides on the loop's form, which all probes must agree on. With
     * sizes other than the second's, it also shows a carried value that fits a count by chance. */
    struct trace t;
    const struct counts before = *builder_counts(b);
    const int64_t serial = graph_serial(b);
    counts_choose_probe(b, PROBE_BELOW_BOUND);
    const bool traced = trace_body(b, l, INT32_MAX, true, &t);
    *builder_counts(b) = before;
    if (l->buffers)
        graph_forget_folds(b, serial);
    if (!traced)
        return false;
    const bool stacks = t.body.stacked_count > 0;
    struct value *decider = t.next[OWN_ACTIVE];
    const int64_t known = count_trips(b, l, &t);
    int64_t trips = known, limit = INT64_MAX, flag;
    if (t.has_counts && t.again->varies)
        digest_add_word(&builder_counts(b)->branches, (uint64_t)known);
    if (!l->limit->varies)
        fold_ints(b, l->limit, &limit, 1);
    if (known < 0 || known > INT32_MAX)
        trips = min_i64(limit, stacks ? guess_bound(b, decider) : INT32_MAX);
    const bool is_watched = trips != known || trips < 1 || needs_watching(b, trips);
    if (!trace_body(b, l, max_i64(trips, 1), is_watched, &t))
        return false;
    if (t.has_counts && !t.again->varies)
        fold_ints(b, t.again, &flag, 1); /* A condition on such a size is a branch. */

    struct value *loop = ir_loop_end(b, t.turn, &t.body), *turns = NULL, *has_ended = NULL;
    if (trips != known)
        turns = ir_loop_final(b, loop, OWN_TURNS);
    else if (known == 0)
        turns = ir_int(b, GPUD_INT64, 0);
    if (trips != known && trips < limit && stacks)
        has_ended = map1(b, MAP_NOT, ir_loop_final(b, loop, OWN_ACTIVE));
    set_results(b, l, &t, loop, turns, has_ended);
    return !builder_failed(b);
}

static bool lower_buffered(struct builder *b, const struct loop_node *l)
{
    struct loop_node buffered;
    if (loop_buffers_begin(b, l, &buffered) && lower_rolled(b, &buffered))
        loop_buffers_end(b, &buffered);
    return !builder_failed(b);
}

/* ---- Unrolled ---- */

static struct value *stack_turns(struct builder *b, struct value **all, size_t turns, size_t stride)
{
    struct value **parts = builder_alloc(b, turns, sizeof *parts);
    for (size_t i = 0; parts && i < turns; i++)
        parts[i] = unsqueeze(b, require_tensor(b, all[i * stride]), 0);
    return parts ? ir_concat(b, parts, turns, 0) : graph_failure(b);
}

/* False on failure; and, with no error, if a condition depends on data. */
static bool lower_unrolled(struct builder *b, const struct loop_node *l)
{
    struct value **kept = builder_alloc(b, MAX_UNROLLED_TRIPS * l->stacked_count, sizeof *kept);
    struct value *again = l->condition;
    int64_t limit = 0, turns = 0, flag = 1;
    if (!kept || is_computed(b, l->limit))
        return false;
    fold_ints(b, l->limit, &limit, 1);
    for (size_t i = 0; i < l->carried_count; i++)
        l->inputs[FIRST_CARRIED + i] = l->initial[i];
    for (; turns < limit && !builder_failed(b); turns++) {
        if (!fold_is_decidable(b, again))
            return false;
        if (fold_ints(b, again, &flag, 1) != 1 || !flag)
            break;
        if (turns == MAX_UNROLLED_TRIPS) {
            builder_fail(b, GPUD_UNSUPPORTED,
                         "its shapes change from turn to turn, and it makes over %d turns",
                         MAX_UNROLLED_TRIPS);
            break;
        }
        call_body(b, l, ir_int(b, GPUD_INT64, turns), l->node->taken);
        again = scalar(b, l->outputs[0], GPUD_BOOL);
        for (size_t i = 0; i < l->carried_count; i++)
            l->inputs[FIRST_CARRIED + i] = l->outputs[1 + i];
        for (size_t i = 0; i < l->stacked_count; i++)
            kept[(size_t)turns * l->stacked_count + i] = l->outputs[1 + l->carried_count + i];
    }
    if (turns == 0 && l->stacked_count > 0)
        return false;
    for (size_t i = 0; i < l->carried_count; i++)
        l->results[i] = l->inputs[FIRST_CARRIED + i];
    for (size_t i = 0; i < l->stacked_count && !builder_failed(b); i++)
        l->results[l->carried_count + i] =
            stack_turns(b, kept + i, (size_t)turns, l->stacked_count);
    return !builder_failed(b);
}

/* ---- Choosing the form ---- */

/* Leaves no trace of a form that fails, but for its error. */
static bool try_form(struct builder *b, const struct loop_node *l,
                     bool (*lower)(struct builder *b, const struct loop_node *l))
{
    struct value *outer = *graph_open_loop(b);
    const struct counts before = *builder_counts(b);
    const int64_t serial = graph_serial(b);
    if (lower(b, l))
        return true;
    *graph_open_loop(b) = outer;
    *builder_counts(b) = before;
    graph_forget_folds(b, serial);
    return false;
}

/* `refusal` says why the plain form does not serve. */
static void lower_changing(struct builder *b, const struct loop_node *l, gpud_error refusal)
{
    const bool prefers_buffers = l->node->deferred_axes || loop_ends_by_data(b, l);
    if (prefers_buffers && try_form(b, l, lower_buffered))
        return;
    if ((prefers_buffers && builder_is_symbolic(b)) || !builder_retract_refusal(b) ||
        try_form(b, l, lower_unrolled))
        return;
    if (builder_status(b, &refusal) == GPUD_INVALID || !builder_retract_refusal(b))
        return;
    if (!prefers_buffers && try_form(b, l, lower_buffered))
        return;
    builder_retract_refusal(b);
    builder_set_origin(b, NULL); /* The message names its own node. */
    builder_fail(b, refusal.status, "%s", refusal.message);
}

static struct value *lower_loop(struct builder *b, const struct node *node)
{
    const struct graph *body = attr_graph(b, node, "body");
    const size_t carried = max_size(node->input_count, FIRST_CARRIED) - FIRST_CARRIED;
    const size_t results = max_size(max_size(node->output_count, carried),
                                    body ? body->output_count - (body->output_count > 0) : 0);
    struct value *limit = node_optional(node, IN_TRIPS),
                 *condition = node_optional(node, IN_CONDITION);
    struct loop_node l = {
        .node = node,
        .body = graph_body(b, node, FIRST_CARRIED + carried, 1 + results),
        .carried_count = carried,
        .stacked_count = results - carried,
        .initial = node->inputs + (carried ? FIRST_CARRIED : 0),
        .limit = limit ? scalar(b, limit, GPUD_INT64) : ir_int(b, GPUD_INT64, INT64_MAX),
        .condition = condition ? scalar(b, condition, GPUD_BOOL) : ir_int(b, GPUD_BOOL, 1),
        .inputs = builder_alloc(b, FIRST_CARRIED + carried, sizeof(struct value *)),
        .outputs = builder_alloc(b, 1 + results, sizeof(struct value *)),
        .results = builder_alloc(b, results, sizeof(struct value *)),
    };
    for (size_t i = 0; i < carried; i++)
        node_input(b, node, FIRST_CARRIED + i);
    if (builder_failed(b))
        return graph_failure(b);

    gpud_error refusal;
    if (!try_form(b, &l, loop_lower_segments) && builder_retract_refusal(b) &&
        !try_form(b, &l, lower_rolled) && builder_status(b, &refusal) == GPUD_UNSUPPORTED) {
        builder_retract_error(b);
        lower_changing(b, &l, refusal);
    }
    for (size_t i = 0; i < results; i++)
        node_set_output(node, i, l.results[i]);
    return node->outputs[0];
}

/* ---- Scan ---- */

static int64_t list_item(struct builder *b, const struct node *node, const char *name, size_t index)
{
    size_t count;
    const int64_t *list = attr_ints(b, node, name, &count);
    return index < count ? list[index] : 0;
}

/* `inputs` has the states, and then the sequences. It and `outputs` are also the body's. */
static void scan(struct builder *b, const struct node *node, const struct graph *body,
                 size_t states, struct value **inputs, struct value **outputs)
{
    const char *directions = attr_find(node, "directions") ? "directions" : "scan_input_directions";
    struct value **carried = builder_alloc(b, 2 * states, sizeof *carried),
                 **next = carried + states;
    struct value *turn = NULL;
    int64_t trips = 0;
    size_t count = 0;
    for (size_t i = states; i < body->input_count && !builder_failed(b); i++) {
        const int axis = normal_axis(b, list_item(b, node, "scan_input_axes", i - states),
                                     inputs[i]->shape.rank);
        trips = turn ? trips : inputs[i]->shape.dims[axis];
        turn = turn ? turn : ir_loop_begin(b, trips);
        inputs[i] =
            ir_at_turn(b, turn, inputs[i], axis, list_item(b, node, directions, i - states));
        inputs[i] = squeeze(b, inputs[i], 1U << axis);
    }
    for (size_t i = 0; i < states && !builder_failed(b); i++)
        if (!body_keeps(body, i, i))
            inputs[i] = carried[count++] = ir_carried(b, turn, inputs[i]);
    graph_call(b, body, node->lowering, node->taken, inputs, outputs);
    if (builder_failed(b))
        return;

    for (size_t i = 0, k = 0; i < body->output_count; i++) {
        outputs[i] = require_tensor(b, outputs[i]);
        if (i >= states)
            outputs[i] = unsqueeze(b, outputs[i], 0);
        else if (!body_keeps(body, i, i))
            next[k++] = outputs[i];
    }
    struct value *loop = ir_loop_end(
        b, turn,
        &(struct loop_body){count, body->output_count - states, carried, next, outputs + states});
    for (size_t i = 0, k = 0; i < states; i++)
        outputs[i] = body_keeps(body, i, i) ? inputs[i] : ir_loop_final(b, loop, k++);
    for (size_t i = states; i < body->output_count; i++) {
        struct value *y = ir_loop_stacked(b, loop, i - states, 0,
                                          list_item(b, node, "scan_output_directions", i - states));
        const int64_t axis = list_item(b, node, "scan_output_axes", i - states);
        outputs[i] = ir_move_axis(b, y, 0, normal_axis(b, axis, y->shape.rank));
    }
}

/* In opset 8, everything has a batch axis in front, which is another scan around this one. */
static void scan_batch(struct builder *b, const struct node *node, const struct graph *body,
                       size_t states, struct value **inputs, struct value **outputs)
{
    if (node_optional(node, 0))
        builder_fail(b, GPUD_UNSUPPORTED, "sequence_lens is not supported");
    struct value *turn = ir_loop_begin(b, inputs[0]->shape.dims[0]);
    for (size_t i = 0; i < body->input_count; i++)
        inputs[i] = squeeze(b, ir_at_turn(b, turn, inputs[i], 0, false), 1);
    scan(b, node, body, states, inputs, outputs);
    for (size_t i = 0; i < body->output_count; i++)
        outputs[i] = unsqueeze(b, outputs[i], 0);
    struct value *loop = ir_loop_end(
        b, turn, &(struct loop_body){.stacked_count = body->output_count, .stacked = outputs});
    for (size_t i = 0; i < body->output_count; i++)
        outputs[i] = ir_loop_stacked(b, loop, i, 0, false);
}

static struct value *lower_scan(struct builder *b, const struct node *node)
{
    const size_t first = node->opset < FIRST_UNBATCHED_SCAN_OPSET;
    const size_t count = max_size(node->input_count, first) - first;
    const int64_t scanned = attr_int(b, node, "num_scan_inputs", 0);
    if (scanned < 1 || (size_t)scanned > count || node->output_count < count - (size_t)scanned)
        return builder_fail(b, GPUD_INVALID,
                            "it cannot scan %" PRId64 " of %zu inputs and have %zu outputs",
                            scanned, count, node->output_count);
    const struct graph *body = graph_body(b, node, count, node->output_count);
    struct value **inputs = builder_alloc(b, count, sizeof *inputs);
    for (size_t i = 0; inputs && i < count; i++)
        inputs[i] = node_input(b, node, first + i);
    if (inputs && !builder_failed(b))
        (first ? scan_batch : scan)(b, node, body, count - (size_t)scanned, inputs, node->outputs);
    return node->outputs[0];
}

const struct op_def loop_ops[] = {
    {"Loop", .inputs = {0, VARIADIC}, .outputs = VARIADIC, .attributes = "body",
     .lower = lower_loop, .takes_containers = true,
     .limits = "ranks may change between turns only if their number is known"},
    {"Scan", .inputs = {0, VARIADIC}, .outputs = VARIADIC,
     .attributes = "body directions num_scan_inputs scan_input_axes scan_input_directions "
                   "scan_output_axes scan_output_directions",
     .lower = lower_scan, .limits = "at least one step"},
    {0},
};
