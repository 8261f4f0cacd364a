/* text_format.h: reads protobuf's text format, which protobuf-c lacks, as a tree that remembers
 * each field's line.
 *
 * Thread: any. Ownership: the tree lies in the region that it was parsed into.
 */
#pragma once

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

#include "common/error.h"
#include "common/region.h"

/* A repeated field is one of these for each value. */
struct text_field {
    const ProtobufCFieldDescriptor *type; /* NULL for the root. */
    int line;
    const char *text; /* A string, which is UTF-8, or the name of an enum's value. */
    int64_t integer;  /* Also a bool or an enum. A uint64 saturates. */
    double real;
    struct text_field *children, *next;
};

/* A message of the type called Opaque may hold anything, and gets no children. A failure's message
 * starts with "line N". */
gpud_status text_format_parse(const char *text, size_t bytes,
                              const ProtobufCMessageDescriptor *type, struct region *memory,
                              const struct text_field **out, gpud_error *err);

/* These accept a NULL message, and give NULL, 0 or "" for a field that is not there. */
const struct text_field *field_get(const struct text_field *message, const char *name);
int64_t field_integer(const struct text_field *message, const char *name);
const char *field_text(const struct text_field *message, const char *name);
size_t field_count(const struct text_field *message, const char *name);

/* The next value of a repeated field, or NULL. */
const struct text_field *field_next(const struct text_field *field);

#define FIELD_EACH(field, message, name)                                       \
    for (const struct text_field *(field) = field_get(message, name); (field); \
         (field) = field_next(field))

/* The last value of a repeated message whose field `key` has this text, or NULL. */
const struct text_field *field_find(const struct text_field *message, const char *name,
                                    const char *key, const char *text);

bool message_is_opaque(const ProtobufCMessageDescriptor *type);

/* Is it a list of entries with a key and a value? */
bool field_is_map(const ProtobufCFieldDescriptor *type);

/* Protobuf's JSON, with defaults written out and all integers as numbers. NULL if out of memory. */
json_t *text_format_to_json(const struct text_field *message,
                            const ProtobufCMessageDescriptor *type);
