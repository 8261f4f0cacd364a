#include "lib/memory/scratch.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/transport/link.h"
#include "proto/memfd.h"

#define MIN_SCRATCH_BYTES (16 * KIB)
#define MAX_KEPT_BYTES (256 * KIB)

/* With a deadline of 0, it does not wait for the reply. */
void region_remove(struct link *link, uint32_t region, uint64_t deadline_ns)
{
    Gpud__RemoveRegion remove = GPUD__REMOVE_REGION__INIT;
    remove.id = region;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_REMOVE_REGION;
    request.remove_region = &remove;
    if (deadline_ns == 0) {
        link_tell(link, &request);
        return;
    }
    struct pending answer;
    link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, NULL);
    pending_free(&answer);
}

static void remove_orphans(struct link *link, uint64_t deadline_ns)
{
    pthread_mutex_lock(&link->lock);
    while (link->orphan_count > 0) {
        uint32_t region = link->orphans[--link->orphan_count];
        pthread_mutex_unlock(&link->lock);
        region_remove(link, region, deadline_ns);
        pthread_mutex_lock(&link->lock);
    }
    pthread_mutex_unlock(&link->lock);
}

gpud_status region_add(struct link *link, int memfd, size_t bytes, uint64_t deadline_ns,
                       uint32_t *region, gpud_error *err)
{
    remove_orphans(link, deadline_ns);
    Gpud__AddRegion add = GPUD__ADD_REGION__INIT;
    add.bytes = bytes;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_ADD_REGION;
    request.add_region = &add;
    struct pending answer;
    gpud_status status = link_ask(link, &request, NO_PAYLOAD, memfd, deadline_ns, &answer, err);
    if (status == GPUD_OK && answer.reply->result_case != GPUD__REPLY__RESULT_REGION)
        status = bad_reply(err);
    if (status == GPUD_OK)
        *region = answer.reply->region->id;
    pending_free(&answer);
    return status;
}

void scratch_free(struct scratch *scratch)
{
    if (scratch && scratch->memory)
        munmap(scratch->memory, scratch->bytes);
    free(scratch);
}

void scratch_discard(struct client_slot *client_slot, struct scratch *scratch)
{
    *(scratch == client_slot->kept ? &client_slot->kept : &client_slot->borrowed) = NULL;
    region_remove(client_slot->link, scratch->region, 0);
    scratch_free(scratch);
}

void scratch_set_aside(struct client_slot *client_slot)
{
    list_append(&client_slot->link->spare_scratch, &client_slot->borrowed->in_link);
    client_slot->borrowed = NULL;
}

/* Up to a quarter more, so that calls of slowly rising sizes do not each need a new region. */
static size_t roomy_size(size_t bytes)
{
    size_t step = MIN_SCRATCH_BYTES;
    while (step < bytes / 8)
        step *= 2;
    return align_up(bytes, step);
}

static gpud_status make_scratch(struct link *link, size_t bytes, uint64_t deadline_ns,
                                struct scratch **out, gpud_error *err)
{
    int memfd;
    gpud_status status = memfd_make("gpud-scratch", bytes, &memfd, err);
    if (status != GPUD_OK)
        return status;
    struct scratch *scratch = calloc(1, sizeof *scratch);
    void *memory = NULL;
    status = scratch ? memfd_map(memfd, bytes, &memory, err) : error_no_memory(err);
    if (status == GPUD_OK) {
        madvise(memory, bytes, MADV_DONTFORK);
        scratch->memory = memory;
        scratch->bytes = bytes;
        status = region_add(link, memfd, bytes, deadline_ns, &scratch->region, err);
    }
    close(memfd);
    if (status == GPUD_OK)
        *out = scratch;
    else
        scratch_free(scratch);
    return status;
}

static bool is_better(const struct scratch *scratch, const struct scratch *best, size_t bytes)
{
    if (!best)
        return true;
    return scratch->bytes >= bytes && (best->bytes < bytes || scratch->bytes < best->bytes);
}

/* The smallest spare that is large enough; or else any, to be replaced; or NULL. */
static struct scratch *take_spare(struct link *link, size_t bytes)
{
    struct scratch *best = NULL;
    pthread_mutex_lock(&link->lock);
    LIST_EACH (item, &link->spare_scratch) {
        struct scratch *scratch = CONTAINER_OF(item, struct scratch, in_link);
        if (is_better(scratch, best, bytes))
            best = scratch;
    }
    if (best)
        list_remove(&best->in_link);
    pthread_mutex_unlock(&link->lock);
    return best;
}

gpud_status scratch_reserve(struct client_slot *client_slot, size_t bytes, uint64_t deadline_ns,
                            struct scratch **out, gpud_error *err)
{
    struct scratch **place = bytes <= MAX_KEPT_BYTES ? &client_slot->kept : &client_slot->borrowed;
    if (bytes > MAX_KEPT_BYTES && !client_slot->borrowed)
        client_slot->borrowed = take_spare(client_slot->link, bytes);
    if (*place && (*place)->bytes < bytes) {
        region_remove(client_slot->link, (*place)->region, deadline_ns);
        scratch_free(*place);
        *place = NULL;
    }
    gpud_status status =
        *place ? GPUD_OK
               : make_scratch(client_slot->link, roomy_size(bytes), deadline_ns, place, err);
    *out = *place;
    return status;
}
