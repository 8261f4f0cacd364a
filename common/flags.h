/* flags.h: splits a command line into flags and operands, for the daemon and for gpud-cli.
 *
 * Thread: one parser at a time in the process, since getopt keeps its state in globals.
 *
 * A flag may stand anywhere before "--", as "--name value" or "--name=value". It must be spelled
 * out, because a later flag would make an abbreviation ambiguous.
 */
#pragma once

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_SPELLINGS 96

/* Set `argc` and `argv`, zero the rest, and add the flags. `argv` is not reordered. */
struct flag_parser {
    int argc;
    char *const *argv;
    int next; /* The index of the next word, or 0 before the first. */
    bool flags_ended;
    size_t count;
    struct option options[MAX_SPELLINGS + 1];
    size_t ids[MAX_SPELLINGS];
};

enum word_kind {
    WORD_FLAG,
    WORD_OPERAND,
    WORD_UNKNOWN_FLAG,
};

struct parsed_word {
    enum word_kind kind;
    char *word; /* As it was typed. */
    size_t id;  /* Of a flag. */
    const char
        *value; /* Of a flag: what follows '=' or, if it takes one, the next word; or NULL. */
    const char *nearest; /* For an unknown flag: the name of a close one, or NULL. */
};

/* `name` has no dashes, and must outlive the parser. One of a single letter is typed with one dash,
 * and any other with two. Several names may share an `id`. */
void flags_add(struct flag_parser *parser, const char *name, bool takes_value, size_t id);

/* False once no word is left. */
bool flags_next(struct flag_parser *parser, struct parsed_word *out);
