/* Which daemon takes a call, and whether a call that failed is made again.
 *
 * A call is lost if the device fails while it runs, or if its daemon dies with no word. It may be
 * the cause, so its next try runs alone, and a second loss ends it. A call that a daemon turned
 * away, or had yet to run when it said farewell, is tried again until its deadline.
 */
#include "common/clock.h"
#include "lib/calls/call.h"

#define MAX_LOSSES 2

struct link *call_find_link(const struct client_call *call)
{
    gpud_client *client = call->model->client;
    if (call->home)
        return call->home;
    if (client->route_count == 1)
        return routes_find(client, 0);
    size_t turn = atomic_fetch_add_explicit(&client->turns, 1, memory_order_relaxed);
    return routes_find(client, turn % client->route_count);
}

gpud_status call_begin_try(struct client_call *call, struct link *link, gpud_error *err)
{
    call->link = link;
    if (call->is_seeded && link->revision == 0)
        return older_daemon(err, "seeds");
    if (call->tries++ > 0)
        call->timeout_us = clock_left_ns(call->pending.deadline_ns) / NS_PER_US + 1;
    return model_handle(call->model, link, call->pending.deadline_ns, &call->handle, err);
}

/* After GPUD_INTERNAL: did the daemon answer that its device failed? An older one does not say. */
static bool device_was_lost(const struct client_call *call)
{
    const struct pending *pending = &call->pending;
    bool says = call->link->revision > 0;
    if (pending->client_slot)
        return pending->client_slot->shared->status == GPUD_INTERNAL &&
               (!says || pending->client_slot->shared->was_lost);
    return pending->reply && pending->reply->status == GPUD_INTERNAL &&
           (!says || pending->reply->was_lost);
}

bool call_is_retried(struct client_call *call, gpud_status status)
{
    if (status != GPUD_UNAVAILABLE && !(status == GPUD_INTERNAL && device_was_lost(call)))
        return false;
    if (status == GPUD_UNAVAILABLE)
        routes_shun(call->link);
    if (status == GPUD_UNAVAILABLE && call->home)
        return false;
    bool unanswered = call->pending.outcome == GPUD_UNAVAILABLE;
    call->losses += status == GPUD_INTERNAL || (unanswered && !call->link->said_farewell);
    return call->losses < MAX_LOSSES && clock_left_ns(call->pending.deadline_ns) > 0;
}

gpud_status call_give_up(const struct client_call *call, gpud_status status, gpud_error *err)
{
    if (status == GPUD_UNAVAILABLE && call->home)
        return error_set(err, GPUD_LOST, "the call's %s gone with the daemon",
                         call->state ? "state has" : "device tensors have");
    if (call->losses < MAX_LOSSES)
        return status;
    /* The status is not GPUD_UNAVAILABLE, because the caller would then try a third time. */
    error_prefix(err, "the call was lost twice, so it is not tried again");
    if (err)
        err->status = GPUD_INTERNAL;
    return GPUD_INTERNAL;
}
