/* card.h: a pool on a backend that only counts its slabs. */
#pragma once

#include "device/memory/pool.h"
#include "tests/unit/unit.h"

/* Its addresses lead nowhere, so the pool would crash if it touched its memory. */
struct card {
    struct backend backend;
    size_t largest_bytes; /* That it can allocate at once. */
    uintptr_t next;
    int slabs;
    struct stats stats;
    struct pool pool;
};

/* An eighth of the limit is the reserve. */
void open_card(struct card *card, size_t limit_bytes);

void expect_all_returned(struct card *card);
