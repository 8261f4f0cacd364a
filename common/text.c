#include "common/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(struct text *t, size_t more)
{
    size_t needed = t->length + more + 1;
    if (needed <= t->capacity)
        return true;
    size_t capacity = max_size(2 * needed, 256);
    char *chars = realloc(t->chars, capacity);
    if (!chars)
        return false;
    t->chars = chars;
    t->capacity = capacity;
    return true;
}

void text_printf(struct text *t, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    if (t->failed || length < 0 || !reserve(t, (size_t)length)) {
        t->failed = true;
        return;
    }
    va_start(args, format);
    vsnprintf(t->chars + t->length, (size_t)length + 1, format, args);
    va_end(args);
    t->length += (size_t)length;
}

void text_free(struct text *t)
{
    free(t->chars);
    *t = (struct text){0};
}

/* 0 unless a character starts here. The forms leave out surrogates and overlong ones. */
static size_t character_bytes(const unsigned char *at)
{
    static const struct {
        unsigned char first_min, first_max, second_min, second_max, bytes;
    } forms[] = {
        {0xc2, 0xdf, 0x80, 0xbf, 2}, {0xe0, 0xe0, 0xa0, 0xbf, 3}, {0xe1, 0xec, 0x80, 0xbf, 3},
        {0xed, 0xed, 0x80, 0x9f, 3}, {0xee, 0xef, 0x80, 0xbf, 3}, {0xf0, 0xf0, 0x90, 0xbf, 4},
        {0xf1, 0xf3, 0x80, 0xbf, 4}, {0xf4, 0xf4, 0x80, 0x8f, 4},
    };
    if (at[0] < 0x80)
        return 1;
    for (size_t i = 0; i < ARRAY_LEN(forms); i++) {
        if (at[0] < forms[i].first_min || at[0] > forms[i].first_max ||
            at[1] < forms[i].second_min || at[1] > forms[i].second_max)
            continue;
        size_t bytes = 2;
        while (bytes < forms[i].bytes && (at[bytes] & 0xc0) == 0x80)
            bytes++;
        return bytes == forms[i].bytes ? bytes : 0;
    }
    return 0;
}

bool text_is_utf8(const char *text)
{
    for (size_t bytes; *text; text += bytes) {
        if ((bytes = character_bytes((const unsigned char *)text)) == 0)
            return false;
    }
    return true;
}

void text_mend_utf8(char *text)
{
    while (*text) {
        size_t bytes = character_bytes((const unsigned char *)text);
        if (bytes == 0)
            *text++ = '?';
        text += bytes;
    }
}

/* C0 and C1 controls and DEL, and the marks that reorder the text around them. */
static bool is_control(const unsigned char *at, size_t bytes)
{
    if (bytes == 1)
        return at[0] < ' ' || at[0] == 0x7f;
    if (bytes == 2)
        return at[0] == 0xc2 && at[1] < 0xa0;
    return at[0] == 0xe2 && ((at[1] == 0x80 && at[2] >= 0xa8 && at[2] <= 0xae) ||
                             (at[1] == 0x81 && at[2] >= 0xa6 && at[2] <= 0xa9));
}

void text_mend_for_terminal(char *text)
{
    text_mend_utf8(text);
    char *out = text;
    for (size_t bytes; *text; text += bytes) {
        bytes = character_bytes((const unsigned char *)text);
        if (is_control((const unsigned char *)text, bytes))
            *out++ = '?';
        else
            out = (char *)memmove(out, text, bytes) + bytes;
    }
    *out = '\0';
}

struct label bytes_label(size_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < ARRAY_LEN(units); unit++)
        amount /= 1024;
    struct label label;
    int decimals = unit > 0 && amount < 100 ? 1 : 0;
    snprintf(label.chars, sizeof label.chars, "%.*f %s", decimals, amount, units[unit]);
    return label;
}
