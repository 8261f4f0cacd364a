/* lane.h: the shared memory through which a local client calls the device thread.
 *
 * A caller fills a slot, sets its state, and flips its bit of the doorbell. The daemon copies the
 * slot, checks the copy, runs it, writes the answer, and swaps the state to SLOT_DONE. What the
 * state was before tells it how the caller is to be told.
 *
 * Thread: any, in either process. The daemon trusts nothing that it reads here.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/macros.h"
#include "gpud/gpud.h"

#define LANE_LAYOUT 1

#define LANE_SLOTS 64
#define MAX_LANES 64     /* For each connection. */
#define MAX_REGIONS 8192 /* Likewise. */

#define SLOT_TENSORS 32 /* Inputs and outputs together. A call with more takes the socket. */
#define SLOT_BYTES 4224 /* Not a power of two, so that slots do not compete for cache sets. */

/* A tensor's region is an id from AddRegion, or one of these. */
#define REGION_LANE 0          /* The slot's own lane. */
#define REGION_ROOM UINT32_MAX /* An output that the daemon is to place in the call's room. */
#define REGION_DEVICE (UINT32_MAX - 1) /* The device tensor whose handle is `device`. */

/* An answer's status is a gpud_status, or this: nothing ran, and `needed_bytes` of room
 * would do. */
#define ANSWER_NEEDS_ROOM 0xffff

enum slot_state {
    SLOT_DONE,     /* The client's. */
    SLOT_SPINNING, /* The caller watches the state. */
    SLOT_SLEEPING, /* The caller waits on the state as a futex. */
    SLOT_WATCHED,  /* The client wants the slot's bit in `ended`, and the bell rung. */
    SLOT_UNWANTED, /* The same, and it would rather have the call cancelled. */
};

struct slot_tensor {
    uint32_t region;
    uint16_t port; /* Of an output. Inputs are in the model's order. */
    uint8_t dtype, rank;
    uint64_t offset;
    uint64_t bytes; /* Of an output: the most that it may have, and then what it has. */
    int64_t shape[GPUD_MAX_RANK];
    uint64_t device;
};

/* A call's flags. All but the first need a daemon of revision 1. */
#define SLOT_RETRIED 1 /* As Infer's `retried`. */
#define SLOT_SEEDED 2  /* The slot's `seed` is set. */

/* The client is still copying the inputs of MIN_STREAMED_BYTES or more. Each has at least
 * `copied_steps` in STREAM_STEPS of its bytes, from the start; the others are whole. */
#define SLOT_STREAMED 16
#define STREAM_STEPS 64
#define MIN_STREAMED_BYTES (64 * KIB)

/* The slot's `row_hashes` are set. The daemon sets this in the flags of a success if the model has
 * a result cache, and otherwise clears it. */
#define SLOT_HASHED 32
#define MAX_HASHED_ROWS 64

/* With one of these as its only flag, a slot holds no call. Allocating never waits: it takes the
 * first tensor's `bytes`, and its `offset` as an id for FreeTensor, and sets its `device`. Freeing
 * takes that `device`. */
#define SLOT_ALLOC_TENSOR 4
#define SLOT_FREE_TENSOR 8

struct slot_call {
    uint32_t model;
    uint16_t input_count, output_count;
    uint64_t timeout_us; /* 0: none. */
    uint16_t flags;      /* SLOT_* */
    int16_t priority;
    uint32_t room_region;
    uint64_t room_offset, room_bytes;
};

/* They spare the daemon's threads the hashing. Wrong ones only cost their user some hits. */
struct row_hashes {
    uint64_t count;
    uint64_t of_row[MAX_HASHED_ROWS]; /* See row_hash.h. */
};

struct slot {
    alignas(128) _Atomic uint32_t state;

    /* The answer. */
    uint16_t status;
    uint16_t recent_concurrency; /* About how many requests the daemon has been holding at once. */
    union {
        uint64_t version; /* Of the model. */
        uint64_t seed;    /* Of the call, until the answer comes. */
    };
    union {
        uint64_t needed_bytes;
        uint64_t is_ephemeral; /* After a success: a restart would lose that version. */
        uint64_t was_lost;     /* After a failure: as Reply's. */
    };

    struct slot_call call;
    union {
        struct slot_tensor tensors[SLOT_TENSORS]; /* The inputs, then the outputs. */
        char error[sizeof(gpud_error)];           /* After a failure. */
        char bytes[SLOT_BYTES - 64];              /* What the tensors leave is for their data. */
        struct {
            char before_hashes[SLOT_BYTES - 640];
            struct row_hashes row_hashes; /* Data must end before them, if they are set. */
        };
        struct {
            char before_steps[SLOT_BYTES - 128];
            _Atomic uint32_t copied_steps; /* Of a call that is streamed. */
        };
    };
};

/* Bit i of each map stands for slot i. */
struct lane {
    alignas(128) _Atomic uint64_t doorbell; /* Only the client writes it. */
    _Atomic uint32_t asleep;                /* Whoever clears it must ring the bell. */
    _Atomic uint64_t unwanted;              /* Slots to look at. The daemon clears it. */

    alignas(128) _Atomic uint64_t sleepers; /* Answered, and not yet woken. */
    _Atomic uint64_t ended;                 /* Answered while watched. The client clears it. */

    struct slot slots[LANE_SLOTS];
};

_Static_assert(offsetof(struct slot, tensors) == 64 && sizeof(struct slot_tensor) == 96 &&
                   sizeof(struct lane) == 256 + LANE_SLOTS * SLOT_BYTES,
               "a change of layout needs a new LANE_LAYOUT");

static inline uint64_t slot_bit(size_t index)
{
    return UINT64_C(1) << index;
}

/* Clears the lowest bit of a map that is not 0, and returns its index. */
static inline size_t take_lowest_bit(uint64_t *map)
{
    size_t index = (size_t)__builtin_ctzll(*map);
    *map &= *map - 1;
    return index;
}

/* Client: hands a filled slot to the daemon. `bell` is the socket that came with the Welcome.
 * Returns whether the daemon had to be woken. */
bool lane_submit(struct lane *lane, size_t index, enum slot_state state, int bell);

/* Client: tells how far the inputs of a streamed call have been copied. */
void lane_note_steps(struct lane *lane, size_t index, uint32_t steps, int bell);

/* Client: asks for the call in a watched slot to be cancelled, unless it is answered. */
void lane_cancel(struct lane *lane, size_t index, int bell);

/* Client: sleeps while the state is SLOT_SLEEPING, until a wake or the deadline. Then it takes its
 * turn at waking the lane's other sleepers. */
void lane_sleep(struct lane *lane, size_t index, uint64_t deadline_ns);

/* Client: sends a sleeping caller back to look at its slot. */
void lane_rouse(struct lane *lane, size_t index);

/* Wakes up to `count` of the sleepers. One is enough, because each that wakes wakes more. */
void lane_wake(struct lane *lane, int count);

/* Both ends of the bell ring it and quiet it. Neither waits. Quieting fails if the other end is
 * closed. */
void bell_ring(int bell);
bool bell_quiet(int bell);
