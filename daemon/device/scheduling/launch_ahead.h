/* launch_ahead.h: launches a lone caller's next batch before its call has come.
 *
 * A launch takes several microseconds to reach the GPU, which is much of a small model's latency.
 * So once short batches have followed each other with the same plan and size, and with addresses
 * that repeat, the next one is launched behind each, and waits at the backend's gate. If the next
 * call makes that very batch, the gate is opened. Anything else withdraws it.
 *
 * Thread: device thread only.
 * Ownership: a batch that was launched ahead holds its runner and its model as a request does,
 * until it is opened or has ended.
 */
#pragma once

#include "backend/backend.h"

struct device;
struct runner;
struct stream;

/* A caller may take turns among this many sets of buffers. */
#define MAX_ADDRESS_PERIOD 8

struct port_addresses {
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
};

/* Batches that were alike, alone on the device, and close together. */
struct streak {
    const struct runner *runner; /* Only to be compared. NULL if there is no streak. */
    const struct stream *stream;
    int64_t units;
    const uint64_t *unit_seeds;
    uint64_t length, ended_ns;
    uint64_t period;   /* After which the addresses come again; 0 if they have not. */
    uint64_t foreseen; /* How many of the last batches had the addresses that it foretold. */
    struct port_addresses recent[MAX_ADDRESS_PERIOD]; /* A ring. */
};

struct launch_ahead {
    uint64_t max_gap_ns, max_run_ns; /* Between the batches of a streak, and of each. */
    struct streak streak;

    struct runner *runner; /* NULL unless a batch was launched ahead. */
    struct stream *stream;
    uint64_t withdrawn_ns; /* 0 while it waits. */
};

/* Takes the backend's `gate_wait_ns`. A zeroed struct launches nothing ahead. */
void launch_ahead_init(struct launch_ahead *ahead, uint64_t gate_wait_ns);

/* A free stream for the next batch: the one on which it may be waiting already, and not one that a
 * withdrawn batch still occupies. NULL if there is none. */
struct stream *launch_ahead_choose_stream(struct device *device);

/* Opens the gate if the stream's staged batch waits there. If not, that batch must be launched. */
bool launch_ahead_claim(struct device *device, struct stream *stream);

/* After a batch has been claimed or launched: launches the next one, if it can be foreseen. */
void launch_ahead_follow(struct device *device, struct stream *stream);

/* When a batch has ended. False if it had given up before its gate was opened, and must be
 * launched. */
bool launch_ahead_confirm(struct device *device, struct stream *stream);

/* Withdraws a batch that is no longer expected, and lets go of one that has ended. */
void launch_ahead_tend(struct device *device);
