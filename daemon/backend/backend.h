/* backend.h: what a device must do to run plans.
 *
 * Each operation names the thread that may call it. "Loader" operations may block, and several
 * threads may be in them at once. Device-thread operations on a GPU never wait for it.
 *
 * GPUD_UNAVAILABLE from any operation means that the device is lost to this process for good.
 */
#pragma once

#include "ir/plan.h"
#include "ir/watch.h"

#define MAX_STREAMS 4

/* What the compiler needs to know about a backend. */
struct target {
    enum precision precision;
    bool tensor_cores;  /* Products want their widths padded to 16 bytes. */
    double batch_flops; /* About the most work that one batch should hold. */

    /* Bit d is set if the backend runs every REGION_ATTENTION on type d, with heads up to this
     * size, as one kernel. Its scores then get no memory. */
    unsigned attention_dtypes;
    int64_t max_head_bytes;

    /* Unless 0, it has a kernel for a REGION_WIDE_ROWS, which this many rows keep busy. */
    int64_t wide_rows;

    bool pads_evenly; /* It has no fast convolution that pads one side more than the other. */

    /* A weight may lie anywhere in host memory, and a matrix either way round. */
    bool reads_host;

    bool reports_overflow; /* A plan in fp16 gets an overflow_fault, so its caller must be able to
                              answer otherwise. */

    /* Padding is zeroed wherever it may cease to be finite, as in x / norm(x), which would pass for
     * an overflow. That takes more masks than right answers do. */
    bool zeroes_padding;

    /* Copied to the plan, whose results must then have the same bits for a unit in any batch, at
     * any place in it, and in any run on this kind of device. So the backend keeps one algorithm
     * for all batch sizes, does not choose it by timing, and adds in a fixed order. */
    bool reproducible;

    const struct compile_watch *watch; /* May be NULL. It lasts as long as the plan's graph. */

    int growth; /* Each step makes the guessed bounds of sizes that come from data 4
                 * times larger. */

    /* May be NULL. It is given the graph as text after each pass, for `inspect`. */
    void (*trace)(void *context, const char *pass, const char *graph);
    void *trace_context;
};

/* Runs `work(argument)` on the device thread, and returns when it has. */
struct device_call {
    void (*run)(void *self, void (*work)(void *argument), void *argument);
    void *self;

    /* May be NULL. With true, it returns once no batch is in flight, and none starts until it is
     * called with false, which should be soon. One thread at a time. */
    void (*hold_batches)(void *self, bool holds);
};

/* The device memory that the device thread lends to an executable, aligned to ARENA_ALIGNMENT. */
struct binding {
    void *const *weights;      /* One for each of the plan's, already uploaded. */
    void *arenas[MAX_STREAMS]; /* arena_bytes() each. Other plans use them between batches. */

    /* Only while prepare() or profile() runs, for trying kernels. */
    void *scratch; /* scratch_bytes(). If it is NULL, a trial fails as GPUD_NO_MEMORY. */
    struct device_call on_device;
    const struct compile_watch *watch; /* May be NULL. */
};

/* Memory for one batch: addresses from pin() or allocate(), aligned to LAUNCH_ALIGNMENT. The arrays
 * of addresses need only last for the call; what they point to, until poll() says done. */
struct launch {
    int64_t units; /* From 1 to the plan's max_units. */
    void *const *inputs;
    void *const *outputs;
    uint32_t *faults; /* max_units of them, the first `units` zeroed. Unused without plan faults. */
    uint64_t seed;    /* Different for every batch. */

    /* NULL, or for each input or output either NULL or a table with an entry for each unit. An
     * entry that is not NULL is where that unit's part really lies: an address from allocate() or
     * pin(), aligned for the type. The port's address above, which must then be writable, serves
     * the other units and may be overwritten. A unit with a fault leaves its own outputs as they
     * were; for that, `faults` must be zeroed even without plan faults. The tables are in pinned
     * memory whose address is the same for the host. */
    void *const *const *unit_inputs, *const *const *unit_outputs;

    /* NULL, or a seed for each unit, in memory like the tables'. It replaces `seed`, and each unit
     * draws what it would as unit 0 of a batch with that seed, whatever its place in this one. */
    const uint64_t *unit_seeds;

    /* Only for a plan that is_mixed: the addresses of all of the first unit's weights, then those
     * of the second, and so on, in memory like the tables'. The binding's weights serve
     * no batch. */
    void *const *unit_weights;

    /* When loops give up: see `struct loop`. On clock_now_ns()'s clock; 0 for never. */
    uint64_t deadline_ns;
};

#define LAUNCH_ALIGNMENT 16

/* Fields that a backend cannot know are -1. */
struct device_readings {
    double memory_used_bytes, memory_total_bytes;
    double utilization_ratio, power_watts, temperature_celsius;
};

/* The time of some neighbouring steps that run as one. */
struct step_time {
    const struct step *steps;
    size_t step_count; /* With the bodies' steps. */
    int64_t units;     /* Of the batch that was timed, which may be more than were asked for. */
    int64_t runs;      /* In one batch: more than 1 inside a loop. */
    const char *kernel;
    double us; /* Of one run. */
};

struct profile_sink {
    void (*add)(void *self, const struct step_time *time);
    void *self;
};

struct backend;
struct executable;

struct backend_ops {
    /* Device thread: the pool's slabs, aligned to ARENA_ALIGNMENT. Freeing may wait for the GPU. */
    gpud_status (*allocate)(struct backend *self, size_t bytes, void **memory, gpud_error *err);
    void (*release)(struct backend *self, void *memory);

    /* Loader: lets the device use page-aligned host memory, at `*address`. */
    gpud_status (*pin)(struct backend *self, void *host, size_t bytes, void **address,
                       gpud_error *err);
    void (*unpin)(struct backend *self, void *host);

    /* Loader: each returns once the bytes are in place, and holds up no batch. `host` need not be
     * pinned. */
    gpud_status (*upload)(struct backend *self, void *memory, const void *host, size_t bytes,
                          gpud_error *err);
    gpud_status (*download)(struct backend *self, void *host, const void *memory, size_t bytes,
                            gpud_error *err);
    gpud_status (*zero)(struct backend *self, void *memory, size_t bytes, gpud_error *err);

    /* Any thread: what one stream needs to run the plan's largest batch. */
    size_t (*arena_bytes)(const struct backend *self, const struct plan *plan);

    /* Any thread: what prepare() and profile() need. May be NULL, for arena_bytes(). */
    size_t (*scratch_bytes)(const struct backend *self, const struct plan *plan);

    /* Loader: compiles kernels and captures graphs. The plan and the lent memory outlive the
     * executable, which is destroyed only while no batch of it is in flight. */
    gpud_status (*prepare)(struct backend *self, const struct plan *plan,
                           const struct binding *binding, struct executable **out, gpud_error *err);
    void (*destroy)(struct backend *self, struct executable *executable);

    /* Loader: the quick tier. Both may be NULL. The first says whether prepare() would have to
     * compile or tune. The second is like prepare(), but takes milliseconds and no scratch memory,
     * and its executable is slow. It may decline a plan. */
    bool (*is_slow_to_prepare)(struct backend *self, const struct plan *plan);
    gpud_status (*prepare_quick)(struct backend *self, const struct plan *plan,
                                 const struct binding *binding, struct executable **out,
                                 gpud_error *err);

    /* Loader: times each step of a batch alone, on made-up data, while the executable may go on
     * serving. Only the binding's `scratch` and `on_device` are used. */
    gpud_status (*profile)(struct backend *self, struct executable *executable, int64_t units,
                           const struct binding *binding, const struct profile_sink *sink,
                           gpud_error *err);

    /* Device thread: starts a batch on an idle stream. The CPU backend also finishes it. */
    gpud_status (*launch)(struct backend *self, struct executable *executable, int stream,
                          const struct launch *launch, gpud_error *err);

    /* Device thread: has the stream's batch ended? Cheap enough to spin on. Any failure here means
     * that the device is lost. */
    gpud_status (*poll)(struct backend *self, int stream, bool *done, gpud_error *err);

    /* Device thread: these three may be NULL. The first puts a batch behind the one that the stream
     * runs, so that the cost of its launch is paid before its inputs are there. It has no tables
     * of addresses. It returns false if it declines. The batch then waits at a gate, and touches no
     * input, output or fault.
     *
     * Once the one before has ended, the second must open the gate or withdraw the batch. Either
     * way it becomes the stream's batch, which poll() follows. A withdrawn one may still use the
     * executable, and launch() need not wait for its end.
     *
     * A batch withdraws by itself after `gate_wait_ns`, since freeing memory waits for it.
     * The third says whether the one that has just ended did so. */
    bool (*launch_ahead)(struct backend *self, struct executable *executable, int stream,
                         const struct launch *launch);
    void (*decide_gate)(struct backend *self, int stream, bool opens);
    bool (*missed_gate)(struct backend *self, int stream);

    /* Any thread, and it does not call the device: has an operation found it lost? May be NULL. */
    bool (*is_lost)(const struct backend *self);

    /* Any thread but the loop and the device thread: it may block for milliseconds. */
    void (*read_device)(struct backend *self, struct device_readings *readings);

    /* Device thread, last of all. */
    void (*close)(struct backend *self);
};

struct backend {
    const struct backend_ops *ops;
    char kind[8];   /* "cpu" or "cuda". */
    char name[128]; /* Such as "NVIDIA H100 80GB HBM3". */
    int streams;    /* How many batches may be in flight: 1 to MAX_STREAMS. */
    size_t memory_bytes;
    struct target target;
    double peak_flops,
        peak_bytes_per_s;  /* By the data sheet, at the target's precision. 0 if unknown. */
    uint64_t gate_wait_ns; /* See launch_ahead(). */
    bool launch_blocks;    /* launch() returns only when the batch has ended. */
};

static inline size_t backend_scratch_bytes(const struct backend *self, const struct plan *plan)
{
    return (self->ops->scratch_bytes ? self->ops->scratch_bytes : self->ops->arena_bytes)(self,
                                                                                          plan);
}

struct backend_options {
    const char *device; /* "auto", "cpu", "cuda", "cuda:N" or "cuda:UUID". */
    enum precision precision;
    const char *cache_dir; /* For compiled kernels and tuning; made if missing. NULL: no cache. */
};

/* Device thread. With "auto", a warning in the log says why the GPU is not used, if it is not. */
gpud_status backend_open(const struct backend_options *options, struct backend **out,
                         gpud_error *err);
