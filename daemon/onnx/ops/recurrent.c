/* recurrent.c: RNN, GRU and LSTM, as loops over time.
 *
 * Sequences are [batch, time, width] here, and a state is [batch, hidden].
 */
#include <inttypes.h>
#include <strings.h>

#include "onnx/operators.h"
#include "onnx/quantized.h"

#define MAX_STEPS 65536
#define MAX_ACTIVATIONS 3

enum {
    IN_X,
    IN_W,
    IN_R,
    IN_B,
    IN_LENGTHS,
    IN_H,
    IN_C,
    IN_PEEPHOLES
};

/* ---- Activations ---- */

static const struct activation_def {
    const char *name;
    size_t parameters; /* Of alpha and beta. */
    float defaults[2];
} activation_defs[] = {
    {"Affine", 2, {1, 0}},
    {"ScaledTanh", 2, {1, 1}},
    /* The rest are operators too. */
    {"Elu", 1, {1}},
    {"HardSigmoid", 2, {0.2F, 0.5F}},
    {"LeakyRelu", 1, {0.01F}},
    {"Relu"},
    {"Sigmoid"},
    {"Softplus"},
    {"Softsign"},
    {"Tanh"},
    {"ThresholdedRelu", 1, {1}},
};

struct activation {
    const struct activation_def *def;
    float parameters[2];
};

static struct value *activate(struct builder *b, const struct activation *f, struct value *x)
{
    const float *p = f->parameters;
    if (f->def == &activation_defs[0])
        return add(b, scaled(b, x, p[0]), like(b, x, p[1]));
    if (f->def == &activation_defs[1])
        return scaled(b, map1(b, MAP_TANH, scaled(b, x, p[1])), p[0]);

    const struct attribute attributes[] = {{"alpha", ATTR_FLOAT, 1, .floats = &p[0]},
                                           {"beta", ATTR_FLOAT, 1, .floats = &p[1]}};
    const struct op_def *op = operators_find(ONNX_DOMAIN, f->def->name);
    const struct node node = {op, INT_MAX, f->def->parameters, attributes, 1, .inputs = &x};
    return op->lower ? op->lower(b, &node) : map1(b, op->map, x);
}

static const struct activation_def *find_activation(struct builder *b, const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(activation_defs); i++)
        if (strcasecmp(activation_defs[i].name, name) == 0)
            return &activation_defs[i];
    builder_fail(b, GPUD_UNSUPPORTED, "the activation '%s' is not supported", name);
    return &activation_defs[0];
}

/* ---- Cells ---- */

/* One direction of a node. */
struct layer {
    const struct node *node;
    const struct cell *cell;
    int64_t direction, hidden;
    bool batch_first, resets_last;
    struct activation activations[MAX_ACTIVATIONS];
    struct value *recurrence; /* [hidden, gates * hidden] */
    struct value *late_bias;  /* What a GRU adds to the recurrence before it resets. */
    struct value *peepholes;  /* May be NULL. */
};

struct state {
    struct value *h, *c;
};

struct cell {
    int64_t gates;
    size_t activation_count;
    const char *activations[MAX_ACTIVATIONS];
    /* `x` is the step's input, already multiplied and with the biases. */
    struct state (*step)(struct builder *b, const struct layer *l, struct value *x, struct state s);
};

/* Gates [first, first + count) of the last axis. */
static struct value *gates(struct builder *b, const struct layer *l, struct value *x, int64_t first,
                           int64_t count)
{
    return ir_slice(b, x, x->shape.rank - 1, first * l->hidden, count * l->hidden, 1);
}

static struct value *gate(struct builder *b, const struct layer *l, int activation, struct value *x)
{
    if (attr_find(l->node, "clip")) {
        const double limit = attr_float(b, l->node, "clip", 0);
        x = clamp(b, x, like(b, x, -limit), like(b, x, limit));
    }
    return activate(b, &l->activations[activation], x);
}

/* The left operand of a product. */
static struct value *operand(struct builder *b, const struct layer *l, struct value *x)
{
    if (!l->node->quantizes_operands)
        return x;
    struct quantized q = quantize_dynamically(b, x);
    return dequantize(b, q.values, q.scale, q.zero);
}

static struct state step_rnn(struct builder *b, const struct layer *l, struct value *x,
                             struct state s)
{
    return (struct state){gate(b, l, 0, add(b, ir_matmul(b, s.h, l->recurrence), x))};
}

static struct state step_gru(struct builder *b, const struct layer *l, struct value *x,
                             struct state s)
{
    struct value *past = ir_matmul(b, s.h, gates(b, l, l->recurrence, 0, l->resets_last ? 3 : 2));
    struct value *update = gate(b, l, 0, add(b, gates(b, l, past, 0, 1), gates(b, l, x, 0, 1)));
    struct value *reset = gate(b, l, 0, add(b, gates(b, l, past, 1, 1), gates(b, l, x, 1, 1)));
    struct value *kept =
        l->resets_last ? multiply(b, reset, add(b, gates(b, l, past, 2, 1), l->late_bias))
                       : ir_matmul(b, multiply(b, reset, s.h), gates(b, l, l->recurrence, 2, 1));
    struct value *fresh = gate(b, l, 1, add(b, kept, gates(b, l, x, 2, 1)));
    return (struct state){
        add(b, multiply(b, subtract(b, like(b, x, 1), update), fresh), multiply(b, update, s.h))};
}

static struct value *lstm_gate(struct builder *b, const struct layer *l, struct value *sums,
                               int64_t index, struct value *c)
{
    struct value *x = gates(b, l, sums, index, 1);
    if (l->peepholes)
        x = add(b, x, multiply(b, gates(b, l, l->peepholes, index, 1), c));
    return gate(b, l, 0, x);
}

static struct state step_lstm(struct builder *b, const struct layer *l, struct value *x,
                              struct state s)
{
    enum {
        INPUT,
        OUTPUT,
        FORGET,
        CELL
    };
    struct value *sums = add(b, ir_matmul(b, operand(b, l, s.h), l->recurrence), x);
    struct value *input = lstm_gate(b, l, sums, INPUT, s.c);
    struct value *forget = attr_int(b, l->node, "input_forget", 0)
                               ? subtract(b, like(b, x, 1), input)
                               : lstm_gate(b, l, sums, FORGET, s.c);
    struct value *fresh = gate(b, l, 1, gates(b, l, sums, CELL, 1));
    struct value *c = add(b, multiply(b, forget, s.c), multiply(b, input, fresh));
    struct value *output = lstm_gate(b, l, sums, OUTPUT, c);
    return (struct state){multiply(b, output, activate(b, &l->activations[2], c)), c};
}

enum {
    CELL_RNN,
    CELL_GRU,
    CELL_LSTM
};

static const struct cell cells[] = {
    [CELL_RNN] = {1, 1, {"Tanh"}, step_rnn},
    [CELL_GRU] = {3, 2, {"Sigmoid", "Tanh"}, step_gru},
    [CELL_LSTM] = {4, 3, {"Sigmoid", "Tanh", "Tanh"}, step_lstm},
};

/* ---- Layers ---- */

/* Those activations that take an alpha or a beta use up the lists in turn. */
static void read_activations(struct builder *b, struct layer *l)
{
    const size_t each = l->cell->activation_count, end = each * (size_t)(l->direction + 1);
    size_t count, counts[2], used[2] = {0};
    const char *const *names = attr_strings(b, l->node, "activations", &count);
    const float *lists[2] = {attr_floats(b, l->node, "activation_alpha", &counts[0]),
                             attr_floats(b, l->node, "activation_beta", &counts[1])};
    if (count != 0 && count < end)
        builder_fail(b, GPUD_INVALID, "it has %zu activations; expected %zu", count, end);
    for (size_t i = 0; i < end; i++) {
        struct activation *f = &l->activations[i % each];
        f->def = find_activation(b, i < count ? names[i] : l->cell->activations[i % each]);
        for (size_t p = 0; p < 2 && p < f->def->parameters; p++)
            f->parameters[p] = used[p] < counts[p] ? lists[p][used[p]++] : f->def->defaults[p];
    }
}

/* The direction's part of an input, or zeros. */
static struct value *part(struct builder *b, const struct layer *l, size_t index, int axis,
                          struct shape shape)
{
    struct value *all = node_optional(l->node, index);
    if (!all)
        return filled(b, node_input(b, l->node, IN_X)->dtype, shape, 0);
    struct value *own = squeeze(b, ir_slice(b, all, axis, l->direction, 1, 1), 1U << axis);
    if (!shape_equal(&own->shape, &shape))
        return builder_fail(b, GPUD_INVALID,
                            "input %zu has the shape %s; expected %s for each direction", index,
                            shape_label(&all->shape).chars, shape_label(&shape).chars);
    return own;
}

/* Reads the weights, and returns the product of every step's input with its own. */
static struct value *project(struct builder *b, struct layer *l, struct value *x)
{
    const int64_t count = l->cell->gates, width = count * l->hidden;
    l->recurrence = ir_move_axis(b, part(b, l, IN_R, 0, SHAPE(width, l->hidden)), 0, 1);
    if (node_optional(l->node, IN_PEEPHOLES))
        l->peepholes = part(b, l, IN_PEEPHOLES, 0, SHAPE(3 * l->hidden));

    struct value *biases = part(b, l, IN_B, 0, SHAPE(2 * width));
    struct value *second = gates(b, l, biases, count, count);
    if (l->resets_last) {
        l->late_bias = gates(b, l, second, 2, 1);
        second = ir_pad(b, gates(b, l, second, 0, 2), 0, 0, l->hidden, NULL);
    }
    struct value *weights = part(b, l, IN_W, 0, SHAPE(width, x->shape.dims[2]));
    return add(b, ir_matmul(b, operand(b, l, x), ir_move_axis(b, weights, 0, 1)),
               add(b, gates(b, l, biases, 0, count), second));
}

/* `now` in the rows whose sequence has a step `t`, and `otherwise` in the rest. */
static struct value *where_running(struct builder *b, const struct layer *l, struct value *t,
                                   struct value *now, struct value *otherwise)
{
    struct value *lengths = node_optional(l->node, IN_LENGTHS);
    if (!lengths || !now)
        return now;
    lengths = ir_reshape(b, ir_cast(b, lengths, GPUD_INT64), SHAPE(now->shape.dims[0], 1));
    return ir_where(b, map2(b, MAP_LT, t, lengths), now, otherwise);
}

/* Takes the state through step `t`, whose input `x` has an axis for time. Returns its output,
 * likewise. */
static struct value *run_step(struct builder *b, const struct layer *l, struct value *t,
                              struct value *x, struct state *s)
{
    struct state next = l->cell->step(b, l, squeeze(b, x, 1U << 1), *s);
    s->h = where_running(b, l, t, next.h, s->h);
    s->c = next.c ? where_running(b, l, t, next.c, s->c) : s->c;
    return unsqueeze(b, where_running(b, l, t, next.h, like(b, x, 0)), 1);
}

static struct value *run_steps(struct builder *b, const struct layer *l, struct value *x,
                               bool backward, struct state *s)
{
    const int64_t steps = x->shape.dims[1];
    const size_t count = l->cell == &cells[CELL_LSTM] ? 2 : 1;
    struct value *turn = ir_loop_begin(b, steps);
    struct value *carried[] = {ir_carried(b, turn, s->h),
                               count > 1 ? ir_carried(b, turn, s->c) : s->c};
    struct state inner = {carried[0], carried[1]};
    struct value *y = run_step(b, l, ir_at_turn(b, turn, ir_iota(b, steps), 0, backward),
                               ir_at_turn(b, turn, x, 1, backward), &inner);
    struct value *loop = ir_loop_end(
        b, turn, &(struct loop_body){count, 1, carried, (struct value *[]){inner.h, inner.c}, &y});
    s->h = ir_loop_final(b, loop, 0);
    s->c = count > 1 ? ir_loop_final(b, loop, 1) : s->c;
    return ir_loop_stacked(b, loop, 0, 1, backward);
}

/* Fills `outputs` with the direction's Y, Y_h and Y_c. Each has an axis for the directions. */
static void run_layer(struct builder *b, struct layer *l, struct value *x, bool backward,
                      struct value *outputs[3])
{
    const struct shape shape = SHAPE(x->shape.dims[0], l->hidden);
    struct value *zero = like(b, x, 0), *start = ir_int(b, GPUD_INT64, 0);
    read_activations(b, l);
    x = project(b, l, x);
    struct state s = {part(b, l, IN_H, l->batch_first, shape),
                      part(b, l, IN_C, l->batch_first, shape)};
    if (builder_failed(b))
        return;
    struct value *y =
        x->shape.dims[1] == 1 ? run_step(b, l, start, x, &s) : run_steps(b, l, x, backward, &s);
    outputs[0] = unsqueeze(b, y, 2);
    outputs[1] = unsqueeze(b, where_running(b, l, start, s.h, zero), 1);
    outputs[2] = unsqueeze(b, where_running(b, l, start, s.c, zero), 1);
}

static struct value *lower_recurrent(struct builder *b, const struct node *node)
{
    enum {
        FORWARD,
        REVERSE,
        BOTH
    };
    const int direction = attr_choice(b, node, "direction", "forward reverse bidirectional");
    const int directions = direction == BOTH ? 2 : 1;
    const bool batch_first = attr_int(b, node, "layout", 0) != 0;
    struct value *x = node_input(b, node, IN_X), *r = node_input(b, node, IN_R);
    if (!require_rank(b, x, "input X", 3, 3) || !require_rank(b, r, "input R", 3, 3))
        return x;
    const int64_t hidden = r->shape.dims[2], steps = x->shape.dims[batch_first];
    if (r->shape.dims[0] != directions || attr_int(b, node, "hidden_size", hidden) != hidden)
        return builder_fail(b, GPUD_INVALID, "input R, %s, does not match the attributes",
                            shape_label(&r->shape).chars);
    if (!builder_require_fixed(b, steps) || steps < 1 || steps > MAX_STEPS)
        return builder_fail(b, GPUD_UNSUPPORTED, "it has %" PRId64 " steps; 1 to %d are supported",
                            steps, MAX_STEPS);

    struct value *parts[2][3] = {0}, *outputs[3];
    x = batch_first ? x : ir_move_axis(b, x, 0, 1);
    for (int d = 0; d < directions; d++) {
        struct layer l = {
            .node = node,
            .cell = &cells[node->op->variant],
            .direction = d,
            .hidden = hidden,
            .batch_first = batch_first,
            .resets_last = attr_int(b, node, "linear_before_reset", 0) != 0,
        };
        run_layer(b, &l, x, direction == REVERSE || d == 1, parts[d]);
    }
    for (size_t i = 0; i < 3; i++) {
        const int axis = i == 0 ? 2 : 1;
        outputs[i] =
            ir_concat(b, (struct value *[]){parts[0][i], parts[1][i]}, (size_t)directions, axis);
        if (!batch_first)
            outputs[i] = ir_move_axis(b, outputs[i], 0, axis);
    }
    node_set_output(node, 1, outputs[1]);
    node_set_output(node, 2, outputs[2]);
    return outputs[0];
}

#define RECURRENT(cell, more)                                                             \
    .attributes =                                                                         \
        "activation_alpha activation_beta activations clip direction hidden_size layout " \
        "output_sequence" more,                                                           \
    .lower = lower_recurrent, .variant = (cell), .limits = "At most 65,536 steps"

const struct op_def recurrent_ops[] = {
    {"GRU", .inputs = {3, 6}, .outputs = 2, RECURRENT(CELL_GRU, " linear_before_reset")},
    {"LSTM", .inputs = {3, 8}, .outputs = 3, RECURRENT(CELL_LSTM, " input_forget")},
    {"RNN", .inputs = {3, 6}, .outputs = 2, RECURRENT(CELL_RNN, "")},
    {0},
};
