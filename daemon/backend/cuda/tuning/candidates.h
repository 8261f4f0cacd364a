/* candidates.h: which of a node's candidates are worth trying on a batch. */
#pragma once

#include "backend/cuda/tuning/choice.h"

#define MAX_CANDIDATES 48

struct candidates {
    int count;
    struct candidate list[MAX_CANDIDATES]; /* In order of preference. */
    bool is_timed; /* Otherwise the first that runs and is right is taken. */
};

struct candidates candidates_of(const struct executable *e, const struct node *node, int64_t units);
bool candidates_have_library(const struct candidates *c);
