#include "server/oip/errand.h"

#include <stdlib.h>
#include <string.h>

#include "server/oip/models.h"

struct errand {
    struct model_change change;
    struct client *client;
    errand_delivery *deliver; /* NULL once it is abandoned. */
    void *owner;
    struct relay relay;
    size_t bytes;
    char model[];
};

static void finish(void *argument)
{
    struct errand *errand = argument;
    if (errand->deliver)
        errand->deliver(errand->owner, &errand->change.error);
    budget_give(&errand->client->budget, errand->bytes);
    client_drop(errand->client);
    free(errand);
}

static void on_done(struct model_change *change)
{
    struct errand *errand = CONTAINER_OF(change, struct errand, change);
    struct inbox *inbox = errand->client->service->server->inbox;
    inbox_post(inbox, relay_init(&errand->relay, inbox, finish, errand));
}

gpud_status errand_start(struct client *client, const char *model, bool unloads,
                         errand_delivery *deliver, void *owner, struct errand **out,
                         gpud_error *err)
{
    size_t name_bytes = strlen(model) + 1, bytes = sizeof(struct errand) + name_bytes;
    gpud_status status = models_check_loaded(client->service, err);
    if (status == GPUD_OK)
        status = budget_take(&client->budget, 0, bytes, err);
    if (status != GPUD_OK)
        return status;
    struct errand *errand = *out = malloc(bytes);
    if (!errand) {
        budget_give(&client->budget, bytes);
        return error_no_memory(err);
    }
    *errand = (struct errand){
        {unloads ? CHANGE_UNLOAD : CHANGE_READ_DIRECTORY, errand->model, .done = on_done},
        client,
        deliver,
        owner,
        .bytes = bytes};
    memcpy(errand->model, model, name_bytes);
    client_hold(client);
    registry_change(client->service->server->registry, &errand->change);
    return GPUD_OK;
}

void errand_abandon(struct errand *errand)
{
    errand->deliver = NULL;
}

gpud_status errand_check_parameter(const char *key, gpud_error *err)
{
    if (strcmp(key, "config") != 0 && strncmp(key, "file:", strlen("file:")) != 0)
        return GPUD_OK;
    return error_set(err, GPUD_UNSUPPORTED,
                     "the parameter '%.64s' is unimplemented; gpud-cli load sends a model's file",
                     key);
}
