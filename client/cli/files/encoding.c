#include "cli/files/encoding.h"

#include <iconv.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *from;
    char to; /* 0: nothing. */
} replacements[] = {
    {"\r\n", '\n'},  {"\r", '\n'},    {"\ufeff", 0}, {"\u200b", 0},
    {"\u00a0", ' '}, {"\u2212", '-'}, {"\x1a", 0}, /* The end of a DOS file. */
};

bool encoding_is_utf16(const char *bytes, size_t size)
{
    return size >= 2 && (memcmp(bytes, "\xff\xfe", 2) == 0 || memcmp(bytes, "\xfe\xff", 2) == 0);
}

/* Advances `*offset`, though not past a character that the block's end cuts. */
static gpud_status convert_block(iconv_t converter, const struct store *wide, size_t *offset,
                                 struct store *narrow, gpud_error *err)
{
    char in[32 * KIB], out[2 * sizeof in], *from = in, *to = out;
    size_t left = min_size(sizeof in, wide->bytes - *offset), room = sizeof out;
    gpud_status status = store_read(wide, *offset, in, left, err);
    if (status != GPUD_OK)
        return status;
    iconv(converter, &from, &left, &to, &room);
    if (from == in)
        return error_set(err, GPUD_INVALID, "the UTF-16 text is broken at byte %zu", *offset);
    *offset += (size_t)(from - in);
    return store_write(narrow, narrow->bytes, out, (size_t)(to - out), err);
}

gpud_status encoding_from_utf16(struct store *store, gpud_error *err)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return error_set(err, GPUD_UNSUPPORTED, "this system cannot read UTF-16; save as UTF-8");
    struct store narrow = {0};
    gpud_status status = GPUD_OK;
    for (size_t offset = 0; status == GPUD_OK && offset < store->bytes;)
        status = convert_block(converter, store, &offset, &narrow, err);
    iconv_close(converter);
    store_close(store);
    *store = narrow;
    return status;
}

static void replace_in_place(char *text)
{
    char *out = text;
    while (*text) {
        char c = *text;
        size_t length = 1;
        for (size_t i = 0; i < ARRAY_LEN(replacements); i++) {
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

gpud_status encoding_to_plain_text(const char *bytes, size_t size, char **text, gpud_error *err)
{
    if (!(*text = malloc(size + 1)))
        return error_no_memory(err);
    memcpy(*text, bytes, size);
    if (memchr(*text, '\0', size))
        return error_set(err, GPUD_INVALID,
                         "the content is not .npy, .npz, or JSON or CSV in UTF-8 or marked UTF-16");
    (*text)[size] = '\0';
    replace_in_place(*text);
    return GPUD_OK;
}
