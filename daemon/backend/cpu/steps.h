/* steps.h: runs each kind of step for a batch. Nothing here allocates or fails. Thread: any. */
#pragma once

#include "backend/backend.h"

/* Where a batch's memory is. */
struct batch_memory {
    const struct buffer *buffers;
    const struct launch *launch;
    void *const *weights;
    char *arena;   /* Laid out for the launch's units. */
    void *scratch; /* As much as the step asks for, aligned to ARENA_ALIGNMENT. */
    int64_t turn;  /* Of the innermost loop. */
    uint32_t overflow_fault, loop_fault;
};

/* Where a unit's part of a buffer starts. NULL for NO_BUFFER, and perhaps for an empty one. */
char *batch_address(const struct batch_memory *memory, int buffer, int64_t unit);

/* Scratch for up to `units` units. */
size_t kernel_scratch_bytes(const struct kernel *kernel, int64_t units);
size_t matmul_scratch_bytes(const struct matmul *matmul, const struct buffer *buffers);
size_t conv_scratch_bytes(const struct conv *conv, const struct buffer *buffers);
size_t sort_scratch_bytes(const struct lines *lines);

/* `arena` holds the program's arena for the launch's units, and then the steps' scratch. */
struct batch_memory batch_memory_of(const struct program *program, void *const *weights,
                                    const struct launch *launch, void *arena);

void run_step(const struct step *step, const struct batch_memory *memory);
void run_kernel(const struct kernel *kernel, const struct batch_memory *memory);
void run_matmul(const struct matmul *matmul, const struct batch_memory *memory);
void run_conv(const struct conv *conv, const struct batch_memory *memory);
void run_scatter(const struct scatter *scatter, const struct batch_memory *memory);
void run_sort(const struct lines *lines, const struct batch_memory *memory);
void run_scan(const struct lines *lines, const struct batch_memory *memory);
