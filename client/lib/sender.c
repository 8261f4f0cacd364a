#include "sender.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"

gpud_status lock_by(pthread_mutex_t *lock, uint64_t deadline_ns, gpud_error *err)
{
    /* The lock's timer follows the wall clock, which may jump, so it gets a short time at a go. */
    for (bool held = pthread_mutex_trylock(lock) == 0; !held;) {
        uint64_t left_ns = clock_left_ns(deadline_ns);
        if (left_ns == 0)
            return timed_out(err);
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        struct timespec until = clock_timespec((uint64_t)now.tv_sec * NS_PER_S +
                                               (uint64_t)now.tv_nsec + min_size(left_ns, NS_PER_S));
        held = pthread_mutex_timedlock(lock, &until) == 0;
    }
    return GPUD_OK;
}

static gpud_status write_by(int socket, struct frame_writer *writer, uint64_t deadline_ns,
                            gpud_error *err)
{
    for (;;) {
        gpud_status status = frame_send(writer, socket, err);
        if (status != GPUD_OK || writer->part_count == 0)
            return status;
        uint64_t left_ns = clock_left_ns(deadline_ns);
        if (left_ns == 0)
            return timed_out(err);
        struct timespec left = clock_timespec(left_ns);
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
                               uint64_t deadline_ns, gpud_error *err)
{
    if (sender->socket < 0)
        return error_set(err, GPUD_UNAVAILABLE, "the connection was closed");
    if (sender->leftover_memory) {
        struct frame_writer earlier = {&sender->leftover, 1, -1};
        gpud_status status = write_by(sender->socket, &earlier, deadline_ns, err);
        if (status != GPUD_OK)
            return status;
        drop_leftover(sender);
    }
    gpud_status status = write_by(sender->socket, writer, deadline_ns, err);
    bool torn = status != GPUD_OK && writer->sent_bytes > 0;
    /* Nothing can follow half a frame. */
    if (torn && !(status == GPUD_TIMEOUT && keep_leftover(sender, writer)))
        shutdown(sender->socket, SHUT_RDWR);
    return status;
}

gpud_status sender_send(struct sender *sender, const ProtobufCMessage *message,
                        struct payload payload, int descriptor, uint64_t deadline_ns,
                        gpud_error *err)
{
    gpud_status status = frame_pack(message, payload.bytes, descriptor >= 0, payload.parts, err);
    if (status != GPUD_OK)
        return status;
    void *head = payload.parts[0].iov_base;
    status = lock_by(&sender->lock, deadline_ns, err);
    if (status == GPUD_OK) {
        struct frame_writer writer = {payload.parts, payload.part_count, descriptor};
        status = write_frame(sender, &writer, deadline_ns, err);
        pthread_mutex_unlock(&sender->lock);
    }
    free(head);
    return status;
}

void sender_stop(struct sender *sender)
{
    pthread_mutex_lock(&sender->lock);
    sender->socket = -1;
    drop_leftover(sender);
    pthread_mutex_unlock(&sender->lock);
}
