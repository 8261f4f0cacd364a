/* credentials.h: what the kernel says about the other end of a connected socket.
 *
 * Thread: any. Nothing here waits.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

bool credentials_is_unix(int socket);
bool credentials_is_loopback(const struct sockaddr *address);

/* Known for a Unix socket, and for TCP over loopback where the daemon may use netlink. */
bool credentials_user(int socket, uid_t *user);

/* Known only for a Unix socket. */
bool credentials_has_group(int socket, gid_t group);
