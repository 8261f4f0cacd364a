#include "cli/callers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/region.h"

/* Keeps the threads' outputs on cache lines of their own. */
#define TENSOR_ALIGNMENT 256
#define LEAST_WARM_CALLS 5

struct callers_run {
    const struct callers *callers;
    size_t input_count, output_count;
    gpud_tensor *tensors; /* The inputs of each case, then the outputs of each thread. */
    size_t tensor_count;
    void *data; /* Of all the tensors. */
    struct region memory;
    uint64_t warm_ns, end_ns;
    atomic_bool failed;
};

struct caller {
    struct callers_run *run;
    pthread_t thread;
    size_t first_case;
    gpud_tensor *outputs;
    gpud_error err;
    struct timings timings;
};

static void *call_repeatedly(void *argument)
{
    struct caller *self = argument;
    struct callers_run *run = self->run;
    const struct callers *callers = run->callers;
    uint64_t version = 0;
    const gpud_call_options options = {sizeof options, .version = &version};
    for (uint64_t call = 0; !atomic_load(&run->failed); call++) {
        size_t index = (self->first_case + call) % callers->case_count;
        const gpud_tensor *inputs = &run->tensors[index * run->input_count];
        uint64_t start_ns = clock_now_ns();
        gpud_status status = gpud_infer(callers->model, inputs, run->input_count, self->outputs,
                                        run->output_count, &options, &self->err);
        uint64_t end_ns = clock_now_ns();
        if (status != GPUD_OK) {
            atomic_store(&run->failed, true);
            return self;
        }
        if (callers->on_answer)
            callers->on_answer(callers->context,
                               &(struct answer){index, call, self->outputs, version});
        if (start_ns >= run->warm_ns && call >= LEAST_WARM_CALLS)
            timings_add(&self->timings, start_ns, end_ns);
        if (end_ns >= run->end_ns && self->timings.calls >= callers->least_calls)
            break;
    }
    return NULL;
}

/* One call tells the sizes of the outputs, and has the daemon compile for these shapes. */
static gpud_status describe_tensors(struct callers_run *run, gpud_error *err)
{
    const struct callers *callers = run->callers;
    size_t inputs_end = callers->case_count * run->input_count;
    run->tensor_count = inputs_end + callers->threads * run->output_count;
    run->tensors = region_alloc(&run->memory, run->tensor_count, sizeof *run->tensors);
    if (!run->tensors)
        return error_no_memory(err);
    for (size_t i = 0; i < inputs_end; i++)
        run->tensors[i] = callers->inputs[i];

    gpud_tensor *outputs = &run->tensors[inputs_end];
    gpud_status status = gpud_infer(callers->model, run->tensors, run->input_count, outputs,
                                    run->output_count, NULL, err);
    for (size_t i = 0; i < run->output_count; i++) {
        size_t bytes = outputs[i].bytes;
        gpud_free(outputs[i].data);
        for (size_t thread = 0; thread < callers->threads; thread++)
            outputs[thread * run->output_count + i] = (gpud_tensor){.bytes = bytes};
    }
    return status;
}

static size_t room_for(const gpud_tensor *tensor)
{
    return align_up(max_size(tensor->bytes, 1), TENSOR_ALIGNMENT);
}

static gpud_status place_tensors(struct callers_run *run, gpud_error *err)
{
    size_t bytes = TENSOR_ALIGNMENT;
    for (size_t i = 0; i < run->tensor_count; i++)
        bytes += room_for(&run->tensors[i]);
    if (run->callers->use_buffers) {
        gpud_status status = gpud_buffer_alloc(run->callers->client, bytes, &run->data, err);
        if (status != GPUD_OK)
            return status;
    } else if (!(run->data = aligned_alloc(TENSOR_ALIGNMENT, bytes))) {
        return error_no_memory(err);
    }
    char *next = run->data;
    for (gpud_tensor *tensor = run->tensors; tensor < run->tensors + run->tensor_count; tensor++) {
        if (tensor->data)
            memcpy(next, tensor->data, tensor->bytes);
        tensor->data = next;
        next += room_for(tensor);
    }
    return GPUD_OK;
}

static gpud_status run_threads(struct callers_run *run, struct timings *timings, gpud_error *err)
{
    const struct callers *callers = run->callers;
    struct caller *all = region_alloc(&run->memory, callers->threads, sizeof *all);
    if (!all)
        return error_no_memory(err);
    gpud_tensor *outputs = &run->tensors[callers->case_count * run->input_count];
    run->warm_ns = clock_now_ns() + (uint64_t)(callers->warm_seconds * NS_PER_S);
    run->end_ns = run->warm_ns + (uint64_t)(callers->seconds * NS_PER_S);

    gpud_status status = GPUD_OK;
    size_t started = 0;
    for (; started < callers->threads; started++) {
        struct caller *caller = &all[started];
        caller->run = run;
        caller->first_case = callers->first_case + started * callers->case_count / callers->threads;
        caller->outputs = &outputs[started * run->output_count];
        int problem = pthread_create(&caller->thread, NULL, call_repeatedly, caller);
        if (problem) {
            status = error_set(err, GPUD_NO_MEMORY, "cannot start thread %zu of %zu: %s",
                               started + 1, callers->threads, strerror(problem));
            atomic_store(&run->failed, true);
            break;
        }
    }
    for (struct caller *caller = all; caller < all + started; caller++) {
        void *failed;
        pthread_join(caller->thread, &failed);
        timings_merge(timings, &caller->timings);
        if (failed && status == GPUD_OK)
            status = error_set(err, caller->err.status, "%s", caller->err.message);
    }
    return status;
}

gpud_status callers_run(const struct callers *callers, struct timings *timings, gpud_error *err)
{
    struct callers_run run = {
        .callers = callers,
        .input_count = gpud_model_input_count(callers->model),
        .output_count = gpud_model_output_count(callers->model),
    };
    gpud_status status = describe_tensors(&run, err);
    if (status == GPUD_OK)
        status = place_tensors(&run, err);
    if (status == GPUD_OK)
        status = run_threads(&run, timings, err);
    if (callers->use_buffers)
        gpud_buffer_free(callers->client, run.data, NULL);
    else
        free(run.data);
    region_free(&run.memory);
    return status;
}
