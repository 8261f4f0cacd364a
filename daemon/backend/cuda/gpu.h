/* gpu.h: the CUDA backend's own state, and the operations that its files implement. */
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdalign.h>

#include "backend/backend.h"
#include "backend/cuda/shared_cache.h"
#include "backend/cuda/source/schedule.h"
#include "backend/cuda/switches.h"

/* What cuBLASLt and cuDNN may use, on each stream. */
#define WORKSPACE_BYTES (32 * MIB)

/* Library contexts are kept apart by use, or in time every one would get handles, and
 * their memory. */
enum library_context_use {
    FOR_COPIES,
    FOR_GRAPHS,
    LIBRARY_CONTEXT_USES,
};

/* What a stream's kernels and the host tell each other, in pinned memory. Each polls one line. */
struct stream_signals {
    alignas(128) unsigned done; /* A batch's last kernel sets it to its sequence number. */
    alignas(128) struct gate gate;
};

/* Device thread only. */
struct gpu_stream {
    cudaStream_t handle;
    struct stream_memory *memory; /* On the device. */
    struct stream_signals *signals;
    unsigned sequence;     /* Of its batch. One that waits at the gate has the next. */
    uint64_t gate_number;  /* Of the last batch that was let through the gate or withdrawn. */
    uint64_t gate_numbers; /* How many are used up, also by launches that failed halfway. */
    unsigned polls;
    uint64_t checked_ns;
};

/* A batch that has given up at the gate may have ended too. */
static inline bool stream_is_done(const struct gpu_stream *s)
{
    return (int)(__atomic_load_n(&s->signals->done, __ATOMIC_ACQUIRE) - s->sequence) >= 0;
}

struct gpu {
    struct backend backend;
    int ordinal, arch;
    struct switches switches;
    struct gpu_traits traits;
    struct cache *cache;
    struct shared_cache kernels, choices;
    struct gpu_stream streams[MAX_STREAMS];
    struct monitor *monitor;
    struct quick_tier *quick_tier;

    pthread_mutex_t idle_lock, timing_lock;
    struct library_context *idle_contexts[LIBRARY_CONTEXT_USES];
};

static inline struct gpu *gpu_of(struct backend *backend)
{
    return CONTAINER_OF(backend, struct gpu, backend);
}

/* Turns a CUDA error into a status that says what was being done. */
gpud_status cuda_check(cudaError_t error, const char *doing, gpud_error *err);

/* Likewise for the result of waiting for work, where any failure means that the device is lost. */
gpud_status cuda_check_wait(cudaError_t error, const char *doing, gpud_error *err);

/* Refuses a GPU that is too old for gpud, or for products in bfloat16. */
gpud_status gpu_check_age(const struct gpu *gpu, bool with_bfloat16, gpud_error *err);

/* executable.c */
size_t gpu_arena_bytes(const struct backend *self, const struct plan *plan);
size_t gpu_scratch_bytes(const struct backend *self, const struct plan *plan);
gpud_status gpu_prepare(struct backend *self, const struct plan *plan,
                        const struct binding *binding, struct executable **out, gpud_error *err);
gpud_status gpu_prepare_quick(struct backend *self, const struct plan *plan,
                              const struct binding *binding, struct executable **out,
                              gpud_error *err);
void gpu_destroy(struct backend *self, struct executable *e);

/* tuning/profile.c */
gpud_status gpu_profile(struct backend *self, struct executable *e, int64_t units,
                        const struct binding *binding, const struct profile_sink *sink,
                        gpud_error *err);

/* launch.c */
gpud_status gpu_launch(struct backend *self, struct executable *e, int stream,
                       const struct launch *launch, gpud_error *err);
bool gpu_launch_ahead(struct backend *self, struct executable *e, int stream,
                      const struct launch *launch);
void gpu_decide_gate(struct backend *self, int stream, bool opens);
bool gpu_missed_gate(struct backend *self, int stream);
gpud_status gpu_poll(struct backend *self, int stream, bool *done, gpud_error *err);
