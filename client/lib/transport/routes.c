#include "lib/transport/routes.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "lib/client.h"

/* The pause between attempts doubles from the first to the second. */
#define SHORTEST_PAUSE_NS (10 * NS_PER_MS)
#define LONGEST_PAUSE_NS (160 * NS_PER_MS)

#define SHUN_NS (20 * NS_PER_MS)

/* The time limit for connect(). The daemon's Welcome may then take as long as the client's
 * timeout. */
#define CONNECT_NS (5 * NS_PER_S)

static gpud_status add_route(gpud_client *client, const char *address, size_t length,
                             const char *origin, gpud_error *err)
{
    if (length >= MAX_ADDRESS_BYTES)
        return error_set(err, GPUD_INVALID, "an address of %zu bytes is too long", length);
    if (client->route_count == MAX_ROUTES)
        return error_set(err, GPUD_INVALID, "the list has over %d addresses", MAX_ROUTES);
    struct route *route = &client->routes[client->route_count++];
    memcpy(route->address, address, length);
    route->client = client;
    route->origin = origin;
    return GPUD_OK;
}

gpud_status routes_open(gpud_client *client, const char *server, gpud_error *err)
{
    const char *origin = "";
    if (!server || !server[0]) {
        server = secure_getenv("GPUD_SERVER");
        origin = " (from GPUD_SERVER)";
    }
    if (!server || !server[0])
        return add_route(client, "", 0, "", err);
    if (access(server, F_OK) == 0) /* A path may have a comma in it. */
        return add_route(client, server, strlen(server), origin, err);
    gpud_status status = GPUD_OK;
    for (const char *next = server; status == GPUD_OK; next++) {
        const char *start = next + strspn(next, " ");
        next = strchrnul(start, ',');
        size_t length = (size_t)(next - start);
        while (length > 0 && start[length - 1] == ' ')
            length--;
        if (length == 0)
            return error_set(err, GPUD_INVALID, "'%.900s'%s has an empty address", server, origin);
        status = add_route(client, start, length, origin, err);
        if (!*next)
            break;
    }
    return status;
}

/* ---- The dialer ---- */

static void retire_dead_links(gpud_client *client)
{
    for (struct link *link = client->link; link; link = link->older) {
        if (link->dead)
            link_retire(link);
    }
}

static int client_is_closing(void *client)
{
    return ((gpud_client *)client)->closing;
}

static gpud_status connect_route(struct route *route, struct link **out, gpud_error *err)
{
    gpud_client *client = route->client;
    uint64_t deadline_ns = client_deadline(client);
    struct interrupt closing = {client_is_closing, client};
    int socket;
    gpud_status status =
        dial(route->address, route->origin, min_size(deadline_ns, clock_now_ns() + CONNECT_NS),
             closing, &socket, err);
    if (status != GPUD_OK)
        return status;
    pthread_mutex_lock(&client->lock);
    route->failed_ns = 0;
    pthread_mutex_unlock(&client->lock);
    status = link_open(socket, client->greeting, deadline_ns, closing, out, err);
    if (status != GPUD_OK)
        error_prefix(err, "connecting to %s", route->address);
    return status;
}

/* With the client's lock. `link` is NULL if the attempt failed. */
static void end_attempt(struct route *route, uint64_t began_ns, struct link *link,
                        const gpud_error *failure)
{
    gpud_client *client = route->client;
    retire_dead_links(client);
    if (link) {
        link->route = (size_t)(route - client->routes);
        link->interrupt = client->interrupt;
        link->generation = ++client->generation;
        link->older = client->link;
        client->link = route->link = link;
        route->pause_ns = 0;
    } else {
        route->failure = *failure;
        route->failed_ns = began_ns;
    }
    route->pause_ns = min_size(max_size(2 * route->pause_ns, SHORTEST_PAUSE_NS), LONGEST_PAUSE_NS);
    route->due_ns = clock_now_ns() + route->pause_ns;
    pthread_cond_broadcast(&client->attempt_ended);
}

static void *run_dialer(void *argument)
{
    struct route *route = argument;
    uint64_t began_ns = clock_now_ns();
    struct link *link = NULL;
    gpud_error failure;
    connect_route(route, &link, &failure);
    pthread_mutex_lock(&route->client->lock);
    end_attempt(route, began_ns, link, &failure);
    pthread_mutex_unlock(&route->client->lock);
    return NULL;
}

static bool is_due(const struct route *route)
{
    const struct link *link = route->link;
    return (!link || link->dead) && route->due_ns <= clock_now_ns();
}

/* With the client's lock. */
static void mend(struct route *route)
{
    if (!is_due(route))
        return;
    if (route->has_dialer)
        pthread_join(route->dialer, NULL);
    route->due_ns = NEVER;
    gpud_error failure;
    route->has_dialer =
        thread_start(&route->dialer, "gpud-dialer", run_dialer, route, &failure) == GPUD_OK;
    if (!route->has_dialer)
        end_attempt(route, clock_now_ns(), NULL, &failure);
}

void routes_close(gpud_client *client)
{
    client->closing = true;
    for (size_t i = 0; i < client->route_count; i++) {
        if (client->routes[i].has_dialer)
            pthread_join(client->routes[i].dialer, NULL);
    }
}

void routes_disown(gpud_client *client)
{
    for (struct route *r = client->routes; r < client->routes + client->route_count; r++) {
        r->link = NULL;
        r->due_ns = r->failed_ns = 0;
        r->has_dialer = false;
    }
}

/* ---- Callers ---- */

void routes_shun(struct link *link)
{
    link->shunned_until_ns = clock_now_ns() + SHUN_NS;
}

static bool serves(struct link *link)
{
    if (!link || link->dead)
        return false;
    uint64_t until_ns = link->shunned_until_ns;
    if (until_ns && until_ns <= clock_now_ns())
        link->shunned_until_ns = until_ns = 0;
    return until_ns == 0;
}

struct link *routes_find(gpud_client *client, size_t first)
{
    size_t count = client->route_count;
    for (size_t i = first; i < first + count; i++) {
        struct route *route = &client->routes[i < count ? i : i - count];
        struct link *link = route->link;
        if (serves(link))
            return link;
        if (is_due(route)) {
            pthread_mutex_lock(&client->lock);
            mend(route);
            pthread_mutex_unlock(&client->lock);
        }
    }
    return NULL;
}

bool routes_may_mend(gpud_status status)
{
    return status == GPUD_UNAVAILABLE || status == GPUD_TIMEOUT || status == GPUD_BUSY;
}

/* Some of a client's routes. What looks at them needs its lock. */
struct span {
    struct route *begin, *end;
};

static bool is_hopeless(struct span routes, uint64_t since_ns, bool patient)
{
    for (const struct route *r = routes.begin; r < routes.end; r++) {
        if (r->failed_ns < since_ns || (patient && routes_may_mend(r->failure.status)))
            return false;
    }
    return true;
}

/* A refusal says more than a silence. */
static gpud_status explain(struct span routes, gpud_error *err)
{
    const gpud_error *best = NULL;
    for (const struct route *r = routes.begin; r < routes.end; r++) {
        if (r->failed_ns &&
            (!best || (routes_may_mend(best->status) && !routes_may_mend(r->failure.status))))
            best = &r->failure;
    }
    if (!best)
        return timed_out(err);
    error_format(err, best->status, "%s", best->message);
    if (routes.end - routes.begin > 1)
        error_prefix(err, "none of %td addresses serves", routes.end - routes.begin);
    return best->status;
}

static struct link *mend_and_find(struct span routes)
{
    struct link *found = NULL;
    for (struct route *r = routes.begin; r < routes.end; r++) {
        mend(r);
        if (!found && serves(r->link))
            found = r->link;
    }
    return found;
}

static gpud_status wait_among(gpud_client *client, struct span routes, uint64_t deadline_ns,
                              bool patient, struct link **out, gpud_error *err)
{
    uint64_t since_ns = clock_now_ns(), ask_ns = interrupt_due_ns(client->interrupt);
    pthread_mutex_lock(&client->lock);
    while (!(*out = mend_and_find(routes)) && !is_hopeless(routes, since_ns, patient) &&
           clock_left_ns(deadline_ns) > 0) {
        struct timespec until = clock_timespec(min_size(deadline_ns, clock_now_ns() + SHUN_NS));
        pthread_cond_timedwait(&client->attempt_ended, &client->lock, &until);
        pthread_mutex_unlock(&client->lock);
        if (interrupt_is_asked(client->interrupt, &ask_ns))
            return timed_out(err);
        pthread_mutex_lock(&client->lock);
    }
    gpud_status status = *out ? GPUD_OK : explain(routes, err);
    pthread_mutex_unlock(&client->lock);
    return status;
}

gpud_status routes_wait(gpud_client *client, uint64_t deadline_ns, bool patient, struct link **out,
                        gpud_error *err)
{
    if (patient && (*out = routes_find(client, 0)))
        return GPUD_OK;
    struct span all = {client->routes, client->routes + client->route_count};
    return wait_among(client, all, deadline_ns, patient, out, err);
}

gpud_status route_wait(struct route *route, uint64_t deadline_ns, struct link **out,
                       gpud_error *err)
{
    return wait_among(route->client, (struct span){route, route + 1}, deadline_ns, false, out, err);
}
