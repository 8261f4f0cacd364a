/* A mixer's life: it borrows one model's plan to run the batches of others. */
#include <pthread.h>

#include "client.h"
#include "device/plans/handles.h"
#include "device/plans/runner.h"

#define PLAYERS 3
#define CALLS (4 * PLAYERS)

/* Player i multiplies by i + 3. */
static struct player {
    struct source source;
    float weights[WIDTH][WIDTH];
    struct served_model model;
    struct model_stats stats;
    struct usage usage;
    atomic_bool is_cleared;
} players[PLAYERS];

static struct test_call calls[CALLS];

static void lower_player(const struct source *self, struct builder *b, struct value *const *inputs,
                         struct value **outputs)
{
    const struct player *player = CONTAINER_OF(self, struct player, source);
    outputs[0] =
        ir_matmul(b, inputs[0], ir_weight(b, GPUD_FLOAT32, SHAPE(WIDTH, WIDTH), player->weights));
    outputs[1] = map1(b, MAP_NEG, inputs[0]);
}

static void start_players(void)
{
    const struct served_model *doubler = &rig.models[DOUBLER - 1];
    for (int i = 0; i < PLAYERS; i++) {
        struct player *p = &players[i];
        *p = (struct player){{doubler->source->signature, lower_player}, .stats.name = "player"};
        for (int j = 0; j < WIDTH; j++)
            p->weights[j][j] = (float)i + 3;
        p->model = (struct served_model){rig.device, &p->source,
                                         &p->stats,  &p->usage,
                                         1,          .target = device_backend(rig.device)->target};
        assert_int_equal(model_start(&p->model, &(struct model_origin){0}, NULL), GPUD_OK);
    }
}

static void *clear_player(void *argument)
{
    struct player *player = argument;
    model_clear(&player->model);
    player->is_cleared = true;
    return NULL;
}

static void clear_players(void)
{
    rig_sync();
    for (int i = 0; i < PLAYERS; i++)
        clear_player(&players[i]);
    handle_aim(rig.device, DOUBLER, &rig.models[DOUBLER - 1]);
}

static void submit_all(void *count)
{
    for (int i = 0; i < *(int *)count; i++)
        request_submit(&calls[i].request);
}

/* Call i is for player `first` + i, and so on around. They all arrive in one turn. */
static void submit(int first, int count)
{
    for (int i = 0; i < count; i++) {
        handle_aim(rig.device, DOUBLER, &players[(first + i) % PLAYERS].model);
        call_fill(&calls[i], rig.clients[0], DOUBLER, (float)i, (struct placement){0});
    }
    device_call(rig.device, submit_all, &count);
}

static void expect_answers(int first, int count)
{
    for (int i = 0; i < count; i++) {
        assert_int_equal(call_await(&calls[i]), GPUD_OK);
        for (size_t j = 0; j < ARRAY_LEN(calls[i].y); j++)
            assert_true(calls[i].y[j] == (float)((first + i) % PLAYERS + 3) * calls[i].x[j]);
    }
}

static void play(int first, int count)
{
    submit(first, count);
    expect_answers(first, count);
}

/* Returns the player whose plan is borrowed, with the preparation held. */
static int play_until_preparing(void)
{
    const long prepares = gpu.prepares;
    gpu.hold_prepares = true;
    while (gpu.prepares == prepares)
        play(0, PLAYERS);
    rig_sync();
    int lender = 0;
    while (!RIG_GET(
        CONTAINER_OF(players[lender].model.runners.next, struct runner, in_model)->open_requests))
        lender++;
    return lender;
}

/* The lender goes only once `hold` is lifted. */
static void clear_lender(int lender, atomic_bool *hold)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, clear_player, &players[lender]), 0);
    for (int i = 0; i < 100; i++)
        rig_sync();
    const bool has_waited = !players[lender].is_cleared;
    *hold = false;
    pthread_join(thread, NULL);
    assert_true(has_waited);
}

static void play_until_mixed(int first)
{
    for (const uint64_t before = players[first % PLAYERS].stats.mixed_batches;
         players[first % PLAYERS].stats.mixed_batches == before;)
        play(first, PLAYERS - 1);
}

static void a_lender_waits_for_a_batch_of_the_others_who_then_get_a_new_mixer(void **state)
{
    start_players();
    const int lender = play_until_preparing();
    gpu.hold_prepares = false;
    play_until_mixed(lender + 1);

    const long launches = gpu.launches;
    gpu.hold_batches = true;
    submit(lender + 1, PLAYERS - 1);
    AWAIT(gpu.launches == launches + 1);
    clear_lender(lender, &gpu.hold_batches);
    expect_answers(lender + 1, PLAYERS - 1);
    assert_int_equal(gpu.launches, launches + 1);
    play_until_mixed(lender + 1);
    clear_players();
}

static void a_lender_waits_for_the_preparation_while_calls_go_on(void **state)
{
    start_players();
    const int lender = play_until_preparing();
    play(0, CALLS);
    clear_lender(lender, &gpu.hold_prepares);
    play_until_mixed(lender + 1);
    clear_players();
}

static void a_preparation_without_memory_is_tried_again(void **state)
{
    start_players();
    play_until_preparing();
    gpu.allocations_left = 0;
    gpu.hold_prepares = false;
    AWAIT(gpu.allocations_left < 0);
    play_until_mixed(0);
    clear_players();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_lender_waits_for_a_batch_of_the_others_who_then_get_a_new_mixer),
        RIG_TEST(a_lender_waits_for_the_preparation_while_calls_go_on),
        RIG_TEST(a_preparation_without_memory_is_tried_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
