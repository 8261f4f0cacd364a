/* infinities.h: recognises the selects that replace infinities, as nan_to_num() does. */
#pragma once

#include "ir/value.h"

/* A value that is infinite wherever the condition holds, or NULL. */
const struct value *tested_for_infinity(const struct value *condition);

/* Is it a softmax, whose NaN may have been replaced? That is never infinite. Accepts NULL. */
bool is_softmax(const struct value *v);
