/* enqueue.c: puts nodes on a stream that is being captured, each as was chosen for it. */
#include "backend/cuda/tuning/choice.h"

/* CUDA 13 gave these forms the plain names. */
#if CUDART_VERSION < 13000
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaGraphAddNode cudaGraphAddNode_v2
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

/* A graph's node takes about 10 KB, and a turn of a WHILE node about 4 us. */
#define MAX_UNROLLED_STEPS 4096

#define MAX_PREFETCH_BYTES (8 * MIB)

/* In a crowd, the batches of the other streams fill the GPU as this one's units would. */
static int64_t units_on_gpu(const struct launch_context *context)
{
    return (int64_t)context->header.facts.units * (context->is_crowded ? MAX_STREAMS : 1);
}

gpud_status enqueue_candidate(const struct launch_context *context, const struct node *node,
                              struct candidate candidate, void *state, gpud_error *err)
{
    switch (candidate.kind) {
    case CANDIDATE_VARIANT:
        return launch_kernel(context, &node->variants[candidate.index], err);
    case CANDIDATE_LIBRARY:
        return library_for(node->steps)->enqueue(state, node, context, err);
    case CANDIDATE_STEPS:
        return enqueue_nodes(context, node->children, node->child_count, err);
    default:
        return launch_kernel(context, own_launch(node, units_on_gpu(context)), err);
    }
}

static gpud_status steer(const struct launch_context *context, const struct node *node,
                         cudaGraphConditionalHandle condition, bool starts, gpud_error *err)
{
    const struct loop *loop = &node->steps->loop;
    const struct loop_call call = {condition, context->loop_depth - 1, (unsigned)loop->trips,
                                   starts, context->executable->plan->program.loop_fault};
    return launch_service(context, SERVICE_STEER, 1,
                          (void *[3]){buffer_address(context, loop->active, 0)}, &call, err);
}

/* Adds a WHILE node after what has been captured, and gives its empty body. */
static cudaError_t add_while_node(cudaStream_t stream, cudaGraphConditionalHandle condition,
                                  cudaGraph_t *body)
{
    enum cudaStreamCaptureStatus capturing;
    cudaGraph_t graph;
    const cudaGraphNode_t *before;
    size_t count;
    cudaGraphNode_t node;
    struct cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional,
                                             .conditional = {condition, cudaGraphCondTypeWhile, 1}};
    cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &capturing, NULL, &graph, &before, NULL, &count);
    if (error == cudaSuccess)
        error = cudaGraphAddNode(&node, graph, before, NULL, count, &parameters);
    if (error == cudaSuccess)
        error = cudaStreamUpdateCaptureDependencies(stream, &node, NULL, 1,
                                                    cudaStreamSetCaptureDependencies);
    if (error == cudaSuccess)
        *body = parameters.conditional.phGraph_out[0];
    return error;
}

static gpud_status capture_body(struct launch_context inner, const struct node *node,
                                cudaGraphConditionalHandle condition, cudaGraph_t body,
                                gpud_error *err)
{
    gpud_status status = cuda_check(cudaStreamCreateWithFlags(&inner.stream, cudaStreamNonBlocking),
                                    "making a stream", err);
    if (status != GPUD_OK)
        return status;
    status = cuda_check(cudaStreamBeginCaptureToGraph(inner.stream, body, NULL, NULL, 0,
                                                      cudaStreamCaptureModeRelaxed),
                        "capturing a loop", err);
    if (status == GPUD_OK) {
        status = enqueue_nodes(&inner, node->children, node->child_count, err);
        if (status == GPUD_OK)
            status = steer(&inner, node, condition, false, err);
        cudaError_t error = cudaStreamEndCapture(inner.stream, NULL);
        status = status == GPUD_OK ? cuda_check(error, "capturing a loop", err) : status;
    }
    cudaStreamDestroy(inner.stream);
    return status;
}

static gpud_status enqueue_while(const struct launch_context *context, const struct node *node,
                                 gpud_error *err)
{
    if (context->loop_depth == MAX_LOOP_DEPTH)
        return error_set(err, GPUD_UNSUPPORTED, "loops are nested more than %d deep",
                         MAX_LOOP_DEPTH);
    struct launch_context inner = *context;
    inner.overlaps = false;
    inner.header.turn_counter = &context->header.stream->turns[inner.loop_depth++];

    enum cudaStreamCaptureStatus capturing;
    cudaGraph_t graph, body = NULL;
    cudaGraphConditionalHandle condition = 0;
    cudaError_t error =
        cudaStreamGetCaptureInfo(context->stream, &capturing, NULL, &graph, NULL, NULL, NULL);
    if (error == cudaSuccess)
        error = cudaGraphConditionalHandleCreate(&condition, graph, 0, 0);
    gpud_status status = cuda_check(error, "capturing a loop", err);
    if (status == GPUD_OK)
        status = steer(&inner, node, condition, true, err);
    if (status == GPUD_OK)
        status =
            cuda_check(add_while_node(context->stream, condition, &body), "capturing a loop", err);
    return status == GPUD_OK ? capture_body(inner, node, condition, body, err) : status;
}

static gpud_status enqueue_loop(const struct launch_context *context, const struct node *node,
                                gpud_error *err)
{
    const struct loop *loop = &node->steps->loop;
    struct launch_context inner = *context;
    inner.repeats = (context->repeats + 1) * loop->trips - 1;
    if (loop->active != NO_BUFFER || context->executable->is_quick ||
        (inner.repeats + 1) * (int64_t)node->step_count > MAX_UNROLLED_STEPS)
        return enqueue_while(context, node, err);
    gpud_status status = GPUD_OK;
    inner.header.turn_counter = NULL;
    for (inner.header.turn = 0; inner.header.turn < loop->trips && status == GPUD_OK;
         inner.header.turn++)
        status = enqueue_nodes(&inner, node->children, node->child_count, err);
    return status;
}

static gpud_status enqueue_node(const struct launch_context *context, const struct node *node,
                                gpud_error *err)
{
    if (node->kind == NODE_LOOP)
        return enqueue_loop(context, node, err);
    if (node->kind == NODE_LAUNCH || context->runs_plainly)
        return enqueue_candidate(context, node, plain_candidate(node), NULL, err);
    struct choice *choice = context->bucket->choices[node->id];
    const struct candidate candidate =
        context->is_crowded ? choice->winners.crowded : choice->winners.alone;
    if (candidate.kind != CANDIDATE_LIBRARY)
        return enqueue_candidate(context, node, candidate, NULL, err);
    pthread_mutex_lock(&choice->lock);
    gpud_status status = enqueue_candidate(context, node, candidate, choice->state, err);
    pthread_mutex_unlock(&choice->lock);
    return status;
}

/* Where a plan's weights do not stay in L2, each kernel fetches those of the node after it. */
static void announce_weight(struct launch_context *context, const struct node *next)
{
    const struct plan *plan = context->executable->plan;
    context->header.upcoming_bytes = 0;
    for (size_t i = 0; next && context->executable->streams_weights && i < next->step_count; i++) {
        if (!step_epilogue(&next->steps[i]))
            continue;
        const struct buffer *right = &plan->program.buffers[step_operand(&next->steps[i], true)];
        if (right->storage != STORAGE_WEIGHT)
            return;
        context->header.upcoming = context->weights[right->index];
        context->header.upcoming_bytes =
            (unsigned)min_size(plan->weights[right->index].bytes, MAX_PREFETCH_BYTES) / 16 * 16;
        return;
    }
}

gpud_status enqueue_nodes(const struct launch_context *context, const struct node *nodes,
                          size_t count, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    struct launch_context own = *context;
    for (size_t i = 0; i < count && status == GPUD_OK; i++) {
        announce_weight(&own, i + 1 < count ? &nodes[i + 1] : NULL);
        status = enqueue_node(&own, &nodes[i], err);
        /* Only a kernel can be overlapped, and a loop may have ended with a WHILE node. */
        own.overlaps = context->overlaps && nodes[i].kind != NODE_LOOP;
    }
    return status;
}
