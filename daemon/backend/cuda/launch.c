/* launch.c: starts batches, and sees them end. */
#include <string.h>

#include "backend/cuda/executable.h"
#include "common/clock.h"

/* Beyond this, a copy's start-up costs less than a kernel's reads across the bus. */
#define MAX_DIRECT_READ_BYTES (256 * KIB)

/* A lost device never sets its flag, so a batch that takes long is also asked about. */
#define POLLS_PER_CLOCK_READ 64
#define QUERY_INTERVAL_NS (10 * NS_PER_MS)

void *buffer_address(const struct launch_context *context, int buffer, int64_t offset)
{
    if (buffer == NO_BUFFER)
        return NULL;
    const struct buffer *b = &context->executable->plan->program.buffers[buffer];
    char *start;
    switch (b->storage) {
    case STORAGE_INPUT:
        start = context->inputs[b->index];
        break;
    case STORAGE_OUTPUT:
        start = context->outputs[b->index];
        break;
    case STORAGE_WEIGHT:
        start = context->executable->weights[b->index];
        break;
    default:
        start = context->arena + b->offset * (size_t)context->bucket_units;
    }
    return start + offset * (int64_t)dtype_size(b->dtype);
}

gpud_status launch_kernel(const struct launch_context *context, const struct generated *kernel,
                          gpud_error *err)
{
    struct {
        struct call_header header;
        void *pointers[MAX_POINTERS + sizeof(struct conv_numbers) / sizeof(void *)];
    } call;
    call.header = context->header;
    for (int i = 0; i < kernel->pointer_count; i++)
        call.pointers[i] =
            buffer_address(context, kernel->pointers[i].buffer, kernel->pointers[i].offset);

    if (kernel->numbers)
        memcpy((void *)&call.pointers[kernel->pointer_count], kernel->numbers,
               sizeof *kernel->numbers);

    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)generated_blocks(kernel, context->header.facts.units), 1, 1},
        .blockDim = {(unsigned)kernel->block_threads, 1, 1},
        .dynamicSmemBytes = kernel->shared_bytes,
        .stream = context->stream,
        .attrs = attributes,
    };
    if (context->overlaps && context->executable->gpu->traits.arch >= 90)
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    if (kernel->cluster_blocks > 1)
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){cudaLaunchAttributeClusterDimension,
                                  .val.clusterDim = {(unsigned)kernel->cluster_blocks, 1, 1}};
    const void *function = context->executable->kernel_set->kernels[kernel->kernel];
    return cuda_check(cudaLaunchKernelExC(&config, function, (void *[]){&call}),
                      "launching a kernel", err);
}

static gpud_status route_inputs(const struct launch_context *context, const struct launch *launch,
                                void **inputs, gpud_error *err)
{
    const struct executable *e = context->executable;
    size_t units = (size_t)launch->units;
    for (size_t i = 0; i < e->plan->signature->input_count; i++) {
        inputs[i] = launch->inputs[i];
        if (e->routes[i].read_bytes * units <= MAX_DIRECT_READ_BYTES)
            continue;
        inputs[i] = context->arena + e->routes[i].staging_offset;
        cudaError_t error =
            cudaMemcpyAsync(inputs[i], launch->inputs[i], e->plan->inputs[i].unit_bytes * units,
                            cudaMemcpyDefault, context->stream);
        if (error != cudaSuccess)
            return cuda_check(error, "copying an input", err);
    }
    return GPUD_OK;
}

static gpud_status launch_start(struct launch_context *context, cudaGraphExec_t graph,
                                gpud_error *err)
{
    const struct schedule *schedule = &context->executable->schedule;
    gpud_status status = GPUD_OK;
    context->header.role = ROLE_SAVES_FACTS;
    for (size_t i = 0; i < schedule->entry_count && status == GPUD_OK; i++)
        status = launch_kernel(context, &schedule->stages[i].own, err);
    context->header.role = ROLE_PLAIN;
    context->overlaps = true;
    if (graph && status == GPUD_OK)
        status = cuda_check(cudaGraphLaunch(graph, context->stream), "launching a graph", err);
    return status;
}

static gpud_status launch_end(struct launch_context *context, const struct generated *chain,
                              unsigned *done, gpud_error *err)
{
    const struct schedule *schedule = &context->executable->schedule;
    const struct stage *last = &schedule->stages[schedule->stage_count - 1];
    gpud_status status = GPUD_OK;
    for (const struct stage *s = last + 1 - schedule->exit_count; !chain && s < last; s++)
        status = status == GPUD_OK ? launch_kernel(context, &s->own, err) : status;
    context->header.done = done;
    return status == GPUD_OK ? launch_kernel(context, chain ? chain : &last->own, err) : status;
}

gpud_status gpu_launch(struct backend *self, struct executable *e, int stream,
                       const struct launch *launch, gpud_error *err)
{
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    const struct bucket *bucket = e->buckets;
    while (bucket->units < launch->units)
        bucket++;
    void *inputs[MAX_PORTS];
    struct launch_context context = {
        .executable = e,
        .stream = s->handle,
        .arena = e->arenas[stream],
        .bucket_units = bucket->units,
        .inputs = inputs,
        .outputs = launch->outputs,
        .header = {{launch->seed, launch->faults, (unsigned)launch->units},
                   s->memory,
                   .sequence = s->sequence + 1},
    };
    bool all_chained = bucket->chain && e->schedule.chain_start == 0;

    gpud_status status = route_inputs(&context, launch, inputs, err);
    if (status == GPUD_OK && !all_chained)
        status = launch_start(&context, bucket->graphs[stream], err);
    if (status == GPUD_OK)
        status = launch_end(&context, bucket->chain, s->done, err);
    if (status != GPUD_OK) {
        /* The caller is about to reuse memory that the part already started may be reading. */
        if (status == GPUD_UNAVAILABLE)
            return status;
        gpud_status waited = cuda_check(cudaStreamSynchronize(s->handle), "running a batch", err);
        return waited == GPUD_OK ? status : waited;
    }
    s->sequence++;
    s->checked_ns = 0;
    return GPUD_OK;
}

gpud_status gpu_poll(struct backend *self, int stream, bool *done, gpud_error *err)
{
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    *done = __atomic_load_n(s->done, __ATOMIC_ACQUIRE) == s->sequence;
    if (*done || ++s->polls % POLLS_PER_CLOCK_READ != 0)
        return GPUD_OK;
    uint64_t now_ns = clock_now_ns();
    if (s->checked_ns == 0)
        s->checked_ns = now_ns;
    if (now_ns - s->checked_ns < QUERY_INTERVAL_NS)
        return GPUD_OK;
    s->checked_ns = now_ns;
    cudaError_t error = cudaStreamQuery(s->handle);
    return error == cudaErrorNotReady ? GPUD_OK : cuda_check(error, "running a batch", err);
}
