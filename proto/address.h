/* address.h: where daemons listen and clients look. Thread: any. */
#pragma once

#include <netdb.h>
#include <stdbool.h>
#include <sys/un.h>

#include "common/error.h"

#define SYSTEM_SOCKET "/run/gpud/gpud.sock"

struct user_socket {
    char path[256];
    char folder[32]; /* Empty, unless the path is in a folder under /tmp that gpud makes itself. */
};

/* The socket of this user's own daemon. */
struct user_socket address_of_user(void);

/* Is it a real folder, of this user's, that nobody else may enter? */
bool address_folder_is_private(const char *folder);

/* HOST:PORT has a colon and no slash. Anything else is a path. */
bool address_is_tcp(const char *address);

gpud_status address_of_path(const char *path, struct sockaddr_un *out, gpud_error *err);

/* Takes HOST:PORT or [IPV6]:PORT, and may wait for a name server. Free with freeaddrinfo(). */
gpud_status address_resolve(const char *address, struct addrinfo **out, gpud_error *err);

/* Sends small frames at once, and notices within a minute or so that the other host has gone. */
void address_tune_tcp(int socket);
