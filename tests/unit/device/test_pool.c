#include <stdlib.h>
#include <string.h>

#include "card.h"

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

static gpud_status take_tensor(struct card *card, size_t bytes, struct pool_block **out)
{
    return pool_alloc_tensor(&card->pool, bytes, out, NULL);
}

static void tensors_never_take_the_room_that_plans_need(void **state)
{
    struct card card;
    open_card(&card, 8 * GIB);
    struct pool_block *model = take(&card, GIB), *tensors[6], *refused;
    for (size_t i = 0; i < ARRAY_LEN(tensors); i++)
        assert_int_equal(take_tensor(&card, GIB, &tensors[i]), GPUD_OK);
    assert_int_equal(take_tensor(&card, 1, &refused), GPUD_BUSY);
    gpud_error err;
    assert_int_equal(pool_alloc_tensor(&card.pool, 6 * GIB + 1, &refused, &err), GPUD_NO_MEMORY);
    assert_non_null(strstr(err.message, "never fit in 6.0 GiB: of the limit of 8.0 GiB"));

    /* After a plan has used the reserve, the next tensor that is freed restores it. */
    struct pool_block *plan = take(&card, GIB);
    pool_free(&card.pool, tensors[0]);
    assert_int_equal(take_tensor(&card, GIB, &refused), GPUD_BUSY);
    pool_free(&card.pool, plan);
    assert_int_equal(take_tensor(&card, GIB, &tensors[0]), GPUD_OK);

    for (size_t i = 0; i < ARRAY_LEN(tensors); i++)
        pool_free(&card.pool, tensors[i]);
    pool_free(&card.pool, model);
    assert_int_equal(card.stats.tensor_limit_bytes, 7 * GIB);
    expect_all_returned(&card);
}

static void a_tensor_waits_for_a_full_card_only_if_others_can_be_freed(void **state)
{
    struct card card;
    open_card(&card, GIB);
    struct pool_block *held, *refused;
    assert_int_equal(take_tensor(&card, SLAB_BYTES, &held), GPUD_OK);
    card.largest_bytes = 0;
    assert_int_equal(take_tensor(&card, 2 * SLAB_BYTES, &refused), GPUD_BUSY);
    pool_free(&card.pool, held);
    assert_int_equal(take_tensor(&card, 2 * SLAB_BYTES, &refused), GPUD_NO_MEMORY);
    expect_all_returned(&card);
}

static void a_large_slab_is_used_whole_or_goes_back_with_age(void **state)
{
    struct card card;
    open_card(&card, 8 * GIB);
    pool_free(&card.pool, take(&card, GIB));
    struct pool_block *small = take(&card, MIB);
    pool_age(&card.pool);
    pool_free(&card.pool, take(&card, GIB - MIB));
    assert_int_equal(card.stats.device_allocations, 2);
    pool_age(&card.pool);
    assert_int_equal(card.stats.pool_reserved_bytes, GIB + SLAB_BYTES);
    pool_age(&card.pool);
    assert_int_equal(card.stats.pool_reserved_bytes, SLAB_BYTES);
    pool_free(&card.pool, small);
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
        cmocka_unit_test(tensors_never_take_the_room_that_plans_need),
        cmocka_unit_test(a_tensor_waits_for_a_full_card_only_if_others_can_be_freed),
        cmocka_unit_test(a_large_slab_is_used_whole_or_goes_back_with_age),
        cmocka_unit_test(live_blocks_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
