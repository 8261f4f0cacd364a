#include "ir/lifetimes.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

static void extend(struct lifetime *life, size_t first, size_t last)
{
    life->first = life->first ? min_size(life->first, first) : first;
    life->last = max_size(life->last, last);
}

void lifetimes_find(const struct step *steps, size_t count, bool regions_are_claimed,
                    struct lifetime *lives)
{
    int ids[MAX_STEP_BUFFERS];
    for (size_t at = 0, now = 1; at < count; at++) {
        now = steps[at].joins_previous ? now : at + 1;
        for (int i = step_buffers(&steps[at], ids); i-- > 0;)
            extend(&lives[ids[i]], now, now);
    }
    for (size_t head = 0; head < count; head++) {
        size_t first = head + 1, last = first + steps[head].body_count;
        for (size_t at = head; at < last && (regions_are_claimed || steps[head].kind == STEP_LOOP);
             at++) {
            for (int i = last > first ? step_buffers(&steps[at], ids) : 0; i-- > 0;) {
                if (lives[ids[i]].first <= first || lives[ids[i]].last > last)
                    extend(&lives[ids[i]], first, last);
            }
        }
    }
}

static int by_first_use(const void *a, const void *b)
{
    const struct lifetime *x = *(struct lifetime *const *)a, *y = *(struct lifetime *const *)b;
    if (x->first != y->first)
        return x->first < y->first ? -1 : 1;
    return (x > y) - (x < y);
}

size_t lifetimes_pack(struct lifetime *lives, size_t count)
{
    struct lifetime **order = calloc(2 * count + 1, sizeof(struct lifetime *));
    if (!order)
        return SIZE_MAX;
    struct lifetime **live = order + count; /* By rising offset. */
    size_t used = 0, live_count = 0, span = 0;
    for (size_t i = 0; i < count; i++) {
        if (lives[i].first && lives[i].bytes)
            order[used++] = &lives[i];
    }
    qsort((void *)order, used, sizeof(struct lifetime *), by_first_use);
    for (size_t i = 0; i < used; i++) {
        struct lifetime *life = order[i];
        size_t kept = 0, at = 0;
        for (size_t j = 0; j < live_count; j++) {
            if (live[j]->last >= life->first)
                live[kept++] = live[j];
        }
        for (life->offset = 0; at < kept && life->offset + life->bytes > live[at]->offset; at++)
            life->offset = live[at]->offset + live[at]->bytes;
        memmove((void *)(live + at + 1), (void *)(live + at),
                (kept - at) * sizeof(struct lifetime *));
        live[at] = life;
        live_count = kept + 1;
        span = max_size(span, life->offset + life->bytes);
    }
    free((void *)order);
    return span;
}
