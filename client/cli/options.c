#include "cli/options.h"

#include <assert.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/flags.h"
#include "common/size.h"
#include "common/text.h"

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

static gpud_status store_size(const struct option_def *def, const char *value, size_t *bytes,
                              gpud_error *err)
{
    gpud_status status = size_parse(value, bytes, err);
    if (status != GPUD_OK)
        error_prefix(err, "%s", def->name);
    return status;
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
    case OPTION_SIZE:
        return store_size(def, value, field, err);
    case OPTION_DECIMAL:
        return store_decimal(def, value, field, err);
    default:
        *(const char **)field = value;
        return GPUD_OK;
    }
}

static gpud_status refuse_unknown(const struct parsed_word *found, gpud_error *err)
{
    int length = (int)strcspn(found->word, "=");
    if (found->nearest)
        return error_set(err, GPUD_INVALID, "unknown option '%.*s'; did you mean '--%s'?", length,
                         found->word, found->nearest);
    return error_set(err, GPUD_INVALID, "unknown option '%.*s'", length, found->word);
}

gpud_status options_parse(const struct option_def *defs, size_t count, void *fields,
                          struct operands *operands, unsigned *given, gpud_error *err)
{
    assert(count <= CHAR_BIT * sizeof *given);
    struct flag_parser parser = {(int)operands->count + 1, operands->words - 1};
    for (size_t i = 0; i < count; i++) {
        flags_add(&parser, defs[i].name + strlen("--"), defs[i].kind != OPTION_FLAG, i);
        if (defs[i].alias)
            flags_add(&parser, defs[i].alias + strlen("-"), defs[i].kind != OPTION_FLAG, i);
    }

    gpud_status first_status = GPUD_OK;
    operands->count = 0;
    *given = 0;
    for (struct parsed_word found; flags_next(&parser, &found);) {
        gpud_error *first_err = first_status == GPUD_OK ? err : NULL;
        gpud_status status = GPUD_OK;
        if (found.kind == WORD_OPERAND) {
            operands->words[operands->count++] = found.word;
        } else if (found.kind == WORD_UNKNOWN_FLAG) {
            status = refuse_unknown(&found, first_err);
        } else {
            const struct option_def *def = &defs[found.id];
            status = store(def, found.value, (char *)fields + def->offset, first_err);
            *given |= 1U << found.id;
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
