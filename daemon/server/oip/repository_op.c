#include "server/oip/repository_op.h"

#include <stdlib.h>
#include <string.h>

#include "server/oip/models.h"

struct repository_op {
    struct model_change change;
    struct client *client;
    repository_op_delivery *deliver; /* NULL once it is abandoned. */
    void *owner;
    struct relay relay;
    size_t bytes;
    char model[];
};

static void finish(void *argument)
{
    struct repository_op *operation = argument;
    if (operation->deliver)
        operation->deliver(operation->owner, &operation->change.error);
    budget_give(&operation->client->budget, operation->bytes);
    client_drop(operation->client);
    free(operation);
}

static void on_done(struct model_change *change)
{
    struct repository_op *operation = CONTAINER_OF(change, struct repository_op, change);
    struct inbox *inbox = operation->client->service->server->inbox;
    inbox_post(inbox, relay_init(&operation->relay, inbox, finish, operation));
}

gpud_status repository_op_start(struct client *client, const char *model, bool unloads,
                                repository_op_delivery *deliver, void *owner,
                                struct repository_op **out, gpud_error *err)
{
    size_t name_bytes = strlen(model) + 1, bytes = sizeof(struct repository_op) + name_bytes;
    gpud_status status = models_check_loaded(client->service, err);
    if (status == GPUD_OK)
        status = budget_take(&client->budget, 0, bytes, err);
    if (status != GPUD_OK)
        return status;
    struct repository_op *operation = *out = malloc(bytes);
    if (!operation) {
        budget_give(&client->budget, bytes);
        return error_no_memory(err);
    }
    *operation = (struct repository_op){
        {unloads ? CHANGE_UNLOAD : CHANGE_READ_DIRECTORY, operation->model, .done = on_done},
        client,
        deliver,
        owner,
        .bytes = bytes};
    memcpy(operation->model, model, name_bytes);
    client_hold(client);
    registry_change(client->service->server->registry, &operation->change);
    return GPUD_OK;
}

void repository_op_abandon(struct repository_op *operation)
{
    operation->deliver = NULL;
}

gpud_status repository_op_check_parameter(const char *key, gpud_error *err)
{
    if (strcmp(key, "config") != 0 && strncmp(key, "file:", strlen("file:")) != 0)
        return GPUD_OK;
    return error_set(err, GPUD_UNSUPPORTED,
                     "the parameter '%.64s' is unimplemented; gpud-cli load sends a model's file",
                     key);
}
