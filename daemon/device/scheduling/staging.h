/* staging.h: moves a batch between its requests and its stream's pinned staging.
 *
 * A port of a batch that is one request is used where it lies, if the device can reach it there.
 * Otherwise units in host memory are copied, and units on the device are named in a table.
 *
 * Thread: the device thread.
 */
#pragma once

#include "device/plans/runner.h"
#include "device/state.h"

static inline struct request *piece_request(const struct piece *piece)
{
    return CONTAINER_OF(piece->job, struct request, job);
}

static inline struct runner *share_runner(const struct share *share)
{
    return piece_request(share->pieces)->runner;
}

/* Where a unit of a mixed batch has the addresses of its weights. */
static inline void **staged_weights(const struct stream *stream, int64_t unit)
{
    return (void **)(stream->staging.host + stream->runner->unit_weights_offset) +
           (size_t)unit * stream->runner->plan->weight_count;
}

/* `seed` is for the requests that have none of their own. Large copies are left on the stream's
 * list. */
void staging_fill(struct stream *stream, uint64_t seed, struct staged_launch *out);

/* Once the batch has ended: gives each request its outputs, or its fault. Large copies are left on
 * the list too. */
void staging_empty(struct stream *stream);
