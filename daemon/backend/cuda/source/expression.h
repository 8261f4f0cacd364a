/* expression.h: writes a kernel's instructions as statements, for V iterations at once.
 *
 * Instruction i becomes the array `r<i>`, and reads or writes through the pointer `m<i>`.
 */
#pragma once

#include "backend/cuda/source/writer.h"

/* How exact the float32 functions must be. kernels/approximate.cuh has the last two. */
enum accuracy {
    ACCURACY_FULL,
    ACCURACY_QUICK,
    ACCURACY_ROUGH,
};

struct expression {
    struct text body;
    const struct program *program;
    const struct kernel *kernel;
    enum accuracy accuracy;
    int width;     /* V */
    int64_t apart; /* How far apart a thread's iterations are. */

    /* Writes the sum's value at the thread's first iteration, less its offset, as an unsigned
     * `type`. Unsigned arithmetic wraps, which gives the right value wherever that is in range. */
    void (*write_sum)(struct expression *self, const struct access *a, const struct affine *sum,
                      int64_t unit_stride, const char *type);

    /* May be NULL. Makes a number an argument, so that like kernels share their text. */
    bool (*write_argument)(struct expression *self, int64_t number);

    uint32_t first_fault;  /* Unless 0, the launch's, so that like layers share their text. */
    bool is_computed_once; /* No other kernel must get the same bits, so it may use FMAs. */
};

enum accuracy accuracy_of(const struct plan *plan, const struct kernel *kernel);

/* Do `width` iterations that are `apart` differ in only one loop dimension of every access? */
bool kernel_allows(const struct kernel *kernel, int64_t apart, int width);

/* Are a thread's elements one aligned packet, all inside the guards or all outside? */
bool is_packet(const struct expression *e, const struct instruction *in);

/* How many elements a load's or a gather's packet has: V, or 1 if all iterations load the same. */
int packet_width(const struct expression *e, const struct instruction *in);

/* Sets `packet`, which has packet_width() elements, to what the load or gather reads. */
void write_read(struct expression *e, int number, const char *packet);

/* Defines the instruction's array. A load is taken from `packet`, or read now if that is NULL. A
 * reduction gets its identity. */
void write_instruction(struct expression *e, int number, const char *packet);

/* The instruction whose value a store takes, before any cast that the store does anyway. */
int stored_value(const struct kernel *kernel, int store);

/* With `once`, all V iterations have one index. */
void write_store(struct expression *e, int number, bool once);

/* epilogue.c: defines a struct that runs a kernel on V neighbouring sums in a row of `columns`, as
 * the product kernels expect. Loads of buffer `sums` get those. Rows are numbered through the
 * batch. */
struct epilogue_job {
    const struct kernel *kernel;
    int sums;
    int64_t columns;
    int width;
    int result;   /* Unless -1, this instruction replaces the sums, and nothing is stored. */
    int *numbers; /* Gets the sizes and strides, which then stay out of the text. May be NULL. */
};

bool can_write_epilogue(const struct epilogue_job *job);

/* Returns an expression for an instance. Its pointers are added to the launch. */
struct label write_epilogue(struct writer *w, const struct epilogue_job *job,
                            struct generated *launch);
