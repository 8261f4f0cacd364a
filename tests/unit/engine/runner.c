#include "runner.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define GUARD_BYTES 256
#define GUARD 0xa5

struct run {
    struct backend *backend;
    const struct plan *plan;
    struct binding binding;
    struct executable *executable;
    char *memory; /* The device's: arena, scratch, weights. */
    void **weights;
    char *host, *pinned;
    size_t host_bytes, input_at[MAX_PORTS], output_at[MAX_PORTS], faults_at;
};

static void call_here(void *self, void (*work)(void *argument), void *argument)
{
    work(argument);
}

static gpud_status upload_weight(struct run *r, size_t index, gpud_error *err)
{
    size_t bytes = r->plan->weights[index].bytes;
    void *host = malloc(bytes);
    gpud_status status =
        host ? plan_compute_weight(r->plan, index, host, err) : error_no_memory(err);
    if (status == GPUD_OK)
        status = r->backend->ops->upload(r->backend, r->weights[index], host, bytes, err);
    free(host);
    return status;
}

/* Every float of the arena starts as NaN, so that a read of what nothing wrote shows. */
static gpud_status poison(struct run *r, size_t bytes, gpud_error *err)
{
    void *host = malloc(bytes);
    gpud_status status =
        host ? r->backend->ops->upload(r->backend, r->memory, memset(host, 0xff, bytes), bytes, err)
             : error_no_memory(err);
    free(host);
    return status;
}

static gpud_status prepare(struct run *r, gpud_error *err)
{
    const struct backend_ops *ops = r->backend->ops;
    size_t arena_bytes = align_up(ops->arena_bytes(r->backend, r->plan) + 1, ARENA_ALIGNMENT);
    size_t working_bytes =
               arena_bytes + align_up(backend_scratch_bytes(r->backend, r->plan), ARENA_ALIGNMENT),
           bytes = working_bytes;
    for (size_t i = 0; i < r->plan->weight_count; i++)
        bytes += align_up(r->plan->weights[i].bytes, ARENA_ALIGNMENT);
    r->weights = calloc(r->plan->weight_count + 1, sizeof(void *));
    if (!r->weights)
        return error_no_memory(err);
    gpud_status status = ops->allocate(r->backend, bytes, (void **)&r->memory, err);

    if (status == GPUD_OK)
        status = poison(r, arena_bytes, err);

    size_t at = working_bytes;
    for (size_t i = 0; i < r->plan->weight_count && status == GPUD_OK; i++) {
        r->weights[i] = r->memory + at;
        at += align_up(r->plan->weights[i].bytes, ARENA_ALIGNMENT);
        status = upload_weight(r, i, err);
    }
    if (status != GPUD_OK)
        return status;
    r->binding = (struct binding){r->weights, {0}, r->memory + arena_bytes, {call_here}};
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        r->binding.arenas[stream] = r->memory;
    return ops->prepare(r->backend, r->plan, &r->binding, &r->executable, err);
}

static size_t reserve(struct run *r, size_t bytes)
{
    size_t at = r->host_bytes + GUARD_BYTES;
    r->host_bytes = align_up(at + bytes + GUARD_BYTES, GUARD_BYTES);
    return at;
}

static gpud_status pin_staging(struct run *r, int64_t units, gpud_error *err)
{
    const struct plan *plan = r->plan;
    for (size_t i = 0; i < plan->signature->input_count; i++)
        r->input_at[i] = reserve(r, plan->inputs[i].unit_bytes * (size_t)units);
    r->faults_at = reserve(r, sizeof(uint32_t) * (size_t)plan->max_units);
    for (size_t i = 0; i < plan->signature->output_count; i++)
        r->output_at[i] = reserve(r, plan->outputs[i].unit_bytes * (size_t)units);
    r->host_bytes = align_up(r->host_bytes, 4 * KIB);
    void *host =
        mmap(NULL, r->host_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED)
        return error_no_memory(err);
    r->host = host;
    return r->backend->ops->pin(r->backend, host, r->host_bytes, (void **)&r->pinned, err);
}

static bool is_guard(const char *bytes)
{
    for (int i = 0; i < GUARD_BYTES; i++) {
        if ((unsigned char)bytes[i] != GUARD)
            return false;
    }
    return true;
}

static gpud_status run_batch(struct run *r, int64_t units, gpud_error *err)
{
    static uint64_t seed;
    const struct plan *plan = r->plan;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    for (size_t i = 0; i < plan->signature->input_count; i++)
        inputs[i] = r->pinned + r->input_at[i];
    for (size_t i = 0; i < plan->signature->output_count; i++)
        outputs[i] = r->pinned + r->output_at[i];
    uint32_t *faults = memset(r->host + r->faults_at, 0, sizeof(uint32_t) * (size_t)units);
    struct launch launch = {units, inputs, outputs, (uint32_t *)(r->pinned + r->faults_at), ++seed};

    gpud_status status = r->backend->ops->launch(r->backend, r->executable, 0, &launch, err);
    for (bool done = false; status == GPUD_OK && !done;)
        status = r->backend->ops->poll(r->backend, 0, &done, err);
    for (int64_t unit = 0; unit < units && status == GPUD_OK; unit++) {
        if (faults[unit])
            return error_set(err, GPUD_INVALID, "%s", plan->faults[faults[unit] - 1]);
    }
    for (size_t i = 0; i < plan->signature->output_count && status == GPUD_OK; i++) {
        const char *output = r->host + r->output_at[i];
        if (!is_guard(output - GUARD_BYTES) ||
            !is_guard(output + plan->outputs[i].unit_bytes * (size_t)units))
            return error_set(err, GPUD_INTERNAL, "a write landed outside output %zu", i);
    }
    return status;
}

gpud_status run_plan(struct backend *backend, const struct plan *plan, int64_t units,
                     const void *const *inputs, void *const *outputs, gpud_error *err)
{
    struct run r = {backend, plan};
    gpud_status status = prepare(&r, err);
    if (status == GPUD_OK)
        status = pin_staging(&r, min_i64(units, plan->max_units), err);
    for (int64_t first = 0, count = 0; first < units && status == GPUD_OK; first += count) {
        count = min_i64(min_i64(units - first, plan->max_units), 3 * count + 1);
        memset(r.host, GUARD, r.host_bytes);
        for (size_t i = 0; i < plan->signature->input_count; i++)
            plan_port_pack(&plan->inputs[i], inputs[i], units, first, count,
                           r.host + r.input_at[i]);
        status = run_batch(&r, count, err);
        for (size_t i = 0; i < plan->signature->output_count; i++)
            plan_port_unpack(&plan->outputs[i], r.host + r.output_at[i], units, first, count,
                             outputs[i]);
    }
    if (r.pinned)
        backend->ops->unpin(backend, r.host);
    if (r.host)
        munmap(r.host, r.host_bytes);
    if (r.executable)
        backend->ops->destroy(backend, r.executable);
    if (r.memory)
        backend->ops->release(backend, r.memory);
    free(r.weights);
    return status;
}
