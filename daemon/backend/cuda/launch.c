/* launch.c: starts batches, and sees them end. */
#include <assert.h>
#include <stdalign.h>
#include <string.h>

#include "backend/cuda/transfers.h"
#include "common/clock.h"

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
        start = context->weights[b->index];
        break;
    default:
        start = context->arena + b->offset * (size_t)context->bucket->units;
    }
    return start + offset * (int64_t)dtype_size(b->dtype);
}

struct kernel_arguments {
    struct call_header header;
    void *pointers[MAX_POINTERS];
};

struct mixed_arguments {
    struct call_header header;
    struct weight_table weights;
    struct unit_pointer pointers[MAX_POINTERS];
};

static bool uses_tensor_maps(const struct generated *kernel)
{
    return kernel->map_rows || kernel->box_map_count > 0;
}

/* A block keeps its unit's pointers in shared memory, before what the kernel asks for. That is
 * aligned to as much as 1 KiB. */
bool can_launch_mixed(const struct gpu *gpu, const struct generated *kernel)
{
    return !uses_tensor_maps(kernel) &&
           kernel->shared_bytes + (size_t)kernel->pointer_count * sizeof(void *) + 2 * KIB <=
               gpu->traits.shared_bytes;
}

static struct unit_pointer unit_pointer_of(const struct launch_context *context,
                                           struct pointer pointer)
{
    if (pointer.buffer == NO_BUFFER)
        return (struct unit_pointer){.weight = -1};
    const struct buffer *b = &context->executable->plan->program.buffers[pointer.buffer];
    const int64_t size = (int64_t)dtype_size(b->dtype);
    /* A trial has made-up weights of its own, which all of its units share. */
    if (b->storage == STORAGE_WEIGHT && context->weights == context->executable->weights)
        return (struct unit_pointer){pointer.offset * size, .weight = (int)b->index};
    return (struct unit_pointer){(intptr_t)buffer_address(context, pointer.buffer, pointer.offset),
                                 buffer_unit_stride(b) * size, -1};
}

static gpud_status start_kernel(const struct launch_context *context,
                                const struct generated *kernel, int64_t blocks, unsigned copies,
                                void **arguments, gpud_error *err)
{
    cudaLaunchAttribute attributes[3];
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)blocks, copies, 1},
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
    /* A multiprocessor must be idle to trade its L1 for shared memory, which in a crowd would keep
     * another batch's product waiting. A kernel of one wave gains little from L1. */
    if (context->is_crowded &&
        blocks * copies <= 2 * (int64_t)context->executable->gpu->traits.multiprocessors)
        attributes[config.numAttrs++] =
            (cudaLaunchAttribute){cudaLaunchAttributePreferredSharedMemoryCarveout,
                                  .val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared};
    const void *function = context->executable->kernels.loaded[kernel->kernel]->kernel;
    return cuda_check(cudaLaunchKernelExC(&config, function, arguments), "launching a kernel", err);
}

/* Each unit gets the blocks of a batch of one. */
static gpud_status launch_mixed(const struct launch_context *context,
                                const struct generated *kernel, gpud_error *err)
{
    assert(!uses_tensor_maps(kernel));
    struct mixed_arguments call;
    call.header = context->header;
    call.header.first_fault = kernel->first_fault;
    call.weights = (struct weight_table){(char *const *)weight_table_of(context),
                                         (unsigned)context->executable->plan->weight_count};
    call.pointers[0] = (struct unit_pointer){.weight = -1}; /* A kernel has at least one. */
    for (int i = 0; i < kernel->pointer_count; i++)
        call.pointers[i] = unit_pointer_of(context, kernel->pointers[i]);
    return start_kernel(context, kernel, generated_blocks(kernel, 1), context->header.facts.units,
                        (void *[]){&call, (void *)kernel->product}, err);
}

gpud_status launch_kernel(const struct launch_context *context, const struct generated *kernel,
                          gpud_error *err)
{
    if (context->executable->plan->is_mixed)
        return launch_mixed(context, kernel, err);
    struct kernel_arguments call;
    call.header = context->header;
    call.header.first_fault = kernel->first_fault;
    if (call.header.trims)
        call.header.order = generated_block_order(kernel);
    for (int i = 0; i < kernel->pointer_count; i++)
        call.pointers[i] =
            buffer_address(context, kernel->pointers[i].buffer, kernel->pointers[i].offset);
    alignas(128) char maps[MAX_BOX_MAPS * TENSOR_MAP_BYTES];
    gpud_status status =
        uses_tensor_maps(kernel) ? tensor_maps_encode(context, kernel, maps, err) : GPUD_OK;
    void *arguments[] = {&call, kernel->product ? (void *)kernel->product : maps, maps};
    struct product_call faulty;
    if (context->executable->gpu->switches.plant && kernel->product &&
        strncmp(kernel->name, "mma", 3) == 0) {
        faulty = *kernel->product;
        faulty.product.depth -= 8;
        arguments[1] = &faulty;
    }
    return status == GPUD_OK ? start_kernel(context, kernel,
                                            generated_blocks(kernel, context->header.facts.units),
                                            1, arguments, err)
                             : status;
}

gpud_status launch_service(const struct launch_context *context, enum service_kernel kernel,
                           int64_t blocks, void *const pointers[3], const void *more,
                           gpud_error *err)
{
    struct kernel_arguments call;
    call.header = context->header;
    memcpy((void *)call.pointers, (const void *)pointers, 3 * sizeof(void *));
    return start_kernel(context, &(struct generated){kernel, .block_threads = BLOCK_THREADS},
                        blocks, 1, (void *[]){&call, (void *)more}, err);
}

static gpud_status launch_start(struct launch_context *context, cudaGraphExec_t graph,
                                gpud_error *err)
{
    const struct schedule *schedule = &context->executable->schedule;
    gpud_status status = GPUD_OK;
    context->header.role = ROLE_SAVES_FACTS;
    for (size_t i = 0; i < schedule->entry_count && status == GPUD_OK; i++)
        status = launch_kernel(context,
                               own_launch(&schedule->nodes[i], context->header.facts.units), err);
    context->header.role = ROLE_PLAIN;
    context->overlaps = true;
    if (graph && status == GPUD_OK)
        status = cuda_check(cudaGraphLaunch(graph, context->stream), "launching a graph", err);
    return status;
}

/* The last kernel of all sets `done`. */
static gpud_status launch_end(struct launch_context *context, const struct launch *launch,
                              void **outputs, unsigned *done, gpud_error *err)
{
    const struct schedule *schedule = &context->executable->schedule;
    const struct generated *tail = context->bucket->tail;
    const size_t kernels = tail ? 1 : schedule->exit_count;
    const bool sends = transfers_place_outputs(context, launch, outputs);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; i < kernels && status == GPUD_OK; i++) {
        context->header.done = i + 1 == kernels && !sends ? done : NULL;
        status = launch_kernel(
            context,
            tail ? tail
                 : own_launch(&schedule->nodes[schedule->node_count - kernels + i], launch->units),
            err);
    }
    context->overlaps = true;
    return status == GPUD_OK && sends ? transfers_send_outputs(context, launch, done, err) : status;
}

static cudaGraphExec_t graph_for(const struct gpu *gpu, const struct bucket *bucket, int stream)
{
    bool is_alone = stream == 0 && bucket->lone_graph;
    for (int other = 1; is_alone && other < gpu->backend.streams; other++)
        is_alone = stream_is_done(&gpu->streams[other]);
    return is_alone ? bucket->lone_graph : bucket->graphs[stream];
}

static gpud_status enqueue_batch(struct executable *e, int stream, const struct launch *launch,
                                 bool is_ahead, gpud_error *err)
{
    struct gpu_stream *s = &e->gpu->streams[stream];
    const struct bucket *bucket = e->buckets;
    while (bucket->units < launch->units)
        bucket++;
    const uint64_t time_left_ns = e->plan->program.loop_fault && launch->deadline_ns
                                      ? clock_left_ns(launch->deadline_ns)
                                      : UINT64_MAX;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    struct launch_context context = {
        .executable = e,
        .bucket = bucket,
        .stream = s->handle,
        .arena = e->arenas[stream],
        .weights = e->weights,
        .inputs = inputs,
        .outputs = outputs,
        .header = {{launch->seed, (const unsigned long long *)launch->unit_seeds, time_left_ns,
                    launch->faults, (unsigned)launch->units},
                   s->memory,
                   .gate = is_ahead ? &s->signals->gate : NULL,
                   .gate_number = s->gate_numbers + 1,
                   .gate_wait_ns =
                       e->gpu->switches.gate_misses ? 0 : (unsigned)e->gpu->backend.gate_wait_ns,
                   .sequence = s->sequence + 1,
                   .overflow_fault = e->plan->program.overflow_fault},
        .overlaps = is_ahead,
    };
    bool all_chained = bucket->tail && e->schedule.tail->children == e->schedule.nodes;

    gpud_status status = transfers_fetch_inputs(&context, launch, inputs, err);
    if (status == GPUD_OK && !all_chained)
        status = launch_start(&context, graph_for(e->gpu, bucket, stream), err);
    return status == GPUD_OK ? launch_end(&context, launch, outputs, &s->signals->done, err)
                             : status;
}

static void follow_next_batch(struct gpu_stream *s)
{
    s->sequence++;
    s->checked_ns = 0;
}

gpud_status gpu_launch(struct backend *self, struct executable *e, int stream,
                       const struct launch *launch, gpud_error *err)
{
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    const gpud_status status = enqueue_batch(e, stream, launch, false, err);
    if (status == GPUD_OK)
        follow_next_batch(s);
    if (status == GPUD_OK || status == GPUD_UNAVAILABLE)
        return status;
    /* The caller is about to reuse memory that the part already started may be reading. */
    gpud_status waited = cuda_check_wait(cudaStreamSynchronize(s->handle), "running a batch", err);
    return waited == GPUD_OK ? status : waited;
}

/* The quick tier's kernels do not wait at the gate, and a loop's time limit counts from
 * its launch. */
bool gpu_launch_ahead(struct backend *self, struct executable *e, int stream,
                      const struct launch *launch)
{
    if (e->is_quick || e->plan->program.loop_fault || !transfers_can_wait(e->plan, launch->units))
        return false;
    if (enqueue_batch(e, stream, launch, true, &(gpud_error){0}) == GPUD_OK)
        return true;
    /* The part already started gives up at the gate. If the device is lost, a poll will say so. */
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    cudaStreamSynchronize(s->handle);
    s->gate_numbers += 2;
    return false;
}

void gpu_decide_gate(struct backend *self, int stream, bool opens)
{
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    s->gate_number = ++s->gate_numbers;
    __atomic_store_n(&s->signals->gate.verdict, 2 * s->gate_number + opens, __ATOMIC_RELEASE);
    follow_next_batch(s);
}

bool gpu_missed_gate(struct backend *self, int stream)
{
    const struct gpu_stream *s = &gpu_of(self)->streams[stream];
    return __atomic_load_n(&s->signals->gate.missed[s->gate_number % 2], __ATOMIC_RELAXED) ==
           s->gate_number;
}

gpud_status gpu_poll(struct backend *self, int stream, bool *done, gpud_error *err)
{
    struct gpu_stream *s = &gpu_of(self)->streams[stream];
    *done = stream_is_done(s);
    if (*done || ++s->polls % POLLS_PER_CLOCK_READ != 0)
        return GPUD_OK;
    uint64_t now_ns = clock_now_ns();
    if (s->checked_ns == 0)
        s->checked_ns = now_ns;
    if (now_ns - s->checked_ns < QUERY_INTERVAL_NS)
        return GPUD_OK;
    s->checked_ns = now_ns;
    cudaError_t error = cudaStreamQuery(s->handle);
    return error == cudaErrorNotReady ? GPUD_OK : cuda_check_wait(error, "running a batch", err);
}
