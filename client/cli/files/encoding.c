#include "cli/files/encoding.h"

#include <stdlib.h>
#include <string.h>

#include "common/utf16.h"

/* A table of these ends with a `from` that is NULL. */
struct replacement {
    const char *from;
    char to; /* 0: nothing. */
};

/* The last is the end of a DOS file. */
static const struct replacement line_marks[] = {
    {"\r\n", '\n'}, {"\r", '\n'}, {"\ufeff", 0}, {"\x1a", 0}, {NULL}};

static const struct replacement typography[] = {
    {"\u200b", 0}, {"\u00a0", ' '}, {"\u2212", '-'}, {NULL}};

/* Advances `*offset`, though not past a character that the block's end cuts. */
static gpud_status convert_block(const char *mark, const struct store *wide, size_t *offset,
                                 struct store *narrow, gpud_error *err)
{
    char in[32 * KIB], out[UTF8_ROOM(sizeof in)];
    size_t in_bytes = min_size(sizeof in, wide->bytes - *offset), out_bytes = 0;
    gpud_status status = store_read(wide, *offset, in, in_bytes, err);
    if (status == GPUD_OK)
        status = utf16_convert(mark, in, &in_bytes, out, &out_bytes, err);
    if (status != GPUD_OK)
        return status;
    if (in_bytes == 0)
        return error_set(err, GPUD_INVALID, "the UTF-16 text is broken at byte %zu", *offset);
    *offset += in_bytes;
    return store_write(narrow, narrow->bytes, out, out_bytes, err);
}

gpud_status encoding_from_utf16(struct store *store, gpud_error *err)
{
    char mark[UTF16_MARK_BYTES];
    struct store narrow = {0};
    gpud_status status = store_read(store, 0, mark, sizeof mark, err);
    for (size_t offset = sizeof mark; status == GPUD_OK && offset < store->bytes;)
        status = convert_block(mark, store, &offset, &narrow, err);
    store_close(store);
    *store = narrow;
    return status;
}

static void replace_in_place(char *text, const struct replacement *replacements)
{
    char *out = text;
    while (*text) {
        char c = *text;
        size_t length = 1;
        for (size_t i = 0; replacements[i].from; i++) {
            const char *from = replacements[i].from;
            if (c == *from && strncmp(text, from, strlen(from)) == 0) {
                c = replacements[i].to;
                length = strlen(from);
                break;
            }
        }
        text += length;
        if (c)
            *out++ = c;
    }
    *out = '\0';
}

void encoding_replace_typography(char *text)
{
    replace_in_place(text, typography);
}

gpud_status encoding_to_plain_text(const char *bytes, size_t size, char **text, gpud_error *err)
{
    if (!(*text = malloc(size + 1)))
        return error_no_memory(err);
    memcpy(*text, bytes, size);
    if (memchr(*text, '\0', size))
        return error_set(err, GPUD_INVALID,
                         "the content is not .npy, .npz, or JSON or CSV in UTF-8 or marked UTF-16");
    (*text)[size] = '\0';
    replace_in_place(*text, line_marks);
    return GPUD_OK;
}
