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

/* `out` has room for twice `*size`, which becomes the size of the result. */
static gpud_status convert_utf16(const char *bytes, size_t *size, char *out, gpud_error *err)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (converter == (iconv_t)-1)
        return error_set(err, GPUD_UNSUPPORTED, "this system cannot read UTF-16; save as UTF-8");
    char *from = (char *)bytes, *to = out;
    size_t left = *size, room = 2 * *size;
    size_t result = iconv(converter, &from, &left, &to, &room);
    iconv_close(converter);
    if (result == (size_t)-1)
        return error_set(err, GPUD_INVALID, "the UTF-16 text is broken at byte %zu", *size - left);
    *size = (size_t)(to - out);
    return GPUD_OK;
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
    bool wide = encoding_is_utf16(bytes, size);
    *text = malloc((wide ? 2 * size : size) + 1);
    if (!*text)
        return error_no_memory(err);
    gpud_status status = GPUD_OK;
    if (wide)
        status = convert_utf16(bytes, &size, *text, err);
    else
        memcpy(*text, bytes, size);
    if (status != GPUD_OK)
        return status;
    if (memchr(*text, '\0', size))
        return error_set(err, GPUD_INVALID,
                         "the content is not .npy, .npz, or JSON or CSV in UTF-8 or marked UTF-16");
    (*text)[size] = '\0';
    replace_in_place(*text);
    return GPUD_OK;
}
