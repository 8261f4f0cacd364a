/* load.c: the commands `load` and `unload`, which go to every daemon of a list. */
#include "cli/commands/commands.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands/remote.h"
#include "cli/progress.h"
#include "common/json.h"

/* Compiling a large model can take longer than the library's default. */
#define DEFAULT_TIMEOUT_US UINT64_C(600000000)

struct change {
    const char *name;
    const char *path; /* NULL for an unload. */
    uint64_t version; /* To unload. */
    gpud_load_options options;
};

/* `server` may be NULL. Appends the outcome to `done`. */
static gpud_status change_one(const struct change *change, const char *server, json_t *done,
                              gpud_error *err)
{
    struct progress progress;
    progress_begin(&progress, "%s %s", change->path ? "Loading" : "Unloading", change->name);
    gpud_connect_options options = {sizeof options, .timeout_us = change->options.timeout_us};
    gpud_client *client;
    uint64_t version = change->version;
    gpud_status status = gpud_connect(server, &options, &client, err);
    if (status == GPUD_OK && change->path)
        status =
            gpud_load_file(client, change->name, change->path, &change->options, &version, err);
    else if (status == GPUD_OK)
        status = gpud_unload(client, change->name, version, err);
    gpud_close(client);
    progress_end(&progress);
    if (status != GPUD_OK)
        return status;
    json_t *outcome = json_pack("{so? so?}", "server", server ? text_of(server) : NULL, "version",
                                version ? json_integer((json_int_t)version) : NULL);
    return json_array_append_new(done, outcome) == 0 ? GPUD_OK : error_no_memory(err);
}

/* Goes on past a failure, and gives the status of the first. */
static gpud_status change_each(const struct change *change, const char *list, json_t *done,
                               gpud_error *err)
{
    char *addresses = strdup(list), *rest = addresses;
    if (!addresses)
        return error_no_memory(err);
    gpud_status first = GPUD_OK;
    struct text failures = {0};
    size_t count = 0;
    for (const char *server; (server = strtok_r(rest, ",", &rest)); count++) {
        server += strspn(server, " ");
        gpud_status status = *server ? change_one(change, server, done, err)
                                     : error_set(err, GPUD_INVALID, "an address is empty");
        if (status != GPUD_OK)
            text_printf(&failures, "; %s: %s", server, err->message);
        first = first == GPUD_OK ? status : first;
    }
    if (count == 0)
        first = error_set(err, GPUD_INVALID, "'%s' names no daemon", list);
    else if (first != GPUD_OK)
        error_format(err, first, "done on %zu of %zu daemons%s", json_array_size(done), count,
                     failures.chars ? failures.chars : "");
    text_free(&failures);
    free(addresses);
    return first;
}

static void print_outcomes(const json_t *report)
{
    const json_t *daemons = json_object_get(report, "daemons"), *daemon;
    size_t index;
    json_array_foreach (daemons, index, daemon) {
        fputs(report_text(report, "model"), stdout);
        if (report_number(daemon, "version") > 0)
            printf(", version %.0f", report_number(daemon, "version"));
        printf(": %s", report_text(report, "state"));
        if (json_array_size(daemons) > 1)
            printf(" on %s", report_text(daemon, "server"));
        putchar('\n');
    }
}

static gpud_status apply(const struct invocation *call, struct change *change, gpud_error *err)
{
    change->name = call->operands.words[0];
    change->options.timeout_us = remote_timeout_us(call, DEFAULT_TIMEOUT_US);
    const char *list = remote_list(call->server);
    json_t *done = json_array();
    gpud_status status =
        list ? change_each(change, list, done, err) : change_one(change, call->server, done, err);
    if (status != GPUD_OK) {
        json_decref(done);
        return status;
    }
    json_t *report = json_pack("{so ss so}", "model", text_of(change->name), "state",
                               change->path ? "ready" : "unloaded", "daemons", done);
    return output_report(report, call->json, print_outcomes, err);
}

gpud_status command_load(const struct invocation *call, gpud_error *err)
{
    struct change change = {
        .path = call->operands.words[1],
        .options = {.size = sizeof change.options,
                    .flags = (call->no_persist ? GPUD_LOAD_NO_PERSIST : 0) |
                             (call->reproducible ? GPUD_LOAD_REPRODUCIBLE : 0),
                    .precision = call->precision.name,
                    .max_batch = (uint64_t)call->max_batch,
                    .batch_delay_us = (uint64_t)call->batch_delay_us,
                    .priority = call->priority.name ? GPUD_PRIORITY_LOW + call->priority.index : 0,
                    .keep_versions = (uint32_t)call->keep_versions,
                    .warm_up = call->warm_up,
                    .result_cache = call->result_cache_bytes},
    };
    return apply(call, &change, err);
}

gpud_status check_unload(struct invocation *call, gpud_error *err)
{
    if (call->operands.count < 2)
        return GPUD_OK;
    char *word = call->operands.words[1], *end;
    errno = 0;
    call->model_version = strtoull(word, &end, 10);
    if (!isdigit((unsigned char)*word) || *end || errno || call->model_version == 0)
        return error_set(err, GPUD_INVALID, "a version is a number from 1, not '%s'", word);
    return GPUD_OK;
}

gpud_status command_unload(const struct invocation *call, gpud_error *err)
{
    return apply(call, &(struct change){.version = call->model_version}, err);
}
