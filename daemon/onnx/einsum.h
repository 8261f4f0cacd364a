/* einsum.h: NumPy's einsum(), as matrix products of the operands from left to right. */
#pragma once

#include "ir/builder.h"

/* There is at least one operand. Errors are left in the builder. */
struct value *einsum(struct builder *b, const char *equation, struct value *const *operands,
                     size_t count);
