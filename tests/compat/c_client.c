/* A user's program. It calls every function of the first release, and exits with 0 if all is well.
 *
 * Usage: c_client SERVER lanes|socket|tcp TRIPLE.onnx
 *
 * The daemon serves "net", which doubles rows of four numbers, and TRIPLE.onnx triples them.
 * The program prints the path of the library that it ran on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <gpud/gpud.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WIDTH 4
#define ROW_BYTES (WIDTH * sizeof(float))
#define MANY_ROWS 100000
#define CALLS 100
#define PATIENCE_US 60000000

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == GPUD_OK)

static gpud_error err;
static atomic_int messages_sent;
static float row[WIDTH] = {1, 2, 3, 4};

/* Stands in for libc's function, to show whether calls use a lane or fall back to the socket. */
ssize_t sendmsg(int socket, const struct msghdr *message, int flags)
{
    messages_sent++;
    return syscall(SYS_sendmsg, socket, message, flags);
}

static void check(bool holds, const char *text, int line)
{
    if (holds)
        return;
    fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, text, err.message);
    exit(1);
}

static gpud_tensor rows_of(float *data, int64_t rows)
{
    return (gpud_tensor){NULL, GPUD_FLOAT32, 2, {rows, WIDTH}, data, (size_t)rows * ROW_BYTES};
}

static bool is_scaled(const float *y, const float *x, size_t rows, float factor)
{
    for (size_t i = 0; i < rows * WIDTH; i++) {
        if (y[i] != factor * x[i])
            return false;
    }
    return true;
}

/* Returns the version that answered. */
static uint64_t expect_factor(gpud_model *model, float factor)
{
    uint64_t version = 0;
    gpud_call_options options = {sizeof options, 0, PATIENCE_US, &version, GPUD_PRIORITY_HIGH};
    gpud_tensor in = rows_of(row, 1), out = {.name = "y"};
    OK(gpud_infer(model, &in, 1, &out, 1, &options, &err));
    CHECK(out.dtype == GPUD_FLOAT32 && out.rank == 2 && out.shape[0] == 1 && out.shape[1] == WIDTH);
    CHECK(out.bytes == ROW_BYTES && is_scaled(out.data, row, 1, factor));
    gpud_free(out.data);
    return version;
}

static void use_descriptions(gpud_client *client, gpud_model *model)
{
    CHECK(gpud_version()[0] && strcmp(gpud_status_name(GPUD_NOT_FOUND), "not_found") == 0);
    CHECK(strcmp(gpud_dtype_name(GPUD_INT64), "int64") == 0 && gpud_dtype_size(GPUD_INT64) == 8);
    CHECK(gpud_model_input_count(model) == 1 && gpud_model_output_count(model) == 1);
    const gpud_port *x = gpud_model_input(model, 0), *y = gpud_model_output(model, 0);
    CHECK(strcmp(x->name, "x") == 0 && strcmp(y->name, "y") == 0 && x->dtype == GPUD_FLOAT32);
    CHECK(x->rank == 2 && x->shape[0] == -1 && x->shape[1] == WIDTH);

    char *json;
    OK(gpud_report(client, "models", &json, &err));
    CHECK(strstr(json, "\"net\"") != NULL);
    gpud_free(json);
}

static void use_blocking_calls(gpud_model *model, bool has_lanes)
{
    expect_factor(model, 2);
    int before = messages_sent;
    for (int i = 0; i < CALLS; i++)
        CHECK(expect_factor(model, 2) == 1);
    CHECK(has_lanes == (messages_sent - before < CALLS / 2));
}

static void use_refusals(gpud_client *client, gpud_model *model)
{
    gpud_model *absent;
    CHECK(gpud_model_open(client, "absent", NULL, &absent, &err) == GPUD_NOT_FOUND);
    CHECK(err.status == GPUD_NOT_FOUND && strstr(err.message, "absent"));
    gpud_tensor narrow = {NULL, GPUD_FLOAT32, 2, {2, WIDTH / 2}, row, ROW_BYTES}, out = {0};
    CHECK(gpud_infer(model, &narrow, 1, &out, 1, NULL, &err) == GPUD_INVALID);
    CHECK(gpud_load(client, "junk", "junk", 4, NULL, NULL, &err) == GPUD_INVALID);
}

/* `memory` has room for MANY_ROWS of input, and as many of output. */
static void use_memory(gpud_model *model, float *memory)
{
    float *x = memory, *y = memory + MANY_ROWS * WIDTH;
    for (int i = 0; i < MANY_ROWS * WIDTH; i++)
        x[i] = (float)i;
    gpud_tensor in = rows_of(x, MANY_ROWS), out = rows_of(y, MANY_ROWS);
    OK(gpud_infer(model, &in, 1, &out, 1, NULL, &err));
    CHECK(is_scaled(y, x, MANY_ROWS, 2));
}

static void use_large_tensors(gpud_client *client, gpud_model *model)
{
    static float ordinary[2 * MANY_ROWS * WIDTH];
    use_memory(model, ordinary);

    void *buffer;
    OK(gpud_buffer_alloc(client, sizeof ordinary, &buffer, &err));
    use_memory(model, buffer);
    OK(gpud_buffer_free(client, buffer, &err));
}

static void use_device_tensors(gpud_client *client, gpud_model *model)
{
    enum {
        X_OFFSET = 256,
        Y_OFFSET = 512,
        BYTES = 1024
    };
    gpud_device_options options = {sizeof options, GPUD_DEVICE_NO_WAIT, PATIENCE_US};
    gpud_device_tensor tensor;
    OK(gpud_device_alloc(client, BYTES, &options, &tensor, &err));
    OK(gpud_device_upload(client, tensor, X_OFFSET, row, ROW_BYTES, NULL, &err));

    gpud_tensor in = rows_of(NULL, 1), out = rows_of(NULL, 1);
    in.device = out.device = tensor;
    in.device_offset = X_OFFSET;
    out.device_offset = Y_OFFSET;
    OK(gpud_infer(model, &in, 1, &out, 1, NULL, &err));

    float y[WIDTH];
    OK(gpud_device_download(client, tensor, Y_OFFSET, y, sizeof y, NULL, &err));
    CHECK(is_scaled(y, row, 1, 2));
    OK(gpud_device_free(client, tensor, &err));
    CHECK(gpud_infer(model, &in, 1, &out, 1, NULL, &err) == GPUD_INVALID);
}

static void use_queue(gpud_client *client, gpud_model *model)
{
    static struct job {
        float x[WIDTH], y[WIDTH];
        gpud_tensor in, out;
        bool ended;
    } jobs[CALLS];
    struct job *cancelled = &jobs[CALLS - 1];

    gpud_queue *queue;
    OK(gpud_queue_open(client, &queue, &err));
    for (int i = 0; i < CALLS; i++) {
        struct job *job = &jobs[i];
        *job = (struct job){.x = {(float)i}, .in = rows_of(job->x, 1), .out = rows_of(job->y, 1)};
        OK(gpud_submit(queue, model, &job->in, 1, &job->out, 1, NULL, job, &err));
    }
    OK(gpud_cancel(queue, cancelled, &err));
    CHECK(poll(&(struct pollfd){gpud_queue_fd(queue), POLLIN}, 1, PATIENCE_US / 1000) == 1);

    for (int i = 0; i < CALLS; i++) {
        void *tag;
        gpud_status status = gpud_collect(queue, PATIENCE_US, &tag, &err);
        struct job *job = tag;
        CHECK(job && !job->ended);
        job->ended = true;
        if (job != cancelled || status != GPUD_CANCELLED)
            CHECK(status == GPUD_OK && is_scaled(job->y, job->x, 1, 2));
    }
    gpud_queue_close(queue);
}

static void load_from_memory(gpud_client *client, const char *path, uint64_t *version)
{
    char onnx[4096];
    FILE *file = fopen(path, "rb");
    CHECK(file != NULL);
    size_t bytes = fread(onnx, 1, sizeof onnx, file);
    fclose(file);
    OK(gpud_load(client, "mine", onnx, bytes, NULL, version, &err));
}

static void use_loading(gpud_client *client, const char *path)
{
    gpud_load_options options = {
        .size = sizeof options,
        .flags = GPUD_LOAD_NO_PERSIST,
        .timeout_us = PATIENCE_US,
        .precision = "bf16",
        .max_batch = 7,
        .batch_delay_us = 50,
        .priority = GPUD_PRIORITY_LOW,
        .keep_versions = 3,
        .warm_up = "x=2x4",
    };
    uint64_t first, second, third;
    load_from_memory(client, path, &first);
    OK(gpud_load_file(client, "mine", path, &options, &second, &err));

    float w[WIDTH * WIDTH] = {[0] = 5, [5] = 5, [10] = 5, [15] = 5};
    gpud_tensor weights = rows_of(w, WIDTH);
    weights.name = "w";
    OK(gpud_push_weights(client, "mine", &weights, 1, NULL, &third, &err));
    CHECK(first < second && second < third);

    char *json;
    OK(gpud_report(client, "models", &json, &err));
    CHECK(strstr(json, "\"bf16\"") && strstr(json, "\"max_batch\":7,"));
    gpud_free(json);

    /* The first of three versions still serves only if keep_versions arrived. */
    gpud_model *newest, *pinned;
    gpud_model_options pin = {sizeof pin, 0, first};
    OK(gpud_model_open(client, "mine", NULL, &newest, &err));
    OK(gpud_model_open(client, "mine", &pin, &pinned, &err));
    CHECK(expect_factor(newest, 5) == third && expect_factor(pinned, 3) == first);
    gpud_model_close(pinned);

    OK(gpud_unload(client, "mine", third, &err));
    CHECK(expect_factor(newest, 3) == second);
    gpud_model_close(newest);
    OK(gpud_unload(client, "mine", 0, &err));
    CHECK(gpud_model_open(client, "mine", NULL, &newest, &err) == GPUD_NOT_FOUND);
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    gpud_connect_options options = {.size = sizeof options, .timeout_us = PATIENCE_US};
    if (strcmp(argv[2], "socket") == 0)
        options.flags = GPUD_CONNECT_NO_SHARED_MEMORY;

    gpud_client *client;
    gpud_model *model;
    OK(gpud_connect(argv[1], &options, &client, &err));
    OK(gpud_model_open(client, "net", NULL, &model, &err));
    use_descriptions(client, model);
    use_blocking_calls(model, strcmp(argv[2], "lanes") == 0);
    use_refusals(client, model);
    use_large_tensors(client, model);
    use_device_tensors(client, model);
    use_queue(client, model);
    use_loading(client, argv[3]);
    gpud_close(client);

    Dl_info library;
    CHECK(dladdr(gpud_version(), &library) != 0);
    puts(library.dli_fname);
    return 0;
}
