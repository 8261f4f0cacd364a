#include "device/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "device/lanes.h"
#include "device/state.h"

static void destroy(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, destroy);
    peer_free_regions(peer);
    lanes_free(peer);
    party_free(&peer->party);
    if (peer->bell >= 0)
        close(peer->bell);
    free(peer);
}

void peer_hold(struct peer *peer)
{
    peer->holds++;
}

void peer_drop(struct peer *peer)
{
    if (--peer->holds == 0)
        device_post_to_pinner(peer->device, &peer->destroy);
}

void peer_settle(struct peer *peer)
{
    if (peer->released && peer->open_requests == 0)
        peer_drop(peer);
}

static void leave(struct task *task)
{
    static const gpud_error gone = {GPUD_CANCELLED, "the client has gone"};
    struct peer *peer = CONTAINER_OF(task, struct peer, leave);
    peer->left = true;
    if (peer->bell >= 0)
        epoll_ctl(peer->device->epoll, EPOLL_CTL_DEL, peer->bell, NULL);
    lanes_stop_polling(peer);
    LIST_EACH (link, &peer->requests)
        request_fail(CONTAINER_OF(link, struct request, in_peer), &gone);
    tensors_free_all(peer);
}

static void release(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, release);
    peer->released = true;
    peer_settle(peer);
}

struct peer *peer_new(struct device *device)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (struct peer){.device = device,
                          .bell = -1,
                          .holds = 1,
                          .leave.run = leave,
                          .release.run = release,
                          .destroy.run = destroy};
    list_init(&peer->requests);
    list_init(&peer->lanes);
    list_init(&peer->tensors);
    return peer;
}

void peer_leave(struct peer *peer)
{
    device_post(peer->device, &peer->leave);
}

/* Of one peer, on their way to the device thread. */
#define MAX_CANCELLATIONS 4096

struct cancellation {
    struct task task;
    struct peer *peer;
    uint64_t id;
};

static void cancel(struct task *task)
{
    struct cancellation *cancellation = CONTAINER_OF(task, struct cancellation, task);
    LIST_EACH (link, &cancellation->peer->requests) {
        struct request *request = CONTAINER_OF(link, struct request, in_peer);
        if (request->id == cancellation->id)
            request_fail(request, &request_cancelled);
    }
    cancellation->peer->cancellations--;
    free(cancellation);
}

void peer_cancel(struct peer *peer, uint64_t id)
{
    bool may_ask = id != 0 && peer->cancellations < MAX_CANCELLATIONS;
    struct cancellation *cancellation = may_ask ? malloc(sizeof *cancellation) : NULL;
    if (!cancellation)
        return;
    peer->cancellations++;
    *cancellation = (struct cancellation){{.run = cancel}, peer, id};
    device_post(peer->device, &cancellation->task);
}

void peer_release(struct peer *peer)
{
    device_post(peer->device, &peer->release);
}

gpud_status peer_open_bell(struct peer *peer, int *client_end, gpud_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_set(err, GPUD_BUSY, "the daemon cannot open a socket: %s", strerror(errno));
    /* By edge, so that a bell whose other end is closed wakes the device thread only once. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = ends[0]};
    if (epoll_ctl(peer->device->epoll, EPOLL_CTL_ADD, ends[0], &event) != 0) {
        error_format(err, GPUD_BUSY, "the daemon cannot watch a socket: %s", strerror(errno));
        close(ends[0]);
        close(ends[1]);
        return GPUD_BUSY;
    }
    peer->bell = ends[0];
    *client_end = ends[1];
    return GPUD_OK;
}
