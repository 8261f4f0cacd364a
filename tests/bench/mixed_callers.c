/* gpud-mixed-callers: times threads that send one model calls of different shapes, from the very
 * first call. Each .npz file is one call, with its arrays in the model's order. Prints a JSON
 * object with the calls that were answered after the warm-up, and the longest of all the calls.
 */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/files/file.h"
#include "common/clock.h"

#define THREADS 32
#define FIRST_FILE 6

struct run {
    gpud_model *model;
    struct tensors *calls;
    size_t call_count, output_bytes;
    uint64_t warm_ns, end_ns;
};

struct caller {
    const struct run *run;
    pthread_t thread;
    unsigned seed;
    uint64_t calls, longest_ns;
};

static void check(gpud_status status, const gpud_error *err)
{
    if (status == GPUD_OK)
        return;
    fprintf(stderr, "gpud-mixed-callers: %s\n", err->message);
    _Exit(1);
}

static void *allocate(size_t count, size_t bytes)
{
    void *memory = calloc(count, bytes);
    check(memory ? GPUD_OK : GPUD_NO_MEMORY, &(gpud_error){.message = "out of memory"});
    return memory;
}

static void *call_repeatedly(void *argument)
{
    struct caller *self = argument;
    const struct run *run = self->run;
    void *data = allocate(1, run->output_bytes);
    for (uint64_t start_ns; (start_ns = clock_now_ns()) < run->end_ns;) {
        const struct tensors *call = &run->calls[(size_t)rand_r(&self->seed) % run->call_count];
        gpud_tensor output = {.data = data, .bytes = run->output_bytes};
        gpud_error err;
        check(gpud_infer(run->model, call->items, call->count, &output, 1, NULL, &err), &err);
        const uint64_t end_ns = clock_now_ns();
        self->calls += end_ns >= run->warm_ns && end_ns < run->end_ns;
        self->longest_ns = max_size(self->longest_ns, end_ns - start_ns);
    }
    free(data);
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc <= FIRST_FILE) {
        puts(
            "Usage: gpud-mixed-callers SERVER MODEL WARM_SECONDS SECONDS OUTPUT_BYTES CALL.npz...");
        return 2;
    }
    gpud_error err;
    gpud_client *client;
    struct run run = {.call_count = (size_t)argc - FIRST_FILE,
                      .output_bytes = strtoull(argv[5], NULL, 10)};
    run.calls = allocate(run.call_count, sizeof *run.calls);
    for (size_t i = 0; i < run.call_count; i++)
        check(file_read(argv[FIRST_FILE + i], &run.calls[i], &err), &err);
    check(gpud_connect(argv[1], NULL, &client, &err), &err);
    check(gpud_model_open(client, argv[2], NULL, &run.model, &err), &err);
    run.warm_ns = clock_now_ns() + (uint64_t)(strtod(argv[3], NULL) * NS_PER_S);
    run.end_ns = run.warm_ns + (uint64_t)(strtod(argv[4], NULL) * NS_PER_S);

    struct caller *all = allocate(THREADS, sizeof *all);
    for (unsigned i = 0; i < THREADS; i++) {
        all[i].run = &run;
        all[i].seed = i;
        check(pthread_create(&all[i].thread, NULL, call_repeatedly, &all[i]) ? GPUD_NO_MEMORY
                                                                             : GPUD_OK,
              &(gpud_error){.message = "cannot start a thread"});
    }
    uint64_t calls = 0, longest_ns = 0;
    for (unsigned i = 0; i < THREADS; i++) {
        pthread_join(all[i].thread, NULL);
        calls += all[i].calls;
        longest_ns = max_size(longest_ns, all[i].longest_ns);
    }
    printf("{\"calls\": %" PRIu64 ", \"longest_ns\": %" PRIu64 "}\n", calls, longest_ns);
    gpud_close(client);
    for (size_t i = 0; i < run.call_count; i++)
        tensors_free(&run.calls[i]);
    free(run.calls);
    free(all);
    return 0;
}
