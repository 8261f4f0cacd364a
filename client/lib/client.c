#include "lib/client.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define DEFAULT_TIMEOUT_US (UINT64_C(60) * 1000 * 1000)

/* Every open client, so that a forked child can let go of its parent's connections. */
static struct list clients = {&clients, &clients};
static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;

static void before_fork(void)
{
    pthread_mutex_lock(&clients_lock);
    LIST_EACH (item, &clients)
        pthread_mutex_lock(&CONTAINER_OF(item, gpud_client, in_process)->lock);
}

static void after_fork(void)
{
    LIST_EACH (item, &clients)
        pthread_mutex_unlock(&CONTAINER_OF(item, gpud_client, in_process)->lock);
    pthread_mutex_unlock(&clients_lock);
}

/* The links' memory is left alone: threads that the child lacks may have been changing it. */
static void after_fork_in_child(void)
{
    LIST_EACH (item, &clients) {
        gpud_client *client = CONTAINER_OF(item, gpud_client, in_process);
        for (struct link *link = client->link; link; link = link->older)
            link_disown(link);
        client->link = NULL;
        client->forks++;
        routes_disown(client);
        condition_init(&client->attempt_ended);
        copiers_init(&client->copiers);
        buffers_make_private(&client->buffers);
    }
    after_fork();
}

static void add_fork_handlers(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

gpud_status options_read(const void *given, void *options, size_t bytes, uint32_t known_flags,
                         gpud_error *err)
{
    if (!given)
        return GPUD_OK;
    uint32_t head[2];
    memcpy(head, given, sizeof head);
    /* Taking 0 for our own size would read past the struct of a caller from an earlier release. */
    size_t given_bytes = head[0];
    if (given_bytes <= sizeof head || given_bytes > 4 * KIB)
        return error_set(err, GPUD_INVALID,
                         "expected the options' size to be their sizeof, %zu, got %zu", bytes,
                         given_bytes);
    if (head[1] & ~known_flags)
        return error_set(err, GPUD_INVALID, "the options have the unknown flags %#" PRIx32,
                         head[1] & ~known_flags);
    for (size_t i = bytes; i < given_bytes; i++) {
        if (((const char *)given)[i])
            return later_option(err);
    }
    memcpy(options, given, min_size(given_bytes, bytes));
    return GPUD_OK;
}

uint64_t client_deadline(const gpud_client *client)
{
    return clock_after_us(clock_now_ns(), client->timeout_us);
}

void client_adopt(gpud_client *client, struct list *list, struct list *item)
{
    pthread_mutex_lock(&client->lock);
    list_append(list, item);
    pthread_mutex_unlock(&client->lock);
}

void client_forget(gpud_client *client, struct list *item)
{
    pthread_mutex_lock(&client->lock);
    list_remove(item);
    pthread_mutex_unlock(&client->lock);
}

gpud_status client_link(gpud_client *client, uint64_t deadline_ns, struct link **out,
                        gpud_error *err)
{
    return routes_wait(client, deadline_ns, true, out, err);
}

bool client_should_retry(struct link *link, gpud_status status, uint64_t deadline_ns)
{
    if (!link || status != GPUD_UNAVAILABLE)
        return false;
    routes_shun(link);
    return clock_left_ns(deadline_ns) > 0;
}

static gpud_client *new_client(const gpud_connect_options *options)
{
    gpud_client *client = calloc(1, sizeof *client);
    const char *token = options->token ? options->token : secure_getenv("GPUD_TOKEN");
    if (!client || (token && !(client->greeting.token = strdup(token)))) {
        free(client);
        return NULL;
    }
    client->timeout_us = options->timeout_us ? options->timeout_us : DEFAULT_TIMEOUT_US;
    client->greeting.share_memory = !(options->flags & GPUD_CONNECT_NO_SHARED_MEMORY);
    client->interrupt = (struct interrupt){options->interrupted, options->context};
    condition_init(&client->attempt_ended);
    pthread_mutex_init(&client->lock, NULL);
    list_init(&client->models);
    list_init(&client->queues);
    list_init(&client->states);
    copiers_init(&client->copiers);
    pthread_once(&fork_handlers_once, add_fork_handlers);
    pthread_mutex_lock(&clients_lock);
    list_append(&clients, &client->in_process);
    pthread_mutex_unlock(&clients_lock);
    return client;
}

gpud_status gpud_connect(const char *server, const gpud_connect_options *options,
                         gpud_client **client, gpud_error *err)
{
    if (!client)
        return missing(err, "client");
    *client = NULL;
    gpud_connect_options chosen = {0};
    gpud_status status =
        options_read(options, &chosen, sizeof chosen, GPUD_CONNECT_NO_SHARED_MEMORY, err);
    if (status != GPUD_OK)
        return status;
    gpud_client *made = new_client(&chosen);
    if (!made)
        return error_no_memory(err);
    struct link *link;
    status = routes_open(made, server, err);
    if (status == GPUD_OK)
        status = routes_wait(made, client_deadline(made), false, &link, err);
    if (status == GPUD_OK)
        *client = made;
    else
        gpud_close(made);
    return status;
}

void gpud_close(gpud_client *client)
{
    if (!client)
        return;
    pthread_mutex_lock(&clients_lock);
    list_remove(&client->in_process);
    pthread_mutex_unlock(&clients_lock);
    LIST_EACH (item, &client->queues)
        queue_close_item(item);
    LIST_EACH (item, &client->states)
        state_close_item(item);
    LIST_EACH (item, &client->models)
        gpud_model_close(CONTAINER_OF(item, gpud_model, in_client));
    routes_close(client);
    for (struct link *link = client->link, *older; link; link = older) {
        older = link->older;
        link_free(link);
    }
    copiers_stop(&client->copiers);
    buffers_free(&client->buffers);
    free(client->greeting.token);
    free(client);
}

gpud_status gpud_report(gpud_client *client, const char *topic, char **json, gpud_error *err)
{
    if (json)
        *json = NULL;
    if (!client || !topic || !json)
        return missing(err, "client, topic or json");
    uint64_t deadline_ns = client_deadline(client);
    struct link *link;
    gpud_status status = routes_wait(client, deadline_ns, false, &link, err);
    if (status != GPUD_OK)
        return status;

    Gpud__Report report = GPUD__REPORT__INIT;
    report.topic = (char *)topic;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_REPORT;
    request.report = &report;
    struct pending answer;
    status = link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, err);
    if (status == GPUD_OK) {
        *json = strndup((const char *)answer.frame.payload, answer.frame.header.payload_bytes);
        status = *json ? GPUD_OK : error_no_memory(err);
    }
    pending_free(&answer);
    return status;
}
