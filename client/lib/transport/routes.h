/* routes.h: a client's routes to its daemons, one for each address, and how they reconnect.
 *
 * Only a dialer connects. It is a thread that a caller starts on finding a route's link dead, and
 * it ends after one attempt. So a daemon that is slow to answer delays no call that another could
 * take.
 *
 * Thread: any.
 * Ownership: the links belong to the client's chain; a route only points to its newest.
 */
#pragma once

#include "lib/transport/dial.h"
#include "lib/transport/link.h"

#define MAX_ROUTES 16

struct route {
    _Atomic(struct link *) link; /* NULL until it has connected. */
    _Atomic uint64_t due_ns;     /* No attempt starts before this. NEVER during one. */
    gpud_client *client;
    char address[MAX_ADDRESS_BYTES]; /* If it is empty, the dialer fills it. */
    const char *origin;              /* Of the address, for messages. */

    /* Under the client's lock. */
    pthread_t dialer;
    bool has_dialer;              /* To be joined. */
    uint64_t pause_ns, failed_ns; /* `failed_ns` is when the last failed attempt began. */
    gpud_error failure;
};

/* Makes the client's routes from a list such as "a.sock,host:7000", or from the defaults. */
gpud_status routes_open(gpud_client *client, const char *server, gpud_error *err);

/* Ends the dialers. Accepts a client whose routes were never made. */
void routes_close(gpud_client *client);

/* In a forked child: forgets the links and the dialers. */
void routes_disown(gpud_client *client);

/* A link that serves now, trying the routes from `first` on; or NULL. It never waits. */
struct link *routes_find(gpud_client *client, size_t first);

/* Waits for such a link. Unless it is `patient`, it fails once every route has refused. */
gpud_status routes_wait(gpud_client *client, uint64_t deadline_ns, bool patient, struct link **out,
                        gpud_error *err);

/* The link of this one route. It fails once the route has refused. */
gpud_status route_wait(struct route *route, uint64_t deadline_ns, struct link **out,
                       gpud_error *err);

/* Is this failure of routes_wait() one that more waiting may cure? */
bool routes_may_mend(gpud_status status);

/* Keeps calls off a live link for a moment, because its daemon has said that it is going. */
void routes_shun(struct link *link);
