/* joint_edges.h: finds where a model departs from its plan while several counts are small at once.
 *
 * The first three of two joined lists are three in every probe, and at the edges of either list.
 * So the model is lowered with all its counts at their least, and then at other small values, and
 * its shapes are compared with the formulas that the plan was written with.
 */
#pragma once

#include "compiler/lengths/probing.h"

/* Call it once the template is written out. Adds the limits that keep calls from those places to
 * the masking's formulas, and the nodes that depart to `suspects`. Returns false if there are too
 * many such places. */
bool joint_edges_check(struct lowering_request request, const struct probing *p,
                       struct deferrals *suspects);
