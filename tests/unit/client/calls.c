#include "calls.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct own_daemon gpud;
gpud_client *client;
gpud_model *net;

static int start(const char *address, uint32_t flags)
{
    gpud = (struct own_daemon){0};
    own_daemon_start(&gpud);
    gpud_connect_options options = {sizeof options, flags, PATIENCE_US};
    gpud_error err;
    if (gpud_connect(address, &options, &client, &err) != GPUD_OK ||
        gpud_model_open(client, "net", NULL, &net, &err) != GPUD_OK)
        fail_msg("%s", err.message);
    return 0;
}

int start_on_lanes(void **state)
{
    return start(gpud.socket, 0);
}

int start_on_socket(void **state)
{
    return start(gpud.socket, GPUD_CONNECT_NO_SHARED_MEMORY);
}

int start_on_tcp(void **state)
{
    return start(gpud.tcp, 0);
}

int stop_all(void **state)
{
    own_daemon_end(&gpud, SIGTERM);
    gpud_close(client);
    own_daemon_remove(&gpud);
    return 0;
}

void sum_init(struct sum *s, int64_t rows, int seed, float *memory)
{
    size_t count = (size_t)rows * WIDTH, bytes = count * sizeof(float);
    memory = memory ? memory : malloc(3 * bytes + 1);
    if (!memory)
        abort();
    for (size_t i = 0; i < count; i++) {
        memory[i] = (float)i;
        memory[count + i] = (float)seed;
        memory[2 * count + i] = -1;
    }
    *s = (struct sum){{{NULL, GPUD_FLOAT32, 2, {rows, WIDTH}, memory, bytes},
                       {NULL, GPUD_FLOAT32, 2, {rows, WIDTH}, memory + count, bytes}},
                      {.data = memory + 2 * count, .bytes = bytes},
                      memory};
}

void sum_free(struct sum *s)
{
    free(s->memory);
}

bool sum_is_right(const struct sum *s)
{
    size_t count = (size_t)s->inputs[0].shape[0] * WIDTH;
    const float *sums = s->output.data;
    for (size_t i = 0; i < count; i++) {
        if (sums[i] != (float)i + s->memory[count + i])
            return false;
    }
    return s->output.dtype == GPUD_FLOAT32 && s->output.rank == 2 &&
           s->output.shape[0] == s->inputs[0].shape[0] && s->output.shape[1] == WIDTH;
}

gpud_status sum_infer(struct sum *s, uint64_t timeout_us)
{
    gpud_call_options options = {sizeof options, .timeout_us = timeout_us};
    return gpud_infer(net, s->inputs, 2, &s->output, 1, &options, &s->err);
}

gpud_status sum_submit(struct sum *s, gpud_queue *queue, uint64_t timeout_us)
{
    /* The array of inputs need not outlast the submitting. */
    gpud_tensor inputs[] = {s->inputs[0], s->inputs[1]};
    gpud_call_options options = {sizeof options, .timeout_us = timeout_us};
    return gpud_submit(queue, net, inputs, 2, &s->output, 1, &options, s, &s->err);
}

bool call_is_right(int64_t rows, int seed)
{
    struct sum s;
    sum_init(&s, rows, seed, NULL);
    gpud_status status = sum_infer(&s, 0);
    if (status != GPUD_OK)
        fprintf(stderr, "%s\n", s.err.message);
    bool right = status == GPUD_OK && sum_is_right(&s);
    sum_free(&s);
    return right;
}

long status_number(const char *key)
{
    char *json;
    assert_int_equal(gpud_report(client, "status", &json, NULL), GPUD_OK);
    const char *found = strstr(json, key);
    long number = found ? strtol(found + strlen(key) + strlen("\":"), NULL, 10) : -1;
    gpud_free(json);
    assert_true(number >= 0);
    return number;
}
