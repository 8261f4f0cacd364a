/* server.h: accepts connections of the native protocol, and stops cleanly.
 *
 * Thread: the loop.
 * Ownership: the struct must last until the loop has ended.
 */
#pragma once

#include "common/list.h"
#include "models/registry.h"
#include "server/budget.h"
#include "server/inbox.h"
#include "server/listener.h"

struct listener {
    uv_poll_t poll;
    int socket;
};

struct server {
    struct inbox *inbox;
    struct stats *stats;
    const struct access_rules *access;
    struct device *device; /* These two are NULL until it serves. */
    struct registry *registry;
    uint64_t started_ns;

    struct listener listeners[MAX_LISTENERS];
    size_t listener_count;
    int spare; /* Given up to turn a connection away when there are no descriptors left. */
    struct list connections; /* The oldest first. */
    size_t connection_limit;
    struct budget payloads;    /* Those that are read, kept by a job, or yet to be sent. */
    uint64_t stall_timeout_ms; /* None, until its owner sets this. */
    uv_timer_t sweeps;

    uv_timer_t deadline;
    struct relay drain;
    bool drained;
    struct task *stopped;
};

void server_init(struct server *server, struct inbox *inbox, struct stats *stats,
                 const struct access_rules *access, size_t connection_limit,
                 size_t payload_limit_bytes);

/* Takes a listening socket, Unix or TCP, even on failure. Connections wait until it serves. */
gpud_status server_listen(struct server *server, int listener, gpud_error *err);

/* How long a connection may take to show that it has the right to be here. */
uint64_t server_greeting_timeout_ms(const struct server *server);

/* Such as "/run/gpud/gpud.sock and 127.0.0.1:7000". */
void server_describe(const struct server *server, struct text *out);

void server_serve(struct server *server, struct device *device, struct registry *registry);

/* Closes the listeners, lets open requests end for up to `wait_ms`, and closes the connections.
 * Then it runs `stopped`, perhaps before it returns. */
void server_stop(struct server *server, uint64_t wait_ms, struct task *stopped);

/* Just before the process is replaced, tells each client that its unanswered calls did not cause
 * the restart. */
void server_excuse_clients(struct server *server);

/* Call it after freeing a connection. It completes a stop that was waiting for the last one. */
void server_settle(struct server *server);
