/* attention.h: finds the steps that together are an attention, for a backend to run as one. */
#pragma once

#include "common/region.h"
#include "ir/step.h"

/* Before place(). False if out of memory. */
bool find_attentions(struct program *program, struct region *memory);
