#include "backend/cuda/shelf.h"

#include <search.h>

struct shelf_item *shelf_take(struct shelf *shelf, struct digest key)
{
    pthread_mutex_lock(&shelf->lock);
    struct shelf_item *const *found = tfind(&key, &shelf->items, digest_compare);
    struct shelf_item *item = found ? *found : NULL;
    if (item)
        item->users++;
    pthread_mutex_unlock(&shelf->lock);
    return item;
}

void shelf_offer(struct shelf *shelf, struct shelf_item *item)
{
    pthread_mutex_lock(&shelf->lock);
    tsearch(item, &shelf->items, digest_compare);
    pthread_mutex_unlock(&shelf->lock);
}

void shelf_drop(struct shelf *shelf, struct shelf_item *item)
{
    pthread_mutex_lock(&shelf->lock);
    bool was_last = --item->users == 0;
    struct shelf_item *const *found = tfind(item, &shelf->items, digest_compare);
    if (was_last && found && *found == item)
        tdelete(item, &shelf->items, digest_compare);
    pthread_mutex_unlock(&shelf->lock);
    if (was_last)
        item->free(item);
}
