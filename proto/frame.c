#include "proto/frame.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/pages.h"
#include "common/text.h"

#define HEADER_BYTES sizeof(struct frame_header)
#define CHUNK_BYTES (16 * KIB)
#define MAX_DUMP_BYTES (64 * KIB)

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

void frame_free(struct frame *frame)
{
    free(frame->message);
    if (frame->descriptor >= 0)
        close(frame->descriptor);
    *frame = (struct frame){.descriptor = -1};
}

void frame_reader_free(struct frame_reader *reader)
{
    free(reader->frame.message);
    for (size_t i = 0; i < reader->descriptor_count; i++) {
        if (reader->descriptors[i] >= 0)
            close(reader->descriptors[i]);
    }
    *reader = (struct frame_reader){0};
}

static gpud_status check_sizes(size_t message_bytes, size_t payload_bytes, gpud_error *err)
{
    if (message_bytes > MAX_MESSAGE_BYTES)
        return error_set(err, GPUD_INVALID, "a message of %zu bytes is over the limit of %s",
                         message_bytes, bytes_label(MAX_MESSAGE_BYTES).chars);
    if (payload_bytes > MAX_PAYLOAD_BYTES)
        return error_set(err, GPUD_INVALID, "a payload of %zu bytes is over the limit of %s",
                         payload_bytes, bytes_label(MAX_PAYLOAD_BYTES).chars);
    return GPUD_OK;
}

static gpud_status begin_body(struct frame_reader *reader, gpud_error *err)
{
    struct frame *frame = &reader->frame;
    const struct frame_header *header = &frame->header;
    gpud_status status = check_sizes(header->message_bytes, header->payload_bytes, err);
    if (status != GPUD_OK)
        return status;
    if (reader->refuses_payloads && header->payload_bytes > 0)
        return error_set(err, GPUD_INVALID, "Hello must come first, and has no payload");
    if (header->descriptors > min_size(reader->descriptor_count, 1))
        return error_set(err, GPUD_INVALID, "a frame names %" PRIu32 " descriptors, and %zu came",
                         header->descriptors, reader->descriptor_count);
    frame->message = malloc(header->message_bytes + header->payload_bytes + 1);
    if (!frame->message)
        return error_no_memory(err);
    frame->payload = frame->message + header->message_bytes;
    pages_prefer_huge(frame->payload, header->payload_bytes);
    return GPUD_OK;
}

/* The room after the message, to which the rest of a dropped payload is read again and again. */
static size_t dump_bytes(const struct frame *frame)
{
    return min_size(frame->header.payload_bytes, MAX_DUMP_BYTES);
}

/* Where the next bytes go, and how many may: none once the frame is whole. */
static struct iovec missing_part(struct frame_reader *reader)
{
    struct frame *frame = &reader->frame;
    if (!frame->message)
        return (struct iovec){(char *)&frame->header + reader->filled_bytes,
                              HEADER_BYTES - reader->filled_bytes};
    size_t filled = reader->filled_bytes - HEADER_BYTES;
    size_t missing = frame->header.message_bytes + frame->header.payload_bytes - filled;
    if (!frame->payload)
        return (struct iovec){frame->message + frame->header.message_bytes,
                              min_size(missing, dump_bytes(frame))};
    return (struct iovec){frame->message + filled, missing};
}

size_t frame_reader_payload_bytes(const struct frame_reader *reader)
{
    size_t before = HEADER_BYTES + reader->frame.header.message_bytes;
    return reader->frame.payload ? reader->filled_bytes - min_size(reader->filled_bytes, before)
                                 : 0;
}

void frame_reader_drop_payload(struct frame_reader *reader)
{
    struct frame *frame = &reader->frame;
    uint8_t *smaller = realloc(frame->message, frame->header.message_bytes + dump_bytes(frame));
    frame->message = smaller ? smaller : frame->message;
    frame->payload = NULL;
}

/* Counts bytes that were put in the missing part. */
static gpud_status advance(struct frame_reader *reader, size_t bytes, frame_handler handler,
                           void *context, gpud_error *err)
{
    reader->filled_bytes += bytes;
    if (!reader->frame.message && reader->filled_bytes == HEADER_BYTES) {
        gpud_status status = begin_body(reader, err);
        if (status != GPUD_OK)
            return status;
    }
    if (missing_part(reader).iov_len > 0)
        return GPUD_OK;

    struct frame frame = reader->frame;
    frame.descriptor = -1;
    if (frame.header.descriptors) {
        frame.descriptor = reader->descriptors[0];
        reader->descriptors[0] = reader->descriptors[1];
        reader->descriptor_count--;
    }
    reader->frame = (struct frame){0};
    reader->filled_bytes = 0;
    return handler(context, frame, err);
}

/* One read brings the descriptors of at most one write. Closes them unless it is just one. */
static gpud_status keep_descriptor(struct frame_reader *reader, const struct msghdr *received,
                                   gpud_error *err)
{
    const struct cmsghdr *control = CMSG_FIRSTHDR(received);
    int came[sizeof(union control) / sizeof(int)] = {-1};
    size_t count = 0;
    if (control && control->cmsg_level == SOL_SOCKET && control->cmsg_type == SCM_RIGHTS) {
        count = (control->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(came, CMSG_DATA(control), count * sizeof(int));
    }
    if (count == 0 && !(received->msg_flags & MSG_CTRUNC))
        return GPUD_OK;
    if (count <= 1 && reader->descriptor_count < ARRAY_LEN(reader->descriptors)) {
        reader->descriptors[reader->descriptor_count++] = came[0];
        return GPUD_OK;
    }
    for (size_t i = 0; i < count; i++)
        close(came[i]);
    return error_set(err, GPUD_INVALID, "more descriptors came than frames named");
}

static gpud_status socket_failure(gpud_error *err)
{
    if (errno == EAGAIN || errno == EINTR)
        return GPUD_OK;
    return error_set(err, GPUD_UNAVAILABLE, "the connection failed: %s", strerror(errno));
}

gpud_status frame_receive(struct frame_reader *reader, int socket, frame_handler handler,
                          void *context, gpud_error *err)
{
    /* A large body is read in place, and many small frames take one read. */
    char chunk[CHUNK_BYTES];
    struct iovec parts[] = {missing_part(reader), {chunk, sizeof chunk}};
    union control control;
    struct msghdr received = {.msg_iov = parts,
                              .msg_iovlen = ARRAY_LEN(parts),
                              .msg_control = &control,
                              .msg_controllen = sizeof control};
    ssize_t count = recvmsg(socket, &received, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (count < 0)
        return socket_failure(err);
    if (count == 0)
        return error_set(err, GPUD_UNAVAILABLE, "the connection was closed");

    size_t in_place = min_size((size_t)count, parts[0].iov_len);
    size_t in_chunk = (size_t)count - in_place;
    gpud_status status = keep_descriptor(reader, &received, err);
    if (status == GPUD_OK)
        status = advance(reader, in_place, handler, context, err);
    for (size_t used = 0; status == GPUD_OK && used < in_chunk;) {
        struct iovec part = missing_part(reader);
        size_t bytes = min_size(part.iov_len, in_chunk - used);
        memcpy(part.iov_base, chunk + used, bytes);
        used += bytes;
        status = advance(reader, bytes, handler, context, err);
    }
    if (status == GPUD_OK && reader->descriptor_count > (reader->filled_bytes > 0))
        return error_set(err, GPUD_INVALID, "a descriptor came that no frame named");
    return status;
}

gpud_status frame_pack(const ProtobufCMessage *message, size_t payload_bytes, bool descriptor,
                       struct iovec *head, gpud_error *err)
{
    size_t message_bytes = protobuf_c_message_get_packed_size(message);
    gpud_status status = check_sizes(message_bytes, payload_bytes, err);
    if (status != GPUD_OK)
        return status;
    uint8_t *bytes = malloc(HEADER_BYTES + message_bytes);
    if (!bytes)
        return error_no_memory(err);
    struct frame_header header = {(uint32_t)message_bytes, descriptor, payload_bytes};
    memcpy(bytes, &header, HEADER_BYTES);
    protobuf_c_message_pack(message, bytes + HEADER_BYTES);
    *head = (struct iovec){bytes, HEADER_BYTES + message_bytes};
    return GPUD_OK;
}

gpud_status frame_send(struct frame_writer *writer, int socket, gpud_error *err)
{
    struct msghdr message = {.msg_iov = writer->parts,
                             .msg_iovlen = min_size(writer->part_count, IOV_MAX)};
    union control control;
    if (writer->descriptor >= 0) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &writer->descriptor, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    ssize_t count = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0)
        return socket_failure(err);

    size_t left = (size_t)count;
    writer->descriptor = -1;
    writer->sent_bytes += left;
    for (; writer->part_count > 0 && left >= writer->parts->iov_len; writer->part_count--)
        left -= writer->parts++->iov_len;
    if (left > 0) {
        writer->parts->iov_base = (char *)writer->parts->iov_base + left;
        writer->parts->iov_len -= left;
    }
    return GPUD_OK;
}
