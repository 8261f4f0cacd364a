/* suggest.h: finds the valid name that is nearest to a mistyped one.
 *
 * Set `typed`, offer each valid name, then read `best`.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct suggestion {
    const char *typed;
    const char *best; /* NULL until a name is offered. Borrowed. */
    size_t distance;  /* Edits between the two, ignoring case. */
};

void suggestion_offer(struct suggestion *s, const char *name);

/* Is `best` near enough to be what was meant? */
bool suggestion_is_close(const struct suggestion *s);
