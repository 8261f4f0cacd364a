/* device_operands.h: a request's inputs and outputs that lie in its client's device tensors.
 *
 * A batch reads and writes one where it lies, whichever requests share that batch. Only one whose
 * units are interleaved, or that is not aligned for its type, goes through a bounce buffer on the
 * host.
 *
 * State that is carried from call to call is two tensors for each value: a request reads one and
 * writes the other, and its origin swaps them only if it succeeds.
 *
 * Thread: the device thread. A function that returns false has left its failure in
 * the request. */
#pragma once

#include "device/scheduling/request.h"
#include "ir/plan.h"

#define MAX_BOUNCE_BYTES GIB /* For each connection. */

/* Finds the tensors, and keeps them until device_operands_drop(). */
bool device_operands_hold(struct request *request);
void device_operands_drop(struct request *request);

/* Once the outputs have sizes: gives each one's span an address on the device, or a
 * bounce buffer. */
bool device_operands_place(struct request *request, const struct plan *plan);

/* After that: adds to the request's `copies` for each blank tensor that must first be zeroed. */
bool device_operands_await_zeros(struct request *request);

/* Undoes both, for a request that moves to another plan. */
void device_operands_unplace(struct request *request);

/* These start to fill the inputs' bounce buffers or, only once, to empty the outputs'. They add to
 * the request's `copies`, and request_copied() is called as each ends. */
void device_operands_fetch(struct request *request);
void device_operands_store(struct request *request);
