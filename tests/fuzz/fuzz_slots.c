/* A lane's slot, served by a device thread. The first byte picks one of the rig's models, and
 * whether its tensors are on the device. The rest is XORed over a valid call of it, so the seeds
 * need not know the layout. */
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "device/clients/lanes.h"
#include "device/clients/tensors.h"
#include "fuzz.h"
#include "proto/lane.h"
#include "proto/memfd.h"
#include "tests/unit/device/rig.h"

#define REGION_BYTES (16 * KIB)
#define DATA_AT 512 /* In the slot's bytes. */

static struct lane *lane;
static int bell;
static uint32_t region;
static struct order allocation;
static atomic_bool is_allocated;

static void on_allocated(struct order *order)
{
    is_allocated = true;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    int memfd;
    log_set_level(LOG_LEVEL_ERROR);
    rig_start(NULL);
    REQUIRE(result_cache_new(MIB, &rig.models[LOOKUP - 1].result_cache, NULL) == GPUD_OK);
    REQUIRE(device_client_open_bell(rig.clients[0], &bell, NULL) == GPUD_OK);
    REQUIRE(lanes_add(rig.clients[0], &memfd, NULL) == GPUD_OK);
    REQUIRE(memfd_map(memfd, sizeof *lane, (void **)&lane, NULL) == GPUD_OK);
    REQUIRE(memfd_make("region", REGION_BYTES, &memfd, NULL) == GPUD_OK);
    REQUIRE(device_client_add_region(rig.clients[0], memfd, REGION_BYTES, &region, NULL) ==
            GPUD_OK);
    allocation = (struct order){ORDER_ALLOC, on_allocated, rig.clients[0], .bytes = REGION_BYTES};
    order_submit(&allocation);
    AWAIT(is_allocated);
    REQUIRE(allocation.error.status == GPUD_OK);
    return 0;
}

static void fill(struct slot *slot, uint32_t model, bool on_device)
{
    size_t data = (size_t)(slot->bytes - (char *)lane) + DATA_AT;
    memset(slot->bytes, 0, sizeof slot->bytes);
    slot->call = (struct slot_call){.model = model,
                                    .input_count = 1,
                                    .output_count = 1,
                                    .room_region = region,
                                    .room_bytes = REGION_BYTES};
    slot->tensors[0] = (struct slot_tensor){
        .dtype = model == LOOKUP ? GPUD_INT32 : GPUD_FLOAT32,
        .rank = model == SEQUENCES ? 3 : 2,
        .offset = data,
        .bytes = ROW_BYTES,
        .shape = {1, model == SEQUENCES ? 1 : WIDTH, WIDTH},
    };
    slot->tensors[1] = (struct slot_tensor){.region = REGION_ROOM, .bytes = UINT64_MAX};
    for (size_t i = 0; on_device && i < 2; i++) {
        slot->tensors[i].region = REGION_DEVICE;
        slot->tensors[i].device = allocation.handle;
        slot->tensors[i].offset = i * KIB;
        slot->tensors[i].bytes = i ? KIB : ROW_BYTES;
    }
}

/* A client may aim its outputs at its own doorbell, and then waits in vain. */
static bool spoils_lane(const struct slot *slot)
{
    size_t first_safe = (size_t)(slot->bytes - (const char *)lane);
    bool spoils = slot->call.room_region == REGION_LANE && slot->call.room_offset < first_safe;
    size_t count = min_size((size_t)slot->call.input_count + slot->call.output_count, SLOT_TENSORS);
    for (size_t i = slot->call.input_count; i < count; i++)
        spoils |= slot->tensors[i].region == REGION_LANE && slot->tensors[i].offset < first_safe;
    return spoils;
}

static unsigned call(void)
{
    lane_submit(lane, 0, SLOT_SPINNING, bell);
    do
        rig_sync();
    while (lane->slots[0].state != SLOT_DONE);
    return lane->slots[0].status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    struct slot *slot = &lane->slots[0];
    size_t start = offsetof(struct slot, call);
    if (bytes == 0 || bytes > sizeof *slot - start)
        return 0;
    fill(slot, DOUBLER + data[0] % MODEL_COUNT, data[0] & 128);
    for (size_t i = 1; i < bytes; i++)
        ((uint8_t *)slot)[start + i - 1] ^= data[i];
    /* A streamed call rightly waits for its client to copy, so this client has finished. */
    if (slot->call.flags & SLOT_STREAMED)
        slot->copied_steps = STREAM_STEPS;
    REQUIRE(spoils_lane(slot) || call() != GPUD_INTERNAL);
    return 0;
}
