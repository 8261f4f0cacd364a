/* writer.h: the state that the writers of CUDA source share.
 *
 * Each kernel is compiled alone, and is named by its job and a digest of its text. Offsets into
 * buffers stay out of the text, as do a product's sizes, so like steps share their code.
 */
#pragma once

#include "backend/cuda/source/schedule.h"

struct writer {
    const struct plan *plan;
    const struct gpu_traits *gpu;
    struct schedule *schedule;
    struct text prelude; /* The includes and definitions of the kernel that is being written. */
    void *kernel_tree;   /* The numbers of the kernels so far, by name. */
    const char *turn;    /* An expression for the turn of the innermost loop. */
    bool failed;         /* Out of memory. */
};

/* A step as a call that each of `threads` threads makes for a unit: `head`, then the pointers. */
struct step_call {
    char head[256]; /* Such as "f_12ab(call.header, unit, thread". */
    int64_t threads;
    int64_t host_units; /* As in threads.h. */
    int pointer_count;
    struct pointer pointers[MAX_STEP_READS + MAX_STORES];
};

/* Frees what only the writing needed, and says whether memory ran out. */
gpud_status writer_close(struct writer *w, gpud_error *err);

/* Zeroed memory that lives as long as the schedule. NULL if there is none. */
void *writer_alloc(struct writer *w, size_t count, size_t element_bytes);

static inline const struct buffer *writer_buffer(const struct writer *w, int buffer)
{
    return &w->plan->program.buffers[buffer];
}

/* The kernels' name for the type as it is stored. */
const char *stored_type(gpud_dtype dtype);

struct divisor divisor_of(int64_t value);

/* Adds `prefix NAME body` to the prelude, unless it is there, and frees `body`. Returns
 * the name. */
struct label writer_define(struct writer *w, const char *prefix, struct text *body);

/* Adds one of the files in kernels/ to the prelude. */
void writer_include(struct writer *w, const char *file);

/* Starts a kernel of a kind that may run outside the graph, and so touch inputs and outputs. */
void writer_begin(struct writer *w, struct text *body);

/* Ends a kernel, which takes the prelude, and frees `body`. Its arguments are `call` and `more`.
 * With `least_blocks`, that many blocks must fit on a multiprocessor. */
void writer_add_kernel(struct writer *w, const char *job, const char *more, int least_blocks,
                       struct text *body, struct generated *launch);

/* Keeps a copy of the launch as one of the node's variants. */
void writer_add_variant(struct writer *w, struct node *node, const struct generated *launch);

/* Ends a kernel that is named like its launch, and keeps that as a variant. It is dropped if it
 * needs more shared memory or pointers than there are. Returns whether it was kept. */
bool writer_end_variant(struct writer *w, struct node *node, int least_blocks, struct text *body,
                        struct generated *launch);

/* Returns the pointer's number in the launch. */
int writer_add_pointer(struct writer *w, struct generated *launch, struct pointer pointer);

/* Returns the map's number in the launch. */
int writer_add_box_map(struct writer *w, struct generated *launch, struct box_map map);

/* Writes an expression for the pointer in unit `unit`, and adds it to the launch's. NO_BUFFER is
 * a null pointer to `dtype_if_null`. */
void writer_pointer(struct writer *w, struct text *out, struct generated *launch,
                    struct pointer pointer, gpud_dtype dtype_if_null);

/* Writes the call up to its last pointer. */
void writer_call(struct writer *w, struct text *out, struct generated *launch,
                 const struct step_call *call);

/* Words for a kernel's name, such as "_add_relu". */
struct label operations_label(const struct kernel *kernel);

/* What a fused kernel's threads are laid out for. */
struct thread_goal {
    int tile_units; /* Unless 0, for a chain, whose block takes that many units. */
    bool is_few;    /* For so few units that the time is that of one thread. */
};

/* fused.c */
void fused_call(struct writer *w, const struct kernel *kernel, struct thread_goal goal,
                struct step_call *call);

/* Where a load or a store finds its elements. */
enum place {
    IN_MEMORY,
    IN_REGISTERS,
    IN_BOTH, /* Only for a store. */
};

/* How threads that hold values in registers share a kernel's rows. */
struct holding {
    int width, lanes; /* Of a packet; and the threads for a row. */
    int64_t row_length;
    char *places;         /* By instruction. */
    uint32_t first_fault; /* The launch's. */
    bool saves_registers; /* Each pass widens the packets anew. */
};

/* After its pointers, this call takes the thread's packets for each instruction that has some,
 * and then the Faults to add to. */
void fused_call_holding(struct writer *w, const struct kernel *kernel,
                        const struct holding *holding, struct step_call *call);

/* flows.c: what a node's steps do with a buffer. */
struct buffer_flow {
    bool is_read, is_written;
    bool is_inner;       /* Both: it passes between the steps. */
    bool enters, leaves; /* It is used before them, or after them. */
    int number;          /* In the order of first use, so that like nodes get the same text. */
    int first, last;     /* The steps that use it, from the node's first. */
};

/* By buffer, for the caller to free. NULL if out of memory. */
struct buffer_flow *find_flows(struct writer *w, const struct node *node);

/* schedule.c */
void write_kernel_alone(struct writer *w, const struct kernel *kernel, struct generated *launch);

/* plain.c: a scatter, a sort or a scan. */
void plain_call(struct writer *w, const struct step *step, struct step_call *call);

/* service.c */
void write_service_kernels(struct writer *w);

/* products.c: the reference; and the variants of a product, with the kernel after it if there is
 * one. */
void write_plain_product(struct writer *w, struct node *node);
void write_product_variants(struct writer *w, struct node *node, const struct step *product,
                            const struct kernel *after);

/* These add a region's variants, if it has any. An attention also gets its reference. */
void write_attention(struct writer *w, struct node *node);
void write_towers(struct writer *w, struct node *node);
void write_chains(struct writer *w, struct node *node);
void write_recurrences(struct writer *w, struct node *node);
void write_rows(struct writer *w, struct node *node);
void write_wide_rows(struct writer *w, struct node *node);

/* wgmma.c: defines `void NAME(sums, left, right, adds)`, which multiplies 64 rows by `columns`. */
enum wgmma_form {
    WGMMA_LEFT_IN_SHARED_MEMORY,
    WGMMA_LEFT_IN_REGISTERS,
    WGMMA_RIGHT_TRANSPOSED, /* And the left in registers. */
};
struct label write_wgmma(struct writer *w, gpud_dtype dtype, int columns, enum wgmma_form form);
