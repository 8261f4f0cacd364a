#include "server/grpc/stream.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/grpc/methods.h"
#include "server/oip/idle.h"

/* No further message begins while its stream has this many turns, or its session these bytes. */
#define MAX_TURNS 1024
#define MAX_HELD_BYTES (64 * MIB)

#define MAX_TIMEOUT_DIGITS 8

/* A message without tensors is parsed on the loop. */
#define MAX_PLAIN_MESSAGE_BYTES (64 * KIB)

struct stream *stream_open(struct session *session, int32_t id)
{
    struct budget *budget = &session->client->budget;
    if (budget_take(budget, 0, sizeof(struct stream), NULL) != GPUD_OK)
        return NULL;
    struct stream *stream = malloc(sizeof *stream);
    if (!stream) {
        budget_give(budget, sizeof *stream);
        return NULL;
    }
    *stream = (struct stream){session,
                              id,
                              .active_ms = session_now_ms(session),
                              .deadline_ns = NEVER,
                              .message = client_blob(session->client),
                              .backlog = {budget, SIZE_MAX / 2}};
    list_init(&stream->in_paused);
    list_init(&stream->turns);
    list_append(&session->streams, &stream->in_session);
    idle_begin_request(session->client);
    return stream;
}

static void drop_input(struct stream *stream)
{
    nghttp2_session_consume_connection(stream->session->h2,
                                       stream->backlog.bytes - stream->backlog_read_bytes);
    stream->backlog_read_bytes = 0;
    list_remove(&stream->in_paused);
    blob_free(&stream->backlog);
    blob_free(&stream->message);
}

void stream_free(struct stream *stream)
{
    stream_drop_turns(stream);
    drop_input(stream);
    list_remove(&stream->in_session);
    idle_end_request(stream->session->client);
    budget_give(&stream->session->client->budget, sizeof *stream);
    free(stream->token);
    free(stream->status_message);
    free(stream);
}

/* ---- Headers ---- */

/* Reads the likes of "250m". One that is malformed sets no deadline. */
static uint64_t deadline_of(const char *timeout)
{
    static const char units[] = "numSMH";
    static const uint64_t unit_ns[] = {1,        NS_PER_US,     NS_PER_MS,
                                       NS_PER_S, 60 * NS_PER_S, 3600 * NS_PER_S};
    size_t digits = strspn(timeout, "0123456789");
    const char *unit = timeout[digits] ? strchr(units, timeout[digits]) : NULL;
    uint64_t wait_ns;
    if (!unit || digits == 0 || digits > MAX_TIMEOUT_DIGITS ||
        __builtin_mul_overflow(strtoull(timeout, NULL, 10), unit_ns[unit - units], &wait_ns))
        return NEVER;
    return clock_after_us(clock_now_ns(), wait_ns / NS_PER_US);
}

void stream_on_header(struct stream *stream, const char *name, const char *value)
{
    gpud_error err;
    if (strcmp(name, ":path") == 0) {
        stream->method = methods_find(value);
    } else if (strcmp(name, "grpc-timeout") == 0) {
        stream->deadline_ns = deadline_of(value);
    } else if (strcmp(name, "triton_grpc_error") == 0) {
        stream->ends_on_error = strcmp(value, "true") == 0;
    } else if (strcmp(name, "authorization") == 0 && !stream->token && access_bearer(value)) {
        stream->token = strndup(access_bearer(value), MAX_TOKEN_BYTES + 1);
    } else if (strcmp(name, "grpc-encoding") == 0 &&
               encoding_parse(value, &stream->encoding, &err) != GPUD_OK) {
        stream_fail(stream, &err);
    }
}

void stream_on_headers_end(struct stream *stream)
{
    gpud_error err;
    if (!stream->method) {
        stream_end(stream, GRPC_UNIMPLEMENTED,
                   "this method is unimplemented; the server's metadata lists the extensions");
        return;
    }
    enum verdict verdict =
        client_admit(stream->session->client, stream->token, stream->method->right, &err);
    stream->is_admitted = verdict == VERDICT_ADMITTED;
    if (!stream->is_admitted)
        stream_end(stream,
                   verdict == VERDICT_UNKNOWN ? GRPC_UNAUTHENTICATED : GRPC_PERMISSION_DENIED,
                   err.message);
}

/* ---- Messages ---- */

/* A session with no open turn always has room, since nothing would free memory while it waited. */
static bool has_room(const struct stream *stream)
{
    const struct session *session = stream->session;
    return stream->turn_count < MAX_TURNS &&
           (session->turns == 0 || session->client->budget.used_bytes < MAX_HELD_BYTES);
}

static gpud_status begin_message(struct stream *stream, gpud_error *err)
{
    const struct service *service = stream->session->grpc->service;
    const unsigned char *prefix = stream->prefix;
    size_t limit =
        stream->method->takes_tensors ? service->request_limit_bytes : MAX_PLAIN_MESSAGE_BYTES;
    stream->message.limit_bytes = limit;
    stream->message_bytes = prefix_length(prefix);
    if (stream->messages++ > 0 && !stream->method->streams)
        return error_set(err, GPUD_INVALID, "this method takes one message");
    if (prefix[0] > (stream->encoding != ENCODING_IDENTITY))
        return error_set(err, GPUD_INVALID,
                         "a message is compressed, and no grpc-encoding is given");
    if (stream->message_bytes > limit)
        return error_set(err, GPUD_NO_MEMORY, "a message of %zu bytes is over the limit of %s",
                         stream->message_bytes, bytes_label(limit).chars);
    /* It would never end by itself. */
    if (stream->method->streams && service->stopping)
        return error_set(err, GPUD_UNAVAILABLE, "the daemon is stopping");
    return GPUD_OK;
}

static void end_message(struct stream *stream)
{
    struct turn *turn = turn_open(stream);
    stream->prefix_bytes = 0;
    if (turn)
        stream->method->run(turn, &stream->message,
                            stream->prefix[0] ? stream->encoding : ENCODING_IDENTITY);
    blob_free(&stream->message);
}

/* Takes the bytes of at most one prefix or one message. */
static size_t take_piece(struct stream *stream, const char *data, size_t bytes)
{
    gpud_error err;
    gpud_status status = GPUD_OK;
    if (stream->prefix_bytes < PREFIX_BYTES) {
        bytes = min_size(bytes, PREFIX_BYTES - stream->prefix_bytes);
        memcpy(stream->prefix + stream->prefix_bytes, data, bytes);
        stream->prefix_bytes += bytes;
        if (stream->prefix_bytes < PREFIX_BYTES)
            return bytes;
        status = begin_message(stream, &err);
    } else {
        bytes = min_size(bytes, stream->message_bytes - stream->message.bytes);
        status = blob_append(&stream->message, data, bytes, &err);
    }
    if (status != GPUD_OK)
        stream_fail(stream, &err);
    else if (stream->message.bytes == stream->message_bytes)
        end_message(stream);
    return bytes;
}

static bool wants_input(const struct stream *stream)
{
    return stream->is_admitted && !stream->is_ending;
}

/* Returns how much it took. A message that has begun never waits. */
static size_t take(struct stream *stream, const char *data, size_t bytes)
{
    size_t taken = 0;
    while (taken < bytes && wants_input(stream) && (stream->prefix_bytes > 0 || has_room(stream)))
        taken += take_piece(stream, data + taken, bytes - taken);
    if (!wants_input(stream))
        taken = bytes;
    nghttp2_session_consume(stream->session->h2, stream->id, taken);
    return taken;
}

static bool is_paused(const struct stream *stream)
{
    return !list_is_empty(&stream->in_paused);
}

static void settle_input(struct stream *stream)
{
    if (stream->input_ended && !is_paused(stream)) {
        if (stream->prefix_bytes > 0)
            stream_end(stream, GRPC_INVALID_ARGUMENT, "the stream ends within a message");
        else if (stream->messages == 0 && stream->method && !stream->method->streams)
            stream_end(stream, GRPC_INVALID_ARGUMENT, "the stream ends without a message");
        else
            stream_end(stream, GRPC_OK, NULL);
    }
    if (stream->is_ending)
        drop_input(stream);
}

void stream_on_data(struct stream *stream, const char *data, size_t bytes)
{
    gpud_error err;
    size_t taken = is_paused(stream) ? 0 : take(stream, data, bytes);
    stream->active_ms = session_now_ms(stream->session);
    if (taken < bytes) {
        if (blob_append(&stream->backlog, data + taken, bytes - taken, &err) != GPUD_OK) {
            nghttp2_session_consume(stream->session->h2, stream->id, bytes - taken);
            stream_fail(stream, &err);
        } else if (!is_paused(stream)) {
            list_append(&stream->session->paused, &stream->in_paused);
        }
    }
    settle_input(stream);
}

void stream_on_input_end(struct stream *stream)
{
    stream->input_ended = true;
    settle_input(stream);
}

void stream_resume(struct stream *stream)
{
    struct blob *backlog = &stream->backlog;
    size_t read = stream->backlog_read_bytes;
    read += take(stream, backlog->data + read, backlog->bytes - read);
    if (read > stream->backlog_read_bytes)
        stream->active_ms = session_now_ms(stream->session);
    if (read > backlog->bytes / 2) {
        backlog->bytes -= read;
        memmove(backlog->data, backlog->data + read, backlog->bytes);
        read = 0;
    }
    stream->backlog_read_bytes = read;
    if (backlog->bytes == 0) {
        blob_free(backlog);
        list_remove(&stream->in_paused);
    }
    settle_input(stream);
}

/* ---- Watching ---- */

bool stream_is_idle(const struct stream *stream)
{
    return stream->method && stream->method->streams && stream->turn_count == 0 &&
           stream->prefix_bytes == 0 && !is_paused(stream) && !stream->is_ending;
}

static bool waits_for_client(const struct stream *stream)
{
    if (stream->turn_count > 0)
        return CONTAINER_OF(stream->turns.next, struct turn, in_stream)->reply.bytes > 0;
    return !stream_is_idle(stream) && !is_paused(stream);
}

void stream_sweep(struct stream *stream)
{
    struct session *session = stream->session;
    /* The input of paused streams takes up the window that this one would need to send more. */
    if (stream->turn_count == 0 && !stream->is_ending && !list_is_empty(&session->paused))
        stream->active_ms = session_now_ms(session);
    if (waits_for_client(stream) && session_now_ms(session) - stream->active_ms >
                                        session->grpc->service->server->stall_timeout_ms) {
        /* The stream is reset, since a status would queue behind the data that is stuck. */
        stream_drop_turns(stream);
        drop_input(stream);
        stream->is_ending = true;
        stream->code = GRPC_CANCELLED;
        stream->active_ms = session_now_ms(session);
        nghttp2_submit_rst_stream(session->h2, 0, stream->id, NGHTTP2_CANCEL);
        grpc_flush_soon(session);
    } else if (!stream->is_ending && stream->deadline_ns < clock_now_ns()) {
        stream_end(stream, GRPC_DEADLINE_EXCEEDED, "the deadline has passed");
        drop_input(stream);
    }
}
