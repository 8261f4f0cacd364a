#include "ir/checks.h"

#include <stdio.h>

#include "ir/counts.h"
#include "ir/graph.h"

#define MAX_CHECK_MESSAGE 384

struct value *ir_check(struct builder *b, struct value *holds, enum check kind, const char *message)
{
    const char *origin = builder_set_origin(b, NULL);
    char *text = builder_alloc(b, MAX_CHECK_MESSAGE, 1);
    if (text)
        (void)snprintf(text, MAX_CHECK_MESSAGE, "%.200s: %s", origin ? origin : "the model",
                       message);
    holds = ir_reshape(b, holds, SHAPE(1));
    struct value *operands[] = {holds, ir_cast(b, map1(b, MAP_NOT, holds), GPUD_INT32)};
    builder_set_origin(b, text);
    struct value *checked = graph_add(b, &(struct value){.prim = PRIM_GATHER,
                                                         .dtype = GPUD_BOOL,
                                                         .shape = SHAPE(1),
                                                         .attr.index = kind,
                                                         .operand_count = 2,
                                                         .operands = operands});
    builder_set_origin(b, origin);
    if (kind == CHECK_VALID)
        checks_add(b, checked);
    return ir_reshape(b, checked, SCALAR_SHAPE);
}

static void list_check(struct builder *b, struct value *holds, const struct value *turn)
{
    struct checks *checks = &builder_counts(b)->checks;
    struct listed_check *added = builder_alloc(b, 1, sizeof *added);
    if (added) {
        *added = (struct listed_check){holds, turn, checks->last};
        checks->last = added;
    }
}

void checks_add(struct builder *b, struct value *holds)
{
    list_check(b, holds, counts_loop_of(b, holds));
}

struct value *checks_take(struct builder *b, const struct value *turn)
{
    struct checks *checks = &builder_counts(b)->checks;
    const struct listed_check *check = checks->last;
    struct value *all = NULL;
    /* The others are listed anew, since a saved copy of the list may still be restored. */
    for (checks->last = NULL; check; check = check->earlier) {
        if (check->turn == turn)
            all = both(b, all, ir_reshape(b, check->holds, SCALAR_SHAPE));
        else
            list_check(b, check->holds, check->turn);
    }
    return all;
}

bool checks_require(struct builder *b, struct value **outputs, size_t count)
{
    const struct counts *counts = builder_counts(b);
    const struct listed_check *check = counts->checks.last;
    struct value **roots = check ? builder_alloc(b, count + counts->count, sizeof *roots) : NULL;
    if (!roots)
        return true;
    for (size_t i = 0; i < count + counts->count; i++)
        roots[i] = i < count ? outputs[i] : counts->values[i - count];
    struct walk needed = graph_walk(b, roots, count + counts->count, value_is_known);
    struct value *all = NULL;
    bool is_in_loop = false;
    for (; check && !is_in_loop; check = check->earlier) {
        struct value *v = check->holds;
        if (v->position < needed.count && needed.values[v->position] == v)
            continue;
        is_in_loop = check->turn;
        all = both(b, all, ir_reshape(b, v, SCALAR_SHAPE));
    }
    walk_free(&needed);
    for (size_t i = 0; all && !is_in_loop && i < count; i++)
        outputs[i] = ir_where(b, all, outputs[i], ir_int(b, outputs[i]->dtype, 0));
    return !is_in_loop;
}
