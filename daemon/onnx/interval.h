/* interval.h: the least and the greatest number that a value's formula allows. */
#pragma once

#include "ir/builder.h"

/* Either end may be infinite. NaNs and overflows are ignored, so it may only size a plan whose
 * calls are checked. */
struct interval {
    double low, high;
};

struct interval interval_of(struct builder *b, struct value *v);
