/* commands.h: what gpud-cli does. main.c has their table. */
#pragma once

#include "cli/options.h"
#include "cli/output.h"

/* The command line. An option that was not given is 0 or NULL. */
struct invocation {
    struct operands operands; /* After the command's name, and as many as its row allows. */
    const char *server, *output, *warm_up, *columns, *ids, *after;
    struct choice precision, priority, header, device;
    bool json, help, version, no_persist, reproducible, csv, plan, empty_as_nan;
    struct counts threads;
    int64_t rows, max_batch, batch_delay_us, keep_versions;
    size_t result_cache_bytes;
    double seconds, timeout_s;
    uint64_t model_version; /* From check_unload(). */
};

/* These find the mistakes in a command line that the table of options cannot. */
gpud_status check_infer(struct invocation *call, gpud_error *err);
gpud_status check_bench(struct invocation *call, gpud_error *err);
gpud_status check_inspect(struct invocation *call, gpud_error *err);
gpud_status check_unload(struct invocation *call, gpud_error *err);

gpud_status command_infer(const struct invocation *call, gpud_error *err);
gpud_status command_models(const struct invocation *call, gpud_error *err);
gpud_status command_status(const struct invocation *call, gpud_error *err);
gpud_status command_top(const struct invocation *call, gpud_error *err);
gpud_status command_load(const struct invocation *call, gpud_error *err);
gpud_status command_unload(const struct invocation *call, gpud_error *err);
gpud_status command_bench(const struct invocation *call, gpud_error *err);
gpud_status command_profile(const struct invocation *call, gpud_error *err);

/* Returns only if it fails to become gpud-inspect. */
gpud_status command_inspect(const struct invocation *call, gpud_error *err);
