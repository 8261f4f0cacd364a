#include "cli/files/json.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/files/numbers.h"

#define SPACE " \t\n"

/* A walk over one tensor's nested arrays. */
struct walk {
    struct shape shape;
    struct shape position;
    struct numbers numbers;
    bool has_strings, null_is_nan;
    gpud_error *err;
};

static const char *kind_of(const json_t *value)
{
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "an array", [JSON_STRING] = "a string",
        [JSON_INTEGER] = "a number", [JSON_REAL] = "a number",  [JSON_TRUE] = "true",
        [JSON_FALSE] = "false",      [JSON_NULL] = "null",
    };
    return kinds[json_typeof(value)];
}

/* JSON has no numbers for these, so they are strings. */
static const struct {
    const char *word;
    double value;
} specials[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

static size_t special_length(const char *text)
{
    for (size_t i = 0; i < ARRAY_LEN(specials); i++)
        if (strncmp(text, specials[i].word, strlen(specials[i].word)) == 0)
            return strlen(specials[i].word);
    return 0;
}

/* Python writes them bare. Returns a copy in which they have quotes, or NULL if memory ran out. */
static char *quote_specials(const char *text)
{
    char *copy = calloc(2 * strlen(text) + 1, 1), *out = copy;
    if (!copy)
        return NULL;
    for (bool quoted = false; *text;) {
        size_t length = quoted ? 0 : special_length(text);
        if (length > 0) {
            out += sprintf(out, "\"%.*s\"", (int)length, text);
            text += length;
            continue;
        }
        quoted ^= *text == '"';
        if (*text == '\\' && text[1])
            *out++ = *text++;
        *out++ = *text++;
    }
    return copy;
}

static bool add_special(struct numbers *numbers, const char *word)
{
    for (size_t i = 0; word && i < ARRAY_LEN(specials); i++) {
        if (strcmp(word, specials[i].word) == 0) {
            numbers_add_float(numbers, specials[i].value);
            return true;
        }
    }
    return false;
}

static gpud_status visit_number(struct walk *walk, const json_t *value)
{
    if (json_is_integer(value))
        numbers_add_int(&walk->numbers, json_integer_value(value));
    else if (json_is_boolean(value))
        numbers_add_int(&walk->numbers, json_is_true(value));
    else if (json_is_real(value))
        numbers_add_float(&walk->numbers, json_real_value(value));
    else if (json_is_null(value) && walk->null_is_nan)
        numbers_add_float(&walk->numbers, NAN);
    else if (!add_special(&walk->numbers, json_string_value(value)))
        return error_set(walk->err, GPUD_INVALID, "expected a number at %s, but found %s%s",
                         shape_label(&walk->position).chars, kind_of(value),
                         json_is_null(value) ? "; write NaN, or use infer's --empty-as-nan" : "");
    return GPUD_OK;
}

static gpud_status visit_string(struct walk *walk, const json_t *value)
{
    if (!json_is_string(value))
        return error_set(walk->err, GPUD_INVALID, "expected a string at %s, but found %s",
                         shape_label(&walk->position).chars, kind_of(value));
    numbers_add_int(&walk->numbers,
                    string_code(json_string_value(value), json_string_length(value)));
    return GPUD_OK;
}

static gpud_status visit(struct walk *walk, const json_t *value, int axis)
{
    walk->position.rank = axis;
    if (axis == walk->shape.rank)
        return (walk->has_strings ? visit_string : visit_number)(walk, value);
    size_t size = (size_t)walk->shape.dims[axis];
    if (!json_is_array(value))
        return error_set(walk->err, GPUD_INVALID, "expected an array of %zu at %s, but found %s",
                         size, shape_label(&walk->position).chars, kind_of(value));
    if (json_array_size(value) != size)
        return error_set(walk->err, GPUD_INVALID,
                         "the array at %s has %zu elements, but the first has %zu",
                         shape_label(&walk->position).chars, json_array_size(value), size);
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < size; i++) {
        walk->position.dims[axis] = (int64_t)i;
        status = visit(walk, json_array_get(value, i), axis + 1);
    }
    return status;
}

static gpud_status add_tensor(const json_t *value, const char *name,
                              const struct table_options *options, struct tensors *list,
                              gpud_error *err)
{
    struct walk walk = {.has_strings = table_has_strings(options, name),
                        .null_is_nan = options->empty_is_nan,
                        .err = err};
    for (const json_t *first = value; json_is_array(first); first = json_array_get(first, 0)) {
        if (walk.shape.rank == GPUD_MAX_RANK)
            return error_set(err, GPUD_INVALID, "arrays are nested over %d deep", GPUD_MAX_RANK);
        walk.shape.dims[walk.shape.rank++] = (int64_t)json_array_size(first);
    }
    gpud_status status = visit(&walk, value, 0);
    if (status == GPUD_OK)
        status = numbers_to_tensor(&walk.numbers, name, &walk.shape, list, err);
    if (status != GPUD_OK && name)
        error_prefix(err, "'%s'", name);
    numbers_free(&walk.numbers);
    return status;
}

/* Stacks what every record has under `name`. */
static gpud_status add_field(const json_t *records, const char *name,
                             const struct table_options *options, struct tensors *list,
                             gpud_error *err)
{
    size_t field_count = json_object_size(json_array_get(records, 0));
    json_t *rows = json_array();
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < json_array_size(records); i++) {
        const json_t *record = json_array_get(records, i);
        json_t *row = json_object_get(record, name);
        if (!row || json_object_size(record) != field_count)
            status = error_set(err, GPUD_INVALID,
                               "record %zu does not have the same names as the first", i + 1);
        else if (json_array_append(rows, row) != 0)
            status = error_no_memory(err);
    }
    if (status == GPUD_OK)
        status = add_tensor(rows, name, options, list, err);
    json_decref(rows);
    return status;
}

static gpud_status add_document(json_t *document, const struct table_options *options,
                                struct tensors *list, gpud_error *err)
{
    bool records = json_is_array(document);
    json_t *object = records ? json_array_get(document, 0) : document;
    if (!json_is_object(object))
        return add_tensor(document, NULL, options, list, err);
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value) {
        gpud_status status = records ? add_field(document, name, options, list, err)
                                     : add_tensor(value, name, options, list, err);
        if (status != GPUD_OK)
            return status;
    }
    return GPUD_OK;
}

static size_t line_at(const char *text, size_t line, const char *position)
{
    for (; text < position; text++)
        line += *text == '\n';
    return line;
}

static gpud_status load_documents(const char *text, size_t first_line, json_t *documents,
                                  gpud_error *err)
{
    const size_t flags = JSON_DISABLE_EOF_CHECK | JSON_DECODE_ANY | JSON_REJECT_DUPLICATES;
    for (const char *at = text + strspn(text, SPACE); *at; at += strspn(at, SPACE)) {
        json_error_t cause;
        json_t *document = json_loads(at, flags, &cause);
        if (!document)
            return error_set(err, GPUD_INVALID, "line %zu: %s",
                             line_at(text, first_line, at) + (size_t)max_i64(cause.line - 1, 0),
                             cause.text);
        if (json_array_append_new(documents, document) != 0)
            return error_no_memory(err);
        at += cause.position;
    }
    return GPUD_OK;
}

static gpud_status parse(const char *text, size_t first_line, bool rows,
                         const struct table_options *options, struct tensors *list, gpud_error *err)
{
    /* Jansson counts positions in an int. */
    if (strlen(text) > INT32_MAX)
        return error_set(err, GPUD_UNSUPPORTED, "JSON over 2 GiB cannot be read; use .npy");
    json_t *documents = json_array();
    gpud_status status = load_documents(text, first_line, documents, err);
    bool single = !rows && json_array_size(documents) == 1;
    if (status == GPUD_OK)
        status =
            add_document(single ? json_array_get(documents, 0) : documents, options, list, err);
    json_decref(documents);
    return status;
}

gpud_status json_parse_tensors(const char *text, size_t first_line, bool rows,
                               const struct table_options *options, struct tensors *list,
                               gpud_error *err)
{
    if (!strstr(text, "NaN") && !strstr(text, "Infinity"))
        return parse(text, first_line, rows, options, list, err);
    char *quoted = quote_specials(text);
    gpud_status status =
        quoted ? parse(quoted, first_line, rows, options, list, err) : error_no_memory(err);
    free(quoted);
    return status;
}
