/* count_loops.c: carries out of a loop what the rest of the plan needs to know of its counts. */
#include "compiler/lengths/formulas.h"

/* A loop's operands, as carried values are added to them. */
struct loop_ending {
    struct builder *b;
    struct value *turn, *is_live, **operands;
    int count;
};

static size_t carried_count(const struct loop_ending *e)
{
    return (size_t)(e->count - LOOP_FIRST_CARRIED) / 2;
}

static void carry(struct loop_ending *e, struct value *carried, struct value *next)
{
    e->operands[e->count++] = carried;
    e->operands[e->count++] = e->is_live ? ir_where(e->b, e->is_live, next, carried) : next;
}

static void carry_in_all_turns(struct loop_ending *e, struct value *holds)
{
    struct value *so_far = ir_carried(e->b, e->turn, ir_int(e->b, GPUD_BOOL, 1));
    carry(e, so_far, map2(e->b, MAP_AND, so_far, holds));
}

static struct value *is_unset(struct builder *b, struct value *size)
{
    return map2(b, MAP_LT, size, ir_int(b, GPUD_INT64, 0));
}

/* Lists the sizes that change with the turns, among those of the stacked values. For each, it
 * carries the latest one and then whether all have agreed. Returns how many there are. */
static int carry_stacked_sizes(struct masking *m, const struct template_node *node,
                               struct loop_ending *e)
{
    struct builder *b = m->b;
    struct stacked_size *found = m->formulas->stacked + m->formulas->stacked_count;
    int count = 0;
    for (int i = loop_first_stacked(node->sample); i < node->operand_count; i++) {
        const struct template_node *stacked = &m->t->nodes[node->operands[i]];
        for (const int *size = stacked->dims; size < stacked->dims + stacked->rank; size++) {
            struct value *now = size_value(m, *size);
            bool is_new = now->turn == e->turn;
            for (int k = 0; k < count; k++)
                is_new &= found[k].size != *size;
            if (!is_new)
                continue;
            if (m->formulas->stacked_count + count == MAX_STACKED_SIZES) {
                counts_refuse(m);
                return 0;
            }
            found[count++] = (struct stacked_size){*size, .origin = node->sample->origin};
            struct value *last = ir_carried(b, e->turn, ir_int(b, GPUD_INT64, -1));
            carry(e, last, now);
            carry_in_all_turns(e, map2(b, MAP_OR, is_unset(b, last), map2(b, MAP_EQ, last, now)));
        }
    }
    return count;
}

struct value *counts_end_loop(struct masking *m, const struct template_node *node,
                              const struct padded *operands, struct value *is_live)
{
    struct builder *b = m->b;
    struct formulas *known = m->formulas;
    const int first_stacked = loop_first_stacked(node->sample);
    const size_t room = 4 * ((size_t)known->count + MAX_STACKED_SIZES);
    struct loop_ending e = {
        b, operands[LOOP_TURN].value, is_live,
        builder_alloc(b, (size_t)node->operand_count + room, sizeof(struct value *))};
    if (!e.operands)
        return graph_failure(b);
    for (; e.count < first_stacked; e.count++)
        e.operands[e.count] = operands[e.count].value;

    size_t next = carried_count(&e);
    int own[MAX_COUNTS], own_count = 0;
    for (int k = 0; k < known->count; k++) {
        if (!count_value(m, k) || count_value(m, k)->turn != e.turn)
            continue;
        own[own_count++] = k;
        struct value *least = ir_carried(b, e.turn, ir_int(b, GPUD_INT64, INT32_MAX));
        carry(&e, least, map2(b, MAP_MIN, least, count_value(m, k)));
        if (known->wrong_at[k])
            carry_in_all_turns(&e, count_is_served(m, k));
    }
    const int sizes = own_count ? carry_stacked_sizes(m, node, &e) : 0;

    struct value sketch = *node->sample;
    sketch.attr.index = (int64_t)carried_count(&e);
    for (int i = first_stacked; i < node->operand_count; i++)
        e.operands[e.count++] = operands[i].value;
    sketch.operand_count = e.count;
    builder_set_origin(b, sketch.origin);
    struct value *loop = graph_copy(b, &sketch, e.operands);

    for (const int *k = own; k < own + own_count; k++) {
        known->least[*k] = ir_loop_final(b, loop, next++);
        known->was_right[*k] =
            known->wrong_at[*k] ? ir_loop_final(b, loop, next++) : ir_int(b, GPUD_BOOL, 1);
    }
    for (int i = 0; i < sizes; i++) {
        struct stacked_size *s = &known->stacked[known->stacked_count++];
        struct value *last = ir_loop_final(b, loop, next++);
        s->value =
            ir_where(b, is_unset(b, last), ir_int(b, GPUD_INT64, capacity(m, s->size)), last);
        s->agrees = ir_loop_final(b, loop, next++);
    }
    return loop;
}
