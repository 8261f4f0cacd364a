#include "server/grpc/session.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/address.h"
#include "server/grpc/stream.h"

#define MAX_OPEN_STREAMS 4096
#define MAX_HEADER_BYTES (16 * KIB)
#define MAX_FRAME_BYTES (256 * KIB)
#define STREAM_WINDOW_BYTES (4 * MIB)
#define SESSION_WINDOW_BYTES (16 * MIB)

#define READ_BYTES (128 * KIB)
#define WRITE_BYTES (64 * KIB)
#define WRITES_PER_TURN 8

/* A client that does not read is not read either, once this many frames wait for it. */
#define MAX_QUEUED_FRAMES (4 * MAX_OPEN_STREAMS)

static struct stream *stream_at(struct list *link)
{
    return CONTAINER_OF(link, struct stream, in_session);
}

/* ---- nghttp2's callbacks ---- */

static struct stream *stream_of(nghttp2_session *h2, int32_t id)
{
    return nghttp2_session_get_stream_user_data(h2, id);
}

static bool opens_stream(const nghttp2_frame *frame)
{
    return frame->hd.type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST;
}

static bool ends_stream(const nghttp2_frame *frame)
{
    return (frame->hd.type == NGHTTP2_HEADERS || frame->hd.type == NGHTTP2_DATA) &&
           (frame->hd.flags & NGHTTP2_FLAG_END_STREAM);
}

static int on_headers_begun(nghttp2_session *h2, const nghttp2_frame *frame, void *session)
{
    if (!opens_stream(frame))
        return 0;
    struct stream *stream = stream_open(session, frame->hd.stream_id);
    if (!stream)
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    return nghttp2_session_set_stream_user_data(h2, frame->hd.stream_id, stream);
}

static int on_header(nghttp2_session *h2, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_bytes, const uint8_t *value, size_t value_bytes, uint8_t flags,
                     void *session)
{
    struct stream *stream = stream_of(h2, frame->hd.stream_id);
    (void)flags;
    (void)session;
    if (!stream || !opens_stream(frame))
        return 0;
    stream->header_bytes += name_bytes + value_bytes;
    if (stream->header_bytes > MAX_HEADER_BYTES)
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    stream_on_header(stream, (const char *)name, (const char *)value);
    return 0;
}

static int on_frame(nghttp2_session *h2, const nghttp2_frame *frame, void *session)
{
    struct stream *stream = stream_of(h2, frame->hd.stream_id);
    ((struct session *)session)->greeting_deadline_ms = 0;
    if (stream && opens_stream(frame))
        stream_on_headers_end(stream);
    if (stream && ends_stream(frame))
        stream_on_input_end(stream);
    return 0;
}

static int on_data(nghttp2_session *h2, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t bytes, void *session)
{
    struct stream *stream = stream_of(h2, id);
    (void)flags;
    (void)session;
    if (!stream)
        return nghttp2_session_consume(h2, id, bytes);
    stream_on_data(stream, (const char *)data, bytes);
    return 0;
}

/* A client whose call has failed early need not send the rest. */
static int on_frame_sent(nghttp2_session *h2, const nghttp2_frame *frame, void *session)
{
    (void)session;
    if (ends_stream(frame) && nghttp2_session_get_stream_remote_close(h2, frame->hd.stream_id) == 0)
        return nghttp2_submit_rst_stream(h2, 0, frame->hd.stream_id, NGHTTP2_NO_ERROR);
    return 0;
}

static int on_stream_closed(nghttp2_session *h2, int32_t id, uint32_t code, void *session)
{
    struct stream *stream = stream_of(h2, id);
    (void)code;
    (void)session;
    if (stream)
        stream_free(stream);
    return 0;
}

/* ---- The socket ---- */

static bool is_transient(int cause)
{
    return cause == EAGAIN || cause == EINTR;
}

static bool read_input(struct session *session)
{
    uint8_t data[READ_BYTES];
    ssize_t bytes = recv(session->client->socket, data, sizeof data, 0);
    if (bytes <= 0)
        return bytes < 0 && is_transient(errno);
    return nghttp2_session_mem_recv(session->h2, data, (size_t)bytes) >= 0;
}

static bool gather_output(struct session *session)
{
    session->output.bytes = session->sent_bytes = 0;
    while (session->output.bytes < WRITE_BYTES) {
        const uint8_t *data;
        ssize_t bytes = nghttp2_session_mem_send(session->h2, &data);
        if (bytes <= 0)
            return bytes == 0;
        if (blob_append(&session->output, data, (size_t)bytes, NULL) != GPUD_OK)
            return false;
    }
    return true;
}

/* What it leaves in `output` waits for the socket, or for the next turn. */
static bool write_output(struct session *session)
{
    struct blob *output = &session->output;
    for (int writes = 0;; writes++) {
        if (session->sent_bytes == output->bytes && !gather_output(session))
            return false;
        if (output->bytes == 0 || writes == WRITES_PER_TURN)
            return true;
        ssize_t bytes = send(session->client->socket, output->data + session->sent_bytes,
                             output->bytes - session->sent_bytes, MSG_NOSIGNAL);
        if (bytes < 0)
            return is_transient(errno);
        session->sent_bytes += (size_t)bytes;
    }
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    struct session *session = poll->data;
    if (status < 0 || ((events & UV_READABLE) && !read_input(session)))
        session_close(session);
    else
        session_flush(session);
}

static void resume_streams(struct session *session)
{
    session->has_room = false;
    LIST_EACH (link, &session->paused)
        stream_resume(CONTAINER_OF(link, struct stream, in_paused));
}

void session_flush(struct session *session)
{
    list_remove(&session->in_unflushed);
    bool is_well = write_output(session);
    if (is_well && session->has_room && !list_is_empty(&session->paused)) {
        resume_streams(session);
        grpc_flush_soon(session);
    }
    bool reads = nghttp2_session_want_read(session->h2) &&
                 nghttp2_session_get_outbound_queue_size(session->h2) < MAX_QUEUED_FRAMES;
    int events = (reads ? UV_READABLE : 0) | (session->output.bytes > 0 ? UV_WRITABLE : 0);
    if (!is_well || events == 0) {
        session_close(session);
    } else if (events != session->events) {
        session->events = events;
        uv_poll_start(&session->poll, events, on_events);
    }
}

/* ---- Opening and closing ---- */

static bool start_http2(struct session *session)
{
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, MAX_OPEN_STREAMS},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES},
        {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, MAX_FRAME_BYTES},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, STREAM_WINDOW_BYTES},
    };
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_option *options = NULL;
    if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&options) == 0) {
        nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_headers_begun);
        nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
        nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
        nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
        nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
        nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_closed);
        nghttp2_option_set_no_auto_window_update(options, 1);
        nghttp2_option_set_no_closed_streams(options, 1);
        if (nghttp2_session_server_new2(&session->h2, callbacks, session, options) != 0)
            session->h2 = NULL;
    }
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
    return session->h2 &&
           nghttp2_submit_settings(session->h2, 0, settings, ARRAY_LEN(settings)) == 0 &&
           nghttp2_session_set_local_window_size(session->h2, 0, 0, SESSION_WINDOW_BYTES) == 0;
}

void session_open(struct grpc *grpc, int socket)
{
    struct session *session = calloc(1, sizeof *session);
    struct client *client = session ? client_open(grpc->service, &grpc->frontend, socket) : NULL;
    if (!client || uv_poll_init_socket(grpc->sweeps.loop, &session->poll, socket) != 0) {
        if (client)
            client_close(client);
        free(session);
        close(socket);
        return;
    }
    address_tune_tcp(socket); /* Harmless on a Unix socket. */
    session->poll.data = session;
    session->grpc = grpc;
    session->client = client;
    client->connection = session;
    session->output = (struct blob){&client->budget, 2 * WRITE_BYTES};
    session->greeting_deadline_ms =
        session_now_ms(session) + grpc->service->server->stall_timeout_ms;
    list_init(&session->in_unflushed);
    list_init(&session->streams);
    list_init(&session->paused);
    list_append(&grpc->sessions, &session->in_grpc);
    grpc->session_count++;
    if (start_http2(session))
        grpc_flush_soon(session);
    else
        session_close(session);
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

void session_close(struct session *session)
{
    /* A last GOAWAY tells the client which streams never began, and are safe to try again. */
    if (session->h2 && nghttp2_session_terminate_session(session->h2, NGHTTP2_NO_ERROR) == 0)
        write_output(session);
    LIST_EACH (link, &session->streams)
        stream_free(stream_at(link));
    nghttp2_session_del(session->h2);
    list_remove(&session->in_unflushed);
    list_remove(&session->in_grpc);
    session->grpc->session_count--;
    blob_free(&session->output);
    uv_close((uv_handle_t *)&session->poll, on_closed);
    close(session->client->socket);
    client_close(session->client);
}

void session_sweep(struct session *session)
{
    if (session->greeting_deadline_ms && session_now_ms(session) > session->greeting_deadline_ms) {
        session_close(session);
        return;
    }
    LIST_EACH (link, &session->streams)
        stream_sweep(stream_at(link));
}

void session_drain(struct session *session)
{
    nghttp2_submit_shutdown_notice(session->h2);
    grpc_flush_soon(session);
}

bool session_is_busy(struct session *session)
{
    LIST_EACH (link, &session->streams) {
        if (!stream_is_idle(stream_at(link)))
            return true;
    }
    return session->output.bytes > 0;
}
