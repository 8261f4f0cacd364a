#include <string.h>
#include <unistd.h>

#include "client.h"
#include "device/clients/lanes.h"
#include "device/state.h"
#include "proto/memfd.h"

#define PINNED_LIMIT_BYTES MIB

static int start(void **state)
{
    static struct device_options limits = {.memory_limit_bytes = 64 * MIB,
                                           .client_pinned_limit_bytes = PINNED_LIMIT_BYTES};
    *state = &limits;
    return rig_start(state);
}

static struct order allocation(int client, size_t bytes)
{
    return (struct order){ORDER_ALLOC, .client = rig.clients[client], .bytes = bytes};
}

static gpud_status free_tensor(uint64_t handle)
{
    return run_order((struct order){ORDER_FREE, .client = rig.clients[0], .handle = handle}, NULL);
}

static struct order copying(enum order_kind kind, struct placement placement, void *host)
{
    return (struct order){kind,
                          .client = rig.clients[0],
                          .handle = placement.handle,
                          placement.offset,
                          CALL_BYTES,
                          .host = host};
}

/* Uploads, calls and downloads, and stops at the first failure. */
static gpud_status call_on_device(struct test_call *call, uint32_t model,
                                  struct placement placement)
{
    call_fill(call, rig.clients[0], model, 5, placement);
    gpud_status status = run_order(copying(ORDER_UPLOAD, placement, call->x), NULL);
    request_submit(&call->request);
    gpud_status called = call_await(call);
    placement.offset += CALL_BYTES;
    if (status == GPUD_OK && (status = called) == GPUD_OK)
        status = run_order(copying(ORDER_DOWNLOAD, placement, call->y), NULL);
    assert_true(status != GPUD_OK || call_is_doubled(call));
    return status;
}

static void an_aligned_call_runs_where_it_lies_and_another_through_the_host(void **state)
{
    uint64_t handle = expect_tensor(rig.clients[0], 4 * CALL_BYTES);
    struct test_call call;
    long copies = gpu.copies;
    assert_int_equal(call_on_device(&call, DOUBLER, (struct placement){handle}), GPUD_OK);
    assert_int_equal(gpu.last_output - gpu.last_input, CALL_BYTES);
    assert_int_equal(gpu.copies, copies + 2);
    assert_int_equal(call_on_device(&call, DOUBLER, (struct placement){handle, 4}), GPUD_OK);
    assert_int_equal(gpu.copies, copies + 2 + 2);
    assert_int_equal(call_on_device(&call, DOUBLER, (struct placement){handle, 2}), GPUD_OK);
    assert_int_equal(gpu.copies, copies + 2 + 2 + 4);
}

static void a_tensor_is_zeroed_before_it_can_be_named(void **state)
{
    struct test_order pending;
    long copies = gpu.copies;
    gpu.hold_copies = true;
    test_order_start(&pending, allocation(0, CALL_BYTES));
    AWAIT(gpu.copies > copies);
    char bytes[CALL_BYTES], zeros[CALL_BYTES] = {0};
    struct order download =
        copying(ORDER_DOWNLOAD, (struct placement){pending.order.handle}, bytes);
    assert_int_equal(run_order(download, NULL), GPUD_INVALID);
    gpu.hold_copies = false;
    assert_int_equal(test_order_await(&pending), GPUD_OK);
    assert_int_equal(run_order(download, NULL), GPUD_OK);
    assert_memory_equal(bytes, zeros, CALL_BYTES);

    download.client = rig.clients[1];
    assert_int_equal(run_order(download, NULL), GPUD_INVALID);
}

static void tensors_that_share_a_cache_entry_keep_their_own_bytes(void **state)
{
    struct placement places[2] = {{expect_tensor(rig.clients[0], CALL_BYTES)}};
    RIG_SET(rig.device->last_tensor, places[0].handle + RECENT_TENSORS - 1);
    places[1].handle = expect_tensor(rig.clients[0], CALL_BYTES);
    assert_int_equal(places[1].handle - places[0].handle, RECENT_TENSORS);
    char sent[2][CALL_BYTES] = {"first", "second"}, got[CALL_BYTES];
    for (size_t i = 0; i < ARRAY_LEN(places); i++)
        assert_int_equal(run_order(copying(ORDER_UPLOAD, places[i], sent[i]), NULL), GPUD_OK);
    for (size_t i = 0; i < ARRAY_LEN(places); i++) {
        const struct order download = copying(ORDER_DOWNLOAD, places[i], got);
        assert_int_equal(run_order(download, NULL), GPUD_OK);
        assert_memory_equal(got, sent[i], CALL_BYTES);
        assert_int_equal(free_tensor(places[i].handle), GPUD_OK);
        assert_int_equal(run_order(download, NULL), GPUD_INVALID);
    }
}

static void freeing_a_tensor_in_use_takes_effect_when_the_work_ends(void **state)
{
    struct placement placement = {expect_tensor(rig.clients[0], rig.stats.tensor_limit_bytes)};
    struct test_call call;
    struct test_order upload, next;
    gpu.hold_batches = gpu.hold_copies = true;
    call_fill(&call, rig.clients[0], DOUBLER, 0, placement);
    request_submit(&call.request);
    test_order_start(&upload, copying(ORDER_UPLOAD, placement, call.x));
    assert_int_equal(free_tensor(placement.handle), GPUD_OK);
    assert_int_equal(free_tensor(placement.handle), GPUD_INVALID);
    test_order_start(&next, allocation(1, MIB));

    gpu.hold_batches = false;
    assert_int_equal(call_await(&call), GPUD_OK);
    rig_sync();
    assert_int_equal(rig.stats.waiting_allocations, 1);
    gpu.hold_copies = false;
    assert_int_equal(test_order_await(&upload), GPUD_OK);
    assert_int_equal(test_order_await(&next), GPUD_OK);
    assert_int_equal(rig.stats.tensor_bytes, MIB);
}

static void inference_and_new_plans_never_wait_behind_allocations(void **state)
{
    expect_tensor(rig.clients[0], rig.stats.tensor_limit_bytes);
    struct test_order waiter;
    test_order_start(&waiter, allocation(1, MIB));
    struct test_call call;
    long prepares = gpu.prepares;
    call_fill(&call, rig.clients[1], SEQUENCES, 1, (struct placement){0});
    request_submit(&call.request);
    assert_true(call_await(&call) == GPUD_OK && call_is_doubled(&call));
    assert_int_equal(gpu.prepares, prepares + 1);
    assert_int_equal(waiter.ends, 0);

    device_client_leave(rig.clients[0]);
    assert_int_equal(test_order_await(&waiter), GPUD_OK);
    assert_int_equal(rig.stats.tensor_bytes, MIB);
}

static void a_waiting_allocation_ends_however_it_is_given_up(void **state)
{
    size_t room_bytes = rig.stats.tensor_limit_bytes;
    expect_tensor(rig.clients[0], room_bytes);
    struct test_order waiters[3];
    struct order order = allocation(0, MIB);
    order.timeout_us = 1000;
    assert_int_equal(run_order(order, NULL), GPUD_TIMEOUT);
    for (int i = 0; i < 3; i++) {
        order = allocation(i == 1, MIB);
        order.id = 10 + (uint64_t)i;
        test_order_start(&waiters[i], order);
    }
    run_order((struct order){ORDER_FORGET, .client = rig.clients[0], .handle = 10}, NULL);
    assert_int_equal(test_order_await(&waiters[0]), GPUD_CANCELLED);
    device_client_leave(rig.clients[1]);
    assert_int_equal(test_order_await(&waiters[1]), GPUD_CANCELLED);
    device_client_release(rig.clients[1]);
    rig.clients[1] = NULL;
    device_settle(rig.device);
    assert_int_equal(test_order_await(&waiters[2]), GPUD_UNAVAILABLE);
    assert_int_equal(rig.stats.waiting_allocations, 0);
    assert_int_equal(rig.stats.tensor_bytes, room_bytes);
}

static void too_many_waiting_allocations_are_refused_at_once(void **state)
{
    static struct test_order waiters[MAX_WAITING_ALLOCATIONS];
    uint64_t handle = expect_tensor(rig.clients[0], rig.stats.tensor_limit_bytes);
    for (size_t i = 0; i < ARRAY_LEN(waiters); i++)
        test_order_start(&waiters[i], allocation(0, 1));
    assert_int_equal(run_order(allocation(0, 1), NULL), GPUD_BUSY);
    assert_int_equal(free_tensor(handle), GPUD_OK);
    for (size_t i = 0; i < ARRAY_LEN(waiters); i++)
        assert_int_equal(test_order_await(&waiters[i]), GPUD_OK);
}

static gpud_status add_region(struct device_client *client, size_t bytes, uint32_t *id,
                              gpud_error *err)
{
    int memfd;
    assert_int_equal(memfd_make("test", bytes, &memfd, NULL), GPUD_OK);
    gpud_status status = device_client_add_region(client, memfd, bytes, id, err);
    close(memfd);
    return status;
}

static void pinned_memory_has_a_limit_for_each_client(void **state)
{
    uint32_t id, other;
    gpud_error err;
    int memfd;
    assert_int_equal(add_region(rig.clients[0], PINNED_LIMIT_BYTES, &id, NULL), GPUD_OK);
    assert_int_equal(add_region(rig.clients[0], 1, &other, &err), GPUD_NO_MEMORY);
    assert_non_null(strstr(err.message, "this client has 1.0 MiB, and its limit is 1.0 MiB"));
    assert_int_equal(lanes_add(rig.clients[0], &memfd, NULL), GPUD_NO_MEMORY);
    assert_int_equal(add_region(rig.clients[1], PINNED_LIMIT_BYTES, &other, NULL), GPUD_OK);
    assert_int_equal(device_client_remove_region(rig.clients[0], id, NULL), GPUD_OK);
    AWAIT(rig.clients[0]->stats.pinned_bytes == 0);
    assert_int_equal(add_region(rig.clients[0], 1, &id, NULL), GPUD_OK);
}

static void a_copy_fits_its_region_and_the_region_outlives_it(void **state)
{
    static const struct {
        uint64_t offset;
        gpud_status status;
    } cases[] = {
        {4096 - CALL_BYTES, GPUD_OK},
        {3, GPUD_OK},
        {4096 - CALL_BYTES + 1, GPUD_INVALID},
        {UINT64_MAX - 7, GPUD_INVALID},
    };
    struct order order = copying(
        ORDER_DOWNLOAD, (struct placement){expect_tensor(rig.clients[0], CALL_BYTES)}, NULL);
    long pins = gpu.pins;
    assert_int_equal(add_region(rig.clients[0], 4096, &order.region, NULL), GPUD_OK);
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        order.region_offset = cases[i].offset;
        if (run_order(order, NULL) != cases[i].status)
            fail_msg("case %zu", i);
    }
    struct test_order pending;
    order.region_offset = 0;
    gpu.hold_copies = true;
    test_order_start(&pending, order);
    assert_int_equal(device_client_remove_region(rig.clients[0], order.region, NULL), GPUD_OK);
    assert_int_equal(run_order(order, NULL), GPUD_INVALID);
    assert_int_equal(gpu.pins, pins + 1);
    gpu.hold_copies = false;
    assert_int_equal(test_order_await(&pending), GPUD_OK);
    AWAIT(gpu.pins == pins);
}

static void a_copy_on_a_lost_device_reports_the_loss(void **state)
{
    gpu.lost = true;
    assert_int_equal(run_order(allocation(0, 1), NULL), GPUD_UNAVAILABLE);
    assert_int_equal(rig.losses, 1);
    assert_int_equal(rig.stats.tensor_bytes, 0);
}

/* All that takes memory, from a model's load to its unload. It stops at the first failure. */
static gpud_status live_once(void)
{
    struct test_call call;
    uint32_t region;
    struct placement placement = {.offset = 4};
    int memfd = -1;
    gpud_status status = rig_try_model(SEQUENCES, NULL);
    if (status == GPUD_OK)
        status = lanes_add(rig.clients[0], &memfd, NULL);
    if (status == GPUD_OK)
        status = add_region(rig.clients[0], 4096, &region, NULL);
    if (status == GPUD_OK)
        status = run_order(allocation(0, 4 * CALL_BYTES), &placement.handle);
    if (status == GPUD_OK)
        status = call_on_device(&call, SEQUENCES, placement);
    if (memfd >= 0)
        close(memfd);
    rig_clear_model(SEQUENCES);
    return status;
}

static void renew_client(void)
{
    device_client_leave(rig.clients[0]);
    device_client_release(rig.clients[0]);
    rig.clients[0] = device_client_new(rig.device);
}

static void any_allocation_from_load_to_unload_may_fail_and_leaks_nothing(void **state)
{
    /* A failure would evict the other models' plans, and so change what the pool has lent. */
    for (uint32_t model = 1; model <= MODEL_COUNT; model++)
        rig_clear_model(model);
    uint64_t used_bytes = rig.stats.pool_used_bytes, pinned_bytes = rig.stats.pinned_bytes;
    long refusals = 0;
    for (long nth = 0, left = -1; left < 0; nth++) {
        gpu.allocations_left = nth;
        gpud_status status = live_once();
        left = atomic_exchange(&gpu.allocations_left, -1);
        renew_client();
        if (status != GPUD_OK) {
            assert_int_equal(status, GPUD_NO_MEMORY);
            refusals++;
            assert_int_equal(live_once(), GPUD_OK);
            renew_client();
        }
        AWAIT(rig.stats.pool_used_bytes == used_bytes && rig.stats.pinned_bytes == pinned_bytes);
    }
    assert_true(refusals > 20);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, rig_stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_aligned_call_runs_where_it_lies_and_another_through_the_host),
        TEST(a_tensor_is_zeroed_before_it_can_be_named),
        TEST(tensors_that_share_a_cache_entry_keep_their_own_bytes),
        TEST(freeing_a_tensor_in_use_takes_effect_when_the_work_ends),
        TEST(inference_and_new_plans_never_wait_behind_allocations),
        TEST(a_waiting_allocation_ends_however_it_is_given_up),
        TEST(too_many_waiting_allocations_are_refused_at_once),
        TEST(pinned_memory_has_a_limit_for_each_client),
        TEST(a_copy_fits_its_region_and_the_region_outlives_it),
        TEST(a_copy_on_a_lost_device_reports_the_loss),
        TEST(any_allocation_from_load_to_unload_may_fail_and_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
