/* A lane's slot, served by a device thread. An input's first bytes choose a valid call. The rest is
 * XORed over that call's slot, so the seeds need not know the layout. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "common/log.h"
#include "device/clients/lanes.h"
#include "device/plans/handles.h"
#include "fuzz.h"
#include "proto/lane.h"
#include "proto/memfd.h"
#include "proto/row_hash.h"
#include "tests/unit/device/rig.h"

/* The region has a large input and then the room. A device tensor has inputs and then outputs. */
#define REGION_BYTES (3 * MIN_STREAMED_BYTES)
#define TENSOR_BYTES (16 * KIB)
#define OUTPUT_STRIDE 256
#define TURNS_WHILE_COPYING 3

/* A model whose ports fill a slot. The rig's pretend GPU takes neither so many ports nor seeds, so
 * it has a device of its own, on the CPU backend. */
#define WIDE (MODEL_COUNT + 1)
#define WIDE_INPUTS 20
#define WIDE_OUTPUTS (SLOT_TENSORS - WIDE_INPUTS)

/* seeds.py has these too. A step of a state is a call with some of its tensors on the device. A
 * large input is slow, so only the cheapest model gets one, and only with no other bit set. */
enum {
    DEVICE_INPUTS = 1,
    DEVICE_OUTPUTS = 2,
    LARGE_INPUT = 4
};

struct choice {
    uint8_t model, placement;
    uint8_t flags;        /* The call's. */
    uint8_t copied_steps; /* When a streamed call is submitted. */
};

struct connection {
    struct device *device;
    struct lane *lane;
    int bell;
    uint32_t region;
};

static struct connection to_rig, to_wide;
static uint32_t wide_handle;

/* Its first output is random, so that seeds matter and the result cache must leave it out. */
static void lower_wide(const struct source *self, struct builder *b, struct value *const *inputs,
                       struct value **outputs)
{
    for (size_t i = 0; i < WIDE_OUTPUTS; i++)
        outputs[i] = map2(b, MAP_ADD, inputs[i], inputs[WIDE_INPUTS - 1 - i]);
    outputs[0] = map2(b, MAP_ADD, outputs[0], ir_random(b, inputs[0]->shape));
}

static gpud_status open_cpu(const struct backend_options *options, struct backend **out,
                            gpud_error *err)
{
    return cpu_backend_open(PRECISION_FP32, out, err);
}

static void start_wide_model(struct device *device)
{
    static struct port ports[SLOT_TENSORS];
    static const struct source source = {{WIDE_INPUTS, WIDE_OUTPUTS, ports, ports + WIDE_INPUTS},
                                         lower_wide};
    static struct model_stats stats = {.name = "wide"};
    static struct usage usage;
    static struct served_model model;
    for (size_t i = 0; i < SLOT_TENSORS; i++)
        ports[i] = sources[DOUBLER - 1].signature.inputs[0];
    model = (struct served_model){device, &source, &stats, &usage,
                                  .target = device_backend(device)->target};
    REQUIRE(result_cache_new(MIB, &model.result_cache, NULL) == GPUD_OK);
    REQUIRE(model_start(&model, &(struct model_origin){0}, NULL) == GPUD_OK);
    REQUIRE(handle_open(device, &model, stats.name, false, &wide_handle, NULL) == GPUD_OK);
}

static struct connection connect_to(struct device *device)
{
    struct connection c = {device};
    struct device_client *client = device_client_new(device);
    int memfd;
    REQUIRE(client && device_client_open_bell(client, &c.bell, NULL) == GPUD_OK);
    REQUIRE(lanes_add(client, &memfd, NULL) == GPUD_OK);
    REQUIRE(memfd_map(memfd, sizeof *c.lane, (void **)&c.lane, NULL) == GPUD_OK);
    REQUIRE(memfd_make("region", REGION_BYTES, &memfd, NULL) == GPUD_OK);
    REQUIRE(device_client_add_region(client, memfd, REGION_BYTES, &c.region, NULL) == GPUD_OK);
    return c;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    log_set_level(LOG_LEVEL_ERROR);
    rig_start(NULL);
    REQUIRE(result_cache_new(MIB, &rig.models[LOOKUP - 1].result_cache, NULL) == GPUD_OK);
    to_rig = connect_to(rig.device);

    static struct stats stats;
    struct device *cpu;
    struct device_options options = {open_cpu, .queue_limit = QUEUE_LIMIT};
    REQUIRE(device_start(&options, &stats, &cpu, NULL) == GPUD_OK);
    start_wide_model(cpu);
    to_wide = connect_to(cpu);
    return 0;
}

static uint32_t model_of(struct choice choice)
{
    return DOUBLER + choice.model % WIDE;
}

/* Unless it is large, it has one row, at `data` in the lane. */
static struct slot_tensor make_input(const struct connection *c, struct choice choice,
                                     const char *data, uint64_t device_tensor)
{
    const uint32_t model = model_of(choice);
    const bool is_large = choice.placement == LARGE_INPUT && model == LOOKUP;
    const int64_t rows = is_large ? MIN_STREAMED_BYTES / ROW_BYTES : 1;
    struct slot_tensor input = {
        .dtype = model == LOOKUP ? GPUD_INT32 : GPUD_FLOAT32,
        .rank = model == SEQUENCES ? 3 : 2,
        .bytes = (uint64_t)rows * ROW_BYTES,
        .shape = {rows, model == SEQUENCES ? 1 : WIDTH, WIDTH},
        .device = device_tensor,
    };
    if (choice.placement & DEVICE_INPUTS)
        input.region = REGION_DEVICE;
    else if (is_large)
        input.region = c->region;
    else
        input.offset = (size_t)(data - (char *)c->lane);
    return input;
}

static void fill(const struct connection *c, struct choice choice, uint64_t device_tensor)
{
    struct slot *slot = c->lane->slots;
    const uint32_t model = model_of(choice);
    const uint16_t inputs = model == WIDE ? WIDE_INPUTS : 1;
    const uint16_t outputs = model == WIDE ? WIDE_OUTPUTS : 1;
    const char *data = slot->bytes + (inputs + outputs) * sizeof(struct slot_tensor);
    memset(slot->bytes, 0, sizeof slot->bytes);
    slot->seed = choice.model;
    slot->call = (struct slot_call){.model = model == WIDE ? wide_handle : model,
                                    .input_count = inputs,
                                    .output_count = outputs,
                                    .flags = choice.flags,
                                    .room_region = c->region,
                                    .room_offset = MIN_STREAMED_BYTES,
                                    .room_bytes = REGION_BYTES - MIN_STREAMED_BYTES};
    slot->row_hashes.count = 1;
    for (size_t i = 0; i < inputs; i++) {
        slot->tensors[i] = make_input(c, choice, data, device_tensor);
        slot->row_hashes.of_row[0] = row_hash_add(slot->row_hashes.of_row[0], data, ROW_BYTES);
    }
    for (uint16_t i = 0; i < outputs; i++) {
        const struct slot_tensor in_room = {REGION_ROOM, i, .bytes = UINT64_MAX};
        const struct slot_tensor on_device = {REGION_DEVICE, i, .offset = KIB + i * OUTPUT_STRIDE,
                                              .bytes = OUTPUT_STRIDE, .device = device_tensor};
        slot->tensors[inputs + i] = choice.placement & DEVICE_OUTPUTS ? on_device : in_room;
    }
    slot->copied_steps = choice.copied_steps;
}

/* A client may aim its outputs at its own doorbell, and then waits in vain. */
static bool spoils_lane(const struct lane *lane)
{
    const struct slot *slot = lane->slots;
    size_t first_safe = (size_t)(slot->bytes - (const char *)lane);
    bool spoils = slot->call.room_region == REGION_LANE && slot->call.room_offset < first_safe;
    size_t count = min_size((size_t)slot->call.input_count + slot->call.output_count, SLOT_TENSORS);
    for (size_t i = slot->call.input_count; i < count; i++)
        spoils |= slot->tensors[i].region == REGION_LANE && slot->tensors[i].offset < first_safe;
    return spoils;
}

static void do_nothing(void *unused)
{
}

/* A streamed call rightly waits for its client, which finishes copying a few turns later. */
static unsigned submit(const struct connection *c)
{
    const struct slot *slot = c->lane->slots;
    const bool is_streamed = slot->call.flags & SLOT_STREAMED;
    lane_submit(c->lane, 0, SLOT_SPINNING, c->bell);
    for (int turns = 0; slot->state != SLOT_DONE; turns++) {
        if (is_streamed && turns >= TURNS_WHILE_COPYING)
            lane_note_steps(c->lane, 0, STREAM_STEPS, c->bell);
        device_call(c->device, do_nothing, NULL);
    }
    REQUIRE(slot->status != GPUD_INTERNAL);
    return slot->status;
}

static uint64_t alloc_tensor(const struct connection *c)
{
    struct slot *slot = c->lane->slots;
    slot->call = (struct slot_call){.flags = SLOT_ALLOC_TENSOR};
    slot->tensors[0] = (struct slot_tensor){.bytes = TENSOR_BYTES};
    REQUIRE(submit(c) == GPUD_OK);
    return slot->tensors[0].device;
}

/* The input may have freed it already. */
static void free_tensor(const struct connection *c, uint64_t handle)
{
    struct slot *slot = c->lane->slots;
    slot->call = (struct slot_call){.flags = SLOT_FREE_TENSOR};
    slot->tensors[0] = (struct slot_tensor){.device = handle};
    submit(c);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct choice choice;
    const size_t start = offsetof(struct slot, call);
    if (bytes < sizeof choice || bytes - sizeof choice > sizeof(struct slot) - start)
        return 0;
    memcpy(&choice, data, sizeof choice);
    const struct connection *c = model_of(choice) == WIDE ? &to_wide : &to_rig;
    const uint64_t tensor =
        choice.placement & (DEVICE_INPUTS | DEVICE_OUTPUTS) ? alloc_tensor(c) : 0;
    fill(c, choice, tensor);
    struct slot *slot = c->lane->slots;
    for (size_t i = sizeof choice; i < bytes; i++)
        ((uint8_t *)slot)[start + i - sizeof choice] ^= data[i];

    const bool allocates = slot->call.flags == SLOT_ALLOC_TENSOR;
    if (!spoils_lane(c->lane) && submit(c) == GPUD_OK && allocates)
        free_tensor(c, slot->tensors[0].device);
    if (tensor)
        free_tensor(c, tensor);
    return 0;
}
