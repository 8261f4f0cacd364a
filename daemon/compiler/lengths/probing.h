/* probing.h: collects the lowerings that a template is made from. */
#pragma once

#include "compiler/lengths/template.h"

struct probing {
    struct lowering probes[MAX_PROBES];
    int count;
    struct size_template *t;       /* Of all the probes, once there are two. */
    const struct masking *masking; /* While the template is written out, for counts. */
    gpud_error refusal;            /* Why the last probe was not taken. */
    uint32_t unmatched; /* A bit for each probe of counts that lowered, but to another graph. */
    bool counts_differ; /* A probe had more or fewer counts than the first. */

    /* Those of the latest probe, if it could be lowered, even if it did not match. */
    bool has_branches;
    struct digest branches, trends;
};

/* Lowers the model, and keeps the result if it matches the probes so far. */
bool probing_add(struct probing *p, const struct lowering_request *request);

/* The size that each probe gave to a count. */
void probing_sizes_of_count(const struct probing *p, size_t count, int64_t at[MAX_PROBES]);

/* Frees the probes after the first, and gives that one the template. */
void probing_finish(struct probing *p);
