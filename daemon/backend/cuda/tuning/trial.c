#include "backend/cuda/tuning/trial.h"

#include <math.h>
#include <stdlib.h>

#define TIMED_ROUNDS 3
#define ARRAY_BLOCKS 1024

/* A short node is repeated, so that its time is not that of launching a graph. */
#define SHORT_FLOPS 4e9
#define SHORT_REPEATS 8
#define LONG_REPEATS 2

/* A network's later layers may round differently, and now and then that flips a comparison. */
#define ELEMENTS_PER_FLIP 512

#define MAX_TRIAL_BUFFERS 1024

/* The start of a trial's own memory. The faults of its units follow. */
struct trial_memory {
    struct stream_memory stream;
    struct comparison comparisons[MAX_TRIAL_BUFFERS];
};

static size_t batch_bytes(const struct buffer *buffer, int64_t units)
{
    return buffer_bytes(buffer) * (size_t)(buffer->storage == STORAGE_WEIGHT ? 1 : units);
}

static size_t header_bytes(int64_t units)
{
    return align_up(sizeof(struct trial_memory) + (size_t)units * sizeof(unsigned),
                    ARENA_ALIGNMENT);
}

/* A table may be large, and its values matter to no product. */
static bool is_gathered(const struct step *step, int buffer)
{
    for (int i = 0; step->kind == STEP_KERNEL && i < step->kernel.instruction_count; i++) {
        if (step->kernel.instructions[i].kind == OP_GATHER &&
            step->kernel.instructions[i].buffer == buffer)
            return true;
    }
    return false;
}

/* Room for the weights of the largest region, and for a copy of what it leaves behind. All of that
 * lives at once, so it is no more than the arena and the outputs. */
size_t trial_bytes(const struct plan *plan)
{
    const struct program *program = &plan->program;
    size_t most = 0, results = program->arena_bytes * (size_t)plan->max_units, ends = 0;
    for (size_t i = 0; i < plan->signature->output_count; i++)
        results += align_up(plan->outputs[i].unit_bytes * (size_t)plan->max_units, ARENA_ALIGNMENT);
    for (const struct step *head = program->steps; head < program->steps + program->step_count;
         head = step_after(head)) {
        size_t bytes = 0;
        for (const struct step *step = head; step < step_after(head); step++) {
            int ids[MAX_STEP_READS];
            for (int i = step_reads(step, ids); i-- > 0;) {
                const struct buffer *buffer = &program->buffers[ids[i]];
                if (buffer->storage == STORAGE_WEIGHT && !is_gathered(step, ids[i]))
                    bytes += align_up(buffer_bytes(buffer), ARENA_ALIGNMENT);
            }
        }
        /* A chain may take in the entry kernels. */
        ends += head < program->steps + program->entry_count ? bytes : 0;
        most = max_size(most, bytes);
    }
    return header_bytes(plan->max_units) + ends + most + results;
}

/* ---- Laying out ---- */

static bool is_scattering_index(const struct step *step, int buffer)
{
    return step->kind == STEP_SCATTER && buffer == step->scatter.indices.buffer;
}

static float scale_for(const struct program *program, const struct step *step, int buffer)
{
    /* Updates that all met in two places would be far slower than real ones. */
    if (is_scattering_index(step, buffer))
        return (float)min_i64(step->scatter.size, 1 << 24);
    if (step_epilogue(step) && buffer == step_operand(step, true))
        return exp2f(-ceilf(log2f((float)product_numbers_of(program, step).depth) / 2));
    return step_epilogue(step) && buffer == step_operand(step, false) ? 1 : 0.5F;
}

static struct trial_buffer *note_buffer(struct trial *t, int id, bool *is_new)
{
    for (size_t i = 0; i < t->buffer_count; i++) {
        if (t->buffers[i].id == id) {
            *is_new = false;
            return &t->buffers[i];
        }
    }
    *is_new = true;
    struct trial_buffer *grown =
        t->buffer_count < MAX_TRIAL_BUFFERS
            ? region_grow(&t->memory, t->buffers, t->buffer_count, sizeof *grown)
            : NULL;
    if (!grown)
        return NULL;
    t->buffers = grown;
    grown[t->buffer_count] = (struct trial_buffer){id};
    return &grown[t->buffer_count++];
}

/* What is read before it is written gets filled, and what is used afterwards is a result. */
static bool lay_out_step(struct trial *t, const struct step *step, void **weights, char **free)
{
    const struct executable *e = t->p->executable;
    const struct program *program = &e->plan->program;
    const size_t last = (size_t)(t->node->steps - program->steps) + t->node->step_count;
    int ids[MAX_STEP_BUFFERS];
    const int reads = step_reads(step, ids);
    for (int i = 0, count = reads + step_writes(step, ids + reads); i < count; i++) {
        const struct buffer *buffer = &program->buffers[ids[i]];
        bool is_new, is_table = buffer->storage == STORAGE_WEIGHT && is_gathered(step, ids[i]);
        if (buffer->storage == STORAGE_NONE || is_table)
            continue;
        struct trial_buffer *own = note_buffer(t, ids[i], &is_new);
        if (!own)
            return false;
        if (i < reads && (is_new || (own->scale != 0 && is_scattering_index(step, ids[i]))))
            own->scale = scale_for(program, step, ids[i]);
        if (is_new && buffer->storage == STORAGE_WEIGHT)
            weights[buffer->index] = *free;
        else if (i >= reads && !own->expected &&
                 (buffer->storage == STORAGE_OUTPUT || e->schedule.lives[ids[i]].last > last))
            own->expected = *free;
        else
            continue;
        *free += align_up(batch_bytes(buffer, t->context.bucket->units), ARENA_ALIGNMENT);
    }
    return true;
}

gpud_status trial_open(struct trial *t, const struct preparation *p, const struct node *node,
                       const struct bucket *bucket, gpud_error *err)
{
    const struct executable *e = p->executable;
    const struct plan *plan = e->plan;
    if (!p->binding->scratch)
        return error_set(err, GPUD_NO_MEMORY, "there is no memory for trying kernels");
    char *scratch = p->binding->scratch, *free = scratch + gpu_arena_bytes(&p->gpu->backend, plan);
    struct trial_memory *own = (struct trial_memory *)free;
    *t = (struct trial){p, node, .comparisons = own->comparisons};
    void **weights =
        (void **)region_copy(&t->memory, (void *)e->weights, plan->weight_count * sizeof(void *));
    for (size_t i = 0; i < plan->signature->input_count; i++)
        t->inputs[i] = scratch + e->input_offsets[i];
    for (size_t i = 0; i < plan->signature->output_count; i++)
        t->outputs[i] = scratch + e->output_offsets[i];
    t->context = (struct launch_context){e,
                                         bucket,
                                         p->libraries->stream,
                                         scratch,
                                         weights,
                                         t->inputs,
                                         t->outputs,
                                         {.facts = {.time_left_ns = UINT64_MAX,
                                                    .faults = (unsigned *)(own + 1),
                                                    .units = (unsigned)bucket->units},
                                          .stream = &own->stream},
                                         .libraries = p->libraries};

    free += header_bytes(plan->max_units);
    int products = 0;
    bool laid_out = weights != NULL;
    for (const struct step *step = node->steps; step < node->steps + node->step_count && laid_out;
         step++) {
        laid_out = lay_out_step(t, step, weights, &free);
        products += step->kind == STEP_LOOP ? 2 : step_epilogue(step) != NULL;
        if (step_epilogue(step))
            t->term = scale_for(&plan->program, step, step_operand(step, true));
    }
    if (products != 1 || node->step_count > 3 || node == e->schedule.tail)
        t->term = 0;
    return laid_out ? GPUD_OK : error_no_memory(err);
}

void trial_close(struct trial *t)
{
    region_free(&t->memory);
}

/* ---- Arrays ---- */

static const struct buffer *buffer_of(const struct trial *t, const struct trial_buffer *own)
{
    return &t->p->executable->plan->program.buffers[own->id];
}

static struct array_call array_of(const struct trial *t, const struct trial_buffer *own)
{
    const struct buffer *buffer = buffer_of(t, own);
    const size_t size = dtype_size(buffer->dtype);
    struct array_call a = {batch_bytes(buffer, t->context.bucket->units) / size, (int)size,
                           ARRAY_INTEGERS, (unsigned)(own - t->buffers), own->scale};
    if (dtype_is_half(buffer->dtype))
        a.kind = buffer->dtype == GPUD_FLOAT16 ? ARRAY_FLOAT16 : ARRAY_BFLOAT16;
    else if (dtype_is_float(buffer->dtype))
        a.kind = size == sizeof(float) ? ARRAY_FLOAT32 : ARRAY_FLOAT64;
    return a;
}

/* The size of the last bit that the node's products keep. */
static float precision_of(const struct trial *t)
{
    float precision = 0x1p-16F;
    for (const struct step *step = t->node->steps; step < t->node->steps + t->node->step_count;
         step++) {
        gpud_dtype dtype =
            step_epilogue(step)
                ? t->p->executable->plan->program.buffers[step_operand(step, false)].dtype
                : GPUD_NO_DTYPE;
        if (dtype == GPUD_BFLOAT16)
            return 0x1p-7F;
        if (dtype == GPUD_FLOAT16 || (step_epilogue(step) && step_epilogue(step)->tf32))
            precision = 0x1p-10F;
    }
    return precision;
}

static struct array_call comparison_of(const struct trial *t, const struct trial_buffer *own,
                                       int64_t units)
{
    struct array_call a = array_of(t, own);
    a.count = batch_bytes(buffer_of(t, own), units) / (size_t)a.element_bytes;
    const float precision = precision_of(t);
    if (a.kind == ARRAY_INTEGERS) {
        a.count *= (unsigned)a.element_bytes;
    } else if (t->term > 0) {
        /* A long sum in bfloat16 is rounded where a library ends and our kernel goes on. */
        bool rounds_between = t->term < 4 * precision && (t->node->children || t->node->finish);
        a.relative = 2 * precision;
        a.absolute = rounds_between ? 4 * precision : t->term / 4;
    } else {
        a.relative = a.of_spread = 24 * precision;
    }
    return a;
}

static gpud_status launch_on_array(const struct trial *t, enum service_kernel kernel,
                                   void *const pointers[3], struct array_call a, gpud_error *err)
{
    return launch_service(&t->context, kernel,
                          min_i64(ceil_div((int64_t)a.count + 1, BLOCK_THREADS), ARRAY_BLOCKS),
                          pointers, &a, err);
}

static gpud_status enqueue_fills(const struct trial *t, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (const struct trial_buffer *own = t->buffers;
         own < t->buffers + t->buffer_count && status == GPUD_OK; own++) {
        void *address = buffer_address(&t->context, own->id, 0);
        if (own->scale == 0 && own->expected)
            status =
                cuda_check(cudaMemsetAsync(address, 0xff,
                                           batch_bytes(buffer_of(t, own), t->context.bucket->units),
                                           t->context.stream),
                           "clearing a result", err);
        else if (own->scale != 0 && !(t->is_filled && buffer_of(t, own)->storage == STORAGE_WEIGHT))
            status = launch_on_array(t, SERVICE_FILL, (void *[3]){address}, array_of(t, own), err);
    }
    return status;
}

/* ---- Runs ---- */

struct run {
    struct trial *t;
    struct candidate candidate;
    void *state;
    int repeats, rounds;
    int64_t units; /* Of a check. They may be fewer than the bucket's. */
    cudaGraphExec_t graph;
    cudaEvent_t marks[TIMED_ROUNDS + 1];
    cudaError_t error;
};

static gpud_status enqueue_data(void *argument, gpud_error *err)
{
    return enqueue_fills(((struct run *)argument)->t, err);
}

static gpud_status enqueue_repeats(void *argument, gpud_error *err)
{
    const struct run *r = argument;
    struct launch_context context = r->t->context;
    gpud_status status = GPUD_OK;
    for (int i = 0; i < r->repeats && status == GPUD_OK; i++) {
        status = enqueue_candidate(&context, r->t->node, r->candidate, r->state, err);
        context.overlaps = r->candidate.kind != CANDIDATE_STEPS ||
                           r->t->node->children[r->t->node->child_count - 1].kind != NODE_LOOP;
    }
    return status;
}

static gpud_status enqueue_reference(void *argument, gpud_error *err)
{
    const struct trial *t = ((struct run *)argument)->t;
    struct launch_context context = t->context;
    context.runs_plainly = true;
    gpud_status status =
        cuda_check(cudaMemsetAsync(t->comparisons, 0, t->buffer_count * sizeof *t->comparisons,
                                   context.stream),
                   "checking a kernel", err);
    if (status == GPUD_OK)
        status = enqueue_fills(t, err);
    if (status == GPUD_OK)
        status = enqueue_nodes(&context, t->node, 1, err);
    for (size_t i = 0; i < t->buffer_count && status == GPUD_OK; i++) {
        const struct trial_buffer *own = &t->buffers[i];
        if (own->expected)
            status =
                cuda_check(cudaMemcpyAsync(own->expected, buffer_address(&context, own->id, 0),
                                           batch_bytes(buffer_of(t, own), context.bucket->units),
                                           cudaMemcpyDeviceToDevice, context.stream),
                           "checking a kernel", err);
        if (own->expected && t->term == 0 && status == GPUD_OK)
            status =
                launch_on_array(t, SERVICE_MEASURE, (void *[3]){own->expected, &t->comparisons[i]},
                                array_of(t, own), err);
    }
    return status;
}

static gpud_status enqueue_check(void *argument, gpud_error *err)
{
    const struct run *r = argument;
    const struct trial *t = r->t;
    struct launch_context context = t->context;
    context.header.trims = r->units < context.bucket->units;
    gpud_status status = enqueue_fills(t, err);
    if (status == GPUD_OK)
        status = enqueue_candidate(&context, t->node, r->candidate, r->state, err);
    for (size_t i = 0; i < t->buffer_count && status == GPUD_OK; i++) {
        const struct trial_buffer *own = &t->buffers[i];
        if (own->expected)
            status = cuda_check(cudaMemsetAsync(&t->comparisons[i].mismatches, 0, sizeof(unsigned),
                                                t->context.stream),
                                "checking a kernel", err);
        if (own->expected && status == GPUD_OK)
            status = launch_on_array(t, SERVICE_COMPARE,
                                     (void *[3]){buffer_address(&t->context, own->id, 0),
                                                 own->expected, &t->comparisons[i]},
                                     comparison_of(t, own, r->units), err);
    }
    return status;
}

/* Device thread. When it is timed, the launch before the first mark is the warm-up. */
static void start(void *argument)
{
    struct run *r = argument;
    for (int i = 0; i <= r->rounds && r->error == cudaSuccess; i++) {
        r->error = cudaGraphLaunch(r->graph, r->t->context.stream);
        if (r->rounds && r->error == cudaSuccess)
            r->error = cudaEventRecord(r->marks[i], r->t->context.stream);
    }
}

static gpud_status run(struct run *r, gpud_status (*enqueue)(void *argument, gpud_error *err),
                       gpud_error *err)
{
    const struct preparation *p = r->t->p;
    const struct device_call *device = &p->binding->on_device;
    gpud_status status = library_context_capture(p->libraries, enqueue, r, &r->graph, err);
    if (status != GPUD_OK)
        return status;
    pthread_mutex_lock(&p->gpu->timing_lock);
    const bool runs_alone = r->rounds && device->hold_batches;
    if (runs_alone)
        device->hold_batches(device->self, true);
    const bool was_lost = p->gpu->backend.ops->is_lost(&p->gpu->backend);
    device->run(device->self, start, r);
    status = cuda_check_wait(cudaStreamSynchronize(r->t->context.stream), "trying a kernel", err);
    r->t->lost_device = status != GPUD_OK && !was_lost;
    if (runs_alone)
        device->hold_batches(device->self, false);
    pthread_mutex_unlock(&p->gpu->timing_lock);
    cudaGraphExecDestroy(r->graph);
    return status == GPUD_OK ? cuda_check(r->error, "trying a kernel", err) : status;
}

gpud_status trial_time(struct trial *t, struct candidate candidate, void *state, float *us,
                       gpud_error *err)
{
    gpud_status status = t->is_filled ? GPUD_OK : run(&(struct run){t}, enqueue_data, err);
    t->is_filled |= status == GPUD_OK;
    bool is_short = step_flops(t->node->steps) * (double)t->context.bucket->units < SHORT_FLOPS &&
                    t->node->step_count <= 3;
    struct run r = {t, candidate, state, is_short ? SHORT_REPEATS : LONG_REPEATS, TIMED_ROUNDS};
    for (int i = 0; i <= TIMED_ROUNDS && status == GPUD_OK; i++)
        status = cuda_check(cudaEventCreate(&r.marks[i]), "timing a kernel", err);
    if (status == GPUD_OK)
        status = run(&r, enqueue_repeats, err);
    /* The quickest round is the one that other work disturbed least. */
    *us = INFINITY;
    for (int i = 0; i <= TIMED_ROUNDS && r.marks[i]; i++) {
        float ms;
        if (status == GPUD_OK && i < TIMED_ROUNDS &&
            cudaEventElapsedTime(&ms, r.marks[i], r.marks[i + 1]) == cudaSuccess)
            *us = fminf(*us, ms * 1000 / (float)r.repeats);
        cudaEventDestroy(r.marks[i]);
    }
    return status;
}

static gpud_status check_units(struct trial *t, struct candidate candidate, void *state,
                               int64_t units, bool *is_right, gpud_error *err)
{
    struct comparison results[MAX_TRIAL_BUFFERS];
    gpud_status status =
        run(&(struct run){t, candidate, state, .units = units}, enqueue_check, err);
    if (status == GPUD_OK)
        status = t->p->gpu->backend.ops->download(&t->p->gpu->backend, results, t->comparisons,
                                                  t->buffer_count * sizeof *results, err);
    *is_right = status == GPUD_OK;
    const bool may_flip = t->term == 0 && t->node->children;
    for (size_t i = 0; i < t->buffer_count && *is_right; i++)
        *is_right = !t->buffers[i].expected ||
                    results[i].mismatches <=
                        (may_flip ? array_of(t, &t->buffers[i]).count / ELEMENTS_PER_FLIP : 0);
    return status;
}

gpud_status trial_check(struct trial *t, struct candidate candidate, void *state, bool *is_right,
                        gpud_error *err)
{
    struct gpu *gpu = t->p->gpu;
    const int64_t units = t->context.bucket->units;
    gpud_status status = t->has_reference ? GPUD_OK : run(&(struct run){t}, enqueue_reference, err);
    t->has_reference = status == GPUD_OK;
    t->is_filled |= t->has_reference;
    *is_right = false;
    if (status == GPUD_OK)
        status = check_units(t, candidate, state, units, is_right, err);
    if (!*is_right || !gpu->switches.check_all || units == 1 || t->p->executable->plan->is_mixed)
        return status;
    const unsigned fewer = (unsigned)(units + 1) / 2 - (units >= 4);
    *is_right = false;
    status = gpu->backend.ops->upload(&gpu->backend, &t->context.header.stream->facts.units, &fewer,
                                      sizeof fewer, err);
    return status == GPUD_OK ? check_units(t, candidate, state, fewer, is_right, err) : status;
}
