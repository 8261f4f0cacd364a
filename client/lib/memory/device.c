/* Device tensors. The daemon keeps them; the library only knows which link each handle
 * came from. */
#include <inttypes.h>
#include <string.h>

#include "common/clock.h"
#include "lib/client.h"
#include "lib/memory/scratch.h"

/* Ordinary memory goes in parts, which bounds what a copy takes on either side. */
#define PART_BYTES (4 * MIB)

/* Up to this, the socket is as quick as a scratch region. */
#define MAX_INLINE_BYTES (32 * KIB)

/* Up to this, a tensor is made through a lane, and is zeroed only if it is read before a call has
 * written it. */
#define MAX_LANE_TENSOR_BYTES MIB

/* The daemon's deadline is earlier than the caller's by this much, or by a tenth of the timeout.
 * The caller then gets the daemon's refusal, which says who holds the memory. */
#define ANSWER_MARGIN_US 20000

static bool came_from(const struct link *link, gpud_device_tensor tensor)
{
    return tensor && tensor >= link->first_tensor && tensor <= link->last_tensor;
}

static gpud_status lost(gpud_device_tensor tensor, gpud_error *err)
{
    return error_set(err, GPUD_LOST,
                     "device tensor %" PRIu64 " was lost with the connection that it was made on",
                     tensor);
}

gpud_status device_find_link(const gpud_client *client, gpud_device_tensor tensor,
                             struct link **out, gpud_error *err)
{
    for (*out = client->link; *out; *out = (*out)->older) {
        if (came_from(*out, tensor))
            return (*out)->dead ? lost(tensor, err) : GPUD_OK;
    }
    return error_set(err, GPUD_INVALID, "this client has no device tensor %" PRIu64, tensor);
}

/* A link that died under a request took the tensor with it. */
static gpud_status outcome(const struct link *link, gpud_device_tensor tensor, gpud_status status,
                           gpud_error *err)
{
    return status == GPUD_UNAVAILABLE || (status != GPUD_OK && link->dead) ? lost(tensor, err)
                                                                           : status;
}

static gpud_status read_options(const gpud_client *client, const gpud_device_options *options,
                                bool *no_wait, uint64_t *deadline_ns, gpud_error *err)
{
    gpud_device_options chosen = {0};
    gpud_status status = options_read(options, &chosen, sizeof chosen, GPUD_DEVICE_NO_WAIT, err);
    if (no_wait)
        *no_wait = chosen.flags & GPUD_DEVICE_NO_WAIT;
    *deadline_ns = chosen.timeout_us ? clock_after_us(clock_now_ns(), chosen.timeout_us)
                                     : client_deadline(client);
    return status;
}

static uint64_t daemons_timeout_us(uint64_t deadline_ns)
{
    uint64_t left_us = clock_left_ns(deadline_ns) / NS_PER_US;
    return max_size(left_us - min_size(left_us / 10, ANSWER_MARGIN_US), 1);
}

/* ---- Allocating and freeing ---- */

static void note_handle(struct link *link, gpud_device_tensor tensor)
{
    pthread_mutex_lock(&link->lock);
    if (link->first_tensor == 0 || tensor < link->first_tensor)
        link->first_tensor = tensor;
    link->last_tensor = max_size(link->last_tensor, tensor);
    pthread_mutex_unlock(&link->lock);
}

static Gpud__Request free_request(Gpud__FreeTensor *which)
{
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_FREE_TENSOR;
    request.free_tensor = which;
    return request;
}

/* After a timeout, the tensor may yet be made, and nobody would know its handle. */
static void forget_allocation(struct link *link, uint64_t id)
{
    Gpud__FreeTensor which = GPUD__FREE_TENSOR__INIT;
    which.request = id;
    Gpud__Request request = free_request(&which);
    link_tell(link, &request);
}

/* A lane spares the trip through the daemon's event loop, but is not worth opening for this. */
static bool has_lane(const struct link *link)
{
    return link->revision > 0 && link->lane_count > 0;
}

/* GPUD_BUSY if the socket is to be asked instead. */
static gpud_status ask_on_lane(struct link *link, uint16_t flag, struct slot_tensor *tensor,
                               uint64_t deadline_ns, gpud_error *err)
{
    struct client_slot *client_slot;
    if (client_slot_take(link, deadline_ns, &client_slot, NULL) != GPUD_OK)
        return GPUD_BUSY;
    struct slot *slot = client_slot->shared;
    slot->call = (struct slot_call){.flags = flag};
    slot->tensors[0] = *tensor;
    gpud_status status = client_slot_call(&client_slot, deadline_ns, err);
    if (status == GPUD_OK)
        status = answer_status(slot->status, slot->error, err);
    if (status == GPUD_OK)
        *tensor = slot->tensors[0];
    client_slot_release(client_slot);
    return status;
}

static gpud_status allocate_on_lane(struct link *link, size_t bytes, uint64_t deadline_ns,
                                    gpud_device_tensor *tensor, gpud_error *err)
{
    pthread_mutex_lock(&link->lock);
    struct slot_tensor made = {.offset = ++link->last_id, .bytes = bytes};
    pthread_mutex_unlock(&link->lock);
    gpud_status status = ask_on_lane(link, SLOT_ALLOC_TENSOR, &made, deadline_ns, err);
    if (status == GPUD_OK) {
        *tensor = made.device;
        note_handle(link, *tensor);
    } else if (status == GPUD_TIMEOUT) {
        forget_allocation(link, made.offset);
    }
    return status;
}

static gpud_status allocate(struct link *link, Gpud__AllocTensor *alloc, uint64_t deadline_ns,
                            gpud_device_tensor *tensor, gpud_error *err)
{
    if (has_lane(link) && alloc->bytes <= MAX_LANE_TENSOR_BYTES) {
        gpud_status status = allocate_on_lane(link, alloc->bytes, deadline_ns, tensor, err);
        if (status != GPUD_BUSY)
            return status;
    }
    alloc->timeout_us = daemons_timeout_us(deadline_ns);
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_ALLOC_TENSOR;
    request.alloc_tensor = alloc;
    struct pending answer;
    gpud_status status = link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, err);
    if (status == GPUD_OK && answer.reply->result_case != GPUD__REPLY__RESULT_DEVICE_TENSOR)
        status = bad_reply(err);
    if (status == GPUD_OK) {
        *tensor = answer.reply->device_tensor->handle;
        note_handle(link, *tensor);
    } else if (status == GPUD_TIMEOUT && !answer.reply) {
        forget_allocation(link, request.id);
    }
    pending_free(&answer);
    return status;
}

gpud_status gpud_device_alloc(gpud_client *client, size_t bytes, const gpud_device_options *options,
                              gpud_device_tensor *tensor, gpud_error *err)
{
    if (tensor)
        *tensor = 0;
    if (!client || !tensor)
        return missing(err, "client or tensor");
    bool no_wait;
    uint64_t deadline_ns;
    gpud_status status = read_options(client, options, &no_wait, &deadline_ns, err);
    if (status != GPUD_OK)
        return status;
    Gpud__AllocTensor alloc = GPUD__ALLOC_TENSOR__INIT;
    alloc.bytes = bytes;
    alloc.no_wait = no_wait;
    struct link *link;
    do {
        status = client_link(client, deadline_ns, &link, err);
        if (status == GPUD_OK)
            status = allocate(link, &alloc, deadline_ns, tensor, err);
    } while (client_should_retry(link, status, deadline_ns));
    return status;
}

gpud_status gpud_device_free(gpud_client *client, gpud_device_tensor tensor, gpud_error *err)
{
    if (!tensor)
        return GPUD_OK;
    if (!client)
        return missing(err, "client");
    struct link *link;
    gpud_status status = device_find_link(client, tensor, &link, err);
    if (status != GPUD_OK)
        return status;
    status = has_lane(link)
                 ? ask_on_lane(link, SLOT_FREE_TENSOR, &(struct slot_tensor){.device = tensor},
                               client_deadline(client), err)
                 : GPUD_BUSY;
    if (status != GPUD_BUSY)
        return outcome(link, tensor, status, err);
    Gpud__FreeTensor which = GPUD__FREE_TENSOR__INIT;
    which.handle = tensor;
    Gpud__Request request = free_request(&which);
    struct pending answer;
    status = link_ask(link, &request, NO_PAYLOAD, -1, client_deadline(client), &answer, err);
    pending_free(&answer);
    return outcome(link, tensor, status, err);
}

/* ---- Copying ---- */

struct transfer {
    bool upload;
    gpud_device_tensor tensor;
    size_t offset;
    char *data;
    size_t bytes;
    struct link *link;
    uint64_t deadline_ns;
};

/* Copies the `bytes` from `start` on: through a region or, if it is 0, through the socket. */
static gpud_status ask_for_copy(const struct transfer *t, size_t start, size_t bytes,
                                struct placement place, gpud_error *err)
{
    Gpud__Copy copy = GPUD__COPY__INIT;
    copy.handle = t->tensor;
    copy.offset = t->offset + start;
    copy.bytes = bytes;
    copy.timeout_us = daemons_timeout_us(t->deadline_ns);
    copy.region = place.region;
    copy.region_offset = place.offset;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case =
        t->upload ? GPUD__REQUEST__COMMAND_UPLOAD : GPUD__REQUEST__COMMAND_DOWNLOAD;
    *(t->upload ? &request.upload : &request.download) = &copy;

    size_t framed_bytes = place.region ? 0 : bytes;
    struct iovec parts[2] = {{0}, {framed_bytes ? t->data + start : NULL, framed_bytes}};
    struct payload payload = t->upload ? (struct payload){parts, 2, framed_bytes} : NO_PAYLOAD;
    struct pending answer;
    gpud_status status = link_ask(t->link, &request, payload, -1, t->deadline_ns, &answer, err);
    if (status == GPUD_OK && !t->upload && framed_bytes > 0) {
        if (answer.frame.header.payload_bytes == bytes)
            memcpy(t->data + start, answer.frame.payload, bytes);
        else
            status = bad_reply(err);
    }
    pending_free(&answer);
    return status;
}

/* The last part goes first, so that a range that does not fit is refused before any is written. */
static gpud_status copy_in_parts(const struct transfer *t, const struct scratch *scratch,
                                 gpud_error *err)
{
    struct placement place = {.region = scratch ? scratch->region : 0};
    size_t start = t->bytes;
    do {
        size_t bytes = min_size(start, PART_BYTES);
        start -= bytes;
        if (scratch && t->upload)
            memcpy(scratch->memory, t->data + start, bytes);
        gpud_status status = ask_for_copy(t, start, bytes, place, err);
        if (status != GPUD_OK)
            return status;
        if (scratch && !t->upload)
            memcpy(t->data + start, scratch->memory, bytes);
    } while (start > 0);
    return GPUD_OK;
}

static gpud_status copy_through_scratch(const struct transfer *t, gpud_error *err)
{
    struct client_slot *client_slot = NULL;
    struct scratch *scratch = NULL;
    /* If there is no scratch region, as past the client's limit of pinned memory, the copy goes
     * through the socket. */
    if (client_slot_take(t->link, t->deadline_ns, &client_slot, NULL) == GPUD_OK)
        scratch_reserve(client_slot, min_size(t->bytes, PART_BYTES), t->deadline_ns, &scratch,
                        NULL);
    gpud_status status = copy_in_parts(t, scratch, err);
    if (status == GPUD_TIMEOUT && scratch)
        scratch_discard(client_slot, scratch);
    client_slot_release(client_slot);
    return status;
}

static gpud_status transfer(gpud_client *client, struct transfer t,
                            const gpud_device_options *options, gpud_error *err)
{
    if (!client || (!t.data && t.bytes > 0))
        return error_set(err, GPUD_INVALID, "the client or the data is NULL");
    if (t.bytes > SIZE_MAX - t.offset)
        return error_set(err, GPUD_INVALID, "%zu bytes at offset %zu do not fit in any memory",
                         t.bytes, t.offset);
    gpud_status status = read_options(client, options, NULL, &t.deadline_ns, err);
    if (status == GPUD_OK)
        status = device_find_link(client, t.tensor, &t.link, err);
    if (status != GPUD_OK)
        return status;

    struct placement place = {0};
    bool local = t.link->bell >= 0;
    if (local)
        status =
            buffers_locate(&client->buffers, t.link, t.data, t.bytes, t.deadline_ns, &place, err);
    if (status == GPUD_OK && place.shared)
        status = ask_for_copy(&t, 0, t.bytes, place, err);
    else if (status == GPUD_OK && local && t.bytes > MAX_INLINE_BYTES)
        status = copy_through_scratch(&t, err);
    else if (status == GPUD_OK)
        status = copy_in_parts(&t, NULL, err);
    return outcome(t.link, t.tensor, status, err);
}

gpud_status gpud_device_upload(gpud_client *client, gpud_device_tensor tensor, size_t offset,
                               const void *data, size_t bytes, const gpud_device_options *options,
                               gpud_error *err)
{
    return transfer(client, (struct transfer){true, tensor, offset, (char *)data, bytes}, options,
                    err);
}

gpud_status gpud_device_download(gpud_client *client, gpud_device_tensor tensor, size_t offset,
                                 void *data, size_t bytes, const gpud_device_options *options,
                                 gpud_error *err)
{
    return transfer(client, (struct transfer){false, tensor, offset, data, bytes}, options, err);
}
