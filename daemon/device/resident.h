/* resident.h: a request's inputs and outputs that lie in its client's device tensors.
 *
 * A batch uses one where it lies if that is how the batch wants it: aligned, with its units one
 * after another. Any other goes through a mirror in host memory.
 *
 * Thread: the device thread. A function that returns false has left its failure in the request.
 */
#pragma once

#include "device/request.h"
#include "ir/plan.h"

#define MAX_MIRROR_BYTES GIB /* For each connection. */

/* Finds the tensors, and keeps them until residents_drop(). */
bool residents_hold(struct request *request);
void residents_drop(struct request *request);

/* Once the outputs have sizes: gives each one's span an address on the device, or a mirror. */
bool residents_place(struct request *request, const struct plan *plan);

/* These start to fill the inputs' mirrors or, only once, to empty the outputs'. They add to the
 * request's `copies`, and request_copied() is called as each ends. */
void residents_fetch(struct request *request);
void residents_store(struct request *request);
