/* joint_edges.h: finds where a model departs from its plan while several counts are small at once.
 *
 * The first three of two joined lists are three in every probe, and at the edges of either list.
 * So the model is lowered with all its counts at their least, and then at other small values, and
 * its shapes are compared with the formulas that the plan was written with.
 */
#pragma once

#include "compiler/lengths/probing.h"

#define MAX_MISSED_POINTS 4

/* Points between the probes at which a formula was wrong. No limit can keep calls from all that are
 * like them, so they must become probes. */
struct missed_points {
    int64_t sizes[MAX_MISSED_POINTS][MAX_COUNTS];
    int count;
};

/* Call it once the template is written out. Adds the limits that keep calls from those places to
 * the masking's formulas, and the nodes that depart to `suspects`. Returns false if there are too
 * many limits, or at a point between the probes, which it adds to `missed` if there is room. */
bool joint_edges_check(struct lowering_request request, const struct probing *p,
                       struct deferrals *suspects, struct missed_points *missed);
