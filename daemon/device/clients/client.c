#include "device/clients/client.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "device/clients/lanes.h"
#include "device/state.h"

static void destroy(struct task *task)
{
    struct device_client *client = CONTAINER_OF(task, struct device_client, destroy);
    device_client_free_regions(client);
    lanes_free(client);
    scheduler_client_free(&client->share);
    if (client->bell >= 0)
        close(client->bell);
    free(client);
}

void device_client_hold(struct device_client *client)
{
    client->holds++;
}

void device_client_drop(struct device_client *client)
{
    if (--client->holds == 0)
        device_post_to_pinner(client->device, &client->destroy);
}

void device_client_settle(struct device_client *client)
{
    if (client->released && client->open_requests == 0)
        device_client_drop(client);
}

static void leave(struct task *task)
{
    static const gpud_error gone = {GPUD_CANCELLED, "the client has gone"};
    struct device_client *client = CONTAINER_OF(task, struct device_client, leave);
    client->left = true;
    if (client->bell >= 0)
        epoll_ctl(client->device->epoll, EPOLL_CTL_DEL, client->bell, NULL);
    lanes_stop_polling(client);
    LIST_EACH (link, &client->requests)
        request_fail(CONTAINER_OF(link, struct request, in_client), &gone);
    tensors_free_all(client);
}

static void release(struct task *task)
{
    struct device_client *client = CONTAINER_OF(task, struct device_client, release);
    client->released = true;
    device_client_settle(client);
}

struct device_client *device_client_new(struct device *device)
{
    struct device_client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    *client = (struct device_client){.device = device,
                                     .user = (UINT64_C(1) << 32) + ++device->clients_made,
                                     .bell = -1,
                                     .holds = 1,
                                     .leave.run = leave,
                                     .release.run = release,
                                     .destroy.run = destroy};
    list_init(&client->requests);
    list_init(&client->lanes);
    list_init(&client->tensors);
    return client;
}

void device_client_leave(struct device_client *client)
{
    device_post(client->device, &client->leave);
}

/* Limits one client's cancellations that the device thread has not yet taken. */
#define MAX_CANCELLATIONS 4096

struct cancellation {
    struct task task;
    struct device_client *client;
    uint64_t id;
};

static void cancel(struct task *task)
{
    struct cancellation *cancellation = CONTAINER_OF(task, struct cancellation, task);
    LIST_EACH (link, &cancellation->client->requests) {
        struct request *request = CONTAINER_OF(link, struct request, in_client);
        if (request->id == cancellation->id)
            request_fail(request, &request_cancelled);
    }
    cancellation->client->cancellations--;
    free(cancellation);
}

void device_client_cancel(struct device_client *client, uint64_t id)
{
    bool may_ask = id != 0 && client->cancellations < MAX_CANCELLATIONS;
    struct cancellation *cancellation = may_ask ? malloc(sizeof *cancellation) : NULL;
    if (!cancellation)
        return;
    client->cancellations++;
    *cancellation = (struct cancellation){{.run = cancel}, client, id};
    device_post(client->device, &cancellation->task);
}

void device_client_release(struct device_client *client)
{
    device_post(client->device, &client->release);
}

gpud_status device_client_open_bell(struct device_client *client, int *client_end, gpud_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_set(err, GPUD_BUSY, "the daemon cannot open a socket: %s", strerror(errno));
    /* It is edge-triggered, so that a bell whose other end is closed wakes the device thread only
     * once. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = ends[0]};
    if (epoll_ctl(client->device->epoll, EPOLL_CTL_ADD, ends[0], &event) != 0) {
        error_format(err, GPUD_BUSY, "the daemon cannot watch a socket: %s", strerror(errno));
        close(ends[0]);
        close(ends[1]);
        return GPUD_BUSY;
    }
    client->bell = ends[0];
    *client_end = ends[1];
    return GPUD_OK;
}
