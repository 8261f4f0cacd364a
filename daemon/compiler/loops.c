/* loops.c: the steps of a loop: its carried buffers, their updates, and what it stacks. */
#include "compiler/fusion.h"

/* A final value stays in its carried buffer. */
int loop_result_buffer(struct fusion *f, struct value *result)
{
    struct value *kept = result->operands[0]->operands[result->attr.start];
    return result->attr.step == 0 ? fusion_store(f, kept) : NO_BUFFER;
}

void loop_request_result(struct fusion *f, struct value *result, int buffer)
{
    struct demand *loop = &f->demands[result->operands[0]->position];
    loop->is_needed = true;
    if (result->attr.step == 0)
        return;
    /* It is stored by a step of the body, which must be made when the loop's are. */
    struct demand *own = &f->demands[result->position];
    own->buffer = buffer;
    own->next_stacked = loop->next_stacked;
    loop->next_stacked = result;
}

static void store_stacked(struct fusion *f, struct value *loop, struct value *result)
{
    struct value *part = loop->operands[result->attr.start];
    struct view place = view_dense(&result->shape);
    int64_t stride = place.strides[result->attr.axis];
    place.shape = part->shape;
    place.offset = result->attr.step < 0 ? stride * (result->shape.dims[result->attr.axis] - 1) : 0;
    struct draft *kernel =
        kernel_copy(f, part, f->demands[result->position].buffer, access_of_view(&place));
    if (kernel)
        kernel->turn_stride = stride * result->attr.step;
}

/* Steps are made last first. Every next value is complete before any carried one is replaced;
 * merging the kernels then removes the copies where that is safe. */
void loop_compute(struct fusion *f, struct value *loop)
{
    struct value *const *operands = loop->operands;
    struct value *turn = operands[LOOP_TURN], *active = operands[LOOP_ACTIVE];
    struct draft *head = fusion_add_step(
        f, (struct step){STEP_LOOP,
                         .loop = {turn->attr.trips, active ? fusion_store(f, active) : NO_BUFFER}});
    int *spares = fusion_alloc(f, &f->scratch, (size_t)loop->operand_count, sizeof *spares);
    if (!head || !spares)
        return;
    head->opens = f->turn = turn;
    for (int pass = 0; pass < 2; pass++) {
        for (int i = LOOP_FIRST_CARRIED; i < loop_first_stacked(loop) && !builder_failed(f->b);
             i += 2) {
            if (value_count(operands[i]) == 0 || operands[i + 1] == operands[i])
                continue;
            if (pass == 0) {
                spares[i] = fusion_add_buffer(f, STORAGE_ARENA, operands[i], 0);
                kernel_copy_buffer(f, operands[i], spares[i], fusion_store(f, operands[i]));
            } else {
                kernel_copy(f, operands[i + 1], spares[i],
                            access_identity(value_count(operands[i])));
            }
        }
    }
    for (struct value *result = f->demands[loop->position].next_stacked; result;
         result = f->demands[result->position].next_stacked)
        store_stacked(f, loop, result);
}

void loop_start_carried(struct fusion *f, struct value *carried, int buffer)
{
    f->turn = carried->turn->operands[0];
    kernel_copy(f, carried->operands[1], buffer, access_identity(value_count(carried)));
}
