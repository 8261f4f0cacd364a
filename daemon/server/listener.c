#include "server/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/address.h"

#define SOCKET_FLAGS (SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC)
#define LOCK_TRIES 100
#define LOCK_PAUSE_US 2000

static gpud_status cannot_listen(const char *where, gpud_error *err)
{
    return error_set(err, GPUD_UNAVAILABLE, "cannot listen on %s: %s", where, strerror(errno));
}

static gpud_status make_folder(const char *folder, mode_t mode, gpud_error *err)
{
    if (mkdir(folder, mode) != 0 && errno != EEXIST)
        return error_set(err, GPUD_UNAVAILABLE, "cannot make %s: %s; name a socket with --socket",
                         folder, strerror(errno));
    return GPUD_OK;
}

static gpud_status default_address(struct sockaddr_un *address, gpud_error *err)
{
    if (geteuid() == 0) {
        char path[] = SYSTEM_SOCKET;
        gpud_status status = make_folder(dirname(path), 0755, err);
        return status == GPUD_OK ? address_of_path(SYSTEM_SOCKET, address, err) : status;
    }
    struct user_socket user = address_of_user();
    if (user.folder[0]) {
        gpud_status status = make_folder(user.folder, 0700, err);
        if (status != GPUD_OK)
            return status;
        if (!address_folder_is_private(user.folder))
            return error_set(
                err, GPUD_DENIED,
                "%s is not a folder that only you can use; name a socket with --socket",
                user.folder);
    }
    return address_of_path(user.path, address, err);
}

/* Keeps two daemons that start together from each taking the other's socket for a stale one. Anyone
 * can lock a folder such as /tmp, so it does not wait long. Returns what to close, or -1. */
static int lock_folder_of(struct sockaddr_un address)
{
    int folder = open(dirname(address.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int i = 0; folder >= 0 && i < LOCK_TRIES; i++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            break;
        usleep(LOCK_PAUSE_US);
    }
    return folder;
}

static gpud_status remove_if_stale(const struct sockaddr_un *address, gpud_error *err)
{
    const char *path = address->sun_path;
    struct stat info;
    if (lstat(path, &info) != 0)
        return GPUD_OK;
    if (!S_ISSOCK(info.st_mode))
        return error_set(err, GPUD_INVALID, "cannot listen on %s: it exists, and is not a socket",
                         path);
    int probe = socket(AF_UNIX, SOCKET_FLAGS, 0);
    if (probe < 0)
        return cannot_listen(path, err);
    gpud_status status = GPUD_OK;
    if (connect(probe, (const struct sockaddr *)address, sizeof *address) == 0 || errno == EAGAIN)
        status = error_set(err, GPUD_UNAVAILABLE,
                           "another daemon is already listening on %s; stop it, or name another "
                           "socket with --socket",
                           path);
    else if (errno != ECONNREFUSED || unlink(path) != 0)
        status = cannot_listen(path, err);
    close(probe);
    return status;
}

static gpud_status bind_unix(const struct sockaddr_un *address, unsigned mode, int *listener,
                             gpud_error *err)
{
    int made = socket(AF_UNIX, SOCKET_FLAGS, 0);
    /* Nobody can connect before listen(), so the mode is in force from the first. */
    if (made >= 0 && bind(made, (const struct sockaddr *)address, sizeof *address) == 0 &&
        chmod(address->sun_path, mode) == 0 && listen(made, SOMAXCONN) == 0) {
        *listener = made;
        return GPUD_OK;
    }
    gpud_status status = cannot_listen(address->sun_path, err);
    if (made >= 0)
        close(made);
    return status;
}

gpud_status listener_open_unix(const char *path, unsigned mode, int *listener, gpud_error *err)
{
    struct sockaddr_un address;
    gpud_status status =
        path ? address_of_path(path, &address, err) : default_address(&address, err);
    if (status != GPUD_OK)
        return status;
    int lock = lock_folder_of(address);
    status = remove_if_stale(&address, err);
    if (status == GPUD_OK)
        status = bind_unix(&address, mode, listener, err);
    if (lock >= 0)
        close(lock);
    return status;
}

gpud_status listener_open_tcp(const char *address, int *listener, gpud_error *err)
{
    struct addrinfo *found;
    gpud_status status = address_resolve(address, &found, err);
    if (status != GPUD_OK)
        return status;
    const int on = 1;
    for (const struct addrinfo *one = found; one; one = one->ai_next) {
        int made = socket(one->ai_family, SOCKET_FLAGS, 0);
        if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
            bind(made, one->ai_addr, one->ai_addrlen) == 0 && listen(made, SOMAXCONN) == 0) {
            *listener = made;
            status = GPUD_OK;
            break;
        }
        /* Clients of this name would reach whoever has the port, not its next address. */
        bool taken = errno == EADDRINUSE;
        status = cannot_listen(address, err);
        if (made >= 0)
            close(made);
        if (taken)
            break;
    }
    freeaddrinfo(found);
    return status;
}

struct label listener_label(int listener)
{
    struct label label = {"an unnamed socket"};
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_storage room;
    } address = {.room = {0}};
    socklen_t bytes = sizeof address;
    char host[64], port[8];
    if (getsockname(listener, &address.any, &bytes) != 0)
        return label;
    if (address.any.sa_family == AF_UNIX)
        snprintf(label.chars, sizeof label.chars, "%.108s", address.local.sun_path);
    else if (getnameinfo(&address.any, bytes, host, sizeof host, port, sizeof port,
                         NI_NUMERICHOST | NI_NUMERICSERV) == 0)
        snprintf(label.chars, sizeof label.chars, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host,
                 port);
    return label;
}
