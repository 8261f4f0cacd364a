#include "cli/options.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "common/text.h"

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

static gpud_status store_choice(const struct option_def *def, const char *value,
                                struct choice *choice, gpud_error *err)
{
    char all[128] = "";
    for (int i = 0; i < def->limit; i++) {
        *choice = (struct choice){def->choices[i], i};
        if (strcmp(value, choice->name) == 0)
            return GPUD_OK;
        const char *before = i == 0 ? "" : i + 1 < def->limit ? ", " : " or ";
        snprintf(all + strlen(all), sizeof all - strlen(all), "%s%s", before, choice->name);
    }
    return error_set(err, GPUD_INVALID, "%s takes %s, not '%s'", def->name, all, value);
}

static gpud_status store_count(const struct option_def *def, const char *value, int64_t *count,
                               gpud_error *err)
{
    char *end;
    *count = strtoll(value, &end, 10);
    if (*end || *count < 1 || *count > def->limit)
        return error_set(err, GPUD_INVALID,
                         "%s takes a whole number from 1 to %" PRId64 ", not '%s'", def->name,
                         def->limit, value);
    return GPUD_OK;
}

static gpud_status store_counts(const struct option_def *def, const char *value,
                                struct counts *counts, gpud_error *err)
{
    for (counts->length = 0; counts->length < MAX_COUNTS; value++) {
        struct label word;
        size_t length = strcspn(value, ",");
        snprintf(word.chars, sizeof word.chars, "%.*s", (int)length, value);
        gpud_status status = store_count(def, word.chars, &counts->values[counts->length++], err);
        value += length;
        if (status != GPUD_OK || !*value)
            return status;
    }
    return error_set(err, GPUD_INVALID, "%s takes at most %d numbers", def->name, MAX_COUNTS);
}

static gpud_status store_duration(const struct option_def *def, const char *value, int64_t *time_us,
                                  gpud_error *err)
{
    char *unit;
    double number = strtod(value, &unit);
    number *= strcmp(unit, "us") == 0   ? 1
              : strcmp(unit, "ms") == 0 ? 1e3
              : strcmp(unit, "s") == 0  ? 1e6
                                        : 0;
    if (!(number >= 1 && number <= (double)def->limit))
        return error_set(err, GPUD_INVALID,
                         "%s takes a time from 1us to %gs, such as 200us or 2ms, not '%s'",
                         def->name, (double)def->limit / 1e6, value);
    *time_us = llround(number);
    return GPUD_OK;
}

static gpud_status store_decimal(const struct option_def *def, const char *value, double *number,
                                 gpud_error *err)
{
    char *end;
    *number = strtod(value, &end);
    if (*end || !(*number > 0 && *number <= (double)def->limit))
        return error_set(err, GPUD_INVALID,
                         "%s takes a number above 0, up to %" PRId64 ", not '%s'", def->name,
                         def->limit, value);
    return GPUD_OK;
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
    switch (def->kind) {
    case OPTION_CHOICE:
        return store_choice(def, value, field, err);
    case OPTION_COUNT:
        return store_count(def, value, field, err);
    case OPTION_COUNTS:
        return store_counts(def, value, field, err);
    case OPTION_DURATION:
        return store_duration(def, value, field, err);
    case OPTION_DECIMAL:
        return store_decimal(def, value, field, err);
    default:
        *(const char **)field = value;
        return GPUD_OK;
    }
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
