/* gpud-mixed-callers: times threads that send one model calls of different shapes, from the very
 * first call. Each .npz file is one call, with its arrays in the model's order. For each
 * line that it reads, it prints a JSON object with the time since the start, the calls answered so
 * far, and the longest of those since the line before. It ends with its input.
 */
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/files/file.h"
#include "common/clock.h"
#include "require.h"

#define THREADS 32
#define FIRST_FILE 4

struct run {
    gpud_model *model;
    struct tensors *calls;
    size_t call_count, output_bytes;
    atomic_bool has_ended;
};

struct caller {
    const struct run *run;
    pthread_t thread;
    unsigned seed;
    _Atomic uint64_t calls, longest_ns;
};

static void *call_repeatedly(void *argument)
{
    struct caller *self = argument;
    const struct run *run = self->run;
    void *data = zeros(run->output_bytes);
    while (!run->has_ended) {
        const uint64_t start_ns = clock_now_ns();
        const struct tensors *call = &run->calls[(size_t)rand_r(&self->seed) % run->call_count];
        gpud_tensor output = {.data = data, .bytes = run->output_bytes};
        gpud_error err;
        check(gpud_infer(run->model, call->items, call->count, &output, 1, NULL, &err), &err);
        const uint64_t took_ns = clock_now_ns() - start_ns;
        self->calls++;
        if (took_ns > self->longest_ns)
            self->longest_ns = took_ns;
    }
    free(data);
    return NULL;
}

static void report(struct caller *all, uint64_t start_ns)
{
    uint64_t calls = 0, longest_ns = 0;
    for (struct caller *each = all; each < all + THREADS; each++) {
        calls += each->calls;
        longest_ns = max_size(longest_ns, atomic_exchange(&each->longest_ns, 0));
    }
    printf("{\"ns\": %" PRIu64 ", \"calls\": %" PRIu64 ", \"longest_ns\": %" PRIu64 "}\n",
           clock_now_ns() - start_ns, calls, longest_ns);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    if (argc <= FIRST_FILE) {
        puts("Usage: gpud-mixed-callers SERVER MODEL OUTPUT_BYTES CALL.npz...");
        return 2;
    }
    gpud_error err;
    gpud_client *client;
    struct run run = {.call_count = (size_t)argc - FIRST_FILE,
                      .output_bytes = strtoull(argv[3], NULL, 10)};
    run.calls = zeros(run.call_count * sizeof *run.calls);
    for (size_t i = 0; i < run.call_count; i++)
        check(file_read(argv[FIRST_FILE + i], &run.calls[i], &err), &err);
    check(gpud_connect(argv[1], NULL, &client, &err), &err);
    check(gpud_model_open(client, argv[2], NULL, &run.model, &err), &err);

    const uint64_t start_ns = clock_now_ns();
    struct caller *all = zeros(THREADS * sizeof *all);
    for (unsigned i = 0; i < THREADS; i++) {
        all[i].run = &run;
        all[i].seed = i;
        require(pthread_create(&all[i].thread, NULL, call_repeatedly, &all[i]) == 0,
                "cannot start a thread");
    }
    for (int c; (c = getchar()) != EOF;) {
        if (c == '\n')
            report(all, start_ns);
    }
    run.has_ended = true;
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(all[i].thread, NULL);
    gpud_close(client);
    for (size_t i = 0; i < run.call_count; i++)
        tensors_free(&run.calls[i]);
    free(run.calls);
    free(all);
    return 0;
}
