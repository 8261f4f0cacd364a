/* rig.h: runs one hand-built step on buffers of their exact size, so that a sanitizer sees any
 * stray access. */
#pragma once

#include "backend/cpu/cpu.h"
#include "tests/unit/unit.h"

#define RIG_BUFFERS 8
#define RIG_UNITS 64
#define RIG_INSTRUCTIONS 32

struct rig {
    int64_t units;
    uint64_t seed;
    const uint64_t *unit_seeds;
    int buffer_count;
    struct buffer buffers[RIG_BUFFERS];
    void *data[RIG_BUFFERS];
    uint32_t faults[RIG_UNITS];
};

/* A number in [low, high], from a sequence that is the same in every run. */
int64_t pick(int64_t low, int64_t high);

/* Adds a buffer of small whole numbers, whose sums and products are exact. */
int rig_add(struct rig *rig, enum storage storage, gpud_dtype dtype, int64_t count);

double rig_get(const struct rig *rig, int buffer, int64_t unit, int64_t index);
void rig_set(struct rig *rig, int buffer, int64_t unit, int64_t index, double value);

/* Fails unless the element is `expected`, as the buffer's type holds that. */
void rig_expect(const struct rig *rig, int buffer, int64_t unit, int64_t index, double expected);

void rig_run(struct rig *rig, struct step step);

/* Runs the kernel with a store of its last instruction. */
void rig_run_rows(struct rig *rig, struct kernel kernel, int out, const struct access *store,
                  bool per_row);

/* Runs the instructions over the whole of buffer `out`, which is stored densely. */
void rig_run_kernel(struct rig *rig, const struct instruction *instructions, size_t count, int out);

void rig_free(struct rig *rig);

struct access dense_access(int64_t count);
