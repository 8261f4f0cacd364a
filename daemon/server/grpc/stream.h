/* stream.h: one remote call, as an HTTP/2 stream: its messages in, its replies out in the same
 * order, and its status.
 *
 * Input that there is no room for is left out of the flow-control window, which holds its sender
 * back.
 *
 * Thread: the loop.
 * Ownership: the session frees it when nghttp2 has closed it. That abandons its calls.
 */
#pragma once

#include "server/grpc/message.h"
#include "server/grpc/session.h"
#include "server/oip/call.h"
#include "server/oip/repository_op.h"

enum grpc_code {
    GRPC_OK = 0,
    GRPC_CANCELLED = 1,
    GRPC_INVALID_ARGUMENT = 3,
    GRPC_DEADLINE_EXCEEDED = 4,
    GRPC_NOT_FOUND = 5,
    GRPC_PERMISSION_DENIED = 7,
    GRPC_RESOURCE_EXHAUSTED = 8,
    GRPC_UNIMPLEMENTED = 12,
    GRPC_INTERNAL = 13,
    GRPC_UNAVAILABLE = 14,
    GRPC_UNAUTHENTICATED = 16,
};

/* One message, and then its reply. */
struct turn {
    struct stream *stream;
    struct list in_stream;
    struct oip_call *call;           /* While one runs for it. */
    struct repository_op *operation; /* Likewise. */
    struct blob reply;               /* Empty until it is ready. */
    size_t sent_bytes;
};

struct stream {
    struct session *session;
    int32_t id;
    struct list in_session, in_paused;
    uint64_t active_ms; /* When a byte last came or went. */

    /* From its headers. */
    size_t header_bytes;
    const struct method *method;
    enum encoding encoding;
    uint64_t deadline_ns;
    char *token;
    bool is_admitted;
    bool ends_on_error; /* Otherwise, a streaming method's errors travel as replies. */

    /* Input. */
    unsigned char prefix[PREFIX_BYTES];
    size_t prefix_bytes, message_bytes, messages;
    struct blob message, backlog;
    size_t backlog_read_bytes;
    bool input_ended;

    /* Output. */
    struct list turns;
    size_t turn_count;
    bool has_responded;
    bool is_ending; /* The status follows the turns that are left. Input is dropped. */
    enum grpc_code code;
    char *status_message; /* Percent-encoded. May be NULL. */
};

/* ---- stream.c ---- */

/* NULL if there is no memory. */
struct stream *stream_open(struct session *session, int32_t id);
void stream_free(struct stream *stream);

void stream_on_header(struct stream *stream, const char *name, const char *value);
void stream_on_headers_end(struct stream *stream);
void stream_on_data(struct stream *stream, const char *data, size_t bytes);
void stream_on_input_end(struct stream *stream);

/* Goes on with the input that waited, if there is room now. */
void stream_resume(struct stream *stream);

/* Ends it if it has stalled or passed its deadline. */
void stream_sweep(struct stream *stream);

/* Is it a streaming call that only waits for another message? */
bool stream_is_idle(const struct stream *stream);

/* ---- replies.c ---- */

/* NULL, with the stream failed, if there is no memory. */
struct turn *turn_open(struct stream *stream);

/* Each turn gets one of these. The first takes a message from message_pack(). The second ends the
 * stream, and frees this turn and those after it. */
void turn_reply(struct turn *turn, struct blob *message);
void turn_fail(struct turn *turn, const gpud_error *err);

/* The status is sent after the open turns' replies. Of two ends, the first counts. */
void stream_end(struct stream *stream, enum grpc_code code, const char *message);
void stream_fail(struct stream *stream, const gpud_error *err);

/* Abandons the open turns. */
void stream_drop_turns(struct stream *stream);
