#include "server/http/arrays.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/string_codes.h"
#include "server/oip/datatype.h"

#define TENSOR_DEPTH 3 /* The request, its list of inputs, and one of them. */
#define MAX_ELEMENT_CHARS 32
#define MAX_EXACT_INTEGER 0x1p53

static bool is_space(char c)
{
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static const char *skip_spaces(const char *at, const char *end)
{
    while (at < end && is_space(*at))
        at++;
    return at;
}

static bool is_word(const char *at, const char *end, const char *word)
{
    return (size_t)(end - at) == strlen(word) && memcmp(at, word, strlen(word)) == 0;
}

/* ---- Setting aside. What is malformed is left for jansson or array_read() to refuse. ---- */

static const char *skip_string(const char *at, const char *end)
{
    for (at++; at < end; at++) {
        if (*at == '"')
            return at + 1;
        at += *at == '\\' && at + 1 < end;
    }
    return end;
}

static const char *skip_array(const char *at, const char *end)
{
    size_t depth = 0;
    do {
        depth += (size_t)(*at == '[') - (size_t)(*at == ']');
        at = *at == '"' ? skip_string(at, end) : at + 1;
    } while (depth > 0 && at < end);
    return at;
}

/* The array that follows a key, or NULL. */
static const char *array_after(const char *at, const char *end)
{
    at = skip_spaces(at, end);
    if (at == end || *at != ':')
        return NULL;
    at = skip_spaces(at + 1, end);
    return at < end && *at == '[' ? at : NULL;
}

gpud_status arrays_set_aside(const char *json, size_t bytes, struct blob *outline, gpud_error *err)
{
    const char *end = json + bytes, *copied = json;
    ptrdiff_t depth = 0;
    for (const char *at = json; at < end;) {
        const char *start = at;
        depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
        at = *at == '"' ? skip_string(at, end) : at + 1;
        const char *array =
            depth == TENSOR_DEPTH && is_word(start, at, "\"data\"") ? array_after(at, end) : NULL;
        if (!array)
            continue;
        char stand_in[64];
        int length =
            snprintf(stand_in, sizeof stand_in, "{\"" ARRAY_OFFSET_KEY "\":%td}", array - json);
        gpud_status status = blob_append(outline, copied, (size_t)(array - copied), err);
        if (status == GPUD_OK)
            status = blob_append(outline, stand_in, (size_t)length, err);
        if (status != GPUD_OK)
            return status;
        at = copied = skip_array(array, end);
    }
    return blob_append(outline, copied, (size_t)(end - copied), err);
}

/* ---- Reading. A comma, a bracket or a space follows each word, and stops strtod(). ---- */

static bool is_decimal(const char *word, const char *end)
{
    return strspn(word, "0123456789+-.eE") == (size_t)(end - word);
}

static bool read_float(const char *word, const char *end, gpud_dtype dtype, void *element)
{
    bool is_finite = is_decimal(word, end);
    if (!is_finite && !is_word(word, end, "NaN") && !is_word(word, end, "Infinity") &&
        !is_word(word, end, "-Infinity"))
        return false;
    char *stop;
    element_set_float(dtype, element, 0,
                      dtype == GPUD_FLOAT32 ? strtof(word, &stop) : strtod(word, &stop));
    return stop == end && !(is_finite && isinf(element_get_float(dtype, element, 0)));
}

static bool read_integer(const char *word, const char *end, gpud_dtype dtype, void *element)
{
    if (dtype == GPUD_BOOL && (is_word(word, end, "true") || is_word(word, end, "false"))) {
        element_set_int(dtype, element, 0, *word == 't');
        return true;
    }
    if (!is_decimal(word, end))
        return false;
    char *stop;
    bool is_wide = dtype == GPUD_UINT64 && *word != '-';
    errno = 0;
    int64_t value = is_wide ? (int64_t)strtoull(word, &stop, 10) : strtoll(word, &stop, 10);
    if (stop != end) {
        double real = strtod(word, &stop); /* Such as 3.0 or 1e3. */
        if (real != trunc(real) || fabs(real) >= MAX_EXACT_INTEGER)
            return false;
        value = (int64_t)real;
    }
    if (stop != end || errno != 0 || (dtype == GPUD_UINT64 && !is_wide && value < 0))
        return false;
    element_set_int(dtype, element, 0, value);
    return element_get_int(dtype, element, 0) == value;
}

static gpud_status read_string(const char *word, const char *end, int64_t *codes, size_t index,
                               gpud_error *err)
{
    json_t *text = *word == '"' ? json_loadb(word, (size_t)(end - word),
                                             JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL)
                                : NULL;
    if (!text)
        return error_set(err, GPUD_INVALID, "element %zu: expected a string, got '%.*s'", index,
                         (int)min_i64(end - word, MAX_ELEMENT_CHARS), word);
    codes[index] = string_code(json_string_value(text), json_string_length(text));
    json_decref(text);
    return GPUD_OK;
}

static gpud_status read_element(const char *word, const char *end, gpud_dtype dtype, void *elements,
                                size_t index, gpud_error *err)
{
    if (dtype == GPUD_NO_DTYPE)
        return read_string(word, end, elements, index, err);
    void *element = (char *)elements + index * dtype_size(dtype);
    if ((dtype_is_float(dtype) ? read_float : read_integer)(word, end, dtype, element))
        return GPUD_OK;
    return error_set(err, GPUD_INVALID, "element %zu: expected %s, got '%.*s'", index,
                     datatype_name(dtype), (int)min_i64(end - word, MAX_ELEMENT_CHARS), word);
}

static const char *skip_word(const char *at, const char *end)
{
    if (at < end && *at == '"')
        return skip_string(at, end);
    while (at < end && *at != ',' && *at != ']' && *at != '[' && !is_space(*at))
        at++;
    return at;
}

gpud_status array_read(const char *json, const char *end, gpud_dtype dtype, void *elements,
                       size_t count, gpud_error *err)
{
    size_t depth = 0, found = 0;
    char last = ','; /* A comma, a bracket, or the start of a word. */
    const char *at = json;
    do {
        at = skip_spaces(at, end);
        const char *next = skip_word(at, end);
        bool wants_value = last == ',' || last == '[';
        if (next == end || (*at == ']' ? last == ',' : wants_value == (*at == ',')) ||
            (depth == 0 && *at != '['))
            return error_set(err, GPUD_INVALID, "its data is not a JSON array, after %zu elements",
                             found);
        last = *at;
        depth += (size_t)(last == '[') - (size_t)(last == ']');
        if (next > at && found < count &&
            read_element(at, next, dtype, elements, found, err) != GPUD_OK)
            return GPUD_INVALID;
        found += next > at;
        at = next > at ? next : at + 1;
    } while (depth > 0);
    if (found != count)
        return error_set(err, GPUD_INVALID, "its shape has %zu elements, and its data %zu", count,
                         found);
    return GPUD_OK;
}

/* ---- Writing ---- */

static int write_float(char *out, gpud_dtype dtype, double value)
{
    if (!isfinite(value))
        return snprintf(out, MAX_ELEMENT_CHARS, "%s",
                        isnan(value) ? "NaN"
                        : value > 0  ? "Infinity"
                                     : "-Infinity");
    /* Readers take "-0" for an integer, and lose its sign. */
    if (value == 0)
        return snprintf(out, MAX_ELEMENT_CHARS, "%.1f", value);
    return snprintf(out, MAX_ELEMENT_CHARS, "%.*g", dtype == GPUD_FLOAT64 ? 17 : 9, value);
}

static int write_element(char *out, gpud_dtype dtype, const void *elements, size_t index)
{
    if (dtype_is_float(dtype))
        return write_float(out, dtype, element_get_float(dtype, elements, index));
    int64_t value = element_get_int(dtype, elements, index);
    if (dtype == GPUD_BOOL)
        return snprintf(out, MAX_ELEMENT_CHARS, "%s", value ? "true" : "false");
    if (dtype == GPUD_UINT64)
        return snprintf(out, MAX_ELEMENT_CHARS, "%" PRIu64, (uint64_t)value);
    return snprintf(out, MAX_ELEMENT_CHARS, "%" PRId64, value);
}

gpud_status array_write(struct blob *out, gpud_dtype dtype, const void *elements, size_t count,
                        gpud_error *err)
{
    gpud_status status = blob_append(out, "[", 1, err);
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        char text[1 + MAX_ELEMENT_CHARS] = ",";
        size_t commas = i > 0;
        int length = write_element(text + commas, dtype, elements, i);
        status = blob_append(out, text, commas + (size_t)length, err);
    }
    return status == GPUD_OK ? blob_append(out, "]", 1, err) : status;
}
