/* session.h: one HTTP/2 connection: its socket, and nghttp2's state for it.
 *
 * Thread: the loop.
 * Ownership: it owns its streams, and frees itself some time after it is closed.
 */
#pragma once

#include <nghttp2/nghttp2.h>

#include "server/oip/service.h"

/* One listener, and the connections that came by it. */
struct grpc {
    struct frontend frontend;
    struct service *service;
    int listener;
    struct list sessions, unflushed;
    size_t session_count;

    uv_poll_t accepts;
    uv_idle_t flushes;
    uv_timer_t sweeps;
    int open_handles;
};

struct session {
    struct grpc *grpc;
    struct client *client;
    struct list in_grpc, in_unflushed;
    nghttp2_session *h2;

    uv_poll_t poll;
    int events;
    struct blob output;
    size_t sent_bytes;
    uint64_t greeting_deadline_ms; /* 0 once the client has spoken HTTP/2. */

    struct list streams;
    struct list paused; /* Streams with input that waits for room. */
    size_t turns;       /* Messages that have come, and whose replies have not left. */
    bool has_room;      /* A turn has ended since the paused streams last looked. */
};

/* Takes the socket, and closes it if there is no memory. */
void session_open(struct grpc *grpc, int socket);
void session_close(struct session *session);

/* These two may close it, so nghttp2's callbacks use grpc_flush_soon(). The second drops what has
 * stalled or passed its deadline. */
void session_flush(struct session *session);
void session_sweep(struct session *session);

/* Has it flushed before the loop next sleeps. */
void grpc_flush_soon(struct session *session);

/* Asks the client to start no more streams. */
void session_drain(struct session *session);
bool session_is_busy(struct session *session);

static inline uint64_t session_now_ms(const struct session *session)
{
    return uv_now(session->poll.loop);
}
