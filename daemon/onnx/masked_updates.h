/* masked_updates.h: lowers x[mask] = f(y[mask]), for an elementwise f, as where(mask, f(y), x).
 *
 * Exporters spell it with NonZero, GatherND and ScatterND. Those have sizes from data, which would
 * hide that the rows are independent and rule out padded plans. So the nodes in between are *lazy*:
 * they are lowered only if the ScatterND turns out to be something else.
 *
 * Thread: any.
 */
#pragma once

#include "onnx/graph.h"

/* Marks the lazy nodes of a sorted graph, all of whose operators gpud has. */
void masked_updates_mark(struct graph *graph);

/* The result of the node if it is such an update, and otherwise NULL. */
struct value *masked_update_lower(struct builder *b, const struct graph_node *n,
                                  struct model_lowering *lowering, struct value *taken);
