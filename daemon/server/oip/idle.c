#include "server/oip/idle.h"

#include <sys/resource.h>

/* A new client has this long to show the token before it becomes the first choice to close. */
#define NEWCOMER_MS 1000

static struct client *client_at(struct list *link)
{
    return CONTAINER_OF(link, struct client, in_frontend);
}

static uint64_t now_ms(const struct service *service)
{
    return uv_now(service->watch.loop);
}

static uint64_t quiet_ms(const struct client *client)
{
    return now_ms(client->service) - client->active_ms;
}

/* Idle connections must not use up the descriptors either, which all the listeners share. */
size_t idle_connection_limit(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return min_size(MAX_FRONTEND_CONNECTIONS, files.rlim_cur / 4);
}

void idle_forget(struct client *client)
{
    if (!list_is_empty(&client->in_frontend))
        client->frontend->client_count--;
    list_remove(&client->in_frontend);
}

static void hang_up(struct client *client)
{
    idle_forget(client);
    client->frontend->hang_up(client);
}

/* An anonymous client, or else the one that has been idle longest. NULL if all are working. */
static struct client *choose_to_close(struct frontend *frontend)
{
    struct client *longest_idle = NULL;
    LIST_EACH (link, &frontend->clients) {
        struct client *client = client_at(link);
        if (client->is_anonymous && quiet_ms(client) >= NEWCOMER_MS)
            return client;
        if (!longest_idle && (client->is_anonymous || client->open_requests == 0))
            longest_idle = client;
    }
    return longest_idle;
}

static void close_beyond(struct frontend *frontend, size_t limit)
{
    for (struct client *client;
         frontend->client_count > limit && (client = choose_to_close(frontend));)
        hang_up(client);
}

void idle_watch(struct client *client)
{
    struct frontend *frontend = client->frontend;
    close_beyond(frontend, client->service->connection_limit - 1);
    client->active_ms = now_ms(client->service);
    list_append(&frontend->clients, &client->in_frontend);
    frontend->client_count++;
}

void idle_begin_request(struct client *client)
{
    client->open_requests++;
}

void idle_end_request(struct client *client)
{
    client->open_requests--;
    client->active_ms = now_ms(client->service);
    if (!list_is_empty(&client->in_frontend))
        list_move_to_end(&client->frontend->clients, &client->in_frontend);
}

static void sweep_frontend(struct frontend *frontend, uint64_t limit_ms)
{
    LIST_EACH (link, &frontend->clients) {
        struct client *client = client_at(link);
        if (quiet_ms(client) < limit_ms)
            break;
        if (client->is_anonymous)
            hang_up(client);
    }
}

void idle_sweep(struct service *service)
{
    LIST_EACH (link, &service->frontends) {
        struct frontend *frontend = CONTAINER_OF(link, struct frontend, in_service);
        sweep_frontend(frontend, server_greeting_timeout_ms(service->server));
        /* Those that were working when the frontend filled up may be idle by now. */
        close_beyond(frontend, service->connection_limit);
    }
}
