/* decoder.h: decodes protobuf messages within a budget, and lets large fields outlive them.
 *
 * Thread: one at a time. Freeing gives nothing back to the budget, so it bounds time as well.
 */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

#include "common/error.h"

/* Start from zeros, and set the budget. */
struct decoder {
    size_t budget_bytes;
    gpud_status refusal; /* Why an allocation failed. */
    struct decoded_block *kept;
};

/* `*out` is a message of the descriptor's type. It does not point into `bytes`. */
gpud_status decoder_unpack(struct decoder *d, const ProtobufCMessageDescriptor *descriptor,
                           ProtobufCBinaryData bytes, void **out, gpud_error *err);

/* Memory for a field of a message, which is then freed with it. NULL if it does not fit. */
void *decoder_alloc(struct decoder *d, size_t bytes);

/* Frees a message, except for the fields that were kept. Accepts NULL. */
void decoder_release(struct decoder *d, void *message);

/* Makes a message's bytes or repeated field last until decoder_free(), and returns it. It is
 * aligned for any type. Accepts NULL, and a field that is kept already. */
void *decoder_keep(struct decoder *d, void *field);

void decoder_free(struct decoder *d);
