/* frame.h: cuts a socket's bytes into frames, each a header, a message and a payload.
 *
 * Thread: one at a time for each reader or writer. Nothing here waits for a socket.
 */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <sys/uio.h>

#include "common/error.h"

#define PROTOCOL_VERSION 1
#define PROTOCOL_REVISION \
    1 /* Counts the additions that a client must not use on an older daemon. */

#define MAX_MESSAGE_BYTES (256 * KIB)
#define MAX_PAYLOAD_BYTES GIB

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames and tensors are little-endian");

struct frame_header {
    uint32_t message_bytes;
    uint32_t descriptors; /* 0 or 1. It travels with the header's first byte. */
    uint64_t payload_bytes;
};

struct frame {
    struct frame_header header;
    uint8_t *message; /* Owns the payload's memory too. */
    uint8_t *payload; /* NULL if it was dropped. */
    int descriptor;   /* -1 if there is none, or if this process had no room for it. */
};

/* Frees the memory and closes the descriptor, and leaves an empty frame. */
void frame_free(struct frame *frame);

/* A zeroed struct is ready to read. */
struct frame_reader {
    struct frame frame;
    size_t filled_bytes; /* Of the frame, counting its header. */
    int descriptors[2];  /* Those that wait for their frames. */
    size_t descriptor_count;
    bool refuses_payloads; /* Set until Hello, so that an unknown client cannot take memory. */
};

/* Owns `frame`. A failure ends the reading. */
typedef gpud_status (*frame_handler)(void *context, struct frame frame, gpud_error *err);

/* Reads once, and hands over each frame that is then whole. The end of the stream is
 * GPUD_UNAVAILABLE. After any failure, the reader can only be freed. */
gpud_status frame_receive(struct frame_reader *reader, int socket, frame_handler handler,
                          void *context, gpud_error *err);

/* How much of the unfinished frame's payload the reader holds. */
size_t frame_reader_payload_bytes(const struct frame_reader *reader);

/* Frees the part of the payload that has come, which must not be empty, and discards the rest as it
 * arrives. */
void frame_reader_drop_payload(struct frame_reader *reader);

void frame_reader_free(struct frame_reader *reader);

/* Packs a header and `message` into `*head`, whose memory the caller frees. */
gpud_status frame_pack(const ProtobufCMessage *message, size_t payload_bytes, bool descriptor,
                       struct iovec *head, gpud_error *err);

/* What is left to send of one frame. It borrows the parts, and changes them as it goes. */
struct frame_writer {
    struct iovec *parts;
    size_t part_count; /* 0 once all is sent. */
    int descriptor;    /* -1 if there is none, or once it is sent. */
    size_t sent_bytes;
};

/* Sends as much as the socket takes. */
gpud_status frame_send(struct frame_writer *writer, int socket, gpud_error *err);
