/* edges.h: finds where a model departs from what its probes show.
 *
 * No probe has a count of 0 or 1, since lowering drops much of the work on such an axis. So the
 * model is lowered at those *edges* too, and at any other count below the least that was probed,
 * and the shapes of its nodes are compared with the probes'. Slices and strides can combine into
 * sizes that only pass for a formula, so a model that is quick to lower is tried at many more.
 */
#pragma once

#include "compiler/lengths/probing.h"

/* Gives the template the sizes that it lacks: the elements of its tables, and the sizes of results
 * of which only the shapes are used. */
void edges_add_noted_sizes(const struct probing *p);

/* A bit for each small value of a count at which the probes' template is not right. `unprobed` has
 * a bit for each further value to try. Adds the nodes that depart from it to `suspects`. */
uint32_t edges_check(struct lowering_request request, const struct probing *p, size_t count,
                     uint32_t unprobed, struct deferrals *suspects);

/* Lowers the model as asked, and compares its shapes and branches with the template's. With
 * `may_fail`, it is also right if it cannot be lowered. Adds to `suspects` likewise. */
bool edges_is_right(struct lowering_request request, const struct probing *p, bool may_fail,
                    struct deferrals *suspects);

/* How many lowerings a survey of the sizes may take. */
int64_t edges_affordable(const struct probing *p);

/* Does each unmatched probe have the template's fixed sizes, or a count at which calls fail anyway?
 * `wrong_at` has what edges_check() gave for each count. Adds to `suspects` likewise. */
bool edges_explain_unmatched(struct lowering_request request, const struct probing *p,
                             const uint32_t *wrong_at, struct deferrals *suspects);

/* Is the template right at the larger values that are tried? Adds to `suspects` likewise. */
bool edges_hold_beyond(struct lowering_request request, const struct probing *p, size_t count,
                       struct deferrals *suspects);

/* Adds the node at which a lowering failed, if its inputs could be made to agree. Returns whether
 * that is news. */
bool edges_add_misfit(const struct lowering *l, struct deferrals *suspects);

/* For a model that got no template: adds the first node whose branch changes, or whose result
 * grows, as the counts shrink. */
void edges_find_obstacle(struct lowering_request request, const struct lowering *bound,
                         struct deferrals *suspects);

/* For a size that no formula gives: adds the first node that has it. */
void edges_find_source(const struct probing *p, int size, struct deferrals *suspects);
