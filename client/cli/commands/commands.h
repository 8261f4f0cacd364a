/* commands.h: what gpud-cli does. main.c has their table. */
#pragma once

#include "cli/options.h"
#include "cli/output.h"

/* The command line. An option that was not given is 0 or NULL. */
struct invocation {
    struct operands operands; /* After the command's name, and as many as its row allows. */
    const char *server, *output, *precision;
    bool json, help, version;
    int64_t threads, rows;
    double seconds;
};

gpud_status command_infer(const struct invocation *call, gpud_error *err);
gpud_status command_models(const struct invocation *call, gpud_error *err);
gpud_status command_status(const struct invocation *call, gpud_error *err);
gpud_status command_bench(const struct invocation *call, gpud_error *err);

/* Returns only if it fails to become gpud-inspect. */
gpud_status command_inspect(const struct invocation *call, gpud_error *err);
