/* text_format.c: the parser. */
#include "models/triton/text_format.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "common/text.h"

#define MAX_DEPTH 32
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct text_parser {
    const char *at; /* The text ends with a NUL, and has no other. */
    int line, depth;
    struct region *memory;
    gpud_error *err;
};

/* The functions below return false once they have set the error. */
PRINTF_LIKE(2, 3) static bool fail(struct text_parser *p, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    error_vformat(p->err, GPUD_INVALID, format, args);
    va_end(args);
    error_prefix(p->err, "line %d", p->line);
    return false;
}

static void *allocate(struct text_parser *p, size_t bytes)
{
    void *memory = region_alloc(p->memory, bytes, 1);
    if (!memory)
        error_format(p->err, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

/* ---- Tokens ---- */

/* Passes blanks and comments, and gives the next character. */
static char peek(struct text_parser *p)
{
    for (;; p->at++) {
        if (*p->at == '#')
            p->at += strcspn(p->at, "\n");
        if (!isspace((unsigned char)*p->at))
            return *p->at;
        p->line += *p->at == '\n';
    }
}

static bool accept(struct text_parser *p, char wanted)
{
    bool is_there = peek(p) == wanted;
    p->at += is_there;
    return is_there;
}

static bool expected(struct text_parser *p, const char *what)
{
    if (!peek(p))
        return fail(p, "expected %s, but the file ends", what);
    return fail(p, "expected %s, got '%.*s'%s", what, (int)min_size(strcspn(p->at, "\r\n"), 24),
                p->at, (unsigned char)*p->at > 0x7f ? ", which is not ASCII" : "");
}

/* A name or a number. */
static bool read_word(struct text_parser *p, const char *what, struct label *word)
{
    peek(p);
    size_t length = 0;
    while (isalnum((unsigned char)p->at[length]) ||
           (p->at[length] && strchr("_+-.", p->at[length])))
        length++;
    if (length == 0 || length >= sizeof word->chars)
        return expected(p, what);
    memcpy(word->chars, p->at, length);
    word->chars[length] = '\0';
    p->at += length;
    return true;
}

static unsigned read_digits(const char **at, int most, int base)
{
    char digits[9] = "";
    for (int i = 0;
         i < most && (base == 8 ? **at >= '0' && **at <= '7' : isxdigit((unsigned char)**at)); i++)
        digits[i] = *(*at)++;
    return (unsigned)strtoul(digits, NULL, base);
}

static char *put_utf8(char *out, unsigned code)
{
    int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    *out++ = (char)((more ? 0xff80U >> more : 0) | code >> (6 * more));
    while (more-- > 0)
        *out++ = (char)(0x80 | ((code >> (6 * more)) & 0x3f));
    return out;
}

/* `at` follows a backslash. It writes no more bytes than it reads, with the backslash. */
static bool read_escape(struct text_parser *p, char **out)
{
    static const char letters[] = "abfnrtv?\\'\"", meanings[] = "\a\b\f\n\r\t\v?\\'\"";
    char kind = *p->at;
    const char *letter = kind ? strchr(letters, kind) : NULL;
    bool is_unicode = kind == 'u' || kind == 'U', is_hex = is_unicode || kind == 'x';
    p->at += letter || is_hex;
    unsigned code = letter   ? (unsigned)meanings[letter - letters]
                    : is_hex ? read_digits(&p->at,
                                           kind == 'x'   ? 2
                                           : kind == 'u' ? 4
                                                         : 8,
                                           16)
                             : read_digits(&p->at, 3, 8);
    if (code == 0 || code > (is_unicode ? 0x10ffffU : 0xffU))
        return fail(p, "a string has a wrong escape; a backslash is written \\\\");
    if (is_unicode)
        *out = put_utf8(*out, code);
    else
        *(*out)++ = (char)code;
    return true;
}

static bool is_quote(char c)
{
    return c == '"' || c == '\'';
}

/* Strings that follow each other are one. With no `out`, it only passes them. */
static bool read_strings(struct text_parser *p, char *out)
{
    char spare[4];
    while (is_quote(peek(p))) {
        char quote = *p->at++;
        while (*p->at != quote) {
            char *end = out ? out : spare, c = *p->at;
            if (!c || c == '\n')
                return fail(p, "a string does not end on its line");
            p->at++;
            if (c != '\\')
                *end++ = c;
            else if (!read_escape(p, &end))
                return false;
            out = out ? end : NULL;
        }
        p->at++;
    }
    return true;
}

/* ---- Values ---- */

static bool read_string(struct text_parser *p, struct text_field *field)
{
    if (!is_quote(peek(p)))
        return expected(p, "a string in quotes");
    struct text_parser ahead = *p;
    char *text = read_strings(&ahead, NULL) ? allocate(p, (size_t)(ahead.at - p->at)) : NULL;
    if (!text || !read_strings(p, text))
        return false;
    field->text = text;
    if (text_is_utf8(text))
        return true;
    p->line = field->line;
    return fail(p, "%s is not UTF-8", field->type->name);
}

static bool parse_integer(const char *word, ProtobufCType type, int64_t *out)
{
    char *end;
    errno = 0;
    if (type == PROTOBUF_C_TYPE_UINT64 && *word != '-')
        *out = (int64_t)min_size(strtoull(word, &end, 0), INT64_MAX);
    else
        *out = strtoll(word, &end, 0);
    bool is_unsigned = type == PROTOBUF_C_TYPE_UINT32 || type == PROTOBUF_C_TYPE_UINT64;
    bool is_wide = type == PROTOBUF_C_TYPE_INT64 || type == PROTOBUF_C_TYPE_UINT64;
    return !*end && errno == 0 && (!is_unsigned || *out >= 0) &&
           (is_wide ||
            (*out >= INT32_MIN && *out <= (is_unsigned ? UINT32_MAX : (int64_t)INT32_MAX)));
}

static bool parse_bool(const char *word, int64_t *out)
{
    static const char *const words[] = {"false", "true", "False", "True", "f", "t", "0", "1"};
    for (size_t i = 0; i < ARRAY_LEN(words); i++) {
        *out = (int64_t)i % 2;
        if (strcmp(word, words[i]) == 0)
            return true;
    }
    return false;
}

static bool parse_enum(const char *word, struct text_field *field)
{
    const ProtobufCEnumDescriptor *type = field->type->descriptor;
    const ProtobufCEnumValue *choice =
        parse_integer(word, PROTOBUF_C_TYPE_INT32, &field->integer)
            ? protobuf_c_enum_descriptor_get_value(type, (int)field->integer)
            : protobuf_c_enum_descriptor_get_value_by_name(type, word);
    if (choice) {
        field->integer = choice->value;
        field->text = choice->name;
    }
    return choice != NULL;
}

static bool parse_word(const char *word, struct text_field *field)
{
    char *end;
    switch (field->type->type) {
    case PROTOBUF_C_TYPE_BOOL:
        return parse_bool(word, &field->integer);
    case PROTOBUF_C_TYPE_ENUM:
        return parse_enum(word, field);
    case PROTOBUF_C_TYPE_FLOAT:
        field->real = strtod(word, &end);
        return end > word && isfinite(field->real) && !end[*end == 'f' || *end == 'F'];
    default:
        return parse_integer(word, field->type->type, &field->integer);
    }
}

static bool read_fields(struct text_parser *p, const ProtobufCMessageDescriptor *type,
                        struct text_field *message, char closer);

/* A field without a type lies within an opaque message. */
static bool read_value(struct text_parser *p, struct text_field *field)
{
    const ProtobufCFieldDescriptor *type = field->type;
    char first = peek(p);
    bool opens = first == '{' || first == '<';
    if (type ? type->type == PROTOBUF_C_TYPE_MESSAGE : opens) {
        if (!opens)
            return expected(p, "'{'");
        p->at++;
        return read_fields(p,
                           type && !message_is_opaque(type->descriptor) ? type->descriptor : NULL,
                           field, first == '{' ? '}' : '>');
    }
    if (type ? type->type == PROTOBUF_C_TYPE_STRING : is_quote(first))
        return type ? read_string(p, field) : read_strings(p, NULL);
    struct label word;
    return read_word(p, "a value", &word) &&
           (!type || parse_word(word.chars, field) ||
            fail(p, "'%s' is not a value of %s", word.chars, type->name));
}

/* ---- Messages ---- */

static bool find_type(struct text_parser *p, const ProtobufCMessageDescriptor *type,
                      const struct text_field *message, const char *name,
                      const ProtobufCFieldDescriptor **out)
{
    *out = protobuf_c_message_descriptor_get_field_by_name(type, name);
    if (*out)
        return (*out)->label == PROTOBUF_C_LABEL_REPEATED || !field_get(message, name) ||
               fail(p, "%s is given twice", name);
    struct suggestion nearest = {.typed = name};
    for (unsigned i = 0; i < type->n_fields; i++)
        suggestion_offer(&nearest, type->fields[i].name);
    if (suggestion_is_close(&nearest))
        return fail(p, "unknown setting '%s'; did you mean '%s'?", name, nearest.best);
    return fail(p, "unknown setting '%s'", name);
}

/* Reads one value or a list, and links those that have a type in at `*end`. */
static bool read_values(struct text_parser *p, const ProtobufCFieldDescriptor *type,
                        struct text_field ***end)
{
    int line = p->line;
    accept(p, ':');
    bool is_list = (!type || type->label == PROTOBUF_C_LABEL_REPEATED) && accept(p, '[');
    if (is_list && accept(p, ']'))
        return true;
    do {
        peek(p);
        struct text_field *field = allocate(p, sizeof *field);
        if (!field)
            return false;
        *field = (struct text_field){type, is_list ? p->line : line, ""};
        if (!read_value(p, field))
            return false;
        if (type) {
            **end = field;
            *end = &field->next;
        }
    } while (is_list && accept(p, ',') && peek(p) != ']');
    return !is_list || accept(p, ']') || expected(p, "',' or ']'");
}

static bool read_fields(struct text_parser *p, const ProtobufCMessageDescriptor *type,
                        struct text_field *message, char closer)
{
    if (++p->depth > MAX_DEPTH)
        return fail(p, "settings are nested more than %d deep", MAX_DEPTH);
    struct text_field **end = &message->children;
    while (peek(p) != closer) {
        if (!*p->at)
            return fail(p, "the file ends before the '%c' of line %d", closer, message->line);
        struct label name;
        const ProtobufCFieldDescriptor *field_type = NULL;
        if (!read_word(p, "a setting's name", &name) ||
            (type && !find_type(p, type, message, name.chars, &field_type)) ||
            !read_values(p, field_type, &end))
            return false;
        if (!accept(p, ','))
            accept(p, ';');
    }
    p->at += closer != '\0';
    p->depth--;
    return true;
}

gpud_status text_format_parse(const char *text, size_t bytes,
                              const ProtobufCMessageDescriptor *type, struct region *memory,
                              const struct text_field **out, gpud_error *err)
{
    struct text_parser p = {NULL, 1, 0, memory, err};
    if (memchr(text, 0, bytes))
        return error_set(err, GPUD_INVALID,
                         "line 1: the file has NUL bytes, as UTF-16 does; save it as UTF-8");
    char *copy = allocate(&p, bytes + 1);
    struct text_field *root = allocate(&p, sizeof *root);
    if (!copy || !root)
        return GPUD_NO_MEMORY;
    p.at = memcpy(copy, text, bytes);
    /* A lone carriage return ends a line, and so a comment. */
    for (char *at = copy; (at = strchr(at, '\r')); at++)
        *at = at[1] == '\n' ? ' ' : '\n';
    if (strncmp(p.at, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        p.at += strlen(BYTE_ORDER_MARK);
    *root = (struct text_field){.line = 1, .text = ""};
    *out = root;
    return read_fields(&p, type, root, '\0') ? GPUD_OK : err->status;
}
