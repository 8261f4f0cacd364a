/* client_regions.c: the table of the memory that a client has offered. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device/clients/client.h"
#include "device/memory/pinned.h"
#include "proto/lane.h"

/* An id is a place in the table plus MAX_REGIONS times a generation: a stale one names nothing. */
#define GENERATIONS (REGION_ROOM / MAX_REGIONS - 1)

static void free_region(struct task *task)
{
    struct client_region *region = CONTAINER_OF(task, struct client_region, unpin);
    pinned_disown(region->client, region->memory);
    free(region);
}

void device_client_free_regions(struct device_client *client)
{
    for (size_t i = 0; i < client->region_capacity; i++) {
        if (client->regions[i])
            free_region(&client->regions[i]->unpin);
    }
    free(client->regions);
}

gpud_status device_client_hold_region(struct device_client *client, uint32_t id,
                                      struct client_region **out, gpud_error *err)
{
    size_t place = id % MAX_REGIONS;
    struct client_region *region = place < client->region_capacity ? client->regions[place] : NULL;
    if (!region || region->id != id)
        return error_set(err, GPUD_INVALID, "this client has no region %" PRIu32, id);
    region->holds++;
    *out = region;
    return GPUD_OK;
}

void device_client_drop_region(struct client_region *region)
{
    if (--region->holds == 0)
        device_post_to_pinner(region->client->device, &region->unpin);
}

/* A change to a client's table, which the pinner has the device thread make. */
struct region_change {
    struct device_client *client;
    struct client_region *region;
    uint32_t id;
    gpud_status status;
    gpud_error *err;
};

static gpud_status find_free_place(struct device_client *client, size_t *place, gpud_error *err)
{
    for (*place = 0; *place < client->region_capacity; ++*place) {
        if (!client->regions[*place])
            return GPUD_OK;
    }
    if (client->region_capacity == MAX_REGIONS)
        return error_set(err, GPUD_NO_MEMORY, "this client has %d regions, which is the limit",
                         MAX_REGIONS);
    size_t capacity = max_size(2 * client->region_capacity, 16);
    struct client_region **regions = realloc(client->regions, capacity * sizeof *regions);
    if (!regions)
        return error_no_memory(err);
    memset(regions + *place, 0, (capacity - *place) * sizeof *regions);
    client->regions = regions;
    client->region_capacity = capacity;
    return GPUD_OK;
}

static void enter_region(void *argument)
{
    struct region_change *change = argument;
    struct device_client *client = change->client;
    size_t place;
    change->status = find_free_place(client, &place, change->err);
    if (change->status != GPUD_OK)
        return;
    uint32_t generation = 1 + client->regions_added++ % GENERATIONS;
    change->id = change->region->id = generation * MAX_REGIONS + (uint32_t)place;
    client->regions[place] = change->region;
}

gpud_status device_client_add_region(struct device_client *client, int memfd, size_t bytes,
                                     uint32_t *id, gpud_error *err)
{
    struct client_region *region = malloc(sizeof *region);
    if (!region)
        return error_no_memory(err);
    *region = (struct client_region){.unpin.run = free_region, .client = client, .holds = 1};
    struct region_change change = {client, region, .err = err};
    change.status = pinned_adopt(client, memfd, bytes, &region->memory, err);
    if (change.status == GPUD_OK)
        device_call(client->device, enter_region, &change);
    if (change.status != GPUD_OK)
        free_region(&region->unpin);
    *id = change.id;
    return change.status;
}

static void strike_region(void *argument)
{
    struct region_change *change = argument;
    struct client_region *region;
    if (device_client_hold_region(change->client, change->id, &region, NULL) != GPUD_OK) {
        change->status = error_set(change->err, GPUD_NOT_FOUND,
                                   "this client has no region %" PRIu32, change->id);
        return;
    }
    change->client->regions[change->id % MAX_REGIONS] = NULL;
    region->holds--;
    device_client_drop_region(region);
}

gpud_status device_client_remove_region(struct device_client *client, uint32_t id, gpud_error *err)
{
    struct region_change change = {client, .id = id, .err = err};
    device_call(client->device, strike_region, &change);
    return change.status;
}
