/* cached_calls.h: answers a small call from its model's result cache, so that it joins no batch.
 *
 * A call from a lane brings its rows' hashes, so one that misses is queued at once. Helpers compare
 * large rows with their entries, and hash those that came without hashes.
 *
 * Thread: the device thread, unless a function says otherwise.
 */
#pragma once

#include "device/memory/result_cache.h"
#include "proto/lane.h"

struct request;
struct runner;

/* A part of a request. Its origin may set `hashes`. */
struct lookup {
    struct row_hashes hashes;

    /* Each unit has its hash, and lies in the request as it would in a batch. A call of which this
     * is not true is looked up a batch at a time, in its turn. */
    bool is_hashed;

    bool is_compared, is_answered;
    struct result_pin pin;
    const struct result_entry *entries[MAX_HASHED_ROWS];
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

/* Where the caller has a unit's part of each input. Only if the request is_hashed. Thread: any. */
void request_row(const struct request *request, int64_t unit, const char **parts);

/* These take a row as its parts. Thread: any. */
uint64_t cached_row_hash(const struct runner *runner, const char *const *parts);
bool cached_row_matches(const struct runner *runner, const char *const *parts,
                        const struct result_entry *entry);

/* The bytes that an entry keeps of all of a row's inputs, hidden ones too, and of one output. */
size_t cached_input_bytes(const struct runner *runner);
size_t cached_output_bytes(const struct runner *runner, size_t port);
