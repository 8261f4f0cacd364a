/* rules.h: how each primitive keeps padding from showing. */
#pragma once

#include "compiler/lengths/layout.h"

/* Writes a node at the capacity. `x` has copies of its operands, which the rule may change. */
struct padded mask_primitive(struct masking *m, int node, struct padded *x);
