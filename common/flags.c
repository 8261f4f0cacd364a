#include "common/flags.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "common/suggest.h"

/* Operands come back in order, as OPERAND, and getopt prints nothing. */
#define GETOPT_MODE "-:"
#define OPERAND 1
#define FIRST_FLAG 256

void flags_add(struct flag_parser *parser, const char *name, bool takes_value, size_t id)
{
    assert(parser->count < MAX_SPELLINGS);
    parser->ids[parser->count] = id;
    parser->options[parser->count] =
        (struct option){name, takes_value ? required_argument : optional_argument,
                        .val = FIRST_FLAG + (int)parser->count};
    parser->count++;
}

/* getopt also accepts abbreviations, and either number of dashes. */
static bool is_spelled_out(const char *word, const char *name)
{
    size_t dashes = name[1] ? 2 : 1, length = strlen(name);
    return strspn(word, "-") == dashes && strcspn(word + dashes, "=") == length &&
           strncmp(word + dashes, name, length) == 0;
}

static const char *nearest_name(const struct flag_parser *parser, const char *word)
{
    char typed[64];
    word += strspn(word, "-");
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(word, "="), word);
    struct suggestion nearest = {.typed = typed};
    for (const struct option *option = parser->options; option->name; option++) {
        if (option->name[1])
            suggestion_offer(&nearest, option->name);
    }
    return suggestion_is_close(&nearest) ? nearest.best : NULL;
}

/* Single letters are long options too, so that "-o=FILE" works and "-output" is not "-o utput". */
static int call_getopt(struct flag_parser *parser)
{
    optind = parser->next;
    int code = getopt_long_only(parser->argc, parser->argv, GETOPT_MODE, parser->options, NULL);
    parser->next = optind;
    return code == ':' ? optopt : code;
}

bool flags_next(struct flag_parser *parser, struct parsed_word *out)
{
    int at = parser->next > 0 ? parser->next : 1;
    if (at >= parser->argc)
        return false;
    *out = (struct parsed_word){WORD_OPERAND, parser->argv[at]};
    if (parser->flags_ended) {
        parser->next++;
        return true;
    }
    int code = call_getopt(parser);
    if (code == -1) {
        parser->flags_ended = true;
        return flags_next(parser, out);
    }
    if (code >= FIRST_FLAG && is_spelled_out(out->word, parser->options[code - FIRST_FLAG].name)) {
        out->kind = WORD_FLAG;
        out->id = parser->ids[code - FIRST_FLAG];
        out->value = optarg;
    } else if (code != OPERAND) {
        out->kind = WORD_UNKNOWN_FLAG;
        out->nearest = nearest_name(parser, out->word);
    }
    return true;
}
