/* checks.h: makes sure that every check of a call's validity is computed.
 *
 * A value's shape may be right only if a check within that value holds. If only its shape is used,
 * no output needs the check. So ir_check() keeps a list, from which the missing ones
 * are added. */
#pragma once

#include "ir/builder.h"

struct listed_check {
    struct value *holds;
    const struct value *turn; /* Of the loop that it belongs to, or NULL. */
    const struct listed_check *earlier;
};

struct checks {
    const struct listed_check *last;

    /* If set, a loop carries whether its body's checks have held, and the last value of that takes
     * their place in the list. */
    bool leave_loops;
};

/* Adds a bool of one element to the list. */
void checks_add(struct builder *b, struct value *holds);

/* Removes those that belong to the loop of `turn`. Returns their conjunction, or NULL for none. */
struct value *checks_take(struct builder *b, const struct value *turn);

/* Makes the outputs depend on the checks that neither they nor the counts need. Returns false and
 * changes nothing if one of those is within a loop. The model must then be lowered again, with
 * `leave_loops`. */
bool checks_require(struct builder *b, struct value **outputs, size_t count);
