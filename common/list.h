/* list.h: a circular list whose links live in its items. It allocates nothing.
 *
 * A head, and a link that is in no list, point to themselves.
 */
#pragma once

#include <stdbool.h>

#include "common/macros.h"

struct list {
    struct list *next, *previous;
};

/* The body may remove and free the item at `link`, but no other. */
#define LIST_EACH(link, head)                                                                \
    for (struct list * (link) = (head)->next, *link##_next = (link)->next; (link) != (head); \
         (link) = link##_next, link##_next = (link)->next)

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_is_empty(const struct list *list)
{
    return list->next == list;
}

/* Puts `link` before `place`: at the end of the list, if that is its head. */
static inline void list_append(struct list *place, struct list *link)
{
    link->next = place;
    link->previous = place->previous;
    place->previous->next = link;
    place->previous = link;
}

/* Harmless for a link that is in no list. */
static inline void list_remove(struct list *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

static inline void list_move_to_end(struct list *head, struct list *link)
{
    list_remove(link);
    list_append(head, link);
}

/* Removes the first link and returns it, or NULL. */
static inline struct list *list_pop(struct list *head)
{
    struct list *first = head->next;
    if (first == head)
        return NULL;
    head->next = first->next;
    first->next->previous = head;
    list_init(first);
    return first;
}
