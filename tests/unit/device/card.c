#include "card.h"

static gpud_status allocate(struct backend *self, size_t bytes, void **memory, gpud_error *err)
{
    struct card *card = CONTAINER_OF(self, struct card, backend);
    if (bytes > card->largest_bytes)
        return error_set(err, GPUD_NO_MEMORY, "the card is full");
    *memory = (void *)card->next;
    card->next += bytes;
    card->slabs++;
    return GPUD_OK;
}

static void release(struct backend *self, void *memory)
{
    CONTAINER_OF(self, struct card, backend)->slabs--;
}

void open_card(struct card *card, size_t limit_bytes)
{
    static const struct backend_ops ops = {.allocate = allocate, .release = release};
    *card = (struct card){{&ops}, SIZE_MAX, (uintptr_t)1 << 60};
    pool_init(&card->pool, &card->backend, &card->stats, limit_bytes, limit_bytes / 8);
}

void expect_all_returned(struct card *card)
{
    pool_trim(&card->pool);
    assert_int_equal(card->stats.pool_used_bytes, 0);
    assert_int_equal(card->stats.pool_reserved_bytes, 0);
    assert_int_equal(card->slabs, 0);
}
