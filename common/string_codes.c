#include "common/string_codes.h"

#include <stdlib.h>
#include <string.h>

#include "common/error.h"

#define CODE_BITS 52
#define FNV_OFFSET UINT64_C(0xcbf29ce484222325)
#define FNV_PRIME UINT64_C(0x100000001b3)

int64_t string_code(const char *text, size_t bytes)
{
    uint64_t hash = FNV_OFFSET;
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ (unsigned char)text[i]) * FNV_PRIME;
    return (int64_t)((hash ^ hash >> CODE_BITS) & ((UINT64_C(1) << CODE_BITS) - 1));
}

static int compare_codes(const void *a, const void *b)
{
    int64_t x = ((const struct coded_string *)a)->code, y = ((const struct coded_string *)b)->code;
    return (x > y) - (x < y);
}

gpud_status string_table_init(struct string_table *table, const char *const *strings, size_t count,
                              struct region *memory, gpud_error *err)
{
    struct coded_string *items = region_alloc(memory, count, sizeof *items);
    if (!items)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++)
        items[i] = (struct coded_string){string_code(strings[i], strlen(strings[i])), strings[i]};
    qsort(items, count, sizeof *items, compare_codes);
    for (size_t i = 1; i < count; i++) {
        if (items[i].code == items[i - 1].code)
            return error_set(err, GPUD_UNSUPPORTED,
                             "the strings '%.200s' and '%.200s' have one code", items[i - 1].text,
                             items[i].text);
    }
    *table = (struct string_table){count, strings, items};
    return GPUD_OK;
}

const char *string_table_find(const struct string_table *table, int64_t code)
{
    const struct coded_string key = {code};
    const struct coded_string *found =
        table->count ? bsearch(&key, table->items, table->count, sizeof key, compare_codes) : NULL;
    return found ? found->text : NULL;
}
