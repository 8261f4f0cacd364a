#include <string.h>

#include "card.h"
#include "device/memory/alloc_queue.h"

#define LATE_NS (100 * NS_PER_S)

/* Tensors have room for 14 GiB, and a client's quota is 12. Requests are named by letters. */
static struct world {
    struct card card;
    struct alloc_queue queue;
    struct account accounts[3];
    struct alloc_request requests[26];
    char ended[64]; /* The granted requests, and in capitals the failed ones. */
    gpud_error error;
    uint64_t now_ns;
} w;

static int make_world(void **state)
{
    w = (struct world){0};
    open_card(&w.card, 16 * GIB);
    alloc_queue_init(&w.queue, &w.card.pool, 12 * GIB);
    return 0;
}

static int check_world(void **state)
{
    alloc_queue_dismiss_all(&w.queue, &w.error);
    for (size_t i = 0; i < ARRAY_LEN(w.requests); i++) {
        if (w.requests[i].block)
            alloc_queue_return(&w.queue, &w.requests[i], w.now_ns);
    }
    for (size_t i = 0; i < ARRAY_LEN(w.accounts); i++)
        assert_int_equal(w.accounts[i].held_bytes, 0);
    assert_int_equal(w.card.stats.tensor_bytes, 0);
    expect_all_returned(&w.card);
    return 0;
}

static void note_end(struct alloc_request *request, const gpud_error *err)
{
    w.ended[strlen(w.ended)] = (char)((err ? 'A' : 'a') + (request - w.requests));
    if (err)
        w.error = *err;
}

static void join_until(char name, int client, size_t gib, uint64_t deadline_ns)
{
    struct alloc_request *request = &w.requests[name - 'a'];
    *request = (struct alloc_request){&w.accounts[client], gib * GIB, deadline_ns, note_end};
    alloc_queue_join(&w.queue, request, w.now_ns);
}

static void join(char name, int client, size_t gib)
{
    join_until(name, client, gib, LATE_NS);
}

static void give_back(char name)
{
    alloc_queue_return(&w.queue, &w.requests[name - 'a'], w.now_ns);
}

/* Those that have ended since the last time, in order. */
static void expect_ended(const char *names)
{
    alloc_queue_serve(&w.queue, w.now_ns);
    assert_string_equal(w.ended, names);
    memset(w.ended, 0, sizeof w.ended);
}

static void expect_error(gpud_status status, const char *words)
{
    if (w.error.status != status || !strstr(w.error.message, words))
        fail_msg("%s: %s", status_name(w.error.status), w.error.message);
}

static void a_small_request_waits_behind_a_large_one_while_memory_is_being_freed(void **state)
{
    join('a', 0, 4);
    join('b', 0, 4);
    join('c', 0, 4);
    join('d', 1, 8);
    join('e', 2, 1);
    expect_ended("abc");
    w.now_ns += PATIENCE_NS - 1;
    give_back('a');
    expect_ended("");
    w.now_ns += PATIENCE_NS - 1;
    expect_ended("");
    give_back('b');
    expect_ended("de");
}

static void a_caller_that_holds_what_the_first_waits_for_gets_its_second_tensor(void **state)
{
    join('a', 0, 8);
    join('b', 1, 8);
    join('c', 0, 1);
    expect_ended("a");
    w.now_ns = w.queue.wake_ns;
    assert_int_equal(w.now_ns, PATIENCE_NS);
    expect_ended("c");
    give_back('c');
    join('d', 2, 1);
    expect_ended("d");
    give_back('a');
    expect_ended("b");
}

static void callers_that_wait_for_one_another_end_at_their_deadlines(void **state)
{
    join('a', 0, 7);
    join('b', 1, 7);
    join_until('c', 0, 5, 1000);
    join_until('d', 1, 5, 2000);
    w.now_ns = 999;
    expect_ended("ab");
    assert_int_equal(w.queue.wake_ns, 1000);
    w.now_ns = 1000;
    expect_ended("C");
    expect_error(GPUD_TIMEOUT, "5.0 GiB by the deadline: tensors hold 14.0 GiB of 14.0 GiB, 7.0");
    give_back('a');
    expect_ended("d");
}

static void a_request_over_its_quota_holds_up_only_its_own_client(void **state)
{
    join('a', 0, 10);
    join_until('b', 0, 3, NS_PER_S);
    join('c', 0, 1);
    join('d', 1, 2);
    expect_ended("ad");
    w.now_ns = PATIENCE_NS;
    expect_ended("c");
    w.now_ns = NS_PER_S;
    expect_ended("B");
    expect_error(GPUD_TIMEOUT, "this client holds 11.0 GiB, and its limit is 12.0 GiB");
}

static void a_request_that_cannot_or_will_not_wait_ends_at_once(void **state)
{
    join('a', 0, 13);
    expect_error(GPUD_NO_MEMORY, "13.0 GiB can never fit in a client's limit of 12.0 GiB");
    join_until('b', 0, 12, 0);
    join_until('c', 1, 3, 0);
    expect_error(GPUD_BUSY, "3.0 GiB now");
    expect_ended("AbC");
}

static void the_queue_moves_when_a_request_leaves_or_a_model_goes(void **state)
{
    struct pool_block *model;
    assert_int_equal(pool_alloc(&w.card.pool, 4 * GIB, &model, NULL), GPUD_OK);
    join('a', 0, 8);
    join('b', 1, 9);
    join('c', 2, 2);
    join('d', 2, 4);
    alloc_queue_dismiss(&w.queue, &w.requests[1], &w.error);
    expect_ended("aBc");
    pool_free(&w.card.pool, model);
    expect_ended("d");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_world, check_world)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_small_request_waits_behind_a_large_one_while_memory_is_being_freed),
        TEST(a_caller_that_holds_what_the_first_waits_for_gets_its_second_tensor),
        TEST(callers_that_wait_for_one_another_end_at_their_deadlines),
        TEST(a_request_over_its_quota_holds_up_only_its_own_client),
        TEST(a_request_that_cannot_or_will_not_wait_ends_at_once),
        TEST(the_queue_moves_when_a_request_leaves_or_a_model_goes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
