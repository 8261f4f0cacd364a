#include "server/native/connection.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "proto/address.h"
#include "server/clients.h"
#include "server/credentials.h"
#include "server/native/commands.h"

/* The most output that one connection may have waiting to be computed or sent. */
#define MAX_OUTPUT_BYTES MAX_PAYLOAD_BYTES

struct reply {
    struct list in_connection;
    struct attachment attachment;
    void *head;
    size_t weight_bytes;
    struct iovec parts[2];
    struct frame_writer writer;
};

static gpud_status refuse_payload(const struct budget *payloads, const char *what, size_t bytes,
                                  gpud_error *err)
{
    return error_set(err, bytes > payloads->limit_bytes ? GPUD_NO_MEMORY : GPUD_BUSY,
                     "no room for %s of %s: all clients' payloads hold %s, and the payload-limit "
                     "is %s",
                     what, bytes_label(bytes).chars, bytes_label(payloads->used_bytes).chars,
                     bytes_label(payloads->limit_bytes).chars);
}

gpud_status connection_explain_drop(const struct connection *connection, const struct frame *frame,
                                    gpud_error *err)
{
    return refuse_payload(&connection->server->payloads, "a payload", frame->header.payload_bytes,
                          err);
}

/* A payload counts as its bytes come, so a header alone takes no room from other clients. */
static bool charge_reading(struct connection *connection, size_t bytes)
{
    struct budget *payloads = &connection->server->payloads;
    if (bytes <= connection->charged_bytes)
        budget_give(payloads, connection->charged_bytes - bytes);
    else if (budget_take(payloads, connection->charged_bytes, bytes, NULL) != GPUD_OK)
        return false;
    connection->charged_bytes = bytes;
    return true;
}

struct kept_frame connection_keep_frame(struct connection *connection, struct frame *frame)
{
    struct kept_frame kept = {frame->message, connection->charged_bytes};
    frame->message = NULL;
    connection->charged_bytes = 0;
    return kept;
}

void connection_free_frame(struct connection *connection, struct kept_frame kept)
{
    budget_give(&connection->server->payloads, kept.charged_bytes);
    free(kept.memory);
}

gpud_status connection_new_output(struct connection *connection, size_t bytes,
                                  struct attachment *out, gpud_error *err)
{
    if (bytes > MAX_PAYLOAD_BYTES)
        return error_set(err, GPUD_INVALID, "outputs of %s are over a frame's limit of %s",
                         bytes_label(bytes).chars, bytes_label(MAX_PAYLOAD_BYTES).chars);
    size_t waiting = connection->output_bytes;
    if (waiting + bytes > MAX_OUTPUT_BYTES)
        return error_set(err, GPUD_BUSY, "%s of outputs wait for this client, and the limit is %s",
                         bytes_label(waiting).chars, bytes_label(MAX_OUTPUT_BYTES).chars);
    struct budget *payloads = &connection->server->payloads;
    if (budget_take(payloads, 0, bytes, NULL) != GPUD_OK)
        return refuse_payload(payloads, "outputs", bytes, err);
    void *payload = malloc(bytes + 1);
    if (!payload) {
        budget_give(payloads, bytes);
        return error_no_memory(err);
    }
    connection->output_bytes += bytes;
    *out = (struct attachment){payload, bytes, .is_output = true, .descriptor = -1};
    return GPUD_OK;
}

void connection_free_attachment(struct connection *connection, struct attachment attachment)
{
    if (attachment.is_output) {
        connection->output_bytes -= attachment.payload_bytes;
        budget_give(&connection->server->payloads, attachment.payload_bytes);
    }
    if (attachment.descriptor >= 0)
        close(attachment.descriptor);
    free(attachment.payload);
}

static void drop_first_reply(struct connection *connection)
{
    struct reply *reply = CONTAINER_OF(list_pop(&connection->replies), struct reply, in_connection);
    connection->unsent_bytes -= reply->weight_bytes;
    connection_free_attachment(connection, reply->attachment);
    free(reply->head);
    free(reply);
}

static void free_if_unused(struct connection *connection)
{
    if (!connection->handle_closed || connection->jobs > 0)
        return;
    struct server *server = connection->server;
    clients_remove(&connection->device_client->stats);
    device_client_release(connection->device_client);
    list_remove(&connection->in_server);
    free(connection);
    server_settle(server);
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct connection *connection = CONTAINER_OF(handle, struct connection, poll);
    connection->handle_closed = true;
    frame_reader_free(&connection->reader);
    charge_reading(connection, 0);
    free_if_unused(connection);
}

void connection_close(struct connection *connection)
{
    if (connection->closed)
        return;
    connection->closed = true;
    connection->server->stats->connections--;
    device_client_leave(connection->device_client);
    while (!list_is_empty(&connection->replies))
        drop_first_reply(connection);
    uv_close((uv_handle_t *)&connection->poll, on_handle_closed);
    close(connection->socket);
}

static void send_replies(struct connection *connection)
{
    connection->written_ms = uv_now(connection->poll.loop);
    while (!list_is_empty(&connection->replies)) {
        struct reply *reply = CONTAINER_OF(connection->replies.next, struct reply, in_connection);
        if (frame_send(&reply->writer, connection->socket, NULL) != GPUD_OK) {
            connection_close(connection);
            return;
        }
        if (reply->writer.part_count > 0)
            return;
        drop_first_reply(connection);
    }
}

static gpud_status on_frame(void *context, struct frame frame, gpud_error *err)
{
    struct connection *connection = context;
    if (frame.payload && !charge_reading(connection, frame.header.payload_bytes))
        frame.payload = NULL;
    gpud_status status = connection->closed ? error_set(err, GPUD_UNAVAILABLE, "closed")
                                            : commands_run(connection, &frame, err);
    frame_free(&frame);
    charge_reading(connection, 0);
    return status;
}

static void receive(struct connection *connection)
{
    connection->read_ms = uv_now(connection->poll.loop);
    gpud_error err;
    gpud_status status =
        frame_receive(&connection->reader, connection->socket, on_frame, connection, &err);
    if (status == GPUD_OK) {
        if (!charge_reading(connection, frame_reader_payload_bytes(&connection->reader))) {
            frame_reader_drop_payload(&connection->reader);
            charge_reading(connection, 0);
        }
        return;
    }
    if (status != GPUD_UNAVAILABLE) {
        log_warning("a connection is closed: %s", err.message);
        connection_refuse(connection, 0, &err);
    }
    connection_close(connection);
}

static void on_events(uv_poll_t *poll, int status, int events)
{
    struct connection *connection = CONTAINER_OF(poll, struct connection, poll);
    if (status < 0 || (events & UV_DISCONNECT))
        connection_close(connection);
    if (events & UV_WRITABLE)
        send_replies(connection);
    if ((events & UV_READABLE) && !connection->closed)
        receive(connection);
    connection_update(connection);
}

void connection_update(struct connection *connection)
{
    bool writing = !list_is_empty(&connection->replies);
    bool drained = connection->server->drained;
    if (drained && !writing && connection->jobs == 0)
        connection_close(connection);
    if (connection->closed)
        return;
    bool reading = !drained && connection->unsent_bytes + connection->job_bytes < MAX_HELD_BYTES;
    /* A client that is not being read can still go, and that cancels its requests. */
    int events = (reading ? UV_READABLE : UV_DISCONNECT) | (writing ? UV_WRITABLE : 0);
    if (events != connection->events)
        uv_poll_start(&connection->poll, events, on_events);
    connection->events = events;
}

static bool has_stalled_frame(const struct connection *connection)
{
    return connection->reader.filled_bytes > 0 &&
           uv_now(connection->poll.loop) - connection->read_ms >=
               connection->server->stall_timeout_ms;
}

static bool holds_tensors(const struct connection *connection)
{
    return connection->device_client->stats.tensor_bytes > 0;
}

static gpud_status check_progress(const struct connection *connection, gpud_error *err)
{
    const struct server *server = connection->server;
    uint64_t now_ms = uv_now(connection->poll.loop), limit_ms = server->stall_timeout_ms;
    uint64_t greeting_ms = server_greeting_timeout_ms(server);
    if (!connection->greeted && now_ms - connection->opened_ms >= greeting_ms)
        return error_set(err, GPUD_TIMEOUT, "no Hello came within %" PRIu64 " s",
                         greeting_ms / 1000);
    if (has_stalled_frame(connection) && !holds_tensors(connection))
        return error_set(err, GPUD_TIMEOUT, "the rest of a frame did not come for %" PRIu64 " s",
                         limit_ms / 1000);
    /* A caller may collect its answers as late as it likes, unless others need the memory. */
    bool memory_is_short = server->payloads.used_bytes >= server->payloads.limit_bytes / 2;
    if (memory_is_short && connection->output_bytes > SMALL_BYTES &&
        !list_is_empty(&connection->replies) && now_ms - connection->written_ms >= limit_ms)
        return error_set(err, GPUD_TIMEOUT, "%s of outputs were not read for %" PRIu64 " s",
                         bytes_label(connection->output_bytes).chars, limit_ms / 1000);
    return GPUD_OK;
}

void connection_sweep(struct connection *connection)
{
    /* Time in which the daemon does not read is not the client's fault. */
    if (!(connection->events & UV_READABLE))
        connection->read_ms = uv_now(connection->poll.loop);
    if (connection->closed)
        return;
    /* After a caller's timeout, the library sends the rest of that frame only with its next one.
     * Such a client must keep its device tensors, so it loses only the payload. */
    if (has_stalled_frame(connection) && frame_reader_payload_bytes(&connection->reader) > 0) {
        frame_reader_drop_payload(&connection->reader);
        charge_reading(connection, 0);
    }
    gpud_error err;
    if (check_progress(connection, &err) == GPUD_OK)
        return;
    if (connection->greeted)
        log_warning("a connection is closed: %s", err.message);
    connection_refuse(connection, 0, &err);
    connection_close(connection);
}

void connection_open(struct server *server, int socket)
{
    struct connection *connection = calloc(1, sizeof *connection);
    struct device_client *device_client = connection ? device_client_new(server->device) : NULL;
    if (!device_client ||
        uv_poll_init_socket(server->inbox->async.loop, &connection->poll, socket) != 0) {
        log_warning("a connection is refused: out of host memory");
        if (device_client)
            device_client_release(device_client);
        free(connection);
        close(socket);
        return;
    }
    clients_note_user(device_client, socket);
    connection->socket = socket;
    connection->server = server;
    connection->device_client = device_client;
    connection->opened_ms = uv_now(connection->poll.loop);
    connection->reader.refuses_payloads = true;
    connection->local = credentials_is_unix(socket);
    if (!connection->local)
        address_tune_tcp(socket);
    list_init(&connection->replies);
    list_append(&server->connections, &connection->in_server);
    server->stats->connections++;
    clients_add(server->stats, &device_client->stats, socket);
    connection_update(connection);
}

static gpud_status queue_reply(struct connection *connection, const Gpud__Reply *message,
                               struct attachment attachment, gpud_error *err)
{
    struct reply *reply = malloc(sizeof *reply);
    if (!reply)
        return error_no_memory(err);
    bool has_descriptor = attachment.descriptor >= 0;
    gpud_status status =
        frame_pack(&message->base, attachment.payload_bytes, has_descriptor, &reply->parts[0], err);
    if (status != GPUD_OK) {
        free(reply);
        return status;
    }
    reply->attachment = attachment;
    reply->head = reply->parts[0].iov_base;
    reply->parts[1] = (struct iovec){attachment.payload, attachment.payload_bytes};
    reply->writer = (struct frame_writer){reply->parts, 2, attachment.descriptor};
    reply->weight_bytes = sizeof *reply + reply->parts[0].iov_len + attachment.payload_bytes;
    connection->unsent_bytes += reply->weight_bytes;
    list_append(&connection->replies, &reply->in_connection);
    return GPUD_OK;
}

/* Most protobuf libraries refuse a whole message if a string in it is not UTF-8. */
static Gpud__Reply refusal(uint64_t id, gpud_error *err)
{
    text_mend_utf8(err->message);
    Gpud__Reply reply = GPUD__REPLY__INIT;
    reply.id = id;
    reply.status = err->status;
    reply.error = err->message;
    return reply;
}

void connection_reply(struct connection *connection, const Gpud__Reply *reply,
                      struct attachment attachment)
{
    if (connection->closed) {
        connection_free_attachment(connection, attachment);
        return;
    }
    bool was_writing = !list_is_empty(&connection->replies);
    gpud_error err;
    if (queue_reply(connection, reply, attachment, &err) != GPUD_OK) {
        connection_free_attachment(connection, attachment);
        Gpud__Reply instead = refusal(reply->id, &err);
        if (queue_reply(connection, &instead, NO_ATTACHMENT, NULL) != GPUD_OK)
            connection_close(connection);
    }
    if (!was_writing)
        send_replies(connection);
}

void connection_refuse(struct connection *connection, uint64_t id, const gpud_error *err)
{
    gpud_error copy = *err;
    Gpud__Reply reply = refusal(id, &copy);
    connection_reply(connection, &reply, NO_ATTACHMENT);
}

void connection_turn_away(int socket, gpud_error *why)
{
    log_warning("a connection is refused: %s", why->message);
    Gpud__Reply reply = refusal(0, why);
    struct iovec part;
    if (frame_pack(&reply.base, 0, false, &part, NULL) == GPUD_OK) {
        void *memory = part.iov_base;
        frame_send(&(struct frame_writer){&part, 1, -1}, socket, NULL);
        free(memory);
    }
    close(socket);
}

void connection_begin_job(struct connection *connection, size_t weight_bytes)
{
    connection->jobs++;
    connection->job_bytes += weight_bytes;
}

void connection_end_job(struct connection *connection, size_t weight_bytes)
{
    connection->jobs--;
    connection->job_bytes -= weight_bytes;
    connection_update(connection);
    free_if_unused(connection);
}
