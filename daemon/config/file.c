#include "config/file.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/suggest.h"
#include "common/utf16.h"
#include "config/model_section.h"
#include "config/options.h"

#define MAX_FILE_BYTES MIB
#define MAX_LINE_BYTES 4096
#define BLANKS " \t"

struct ini_reader {
    struct config *config;
    const char *rest; /* The text that is not yet parsed. */
    char folder[PATH_MAX];
    int line;
    int set_on_line[OPTION_COUNT];
    struct model_settings *model; /* Those of the section at hand, if it is a model's. */
    int model_set_on_line[MODEL_KEY_COUNT];
    gpud_status status;
    gpud_error *err;
};

/* ---- The file's text ---- */

static gpud_status read_bytes(const char *path, char *bytes, size_t *count, gpud_error *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return error_set(err, GPUD_NOT_FOUND, "%s", strerror(errno));
    *count = fread(bytes, 1, MAX_FILE_BYTES + 1, file);
    int failure = ferror(file) ? errno : 0;
    fclose(file);
    if (failure)
        return error_set(err, GPUD_INVALID, "%s", strerror(failure));
    if (*count > MAX_FILE_BYTES)
        return error_set(err, GPUD_INVALID, "too large for a configuration: the limit is 1 MiB");
    return GPUD_OK;
}

static gpud_status convert_utf16(char **bytes, size_t *count, struct region *memory,
                                 gpud_error *err)
{
    size_t wide_bytes = *count - UTF16_MARK_BYTES, taken = wide_bytes;
    char *mark = *bytes;
    if (!(*bytes = region_alloc(memory, UTF8_ROOM(wide_bytes) + 1, 1)))
        return error_no_memory(err);
    gpud_status status = utf16_convert(mark, mark + UTF16_MARK_BYTES, &taken, *bytes, count, err);
    if (status == GPUD_OK && taken < wide_bytes)
        return error_set(err, GPUD_INVALID, "cannot read it as UTF-16; save it as UTF-8");
    return status;
}

/* Returns the rest of `text`, or NULL if it does not start so. */
static const char *after(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

/* Text that was copied from a web page has no-break spaces, which look like any other. */
static void replace_no_break_spaces(char *text)
{
    const char *from = text;
    while (*from) {
        const char *rest = after(from, "\xc2\xa0");
        *text++ = *(rest ? " " : from);
        from = rest ? rest : from + 1;
    }
    *text = '\0';
}

static gpud_status read_text(const char *path, struct region *memory, const char **text,
                             gpud_error *err)
{
    size_t count = 0;
    char *bytes = region_alloc(memory, MAX_FILE_BYTES + 1, 1);
    if (!bytes)
        return error_no_memory(err);
    gpud_status status = read_bytes(path, bytes, &count, err);
    if (status == GPUD_OK && utf16_has_mark(bytes, count))
        status = convert_utf16(&bytes, &count, memory, err);
    if (status != GPUD_OK)
        return status;
    if (strlen(bytes) != count)
        return error_set(err, GPUD_INVALID, "not a text file: byte %zu is NUL", strlen(bytes) + 1);

    replace_no_break_spaces(bytes);
    const char *after_mark = after(bytes, "\xef\xbb\xbf");
    *text = after_mark ? after_mark : bytes;
    return GPUD_OK;
}

/* ---- Names and values ---- */

/* Case, blanks at the ends and '_' for '-' do not matter. */
static bool is_name(const char *typed, const char *name)
{
    for (typed += strspn(typed, BLANKS); *name; typed++, name++) {
        if ((*typed == '_' ? '-' : tolower((unsigned char)*typed)) != *name)
            return false;
    }
    return !typed[strspn(typed, BLANKS)];
}

static bool is_comment_or_end(const char *text)
{
    char first = text[strspn(text, BLANKS)];
    return !first || first == '#' || first == ';';
}

/* The NAME of "model NAME", without blanks at its ends; or NULL for any other heading. */
static const char *model_of_heading(char *heading)
{
    heading += strspn(heading, BLANKS);
    size_t word = strcspn(heading, BLANKS);
    if (word != strlen("model") || strncasecmp(heading, "model", word) != 0)
        return NULL;
    char *name = heading + word + strspn(heading + word, BLANKS);
    for (char *end = name + strlen(name); end > name && strchr(BLANKS, end[-1]);)
        *--end = '\0';
    return name;
}

/* inih reports a section only with its first key, and ignores what follows the bracket. */
static gpud_status read_heading(struct ini_reader *r, const char *line, gpud_error *err)
{
    const char *close = strchr(line, ']');
    if (!close || !is_comment_or_end(close + 1))
        return error_set(err, GPUD_INVALID, "expected a [section] alone on its line");

    char name[MAX_LINE_BYTES];
    snprintf(name, sizeof name, "%.*s", (int)(close - line - 1), line + 1);
    const char *model = model_of_heading(name);
    r->model = NULL;
    memset(r->model_set_on_line, 0, sizeof r->model_set_on_line);
    if (model)
        return model_section_add(r->config, model, &r->model, err);

    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        if (is_name(name, option_defs[i].section))
            return GPUD_OK;
        suggestion_offer(&nearest, option_defs[i].section);
    }
    if (strncasecmp(name, "model", strlen("model")) == 0)
        nearest.best = "model NAME";
    return error_set(err, GPUD_INVALID, "unknown section [%.64s]; the nearest is [%s]", name,
                     nearest.best);
}

static gpud_status find_model_key(const char *key, size_t *index, gpud_error *err)
{
    struct suggestion nearest = {.typed = key};
    for (*index = 0; *index < MODEL_KEY_COUNT; ++*index) {
        if (is_name(key, model_keys[*index].name))
            return GPUD_OK;
        suggestion_offer(&nearest, model_keys[*index].name);
    }
    return error_set(err, GPUD_INVALID, "a model has no key '%.64s'; the nearest is '%s'", key,
                     nearest.best);
}

static gpud_status find_key(const char *section, const char *key, size_t *index, gpud_error *err)
{
    struct suggestion nearest = {.typed = key};
    const char *nearest_section = NULL;
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        const struct option_def *def = &option_defs[i];
        if (is_name(key, def->name)) {
            *index = i;
            if (is_name(section, def->section))
                return GPUD_OK;
            return error_set(err, GPUD_INVALID, "'%s' belongs in [%s]", def->name, def->section);
        }
        suggestion_offer(&nearest, def->name);
        if (nearest.best == def->name)
            nearest_section = def->section;
    }
    return error_set(err, GPUD_INVALID, "unknown key '%.64s'; the nearest is '%s' in [%s]", key,
                     nearest.best, nearest_section);
}

/* Copies a value without its quotes or the comment after it. */
static gpud_status unwrap_value(const char *raw, char value[MAX_LINE_BYTES], gpud_error *err)
{
    static const struct {
        const char *open, *close;
    } quotes[] = {{"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};

    for (size_t i = 0; i < ARRAY_LEN(quotes); i++) {
        const char *start = after(raw, quotes[i].open);
        if (!start)
            continue;
        const char *end = strstr(start, quotes[i].close);
        if (!end)
            return error_set(err, GPUD_INVALID, "the quote is not closed");
        if (!is_comment_or_end(end + strlen(quotes[i].close)))
            return error_set(err, GPUD_INVALID, "there is text after the closing quote");
        snprintf(value, MAX_LINE_BYTES, "%.*s", (int)(end - start), start);
        return GPUD_OK;
    }

    /* A comment starts after a blank, so a path may hold '#' or ';'. */
    const char *end = raw;
    while (!is_comment_or_end(end)) {
        end += strspn(end, BLANKS);
        end += strcspn(end, BLANKS);
    }
    snprintf(value, MAX_LINE_BYTES, "%.*s", (int)(end - raw), raw);
    return GPUD_OK;
}

static gpud_status set_key(struct ini_reader *r, const char *section, const char *key,
                           const char *raw)
{
    size_t index = 0;
    gpud_status status =
        r->model ? find_model_key(key, &index, r->err) : find_key(section, key, &index, r->err);
    if (status != GPUD_OK)
        return status;
    const char *name = r->model ? model_keys[index].name : option_defs[index].name;
    int *set_on_line = r->model ? &r->model_set_on_line[index] : &r->set_on_line[index];
    if (*set_on_line)
        return error_set(r->err, GPUD_INVALID, "'%s' is already set on line %d", name,
                         *set_on_line);
    *set_on_line = r->line;

    char value[MAX_LINE_BYTES];
    status = unwrap_value(raw, value, r->err);
    if (status == GPUD_OK && r->model)
        status = model_keys[index].set(r->model, value, r->err);
    else if (status == GPUD_OK)
        status = option_defs[index].set(r->config, (struct option_value){value, r->folder}, r->err);
    if (status != GPUD_OK)
        error_prefix(r->err, "%s", name);
    return status;
}

/* ---- inih's callbacks ---- */

/* Like fgets(), for any line ending. It refuses a long line, which inih would take for two. */
static char *next_line(char *line, int room, void *reader)
{
    struct ini_reader *r = reader;
    if (!r->rest[0])
        return NULL;
    const char *start = r->rest + strspn(r->rest, BLANKS);
    size_t length = strcspn(start, "\r\n");
    const char *end = start + length;
    r->rest = end + (after(end, "\r\n") ? 2 : *end != '\0');
    r->line++;

    if (is_comment_or_end(start))
        length = 0;
    if (length >= (size_t)room) {
        r->status = error_set(r->err, GPUD_INVALID, "the line has %zu bytes; the limit is %d",
                              length, room - 1);
        return NULL;
    }
    memcpy(line, start, length);
    line[length] = '\0';
    if (line[0] == '[')
        r->status = read_heading(r, line, r->err);
    return r->status == GPUD_OK ? line : NULL;
}

static int on_key(void *reader, const char *section, const char *key, const char *value)
{
    struct ini_reader *r = reader;
    r->status = set_key(r, section, key, value);
    return r->status == GPUD_OK;
}

static gpud_status parse(struct ini_reader *r)
{
    ini_max_line = MAX_LINE_BYTES;
    ini_allow_inline_comments = false; /* They would cut a quoted value. */
    ini_stop_on_first_error = true;
    if (ini_parse_stream(next_line, r, on_key, r) != 0 && r->status == GPUD_OK)
        return error_set(r->err, GPUD_INVALID,
                         "expected 'key = value', a [section] or a # comment");
    return r->status;
}

gpud_status config_file_read(struct config *config, const char *path, gpud_error *err)
{
    struct ini_reader r = {.config = config, .err = err};
    const char *slash = strrchr(path, '/');
    snprintf(r.folder, sizeof r.folder, "%.*s", slash ? (int)(slash + 1 - path) : 0, path);

    struct region memory = {0};
    gpud_status status = read_text(path, &memory, &r.rest, err);
    if (status != GPUD_OK) {
        error_prefix(err, "%s", path);
    } else {
        status = parse(&r);
        if (status != GPUD_OK)
            error_prefix(err, "%s:%d", path, r.line);
    }
    region_free(&memory);
    return status;
}
