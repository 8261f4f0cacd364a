/* fusion.h: the state that the parts of fuse() share.
 *
 * Values are visited users first. A user asks for a value's elements with a request. When the
 * value's turn comes, it either joins the one kernel that asked, and passes the request on to its
 * operands, or is stored by a step of its own and loaded by all who asked.
 */
#pragma once

#include "compiler/fuse.h"
#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

/* An instruction, while its operands are still being found. */
struct term {
    struct instruction instruction;
    struct access access;
    struct term *operands[3];
    struct term *next; /* Made earlier, so it runs later. */
    int number;
};

/* A step in the making. Only kernels have terms. */
struct draft {
    struct step step;
    int buffer; /* A kernel stores its root here. */
    struct access store;
    int64_t turn_stride;
    struct value *turn;  /* Of the loop that it runs in, or NULL. */
    struct value *opens; /* Of a loop step: its own turn. */
    struct term *terms, *root;
    int operations;
    bool reads_arena, reads_input;
    struct draft *next; /* Made earlier, so it runs later. */
};

struct request {
    struct draft *kernel;
    struct access access;
    struct term **answer;
    struct request *next;
};

struct concat_note {
    struct value *latest_started; /* The latest concatenation whose first part is this value. */
    struct value *prefix;         /* An earlier concatenation of this one's first parts. */
    bool is_multiplied;           /* It is a product's left operand. */
    struct view *place;           /* NULL, or where it lies within the buffer `host`. */
    int host;
};

struct demand {
    struct request *requests;
    int buffer;            /* NO_BUFFER until the value is to be stored. */
    int transposed_buffer; /* Of a weight or of keys on the right of a matmul. */
    struct concat_note concat;

    /* Of a loop: whether any result is used, and the list of the stacked ones that are. */
    bool is_needed;
    struct value *next_stacked;
    struct list *body; /* Of a turn: the steps of its loop. */
};

struct fusion {
    struct builder *b;
    struct arrangement arrangement;
    const char *origin; /* Of the value being visited. */
    struct value *turn; /* Of the loop in which new steps run, or NULL. */
    struct region scratch, *memory;
    struct fused *out;
    struct demand *demands; /* By position. */
    struct draft *drafts;
};

/* fuse.c. Those that return a pointer give NULL on failure, and all leave errors in the builder. */
void *fusion_alloc(struct fusion *f, struct region *region, size_t count, size_t element_bytes);
struct draft *fusion_add_step(struct fusion *f, struct step step);
int fusion_add_buffer(struct fusion *f, enum storage storage, const struct value *v, size_t index);
int fusion_add_weight(struct fusion *f, struct value *v);
uint32_t fusion_add_fault(struct fusion *f, const struct value *v);
bool fusion_is_weight(const struct fusion *f, const struct value *v);

/* The buffer that will hold the value's elements, densely. */
int fusion_store(struct fusion *f, struct value *v);

/* kernels.c: a new kernel that writes the value to `buffer`, at `store`. */
struct draft *kernel_copy(struct fusion *f, struct value *v, int buffer, struct access store);

/* Likewise, but it fills the buffer with the elements that `order` visits. */
void kernel_copy_in_order(struct fusion *f, struct value *v, int buffer, struct access order);

/* Likewise, between two buffers that are like the value. */
void kernel_copy_buffer(struct fusion *f, const struct value *like, int from, int to);

/* Answers the requests for a value inside the kernels that made them, if that is possible and
 * cheap. Otherwise it leaves some, and the value must be stored. */
void kernel_inline(struct fusion *f, struct value *v);

/* Does it only join a few views of one value, as a roll, a circular padding or a rotary embedding
 * does? That value is stored anyway, so a kernel may as well read it there. */
bool is_rearrangement(const struct value *v);

/* Answers a request with a load. */
void kernel_load(struct fusion *f, struct request *request, int buffer);

/* A new kernel that computes the value itself. */
void kernel_compute(struct fusion *f, struct value *v, int buffer);

/* Numbers a kernel's terms and copies them into its step. */
void kernel_finish(struct fusion *f, struct draft *draft);

/* steps.c: adds the steps that compute a value into its buffer. */
void steps_compute(struct fusion *f, struct value *v, int buffer);

/* Adds a kernel that stores a stack of matrices with each one transposed. */
void steps_transpose(struct fusion *f, struct value *v, int buffer);

/* The value as a strided view of some buffer, which it returns. Nothing is copied if the movements
 * before it allow that and `accept`, unless NULL, likes the result. */
int steps_view(struct fusion *f, struct value *v, struct view *view,
               bool (*accept)(const struct view *view, int64_t buffer_count));

/* concats.c: takes its notes, before any value is visited. */
void concats_prepare(struct fusion *f, const struct walk *walk);

/* Has a concatenation's parts written to `place`, which is a view of the buffer. */
void concat_write(struct fusion *f, const struct value *v, int buffer, struct view place);

/* Writes a concatenation that has a place, and answers the requests that can read it there. */
void concat_fill_host(struct fusion *f, const struct value *v);

/* loops.c. The buffer that a loop's result is in already, or NO_BUFFER. */
int loop_result_buffer(struct fusion *f, struct value *result);
void loop_request_result(struct fusion *f, struct value *result, int buffer);
void loop_compute(struct fusion *f, struct value *loop);
void loop_start_carried(struct fusion *f, struct value *carried, int buffer);
