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

static gpud_status open_unix(const char *path, unsigned mode, int *listener, gpud_error *err)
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

static gpud_status check_reach(const struct listeners *set, const char *where,
                               const struct sockaddr *address, gpud_error *err)
{
    gpud_status status = access_check_address(set->access, address, err);
    if (status != GPUD_OK)
        error_prefix(err, "will not listen on %s", where);
    return status;
}

static gpud_status open_tcp(const struct listeners *set, const char *address, int *listener,
                            gpud_error *err)
{
    struct addrinfo *found;
    gpud_status status = address_resolve(address, &found, err);
    if (status != GPUD_OK)
        return status;
    const int on = 1;
    for (const struct addrinfo *one = found; one; one = one->ai_next) {
        status = check_reach(set, address, one->ai_addr, err);
        if (status != GPUD_OK)
            break;
        int made = socket(one->ai_family, SOCKET_FLAGS, 0);
        if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
            bind(made, one->ai_addr, one->ai_addrlen) == 0 && listen(made, SOMAXCONN) == 0) {
            *listener = made;
            break;
        }
        /* If the port is in use, the host's other addresses are not tried: clients would reach the
         * program that has the port. */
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

static void close_listening(struct listening one)
{
    if (one.unlinks)
        unlink(listener_label(one.socket).chars);
    close(one.socket);
}

gpud_status listeners_adopt(struct listeners *set, const char *role, int socket, bool unlinks,
                            gpud_error *err)
{
    struct listening added = {.socket = socket, .unlinks = unlinks};
    snprintf(added.role, sizeof added.role, "%s", role);
    if (set->count == MAX_LISTENERS) {
        close_listening(added);
        return error_set(err, GPUD_INVALID, "there are over %d listening sockets", MAX_LISTENERS);
    }
    set->all[set->count++] = added;
    return GPUD_OK;
}

static gpud_status claim(const struct listeners *set, struct listening *one, int *listener,
                         gpud_error *err)
{
    struct label where = listener_label(one->socket);
    struct sockaddr_storage address = {0};
    socklen_t bytes = sizeof address;
    getsockname(one->socket, (struct sockaddr *)&address, &bytes);
    gpud_status status = check_reach(set, where.chars, (struct sockaddr *)&address, err);
    if (status != GPUD_OK)
        return status;
    one->claimed = true;
    *listener = fcntl(one->socket, F_DUPFD_CLOEXEC, 0);
    return *listener < 0 ? cannot_listen(where.chars, err) : GPUD_OK;
}

gpud_status listeners_claim(struct listeners *set, const char *role, int *listener, gpud_error *err)
{
    for (size_t i = 0; i < set->count; i++) {
        if (!set->all[i].claimed && strcmp(set->all[i].role, role) == 0)
            return claim(set, &set->all[i], listener, err);
    }
    return GPUD_NOT_FOUND;
}

gpud_status listeners_open(struct listeners *set, const char *role, const char *address,
                           int *listener, gpud_error *err)
{
    gpud_status status = listeners_claim(set, role, listener, err);
    if (status != GPUD_NOT_FOUND)
        return status;
    int made = -1;
    bool is_tcp = address && address_is_tcp(address);
    status = is_tcp ? open_tcp(set, address, &made, err)
                    : open_unix(address, set->socket_mode, &made, err);
    if (status == GPUD_OK)
        status = listeners_adopt(set, role, made, !is_tcp, err);
    return status == GPUD_OK ? listeners_claim(set, role, listener, err) : status;
}

void listeners_close_unclaimed(struct listeners *set)
{
    size_t kept = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (set->all[i].claimed)
            set->all[kept++] = set->all[i];
        else
            close_listening(set->all[i]);
    }
    set->count = kept;
}

void listeners_close(struct listeners *set)
{
    while (set->count > 0)
        close_listening(set->all[--set->count]);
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
