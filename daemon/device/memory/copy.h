/* copy.h: moves bytes to or from the device, or zeroes them, on threads that do nothing else.
 *
 * A large copy goes in parts, and takes turns with the others.
 *
 * Thread: the device thread starts a copy, and gets it back.
 * Ownership: the caller keeps the struct and both memories until then.
 */
#pragma once

#include "device/device.h"

enum copy_kind {
    COPY_UPLOAD,
    COPY_DOWNLOAD,
    COPY_ZEROS,
};

struct copy {
    enum copy_kind kind;
    char *memory, *host;
    size_t bytes;
    uint64_t deadline_ns;
    void (*ended)(struct copy *self); /* Never from within copy_start(). */

    struct task task;
    struct device *device;
    size_t done_bytes;
    gpud_error error; /* The outcome. */
};

/* Set the first six fields. */
void copy_start(struct device *device, struct copy *copy);
