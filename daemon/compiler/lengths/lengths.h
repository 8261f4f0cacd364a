/* lengths.h: plans for a range of sizes.
 *
 * A *padded* plan is compiled at a capacity for each dynamic axis, and serves calls of smaller
 * sizes, padded. Operators know nothing of this:
 *
 * 1. The model is lowered at the capacity, and at a few other sizes, the *probes* (widen.c).
 * 2. Their graphs are matched into one *template*, in which the numbers that differ between the
 *    probes are run-time sizes, and the constants that differ are run-time tables (template.c).
 * 3. The template is written out at the capacity. The sizes and tables become hidden inputs, and
 *    whatever works along a padded axis first selects its identity there (rules.c, layout.c).
 * 4. The first call of each shape is lowered too, and *bound*: its graph must match the template,
 *    which gives the hidden inputs and the outputs' shapes (bind.c). That match is the proof that
 *    the plan computes what an exact one would, so the probes need only be good guesses.
 *
 * Sizes that depend on data (ir/counts.h) use steps 1 to 3, with each size computed from the counts
 * by the formula that fits all the probes (counts.c). Such a plan has exact input shapes. Where the
 * model departs from the formulas (edges.h, joint_edges.h), the node at fault is deferred, or else
 * the call fails (resolve.c).
 *
 * Thread: any. A template does not change once its plan is made.
 */
#pragma once

#include "compiler/passes.h"
#include "ir/counts.h"

/* Turns the lowering of a call into one that serves a range of sizes around the call's. Fails with
 * GPUD_UNSUPPORTED, naming the node, if the model needs exact plans. */
gpud_status lengths_widen(const struct lowering_request *request, struct lowering *call,
                          gpud_error *err);

/* Did the lowering end with counts, or fail only since one did not fit another size? */
bool lengths_has_counts(const struct lowering *l);

/* Masks a lowering that has counts, and adds the hidden output for them. */
gpud_status lengths_resolve_counts(const struct lowering_request *request, struct lowering *bound,
                                   gpud_error *err);

/* Accepts NULL. */
void template_free(struct size_template *t);
size_t template_bytes(const struct size_template *t);
