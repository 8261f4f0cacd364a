#include "compiler/rewrite.h"

void *rewrite_prepare(struct builder *b, struct outputs outputs, struct walk *walk,
                      size_t note_bytes)
{
    *walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    return builder_failed(b) ? NULL : builder_alloc(b, walk->count, note_bytes);
}

void rewrite(struct builder *b, const struct walk *walk, struct outputs outputs, rewrite_rule *rule,
             void *context)
{
    struct value **made = builder_alloc(b, walk->count, sizeof(struct value *));
    for (size_t at = 0; made && at < walk->count && !builder_failed(b); at++) {
        const struct value *old = walk->values[at];
        struct value **operands =
            old->data ? NULL : builder_alloc(b, (size_t)old->operand_count, sizeof(struct value *));
        for (int i = 0; operands && i < old->operand_count; i++)
            operands[i] = old->operands[i] ? made[old->operands[i]->position] : NULL;
        builder_set_origin(b, old->origin);
        if (!builder_failed(b))
            made[at] = rule(context, b, old, operands);
    }
    builder_set_origin(b, NULL);
    for (size_t i = 0; made && i < outputs.count && !builder_failed(b); i++)
        outputs.values[i] = made[outputs.values[i]->position];
}

void rewrite_all(struct builder *b, struct outputs outputs, rewrite_rule *rule, void *context)
{
    struct walk walk = graph_walk(b, outputs.values, outputs.count, value_is_known);
    rewrite(b, &walk, outputs, rule, context);
    walk_free(&walk);
}
