#include "common/suggest.h"

#include <ctype.h>
#include <string.h>

#include "common/macros.h"

#define MAX_COMPARED 64

static size_t edit_distance(const char *a, const char *b)
{
    size_t a_length = strnlen(a, MAX_COMPARED), b_length = strnlen(b, MAX_COMPARED);
    size_t row[MAX_COMPARED + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b_length; j++) {
            size_t replace =
                diagonal + (tolower((unsigned char)a[i]) != tolower((unsigned char)b[j]));
            diagonal = row[j + 1];
            row[j + 1] = min_size(replace, min_size(row[j], row[j + 1]) + 1);
        }
    }
    return row[b_length];
}

void suggestion_offer(struct suggestion *s, const char *name)
{
    size_t distance = edit_distance(s->typed, name);
    if (!s->best || distance < s->distance) {
        s->best = name;
        s->distance = distance;
    }
}

bool suggestion_is_close(const struct suggestion *s)
{
    return s->best && s->distance <= max_size(2, strnlen(s->typed, MAX_COMPARED) / 3);
}
