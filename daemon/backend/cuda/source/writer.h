/* writer.h: the state that the writers of CUDA source share.
 *
 * Functions and kernels are named by their text, and written once. Offsets into buffers stay out of
 * the text, so the many like steps of a deep or an unrolled model share their code.
 */
#pragma once

#include "backend/cuda/source/schedule.h"

struct writer {
    const struct plan *plan;
    const struct gpu_traits *gpu;
    struct schedule *schedule;
    struct kernel_name *functions;
    size_t function_count;
    bool failed; /* Out of memory. */
};

/* A step as a call that each of `threads` threads makes for a unit: `head`, then the pointers. */
struct step_call {
    char head[448]; /* Such as "f_12ab(call.header, unit, thread". */
    int64_t threads;
    bool needs_block; /* Whole blocks of BLOCK_THREADS work together. */
    int pointer_count;
    struct pointer pointers[MAX_STEP_READS + 1]; /* The last is written. NO_BUFFER is null. */
};

/* The kernels' name for the type as it is stored. */
const char *stored_type(gpud_dtype dtype);

/* Add `prefix NAME body` to the source, unless it is there, and free `body`. */
struct kernel_name writer_add_function(struct writer *w, struct text *body);
void writer_add_kernel(struct writer *w, struct text *body, struct generated *launch);

/* Adds one of the files in kernels/. */
void writer_include(struct writer *w, const char *file);

/* NULL if out of memory. */
struct generated *writer_add_variant(struct writer *w, struct variants *variants);

void writer_add_pointer(struct writer *w, struct generated *launch, struct pointer pointer);

/* Writes an expression for the pointer in unit `unit`, and adds it to the launch's. */
void writer_pointer(struct writer *w, struct text *out, struct generated *launch,
                    struct pointer pointer, gpud_dtype dtype_if_null);

/* fused.c */
void fused_call(struct writer *w, const struct kernel *kernel, struct step_call *call);

/* plain.c: any step but a kernel or a matmul; and a convolution's epilogue alone. */
void plain_call(struct writer *w, const struct step *step, struct step_call *call);
void finish_call(struct writer *w, const struct conv *conv, struct step_call *call);

/* chain.c: adds the schedule's chains, if its last stages allow any. */
void write_chains(struct writer *w);

/* convolutions.c: each adds the stage's variants, if it has any. */
void write_tiled_convs(struct writer *w, struct stage *stage);
void write_towers(struct writer *w, struct stage *stage);

/* attention.c */
bool can_fuse_attention(struct writer *w, const struct attention *a);
void write_attention(struct writer *w, const struct attention *a, struct generated *launch);
