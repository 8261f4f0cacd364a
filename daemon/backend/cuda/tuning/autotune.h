/* autotune.h: times one node's candidates on one bucket, and checks the best of them.
 *
 * Thread: the loader that holds the library context.
 */
#pragma once

#include "backend/cuda/tuning/candidates.h"

/* The candidates' kernels must be loaded, and the node's children chosen if they are a candidate.
 * It sets the choice's library, and its winners unless no candidate is right. `node_key` names the
 * node in the cache for batches of any size. */
gpud_status autotune(const struct preparation *p, const struct bucket *bucket,
                     const struct node *node, const struct candidates *candidates,
                     struct digest node_key, struct choice *choice, gpud_error *err);
