#include "device/scheduling/copy_list.h"

#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/uncached_copy.h"

#define LEAST_LISTED_BYTES (8 * KIB)

/* Each helper must have about as much to do as its wake takes. */
#define BYTES_PER_HELPER (192 * KIB)

/* A helper that is polling takes a copy well within this. */
#define HEAD_START_NS (20 * NS_PER_US)

static void copy_now(const struct listed_copy *copy)
{
    if (copy->port) {
        const int64_t count = (int64_t)(copy->bytes / copy->port->unit_bytes);
        (copy->is_output ? plan_port_unpack_padded : plan_port_pack_padded)(
            copy->port, copy->actual, copy->from, count, 0, count, copy->to);
    } else if (!copy->is_output) {
        uncached_copy(copy->to, copy->from, copy->bytes);
    } else {
        memcpy(copy->to, copy->from, copy->bytes);
    }
}

static void add(struct copy_list *list, struct listed_copy copy)
{
    if (copy.bytes >= LEAST_LISTED_BYTES && list->count < MAX_LISTED_COPIES)
        list->copies[list->count++] = copy;
    else if (copy.bytes > 0)
        copy_now(&copy);
}

void copy_list_add(struct copy_list *list, void *to, const void *from, size_t bytes)
{
    add(list, (struct listed_copy){false, to, from, bytes});
}

void copy_list_add_padded(struct copy_list *list, const struct plan_port *port,
                          const struct plan_port *actual, const void *from, int64_t count, void *to)
{
    add(list,
        (struct listed_copy){false, to, from, (size_t)count * port->unit_bytes, port, actual});
}

void copy_list_add_output(struct copy_list *list, const struct plan_port *port,
                          const struct plan_port *actual, const void *from, int64_t count, void *to)
{
    add(list, (struct listed_copy){true, to, from, (size_t)count * port->unit_bytes,
                                   actual ? port : NULL, actual});
}

/* A helper that comes late may find a later batch's copies, which serves as well. Thread: any. */
static bool make_copy(struct copy_list *list)
{
    size_t left = list->unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&list->unclaimed, &left, left - 1))
        continue;
    if (left == 0)
        return false;
    copy_now(&list->copies[left - 1]);
    list->unfinished--;
    return true;
}

static void help(struct task *task)
{
    struct copy_helper *helper = CONTAINER_OF(task, struct copy_helper, task);
    struct copy_list *list = helper->list;
    helper->is_posted = false;
    while (make_copy(list))
        continue;
}

bool copy_list_start(struct copy_list *list, struct workers *helpers, size_t most_helpers,
                     bool is_busy)
{
    const size_t count = list->count;
    if (count == 0)
        return false;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += list->copies[i].bytes;
    list->count = 0;
    list->unfinished = count;
    list->unclaimed = count;
    const size_t wanted =
        min_size(min_size(bytes / BYTES_PER_HELPER, count - !is_busy), most_helpers);
    list->joins_ns = wanted > 0 && is_busy ? clock_now_ns() + HEAD_START_NS : 0;
    for (struct copy_helper *helper = list->helpers; helper < list->helpers + wanted; helper++) {
        if (atomic_exchange(&helper->is_posted, true))
            continue;
        helper->task.run = help;
        helper->list = list;
        workers_post(helpers, &helper->task);
    }
    while (wanted == 0 && !copy_list_advance(list))
        continue;
    return wanted > 0;
}

bool copy_list_advance(struct copy_list *list)
{
    if (list->unclaimed > 0 && clock_now_ns() >= list->joins_ns)
        make_copy(list);
    return list->unfinished == 0;
}
