/* rig.h: a device thread on the pretend GPU, with a few small models and two clients. */
#pragma once

#include <sched.h>

#include "device/clients/client.h"
#include "device/plans/model.h"
#include "pretend_gpu.h"
#include "tests/unit/unit.h"

#define WIDTH 4
#define ROW_BYTES (WIDTH * sizeof(float))
#define QUEUE_LIMIT 200
#define REFUSED_LENGTH 13

/* Their handles. */
enum {
    DOUBLER = 1, /* float32 [n, 4] gives 2x, by a product with weights, and -x. */
    SEQUENCES,   /* The same for [n, length, 4]. It refuses REFUSED_LENGTH. */
    LOOKUP,      /* int32 [n, 4] gives 10 times each index from 0 to 3. */
    MODEL_COUNT = LOOKUP,
};

extern const struct source sources[MODEL_COUNT];

struct rig {
    bool pads; /* Models that start from now on may have padded plans. */
    struct stats stats;
    struct device *device;
    struct served_model models[MODEL_COUNT];
    struct model_stats model_stats[MODEL_COUNT];
    struct usage usages[MODEL_COUNT];
    struct device_client *clients[2]; /* A test that releases one sets it to NULL. */
    atomic_int losses;
};

extern struct rig rig;

/* `*state` may point to device options that set limits. Stopping checks that all memory
 * came back. */
int rig_start(void **state);
int rig_stop(void **state);

/* Starts a model that has been cleared. */
void rig_start_model(uint32_t handle);
gpud_status rig_try_model(uint32_t handle, gpud_error *err);

/* Waits until no request or compile holds it. */
void rig_clear_model(uint32_t handle);

#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_start, rig_stop)

/* Returns once the device thread has taken all that was posted, and has had a turn after it. */
void rig_sync(void);

/* The device thread may read or write its own data at any time, even while it is idle or after it
 * has answered. So a test has that thread make the copy, unless the field is atomic. */
void *rig_copy(void *to, const void *from, size_t bytes);
#define RIG_SET(field, value) \
    rig_copy(&(field), &(__typeof__(field)){value}, sizeof(__typeof__(field)))
#define RIG_GET(field) \
    (*(__typeof__(field) *)rig_copy(&(__typeof__(field)){0}, &(field), sizeof(__typeof__(field))))

#define AWAIT(condition) \
    while (!(condition)) \
    sched_yield()
