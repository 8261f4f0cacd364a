#include <stdlib.h>
#include <string.h>

#include "device/pool.h"
#include "tests/unit/unit.h"

/* Its addresses lead nowhere, so the pool would crash if it touched its memory. */
struct card {
    struct backend backend;
    size_t largest_bytes; /* That it can allocate at once. */
    uintptr_t next;
    int slabs;
    struct stats stats;
    struct pool pool;
};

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

static void open_card(struct card *card, size_t limit_bytes)
{
    static const struct backend_ops ops = {.allocate = allocate, .release = release};
    *card = (struct card){{&ops}, SIZE_MAX, (uintptr_t)1 << 60};
    pool_init(&card->pool, &card->backend, &card->stats, limit_bytes, limit_bytes / 8);
}

static void expect_all_returned(struct card *card)
{
    pool_trim(&card->pool);
    assert_int_equal(card->stats.pool_used_bytes, 0);
    assert_int_equal(card->stats.pool_reserved_bytes, 0);
    assert_int_equal(card->slabs, 0);
}

static struct pool_block *take(struct card *card, size_t bytes)
{
    struct pool_block *block = NULL;
    assert_int_equal(pool_alloc(&card->pool, bytes, &block, NULL), GPUD_OK);
    return block;
}

static void freed_neighbours_merge_and_are_used_again(void **state)
{
    struct card card;
    open_card(&card, GIB);
    struct pool_block *quarters[4];
    for (size_t i = 0; i < 4; i++)
        quarters[i] = take(&card, SLAB_BYTES / 4);
    void *start = quarters[0]->memory;
    pool_free(&card.pool, quarters[0]);
    pool_free(&card.pool, quarters[2]);
    pool_free(&card.pool, quarters[1]);
    struct pool_block *merged = take(&card, SLAB_BYTES / 4 * 3);
    assert_ptr_equal(merged->memory, start);
    assert_int_equal(card.stats.device_allocations, 1);

    pool_free(&card.pool, merged);
    pool_trim(&card.pool);
    assert_int_equal(card.stats.pool_reserved_bytes, SLAB_BYTES);
    pool_free(&card.pool, quarters[3]);
    expect_all_returned(&card);
}

static void the_limit_is_exact_and_a_refusal_gives_the_numbers(void **state)
{
    struct card card;
    open_card(&card, 40 * MIB);
    pool_free(&card.pool, take(&card, 1));
    struct pool_block *most = take(&card, 39 * MIB), *refused;

    const size_t too_much[] = {MIB + 1, 41 * MIB, SIZE_MAX};
    gpud_error err;
    for (size_t i = 0; i < ARRAY_LEN(too_much); i++) {
        assert_int_equal(pool_alloc(&card.pool, too_much[i], &refused, &err), GPUD_NO_MEMORY);
        assert_non_null(strstr(err.message, "39.0 MiB is in use, and the limit is 40.0 MiB"));
    }
    pool_free(&card.pool, take(&card, MIB));
    pool_free(&card.pool, most);
    expect_all_returned(&card);
}

static void a_nearly_full_card_still_gives_what_fits(void **state)
{
    struct card card;
    open_card(&card, GIB);
    card.largest_bytes = MIB;
    struct pool_block *refused;
    assert_int_equal(pool_alloc(&card.pool, MIB + 1, &refused, NULL), GPUD_NO_MEMORY);
    pool_free(&card.pool, take(&card, MIB));
    expect_all_returned(&card);
}

static void live_blocks_never_overlap(void **state)
{
    struct card card;
    open_card(&card, 64 * GIB);
    struct pool_block *live[64] = {0};
    unsigned seed = 1;
    for (int step = 0; step < 20000; step++) {
        size_t place = (size_t)rand_r(&seed) % ARRAY_LEN(live);
        size_t bytes = (size_t)rand_r(&seed) % ((size_t)1 << (rand_r(&seed) % 27));
        pool_free(&card.pool, live[place]);
        const struct pool_block *added = live[place] = take(&card, bytes);
        assert_true(added->bytes >= bytes && (uintptr_t)added->memory % ARENA_ALIGNMENT == 0);

        size_t used_bytes = 0;
        for (size_t i = 0; i < ARRAY_LEN(live); i++) {
            if (!live[i])
                continue;
            uintptr_t ours = (uintptr_t)added->memory, theirs = (uintptr_t)live[i]->memory;
            assert_true(i == place || ours + added->bytes <= theirs ||
                        theirs + live[i]->bytes <= ours);
            used_bytes += live[i]->bytes;
        }
        assert_int_equal(card.stats.pool_used_bytes, used_bytes);
    }
    for (size_t i = 0; i < ARRAY_LEN(live); i++)
        pool_free(&card.pool, live[i]);
    expect_all_returned(&card);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(freed_neighbours_merge_and_are_used_again),
        cmocka_unit_test(the_limit_is_exact_and_a_refusal_gives_the_numbers),
        cmocka_unit_test(a_nearly_full_card_still_gives_what_fits),
        cmocka_unit_test(live_blocks_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
