/* budget.h: a bound on the host memory that some clients' requests hold. Thread: any. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"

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
