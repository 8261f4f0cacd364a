/* options.h: parses a command line by a table. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

enum option_kind {
    OPTION_FLAG,     /* Sets a bool. */
    OPTION_TEXT,     /* Sets a const char *. */
    OPTION_CHOICE,   /* Sets a struct choice, to one of the first `limit` of `choices`. */
    OPTION_COUNT,    /* Sets an int64_t, from 1 to `limit`. */
    OPTION_COUNTS,   /* Sets a struct counts, from such numbers with commas between them. */
    OPTION_DURATION, /* Sets an int64_t, to microseconds from 1 to `limit`. It needs a unit. */
    OPTION_SIZE,     /* Sets a size_t, to bytes from a size such as 512M. */
    OPTION_DECIMAL,  /* Sets a double, above 0 and up to `limit`. */
};

#define MAX_COUNTS 32

struct counts {
    size_t length;
    int64_t values[MAX_COUNTS];
};

struct choice {
    const char *name; /* NULL if the option was not given. */
    int index;
};

struct option_def {
    const char *name; /* Such as "--rows". */
    enum option_kind kind;
    size_t offset; /* Of the field that it sets. */
    int64_t limit;
    const char *alias;        /* Such as "-o", or NULL. */
    const char *value, *help; /* For options_print(). */
    const char *const *choices;
};

/* The words that are not options. */
struct operands {
    size_t count;
    char **words;
};

/* Options may stand anywhere before "--", as "--name value" or "--name=value". `operands` holds
 * main()'s words from argv + 1 on, and is left with those that are not options. Bit i of `*given`
 * is set if option i came. Parsing goes on past a mistake, and reports the first. */
gpud_status options_parse(const struct option_def *defs, size_t count, void *fields,
                          struct operands *operands, unsigned *given, gpud_error *err);

/* Prints a line for each option whose bit is set in `chosen`. */
void options_print(const struct option_def *defs, size_t count, unsigned chosen);
