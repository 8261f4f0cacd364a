#include "client.h"

static void finish_order(struct order *order)
{
    CONTAINER_OF(order, struct test_order, order)->ends++;
}

void test_order_start(struct test_order *pending, struct order order)
{
    *pending = (struct test_order){order};
    pending->order.finish = finish_order;
    order_submit(&pending->order);
}

gpud_status test_order_await(struct test_order *pending)
{
    AWAIT(pending->ends > 0);
    return pending->order.error.status;
}

gpud_status run_order(struct order order, uint64_t *handle)
{
    struct test_order pending;
    test_order_start(&pending, order);
    gpud_status status = test_order_await(&pending);
    if (handle)
        *handle = pending.order.handle;
    return status;
}

uint64_t expect_tensor(struct device_client *client, size_t bytes)
{
    uint64_t handle;
    assert_int_equal(
        run_order((struct order){ORDER_ALLOC, .client = client, .bytes = bytes}, &handle), GPUD_OK);
    return handle;
}

static gpud_status place(struct request *request, gpud_error *err)
{
    if (!request->outputs[0].on_device)
        request->outputs[0].span.host = (char *)CONTAINER_OF(request, struct test_call, request)->y;
    return GPUD_OK;
}

static void finish_call(struct request *request)
{
    request_free(request);
    CONTAINER_OF(request, struct test_call, request)->ends++;
}

void call_fill(struct test_call *call, struct device_client *client, uint32_t model, float first,
               struct placement placement)
{
    static const struct request_ops ops = {place, finish_call};
    *call = (struct test_call){{&ops}};
    for (size_t i = 0; i < ARRAY_LEN(call->x); i++)
        call->x[i] = first + (float)i;
    struct shape shape = model == DOUBLER ? SHAPE(CALL_ROWS, WIDTH) : SHAPE(1, CALL_ROWS, WIDTH);
    struct span input = {placement.handle ? NULL : (char *)call->x, NULL, CALL_BYTES};
    struct request *request = &call->request;
    if (request_begin(request, client, model, 1) &&
        request_set_input(request, 0, GPUD_FLOAT32, (size_t)shape.rank, shape.dims, input) &&
        request_want_output(request, 0, CALL_BYTES) && placement.handle) {
        request_use_device_tensor(request, false, 0, placement.handle, placement.offset);
        request_use_device_tensor(request, true, 0, placement.handle,
                                  placement.offset + CALL_BYTES);
    }
}

gpud_status call_await(struct test_call *call)
{
    AWAIT(call->ends > 0);
    return call->request.error.status;
}

bool call_is_doubled(const struct test_call *call)
{
    for (size_t i = 0; i < ARRAY_LEN(call->x); i++) {
        if (call->y[i] != 2 * call->x[i])
            return false;
    }
    return true;
}
