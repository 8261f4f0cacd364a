/* shelf.h: lets executables share what is slow to make and names no memory: loaded kernels and
 * tuned products. So a model with new weights has only its graphs to capture.
 *
 * Thread: any loader.
 * Ownership: an item counts its users, and the last one frees it.
 */
#pragma once

#include <pthread.h>

#include "base/digest.h"

/* Its maker embeds it, and is its first user. */
struct shelf_item {
    struct digest key; /* First, so that a pointer to a key can be searched for. */
    size_t users;
    void (*free)(struct shelf_item *self);
};

struct shelf {
    pthread_mutex_t lock;
    void *items; /* A tree, by key. */
};

#define EMPTY_SHELF ((struct shelf){PTHREAD_MUTEX_INITIALIZER})

/* Counts one more user of the item, or returns NULL if there is none. */
struct shelf_item *shelf_take(struct shelf *shelf, struct digest key);

/* Lets others take an item that is complete. If its key is there already, or there is no memory,
 * it stays its maker's alone. */
void shelf_offer(struct shelf *shelf, struct shelf_item *item);

/* Also for an item that was never offered. */
void shelf_drop(struct shelf *shelf, struct shelf_item *item);
