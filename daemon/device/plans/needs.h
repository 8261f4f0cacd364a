/* needs.h: what a call needs of its plan, besides room for its shapes. A call whose run shows that
 * it needs more is run again. */
#pragma once

#include <stdbool.h>

struct plan_needs {
    int growth;          /* As in struct target. */
    bool range;          /* That of fp32, since a value has left that of fp16. */
    bool zeroed_padding; /* The target's `zeroes_padding`, if the plan has any padding. */
};

static inline bool plan_needs_equal(struct plan_needs a, struct plan_needs b)
{
    return a.growth == b.growth && a.range == b.range && a.zeroed_padding == b.zeroed_padding;
}
