/* fold.h: evaluates, while lowering, the values that decide shapes and branches.
 *
 * Such a value may come from constants, weights and small inputs. The plan is then keyed by those
 * inputs' values. Errors are left in the builder.
 */
#pragma once

#include "ir/builder.h"

/* Is the value made of constants and small integer or bool inputs alone? Then a branch on it can
 * be decided now. Evaluates nothing. */
bool fold_is_decidable(struct builder *b, struct value *v);

/* The value's elements, or NULL on failure. Fails if any of them counts rows. */
const void *fold_data(struct builder *b, struct value *v);

/* Up to `capacity` elements of any type, as integers. Returns how many, or 0 on failure.
 * fold_ints() fails if one counts rows. fold_sizes() lets those through, to be used in a shape. */
int fold_ints(struct builder *b, struct value *v, int64_t *out, int capacity);
int fold_sizes(struct builder *b, struct value *v, int64_t *out, int capacity);

/* Computes a value that depends on no input into `host`, and keeps nothing. */
void fold_into(struct builder *b, struct value *v, void *host);

/* Evaluates what the outputs need that is made from the row count, so that the sizes of other axes
 * come apart from it; and the scalars that are made of literals. */
void fold_loose_ends(struct builder *b, struct value *const *outputs, size_t count);

/* Takes some bytes of a value, which start at `offset` in it. */
typedef gpud_status fold_sink(void *context, size_t offset, const void *data, size_t bytes,
                              gpud_error *err);

/* As fold_into(), but a large value goes to the sink in pieces, and is never held whole. */
gpud_status fold_in_pieces(struct builder *b, struct value *v, fold_sink *sink, void *context,
                           gpud_error *err);
