/* executable.c: gathers a plan's kernels and products, and captures its graphs. */
#include <stdlib.h>

#include "backend/cuda/product.h"
#include "common/clock.h"
#include "common/log.h"

/* A long program gets fewer buckets, since a graph's node takes about 10 KB. So does one whose
 * largest batch is so little work that padding costs nothing. */
#define LITTLE_FLOPS 1e9
#define MANY_STAGES 256
#define VERY_MANY_STAGES 2048

/* An arena holds the activations, then a copy of each input, then the libraries' workspace. */
static size_t staging_offset(const struct plan *plan, size_t input)
{
    size_t units = (size_t)plan->max_units, offset = plan->program.arena_bytes * units;
    for (size_t i = 0; i < input; i++)
        offset += align_up(plan->inputs[i].unit_bytes * units, ARENA_ALIGNMENT);
    return offset;
}

static bool is_product(const struct step *step)
{
    return step->kind == STEP_MATMUL || step->kind == STEP_CONV;
}

static bool multiplies_bfloat16(const struct program *program)
{
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        const struct epilogue *epilogue =
            s->kind == STEP_CONV ? &s->conv.epilogue : &s->matmul.epilogue;
        if (is_product(s) && program->buffers[epilogue->out].dtype == GPUD_BFLOAT16)
            return true;
    }
    return false;
}

size_t gpu_arena_bytes(const struct backend *self, const struct plan *plan)
{
    (void)self;
    size_t bytes = staging_offset(plan, plan->signature->input_count);
    for (size_t i = 0; i < plan->program.step_count; i++) {
        if (is_product(&plan->program.steps[i]))
            return bytes + WORKSPACE_BYTES;
    }
    return bytes;
}

static void plan_routes(struct executable *e)
{
    const struct program *program = &e->plan->program;
    for (size_t i = 0; i < e->plan->signature->input_count; i++)
        e->routes[i].staging_offset = staging_offset(e->plan, i);
    e->workspace_offset = staging_offset(e->plan, e->plan->signature->input_count);

    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        for (int i = 0; s->kind == STEP_KERNEL && i < s->kernel.instruction_count; i++) {
            const struct instruction *in = &s->kernel.instructions[i];
            if (in->kind == OP_LOAD && program->buffers[in->buffer].storage == STORAGE_INPUT)
                e->routes[program->buffers[in->buffer].index].read_bytes +=
                    (size_t)s->kernel.iterations * dtype_size(in->dtype);
        }
    }
}

/* NULL for a stage that is only a generated kernel. */
static const struct product_library *library_of(const struct stage *stage)
{
    if (!is_product(stage->steps) || stage->is_attention)
        return NULL;
    return stage->steps->kind == STEP_MATMUL ? &blas_library : &dnn_library;
}

struct middle {
    const struct stage *start, *end;
    struct launch_context context;
};

static gpud_status enqueue_middle(void *argument, gpud_error *err)
{
    const struct middle *m = argument;
    gpud_status status = GPUD_OK;
    for (const struct stage *stage = m->start; stage < m->end && status == GPUD_OK;) {
        const struct product_library *library =
            stage->towers.count ? &tower_library : library_of(stage);
        status = library ? product_enqueue(library, stage, &m->context, err)
                         : launch_kernel(&m->context, &stage->own, err);
        stage += stage->towers.count ? stage->steps->tower_length : 1;
    }
    return status;
}

static gpud_status prepare_bucket(const struct preparation *p, struct bucket *bucket,
                                  gpud_error *err)
{
    const struct executable *e = p->executable;
    const struct schedule *s = &e->schedule;
    bucket->chain = schedule_chain(s, &p->gpu->traits, bucket->units);
    struct middle m = {s->stages + s->entry_count,
                       s->stages +
                           (bucket->chain ? s->chain_start : s->stage_count - s->exit_count)};
    if (m.end <= m.start)
        return GPUD_OK;

    /* Backwards, so that a tower is timed against convolutions that are tuned already. */
    gpud_status status = GPUD_OK;
    for (const struct stage *stage = m.end; stage-- > m.start && status == GPUD_OK;) {
        if (library_of(stage))
            status = product_prepare(p, library_of(stage), stage, bucket->units, err);
        if (stage->towers.count && status == GPUD_OK)
            status = product_prepare(p, &tower_library, stage, bucket->units, err);
    }
    for (int stream = 0; stream < p->gpu->backend.streams && status == GPUD_OK; stream++) {
        m.context = (struct launch_context){e,
                                            p->libraries->stream,
                                            e->arenas[stream],
                                            bucket->units,
                                            .overlaps = true,
                                            .libraries = p->libraries};
        m.context.header = (struct call_header){.facts.units = (unsigned)bucket->units,
                                                .stream = p->gpu->streams[stream].memory,
                                                .role = ROLE_IN_GRAPH};
        status =
            library_context_capture(p->libraries, enqueue_middle, &m, &bucket->graphs[stream], err);
    }
    return status;
}

static gpud_status prepare_buckets(const struct preparation *p, gpud_error *err)
{
    struct executable *e = p->executable;
    size_t stages = e->schedule.stage_count;
    bool little = e->plan->unit_flops * (double)e->plan->max_units < LITTLE_FLOPS;
    int64_t ratio = stages > VERY_MANY_STAGES ? 64 : stages > MANY_STAGES || little ? 8 : 2;
    gpud_status status = GPUD_OK;
    for (int64_t units = 1, last = 0; last < e->plan->max_units && status == GPUD_OK;
         units *= ratio) {
        struct bucket *bucket = &e->buckets[e->bucket_count++];
        bool is_last = units >= e->plan->max_units || e->bucket_count == MAX_BUCKETS;
        last = bucket->units = is_last ? e->plan->max_units : units;
        status = prepare_bucket(p, bucket, err);
    }
    /* The graphs' uploads must be over before the scratch memory goes back. */
    cudaError_t error = cudaStreamSynchronize(p->libraries->stream);
    return status == GPUD_OK ? cuda_check(error, "uploading graphs", err) : status;
}

static gpud_status bind(struct executable *e, const struct binding *binding, gpud_error *err)
{
    struct region *memory = &e->schedule.memory;
    e->routes = region_alloc(memory, e->plan->signature->input_count, sizeof *e->routes);
    e->weights = region_copy(memory, binding->weights, e->plan->weight_count * sizeof(void *));
    if (!e->routes || !e->weights)
        return error_no_memory(err);
    for (int stream = 0; stream < MAX_STREAMS; stream++)
        e->arenas[stream] = binding->arenas[stream];
    plan_routes(e);
    return GPUD_OK;
}

gpud_status gpu_prepare(struct backend *self, const struct plan *plan,
                        const struct binding *binding, struct executable **out, gpud_error *err)
{
    struct executable *e = calloc(1, sizeof *e);
    if (!e)
        return error_no_memory(err);
    struct preparation p = {gpu_of(self), NULL, e, binding};
    e->gpu = p.gpu;
    e->plan = plan;

    uint64_t start_ns = clock_now_ns();
    gpud_status status = gpu_check_age(p.gpu, multiplies_bfloat16(&plan->program), err);
    if (status == GPUD_OK)
        status = schedule_make(plan, &p.gpu->traits, &e->schedule, err);
    if (status == GPUD_OK)
        status = bind(e, binding, err);
    if (status == GPUD_OK)
        status = library_context_take(p.gpu, FOR_GRAPHS, &p.libraries, err);
    if (status == GPUD_OK)
        status = kernel_set_take(p.gpu, &e->schedule, &e->kernel_set, err);
    text_free(&e->schedule.source);
    uint64_t loaded_ns = clock_now_ns();
    if (status == GPUD_OK)
        status = prepare_buckets(&p, err);
    log_debug("%zu kernels took %.1f ms, and the graphs for %zu sizes of batch %.1f ms",
              e->schedule.kernel_count, (double)(loaded_ns - start_ns) / NS_PER_MS, e->bucket_count,
              (double)(clock_now_ns() - loaded_ns) / NS_PER_MS);
    if (p.libraries)
        library_context_return(p.gpu, p.libraries);
    if (status == GPUD_OK)
        *out = e;
    else
        gpu_destroy(self, e);
    return status;
}

void gpu_destroy(struct backend *self, struct executable *e)
{
    cudaSetDevice(gpu_of(self)->ordinal);
    for (size_t i = 0; i < e->bucket_count; i++) {
        for (int stream = 0; stream < MAX_STREAMS; stream++) {
            if (e->buckets[i].graphs[stream])
                cudaGraphExecDestroy(e->buckets[i].graphs[stream]);
        }
    }
    products_drop(gpu_of(self), e);
    kernel_set_drop(gpu_of(self), e->kernel_set);
    schedule_free(&e->schedule);
    free(e);
}
