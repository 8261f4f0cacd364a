/* columns.h: keeps the extra columns of a padded product through the work that follows it.
 *
 * A value is *cut* if it is the first columns of a wider one, whose other columns are unspecified.
 * Work on the wider value goes in whole packets, and the next product needs no padded copy.
 */
#pragma once

#include "ir/graph.h"

/* The wider value that x is cut from, or NULL. */
struct value *columns_uncut(const struct value *x);

/* x with `width` columns. The extra ones are unspecified, but finite if the type is a half type. */
struct value *columns_widen(struct builder *b, struct value *x, int64_t width);

/* x with `width` columns, of which the extra ones are zeros. */
struct value *columns_zero_extend(struct builder *b, struct value *x, int64_t width);

/* Can the value's work be done on wider operands? */
bool columns_can_widen(const struct value *v);

/* For such a value: `old` on the wider values that its operands are cut from, and then cut. NULL if
 * none is cut. */
struct value *columns_sink_cut(struct builder *b, const struct value *old, struct value **operands);
