/* link.h: one connection to a daemon, from its Hello until it dies. A client that loses its link
 * opens another.
 *
 * A reader thread takes the replies, hears the bell, keeps the deadlines of whatever is pending,
 * and notices the daemon's death. A blocking call through a lane does not involve it.
 *
 * Thread: any.
 * Ownership: a dead link gives up its resources once no client slot is taken, but the struct stays
 * until the client closes, so that a caller needs no lock or count to use it.
 */
#pragma once

#include "common/list.h"
#include "common/thread.h"
#include "gpud.pb-c.h"
#include "lib/interrupt.h"
#include "lib/transport/client_slot.h"
#include "lib/transport/sender.h"
#include "proto/frame.h"

/* A request that waits for its reply, or for a watched client slot's answer. */
struct pending {
    uint64_t deadline_ns;
    void (*ended)(struct pending *self); /* Called once, from any thread, with the link's lock. */

    gpud_status outcome; /* GPUD_OK if an answer came, whatever it says. */
    struct client_slot
        *client_slot; /* Set to NULL if the link keeps it, because the daemon still has it. */
    Gpud__Reply *reply;
    struct frame frame;

    /* The link's own. */
    struct list in_link;
    uint64_t id;
    bool sending, withdrawn;
};

struct link {
    struct link *older;
    uint32_t generation; /* Of the client's links, from 1. */
    size_t route;        /* Which of the client's it came by. */
    uint32_t revision;   /* The daemon's PROTOCOL_REVISION. */
    int socket, timer;
    int bell; /* -1 if the daemon shares no memory. */
    atomic_bool dead;
    bool said_farewell; /* The daemon said that no open call caused its end. Valid once `dead`. */
    _Atomic uint64_t shunned_until_ns; /* Or 0. */
    atomic_size_t lane_count;
    struct interrupt interrupt; /* The dialer's during the greeting, and then the client's. */
    uint64_t spin_ns;
    size_t max_spinners;
    _Atomic uint64_t first_tensor, last_tensor; /* Its tensors' handles. Set under `lock`. */
    struct client_lane lanes[MAX_LANES];

    pthread_mutex_t lock;
    struct list pendings;
    uint64_t last_id, timer_ns;
    struct list spare_scratch;
    uint32_t orphans[16]; /* Regions whose replies came too late, to be removed. */
    size_t orphan_count;
    gpud_error cause; /* Of its death. */

    struct sender sender;
    pthread_mutex_t setup_lock; /* Held to open a lane or to offer a buffer. */
    pthread_t reader;
    struct frame_reader frames;
    bool reader_runs, retired;
};

/* What a client says in its Hello. */
struct greeting {
    bool share_memory;
    char *token; /* May be NULL. */
};

/* Takes the socket, even on failure. */
gpud_status link_open(int socket, struct greeting greeting, uint64_t deadline_ns,
                      struct interrupt interrupt, struct link **out, gpud_error *err);

/* Frees the resources of a dead link, unless a caller is still on it. One thread at a time. */
void link_retire(struct link *link);

/* Nothing else may be using it. */
void link_free(struct link *link);

/* In a forked child: closes the parent's descriptors. The link is not to be used or freed. */
void link_disown(struct link *link);

/* Set the pending's deadline and `ended`. If these succeed, and only then, `ended` is called. */
gpud_status link_send(struct link *link, Gpud__Request *request, struct payload payload,
                      int descriptor, struct pending *pending, gpud_error *err);
gpud_status link_watch(struct link *link, struct client_slot *client_slot, struct pending *pending,
                       gpud_error *err);

/* Sends and waits, and gives pending_status(). Free `answer` in any case. */
gpud_status link_ask(struct link *link, Gpud__Request *request, struct payload payload,
                     int descriptor, uint64_t deadline_ns, struct pending *answer, gpud_error *err);

/* Sends a request whose reply is of no interest, unless the socket stays full. */
bool link_tell(struct link *link, Gpud__Request *request);

/* Asks the daemon to cancel the pending calls that `matches`, which runs with the link's lock.
 * They stay pending until it answers them. */
void link_withdraw(struct link *link, bool (*matches)(struct pending *pending, const void *context),
                   const void *context);

/* Ends a pending request now, as GPUD_CANCELLED, unless it has ended. */
void link_cancel(struct link *link, struct pending *pending);

/* The error for an outcome other than GPUD_OK. */
gpud_status link_failure(struct link *link, gpud_status outcome, gpud_error *err);

/* The status and message that the daemon sent. A status from a later release is GPUD_INTERNAL. */
gpud_status answer_status(uint32_t status, const char *message, gpud_error *err);

/* Of a request on the socket that has ended: its outcome, or else its reply's status. */
gpud_status pending_status(struct link *link, const struct pending *pending, gpud_error *err);

/* Frees its reply and frame. */
void pending_free(struct pending *pending);

/* For something that needs revision 1. */
#define older_daemon(err, what) \
    error_set(err, GPUD_UNSUPPORTED, "the daemon is of an earlier release, which lacks %s", what)

/* For a reply that lacks what it should have. */
#define bad_reply(err) error_set(err, GPUD_INTERNAL, "the daemon's reply is malformed")
