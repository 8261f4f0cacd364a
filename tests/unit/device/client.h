/* client.h: orders and calls on the rig, made as the server makes them. Each counts its ends. */
#pragma once

#include "rig.h"

#define CALL_ROWS 8
#define CALL_BYTES (CALL_ROWS * ROW_BYTES)

struct errand {
    struct order order;
    atomic_int ends;
};

/* The order needs no finish(). */
void errand_start(struct errand *errand, struct order order);
gpud_status errand_await(struct errand *errand);

/* Starts and waits. An allocation sets `*handle`. */
gpud_status run_order(struct order order, uint64_t *handle);

uint64_t expect_tensor(struct peer *peer, size_t bytes);

struct call {
    struct request request;
    float x[CALL_ROWS * WIDTH], y[CALL_ROWS * WIDTH];
    atomic_int ends;
};

/* Where a call's input lies, with its output CALL_BYTES later. With no handle, they are x and y. */
struct site {
    uint64_t handle, offset;
};

/* Gives x numbers from `first` on, and readies a call of DOUBLER or SEQUENCES for submitting. */
void call_fill(struct call *call, struct peer *peer, uint32_t model, float first, struct site site);
gpud_status call_await(struct call *call);
bool call_is_doubled(const struct call *call);
