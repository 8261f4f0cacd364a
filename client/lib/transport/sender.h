/* sender.h: lets many threads write whole frames to one socket, each by its own deadline.
 *
 * Thread: any.
 */
#pragma once

#include <pthread.h>

#include "lib/interrupt.h"
#include "proto/frame.h"

struct sender {
    pthread_mutex_t lock;
    int socket; /* Borrowed; -1 once stopped. */

    /* The rest of a frame whose caller ran out of time. It goes before the next frame. */
    void *leftover_memory;
    struct iovec leftover;
};

/* What follows a message. parts[0] is left free, for the sender's use. */
struct payload {
    struct iovec *parts;
    size_t part_count, bytes;
};

#define NO_PAYLOAD ((struct payload){(struct iovec[1]){{0}}, 1, 0})

/* After GPUD_TIMEOUT, the frame may yet arrive. */
gpud_status sender_send(struct sender *sender, const ProtobufCMessage *message,
                        struct payload payload, int descriptor, uint64_t deadline_ns,
                        struct interrupt interrupt, gpud_error *err);

/* Once the socket is shut down. It may then be closed, unless this returns false: a thread has yet
 * to leave its send, and may be inside a caller's interrupt, for which nothing must wait. */
bool sender_stop(struct sender *sender);
