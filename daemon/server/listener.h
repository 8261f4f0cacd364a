/* listener.h: the daemon's listening sockets, of every protocol.
 *
 * Thread: the loop, or any one that may block before it runs.
 * Ownership: the set keeps each socket until listeners_close(), so that a restart can hand it on.
 * A protocol's server gets a duplicate, and closes that.
 */
#pragma once

#include "common/text.h"
#include "server/access.h"

#define MAX_LISTENERS 16

struct listening {
    char role[16]; /* What it is for: one word, such as "http". */
    int socket;
    bool unlinks; /* Its path goes when it closes. */
    bool claimed; /* False for one from before a restart, until its role is asked for. */
};

struct listeners {
    const struct access_rules *access;
    unsigned socket_mode;
    struct listening all[MAX_LISTENERS];
    size_t count;
};

/* `address` is a path or HOST:PORT, where port 0 lets the system pick. NULL is the path at which
 * clients look by default. A socket that nobody listens on is replaced, and one in use refused.
 * After a restart, it gives the socket that had the role before. */
gpud_status listeners_open(struct listeners *set, const char *role, const char *address,
                           int *listener, gpud_error *err);

/* Takes a socket that is listening already, even on failure. */
gpud_status listeners_adopt(struct listeners *set, const char *role, int socket, bool unlinks,
                            gpud_error *err);

/* Gives the next adopted socket of this role, or GPUD_NOT_FOUND. */
gpud_status listeners_claim(struct listeners *set, const char *role, int *listener,
                            gpud_error *err);

void listeners_close_unclaimed(struct listeners *set);
void listeners_close(struct listeners *set);

/* Its path, or HOST:PORT. */
struct label listener_label(int listener);
