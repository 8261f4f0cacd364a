/* A stream's output: its turns' replies, and then its status. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/grpc/stream.h"

#define LEADING_HEADERS 3

static const enum grpc_code codes[STATUS_COUNT] = {
    [GPUD_INVALID] = GRPC_INVALID_ARGUMENT,  [GPUD_NOT_FOUND] = GRPC_NOT_FOUND,
    [GPUD_UNSUPPORTED] = GRPC_UNIMPLEMENTED, [GPUD_NO_MEMORY] = GRPC_RESOURCE_EXHAUSTED,
    [GPUD_BUSY] = GRPC_UNAVAILABLE,          [GPUD_TIMEOUT] = GRPC_UNAVAILABLE,
    [GPUD_CANCELLED] = GRPC_CANCELLED,       [GPUD_UNAVAILABLE] = GRPC_UNAVAILABLE,
    [GPUD_DENIED] = GRPC_PERMISSION_DENIED,
};

static struct turn *turn_at(struct list *link)
{
    return CONTAINER_OF(link, struct turn, in_stream);
}

struct turn *turn_open(struct stream *stream)
{
    struct turn *turn = malloc(sizeof *turn);
    if (!turn) {
        stream_end(stream, GRPC_RESOURCE_EXHAUSTED, "out of host memory");
        return NULL;
    }
    *turn = (struct turn){stream};
    list_append(&stream->turns, &turn->in_stream);
    stream->turn_count++;
    stream->session->turns++;
    return turn;
}

static void turn_free(struct turn *turn)
{
    struct stream *stream = turn->stream;
    if (turn->call)
        call_abandon(turn->call);
    if (turn->operation)
        repository_op_abandon(turn->operation);
    list_remove(&turn->in_stream);
    stream->turn_count--;
    stream->session->turns--;
    stream->session->has_room = true;
    blob_free(&turn->reply);
    free(turn);
}

static void drop_turns_from(struct stream *stream, struct list *link)
{
    for (struct list *next; link != &stream->turns; link = next) {
        next = link->next;
        turn_free(turn_at(link));
    }
}

void stream_drop_turns(struct stream *stream)
{
    drop_turns_from(stream, stream->turns.next);
}

static nghttp2_nv header(const char *name, const char *value)
{
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value)};
}

struct headers {
    nghttp2_nv items[LEADING_HEADERS + 2]; /* Those that begin a response, then its trailers. */
    size_t trailer_count;
    char code[4];
};

static void list_headers(const struct stream *stream, struct headers *headers)
{
    const char *message = stream->status_message;
    snprintf(headers->code, sizeof headers->code, "%hhu", (unsigned char)stream->code);
    headers->items[0] = header(":status", "200");
    headers->items[1] = header("content-type", "application/grpc");
    headers->items[2] = header("grpc-accept-encoding", "identity,gzip,deflate");
    headers->items[3] = header("grpc-status", headers->code);
    headers->items[4] = header("grpc-message", message ? message : "");
    headers->trailer_count = message ? 2 : 1;
}

static size_t copy_replies(struct stream *stream, uint8_t *out, size_t room)
{
    size_t copied = 0;
    LIST_EACH (link, &stream->turns) {
        struct turn *turn = turn_at(link);
        size_t bytes = min_size(room - copied, turn->reply.bytes - turn->sent_bytes);
        if (bytes == 0)
            break;
        memcpy(out + copied, turn->reply.data + turn->sent_bytes, bytes);
        copied += bytes;
        turn->sent_bytes += bytes;
        stream->active_ms = session_now_ms(stream->session);
        if (turn->sent_bytes == turn->reply.bytes)
            turn_free(turn);
    }
    return copied;
}

static ssize_t on_room(nghttp2_session *h2, int32_t id, uint8_t *out, size_t room, uint32_t *flags,
                       nghttp2_data_source *source, void *session)
{
    struct stream *stream = source->ptr;
    (void)session;
    size_t bytes = copy_replies(stream, out, room);
    if (!stream->is_ending || stream->turn_count > 0)
        return bytes > 0 ? (ssize_t)bytes : NGHTTP2_ERR_DEFERRED;

    struct headers headers;
    list_headers(stream, &headers);
    *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
    if (nghttp2_submit_trailer(h2, id, headers.items + LEADING_HEADERS, headers.trailer_count) != 0)
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    return (ssize_t)bytes;
}

/* Tells nghttp2 if there is something new to send. */
static void offer(struct stream *stream)
{
    nghttp2_session *h2 = stream->session->h2;
    bool has_reply = stream->turn_count > 0 && turn_at(stream->turns.next)->reply.bytes > 0;
    if (!has_reply && (!stream->is_ending || stream->turn_count > 0))
        return;
    stream->active_ms = session_now_ms(stream->session);
    grpc_flush_soon(stream->session);
    if (stream->has_responded) {
        nghttp2_session_resume_data(h2, stream->id);
        return;
    }
    struct headers headers;
    nghttp2_data_provider replies = {{.ptr = stream}, on_room};
    list_headers(stream, &headers);
    stream->has_responded = true;
    if (nghttp2_submit_response(h2, stream->id, headers.items,
                                LEADING_HEADERS + (has_reply ? 0 : headers.trailer_count),
                                has_reply ? &replies : NULL) != 0)
        nghttp2_session_terminate_session(h2, NGHTTP2_INTERNAL_ERROR);
}

void turn_reply(struct turn *turn, struct blob *message)
{
    turn->call = NULL;
    turn->reply = blob_move(message);
    offer(turn->stream);
}

static char *percent_encode(const char *text)
{
    char *encoded = malloc(3 * strlen(text) + 1), *out = encoded;
    if (!encoded)
        return NULL;
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        /* HTTP/2 allows no space at either end. */
        bool is_inner_space = *c == ' ' && out > encoded && c[1];
        if (is_inner_space || (*c > ' ' && *c <= '~' && *c != '%'))
            *out++ = (char)*c;
        else
            out += snprintf(out, 4, "%%%02X", *c);
    }
    *out = '\0';
    return encoded;
}

void stream_end(struct stream *stream, enum grpc_code code, const char *message)
{
    if (stream->is_ending)
        return;
    stream->is_ending = true;
    stream->code = code;
    free(stream->status_message);
    stream->status_message = message ? percent_encode(message) : NULL;
    offer(stream);
}

void stream_fail(struct stream *stream, const gpud_error *err)
{
    enum grpc_code code = codes[err->status] ? codes[err->status] : GRPC_INTERNAL;
    if (err->status == GPUD_TIMEOUT && stream->deadline_ns <= clock_now_ns() + NS_PER_MS)
        code = GRPC_DEADLINE_EXCEEDED;
    gpud_error mended = *err;
    text_mend_utf8(mended.message);
    stream_end(stream, code, mended.message);
}

/* The stream's status has not been sent, since it follows this turn. This failure replaces any
 * status that a later message caused. */
void turn_fail(struct turn *turn, const gpud_error *err)
{
    struct stream *stream = turn->stream;
    turn->call = NULL;
    drop_turns_from(stream, &turn->in_stream);
    stream->is_ending = false;
    stream_fail(stream, err);
    grpc_flush_soon(stream->session);
}
