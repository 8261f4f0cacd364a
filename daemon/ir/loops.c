/* loops.c: loops, whose bodies are ordinary values that depend on the loop's turn. */
#include <inttypes.h>

#include "ir/counts.h"
#include "ir/graph.h"

static struct value *add_in_loop(struct builder *b, struct value sketch, struct value *turn,
                                 struct value *x)
{
    sketch.dtype = x->dtype;
    sketch.operand_count = 2;
    sketch.operands = (struct value *[]){turn, x};
    return graph_add(b, &sketch);
}

struct value *ir_loop_begin(struct builder *b, int64_t trips)
{
    if (!builder_require_fixed(b, trips) || trips < 1 || trips > INT32_MAX)
        return builder_fail(b, GPUD_UNSUPPORTED, "a loop cannot make %" PRId64 " trips", trips);
    struct value *outer = *graph_open_loop(b);
    return *graph_open_loop(b) =
               graph_add(b, &(struct value){.prim = PRIM_TURN,
                                            .dtype = GPUD_INT64,
                                            .attr = {.serial = graph_serial(b), .trips = trips},
                                            .operand_count = 1,
                                            .operands = &outer});
}

struct value *ir_carried(struct builder *b, struct value *turn, struct value *initial)
{
    if (!graph_can_add(b, (struct value *[]){turn, initial}, 2))
        return graph_failure(b);
    struct value sketch = {PRIM_CARRIED, .shape = initial->shape, .attr.serial = graph_serial(b)};
    return add_in_loop(b, sketch, turn, initial);
}

struct value *ir_at_turn(struct builder *b, struct value *turn, struct value *x, int axis,
                         bool reversed)
{
    if (!graph_can_add(b, &turn, 1) || !graph_has_axis(b, x, axis))
        return graph_failure(b);
    if (x->shape.dims[axis] != turn->attr.trips)
        return builder_fail(b, GPUD_INVALID,
                            "axis %d of %s does not have the loop's %" PRId64 " steps", axis,
                            shape_label(&x->shape).chars, turn->attr.trips);
    struct value sketch = {PRIM_AT_TURN, .shape = x->shape,
                           .attr = {.axis = axis, .step = reversed ? -1 : 1}};
    sketch.shape.dims[axis] = 1;
    return add_in_loop(b, sketch, turn, x);
}

static struct value *next_of(struct builder *b, const struct loop_body *body, size_t index)
{
    struct value *carried = body->carried[index], *next = body->next[index];
    if (next->dtype != carried->dtype || !shape_equal(&next->shape, &carried->shape))
        return builder_fail(b, GPUD_UNSUPPORTED, "a loop turns %s %s into %s %s",
                            dtype_name(carried->dtype), shape_label(&carried->shape).chars,
                            dtype_name(next->dtype), shape_label(&next->shape).chars);
    return body->active ? ir_where(b, body->active, next, carried) : next;
}

struct value *ir_loop_end(struct builder *b, struct value *turn, const struct loop_body *body)
{
    struct value *holds = builder_counts(b)->checks.leave_loops ? checks_take(b, turn) : NULL;
    const size_t carried_count = body->carried_count + (holds != NULL);
    const size_t count = LOOP_FIRST_CARRIED + 2 * carried_count + body->stacked_count;
    struct value **operands = builder_alloc(b, count, sizeof(struct value *));
    if (!operands || !graph_can_add(b, body->carried, body->carried_count) ||
        !graph_can_add(b, body->next, body->carried_count) ||
        !graph_can_add(b, body->stacked, body->stacked_count))
        return graph_failure(b);
    if (body->active && (body->active->prim != PRIM_CARRIED || body->active->dtype != GPUD_BOOL ||
                         body->active->shape.rank != 0))
        return builder_fail(b, GPUD_INTERNAL, "a loop's condition is not a carried bool");

    *graph_open_loop(b) = turn->operands[0];
    operands[LOOP_TURN] = turn;
    operands[LOOP_ACTIVE] = body->active;
    struct value **at = operands + LOOP_FIRST_CARRIED;
    for (size_t i = 0; i < body->carried_count; i++) {
        *at++ = body->carried[i];
        *at++ = next_of(b, body, i);
    }
    if (holds) {
        struct value *held = *at++ = ir_carried(b, turn, ir_int(b, GPUD_BOOL, 1));
        *at++ = map2(b, MAP_AND, held, holds);
    }
    for (size_t i = 0; i < body->stacked_count; i++)
        *at++ = body->stacked[i];
    struct value *loop = graph_add(b, &(struct value){.prim = PRIM_LOOP,
                                                      .dtype = GPUD_BOOL,
                                                      .attr.index = (int64_t)carried_count,
                                                      .operand_count = (int)count,
                                                      .operands = operands});
    if (holds)
        checks_add(b, ir_loop_final(b, loop, body->carried_count));
    return loop;
}

static struct value *add_result(struct builder *b, struct value *loop, struct value sketch)
{
    sketch.prim = PRIM_RESULT;
    sketch.dtype = loop->operands[sketch.attr.start]->dtype;
    sketch.operand_count = 1;
    sketch.operands = &loop;
    return graph_add(b, &sketch);
}

struct value *ir_loop_final(struct builder *b, struct value *loop, size_t index)
{
    if (!graph_can_add(b, &loop, 1))
        return graph_failure(b);
    int64_t operand = LOOP_FIRST_CARRIED + 2 * (int64_t)index;
    return add_result(
        b, loop, (struct value){.shape = loop->operands[operand]->shape, .attr.start = operand});
}

struct value *ir_loop_stacked(struct builder *b, struct value *loop, size_t index, int axis,
                              bool reversed)
{
    if (!graph_can_add(b, &loop, 1))
        return graph_failure(b);
    int64_t operand = loop_first_stacked(loop) + (int64_t)index;
    struct value sketch = {.shape = loop->operands[operand]->shape,
                           .attr = {.axis = axis, .start = operand, .step = reversed ? -1 : 1}};
    if (!graph_has_axis(b, loop->operands[operand], axis) || sketch.shape.dims[axis] != 1)
        return builder_fail(b, GPUD_INTERNAL, "a loop stacks along an axis whose size is not 1");
    sketch.shape.dims[axis] = loop->operands[LOOP_TURN]->attr.trips;
    return add_result(b, loop, sketch);
}
