/* gpud-search-callers: times 128 blocking callers of float32 models, one row each, and prints their
 * calls a second. The callers take the models in turn. A model's last CARRIED outputs feed its last
 * inputs, and start from zeros in each episode.
 *
 * One thread first plays every episode alone and through the host. Each answer is compared with
 * that. The modes:
 *
 *   host     what is carried goes through the caller's memory, and no row comes twice
 *   state    it stays on the daemon
 *   repeats  each row is sent twice
 *   exact    the rows are those of the first play, and the answers must be equal to its own
 */
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/splitmix.h"
#include "require.h"

#define THREADS 128
#define FIRST_MODEL 5
#define PORTS 8
#define LEAST_EPISODES 8
#define TOLERANCE 1e-2

/* Set before any thread starts. */
static struct {
    const char *mode;
    size_t carried, steps; /* The steps are an episode's. */
    uint64_t warm_ns, end_ns;
} run;

struct caller {
    gpud_model *model;
    int number, episode;
    float **expected; /* For each step, the outputs that are not carried. */
    size_t input_count, output_count;
    gpud_tensor in[PORTS], out[PORTS];
    gpud_call_options options;
    uint64_t calls;
    pthread_t thread;
};

static bool mode_is(const char *name)
{
    return strcmp(run.mode, name) == 0;
}

static gpud_tensor row_of(const gpud_port *port)
{
    gpud_tensor row = {port->name, port->dtype, port->rank, .bytes = sizeof(float)};
    for (int axis = 0; axis < port->rank; axis++)
        row.bytes *= (size_t)(row.shape[axis] = axis == 0 ? 1 : port->shape[axis]);
    row.data = zeros(row.bytes);
    return row;
}

static void open_caller(struct caller *self, gpud_client *client, const char *name)
{
    gpud_error err;
    check(gpud_model_open(client, name, NULL, &self->model, &err), &err);
    self->input_count = gpud_model_input_count(self->model);
    self->output_count = gpud_model_output_count(self->model);
    require(self->input_count <= PORTS && self->output_count <= PORTS,
            "a model has too many ports");
    for (size_t i = 0; i < self->input_count; i++)
        self->in[i] = row_of(gpud_model_input(self->model, i));
    for (size_t i = 0; i < self->output_count; i++)
        self->out[i] = row_of(gpud_model_output(self->model, i));
    self->options.size = sizeof self->options;
}

static void open_state(struct caller *self)
{
    const char *outputs[PORTS], *inputs[PORTS];
    for (size_t i = 0; i < run.carried; i++) {
        outputs[i] = self->out[self->output_count - 1 - i].name;
        inputs[i] = self->in[self->input_count - 1 - i].name;
    }
    gpud_error err;
    check(gpud_state_open(self->model, outputs, inputs, run.carried, 1, NULL, &self->options.state,
                          &err),
          &err);
}

/* The first three numbers are too small to matter, and make each row new to a result cache. */
static void observe(const struct caller *self, uint64_t row)
{
    float *x = self->in[0].data;
    const uint64_t bits = splitmix((uint64_t)self->episode * run.steps + row % run.steps + 1);
    for (size_t i = 3; i < min_size(self->in[0].bytes / sizeof *x, 64); i++)
        x[i] = (float)(bits >> i & 1);
    if (mode_is("exact"))
        return;
    x[0] = (float)row * 1e-12F;
    x[1] = (float)self->number * 1e-12F;
    x[2] = (float)(run.warm_ns / NS_PER_MS % 1000000) * 1e-12F;
}

static void take_step(struct caller *self, uint64_t row)
{
    gpud_error err;
    const bool starts = row % run.steps == 0;
    const size_t left_out = self->options.state ? run.carried : 0;
    if (starts && self->options.state)
        check(gpud_state_reset(self->options.state, &err), &err);
    for (size_t i = 1; i <= run.carried - left_out; i++) {
        gpud_tensor *in = &self->in[self->input_count - i],
                    *out = &self->out[self->output_count - i];
        void *next = out->data;
        out->data = in->data;
        in->data = starts ? memset(next, 0, in->bytes) : next;
    }
    observe(self, row);
    check(gpud_infer(self->model, self->in, self->input_count - left_out, self->out,
                     self->output_count - left_out, &self->options, &err),
          &err);
}

static float **play_alone(struct caller *self)
{
    float **expected = (float **)zeros(run.steps * sizeof *expected);
    size_t bytes = 0;
    for (size_t i = 0; i < self->output_count - run.carried; i++)
        bytes += self->out[i].bytes;
    for (size_t step = 0; step < run.steps; step++) {
        take_step(self, step);
        char *next = (char *)(expected[step] = zeros(bytes));
        for (size_t i = 0; i < self->output_count - run.carried; next += self->out[i++].bytes)
            memcpy(next, self->out[i].data, self->out[i].bytes);
    }
    return expected;
}

static void check_answer(const struct caller *self, uint64_t row)
{
    const float *expected = self->expected[row % run.steps];
    double error = 0, norm = 0;
    for (size_t i = 0; i < self->output_count - run.carried; i++) {
        const float *got = self->out[i].data;
        for (size_t j = 0; j < self->out[i].bytes / sizeof *got; j++, expected++) {
            error += (double)(got[j] - *expected) * (double)(got[j] - *expected);
            norm += (double)*expected * (double)*expected;
        }
    }
    if (error <= (mode_is("exact") ? 0 : TOLERANCE * TOLERANCE * norm))
        return;
    fprintf(stderr, "gpud-search-callers: caller %d's row %d is off by %g of its norm\n",
            self->number, (int)row, sqrt(error / norm));
    _Exit(1);
}

static void *call_repeatedly(void *argument)
{
    struct caller *self = argument;
    const uint64_t repeats = mode_is("repeats") ? 2 : 1;
    for (uint64_t call = 0, now_ns = 0; now_ns < run.end_ns; call++) {
        take_step(self, run.steps * repeats + call / repeats);
        check_answer(self, call / repeats);
        now_ns = clock_now_ns();
        self->calls += now_ns >= run.warm_ns && now_ns < run.end_ns;
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc <= FIRST_MODEL || argc > FIRST_MODEL + THREADS) {
        puts("Usage: gpud-search-callers SERVER host|state|repeats|exact CARRIED SECONDS MODEL...");
        return 2;
    }
    run.mode = argv[2];
    run.carried = strtoul(argv[3], NULL, 10);
    run.steps = run.carried ? 32 : 2;
    const double seconds = strtod(argv[4], NULL);
    const int models = argc - FIRST_MODEL,
              episodes = models * (int)ceil_div(LEAST_EPISODES, models);

    static struct caller all[THREADS];
    gpud_error err;
    gpud_client *client;
    check(gpud_connect(argv[1], NULL, &client, &err), &err);
    for (int i = 0; i < THREADS; i++) {
        all[i] = (struct caller){.number = i, .episode = i % episodes};
        open_caller(&all[i], client, argv[FIRST_MODEL + i % models]);
        all[i].expected = i < episodes ? play_alone(&all[i]) : all[i % episodes].expected;
        if (mode_is("state"))
            open_state(&all[i]);
    }
    run.warm_ns = clock_now_ns() + (uint64_t)(seconds / 3 * NS_PER_S);
    run.end_ns = run.warm_ns + (uint64_t)(seconds * NS_PER_S);
    for (int i = 0; i < THREADS; i++) {
        require(pthread_create(&all[i].thread, NULL, call_repeatedly, &all[i]) == 0,
                "cannot start a thread");
    }
    uint64_t calls = 0;
    for (int i = 0; i < THREADS; i++) {
        pthread_join(all[i].thread, NULL);
        calls += all[i].calls;
    }
    printf("%.0f\n", (double)calls / seconds);
    gpud_close(client);
    return 0;
}
