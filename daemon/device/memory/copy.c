#include "device/memory/copy.h"

#include "common/clock.h"
#include "device/state.h"

/* Each about a quarter of a millisecond on a GPU. */
#define PART_BYTES (8 * MIB)
#define ZEROS_PART_BYTES (256 * MIB)

static gpud_status copy_part(struct copy *copy, size_t bytes, gpud_error *err)
{
    struct backend *backend = copy->device->backend;
    char *memory = copy->memory + copy->done_bytes;
    if (clock_now_ns() >= copy->deadline_ns)
        return error_set(err, GPUD_TIMEOUT, "the deadline passed with %s of %s written",
                         bytes_label(copy->done_bytes).chars, bytes_label(copy->bytes).chars);
    if (bytes == 0)
        return GPUD_OK;
    if (copy->kind == COPY_ZEROS)
        return backend->ops->zero(backend, memory, bytes, err);
    char *host = copy->host + copy->done_bytes;
    return copy->kind == COPY_UPLOAD ? backend->ops->upload(backend, memory, host, bytes, err)
                                     : backend->ops->download(backend, host, memory, bytes, err);
}

static void end(struct task *task)
{
    struct copy *copy = CONTAINER_OF(task, struct copy, task);
    struct device *device = copy->device;
    device->copies--;
    if (copy->error.status == GPUD_UNAVAILABLE)
        streams_lose(device, &copy->error);
    copy->ended(copy);
}

static void run(struct task *task)
{
    struct copy *copy = CONTAINER_OF(task, struct copy, task);
    size_t bytes = min_size(copy->bytes - copy->done_bytes,
                            copy->kind == COPY_ZEROS ? ZEROS_PART_BYTES : PART_BYTES);
    copy->error.status = copy_part(copy, bytes, &copy->error);
    copy->done_bytes += bytes;
    if (copy->error.status == GPUD_OK && copy->done_bytes < copy->bytes) {
        workers_post(copy->device->copiers, task);
    } else {
        task->run = end;
        device_post(copy->device, task);
    }
}

void copy_start(struct device *device, struct copy *copy)
{
    copy->task.run = run;
    copy->device = device;
    copy->done_bytes = 0;
    device->copies++;
    workers_post(device->copiers, &copy->task);
}
