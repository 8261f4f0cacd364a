/* listener.h: opens listening sockets. The caller owns them.
 *
 * Thread: any that may block.
 */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Replaces a socket that nobody listens on, and refuses one that is in use. With no path, it takes
 * the system's for root and the user's otherwise, and makes its folder. */
gpud_status listener_open_unix(const char *path, unsigned mode, int *listener, gpud_error *err);

/* `address` is HOST:PORT. With port 0, the system picks one. */
gpud_status listener_open_tcp(const char *address, int *listener, gpud_error *err);

/* Its path, or HOST:PORT. */
struct label listener_label(int listener);
