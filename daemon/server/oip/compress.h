/* compress.h: gzip and deflate, over whole blobs.
 *
 * Thread: any. The work is long, so only a small blob may be given on the loop.
 */
#pragma once

#include "server/oip/blob.h"

/* Deflate cannot shrink anything by more. */
#define MAX_EXPANSION 1032

enum encoding {
    ENCODING_IDENTITY,
    ENCODING_GZIP,
    ENCODING_DEFLATE,
    ENCODING_COUNT,
};

/* As HTTP and gRPC spell them. */
extern const char *const encoding_names[ENCODING_COUNT];

gpud_status encoding_parse(const char *name, enum encoding *encoding, gpud_error *err);

/* Both replace the blob's contents, and keep to its limit. */
gpud_status blob_expand(struct blob *blob, enum encoding encoding, gpud_error *err);
gpud_status blob_compress(struct blob *blob, enum encoding encoding, gpud_error *err);
