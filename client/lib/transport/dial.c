#include "lib/transport/dial.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/address.h"

/* What ends the trying. */
struct limit {
    uint64_t deadline_ns;
    struct interrupt interrupt;
};

/* Returns 0, or the errno. */
static int connect_by(const struct sockaddr *address, socklen_t bytes, struct limit limit, int *out)
{
    int made = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made < 0)
        return errno;
    int cause;
    uint64_t ask_ns = interrupt_due_ns(limit.interrupt);
    do {
        /* A timeout of zero would mean none. */
        uint64_t left_ns = clock_left_ns(min_size(limit.deadline_ns, ask_ns)) + NS_PER_US;
        struct timespec left = clock_timespec(left_ns);
        struct timeval timeout = {left.tv_sec, left.tv_nsec / (long)NS_PER_US};
        setsockopt(made, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
        cause = connect(made, address, bytes) == 0 || errno == EISCONN ? 0 : errno;
        if (cause == EINPROGRESS || cause == EALREADY || cause == EAGAIN || cause == EINTR)
            cause = EINPROGRESS;
    } while (cause == EINPROGRESS && clock_left_ns(limit.deadline_ns) > 0 &&
             !interrupt_is_asked(limit.interrupt, &ask_ns));
    if (cause == 0)
        *out = made;
    else
        close(made);
    return cause == EINPROGRESS ? ETIMEDOUT : cause;
}

/* Returns a status only for an address that cannot be tried. `*cause` is 0 if it answered. */
static gpud_status try_address(const char *address, struct limit limit, int *out, int *cause,
                               gpud_error *err)
{
    if (!address_is_tcp(address)) {
        struct sockaddr_un path;
        gpud_status status = address_of_path(address, &path, err);
        if (status == GPUD_OK)
            *cause = connect_by((const struct sockaddr *)&path, sizeof path, limit, out);
        return status;
    }
    struct addrinfo *found;
    gpud_status status = address_resolve(address, &found, err);
    if (status != GPUD_OK)
        return status;
    *cause = EHOSTUNREACH;
    for (const struct addrinfo *one = found; one && *cause != 0; one = one->ai_next)
        *cause = connect_by(one->ai_addr, one->ai_addrlen, limit, out);
    freeaddrinfo(found);
    if (*cause == 0)
        address_tune_tcp(*out);
    return GPUD_OK;
}

static gpud_status refuse_access(const char *address, gpud_error *err)
{
    return error_set(err, GPUD_DENIED,
                     "this user may not connect to %s; join the group that owns that socket",
                     address);
}

static gpud_status dial_named(const char *address, const char *origin, struct limit limit, int *out,
                              gpud_error *err)
{
    int cause = 0;
    gpud_status status = try_address(address, limit, out, &cause, err);
    if (status != GPUD_OK || cause == 0)
        return status;
    if (cause == EACCES)
        return refuse_access(address, err);
    return error_set(err, GPUD_UNAVAILABLE,
                     "no daemon answers at %s%s: %s; start one with: gpud --models DIR %s %s",
                     address, origin, strerror(cause),
                     address_is_tcp(address) ? "--listen" : "--socket", address);
}

static gpud_status dial_default(char address[MAX_ADDRESS_BYTES], struct limit limit, int *out,
                                gpud_error *err)
{
    /* Anyone can make a folder under /tmp, and put a socket of their own there. */
    struct user_socket user = address_of_user();
    int user_cause = ENOENT, system_cause = ENOENT;
    if (!user.folder[0] || address_folder_is_private(user.folder))
        try_address(user.path, limit, out, &user_cause, NULL);
    if (user_cause != 0)
        try_address(SYSTEM_SOCKET, limit, out, &system_cause, NULL);
    if (user_cause == 0 || system_cause == 0) {
        snprintf(address, MAX_ADDRESS_BYTES, "%s", user_cause == 0 ? user.path : SYSTEM_SOCKET);
        return GPUD_OK;
    }
    if (system_cause == EACCES)
        return refuse_access(SYSTEM_SOCKET, err);
    return error_set(err, GPUD_UNAVAILABLE,
                     "no daemon answers at %s (%s) or at %s (%s); start one with: gpud --models "
                     "DIR, or set GPUD_SERVER to where one runs",
                     user.path, strerror(user_cause), SYSTEM_SOCKET, strerror(system_cause));
}

gpud_status dial(char address[MAX_ADDRESS_BYTES], const char *origin, uint64_t deadline_ns,
                 struct interrupt interrupt, int *socket, gpud_error *err)
{
    struct limit limit = {deadline_ns, interrupt};
    return address[0] ? dial_named(address, origin, limit, socket, err)
                      : dial_default(address, limit, socket, err);
}
