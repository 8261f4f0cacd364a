/* gpud-callers: times processes and threads that call one model, for the benchmarks.
 *
 * Every array of the .npz files has one more axis in front than its tensor, over the cases.
 * Prints a JSON object. Wrong answers are counted there, and do not change the exit status.
 */
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/callers.h"
#include "cli/files/file.h"
#include "cli/options.h"

/* Copying every answer would disturb the timing of large ones. */
#define ROUNDS_BETWEEN_COPIES 50

struct settings {
    const char *server, *expected, *expected_even, *outputs;
    int64_t processes, threads, calls;
    double seconds, warm_seconds, row_tolerance;
    bool use_buffers;
};

#define AT(field) offsetof(struct settings, field)
static const struct option_def options[] = {
    {"--server", OPTION_TEXT, AT(server), 0, NULL, "PATH", "the daemon"},
    {"--processes", OPTION_COUNT, AT(processes), 256, NULL, "N", "each has its own client"},
    {"--threads", OPTION_COUNT, AT(threads), MAX_CALLERS, NULL, "N", "in each process"},
    {"--warm", OPTION_DECIMAL, AT(warm_seconds), 3600, NULL, "S", "seconds before timing starts"},
    {"--seconds", OPTION_DECIMAL, AT(seconds), 3600, NULL, "S", "the least time"},
    {"--calls", OPTION_COUNT, AT(calls), INT32_MAX, NULL, "N", "the least calls of each thread"},
    {"--buffers", OPTION_FLAG, AT(use_buffers), 0, NULL, NULL, "use library buffers, not malloc"},
    {"--expected", OPTION_TEXT, AT(expected), 0, NULL, "NPZ", "check every answer against these"},
    {"--expected-even", OPTION_TEXT, AT(expected_even), 0, NULL, "NPZ",
     "and those of even versions against these instead"},
    {"--row-tolerance", OPTION_DECIMAL, AT(row_tolerance), 1, NULL, "T",
     "relative to the root-mean-square norm of the cases"},
    {"--outputs", OPTION_TEXT, AT(outputs), 0, NULL, "NPZ", "save one caller's answers"},
};

/* In memory that a process shares with its parent. */
struct result {
    atomic_llong checked, wrong;
    struct timings timings;
};

struct job {
    struct settings settings;
    const char *model_name;
    struct tensors inputs, expected, expected_even;
    size_t case_count;

    /* Each process has its own from here on. */
    gpud_model *model;
    struct region memory;
    gpud_tensor *cases, *answers, *even_answers; /* Case by case, in the model's order. */
    double *bounds;                              /* For each output. */
    struct tensors saved;
    gpud_error save_error;
    struct result *result;
};

typedef const gpud_port *port_getter(const gpud_model *model, size_t index);

static gpud_status split_cases(struct job *job, const struct tensors *arrays, port_getter *port,
                               size_t port_count, gpud_tensor **cases, gpud_error *err)
{
    *cases = region_alloc(&job->memory, job->case_count * port_count, sizeof **cases);
    if (!*cases)
        return error_no_memory(err);
    for (size_t p = 0; p < port_count; p++) {
        const char *name = port(job->model, p)->name;
        const gpud_tensor *array = tensors_find(arrays, name);
        if (!array || array->rank < 1 || (size_t)array->shape[0] != job->case_count)
            return error_set(err, GPUD_INVALID, "'%s' needs %zu cases", name, job->case_count);
        for (size_t i = 0; i < job->case_count; i++) {
            gpud_tensor *tensor = &(*cases)[i * port_count + p];
            *tensor = (gpud_tensor){.dtype = array->dtype, .rank = array->rank - 1};
            memcpy(tensor->shape, array->shape + 1, (size_t)tensor->rank * sizeof *tensor->shape);
            tensor->bytes = array->bytes / job->case_count;
            tensor->data = (char *)array->data + i * tensor->bytes;
        }
    }
    return GPUD_OK;
}

/* With no `b`, the square of a's norm. */
static double squared_distance(const gpud_tensor *a, const gpud_tensor *b)
{
    double sum = 0;
    for (size_t i = 0, count = tensor_count(a); i < count; i++) {
        double difference = element_get_float(a->dtype, a->data, i) -
                            (b ? element_get_float(b->dtype, b->data, i) : 0);
        sum += difference * difference;
    }
    return sum;
}

static gpud_status prepare_checks(struct job *job, gpud_error *err)
{
    size_t count = gpud_model_output_count(job->model);
    gpud_status status =
        split_cases(job, &job->expected, gpud_model_output, count, &job->answers, err);
    job->even_answers = job->answers;
    if (status == GPUD_OK && job->settings.expected_even)
        status = split_cases(job, &job->expected_even, gpud_model_output, count, &job->even_answers,
                             err);
    if (status != GPUD_OK)
        return status;
    if (!(job->bounds = region_alloc(&job->memory, count, sizeof *job->bounds)))
        return error_no_memory(err);
    for (size_t p = 0; p < count; p++) {
        const gpud_tensor *all =
            tensors_find(&job->expected, gpud_model_output(job->model, p)->name);
        double mean_square = squared_distance(all, NULL) / (double)job->case_count;
        job->bounds[p] = job->settings.row_tolerance * sqrt(mean_square);
    }
    return GPUD_OK;
}

static bool is_right(const gpud_tensor *actual, const gpud_tensor *expected, double bound)
{
    struct shape shape = tensor_shape(actual), expected_shape = tensor_shape(expected);
    if (actual->dtype != expected->dtype || !shape_equal(&shape, &expected_shape))
        return false;
    if (!dtype_is_float(actual->dtype))
        return memcmp(actual->data, expected->data, expected->bytes) == 0;
    return sqrt(squared_distance(actual, expected)) <= bound; /* False for a NaN. */
}

static void check_answer(void *context, const struct answer *answer)
{
    struct job *job = context;
    size_t count = gpud_model_output_count(job->model);
    const gpud_tensor *answers = answer->version % 2 ? job->answers : job->even_answers;
    const gpud_tensor *expected = &answers[answer->case_index * count];
    bool right = true;
    for (size_t p = 0; right && p < count; p++)
        right = is_right(&answer->outputs[p], &expected[p], job->bounds[p]);
    job->result->checked++;
    if (!right)
        job->result->wrong++;
}

static void save_answer(void *context, const struct answer *answer)
{
    struct job *job = context;
    if (answer->call / job->case_count % ROUNDS_BETWEEN_COPIES != 0)
        return;
    for (size_t p = 0; p < gpud_model_output_count(job->model) && !job->save_error.status; p++) {
        const gpud_tensor *output = &answer->outputs[p];
        struct shape shape = {output->rank + 1, {(int64_t)job->case_count}};
        memcpy(shape.dims + 1, output->shape, (size_t)output->rank * sizeof *output->shape);
        gpud_tensor *all = p < job->saved.count ? &job->saved.items[p] : NULL;
        if (!all && tensors_add(&job->saved, gpud_model_output(job->model, p)->name, output->dtype,
                                &shape, &all, &job->save_error) != GPUD_OK)
            return;
        size_t bytes = all->bytes / job->case_count;
        memcpy((char *)all->data + answer->case_index * bytes, output->data, bytes);
    }
}

static gpud_status call_model(struct job *job, gpud_client *client, size_t process, gpud_error *err)
{
    const struct settings *s = &job->settings;
    gpud_status status = split_cases(job, &job->inputs, gpud_model_input,
                                     gpud_model_input_count(job->model), &job->cases, err);
    if (status == GPUD_OK && s->expected)
        status = prepare_checks(job, err);
    if (status != GPUD_OK)
        return status;
    struct callers callers = {
        .client = client,
        .model = job->model,
        .inputs = job->cases,
        .case_count = job->case_count,
        .first_case = process * job->case_count / (size_t)(s->processes * s->threads),
        .use_buffers = s->use_buffers,
        .threads = (size_t)s->threads,
        .warm_seconds = s->warm_seconds,
        .seconds = s->seconds,
        .least_calls = (uint64_t)s->calls,
        .on_answer = s->expected ? check_answer : (s->outputs ? save_answer : NULL),
        .context = job,
    };
    status = callers_run(&callers, &job->result->timings, err);
    if (status != GPUD_OK || !s->outputs)
        return status;
    if (job->save_error.status != GPUD_OK)
        return error_set(err, job->save_error.status, "%s", job->save_error.message);
    return file_write(s->outputs, job->saved.items, job->saved.count, err);
}

static int run_process(struct job *job, size_t process)
{
    gpud_error err;
    gpud_client *client = NULL;
    gpud_status status = gpud_connect(job->settings.server, NULL, &client, &err);
    if (status == GPUD_OK)
        status = gpud_model_open(client, job->model_name, NULL, &job->model, &err);
    if (status == GPUD_OK)
        status = call_model(job, client, process, &err);
    if (status != GPUD_OK)
        fprintf(stderr, "gpud-callers: %s\n", err.message);
    gpud_close(client);
    tensors_free(&job->saved);
    region_free(&job->memory);
    return status != GPUD_OK;
}

static gpud_status print_results(struct result *results, size_t count, gpud_error *err)
{
    for (size_t i = 1; i < count; i++) {
        timings_merge(&results->timings, &results[i].timings);
        results->checked += results[i].checked;
        results->wrong += results[i].wrong;
    }
    json_t *report = timings_report(&results->timings);
    bool failed = json_object_set_new(report, "checked", json_integer(results->checked)) ||
                  json_object_set_new(report, "wrong", json_integer(results->wrong)) ||
                  json_dumpf(report, stdout, JSON_REAL_PRECISION(8));
    json_decref(report);
    return failed ? error_no_memory(err) : GPUD_OK;
}

static gpud_status run_processes(struct job *job, gpud_error *err)
{
    size_t count = (size_t)job->settings.processes, succeeded = 0;
    struct result *results = mmap(NULL, count * sizeof *results, PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (results == MAP_FAILED)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        job->result = &results[i];
        if (fork() == 0)
            _exit(run_process(job, i));
    }
    for (int ending; wait(&ending) > 0;)
        succeeded += ending == 0;
    gpud_status status = succeeded == count
                             ? print_results(results, count, err)
                             : error_set(err, GPUD_INTERNAL, "%zu of %zu processes failed",
                                         count - succeeded, count);
    munmap(results, count * sizeof *results);
    return status;
}

static gpud_status read_cases(struct job *job, const char *path, gpud_error *err)
{
    const struct settings *s = &job->settings;
    if (s->outputs && (s->expected || s->processes * s->threads > 1))
        return error_set(err, GPUD_INVALID, "--outputs needs one caller, and no --expected");
    gpud_status status = file_read(path, &job->inputs, err);
    if (status != GPUD_OK)
        return status;
    job->case_count = (size_t)job->inputs.items[0].shape[0];
    if (job->case_count == 0)
        return error_set(err, GPUD_INVALID, "%s holds no cases", path);
    if (s->expected_even)
        status = file_read(s->expected_even, &job->expected_even, err);
    return status == GPUD_OK && s->expected ? file_read(s->expected, &job->expected, err) : status;
}

int main(int argc, char **argv)
{
    struct job job = {
        .settings = {.processes = 1,
                     .threads = 1,
                     .calls = 1,
                     .seconds = 1,
                     .warm_seconds = 0.1,
                     .row_tolerance = 1e-3},
    };
    struct operands operands = {(size_t)argc - 1, argv + 1};
    unsigned given;
    gpud_error err;
    gpud_status status =
        options_parse(options, ARRAY_LEN(options), &job.settings, &operands, &given, &err);
    if (status == GPUD_OK && operands.count != 2) {
        puts("Usage: gpud-callers MODEL INPUTS.npz [OPTION]...");
        options_print(options, ARRAY_LEN(options), ~0U);
        return 2;
    }
    job.model_name = operands.words[0];
    if (status == GPUD_OK)
        status = read_cases(&job, operands.words[1], &err);
    if (status == GPUD_OK)
        status = run_processes(&job, &err);
    if (status != GPUD_OK)
        fprintf(stderr, "gpud-callers: %s\n", err.message);
    tensors_free(&job.inputs);
    tensors_free(&job.expected);
    tensors_free(&job.expected_even);
    return status != GPUD_OK;
}
