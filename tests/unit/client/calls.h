/* calls.h: a client of a daemon of the test's own, and calls of its model that check themselves. */
#pragma once

#include <stdbool.h>

#include "gpud/gpud.h"
#include "own_daemon.h"
#include "tests/unit/unit.h"

#define WIDTH 4
#define ROW_BYTES (WIDTH * sizeof(float))
#define PATIENCE_US (UINT64_C(200) * 1000 * 1000)

extern struct own_daemon gpud;
extern gpud_client *client;
extern gpud_model *net;

/* Fixtures: each test gets a new daemon, and a client that uses one of the transports. */
int start_on_lanes(void **state);
int start_on_socket(void **state);
int start_on_tcp(void **state);
int stop_all(void **state);

#define NAME_ON(transport, test) #test " on " #transport
#define ON(transport, test) \
    ((struct CMUnitTest){NAME_ON(transport, test), test, start_on_##transport, stop_all})
#define ON_EVERY_TRANSPORT(test) ON(lanes, test), ON(socket, test), ON(tcp, test)

struct sum {
    gpud_tensor inputs[2], output;
    float *memory; /* a, b and the output, one after another. */
    gpud_error err;
};

/* `seed` makes the numbers its own. With `memory` NULL, it allocates what sum_free() frees. */
void sum_init(struct sum *s, int64_t rows, int seed, float *memory);
void sum_free(struct sum *s);
bool sum_is_right(const struct sum *s);

gpud_status sum_infer(struct sum *s, uint64_t timeout_us);
gpud_status sum_submit(struct sum *s, gpud_queue *queue, uint64_t timeout_us);

/* A whole call, from ordinary memory. */
bool call_is_right(int64_t rows, int seed);

/* Such as "pinned_bytes", from the daemon's status. */
long status_number(const char *key);
