/* infinities.h: recognises the selects of nan_to_num() that cannot apply to a softmax. */
#pragma once

#include "ir/value.h"

/* Does the condition hold only where a softmax is infinite, which it never is? */
bool tests_softmax_for_infinity(const struct value *condition);
