/* How requests end. */
#include <stdlib.h>
#include <string.h>

#include "client.h"

#define CALLS 3000
#define PLACEMENT_BYTES (3 * CALL_BYTES) /* Of a tensor, for each call. */

static struct test_call calls[CALLS];

static struct test_call *send_call(size_t index, uint32_t model, int priority, uint64_t timeout_us)
{
    struct test_call *call = &calls[index];
    call_fill(call, rig.clients[0], model, (float)index, (struct placement){0});
    call->request.id = index + 1;
    call->request.priority = priority;
    call->request.timeout_us = timeout_us;
    request_submit(&call->request);
    return call;
}

/* With calls 0 to 3, two of each priority but the highest. */
static void occupy_streams(void)
{
    gpu.hold_batches = true;
    for (size_t i = 0; i < MAX_STREAMS; i++) {
        send_call(i, DOUBLER, -(int)(i % 2), 0);
        AWAIT(gpu.launches > (long)i);
    }
}

static void a_waiting_request_ends_at_its_deadline_though_nothing_else_moves(void **state)
{
    occupy_streams();
    gpu.hold_prepares = true;
    assert_int_equal(call_await(send_call(4, DOUBLER, 0, 2000)), GPUD_TIMEOUT);
    assert_int_equal(call_await(send_call(5, SEQUENCES, 0, 2000)), GPUD_TIMEOUT);
    assert_int_equal(gpu.launches, MAX_STREAMS);
}

static void a_cancelled_request_never_launches_and_a_running_one_ends_with_its_batch(void **state)
{
    occupy_streams();
    send_call(4, DOUBLER, 0, 0);
    device_client_cancel(rig.clients[1], 5);
    device_client_cancel(rig.clients[0], 1);
    rig_sync();
    assert_int_equal(calls[0].ends + calls[4].ends, 0);
    device_client_cancel(rig.clients[0], 5);
    assert_int_equal(call_await(&calls[4]), GPUD_CANCELLED);
    gpu.hold_batches = false;
    assert_int_equal(call_await(&calls[0]), GPUD_CANCELLED);
    assert_int_equal(call_await(&calls[3]), GPUD_OK);
    assert_int_equal(gpu.launches, MAX_STREAMS);
}

static struct placement new_placement(struct device_client *client)
{
    return (struct placement){expect_tensor(client, CALLS * PLACEMENT_BYTES)};
}

static void send_any_call(size_t index, size_t client, struct placement placement, unsigned *seed)
{
    struct test_call *call = &calls[index];
    int choice = rand_r(seed) % 4;
    placement = (struct placement){choice < 2 ? 0 : placement.handle,
                                   index * PLACEMENT_BYTES + (choice == 3 ? 4 : 0)};
    call_fill(call, rig.clients[client], rand_r(seed) % 4 ? DOUBLER : SEQUENCES, (float)index,
              placement);
    if (placement.handle)
        memset(call->x, 0, sizeof call->x); /* As y stays. */
    call->request.id = index + 1;
    call->request.priority = rand_r(seed) % 3 - 1;
    call->request.timeout_us = rand_r(seed) % 4 ? 0 : 1 + (uint64_t)rand_r(seed) % 300;
    request_submit(&call->request);
}

static void disturb(size_t sent, size_t client, struct placement *placement, unsigned *seed)
{
    int event = rand_r(seed) % 100;
    if (event < 20) {
        device_client_cancel(rig.clients[client], sent - (size_t)rand_r(seed) % min_size(sent, 10));
    } else if (event < 26) {
        gpu.hold_batches = rand_r(seed) % 2;
        gpu.hold_copies = rand_r(seed) % 2;
    } else if (event < 40) {
        rig_sync();
    } else if (event == 40) {
        device_client_leave(rig.clients[client]);
        device_client_release(rig.clients[client]);
        rig.clients[client] = device_client_new(rig.device);
        gpu.hold_copies = false;
        *placement = new_placement(rig.clients[client]);
    }
}

static void each_request_ends_once_whatever_the_order_of_events(void **state)
{
    struct placement placements[] = {new_placement(rig.clients[0]), new_placement(rig.clients[1])};
    unsigned seed = 1;
    for (size_t i = 0; i < CALLS; i++) {
        size_t client = (size_t)rand_r(&seed) % 2;
        send_any_call(i, client, placements[client], &seed);
        disturb(i + 1, client, &placements[client], &seed);
    }
    gpu.hold_batches = gpu.hold_copies = false;
    device_settle(rig.device);

    uint64_t ended[STATUS_COUNT] = {0};
    for (size_t i = 0; i < CALLS; i++) {
        gpud_status status = calls[i].request.error.status;
        assert_int_equal(calls[i].ends, 1);
        assert_true(status != GPUD_OK || call_is_doubled(&calls[i]));
        ended[status]++;
    }
    for (size_t status = 0; status < STATUS_COUNT; status++)
        assert_int_equal(ended[status], rig.model_stats[DOUBLER - 1].requests[status] +
                                            rig.model_stats[SEQUENCES - 1].requests[status]);
    assert_true(ended[GPUD_OK] > 0 && ended[GPUD_CANCELLED] > 0 && ended[GPUD_TIMEOUT] > 0);
    assert_int_equal(
        ended[GPUD_OK] + ended[GPUD_CANCELLED] + ended[GPUD_TIMEOUT] + ended[GPUD_BUSY], CALLS);
    assert_int_equal(rig.stats.tensor_bytes, 2 * CALLS * PLACEMENT_BYTES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_waiting_request_ends_at_its_deadline_though_nothing_else_moves),
        RIG_TEST(a_cancelled_request_never_launches_and_a_running_one_ends_with_its_batch),
        RIG_TEST(each_request_ends_once_whatever_the_order_of_events),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
