/* graph.h: the builder as passes see it: adding values unchecked, and walking them in order. */
#pragma once

#include "ir/builder.h"

/* Adds a value with the prim, dtype, shape, attr and operands of `sketch`, or returns its twin.
 * Only the shape's size is checked. An empty result becomes a constant. */
struct value *graph_add(struct builder *b, const struct value *sketch);

/* `model` again, over other operands of the same shapes. */
struct value *graph_copy(struct builder *b, const struct value *model, struct value **operands);

/* False, with an error in the builder, if it has failed already or if an operand is NULL. */
bool graph_can_add(struct builder *b, struct value *const *operands, size_t count);

/* Likewise, and also if `axis` is not one of x's. */
bool graph_has_axis(struct builder *b, struct value *x, int axis);

/* Forgets the error, so that a lowering can try another way. The values made before it stand. */
void builder_retract_error(struct builder *b);

/* The same, but only if the model is at fault. Returns whether the builder is now free
 * of errors. */
bool builder_retract_refusal(struct builder *b);

/* What functions return once the builder has failed. */
struct value *graph_failure(struct builder *b);

/* A number that differs at each call that adds a value, so that two values are not twins. */
int64_t graph_serial(const struct builder *b);

/* Forgets the elements that folding gave to the values made since graph_serial() was `serial`. A
 * lowering that is discarded could otherwise fold, by chance, what one probe of a count uses. */
void graph_forget_folds(struct builder *b, int64_t serial);

/* Where the turn of the innermost loop that is being written is kept. */
struct value **graph_open_loop(struct builder *b);

/* Of the attributes that the value's primitive uses. */
struct digest graph_attribute_digest(const struct value *v);

/* From now on, no size counts rows. */
void graph_end_symbolic(struct builder *b);

/* Values with operands before their users. values[v->position] is v until the next walk. */
struct walk {
    struct value **values;
    size_t count;
};

/* Everything that the roots need, not looking behind values for which `stop` is true. `stop` may
 * be NULL. Empty if the builder has failed. Free with walk_free(). */
struct walk graph_walk(struct builder *b, struct value *const *roots, size_t root_count,
                       bool (*stop)(const struct value *v));
void walk_free(struct walk *walk);

static inline bool value_is_known(const struct value *v)
{
    return v->data != NULL;
}

static inline bool value_is_fixed(const struct value *v)
{
    return !v->varies;
}
