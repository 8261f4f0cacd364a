/* options.h: the table of settings. A row is a key of the INI file, and also a flag. */
#pragma once

#include "config/config.h"

/* A value as the user wrote it. */
struct option_value {
    const char *text;
    const char *folder; /* What a relative path is relative to: "", or ending in '/'. */
};

struct option_def {
    const char *name; /* The key, and the flag without its dashes. */
    const char *section;
    const char *argument; /* What --help calls the value. */
    const char *help;
    gpud_status (*set)(struct config *config, struct option_value value, gpud_error *err);
};

#define OPTION_COUNT 28
extern const struct option_def option_defs[OPTION_COUNT];

/* Points `*field` at a copy of `head` followed by `tail`, which `config` owns. */
gpud_status option_keep(struct config *config, const char *head, const char *tail,
                        const char **field, gpud_error *err);

/* Reads a whole number from 1 to `limit`. */
gpud_status option_count(const char *text, int limit, uint64_t *count, gpud_error *err);

gpud_status option_yes_or_no(const char *text, bool *yes, gpud_error *err);

/* Finds `text` among the names, in any case. */
gpud_status option_choose(const char *text, const char *const *names, size_t count, size_t *choice,
                          gpud_error *err);
