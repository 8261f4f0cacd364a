#include "client.h"

static void finish_order(struct order *order)
{
    CONTAINER_OF(order, struct errand, order)->ends++;
}

void errand_start(struct errand *errand, struct order order)
{
    *errand = (struct errand){order};
    errand->order.finish = finish_order;
    order_submit(&errand->order);
}

gpud_status errand_await(struct errand *errand)
{
    AWAIT(errand->ends > 0);
    return errand->order.error.status;
}

gpud_status run_order(struct order order, uint64_t *handle)
{
    struct errand errand;
    errand_start(&errand, order);
    gpud_status status = errand_await(&errand);
    if (handle)
        *handle = errand.order.handle;
    return status;
}

uint64_t expect_tensor(struct peer *peer, size_t bytes)
{
    uint64_t handle;
    assert_int_equal(run_order((struct order){ORDER_ALLOC, .peer = peer, .bytes = bytes}, &handle),
                     GPUD_OK);
    return handle;
}

static gpud_status place(struct request *request, gpud_error *err)
{
    if (!request->outputs[0].is_resident)
        request->outputs[0].span.host = (char *)CONTAINER_OF(request, struct call, request)->y;
    return GPUD_OK;
}

static void finish_call(struct request *request)
{
    request_free(request);
    CONTAINER_OF(request, struct call, request)->ends++;
}

void call_fill(struct call *call, struct peer *peer, uint32_t model, float first, struct site site)
{
    static const struct request_ops ops = {place, finish_call};
    *call = (struct call){{&ops}};
    for (size_t i = 0; i < ARRAY_LEN(call->x); i++)
        call->x[i] = first + (float)i;
    struct shape shape = model == DOUBLER ? SHAPE(CALL_ROWS, WIDTH) : SHAPE(1, CALL_ROWS, WIDTH);
    struct span input = {site.handle ? NULL : (char *)call->x, NULL, CALL_BYTES};
    struct request *request = &call->request;
    if (request_begin(request, peer, model, 1) &&
        request_set_input(request, 0, GPUD_FLOAT32, (size_t)shape.rank, shape.dims, input) &&
        request_want_output(request, 0, CALL_BYTES) && site.handle) {
        request_reside(request, false, 0, site.handle, site.offset);
        request_reside(request, true, 0, site.handle, site.offset + CALL_BYTES);
    }
}

gpud_status call_await(struct call *call)
{
    AWAIT(call->ends > 0);
    return call->request.error.status;
}

bool call_is_doubled(const struct call *call)
{
    for (size_t i = 0; i < ARRAY_LEN(call->x); i++) {
        if (call->y[i] != 2 * call->x[i])
            return false;
    }
    return true;
}
