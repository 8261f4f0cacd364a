#include "server/budget.h"

#include "common/text.h"

gpud_status budget_take(struct budget *budget, size_t from_bytes, size_t to_bytes, gpud_error *err)
{
    size_t bytes = to_bytes - from_bytes;
    for (struct budget *level = budget; level; level = level->parent) {
        size_t limit = level->limit_bytes + (to_bytes <= SMALL_BYTES ? level->limit_bytes / 4 : 0);
        size_t before = atomic_fetch_add(&level->used_bytes, bytes);
        if (before + bytes <= limit)
            continue;
        for (struct budget *charged = budget; charged != level->parent; charged = charged->parent)
            charged->used_bytes -= bytes;
        return error_set(err, GPUD_BUSY, "the requests of %s hold %s, and %s more is over %s",
                         level->user, bytes_label(before).chars, bytes_label(bytes).chars,
                         bytes_label(limit).chars);
    }
    return GPUD_OK;
}

void budget_give(struct budget *budget, size_t bytes)
{
    for (; budget; budget = budget->parent)
        budget->used_bytes -= bytes;
}
