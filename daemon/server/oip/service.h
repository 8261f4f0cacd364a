/* service.h: what the frontends of the Open Inference Protocol (OIP) share: their clients, the
 * bound on their memory, the threads for long work, and the way they stop.
 *
 * This folder has the protocol's logic, and knows neither HTTP nor gRPC.
 *
 * Thread: the loop.
 * Ownership: the struct and the server must last until the loop has ended.
 */
#pragma once

#include "device/clients/client.h"
#include "server/oip/blob.h"
#include "server/server.h"

#define MAX_FRONTEND_CONNECTIONS 4096U

/* A frontend accepts this many more, so that newcomers get in while idle ones are being closed. */
#define SPARE_FRONTEND_CONNECTIONS 64U

struct client;

/* HTTP or gRPC. */
struct frontend {
    /* Closes its listeners, and asks clients to leave. What they still send is served. */
    void (*drain)(struct frontend *frontend);
    /* Is a request on its way in, running, or on its way out? */
    bool (*is_busy)(struct frontend *frontend);
    /* Drops its connections. It frees itself as the loop runs on. */
    void (*close)(struct frontend *frontend);
    /* Drops one connection, now or as the loop runs on. */
    void (*hang_up)(struct client *client);
    struct list in_service;
    struct list clients; /* In the order in which their last requests ended. */
    size_t client_count;
};

struct service {
    struct server *server;
    size_t request_limit_bytes;
    struct budget budget;
    struct workers *light_workers, *heavy_workers;
    struct list frontends;
    struct mailbox early; /* Calls that wait for the start to end, as native ones do. */
    size_t clients, connected_clients;
    size_t connection_limit; /* For each frontend. */
    uv_timer_t sweeps;
    struct sequences *sequences; /* NULL until the first. */

    bool device_lost; /* Its owner sets this. */
    bool stopping;
    uv_timer_t watch;
    uint64_t linger_end_ms, deadline_ms;
    struct task *stopped;
};

void service_init(struct service *service, struct server *server, size_t request_limit_bytes);
gpud_status service_add_frontend(struct service *service, struct frontend *frontend,
                                 gpud_error *err);

/* After server_serve(). */
void service_serve(struct service *service);

/* With `strict-readiness`, it is not ready while a model has failed, but it still serves. */
bool service_is_serving(const struct service *service);
bool service_is_ready(const struct service *service);

/* Runs a task on a worker. Long tasks have their own, so that they hold up no short one. */
void service_post(struct service *service, struct task *task, uint64_t effort_ns);

/* Drains the frontends for up to `wait_ms`, and closes them. It runs `stopped`, perhaps before it
 * returns, once every call has come back. Until then, the device must take requests. */
void service_stop(struct service *service, uint64_t wait_ms, struct task *stopped);

/* One connection. It is freed once it is closed and its calls have come back. */
struct client {
    struct service *service;
    int socket;
    struct budget budget;
    struct device_client *device_client; /* NULL until its first inference. */
    uint64_t last_request_id;
    struct list calls_in_order; /* From the oldest that is still being decoded. */
    size_t holds;

    struct frontend *frontend;
    void *connection; /* The frontend's own, if it has one. */
    struct list in_frontend;
    size_t open_requests;
    uint64_t active_ms; /* When it connected, or its last request ended. */
    bool is_anonymous;
};

/* NULL if there is no memory. The socket stays the frontend's. */
struct client *client_open(struct service *service, struct frontend *frontend, int socket);

/* After its calls have been abandoned, and its blobs freed. */
void client_close(struct client *client);

void client_hold(struct client *client);
void client_drop(struct client *client);

enum verdict {
    VERDICT_ADMITTED,
    VERDICT_UNKNOWN,   /* It lacks the token. */
    VERDICT_FORBIDDEN, /* It may infer, and wants more. */
};

/* `token` may be NULL. A refusal fills `err`. */
enum verdict client_admit(struct client *client, const char *token, enum right wanted,
                          gpud_error *err);

/* An empty blob that is charged to the client, and may grow to the limit of a request. */
struct blob client_blob(struct client *client);
