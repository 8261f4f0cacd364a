/* What a greeted client writes to its socket, served by the real server and device thread. The
 * first byte has the flags below, and above them says how the rest is cut into writes. */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"
#include "daemon.h"
#include "device/state.h"
#include "fuzz.h"
#include "proto/lane.h"
#include "proto/memfd.h"
#include "server/native/connection.h"
#include "tests/unit/onnx/wire.h"

/* seeds.py has these too. The memfd comes with the first write. */
enum {
    WITH_MEMFD = 1,
    AS_ADMIN = 2,
    STEP_UNIT = 4
};

/* For each input: an allocation that waits for room would take a minute. */
#define PATIENCE_NS (20 * NS_PER_MS)
#define ADMIN_PATIENCE_NS (200 * NS_PER_MS)

#define ROWS FLOATS("1{2'n'}" SIZE(4))
#define NET                                                             \
    MODEL(INPUT("x", ROWS) OUTPUT("y", ROWS) WEIGHT("w", "1:1 2:1 4~2") \
              NODE("Mul", IN("x") IN("w") OUT("y")))

static struct model_section cached = {"net", {.result_cache_bytes = MIB}};
static struct fuzz_daemon d = {{.model_sections = &cached, .model_section_count = 1}};
static int memfd;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    size_t bytes;
    uint8_t *model = wire_encode(NET, &bytes);
    fuzz_file("net.onnx", model, bytes);
    free(model);
    REQUIRE(memfd_make("region", 64 * KIB, &memfd, NULL) == GPUD_OK);
    d.config.models = fuzz_folder();
    fuzz_daemon_init(&d);
    fuzz_daemon_start(&d);
    return 0;
}

/* NULL once it has been freed. */
static struct connection *the_connection(void)
{
    if (list_is_empty(&d.server.connections))
        return NULL;
    return CONTAINER_OF(d.server.connections.next, struct connection, in_server);
}

static void take_turn(int client, uv_run_mode mode)
{
    static char replies[64 * KIB];
    uv_run(&d.loop, mode);
    while (recv(client, replies, sizeof replies, MSG_DONTWAIT) > 0)
        continue;
}

static void deliver(int client, struct iovec part, int descriptor)
{
    struct frame_writer writer = {&part, 1, descriptor};
    while (writer.part_count > 0 && frame_send(&writer, client, NULL) == GPUD_OK)
        take_turn(client, UV_RUN_NOWAIT);
}

static void greet(int client, bool may_administer)
{
    Gpud__Hello hello = GPUD__HELLO__INIT;
    hello.protocol = PROTOCOL_VERSION;
    hello.lane_layout = LANE_LAYOUT;
    Gpud__Request request = GPUD__REQUEST__INIT;
    request.command_case = GPUD__REQUEST__COMMAND_HELLO;
    request.hello = &hello;
    struct iovec head;
    REQUIRE(frame_pack(&request.base, 0, false, &head, NULL) == GPUD_OK);
    deliver(client, head, -1);
    free(head.iov_base);
    REQUIRE(the_connection()->greeted);
    the_connection()->may_administer = may_administer;
}

static bool has_jobs(void)
{
    return the_connection() && the_connection()->jobs > 0;
}

/* So that an input's first device tensor always has the handle 1. */
static void restart_handles(void *unused)
{
    d.device->last_tensor = 0;
}

static bool models_are_as_at_start(void)
{
    if (d.registry.count != 1)
        return false;
    const struct model_entry *net = d.registry.entries[0];
    return net->version_count == 1 && net->versions[0]->from_start &&
           net->numbering.last_version == 1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    int ends[2];
    if (bytes == 0)
        return 0;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    device_call(d.device, restart_handles, NULL);
    connection_open(&d.server, ends[1]);
    greet(ends[0], data[0] & AS_ADMIN);
    size_t step = data[0] >= STEP_UNIT ? 8U * (data[0] / STEP_UNIT) - 1 : bytes;
    uint64_t deadline_ns = clock_now_ns() + (data[0] & AS_ADMIN ? ADMIN_PATIENCE_NS : PATIENCE_NS);
    for (size_t at = 1; at < bytes; at += step) {
        /* A later write may name what an earlier one made. */
        while (has_jobs() && clock_left_ns(deadline_ns) > 0) {
            sched_yield();
            take_turn(ends[0], UV_RUN_NOWAIT);
        }
        deliver(ends[0], (struct iovec){(void *)(data + at), min_size(step, bytes - at)},
                at == 1 && data[0] & WITH_MEMFD ? memfd : -1);
    }
    /* A few turns, for answers. Whatever waits longer is cancelled by the close. */
    for (int i = 0; i < 64 && has_jobs(); i++) {
        sched_yield();
        take_turn(ends[0], UV_RUN_NOWAIT);
    }
    close(ends[0]);
    while (the_connection())
        uv_run(&d.loop, UV_RUN_ONCE);
    /* One input must leave nothing for the next. */
    if (!models_are_as_at_start()) {
        fuzz_daemon_stop(&d);
        fuzz_daemon_start(&d);
    }
    fuzz_daemon_await_rest(&d);
    return 0;
}
