/* json.h: helpers for building JSON. A target that includes it links jansson itself.
 *
 * Each returns a new value, or NULL if there is no memory. Jansson takes a NULL as a failure of the
 * whole, and frees the other parts.
 */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

/* Names and messages come from files, and need not be UTF-8. */
static inline json_t *text_of(const char *text)
{
    json_t *value = json_string(text);
    char *mended = value ? NULL : strdup(text);
    if (!mended)
        return value;
    text_mend_utf8(mended);
    value = json_string(mended);
    free(mended);
    return value;
}

static inline json_t *count_of(uint64_t count)
{
    return json_integer((json_int_t)count);
}

static inline json_t *append(json_t *array, json_t *value)
{
    if (json_array_append_new(array, value) == 0)
        return array;
    json_decref(array);
    return NULL;
}

static inline json_t *merge(json_t *object, json_t *more)
{
    if (json_object_update_new(object, more) == 0)
        return object;
    json_decref(object);
    return NULL;
}
