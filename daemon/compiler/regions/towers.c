/* towers.c: finds the runs of convolutions that can keep a small image on the chip. */
#include <string.h>

#include "compiler/regions/arrange.h"

#define MAX_TOWER_SIDE 19

static bool is_tower_layer(const struct program *program, const struct step *step)
{
    const struct conv *c = &step->conv;
    if (step->kind != STEP_CONV)
        return false;
    for (int axis = 1; axis < CONV_AXES; axis++) {
        if (c->filter_size[axis] != 3 || c->geometry.pads[axis] != 1 ||
            c->geometry.strides[axis] != 1 || c->geometry.dilations[axis] != 1 ||
            c->in_size[axis] > MAX_TOWER_SIDE)
            return false;
    }
    return conv_is_flat(c) && conv_pads_evenly(c) && c->images == 1 && c->geometry.groups == 1 &&
           c->in_channels == c->out_channels && program->buffers[c->in].storage == STORAGE_ARENA &&
           program->buffers[c->filters].storage == STORAGE_WEIGHT;
}

/* The last layer of the longest tower that starts here, or NULL. */
static struct item *find_top(const struct arrangement *a, struct item *first)
{
    if (!is_tower_layer(a->program, &first->step) || first->step.conv.epilogue.addend != NO_BUFFER)
        return NULL;
    struct item *top = NULL, *before = first;
    int reads_to_come = 0; /* Of the results so far. */
    for (int length = 1; length < MAX_TOWER_LENGTH && before->in_block.next != first->block;
         length++) {
        struct item *item = item_at(before->in_block.next);
        const struct conv *c = &item->step.conv, *below = &before->step.conv;
        if (!is_tower_layer(a->program, &item->step) || c->in != below->epilogue.out ||
            memcmp(c->in_size, below->in_size, sizeof c->in_size) != 0 ||
            (c->epilogue.addend != NO_BUFFER && c->epilogue.addend != below->in))
            break;
        reads_to_come +=
            a->uses[c->in].readers - 1 - (c->epilogue.addend != NO_BUFFER && before != first);
        if (reads_to_come == 0)
            top = item;
        before = item;
    }
    return top;
}

void find_towers(struct arrangement *a, struct list *block)
{
    for (struct list *link = block->next; link != block; link = link->next) {
        struct item *top = find_top(a, item_at(link));
        struct item *tower =
            top ? items_group(a, item_at(link), top, (struct step_region){REGION_TOWER}) : NULL;
        if (tower)
            link = &tower->in_block;
    }
}
