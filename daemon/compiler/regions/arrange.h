/* arrange.h: the passes over steps, which merge kernels and group steps into regions.
 *
 * They work on a tree of blocks, in which steps are cheap to move. arrange() then lists it as the
 * program's steps. Errors are left in the builder.
 */
#pragma once

#include "backend/backend.h"
#include "common/list.h"
#include "common/text.h"
#include "ir/builder.h"

enum stage {
    STAGE_ENTRY,
    STAGE_MIDDLE,
    STAGE_EXIT,
    STAGE_COUNT,
};

/* A step in a block, which is a list of them. A loop or a region has a block as its body. */
struct item {
    struct step step;
    struct list in_block, body;
    struct list *block;
};

/* `writer` and `reader` are the last of their kind. */
struct buffer_use {
    struct item *writer, *reader;
    int writers, readers;
};

struct arrangement {
    struct builder *b;
    const struct target *target; /* NULL while constants are folded, which needs no regions. */
    struct program *program;
    struct region *memory, *scratch; /* The program's, and what goes when it is complete. */
    struct list stages[STAGE_COUNT];
    struct buffer_use *uses;
    struct value *const *weights; /* What each of the program's is computed from. */
    struct text notes;            /* Why regions were declined. */
};

static inline struct item *item_at(struct list *link)
{
    return CONTAINER_OF(link, struct item, in_block);
}

/* Those that return a pointer give NULL on failure. */
void *arrange_alloc(struct arrangement *a, struct region *region, size_t count,
                    size_t element_bytes);

/* A new item in `block`, before `place`. */
struct item *item_add(struct arrangement *a, struct list *block, struct list *place,
                      struct step step);
void item_move(struct item *item, struct list *block, struct list *place);

/* Makes a region of the items from `first` to `last`, which are in one block. */
struct item *items_group(struct arrangement *a, struct item *first, struct item *last,
                         struct step_region region);

/* Makes `first` and the later `second` neighbours by moving one of them, if what lies between them
 * allows that. */
bool items_bring_together(struct item *first, struct item *second);

/* Adds the names in `more` to the step's nodes. */
void step_add_nodes(struct arrangement *a, struct step *step, const char *more);

/* Fills in which instructions are the same along a row. */
void mark_per_row(struct instruction *list, int count, int64_t row_length);

/* Makes the kernel visit its iterations in the given order. False, and no change, if it cannot. */
bool kernel_reorder(struct arrangement *a, struct kernel *kernel, const struct access *order);

/* bands.c: rewrites the attention's softmax, and narrows its band. */
void find_bands(struct arrangement *a, struct attention *attention);

/* Runs the passes, and sets the program's steps. */
void arrange(struct arrangement *a);

/* The passes, in order. Each works on one block, and needs `uses` to be current. */
void merge_kernels(struct arrangement *a, struct list *block);
void drop_unread_stores(struct arrangement *a, struct list *block);
void find_attentions(struct arrangement *a, struct list *block);
void find_epilogues(struct arrangement *a, struct list *block);
void find_towers(struct arrangement *a, struct list *block);
void find_rows(struct arrangement *a, struct list *block); /* Not in loops. */
void find_chains(struct arrangement *a);                   /* On the middle, with the exit. */

/* Moves a kernel that reads nothing, such as the zeros that a scatter adds to, beside an earlier
 * kernel, whose launch it then shares. */
void hoist_fills(struct list *block);
