/* config.h: the daemon's settings, from its flags and an INI file. A flag beats the file.
 *
 * Thread: read once at the start; any thread may then look.
 * Ownership: the strings belong to the struct until config_free().
 */
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "common/choices.h"
#include "common/error.h"
#include "common/log.h"
#include "common/region.h"
#include "config/model_settings.h"

enum config_action {
    CONFIG_SERVE,
    CONFIG_SHOW_HELP,
    CONFIG_SHOW_VERSION,
};

/* What anyone who reaches a listener may do without a token. */
enum open_access {
    OPEN_TO_NOBODY,
    OPEN_TO_INFER,
    OPEN_TO_ADMIN,
};

struct model_section {
    const char *name;
    struct model_settings settings;
};

/* Where a setting was not given, its field is NULL or 0 unless a default is named. */
struct config {
    enum config_action action;

    const char *socket;   /* NULL: the place where clients look by default. */
    unsigned socket_mode; /* Default: 0660. */
    const char *listen;   /* HOST:PORT or [IPV6]:PORT, well-formed but not yet resolved. */
    const char *http;     /* Likewise. */
    const char *grpc;     /* Likewise. */
    const char *grpc_socket;
    size_t request_limit_bytes; /* Over HTTP and gRPC. Default: 1 GiB, as for a frame. */
    size_t payload_limit_bytes; /* Of all native connections together. */
    uint64_t stall_timeout_s;   /* How long a half-sent request may stand still. Default: 60. */
    uint64_t queue_limit;       /* Requests that may wait at once. Default: 4096. */
    uint64_t connection_limit;  /* Of the native protocol. Default: 8192. */
    enum log_level log_level;
    bool strict_readiness; /* Health checks say "not ready" while any model has failed. */

    const char *token_file;
    const char *admin_group; /* A name or a number. */
    enum open_access open_access;

    const char *models; /* A folder. */
    const char *state;  /* Likewise. The default is $STATE_DIRECTORY. */
    struct model_section *model_sections;
    size_t model_section_count;

    const char *device; /* As in struct backend_options. Default: "auto". */
    enum precision precision;
    size_t memory_limit_bytes, plan_reserve_bytes, plan_host_limit_bytes;
    size_t client_memory_limit_bytes, client_pinned_limit_bytes;
    uint64_t batch_timeout_ms, compile_timeout_ms;
    const char *cache; /* The default comes from the environment, and is NULL if that has none. */

    struct region strings;
};

/* Fills all of `config`, which needs config_free() even after a failure. A failure's message names
 * the flag, or the file and line. */
gpud_status config_read(struct config *config, int argc, char *const *argv, gpud_error *err);

/* NULL if the model has no section. */
const struct model_settings *config_find_model(const struct config *config, const char *name);

/* Prints what CONFIG_SHOW_HELP or CONFIG_SHOW_VERSION asks for. */
void config_show(enum config_action action, FILE *out);

void config_free(struct config *config);
