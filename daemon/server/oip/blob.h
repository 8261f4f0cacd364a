/* blob.h: bytes that grow, within a budget.
 *
 * Thread: one at a time.
 * Ownership: a budget outlives its blobs.
 */
#pragma once

#include <stdbool.h>

#include "server/budget.h"

struct blob {
    struct budget *budget;
    size_t limit_bytes; /* To grow past it is GPUD_NO_MEMORY. */
    char *data;
    size_t bytes, capacity;
};

/* Makes room for `more` after its `bytes`. On success, `data` is not NULL. */
gpud_status blob_reserve(struct blob *blob, size_t more, gpud_error *err);
gpud_status blob_append(struct blob *blob, const void *data, size_t bytes, gpud_error *err);

/* Both leave it empty, and fit for more. */
struct blob blob_move(struct blob *blob);
void blob_free(struct blob *blob);
