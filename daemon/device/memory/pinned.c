#include "device/memory/pinned.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "device/clients/client.h"
#include "device/state.h"
#include "proto/memfd.h"

static gpud_status charge(struct device *device, size_t bytes, size_t limit, gpud_error *err)
{
    uint64_t pinned = device->stats->pinned_bytes;
    do {
        if (pinned > limit || bytes > limit - pinned)
            return error_set(err, GPUD_NO_MEMORY,
                             "cannot pin %s of host memory: %s is pinned, and the limit is %s",
                             bytes_label(bytes).chars, bytes_label(pinned).chars,
                             bytes_label(limit).chars);
    } while (!atomic_compare_exchange_weak(&device->stats->pinned_bytes, &pinned, pinned + bytes));
    return GPUD_OK;
}

static gpud_status map_and_pin(struct device *device, int memfd, size_t bytes, size_t limit_bytes,
                               struct span *out, gpud_error *err)
{
    gpud_status status = charge(device, bytes, limit_bytes, err);
    if (status != GPUD_OK)
        return status;
    void *host = NULL, *address = NULL;
    status = memfd_map(memfd, bytes, &host, err);
    if (status == GPUD_OK)
        status =
            device->backend->ops->pin(device->backend, host, whole_pages(bytes), &address, err);
    if (status == GPUD_OK) {
        *out = (struct span){host, address, bytes};
        return GPUD_OK;
    }
    if (host)
        munmap(host, bytes);
    device->stats->pinned_bytes -= bytes;
    return status;
}

gpud_status pinned_alloc(struct device *device, size_t bytes, struct span *out, gpud_error *err)
{
    return map_and_pin(device, -1, bytes, device->pinned_limit_bytes, out, err);
}

static gpud_status pin_for_client(struct device_client *client, int memfd, size_t bytes,
                                  struct span *out, gpud_error *err)
{
    struct device *device = client->device;
    size_t held = client->stats.pinned_bytes, quota = device->options.client_pinned_limit_bytes;
    if (bytes > quota - held)
        return error_set(err, GPUD_NO_MEMORY,
                         "cannot pin %s of host memory: this client has %s, and its limit is %s",
                         bytes_label(bytes).chars, bytes_label(held).chars,
                         bytes_label(quota).chars);
    /* Clients leave an eighth for the staging of new plans. */
    size_t limit_bytes = device->pinned_limit_bytes / 8 * 7;
    gpud_status status = map_and_pin(device, memfd, bytes, limit_bytes, out, err);
    if (status == GPUD_OK)
        client->stats.pinned_bytes += bytes;
    return status;
}

gpud_status pinned_share(struct device_client *client, size_t bytes, struct span *out, int *memfd,
                         gpud_error *err)
{
    int made;
    gpud_status status = memfd_make("gpud-lane", bytes, &made, err);
    if (status != GPUD_OK)
        return status;
    status = pin_for_client(client, made, bytes, out, err);
    if (status == GPUD_OK)
        *memfd = made;
    else
        close(made);
    return status;
}

gpud_status pinned_adopt(struct device_client *client, int memfd, size_t bytes, struct span *out,
                         gpud_error *err)
{
    /* Touching a page that has gone would kill the daemon. A huge page can go even when sealed. */
    int seals = fcntl(memfd, F_GET_SEALS);
    struct statfs system;
    struct stat file;
    if (seals < 0 || fstatfs(memfd, &system) != 0 || system.f_type != TMPFS_MAGIC ||
        fstat(memfd, &file) != 0)
        return error_set(err, GPUD_INVALID, "a region must be a memfd with ordinary pages");
    if (!(seals & F_SEAL_SHRINK))
        return error_set(err, GPUD_INVALID, "a region must be sealed against shrinking");
    if (bytes == 0 || bytes > (size_t)file.st_size)
        return error_set(err, GPUD_INVALID, "expected a region of 1 to %zu bytes, got %zu",
                         (size_t)file.st_size, bytes);
    return pin_for_client(client, memfd, bytes, out, err);
}

void pinned_free(struct device *device, struct span span)
{
    if (!span.host)
        return;
    device->backend->ops->unpin(device->backend, span.host);
    munmap(span.host, span.bytes);
    device->stats->pinned_bytes -= span.bytes;
}

void pinned_disown(struct device_client *client, struct span span)
{
    pinned_free(client->device, span);
    client->stats.pinned_bytes -= span.bytes;
}
