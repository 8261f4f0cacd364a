/* place.h: gives each arena buffer an offset, so that those alive at the same time never overlap.
 */
#pragma once

#include "ir/step.h"

/* Also marks the kernels that may run with the one before. False if out of memory. */
bool place(struct program *program);
