/* copy_list.h: the large copies into and out of one batch's staging, which helpers share with the
 * device thread.
 *
 * One core copies a few GB a second, which is less than a GPU takes of rows as large as a Go board.
 * The device thread makes one of the copies in each turn, so a batch never waits for a helper to
 * wake. While it has other batches to attend to, it first gives the helpers a moment.
 *
 * Thread: the device thread. A zeroed struct is empty, and must outlive the helpers.
 */
#pragma once

#include "device/workers.h"
#include "ir/plan.h"

#define MAX_LISTED_COPIES 256
#define MAX_COPY_HELPERS 5

struct copy_list {
    struct listed_copy {
        bool is_output; /* It comes from the staging. */
        void *to;
        const void *from;
        size_t bytes;
        const struct plan_port *port,
            *actual; /* NULL, unless it pads whole units, or strips their padding. */
    } copies[MAX_LISTED_COPIES];
    size_t count;
    uint64_t joins_ns; /* When the device thread begins to copy too. */

    /* Shared with the helpers. */
    atomic_size_t unclaimed, unfinished;
    struct copy_helper {
        struct task task;
        struct copy_list *list;
        atomic_bool is_posted;
    } helpers[MAX_COPY_HELPERS];
};

/* A small copy, or one that does not fit in the list, is made at once. */
void copy_list_add(struct copy_list *list, void *to, const void *from, size_t bytes);

/* Likewise for plan_port_pack_padded() of `count` units that follow one another at `from`. */
void copy_list_add_padded(struct copy_list *list, const struct plan_port *port,
                          const struct plan_port *actual, const void *from, int64_t count,
                          void *to);

/* Likewise for `count` units of a dense output. `actual` is NULL unless the port is padded. */
void copy_list_add_output(struct copy_list *list, const struct plan_port *port,
                          const struct plan_port *actual, const void *from, int64_t count,
                          void *to);

/* Returns whether copies are now under way. A few are made at once instead. `most_helpers` is
 * at most MAX_COPY_HELPERS. */
bool copy_list_start(struct copy_list *list, struct workers *helpers, size_t most_helpers,
                     bool is_busy);

/* Makes one of the copies if any is due, and returns whether all have ended. */
bool copy_list_advance(struct copy_list *list);
