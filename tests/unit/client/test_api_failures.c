#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "calls.h"
#include "proto/lane.h"

#define SLOTS (MAX_LANES * LANE_SLOTS)

static gpud_queue *open_queue(void)
{
    gpud_queue *queue;
    assert_int_equal(gpud_queue_open(client, &queue, NULL), GPUD_OK);
    return queue;
}

static gpud_status collect(gpud_queue *queue)
{
    void *tag;
    gpud_status status = gpud_collect(queue, PATIENCE_US, &tag, NULL);
    assert_true(tag && (status != GPUD_OK || sum_is_right(tag)));
    return status;
}

static void calls_to_a_frozen_daemon_end_by_their_deadlines(void **state)
{
    assert_true(call_is_right(1, 0));
    gpud_queue *queue = open_queue();
    struct sum small, large, patient;
    sum_init(&patient, 1, 3, NULL);
    sum_init(&small, 1, 1, NULL);
    sum_init(&large, 100000, 2, NULL);
    own_daemon_freeze(&gpud);
    assert_int_equal(sum_submit(&patient, queue, 0), GPUD_OK);
    /* More calls than a lane has slots, so that asking for another lane times out too. */
    for (int i = 0; i < LANE_SLOTS + 4; i++) {
        gpud_status status = i % 2 ? sum_infer(&small, 1000) : sum_submit(&small, queue, 1000);
        assert_int_equal(status == GPUD_OK ? collect(queue) : status, GPUD_TIMEOUT);
    }
    assert_int_equal(sum_infer(&large, 1000), GPUD_TIMEOUT);
    kill(gpud.pid, SIGCONT);

    /* A frame that was left half sent must not break the connection for later calls. */
    assert_int_equal(collect(queue), GPUD_OK);
    assert_int_equal(sum_infer(&large, 0), GPUD_OK);
    assert_true(sum_is_right(&large) && call_is_right(1, 3));
    assert_true(((float *)small.output.data)[0] == -1); /* No late answer reached it. */
    sum_free(&patient);
    sum_free(&small);
    sum_free(&large);
}

static void closing_a_queue_gives_up_its_calls(void **state)
{
    assert_true(call_is_right(1, 0));
    struct sum s;
    sum_init(&s, 1, 1, NULL);
    own_daemon_freeze(&gpud);
    gpud_queue *queue = open_queue();
    for (int i = 0; i < LANE_SLOTS; i++)
        assert_int_equal(sum_submit(&s, queue, 0), GPUD_OK);
    gpud_queue_close(queue);
    sum_free(&s);
    kill(gpud.pid, SIGCONT);
    assert_true(call_is_right(1, 2));
}

static void a_client_with_too_many_open_calls_is_told_so(void **state)
{
    struct sum s;
    sum_init(&s, 1, 1, NULL);
    gpud_queue *queue = open_queue();
    for (int i = 0; i < SLOTS; i++)
        assert_int_equal(sum_submit(&s, queue, 0), GPUD_OK);
    assert_int_equal(sum_submit(&s, queue, 0), GPUD_BUSY);
    assert_int_equal(sum_infer(&s, 0), GPUD_BUSY);
    for (int i = 0; i < SLOTS; i++)
        assert_int_equal(collect(queue), GPUD_OK);
    assert_int_equal(sum_infer(&s, 0), GPUD_OK);
    sum_free(&s);
}

static atomic_int right_calls;

static atomic_bool enough;

/* Returns NULL unless a call went wrong. */
static void *call_until_enough(void *argument)
{
    struct sum s;
    sum_init(&s, (int64_t)(size_t)argument % 3 * 500 + 1, (int)(size_t)argument, NULL);
    bool right = true;
    for (; right && !enough; right_calls++)
        right = sum_infer(&s, 0) == GPUD_OK && sum_is_right(&s);
    sum_free(&s);
    return right ? NULL : &enough;
}

static void await_calls(void)
{
    for (right_calls = 0; right_calls < 200;)
        sched_yield();
}

/* If another daemon serves, the calls must go on while this one is away. */
static void replace_daemon_under_load(int signal, bool another_serves)
{
    pthread_t threads[16];
    enough = false;
    for (size_t i = 0; i < ARRAY_LEN(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, call_until_enough, (void *)i), 0);
    await_calls();
    own_daemon_end(&gpud, signal);
    if (another_serves)
        await_calls();
    own_daemon_start(&gpud);
    await_calls();
    enough = true;
    for (size_t i = 0; i < ARRAY_LEN(threads); i++) {
        void *wrong;
        pthread_join(threads[i], &wrong);
        assert_null(wrong);
    }
}

static int count_descriptors(void)
{
    int count = 0;
    DIR *listing = opendir("/proc/self/fd");
    while (listing && readdir(listing))
        count++;
    assert_true(listing && closedir(listing) == 0);
    return count;
}

static void a_client_outlives_its_daemons(void **state)
{
    void *buffer;
    assert_int_equal(gpud_buffer_alloc(client, 3 * ROW_BYTES, &buffer, NULL), GPUD_OK);
    int descriptors = count_descriptors();
    for (int round = 0; round < 4; round++) {
        replace_daemon_under_load(round % 2 ? SIGKILL : SIGTERM, false);
        struct sum s;
        sum_init(&s, 1, round, buffer);
        own_daemon_end(&gpud, SIGTERM);
        while (sum_infer(&s, 10000) != GPUD_UNAVAILABLE ||
               !strstr(s.err.message, "no daemon answers"))
            sched_yield();
        assert_non_null(strstr(s.err.message, "start one with: gpud --models DIR"));
        own_daemon_start(&gpud);
        assert_true(sum_infer(&s, 0) == GPUD_OK && sum_is_right(&s));
    }
    assert_int_equal(count_descriptors(), descriptors);
}

static void a_list_of_daemons_outlives_any_one(void **state)
{
    struct own_daemon other = {0};
    char list[128];
    own_daemon_start(&other);
    snprintf(list, sizeof list, "%s,%s", gpud.socket, other.tcp);
    gpud_close(client);
    assert_int_equal(gpud_connect(list, NULL, &client, NULL), GPUD_OK);
    assert_int_equal(gpud_model_open(client, "net", NULL, &net, NULL), GPUD_OK);
    for (int round = 0; round < 4; round++)
        replace_daemon_under_load(round % 2 ? SIGKILL : SIGTERM, true);
    own_daemon_end(&other, SIGTERM);
    own_daemon_remove(&other);
    assert_true(call_is_right(1, 0));
}

static void queued_calls_go_to_the_next_daemon_unless_cancelled(void **state)
{
    assert_true(call_is_right(1, 0));
    struct sum sums[4];
    gpud_queue *queue = open_queue();
    own_daemon_freeze(&gpud);
    for (int i = 0; i < 4; i++) {
        if (i == 3)
            own_daemon_end(&gpud, SIGKILL);
        sum_init(&sums[i], 1, i, NULL);
        assert_int_equal(sum_submit(&sums[i], queue, 0), GPUD_OK);
    }
    assert_int_equal(gpud_cancel(queue, &sums[1], NULL), GPUD_OK);
    assert_int_equal(collect(queue), GPUD_CANCELLED);
    own_daemon_start(&gpud);
    for (int i = 0; i < 3; i++)
        assert_int_equal(collect(queue), GPUD_OK);
    for (int i = 0; i < 4; i++)
        sum_free(&sums[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_EVERY_TRANSPORT(calls_to_a_frozen_daemon_end_by_their_deadlines),
        ON_EVERY_TRANSPORT(closing_a_queue_gives_up_its_calls),
        ON(lanes, a_client_with_too_many_open_calls_is_told_so),
        ON_EVERY_TRANSPORT(a_client_outlives_its_daemons),
        ON(lanes, a_list_of_daemons_outlives_any_one),
        ON_EVERY_TRANSPORT(queued_calls_go_to_the_next_daemon_unless_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
