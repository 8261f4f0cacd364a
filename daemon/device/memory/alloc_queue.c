#include "device/memory/alloc_queue.h"

void alloc_queue_init(struct alloc_queue *queue, struct pool *pool, size_t quota_bytes)
{
    *queue = (struct alloc_queue){pool, quota_bytes, NEVER, .expiry_ns = NEVER};
    list_init(&queue->requests);
}

static struct alloc_request *request_at(struct list *link)
{
    return CONTAINER_OF(link, struct alloc_request, in_queue);
}

static void end(struct alloc_request *request, const gpud_error *err)
{
    list_remove(&request->in_queue);
    request->ended(request, err);
}

static bool is_over_quota(const struct alloc_queue *queue, const struct alloc_request *request)
{
    return request->bytes > queue->quota_bytes - request->account->held_bytes;
}

static void give_up(struct alloc_queue *queue, struct alloc_request *request, gpud_status status)
{
    const struct stats *stats = queue->pool->stats;
    const char *when = status == GPUD_TIMEOUT ? "by the deadline" : "now";
    gpud_error err;
    if (is_over_quota(queue, request))
        error_format(&err, status,
                     "no room for a device tensor of %s %s: this client holds %s, and its limit "
                     "is %s",
                     bytes_label(request->bytes).chars, when,
                     bytes_label(request->account->held_bytes).chars,
                     bytes_label(queue->quota_bytes).chars);
    else
        error_format(&err, status,
                     "no room for a device tensor of %s %s: tensors hold %s of %s, %s of it this "
                     "client's",
                     bytes_label(request->bytes).chars, when,
                     bytes_label(stats->tensor_bytes).chars,
                     bytes_label(stats->tensor_limit_bytes).chars,
                     bytes_label(request->account->held_bytes).chars);
    end(request, &err);
}

static void expire(struct alloc_queue *queue, uint64_t now_ns)
{
    queue->expiry_ns = NEVER;
    LIST_EACH (link, &queue->requests) {
        struct alloc_request *request = request_at(link);
        if (request->deadline_ns <= now_ns)
            give_up(queue, request, GPUD_TIMEOUT);
        else
            queue->expiry_ns = min_size(queue->expiry_ns, request->deadline_ns);
    }
}

/* Does a request that cannot be met still keep later ones behind it? */
static bool holds_place(struct alloc_queue *queue, const struct alloc_request *request,
                        uint64_t freed_ns, uint64_t now_ns)
{
    uint64_t until_ns = max_size(request->joined_ns, freed_ns) + PATIENCE_NS;
    if (until_ns <= now_ns)
        return false;
    queue->wake_ns = min_size(queue->wake_ns, until_ns);
    return true;
}

static bool makes_room(struct alloc_queue *queue, const struct alloc_request *request)
{
    return queue->make_room && queue->make_room(queue, request->bytes);
}

/* Returns false if it must go on waiting. */
static bool meet(struct alloc_queue *queue, struct alloc_request *request, bool passing)
{
    gpud_error err;
    gpud_status status = pool_alloc_tensor(queue->pool, request->bytes, &request->block, &err);
    if ((status != GPUD_OK && makes_room(queue, request)) || status == GPUD_BUSY)
        return false;
    if (status == GPUD_OK) {
        request->account->held_bytes += request->bytes;
        queue->pool->stats->tensor_bytes += request->bytes;
        request->passed_in_queue = passing;
        request->passed_in_account = request->account->skipped_round == queue->round;
    }
    end(request, status == GPUD_OK ? NULL : &err);
    return true;
}

static void make_round(struct alloc_queue *queue, uint64_t now_ns)
{
    size_t misfit_bytes = SIZE_MAX; /* The smallest request that has not fitted. */
    queue->round++;
    queue->wake_ns = queue->expiry_ns;
    queue->seen_frees = queue->pool->frees;
    LIST_EACH (link, &queue->requests) {
        struct alloc_request *request = request_at(link);
        struct account *account = request->account;
        if (account->stopped_round == queue->round)
            continue;
        if (is_over_quota(queue, request)) {
            account->skipped_round = queue->round;
            if (holds_place(queue, request, account->freed_ns, now_ns))
                account->stopped_round = queue->round;
        } else if (request->bytes >= misfit_bytes ||
                   !meet(queue, request, misfit_bytes < SIZE_MAX)) {
            misfit_bytes = min_size(misfit_bytes, request->bytes);
            if (holds_place(queue, request, queue->freed_ns, now_ns))
                return;
        }
    }
}

static gpud_status check(struct alloc_queue *queue, const struct alloc_request *request,
                         gpud_error *err)
{
    if (request->bytes > queue->quota_bytes)
        return error_set(err, GPUD_NO_MEMORY,
                         "a device tensor of %s can never fit in a client's limit of %s",
                         bytes_label(request->bytes).chars, bytes_label(queue->quota_bytes).chars);
    gpud_status status = pool_check_tensor(queue->pool, request->bytes, err);
    return status != GPUD_OK && makes_room(queue, request) ? GPUD_OK : status;
}

void alloc_queue_join(struct alloc_queue *queue, struct alloc_request *request, uint64_t now_ns)
{
    request->block = NULL;
    request->joined_ns = now_ns;
    gpud_error err;
    if (check(queue, request, &err) != GPUD_OK) {
        request->ended(request, &err);
        return;
    }
    if (request->deadline_ns)
        queue->expiry_ns = min_size(queue->expiry_ns, request->deadline_ns);
    list_append(&queue->requests, &request->in_queue);
    make_round(queue, now_ns);
    /* A request that has ended may have been freed, so it is not read. If it still waits, it is the
     * last in the queue. */
    if (!list_is_empty(&queue->requests) && request_at(queue->requests.previous)->deadline_ns == 0)
        give_up(queue, request, GPUD_BUSY);
}

void alloc_queue_dismiss(struct alloc_queue *queue, struct alloc_request *request,
                         const gpud_error *err)
{
    queue->wake_ns = 0;
    end(request, err);
}

void alloc_queue_dismiss_all(struct alloc_queue *queue, const gpud_error *err)
{
    LIST_EACH (link, &queue->requests)
        end(request_at(link), err);
}

void alloc_queue_return(struct alloc_queue *queue, struct alloc_request *request, uint64_t now_ns)
{
    /* If this allocation overtook a waiting one, freeing it is not progress for that waiter. */
    if (!request->passed_in_queue)
        queue->freed_ns = now_ns;
    if (!request->passed_in_account)
        request->account->freed_ns = now_ns;
    request->account->held_bytes -= request->bytes;
    queue->pool->stats->tensor_bytes -= request->bytes;
    pool_free(queue->pool, request->block);
    request->block = NULL;
}

void alloc_queue_serve(struct alloc_queue *queue, uint64_t now_ns)
{
    if (now_ns < queue->wake_ns && queue->seen_frees == queue->pool->frees)
        return;
    if (now_ns >= queue->expiry_ns)
        expire(queue, now_ns);
    make_round(queue, now_ns);
}
