#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "device/scheduling/scheduler.h"
#include "tests/unit/unit.h"

#define MAX_UNITS 8

#define STREAMS 4

struct world {
    struct scheduler scheduler;
    struct usage models[2];
    struct plan_queues plans[3]; /* The first two are of one model. */
    uint64_t now_ns;
    struct scheduler_client clients[3];
    struct job jobs[2000];
    size_t job_count;
    struct batch batch;
    struct list expired;
};

enum {
    P,
    Q,     /* Of the other model. */
    S,     /* Its jobs run alone. */
    OTHER, /* Another plan of P's model. */
    HIGH,
    LOW,
    QUEUES,
};

static struct queue *queue_of(struct world *w, int name)
{
    int priority = name == HIGH ? GPUD_PRIORITY_HIGH : name == LOW ? GPUD_PRIORITY_LOW : 0;
    return plan_queue(&w->plans[name == Q ? 2 : name == OTHER], priority, name == S);
}

static int make_world(void **state)
{
    struct world *w = *state = calloc(1, sizeof *w);
    if (!w)
        return -1;
    scheduler_init(&w->scheduler, 2, STREAMS);
    for (size_t i = 0; i < ARRAY_LEN(w->plans); i++)
        plan_queues_init(&w->plans[i], MAX_UNITS, &w->models[i / 2]);
    list_init(&w->expired);
    return 0;
}

static int free_world(void **state)
{
    struct world *w = *state;
    for (size_t i = 0; i < w->job_count; i++)
        scheduler_withdraw(&w->jobs[i]);
    for (size_t i = 0; i < ARRAY_LEN(w->clients); i++)
        scheduler_client_free(&w->clients[i]);
    free(w);
    return 0;
}

/* Jobs are named a, b, c and so on, in the order of their adding. */
static struct job *add(struct world *w, int queue, int client, int64_t units)
{
    struct job *job = &w->jobs[w->job_count++];
    *job = (struct job){units, NEVER};
    assert_true(
        scheduler_add(&w->scheduler, queue_of(w, queue), &w->clients[client], job, w->now_ns));
    return job;
}

/* Such as "a0+2 b0+1": each piece's job, first unit and count. Empty if no batch is due. */
static void expect_start(struct world *w, uint64_t now_ns, const char *expected)
{
    char text[256] = "";
    bool due = scheduler_take(&w->scheduler, now_ns, &w->batch, &w->expired);
    for (size_t i = 0; due && i < w->batch.piece_count; i++) {
        const struct piece *piece = &w->batch.pieces[i];
        sprintf(text + strlen(text), "%s%c%d+%d", i ? " " : "", (int)('a' + (piece->job - w->jobs)),
                (int)piece->first, (int)piece->count);
    }
    assert_string_equal(text, expected);
}

static void expect_run(struct world *w, const char *expected)
{
    expect_start(w, 0, expected);
    scheduler_done(&w->scheduler, &w->batch, 0);
}

static void a_lone_job_leaves_at_once_and_waiting_ones_leave_together(void **state)
{
    struct world *w = *state;
    expect_start(w, 0, "");
    struct job *lone = add(w, P, 0, 1);
    expect_start(w, 0, "a0+1");
    assert_false(job_is_over(lone));
    scheduler_done(&w->scheduler, &w->batch, 0);
    assert_true(job_is_over(lone));

    for (int units = 2; units <= 5; units++)
        add(w, P, 0, units);
    expect_run(w, "b0+2 c0+3");
    expect_run(w, "d0+4");
    expect_run(w, "e0+5");
}

static void an_ample_batch_stops_at_a_power_of_two(void **state)
{
    static const struct {
        int64_t ample_units, jobs[3];
        const char *first, *second;
    } cases[] = {
        {4, {2, 2, 1}, "a0+2 b0+2", "c0+1"},
        {4, {2, 2, 3}, "a0+2 b0+2 c0+3"}, /* It is nearly full. */
        {4, {1, 1, 1}, "a0+1 b0+1 c0+1"},
        {4, {5, 1}, "a0+5", "b0+1"}, /* A job is never split. */
        {4, {4, 4, 4}, "a0+4 b0+4", "c0+4"},
        {5, {2, 2, 1}, "a0+2 b0+2 c0+1"},
        {0, {2, 2, 1}, "a0+2 b0+2 c0+1"},
    };
    struct world *w = *state;
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        w->job_count = 0;
        queue_of(w, P)->ample_units = cases[i].ample_units;
        for (size_t j = 0; j < ARRAY_LEN(cases[i].jobs) && cases[i].jobs[j]; j++)
            add(w, P, 0, cases[i].jobs[j]);
        expect_run(w, cases[i].first);
        if (cases[i].second)
            expect_run(w, cases[i].second);
    }
    w->job_count = 0;
    queue_of(w, P)->ample_units = 4;
    plan_queues_delay(&w->plans[0], 10);
    add(w, P, 0, 4);
    add(w, P, 0, 1);
    expect_start(w, 10, "a0+4 b0+1");
}

static void a_busy_queue_starts_one_more_batch_if_it_is_ample(void **state)
{
    struct world *w = *state;
    queue_of(w, P)->ample_units = 4;
    add(w, P, 0, 1);
    expect_start(w, 0, "a0+1");
    add(w, P, 0, 1);
    expect_start(w, 0, "b0+1");
    add(w, P, 0, 3);
    expect_start(w, 0, "");
    add(w, P, 0, 1);
    expect_start(w, 0, "c0+3 d0+1");
    add(w, P, 0, 4);
    expect_start(w, 0, "");
}

static void clients_and_queues_take_turns(void **state)
{
    struct world *w = *state;
    for (int i = 0; i < 5; i++)
        add(w, P, 0, 2);
    add(w, P, 1, 2);
    add(w, Q, 0, 1);
    expect_run(w, "a0+2 f0+2 b0+2 c0+2");
    expect_run(w, "g0+1");
    expect_run(w, "d0+2 e0+2");
}

static void small_jobs_get_in_between_the_parts_of_a_large_one(void **state)
{
    struct world *w = *state;
    add(w, S, 0, 3 * MAX_UNITS + 1);
    expect_run(w, "a0+8");
    add(w, P, 0, 1);
    add(w, S, 0, 2);
    expect_run(w, "a8+8");
    expect_run(w, "b0+1");
    expect_run(w, "c0+2");
    expect_run(w, "a16+8");
    expect_run(w, "a24+1");
    expect_start(w, 0, "");
}

static void a_busy_queue_starts_only_full_batches(void **state)
{
    struct world *w = *state;
    add(w, P, 0, 1);
    expect_start(w, 0, "a0+1");
    add(w, P, 0, 1);
    expect_start(w, 0, "b0+1");
    add(w, P, 0, 7);
    expect_start(w, 0, "");
    add(w, Q, 0, 1);
    expect_start(w, 0, "d0+1");
    add(w, P, 0, 1);
    expect_start(w, 0, "c0+7 e0+1");

    add(w, S, 0, 3 * MAX_UNITS - 1);
    expect_start(w, 0, "f0+8");
    expect_start(w, 0, "f8+8");
    expect_start(w, 0, "f16+7");
}

static void small_queues_of_a_group_share_a_batch_and_its_cost(void **state)
{
    struct world *w = *state;
    struct queue_group group = {.small_units = 3};
    plan_queues_group(&w->plans[0], &group);
    plan_queues_group(&w->plans[2], &group);
    add(w, P, 0, 1);
    add(w, Q, 0, 1);
    expect_run(w, "a0+1"); /* The group is not ready. */
    expect_run(w, "b0+1");

    group.max_units = 5;
    add(w, P, 0, 1);
    add(w, OTHER, 0, 1);
    add(w, LOW, 0, 1);
    add(w, S, 0, 1);
    add(w, Q, 1, 2);
    add(w, Q, 2, 1);
    expect_start(w, 0, "c0+1 g0+2 h0+1");
    scheduler_done(&w->scheduler, &w->batch, 400);
    assert_int_equal(w->models[0].recent_ns, 100);
    assert_int_equal(w->models[1].recent_ns, 300);
    expect_run(w, "d0+1");
    expect_run(w, "f0+1");
    expect_run(w, "e0+1");

    add(w, P, 0, 3); /* These do not fit together. */
    add(w, Q, 0, 3);
    expect_run(w, "i0+3");
    expect_run(w, "j0+3");
    add(w, P, 0, 1); /* The second is not small. */
    add(w, Q, 0, 4);
    expect_run(w, "k0+1");
    expect_run(w, "l0+4");

    plan_queues_delay(&w->plans[2], 1000);
    add(w, P, 0, 1);
    add(w, Q, 0, 1);
    expect_run(w, "m0+1");
    expect_start(w, 1000, "n0+1");
    scheduler_done(&w->scheduler, &w->batch, 1000);
    assert_int_equal(group.running_batches[1], 0);
}

static void an_expired_job_never_launches(void **state)
{
    struct world *w = *state;
    add(w, S, 0, 2 * MAX_UNITS)->deadline_ns = 100;
    expect_start(w, 99, "a0+8");
    w->now_ns = 99;
    add(w, P, 0, 1)->deadline_ns = 100;
    add(w, P, 0, 1)->deadline_ns = 101;
    expect_start(w, 100, "c0+1");
    assert_ptr_equal(list_pop(&w->expired), &w->jobs[0].in_flow);
    assert_ptr_equal(list_pop(&w->expired), &w->jobs[1].in_flow);
    assert_false(job_is_over(&w->jobs[0]));
    assert_true(job_is_over(&w->jobs[1]));
    expect_start(w, 100, "");
}

static void a_client_of_small_jobs_gets_as_many_units_as_one_of_large_jobs(void **state)
{
    struct world *w = *state;
    add(w, P, 0, 4);
    add(w, P, 0, 4);
    for (int i = 0; i < 8; i++)
        add(w, P, 1, 1);
    expect_run(w, "a0+4 c0+1 d0+1 e0+1 f0+1");
    expect_run(w, "b0+4 g0+1 h0+1 i0+1 j0+1");
}

static void a_higher_priority_goes_first_and_starves_nobody(void **state)
{
    struct world *w = *state;
    add(w, LOW, 0, 1);
    add(w, P, 0, 1);
    add(w, HIGH, 1, 1);
    expect_run(w, "c0+1");
    expect_run(w, "b0+1");
    expect_run(w, "a0+1");

    static const int queues[] = {HIGH, P, LOW};
    int batches[PRIORITY_COUNT] = {0};
    for (int i = 0; i < 3 * 320; i++)
        add(w, queues[i % 3], 0, MAX_UNITS);
    for (int i = 0; i < 320; i++) {
        assert_true(scheduler_take(&w->scheduler, 0, &w->batch, &w->expired));
        batches[w->batch.shares[0].queue->level]++;
        scheduler_done(&w->scheduler, &w->batch, 0);
    }
    assert_in_range(batches[1], 19, 21);
    assert_in_range(batches[2], 19, 21);
}

/* A client that always has a full batch waiting in a queue. */
struct demand {
    int queue, client;
    uint64_t batch_ms;
    int least_percent; /* Of the device's time. */
};

static void expect_shares(struct world *w, const char *name, const struct demand *demands)
{
    uint64_t had_ms[4] = {0}, all_ms = 0;
    size_t count = 0;
    for (w->job_count = 0; demands[count].batch_ms; count++)
        add(w, demands[count].queue, demands[count].client, MAX_UNITS);
    while (all_ms < 20000) {
        assert_true(scheduler_take(&w->scheduler, w->now_ns, &w->batch, &w->expired));
        size_t i = w->job_count = (size_t)(w->batch.pieces[0].job - w->jobs);
        had_ms[i] += demands[i].batch_ms;
        all_ms += demands[i].batch_ms;
        w->now_ns += demands[i].batch_ms * NS_PER_MS;
        scheduler_done(&w->scheduler, &w->batch, w->now_ns);
        add(w, demands[i].queue, demands[i].client, MAX_UNITS);
    }
    for (size_t i = 0; i < count; i++) {
        scheduler_withdraw(&w->jobs[i]);
        if (100 * had_ms[i] < (uint64_t)demands[i].least_percent * all_ms)
            fail_msg("%s: demand %zu had %d of %d ms", name, i, (int)had_ms[i], (int)all_ms);
    }
}

static void clients_and_models_share_the_devices_time(void **state)
{
    static const struct {
        const char *name;
        struct demand demands[4];
    } cases[] = {
        {"slow and quick models", {{P, 0, 20, 45}, {Q, 1, 1, 45}}},
        {"one client's two models", {{P, 0, 10, 45}, {Q, 0, 1, 45}}},
        {"two plans against one", {{P, 0, 1, 22}, {OTHER, 0, 1, 22}, {Q, 1, 1, 47}}},
        {"two clients of a model", {{S, 0, 10, 45}, {P, 1, 1, 45}}},
        {"a busy client of a busy model", {{P, 0, 1, 1}, {Q, 0, 1, 30}, {OTHER, 1, 1, 30}}},
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        expect_shares(*state, cases[i].name, cases[i].demands);
}

static void a_large_job_leaves_a_stream_clear_only_while_small_ones_come(void **state)
{
    struct world *w = *state;
    add(w, S, 0, 100 * MAX_UNITS);
    for (int i = 0; i < STREAMS; i++)
        assert_true(scheduler_take(&w->scheduler, 0, &w->batch, &w->expired));
    add(w, P, 1, 1);
    scheduler_done(&w->scheduler, &w->batch, 100);
    expect_start(w, 100, "b0+1");
    scheduler_done(&w->scheduler, &w->batch, 110);
    expect_start(w, 110, "");
    add(w, P, 1, 1);
    expect_start(w, 200, "c0+1");
    scheduler_done(&w->scheduler, &w->batch, 210);
    expect_start(w, 199 + CLEAR_STREAM_NS, "");
    expect_start(w, 200 + CLEAR_STREAM_NS, "a32+8");
}

static unsigned draw(unsigned *seed, unsigned bound)
{
    return (unsigned)rand_r(seed) % bound;
}

static void every_unit_runs_once_whatever_the_order_of_events(void **state)
{
    static struct batch streams[4];
    static int64_t ran[2000];
    static bool dropped[2000];
    struct world *w = *state;
    bool running[4] = {false};
    unsigned seed = 1;
    for (uint64_t now_ns = 0; now_ns < 60000; now_ns++) {
        unsigned event = draw(&seed, 16), stream = draw(&seed, 4);
        if (event < 2 && w->job_count < ARRAY_LEN(w->jobs)) {
            int queue = (int)draw(&seed, QUEUES);
            w->now_ns = now_ns;
            add(w, queue, (int)draw(&seed, 3), 1 + draw(&seed, queue == S ? 50 : MAX_UNITS))
                ->deadline_ns = now_ns + draw(&seed, 400);
        } else if (event == 2 && w->job_count > 0) {
            size_t index = w->job_count - 1 - draw(&seed, (unsigned)min_size(w->job_count, 30));
            dropped[index] |= w->jobs[index].flow != NULL;
            scheduler_withdraw(&w->jobs[index]);
        } else if (running[stream]) {
            scheduler_done(&w->scheduler, &streams[stream], now_ns);
            running[stream] = false;
        } else if (scheduler_take(&w->scheduler, now_ns, &streams[stream], &w->expired)) {
            running[stream] = true;
            assert_in_range(streams[stream].units, 1, MAX_UNITS);
            for (size_t i = 0; i < streams[stream].piece_count; i++) {
                const struct piece *piece = &streams[stream].pieces[i];
                assert_true(piece->job->deadline_ns > now_ns && !dropped[piece->job - w->jobs]);
                assert_int_equal(piece->first, ran[piece->job - w->jobs]);
                ran[piece->job - w->jobs] += piece->count;
            }
        }
        for (struct list *link; (link = list_pop(&w->expired));)
            dropped[CONTAINER_OF(link, struct job, in_flow) - w->jobs] = true;
    }
    assert_int_equal(w->job_count, ARRAY_LEN(w->jobs));
    for (size_t i = 0; i < w->job_count; i++) {
        assert_true(job_is_over(&w->jobs[i]));
        assert_int_equal(ran[i] < w->jobs[i].units, dropped[i]);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_world, free_world)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_lone_job_leaves_at_once_and_waiting_ones_leave_together),
        TEST(clients_and_queues_take_turns),
        TEST(small_jobs_get_in_between_the_parts_of_a_large_one),
        TEST(a_busy_queue_starts_only_full_batches),
        TEST(an_ample_batch_stops_at_a_power_of_two),
        TEST(a_busy_queue_starts_one_more_batch_if_it_is_ample),
        TEST(small_queues_of_a_group_share_a_batch_and_its_cost),
        TEST(an_expired_job_never_launches),
        TEST(a_client_of_small_jobs_gets_as_many_units_as_one_of_large_jobs),
        TEST(a_higher_priority_goes_first_and_starves_nobody),
        TEST(clients_and_models_share_the_devices_time),
        TEST(a_large_job_leaves_a_stream_clear_only_while_small_ones_come),
        TEST(every_unit_runs_once_whatever_the_order_of_events),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
