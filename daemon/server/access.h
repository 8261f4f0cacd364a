/* access.h: who may infer, and who may also load and unload. Every protocol asks here.
 *
 * Thread: any, once it is filled.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "common/error.h"

#define MIN_TOKEN_BYTES 16
#define MAX_TOKEN_BYTES 512

/* Each includes those before it. */
enum right {
    RIGHT_NONE,
    RIGHT_INFER, /* Also to read reports and metrics. */
    RIGHT_ADMIN,
};

/* A zeroed struct has no token, and lets nobody in from another host. */
struct access_rules {
    char token[MAX_TOKEN_BYTES + 1]; /* Empty if there is none. Padded with zeros. */
    enum right of_anyone;
    bool has_admin_group;
    gid_t admin_group;
};

/* The file and the group, which is a name or a number, may be NULL. */
gpud_status access_init(struct access_rules *access, const char *token_file,
                        const char *admin_group, enum right of_anyone, gpud_error *err);

/* GPUD_DENIED for an address that other hosts could reach, unless there is a token or anyone has a
 * right. */
gpud_status access_check_address(const struct access_rules *access, const struct sockaddr *address,
                                 gpud_error *err);

/* GPUD_DENIED unless the peer of this connected socket, showing `token` or NULL, has the right. */
gpud_status access_check(const struct access_rules *access, int socket, const char *token,
                         enum right wanted, gpud_error *err);

/* What access_check() says to one who may only infer. */
gpud_status access_refuse_admin(gpud_error *err);

/* The token within an Authorization header, or NULL. Accepts NULL. */
const char *access_bearer(const char *authorization);
