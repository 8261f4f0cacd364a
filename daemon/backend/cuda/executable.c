/* executable.c: lays out a plan's memory, has it tuned, and captures its graphs. */
#include <stdlib.h>

#include "backend/cuda/quick_tier.h"
#include "backend/cuda/source/quick.h"
#include "backend/cuda/tuning/trial.h"
#include "common/clock.h"
#include "common/log.h"

/* A long program gets fewer buckets, since a graph's node takes about 10 KB. So does one whose
 * largest batch is so little work that padding costs nothing. */
#define LITTLE_FLOPS 1e9
#define MANY_NODES 512
#define VERY_MANY_NODES 2048

/* What one half of L2 keeps beside the activations. */
#define MAX_CACHED_WEIGHT_BYTES (16 * MIB)

/* Returns where the ports' copies end. `offsets` may be NULL. */
static size_t lay_out_ports(const struct plan *plan, const struct plan_port *ports, size_t count,
                            size_t offset, size_t *offsets)
{
    for (size_t i = 0; i < count; i++) {
        if (offsets)
            offsets[i] = offset;
        offset += align_up(ports[i].unit_bytes * (size_t)plan->max_units, ARENA_ALIGNMENT);
    }
    return offset;
}

static size_t lay_out_arena(const struct plan *plan, size_t *input_offsets, size_t *output_offsets)
{
    size_t offset =
        lay_out_ports(plan, plan->inputs, plan->signature->input_count,
                      plan->program.arena_bytes * (size_t)plan->max_units, input_offsets);
    return lay_out_ports(plan, plan->outputs, plan->signature->output_count, offset,
                         output_offsets);
}

/* With GPUD_NO_DTYPE, of any type. */
static bool has_product(const struct program *program, gpud_dtype dtype)
{
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        if (step_epilogue(s) &&
            (dtype == GPUD_NO_DTYPE || program->buffers[step_operand(s, false)].dtype == dtype))
            return true;
    }
    return false;
}

size_t gpu_arena_bytes(const struct backend *self, const struct plan *plan)
{
    (void)self;
    if (plan->is_mixed)
        return lay_out_arena(plan, NULL, NULL) +
               align_up((size_t)plan->max_units * plan->weight_count * sizeof(void *),
                        ARENA_ALIGNMENT);
    return lay_out_arena(plan, NULL, NULL) +
           (has_product(&plan->program, GPUD_NO_DTYPE) ? WORKSPACE_BYTES : 0);
}

size_t gpu_scratch_bytes(const struct backend *self, const struct plan *plan)
{
    return gpu_arena_bytes(self, plan) + trial_bytes(plan);
}

static gpud_status bind(struct executable *e, const struct binding *binding, gpud_error *err)
{
    const struct program *program = &e->plan->program;
    const struct signature *signature = e->plan->signature;
    struct region *memory = &e->schedule.memory;
    e->input_offsets = region_alloc(memory, signature->input_count, sizeof(size_t));
    e->output_offsets = region_alloc(memory, signature->output_count, sizeof(size_t));
    e->input_read_bytes = region_alloc(memory, signature->input_count, sizeof(size_t));
    e->weights = (void **)region_copy(memory, (const void *)binding->weights,
                                      e->plan->weight_count * sizeof(void *));
    if (!e->input_offsets || !e->output_offsets || !e->input_read_bytes || !e->weights)
        return error_no_memory(err);
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        e->arenas[stream] = binding->arenas[stream];
    size_t weight_bytes = 0;
    for (size_t i = 0; i < e->plan->weight_count; i++)
        weight_bytes += e->plan->weights[i].bytes;
    e->streams_weights = weight_bytes > MAX_CACHED_WEIGHT_BYTES;
    e->workspace_offset = lay_out_arena(e->plan, e->input_offsets, e->output_offsets);
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        for (int i = 0; s->kind == STEP_KERNEL && i < s->kernel.instruction_count; i++) {
            const struct instruction *in = &s->kernel.instructions[i];
            if (in->kind == OP_LOAD && program->buffers[in->buffer].storage == STORAGE_INPUT)
                e->input_read_bytes[program->buffers[in->buffer].index] +=
                    (size_t)s->kernel.iterations * dtype_size(in->dtype);
        }
    }
    return kernel_set_init(&e->kernels, &e->schedule, err);
}

static void list_buckets(struct executable *e)
{
    const int64_t most = e->plan->max_units, only = e->gpu->switches.units;
    const size_t nodes = e->schedule.node_total;
    for (int64_t units = e->plan->is_mixed ? 8 : 1, last = 0; last < most;) {
        last = e->buckets[e->bucket_count].units =
            e->bucket_count + 1 == MAX_BUCKETS ? most : min_i64(units, most);
        e->bucket_count++;
        const bool little =
            !e->plan->is_mixed &&
            e->plan->unit_flops * (double)min_i64(most, 8 * units) < LITTLE_FLOPS / 8;
        units *= nodes > VERY_MANY_NODES ? 64 : nodes > MANY_NODES || little ? 8 : 2;
        if (only)
            units = last < only ? only : most;
    }
}

struct middle {
    const struct node *start, *end;
    struct launch_context context;
};

static gpud_status enqueue_middle(void *argument, gpud_error *err)
{
    const struct middle *m = argument;
    return enqueue_nodes(&m->context, m->start, (size_t)(m->end - m->start), err);
}

/* The others' kernels find the batch's size for themselves, and are the same in a crowd. */
static bool is_tuned_for_one_model(const struct executable *e)
{
    return !e->is_quick && !e->plan->is_mixed;
}

static gpud_status capture_graph(const struct preparation *p, const struct bucket *bucket,
                                 int stream, bool is_crowded, cudaGraphExec_t *graph,
                                 gpud_error *err)
{
    const struct executable *e = p->executable;
    const struct schedule *s = &e->schedule;
    struct middle m = {s->nodes + s->entry_count,
                       bucket->tail ? s->tail->children : s->nodes + s->node_count - s->exit_count,
                       {e, bucket, p->libraries->stream, e->arenas[stream], e->weights,
                        .overlaps = true, .libraries = p->libraries, .is_crowded = is_crowded}};
    m.context.header =
        (struct call_header){.facts.units = (unsigned)bucket->units,
                             .stream = p->gpu->streams[stream].memory,
                             .overflow_fault = e->plan->program.overflow_fault,
                             .role = ROLE_IN_GRAPH,
                             .trims = bucket->units > 1 && is_tuned_for_one_model(e)};
    return m.start < m.end ? library_context_capture(p->libraries, enqueue_middle, &m, graph, err)
                           : GPUD_OK;
}

static gpud_status capture_graphs(const struct preparation *p, struct bucket *bucket,
                                  gpud_error *err)
{
    const bool knows_crowds = is_tuned_for_one_model(p->executable);
    gpud_status status = GPUD_OK;
    for (int stream = 0; stream < p->gpu->backend.streams && status == GPUD_OK; stream++)
        status = capture_graph(p, bucket, stream, knows_crowds, &bucket->graphs[stream], err);
    if (status == GPUD_OK && knows_crowds)
        status = capture_graph(p, bucket, 0, false, &bucket->lone_graph, err);
    return status;
}

static gpud_status prepare_buckets(const struct preparation *p, gpud_error *err)
{
    struct executable *e = p->executable;
    const uint64_t start_ns = clock_now_ns();
    list_buckets(e);
    e->kernels.needs[SERVICE_FILL] = e->kernels.needs[SERVICE_MOVE] = KERNEL_NEEDED;
    for (size_t i = 0; i < e->bucket_count; i++)
        choices_want_kernels(p, &e->buckets[i]);
    prefetch_start(p->prefetch);
    gpud_status status = kernel_set_load(p->gpu, &e->kernels, p->binding->watch, err);
    const uint64_t loaded_ns = clock_now_ns();
    for (size_t i = 0; i < e->bucket_count && status == GPUD_OK; i++) {
        status = choices_make(p, &e->buckets[i], err);
        if (status == GPUD_OK)
            status = capture_graphs(p, &e->buckets[i], err);
    }
    prefetch_stop(p->prefetch);
    log_debug("the kernels took %.1f ms, and tuning and graphs for %zu sizes of batch %.1f ms",
              (double)(loaded_ns - start_ns) / NS_PER_MS, e->bucket_count,
              (double)(clock_now_ns() - loaded_ns) / NS_PER_MS);
    return status;
}

static gpud_status prepare_quick_bucket(const struct preparation *p, gpud_error *err)
{
    struct executable *e = p->executable;
    const uint64_t start_ns = clock_now_ns();
    e->buckets[e->bucket_count++].units = e->plan->max_units;
    e->kernels.needs[SERVICE_FILL] = e->kernels.needs[SERVICE_MOVE] = KERNEL_NEEDED;
    choices_want_kernels(p, e->buckets);
    gpud_status status = choices_make(p, e->buckets, err);
    if (status == GPUD_OK)
        status = capture_graphs(p, e->buckets, err);
    log_debug("a quick plan took %.1f ms", (double)(clock_now_ns() - start_ns) / NS_PER_MS);
    return status;
}

static gpud_status prepare(struct gpu *gpu, const struct plan *plan, const struct binding *binding,
                           bool is_quick, struct executable **out, gpud_error *err)
{
    struct executable *e = calloc(1, sizeof *e);
    if (!e)
        return error_no_memory(err);
    struct preparation p = {gpu, NULL, e, binding, &(struct prefetch){e}};
    e->gpu = gpu;
    e->plan = plan;
    e->is_quick = is_quick;

    gpud_status status = gpu_check_age(gpu, has_product(&plan->program, GPUD_BFLOAT16), err);
    if (status == GPUD_OK)
        status =
            (is_quick ? schedule_make_quick : schedule_make)(plan, &gpu->traits, &e->schedule, err);
    if (status == GPUD_OK)
        status = bind(e, binding, err);
    if (status == GPUD_OK)
        status = library_context_take(gpu, FOR_GRAPHS, &p.libraries, err);
    if (status == GPUD_OK)
        status = (is_quick ? prepare_quick_bucket : prepare_buckets)(&p, err);
    schedule_drop_sources(&e->schedule);
    if (p.libraries) {
        /* The graphs' uploads must be over before the scratch memory goes back. */
        cudaError_t error = cudaStreamSynchronize(p.libraries->stream);
        status = status == GPUD_OK ? cuda_check_wait(error, "uploading graphs", err) : status;
        library_context_return(gpu, p.libraries);
    }
    if (status == GPUD_OK && !is_quick)
        e->tuned_mark = quick_tier_mark_tuned(gpu, plan);
    if (status == GPUD_OK)
        *out = e;
    else
        gpu_destroy(&gpu->backend, e);
    return status;
}

gpud_status gpu_prepare_quick(struct backend *self, const struct plan *plan,
                              const struct binding *binding, struct executable **out,
                              gpud_error *err)
{
    if (plan->reproducible || plan->is_mixed)
        return error_set(err, GPUD_UNSUPPORTED, "it is reproducible, or mixes weights");
    return prepare(gpu_of(self), plan, binding, true, out, err);
}

gpud_status gpu_prepare(struct backend *self, const struct plan *plan,
                        const struct binding *binding, struct executable **out, gpud_error *err)
{
    struct gpu *gpu = gpu_of(self);
    gpud_status status = gpu->switches.tier == TIER_QUICK
                             ? gpu_prepare_quick(self, plan, binding, out, err)
                             : GPUD_UNSUPPORTED;
    return status == GPUD_UNSUPPORTED ? prepare(gpu, plan, binding, false, out, err) : status;
}

void gpu_destroy(struct backend *self, struct executable *e)
{
    cudaSetDevice(gpu_of(self)->ordinal);
    for (size_t i = 0; i < e->bucket_count; i++) {
        for (int stream = 0; stream < MAX_STREAMS; stream++) {
            if (e->buckets[i].graphs[stream])
                cudaGraphExecDestroy(e->buckets[i].graphs[stream]);
        }
        if (e->buckets[i].lone_graph)
            cudaGraphExecDestroy(e->buckets[i].lone_graph);
        choices_drop(e, &e->buckets[i]);
    }
    if (e->tuned_mark)
        shared_cache_drop(&e->gpu->choices, e->tuned_mark);
    kernel_set_drop(gpu_of(self), &e->kernels);
    schedule_free(&e->schedule);
    free(e);
}
