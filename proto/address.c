#include "proto/address.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct user_socket address_of_user(void)
{
    struct user_socket user = {0};
    const char *folder = secure_getenv("XDG_RUNTIME_DIR");
    if (!folder || folder[0] != '/') {
        snprintf(user.folder, sizeof user.folder, "/tmp/gpud-%u", (unsigned)geteuid());
        snprintf(user.path, sizeof user.path, "/tmp/gpud-%u/gpud.sock", (unsigned)geteuid());
    } else {
        snprintf(user.path, sizeof user.path, "%s/gpud.sock", folder);
    }
    return user;
}

bool address_folder_is_private(const char *folder)
{
    struct stat info;
    return lstat(folder, &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
           (info.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

bool address_is_tcp(const char *address)
{
    return strchr(address, ':') && !strchr(address, '/');
}

gpud_status address_of_path(const char *path, struct sockaddr_un *out, gpud_error *err)
{
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length == 0 || length >= sizeof out->sun_path)
        return error_set(err, GPUD_INVALID, "a socket's path has 1 to %zu bytes, and '%s' has %zu",
                         sizeof out->sun_path - 1, path, length);
    memcpy(out->sun_path, path, length + 1);
    return GPUD_OK;
}

gpud_status address_resolve(const char *address, struct addrinfo **out, gpud_error *err)
{
    const char *colon = strrchr(address, ':');
    char *end = NULL;
    long port = colon ? strtol(colon + 1, &end, 10) : -1;
    if (port < 0 || port > UINT16_MAX || end == colon + 1 || *end || colon == address)
        return error_set(err, GPUD_INVALID, "'%s' is not HOST:PORT, with a port up to 65535",
                         address);

    int brackets = address[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets, address + brackets);
    const struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    int code = getaddrinfo(host, colon + 1, &hints, out);
    if (code != 0)
        return error_set(err, GPUD_UNAVAILABLE, "cannot find the host '%s': %s", host,
                         gai_strerror(code));
    return GPUD_OK;
}

void address_tune_tcp(int socket)
{
    static const struct {
        int level, name, value;
    } options[] = {
        {IPPROTO_TCP, TCP_NODELAY, 1},   {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, 30}, {IPPROTO_TCP, TCP_KEEPINTVL, 10},
        {IPPROTO_TCP, TCP_KEEPCNT, 3},
    };
    for (size_t i = 0; i < ARRAY_LEN(options); i++)
        setsockopt(socket, options[i].level, options[i].name, &options[i].value, sizeof(int));
}
