#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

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
