/* numbering.h: sees through indices that only number an axis, as in x[arange(len(x)), i].
 *
 * Exporters spell this as an index into all the rows, which would hide that each row reads only
 * itself. The attention masks of most transformers are made this way.
 */
#pragma once

#include "ir/builder.h"

/* For the tuples along the last axis of `*indices`, which index x from axis `first`: drops each
 * leading component that is the tuple's own position. Returns `first` plus how many it dropped,
 * which have become batch axes. */
int numbering_peel_tuples(struct builder *b, const struct value *x, struct value **indices,
                          int first);

/* If `indices` into an axis of `size` are position * width + offset, for the position on their
 * first axis and offsets that are surely in [0, width): returns the offsets. Otherwise NULL. */
struct value *numbering_peel_flat(struct builder *b, struct value *indices, int64_t size);
