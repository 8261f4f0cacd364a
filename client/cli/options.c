#include "cli/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/suggest.h"

static gpud_status find(const struct option_def *defs, size_t count, const char *word,
                        size_t *index, gpud_error *err)
{
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    struct suggestion nearest = {.typed = name};
    for (*index = 0; *index < count; ++*index) {
        const struct option_def *def = &defs[*index];
        if (strcmp(name, def->name) == 0 || (def->alias && strcmp(name, def->alias) == 0))
            return GPUD_OK;
        suggestion_offer(&nearest, def->name);
    }
    if (suggestion_is_close(&nearest))
        return error_set(err, GPUD_INVALID, "unknown option '%s'; did you mean '%s'?", name,
                         nearest.best);
    return error_set(err, GPUD_INVALID, "unknown option '%s'", name);
}

static gpud_status store(const struct option_def *def, const char *value, void *field,
                         gpud_error *err)
{
    if (def->kind == OPTION_FLAG) {
        *(bool *)field = true;
        return value ? error_set(err, GPUD_INVALID, "%s takes no value", def->name) : GPUD_OK;
    }
    if (!value || !*value)
        return error_set(err, GPUD_INVALID, "%s needs a value", def->name);
    if (def->kind == OPTION_TEXT) {
        *(const char **)field = value;
        return GPUD_OK;
    }
    bool whole = def->kind == OPTION_COUNT;
    char *end;
    double number = whole ? (double)strtoll(value, &end, 10) : strtod(value, &end);
    if (*end || !(number > 0 && number <= (double)def->limit))
        return error_set(err, GPUD_INVALID, "%s takes a %s to %" PRId64 ", not '%s'", def->name,
                         whole ? "whole number from 1" : "number above 0, up", def->limit, value);
    if (whole)
        *(int64_t *)field = (int64_t)number;
    else
        *(double *)field = number;
    return GPUD_OK;
}

gpud_status options_parse(const struct option_def *defs, size_t count, void *fields,
                          struct operands *operands, unsigned *given, gpud_error *err)
{
    char **next = operands->words, **end = next + operands->count;
    gpud_status first_status = GPUD_OK;
    bool options_ended = false;
    operands->count = 0;
    *given = 0;
    while (next < end) {
        char *word = *next++;
        if (options_ended || word[0] != '-' || !word[1]) {
            operands->words[operands->count++] = word;
            continue;
        }
        if ((options_ended = strcmp(word, "--") == 0))
            continue;
        gpud_error *first_err = first_status == GPUD_OK ? err : NULL;
        size_t index;
        gpud_status status = find(defs, count, word, &index, first_err);
        if (status == GPUD_OK) {
            const char *equals = strchr(word, '='), *value = equals ? equals + 1 : NULL;
            if (!value && defs[index].kind != OPTION_FLAG && next < end)
                value = *next++;
            status = store(&defs[index], value, (char *)fields + defs[index].offset, first_err);
            *given |= 1U << index;
        }
        if (first_status == GPUD_OK)
            first_status = status;
    }
    return first_status;
}

void options_print(const struct option_def *defs, size_t count, unsigned chosen)
{
    for (size_t i = 0; i < count; i++) {
        const struct option_def *def = &defs[i];
        char form[64];
        snprintf(form, sizeof form, "%s%s%s %s", def->alias ? def->alias : "",
                 def->alias ? ", " : "", def->name, def->value ? def->value : "");
        if (chosen >> i & 1)
            printf("  %-25s %s\n", form, def->help);
    }
}
