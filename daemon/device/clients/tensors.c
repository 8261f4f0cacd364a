#include "device/clients/tensors.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "device/clients/lanes.h"
#include "device/state.h"

struct tensor {
    uint64_t handle; /* First, so that a pointer to a handle can be searched for. */
    struct device_client *client;
    struct list in_client; /* Until it is freed. */
    uint64_t order_id;
    struct order *maker; /* While it waits or is zeroed. */
    size_t holds;        /* One for its client, and one for each order or request that uses it. */
    struct alloc_request allocation;
    bool is_blank, is_being_filled;
    struct zeroing *zeroing; /* While anything waits for it not to be blank. */
};

struct zeroing {
    struct tensor *tensor;
    struct list waiters;
    struct copy copy;
};

static const gpud_error given_up = {GPUD_CANCELLED, "the allocation was given up"};

static int compare_handles(const void *a, const void *b)
{
    uint64_t ours = *(const uint64_t *)a, theirs = *(const uint64_t *)b;
    return (ours > theirs) - (ours < theirs);
}

static struct tensor **recent_entry(struct device_client *client, uint64_t handle)
{
    return &client->device->recent_tensors[handle % RECENT_TENSORS];
}

static struct tensor *find(struct device_client *client, uint64_t handle, gpud_error *err)
{
    struct tensor **recent = recent_entry(client, handle);
    if (*recent && (*recent)->handle == handle && (*recent)->client == client)
        return *recent;
    struct tensor *const *found = tfind(&handle, &client->tensor_tree, compare_handles);
    if (found && !(*found)->maker)
        return *recent = *found;
    error_format(err, GPUD_INVALID,
                 "this client has no device tensor %" PRIu64 ": it was freed, or is another's",
                 handle);
    return NULL;
}

gpud_status tensor_hold(struct device_client *client, uint64_t handle, uint64_t offset,
                        uint64_t bytes, struct tensor **out, char **memory, gpud_error *err)
{
    struct tensor *tensor = find(client, handle, err);
    if (!tensor)
        return GPUD_INVALID;
    size_t size = tensor->allocation.bytes;
    if (offset > size || bytes > size - offset)
        return error_set(err, GPUD_INVALID,
                         "%" PRIu64 " bytes at offset %" PRIu64
                         " do not fit in a device tensor of %zu",
                         bytes, offset, size);
    tensor->holds++;
    *out = tensor;
    *memory = (char *)tensor->allocation.block->memory + offset;
    return GPUD_OK;
}

void tensor_drop(struct tensor *tensor)
{
    if (!tensor || --tensor->holds > 0)
        return;
    struct device_client *client = tensor->client;
    if (tensor->allocation.block) {
        alloc_queue_return(&client->device->alloc_queue, &tensor->allocation,
                           client->device->now_ns);
        client->stats.tensors--;
        client->stats.tensor_bytes = client->account.held_bytes;
    }
    free(tensor);
}

static void take_handle(struct tensor *tensor)
{
    *recent_entry(tensor->client, tensor->handle) = NULL;
    tdelete(tensor, &tensor->client->tensor_tree, compare_handles);
    list_remove(&tensor->in_client);
}

static void strike(struct tensor *tensor)
{
    take_handle(tensor);
    tensor_drop(tensor);
}

static void free_tensor(struct tensor *tensor)
{
    if (tensor->allocation.block)
        strike(tensor);
    else
        alloc_queue_dismiss(&tensor->client->device->alloc_queue, &tensor->allocation, &given_up);
}

void tensors_free_all(struct device_client *client)
{
    LIST_EACH (link, &client->tensors)
        free_tensor(CONTAINER_OF(link, struct tensor, in_client));
}

/* ---- Blank tensors ---- */

bool tensor_is_blank(const struct tensor *tensor)
{
    return tensor->is_blank;
}

bool tensor_may_be_filled(const struct tensor *tensor, size_t bytes)
{
    return bytes == tensor->allocation.bytes && !tensor->is_being_filled && !tensor->zeroing;
}

void tensor_begin_filling(struct tensor *tensor)
{
    tensor->is_being_filled = true;
}

static void end_zeroing(struct copy *copy)
{
    struct zeroing *zeroing = CONTAINER_OF(copy, struct zeroing, copy);
    zeroing->tensor->zeroing = NULL;
    zeroing->tensor->is_blank &= copy->error.status != GPUD_OK;
    for (struct list *link; (link = list_pop(&zeroing->waiters));) {
        struct blank_waiter *waiter = CONTAINER_OF(link, struct blank_waiter, in_tensor);
        waiter->ready(waiter, &copy->error);
    }
    free(zeroing);
}

/* If the tensor has been filled meanwhile, the copy is empty and only wakes the waiters. */
static void start_zeroing(struct tensor *tensor)
{
    tensor->zeroing->copy =
        (struct copy){COPY_ZEROS, tensor->allocation.block->memory,
                      .bytes = tensor->is_blank ? tensor->allocation.bytes : 0, NEVER, end_zeroing};
    copy_start(tensor->client->device, &tensor->zeroing->copy);
}

void tensor_end_filling(struct tensor *tensor, bool succeeded)
{
    tensor->is_being_filled = false;
    tensor->is_blank = !succeeded;
    if (tensor->zeroing)
        start_zeroing(tensor);
}

gpud_status tensor_await_zeros(struct tensor *tensor, struct blank_waiter *waiter, gpud_error *err)
{
    if (!tensor->zeroing) {
        tensor->zeroing = malloc(sizeof *tensor->zeroing);
        if (!tensor->zeroing)
            return error_no_memory(err);
        tensor->zeroing->tensor = tensor;
        list_init(&tensor->zeroing->waiters);
        if (!tensor->is_being_filled)
            start_zeroing(tensor);
    }
    list_append(&tensor->zeroing->waiters, &waiter->in_tensor);
    return GPUD_OK;
}

/* ---- Orders ---- */

static void finish(struct order *order)
{
    struct device_client *client = order->client;
    tensor_drop(order->tensor);
    if (order->held_region)
        device_client_drop_region(order->held_region);
    order->finish(order);
    device_client_drop(client);
}

static uint64_t deadline_of(const struct order *order)
{
    return clock_after_us(order->client->device->now_ns,
                          order->timeout_us ? order->timeout_us : DEFAULT_ORDER_TIMEOUT_US);
}

/* ---- Allocating: a tensor waits in the queue, is zeroed, and only then may be named ---- */

static void end_allocation(struct order *order, const gpud_error *err)
{
    struct tensor *tensor = order->tensor;
    tensor->maker = NULL;
    if (list_is_empty(&tensor->in_client)) {
        order->error = given_up;
    } else if (err) {
        order->error = *err;
        take_handle(tensor);
        tensor->holds--; /* The order's is the last. */
    }
    finish(order);
}

static void on_zeroed(struct copy *copy)
{
    end_allocation(CONTAINER_OF(copy, struct order, copy),
                   copy->error.status == GPUD_OK ? NULL : &copy->error);
}

static void on_allocation_ended(struct alloc_request *allocation, const gpud_error *err)
{
    struct tensor *tensor = CONTAINER_OF(allocation, struct tensor, allocation);
    struct order *order = tensor->maker;
    struct device_client *client = tensor->client;
    client->stats.waiting_allocations--;
    client->device->stats->waiting_allocations--;
    if (err) {
        end_allocation(order, err);
        return;
    }
    client->stats.tensors++;
    client->stats.tensor_bytes = client->account.held_bytes;
    if (tensor->is_blank) {
        end_allocation(order, NULL);
        return;
    }
    order->copy.kind = COPY_ZEROS;
    order->copy.memory = allocation->block->memory;
    order->copy.bytes = allocation->bytes;
    order->copy.ended = on_zeroed;
    copy_start(client->device, &order->copy);
}

static void finish_at_once(struct order *order)
{
    (void)order;
}

static gpud_status allocate(struct order *order, gpud_error *err)
{
    struct device_client *client = order->client;
    struct device *device = client->device;
    if (client->stats.waiting_allocations >= MAX_WAITING_ALLOCATIONS)
        return error_set(err, GPUD_BUSY,
                         "this client has %d allocations waiting, which is the limit",
                         MAX_WAITING_ALLOCATIONS);
    if (client->stats.tensors + client->stats.waiting_allocations >= MAX_TENSORS)
        return error_set(err, GPUD_NO_MEMORY,
                         "this client has %d device tensors, which is the limit", MAX_TENSORS);
    struct tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return error_no_memory(err);
    order->handle = ++device->last_tensor;
    uint64_t deadline_ns = order->no_wait ? 0 : order->copy.deadline_ns;
    *tensor = (struct tensor){order->handle,
                              client,
                              .order_id = order->id,
                              order,
                              .holds = 2,
                              {&client->account, order->bytes, deadline_ns, on_allocation_ended},
                              .is_blank = order->finish == finish_at_once};
    if (!tsearch(tensor, &client->tensor_tree, compare_handles)) {
        free(tensor);
        return error_no_memory(err);
    }
    list_append(&client->tensors, &tensor->in_client);
    order->tensor = tensor;
    client->stats.waiting_allocations++;
    device->stats->waiting_allocations++;
    alloc_queue_join(&device->alloc_queue, &tensor->allocation, device->now_ns);
    return GPUD_OK;
}

/* ---- The other orders ---- */

gpud_status tensor_free(struct device_client *client, uint64_t handle, gpud_error *err)
{
    struct tensor *tensor = find(client, handle, err);
    if (!tensor)
        return GPUD_INVALID;
    strike(tensor);
    return GPUD_OK;
}

static gpud_status free_by_handle(struct order *order, gpud_error *err)
{
    gpud_status status = tensor_free(order->client, order->handle, err);
    if (status == GPUD_OK)
        finish(order);
    return status;
}

/* The allocation was recent, so the search starts with the newest, and does not go far. */
static gpud_status forget(struct order *order, gpud_error *err)
{
    (void)err;
    /* The allocation may lie in a lane still. */
    lanes_poll(order->client->device);
    struct list *tensors = &order->client->tensors, *link = tensors->previous;
    for (int left = 4 * MAX_WAITING_ALLOCATIONS; left > 0 && link != tensors; left--) {
        struct tensor *tensor = CONTAINER_OF(link, struct tensor, in_client);
        if (tensor->order_id == order->handle) {
            free_tensor(tensor);
            break;
        }
        link = link->previous;
    }
    finish(order);
    return GPUD_OK;
}

static void on_copied(struct copy *copy)
{
    struct order *order = CONTAINER_OF(copy, struct order, copy);
    if (copy->error.status != GPUD_OK)
        order->error = copy->error;
    finish(order);
}

static void copy_once_zeroed(struct blank_waiter *waiter, const gpud_error *outcome)
{
    struct order *order = CONTAINER_OF(waiter, struct order, waiter);
    if (outcome->status == GPUD_OK) {
        copy_start(order->client->device, &order->copy);
    } else {
        order->error = *outcome;
        finish(order);
    }
}

static gpud_status start_copy(struct order *order, gpud_error *err)
{
    struct copy *copy = &order->copy;
    struct span host = {order->host};
    gpud_status status = tensor_hold(order->client, order->handle, order->offset, order->bytes,
                                     &order->tensor, &copy->memory, err);
    if (status == GPUD_OK && order->region)
        status = device_client_hold_region(order->client, order->region, &order->held_region, err);
    if (status == GPUD_OK && order->region)
        status =
            span_cut(order->held_region->memory, order->region_offset, order->bytes, &host, err);
    if (status != GPUD_OK)
        return status;
    copy->kind = order->kind == ORDER_UPLOAD ? COPY_UPLOAD : COPY_DOWNLOAD;
    copy->host = host.host;
    copy->bytes = order->bytes;
    copy->ended = on_copied;
    order->waiter.ready = copy_once_zeroed;
    if (order->tensor->is_blank)
        return tensor_await_zeros(order->tensor, &order->waiter, err);
    copy_start(order->client->device, copy);
    return GPUD_OK;
}

/* One that succeeds finishes the order, now or later. */
static const struct {
    gpud_status (*start)(struct order *order, gpud_error *err);
    bool needs_device;
} kinds[] = {
    [ORDER_ALLOC] = {allocate, true},
    [ORDER_FREE] = {free_by_handle},
    [ORDER_FORGET] = {forget},
    [ORDER_UPLOAD] = {start_copy, true},
    [ORDER_DOWNLOAD] = {start_copy, true},
};

static void take_order(struct task *task)
{
    struct order *order = CONTAINER_OF(task, struct order, task);
    const struct device *device = order->client->device;
    order->tensor = NULL;
    order->held_region = NULL;
    order->copy.deadline_ns = deadline_of(order);
    order->error.status = GPUD_OK;
    if (kinds[order->kind].needs_device && (device->lost || device->draining))
        order->error = device->lost ? device_lost : device_stopping;
    else if (kinds[order->kind].start(order, &order->error) == GPUD_OK)
        return;
    finish(order);
}

void order_submit(struct order *order)
{
    device_client_hold(order->client);
    order->task.run = take_order;
    device_post(order->client->device, &order->task);
}

gpud_status tensor_alloc_at_once(struct device_client *client, uint64_t id, uint64_t bytes,
                                 uint64_t *handle, gpud_error *err)
{
    struct order order = {ORDER_ALLOC, finish_at_once, client, id, .bytes = bytes, .no_wait = true};
    device_client_hold(client);
    take_order(&order.task);
    *handle = order.handle;
    if (order.error.status != GPUD_OK)
        *err = order.error;
    return order.error.status;
}
