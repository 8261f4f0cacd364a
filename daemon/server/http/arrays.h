/* arrays.h: a tensor's elements as JSON.
 *
 * These bypass jansson, whose tree would take 40 bytes for each element, and which has neither
 * NaN nor the upper half of UINT64.
 *
 * Thread: any.
 */
#pragma once

#include "server/oip/blob.h"

/* The key of the object that stands in for an array. Its value is the array's offset. */
#define ARRAY_OFFSET_KEY "gpud.offset"

/* Copies a request's JSON to `outline`, with a stand-in for each tensor's "data" array. */
gpud_status arrays_set_aside(const char *json, size_t bytes, struct blob *outline, gpud_error *err);

/* Reads the array that starts at `json`, flat or nested, which must have `count` elements. With
 * GPUD_NO_DTYPE they are strings, and become their int64 codes. */
gpud_status array_read(const char *json, const char *end, gpud_dtype dtype, void *elements,
                       size_t count, gpud_error *err);

/* Appends a flat array. A float gets the digits that it takes to be read back exactly. */
gpud_status array_write(struct blob *out, gpud_dtype dtype, const void *elements, size_t count,
                        gpud_error *err);
