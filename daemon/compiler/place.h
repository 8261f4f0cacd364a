/* place.h: gives each arena buffer an offset, so that those alive at the same time
 * never overlap. */
#pragma once

#include "ir/step.h"

/* Also marks the steps that may run together. False if out of memory. */
bool place(struct program *program);
