#include "server/grpc/grpc.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/grpc/session.h"

#define ACCEPTS_PER_TURN 32
#define SWEEP_MS 1000

static struct session *session_at(struct list *link)
{
    return CONTAINER_OF(link, struct session, in_grpc);
}

static void accept_some(struct grpc *grpc, int most)
{
    for (int i = 0; i < most; i++) {
        int socket = accept4(grpc->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0) {
            /* A connection left in the backlog would wake the loop without end. */
            if (errno == EMFILE || errno == ENFILE)
                uv_poll_stop(&grpc->accepts);
            return;
        }
        if (grpc->session_count < MAX_FRONTEND_CONNECTIONS + SPARE_FRONTEND_CONNECTIONS)
            session_open(grpc, socket);
        else
            close(socket);
    }
}

static void on_connections(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    accept_some(poll->data, ACCEPTS_PER_TURN);
}

static void on_sweep(uv_timer_t *timer)
{
    struct grpc *grpc = timer->data;
    if (grpc->listener >= 0 && !uv_is_active((uv_handle_t *)&grpc->accepts))
        uv_poll_start(&grpc->accepts, UV_READABLE, on_connections);
    LIST_EACH (link, &grpc->sessions)
        session_sweep(session_at(link));
}

/* The replies of one batch leave in one write. */
static void on_turn_end(uv_idle_t *idle)
{
    struct grpc *grpc = idle->data;
    for (struct list *link; (link = list_pop(&grpc->unflushed));)
        session_flush(CONTAINER_OF(link, struct session, in_unflushed));
    uv_idle_stop(idle);
}

void grpc_flush_soon(struct session *session)
{
    list_move_to_end(&session->grpc->unflushed, &session->in_unflushed);
    uv_idle_start(&session->grpc->flushes, on_turn_end);
}

static void on_closed(uv_handle_t *handle)
{
    struct grpc *grpc = handle->data;
    if (--grpc->open_handles == 0)
        free(grpc);
}

static void drain(struct frontend *frontend)
{
    struct grpc *grpc = CONTAINER_OF(frontend, struct grpc, frontend);
    accept_some(grpc, SOMAXCONN); /* Closing the listener would reset those in its backlog. */
    uv_close((uv_handle_t *)&grpc->accepts, on_closed);
    close(grpc->listener);
    grpc->listener = -1;
    LIST_EACH (link, &grpc->sessions)
        session_drain(session_at(link));
}

static bool is_busy(struct frontend *frontend)
{
    struct grpc *grpc = CONTAINER_OF(frontend, struct grpc, frontend);
    LIST_EACH (link, &grpc->sessions) {
        if (session_is_busy(session_at(link)))
            return true;
    }
    return false;
}

static void hang_up(struct client *client)
{
    session_close(client->connection);
}

static void close_frontend(struct frontend *frontend)
{
    struct grpc *grpc = CONTAINER_OF(frontend, struct grpc, frontend);
    LIST_EACH (link, &grpc->sessions)
        session_close(session_at(link));
    uv_close((uv_handle_t *)&grpc->flushes, on_closed);
    uv_close((uv_handle_t *)&grpc->sweeps, on_closed);
}

gpud_status grpc_open(struct service *service, int listener, gpud_error *err)
{
    uv_loop_t *loop = service->server->inbox->async.loop;
    struct grpc *grpc = calloc(1, sizeof *grpc);
    int failure = grpc ? uv_poll_init_socket(loop, &grpc->accepts, listener) : UV_ENOMEM;
    if (failure) {
        free(grpc);
        close(listener);
        return error_set(err, GPUD_INTERNAL, "cannot poll for gRPC: %s", uv_strerror(failure));
    }
    grpc->frontend = (struct frontend){drain, is_busy, close_frontend, hang_up};
    grpc->service = service;
    grpc->listener = listener;
    list_init(&grpc->sessions);
    list_init(&grpc->unflushed);
    uv_idle_init(loop, &grpc->flushes);
    uv_timer_init(loop, &grpc->sweeps);
    grpc->accepts.data = grpc->flushes.data = grpc->sweeps.data = grpc;
    grpc->open_handles = 3;
    uv_poll_start(&grpc->accepts, UV_READABLE, on_connections);
    uv_timer_start(&grpc->sweeps, on_sweep, SWEEP_MS, SWEEP_MS);
    return service_add_frontend(service, &grpc->frontend, err);
}
