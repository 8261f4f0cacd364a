#include "lib/transport/link.h"

#include <errno.h>
#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common/clock.h"

#define TELLING_NS (100 * NS_PER_MS)

gpud_status link_failure(struct link *link, gpud_status outcome, gpud_error *err)
{
    if (outcome == GPUD_TIMEOUT)
        return timed_out(err);
    return error_set(err, GPUD_UNAVAILABLE, "the daemon has gone: %s", link->cause.message);
}

gpud_status answer_status(uint32_t status, const char *message, gpud_error *err)
{
    if (status == GPUD_OK)
        return GPUD_OK;
    gpud_status known = status <= GPUD_LOST ? (gpud_status)status : GPUD_INTERNAL;
    return error_set(err, known, "%.*s", (int)sizeof err->message - 1, message);
}

gpud_status pending_status(struct link *link, const struct pending *pending, gpud_error *err)
{
    if (pending->outcome != GPUD_OK)
        return link_failure(link, pending->outcome, err);
    return answer_status(pending->reply->status, pending->reply->error, err);
}

void pending_free(struct pending *pending)
{
    if (!pending->reply)
        return;
    gpud__reply__free_unpacked(pending->reply, NULL);
    frame_free(&pending->frame);
    pending->reply = NULL;
}

/* ---- With the lock held ---- */

static void set_timer(struct link *link, uint64_t deadline_ns)
{
    link->timer_ns = deadline_ns;
    struct itimerspec when = {.it_value = clock_timespec(deadline_ns)};
    timerfd_settime(link->timer, TFD_TIMER_ABSTIME, &when, NULL);
}

static gpud_status enlist(struct link *link, struct pending *pending,
                          struct client_slot *client_slot, gpud_error *err)
{
    if (link->dead)
        return link_failure(link, GPUD_UNAVAILABLE, err);
    pending->id = ++link->last_id;
    pending->client_slot = client_slot;
    pending->sending = !client_slot;
    pending->withdrawn = false;
    list_append(&link->pendings, &pending->in_link);
    if (pending->deadline_ns < link->timer_ns)
        set_timer(link, pending->deadline_ns);
    return GPUD_OK;
}

static void end(struct pending *pending, gpud_status outcome)
{
    list_remove(&pending->in_link);
    pending->outcome = outcome;
    if (pending->client_slot) {
        pending->client_slot->watcher = NULL;
        pending->client_slot->abandoned = outcome == GPUD_TIMEOUT || outcome == GPUD_CANCELLED;
        if (pending->client_slot->abandoned)
            pending->client_slot = NULL;
    }
    /* The caller may free the request once `ended` runs, so that waits until the send is over. */
    if (!pending->sending)
        pending->ended(pending);
}

static void hear_slots(struct link *link)
{
    for (size_t i = 0; i < link->lane_count; i++) {
        struct client_lane *lane = &link->lanes[i];
        uint64_t ended = lane->shared->ended ? atomic_exchange(&lane->shared->ended, 0) : 0;
        while (ended) {
            struct client_slot *client_slot = &lane->client_slots[take_lowest_bit(&ended)];
            /* Reading the state also orders the answer before whatever follows. */
            if (client_slot->shared->state != SLOT_DONE)
                continue;
            if (client_slot->watcher)
                end(client_slot->watcher, GPUD_OK);
            else
                client_slot_reclaim(client_slot);
        }
    }
}

static void expire(struct link *link)
{
    uint64_t now_ns = clock_now_ns(), next_ns = NEVER;
    LIST_EACH (item, &link->pendings) {
        struct pending *pending = CONTAINER_OF(item, struct pending, in_link);
        if (pending->deadline_ns <= now_ns)
            end(pending, GPUD_TIMEOUT);
        else
            next_ns = min_size(next_ns, pending->deadline_ns);
    }
    set_timer(link, next_ns);
}

static bool deliver(struct link *link, Gpud__Reply *reply, struct frame frame)
{
    LIST_EACH (item, &link->pendings) {
        struct pending *pending = CONTAINER_OF(item, struct pending, in_link);
        if (pending->id == reply->id && !pending->client_slot) {
            pending->reply = reply;
            pending->frame = frame;
            end(pending, GPUD_OK);
            return true;
        }
    }
    if (reply->result_case == GPUD__REPLY__RESULT_REGION &&
        link->orphan_count < ARRAY_LEN(link->orphans))
        link->orphans[link->orphan_count++] = reply->region->id;
    return false;
}

/* ---- The reader ---- */

static gpud_status on_frame(void *context, struct frame frame, gpud_error *err)
{
    struct link *link = context;
    Gpud__Reply *reply = gpud__reply__unpack(NULL, frame.header.message_bytes, frame.message);
    if (!reply) {
        frame_free(&frame);
        return bad_reply(err);
    }
    gpud_status status = GPUD_OK;
    pthread_mutex_lock(&link->lock);
    if (reply->id == 0) {
        link->said_farewell = reply->status == GPUD_UNAVAILABLE;
        status = error_set(err, reply->status == GPUD_BUSY ? GPUD_BUSY : GPUD_UNAVAILABLE, "%s",
                           reply->error);
    } else if (reply->result_case == GPUD__REPLY__RESULT_WELCOME && link->bell < 0) {
        link->bell = frame.descriptor;
        frame.descriptor = -1;
    } else if (reply->result_case == GPUD__REPLY__RESULT_LANE) {
        /* The reader adds the lane, so that it is used even if the thread that asked for it has
         * timed out. */
        client_slots_add_lane(link, frame.descriptor);
    }
    bool delivered = deliver(link, reply, frame);
    pthread_mutex_unlock(&link->lock);
    if (!delivered)
        pending_free(&(struct pending){.reply = reply, .frame = frame});
    return status;
}

static void die(struct link *link, const gpud_error *cause)
{
    shutdown(link->socket, SHUT_RDWR);
    pthread_mutex_lock(&link->lock);
    link->cause = *cause;
    link->dead = true;
    hear_slots(link);
    while (!list_is_empty(&link->pendings))
        end(CONTAINER_OF(link->pendings.next, struct pending, in_link), GPUD_UNAVAILABLE);
    client_slots_evacuate(link);
    pthread_mutex_unlock(&link->lock);
}

static void *read_link(void *argument)
{
    struct link *link = argument;
    gpud_error cause;
    for (bool bell_works = true;;) {
        struct pollfd watched[] = {
            {link->socket, POLLIN}, {bell_works ? link->bell : -1, POLLIN}, {link->timer, POLLIN}};
        if (poll(watched, ARRAY_LEN(watched), -1) < 0)
            continue;
        if (watched[0].revents &&
            frame_receive(&link->frames, link->socket, on_frame, link, &cause) != GPUD_OK)
            break;
        if (watched[1].revents)
            bell_works = bell_quiet(link->bell);
        pthread_mutex_lock(&link->lock);
        if (watched[1].revents)
            hear_slots(link);
        if (watched[2].revents)
            expire(link);
        pthread_mutex_unlock(&link->lock);
    }
    die(link, &cause);
    return NULL;
}

/* ---- Callers ---- */

gpud_status link_send(struct link *link, Gpud__Request *request, struct payload payload,
                      int descriptor, struct pending *pending, gpud_error *err)
{
    pthread_mutex_lock(&link->lock);
    gpud_status status = enlist(link, pending, NULL, err);
    pthread_mutex_unlock(&link->lock);
    if (status != GPUD_OK)
        return status;

    request->id = pending->id;
    status = sender_send(&link->sender, &request->base, payload, descriptor, pending->deadline_ns,
                         link->interrupt, err);

    pthread_mutex_lock(&link->lock);
    pending->sending = false;
    if (status != GPUD_OK)
        list_remove(&pending->in_link);
    else if (list_is_empty(&pending->in_link))
        pending->ended(pending);
    pthread_mutex_unlock(&link->lock);
    return status;
}

gpud_status link_watch(struct link *link, struct client_slot *client_slot, struct pending *pending,
                       gpud_error *err)
{
    pthread_mutex_lock(&link->lock);
    gpud_status status = enlist(link, pending, client_slot, err);
    if (status == GPUD_OK) {
        client_slot->watcher = pending;
        lane_submit(client_slot->lane->shared, client_slot->index, SLOT_WATCHED, link->bell);
    }
    pthread_mutex_unlock(&link->lock);
    return status;
}

bool link_tell(struct link *link, Gpud__Request *request)
{
    pthread_mutex_lock(&link->lock);
    request->id = ++link->last_id;
    pthread_mutex_unlock(&link->lock);
    uint64_t deadline_ns = clock_now_ns() + TELLING_NS;
    return sender_send(&link->sender, &request->base, NO_PAYLOAD, -1, deadline_ns, NO_INTERRUPT,
                       NULL) == GPUD_OK;
}

/* Cancels the matching calls that are in lanes. Returns the id of the next matching call on the
 * socket, or 0. */
static uint64_t withdraw_next(struct link *link,
                              bool (*matches)(struct pending *pending, const void *context),
                              const void *context)
{
    LIST_EACH (item, &link->pendings) {
        struct pending *pending = CONTAINER_OF(item, struct pending, in_link);
        if (pending->withdrawn || !matches(pending, context))
            continue;
        pending->withdrawn = true;
        if (!pending->client_slot)
            return pending->id;
        lane_cancel(pending->client_slot->lane->shared, pending->client_slot->index, link->bell);
    }
    return 0;
}

void link_withdraw(struct link *link, bool (*matches)(struct pending *pending, const void *context),
                   const void *context)
{
    Gpud__Cancel cancel = GPUD__CANCEL__INIT;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_CANCEL;
    request.cancel = &cancel;
    do {
        pthread_mutex_lock(&link->lock);
        cancel.request = withdraw_next(link, matches, context);
        pthread_mutex_unlock(&link->lock);
    } while (cancel.request && link_tell(link, &request));
}

static void end_early(struct link *link, struct pending *pending, gpud_status outcome)
{
    pthread_mutex_lock(&link->lock);
    if (!list_is_empty(&pending->in_link))
        end(pending, outcome);
    pthread_mutex_unlock(&link->lock);
}

void link_cancel(struct link *link, struct pending *pending)
{
    end_early(link, pending, GPUD_CANCELLED);
}

struct question {
    struct pending pending;
    sem_t answered;
};

static void wake_asker(struct pending *pending)
{
    sem_post(&CONTAINER_OF(pending, struct question, pending)->answered);
}

static void await_answer(struct link *link, struct question *question)
{
    uint64_t ask_ns = interrupt_due_ns(link->interrupt);
    if (ask_ns == NEVER && sem_wait(&question->answered) == 0)
        return;
    for (;;) {
        struct timespec until = wall_time_towards(ask_ns);
        if (sem_timedwait(&question->answered, &until) == 0)
            return;
        if (interrupt_is_asked(link->interrupt, &ask_ns))
            end_early(link, &question->pending, GPUD_TIMEOUT);
    }
}

gpud_status link_ask(struct link *link, Gpud__Request *request, struct payload payload,
                     int descriptor, uint64_t deadline_ns, struct pending *answer, gpud_error *err)
{
    struct question question = {{deadline_ns, wake_asker}};
    sem_init(&question.answered, 0, 0);
    gpud_status status = link_send(link, request, payload, descriptor, &question.pending, err);
    if (status == GPUD_OK)
        await_answer(link, &question);
    sem_destroy(&question.answered);
    *answer = question.pending;
    return status == GPUD_OK ? pending_status(link, answer, err) : status;
}

/* ---- Opening and closing ---- */

static gpud_status greet(struct link *link, struct greeting greeting, uint64_t deadline_ns,
                         gpud_error *err)
{
    Gpud__Hello hello = GPUD__HELLO__INIT;
    hello.protocol = PROTOCOL_VERSION;
    hello.lane_layout = greeting.share_memory ? LANE_LAYOUT : 0;
    if (greeting.token)
        hello.token = greeting.token;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_HELLO;
    request.hello = &hello;
    struct pending answer;
    gpud_status status = link_ask(link, &request, NO_PAYLOAD, -1, deadline_ns, &answer, err);
    if (status == GPUD_OK && answer.reply->result_case != GPUD__REPLY__RESULT_WELCOME)
        status = bad_reply(err);
    else if (status == GPUD_OK && (answer.reply->welcome->protocol != PROTOCOL_VERSION ||
                                   answer.reply->welcome->lane_layout > LANE_LAYOUT))
        status = error_set(err, GPUD_UNSUPPORTED, "libgpud %s cannot speak to gpud %s",
                           GPUD_VERSION, answer.reply->welcome->release);
    if (status == GPUD_OK)
        link->revision = answer.reply->welcome->revision;
    pending_free(&answer);
    return status;
}

gpud_status link_open(int socket, struct greeting greeting, uint64_t deadline_ns,
                      struct interrupt interrupt, struct link **out, gpud_error *err)
{
    struct link *link = aligned_alloc(alignof(struct link), sizeof *link);
    if (!link) {
        close(socket);
        return error_no_memory(err);
    }
    *link = (struct link){.socket = socket,
                          .timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC),
                          .bell = -1,
                          .interrupt = interrupt,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .timer_ns = NEVER,
                          .sender = {PTHREAD_MUTEX_INITIALIZER, socket},
                          .setup_lock = PTHREAD_MUTEX_INITIALIZER};
    gpud_status status = GPUD_OK;
    if (link->timer < 0)
        status = error_set(err, GPUD_NO_MEMORY, "cannot open a timer: %s", strerror(errno));
    list_init(&link->pendings);
    client_slots_init(link);
    if (status == GPUD_OK)
        status = thread_start(&link->reader, "gpud-reader", read_link, link, err);
    link->reader_runs = status == GPUD_OK;
    if (status == GPUD_OK)
        status = greet(link, greeting, deadline_ns, err);
    if (status == GPUD_OK) {
        *out = link;
        return GPUD_OK;
    }
    shutdown(socket, SHUT_RDWR);
    link_retire(link);
    /* A daemon that is full says so and closes, perhaps before the Hello is sent. */
    if (link->cause.status == GPUD_BUSY)
        status = error_set(err, GPUD_BUSY, "%s", link->cause.message);
    link_free(link);
    return status;
}

void link_disown(struct link *link)
{
    const int descriptors[] = {link->socket, link->timer, link->bell};
    for (size_t i = 0; !link->retired && i < ARRAY_LEN(descriptors); i++) {
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    }
    link->retired = true;
}

void link_retire(struct link *link)
{
    if (link->reader_runs)
        pthread_join(link->reader, NULL);
    link->reader_runs = false;
    if (link->retired || !client_slots_retire(link) || !sender_stop(&link->sender))
        return;
    frame_reader_free(&link->frames);
    link_disown(link);
}

void link_free(struct link *link)
{
    if (!link->retired)
        shutdown(link->socket, SHUT_RDWR);
    link_retire(link);
    free(link);
}
