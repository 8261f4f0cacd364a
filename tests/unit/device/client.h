/* client.h: orders and calls on the rig, made as the server makes them. Each counts its ends. */
#pragma once

#include "rig.h"

#define CALL_ROWS 8
#define CALL_BYTES (CALL_ROWS * ROW_BYTES)

struct test_order {
    struct order order;
    atomic_int ends;
};

/* The order needs no finish(). */
void test_order_start(struct test_order *pending, struct order order);
gpud_status test_order_await(struct test_order *pending);

/* Starts and waits. An allocation sets `*handle`. */
gpud_status run_order(struct order order, uint64_t *handle);

uint64_t expect_tensor(struct device_client *client, size_t bytes);

struct test_call {
    struct request request;
    float x[CALL_ROWS * WIDTH], y[CALL_ROWS * WIDTH];
    atomic_int ends;
};

/* Where a call's input lies, with its output CALL_BYTES later. With no handle, they are x and y. */
struct placement {
    uint64_t handle, offset;
};

/* Gives x numbers from `first` on, and readies a call of DOUBLER or SEQUENCES for submitting. */
void call_fill(struct test_call *call, struct device_client *client, uint32_t model, float first,
               struct placement placement);
gpud_status call_await(struct test_call *call);
bool call_is_doubled(const struct test_call *call);
