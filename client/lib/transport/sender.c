#include "lib/transport/sender.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

static gpud_status write_by(int socket, struct frame_writer *writer, uint64_t deadline_ns,
                            struct interrupt interrupt, gpud_error *err)
{
    for (uint64_t ask_ns = interrupt_due_ns(interrupt);;) {
        gpud_status status = frame_send(writer, socket, err);
        if (status != GPUD_OK || writer->part_count == 0)
            return status;
        if (clock_left_ns(deadline_ns) == 0 || interrupt_is_asked(interrupt, &ask_ns))
            return timed_out(err);
        struct timespec left = clock_timespec(clock_left_ns(min_size(deadline_ns, ask_ns)));
        ppoll(&(struct pollfd){socket, POLLOUT}, 1, &left, NULL);
    }
}

static bool keep_leftover(struct sender *sender, const struct frame_writer *writer)
{
    size_t bytes = 0;
    for (size_t i = 0; i < writer->part_count; i++)
        bytes += writer->parts[i].iov_len;
    char *next = sender->leftover_memory = malloc(bytes + 1);
    sender->leftover = (struct iovec){next, bytes};
    for (size_t i = 0; next && i < writer->part_count; i++) {
        if (writer->parts[i].iov_len > 0)
            next = mempcpy(next, writer->parts[i].iov_base, writer->parts[i].iov_len);
    }
    return sender->leftover_memory != NULL;
}

static void drop_leftover(struct sender *sender)
{
    free(sender->leftover_memory);
    sender->leftover_memory = NULL;
}

static gpud_status write_frame(struct sender *sender, struct frame_writer *writer,
                               uint64_t deadline_ns, struct interrupt interrupt, gpud_error *err)
{
    if (sender->socket < 0)
        return error_set(err, GPUD_UNAVAILABLE, "the connection was closed");
    if (sender->leftover_memory) {
        struct frame_writer earlier = {&sender->leftover, 1, -1};
        gpud_status status = write_by(sender->socket, &earlier, deadline_ns, interrupt, err);
        if (status != GPUD_OK)
            return status;
        drop_leftover(sender);
    }
    gpud_status status = write_by(sender->socket, writer, deadline_ns, interrupt, err);
    bool torn = status != GPUD_OK && writer->sent_bytes > 0;
    /* Nothing can follow half a frame. */
    if (torn && !(status == GPUD_TIMEOUT && keep_leftover(sender, writer)))
        shutdown(sender->socket, SHUT_RDWR);
    return status;
}

gpud_status sender_send(struct sender *sender, const ProtobufCMessage *message,
                        struct payload payload, int descriptor, uint64_t deadline_ns,
                        struct interrupt interrupt, gpud_error *err)
{
    gpud_status status = frame_pack(message, payload.bytes, descriptor >= 0, payload.parts, err);
    if (status != GPUD_OK)
        return status;
    void *head = payload.parts[0].iov_base;
    status = lock_by(&sender->lock, deadline_ns, interrupt, err);
    if (status == GPUD_OK) {
        struct frame_writer writer = {payload.parts, payload.part_count, descriptor};
        status = write_frame(sender, &writer, deadline_ns, interrupt, err);
        pthread_mutex_unlock(&sender->lock);
    }
    free(head);
    return status;
}

bool sender_stop(struct sender *sender)
{
    if (pthread_mutex_trylock(&sender->lock) != 0)
        return false;
    sender->socket = -1;
    drop_leftover(sender);
    pthread_mutex_unlock(&sender->lock);
    return true;
}
