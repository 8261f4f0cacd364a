/* gpud-search-callers: times 128 blocking callers of float32 models, one row each. A model's first
 * input is the observation; a second, "h", is fed from its second output, "h_next". Prints a JSON
 * object with the calls a second, and the first number of each caller's eighth answer.
 */
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#include "gpud/gpud.h"

#define THREADS 128
#define FIRST_MODEL 4
#define CHECKED_STEP 7

struct caller {
    gpud_model *model;
    const char *mode;
    uint64_t warm_ns, end_ns, calls;
    pthread_t thread;
    int number;
    float checked;
};

static void check(gpud_status status, const gpud_error *err)
{
    if (status == GPUD_OK)
        return;
    fprintf(stderr, "gpud-search-callers: %s\n", err->message);
    _Exit(1);
}

/* Zeros for one row; or nothing, for a port that the model lacks. */
static gpud_tensor row_of(const gpud_port *port)
{
    if (!port)
        return (gpud_tensor){0};
    gpud_tensor row = {port->name, port->dtype, port->rank, .bytes = sizeof(float)};
    for (int axis = 0; axis < port->rank; axis++)
        row.bytes *= (size_t)(row.shape[axis] = axis == 0 ? 1 : port->shape[axis]);
    row.data = calloc(1, row.bytes);
    return row;
}

static void *call_repeatedly(void *argument)
{
    struct caller *self = argument;
    gpud_tensor in[2], out[2];
    for (size_t i = 0; i < 2; i++) {
        in[i] = row_of(gpud_model_input(self->model, i));
        out[i] = row_of(gpud_model_output(self->model, i));
    }
    gpud_error err;
    gpud_call_options options = {sizeof options};
    if (strcmp(self->mode, "state") == 0)
        check(gpud_state_open(self->model, &out[1].name, &in[1].name, 1, 1, NULL, &options.state,
                              &err),
              &err);
    size_t count = options.state ? 1 : gpud_model_input_count(self->model);
    bool repeats = strcmp(self->mode, "repeats") == 0;
    float *x = in[0].data;
    if (!x)
        abort();
    x[0] = (float)self->number / THREADS;
    for (uint64_t step = 0, now_ns = 0; now_ns < self->end_ns || step <= CHECKED_STEP; step++) {
        x[1] = (float)(repeats ? step | 1 : step) / 1024;
        check(gpud_infer(self->model, in, count, out, count, &options, &err), &err);
        void *next = out[1].data;
        out[1].data = in[1].data;
        in[1].data = next;
        if (step == CHECKED_STEP)
            self->checked = *(float *)out[0].data;
        now_ns = clock_now_ns();
        self->calls += now_ns >= self->warm_ns && now_ns < self->end_ns;
    }
    for (size_t i = 0; i < 2; i++) {
        free(in[i].data);
        free(out[i].data);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc <= FIRST_MODEL) {
        puts("Usage: gpud-search-callers SERVER host|state|repeats SECONDS MODEL...");
        return 2;
    }
    static struct caller all[THREADS];
    gpud_error err;
    gpud_client *client;
    check(gpud_connect(argv[1], NULL, &client, &err), &err);
    for (int i = 0; i < THREADS; i++)
        check(gpud_model_open(client, argv[FIRST_MODEL + i % (argc - FIRST_MODEL)], NULL,
                              &all[i].model, &err),
              &err);
    double seconds = strtod(argv[3], NULL);
    uint64_t warm_ns = clock_now_ns() + (uint64_t)(seconds / 2 * NS_PER_S), calls = 0;
    for (int i = 0; i < THREADS; i++) {
        all[i] = (struct caller){all[i].model, argv[2], warm_ns,
                                 warm_ns + (uint64_t)(seconds * NS_PER_S), .number = i};
        if (pthread_create(&all[i].thread, NULL, call_repeatedly, &all[i]) != 0)
            check(GPUD_NO_MEMORY, &(gpud_error){.message = "cannot start a thread"});
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(all[i].thread, NULL);
        calls += all[i].calls;
        printf("%s%.9g", i ? ", " : "{\"answers\": [", (double)all[i].checked);
    }
    printf("], \"rate\": %.0f}\n", (double)calls / seconds);
    gpud_close(client);
    return 0;
}
