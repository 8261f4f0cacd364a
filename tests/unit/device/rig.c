#include "rig.h"

#include <string.h>

#include "device/plans/handles.h"

struct rig rig;

static void lower_doubler(const struct source *self, struct builder *b, struct value *const *inputs,
                          struct value **outputs)
{
    static const float twice[WIDTH][WIDTH] = {{2}, {0, 2}, {0, 0, 2}, {0, 0, 0, 2}};
    struct value *x = inputs[0];
    if (x->shape.dims[1] == REFUSED_LENGTH)
        builder_fail(b, GPUD_UNSUPPORTED, "that length is unlucky");
    outputs[0] = ir_matmul(b, x, ir_weight(b, GPUD_FLOAT32, SHAPE(WIDTH, WIDTH), twice));
    outputs[1] = map1(b, MAP_NEG, x);
}

static void lower_lookup(const struct source *self, struct builder *b, struct value *const *inputs,
                         struct value **outputs)
{
    static const float table[] = {0, 10, 20, 30};
    outputs[0] = ir_gather(b, ir_weight(b, GPUD_FLOAT32, SHAPE(1, 4), table), inputs[0], 1);
}

static const struct port rows = {"x", GPUD_FLOAT32, .shape = {2, {-1, WIDTH}}};
static const struct port sequences = {"x", GPUD_FLOAT32, .shape = {3, {-1, -1, WIDTH}}};
static const struct port indices = {"x", GPUD_INT32, .shape = {2, {-1, WIDTH}}};
static const struct port results[] = {{"y", GPUD_FLOAT32, true}, {"z", GPUD_FLOAT32, true}};

const struct source sources[MODEL_COUNT] = {
    {{1, 2, &rows, results}, lower_doubler},
    {{1, 2, &sequences, results}, lower_doubler},
    {{1, 1, &indices, results}, lower_lookup},
};

static void count_loss(struct task *task)
{
    rig.losses++;
}

gpud_status rig_try_model(uint32_t handle, gpud_error *err)
{
    struct served_model *model = &rig.models[handle - 1];
    *model = (struct served_model){rig.device,
                                   &sources[handle - 1],
                                   &rig.model_stats[handle - 1],
                                   &rig.usages[handle - 1],
                                   .version = 7,
                                   .target = device_backend(rig.device)->target};
    model->stats->name = "net";
    model->target.reproducible = !rig.pads; /* Then each length gets an exact plan. */
    return model_start(model, &(struct model_origin){0}, err);
}

void rig_start_model(uint32_t handle)
{
    gpud_error err;
    if (rig_try_model(handle, &err) != GPUD_OK)
        fail_msg("%s", err.message);
}

void rig_clear_model(uint32_t handle)
{
    struct served_model *model = &rig.models[handle - 1];
    AWAIT(model->holds <= 1);
    rig_sync();
    model_clear(model);
}

int rig_start(void **state)
{
    static struct task on_lost = {.run = count_loss};
    rig = (struct rig){0};
    gpu = (struct pretend_gpu){.allocations_left = -1};
    const struct device_options *limits = state ? *state : NULL;
    struct device_options options = limits ? *limits : (struct device_options){0};
    options.open_backend = pretend_gpu_open;
    options.queue_limit = QUEUE_LIMIT;
    options.on_lost = &on_lost;
    assert_int_equal(device_start(&options, &rig.stats, &rig.device, NULL), GPUD_OK);
    for (uint32_t handle = 1; handle <= MODEL_COUNT; handle++) {
        uint32_t opened = 0;
        rig_start_model(handle);
        handle_open(rig.device, &rig.models[handle - 1], "net", false, &opened, NULL);
        assert_int_equal(opened, handle);
    }
    for (size_t i = 0; i < ARRAY_LEN(rig.clients); i++)
        rig.clients[i] = device_client_new(rig.device);
    return 0;
}

int rig_stop(void **state)
{
    gpu.hold_batches = gpu.hold_prepares = gpu.hold_copies = false;
    for (size_t i = 0; i < ARRAY_LEN(rig.clients); i++) {
        if (rig.clients[i]) {
            device_client_leave(rig.clients[i]);
            device_client_release(rig.clients[i]);
        }
    }
    device_settle(rig.device);
    for (size_t i = 0; i < MODEL_COUNT; i++)
        model_clear(&rig.models[i]);
    device_stop(rig.device);
    assert_int_equal(rig.stats.pool_used_bytes, 0);
    assert_int_equal(rig.stats.pool_reserved_bytes, 0);
    assert_int_equal(rig.stats.pinned_bytes, 0);
    assert_int_equal(gpu.pins, 0);
    return 0;
}

static void do_nothing(void *argument)
{
}

void rig_sync(void)
{
    device_call(rig.device, do_nothing, NULL);
    device_call(rig.device, do_nothing, NULL);
}

struct rig_copy {
    void *to;
    const void *from;
    size_t bytes;
};

static void copy_on_device_thread(void *argument)
{
    const struct rig_copy *copy = argument;
    memcpy(copy->to, copy->from, copy->bytes);
}

void *rig_copy(void *to, const void *from, size_t bytes)
{
    device_call(rig.device, copy_on_device_thread, &(struct rig_copy){to, from, bytes});
    return to;
}
