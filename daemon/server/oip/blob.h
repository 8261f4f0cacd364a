/* blob.h: bytes that grow, and the budgets that bound them.
 *
 * Thread: any for a budget; one at a time for a blob.
 * Ownership: a budget outlives its blobs.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/error.h"

/* Anything up to this size may go a quarter over a budget, so large requests cannot shut small ones
 * out. */
#define SMALL_BYTES (256 * KIB)

struct budget {
    struct budget *parent; /* Is charged too. May be NULL. */
    const char *user;      /* Such as "this connection". */
    size_t limit_bytes;
    atomic_size_t used_bytes;
};

/* Charges for something that grows from one size to another, or fails with GPUD_BUSY. */
gpud_status budget_take(struct budget *budget, size_t from_bytes, size_t to_bytes, gpud_error *err);
void budget_give(struct budget *budget, size_t bytes);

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
