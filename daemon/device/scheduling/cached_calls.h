/* cached_calls.h: looks a small call's rows up in its model's result cache, before it joins a
 * batch.
 *
 * Hashing, comparing and copying large rows would hold the device thread up, so helpers do it. The
 * rows that are missing are then computed from the cache's copies, which no client can change.
 *
 * Thread: the device thread.
 */
#pragma once

#include "device/memory/result_cache.h"

/* A larger call is looked up a batch at a time, in its turn. */
#define MAX_LOOKED_UP_UNITS 64

struct request;
struct runner;

/* A part of a request. */
struct lookup {
    bool has_entries, has_all_values;
    struct result_pin pin;
    struct result_entry *entries[MAX_LOOKED_UP_UNITS]; /* NULL for a row that did not fit. */
};

enum lookup_outcome {
    LOOKUP_MISSED,
    LOOKUP_ANSWERED, /* The request has its outputs. */
    LOOKUP_STARTED,  /* It counts as one of its copies, after which it is scheduled again. */
};

/* For a placed request whose model has a cache. */
enum lookup_outcome cached_call_look_up(struct request *request);

/* Once a run of the request has ended. */
void cached_call_release(struct request *request);

/* Not if it has device tensors, or wants a sampled output. */
bool request_may_use_cache(const struct request *request);

/* Where the caller has a unit's part of an input. Only for a request that has entries. */
const char *request_unit_input(const struct request *request, size_t port, int64_t unit);

/* The bytes of an output that the cache keeps, and those of all. */
size_t cached_output_bytes(const struct runner *runner, size_t port);
size_t cached_value_bytes(const struct runner *runner);
