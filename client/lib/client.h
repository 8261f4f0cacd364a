/* client.h: what lies behind the API's handles. Thread: any. */
#pragma once

#include "base/region.h"
#include "buffer.h"
#include "dial.h"
#include "link.h"

struct gpud_client {
    _Atomic(struct link *) link; /* The newest, which leads to the older ones; or NULL. */
    uint64_t timeout_us;
    struct greeting greeting; /* Owns the token. */
    struct buffer_table buffers;

    pthread_mutex_t connect_lock;
    char address[MAX_ADDRESS_BYTES];
    uint32_t generation;

    pthread_mutex_t lock; /* Held only briefly, and across a fork. */
    struct list models, queues;
    struct list in_process;
    unsigned forks; /* How many forks lie between the process that made it and this one. */
};

/* What a daemon calls something, together with the generation of the link on which it does. */
typedef _Atomic uint64_t ticket;

static inline void ticket_set(ticket *t, const struct link *link, uint32_t number)
{
    *t = (uint64_t)link->generation << 32 | number;
}

/* False if it is from another link, or was never set. */
static inline bool ticket_get(const ticket *t, const struct link *link, uint32_t *number)
{
    uint64_t value = *t;
    *number = (uint32_t)value;
    return value >> 32 == link->generation;
}

struct gpud_model {
    gpud_client *client;
    const char *name;
    uint64_t version;
    size_t input_count, output_count;
    gpud_port *inputs, *outputs;
    ticket handle;
    _Atomic float room_ratio; /* Bytes of output for each byte of input, as last seen. */
    struct list in_client;
    struct region memory;
};

/* A live link, which is a new one if the last has died. */
gpud_status client_link(gpud_client *client, uint64_t deadline_ns, struct link **out,
                        gpud_error *err);

/* The deadline of something that starts now and has no timeout of its own. */
uint64_t client_deadline(const gpud_client *client);

/* Adds to, or takes from, one of the client's lists. */
void client_adopt(gpud_client *client, struct list *list, struct list *item);
void client_forget(gpud_client *client, struct list *item);

/* Opens the model again if the link is new to it. */
gpud_status model_handle(gpud_model *model, struct link *link, uint64_t deadline_ns,
                         uint32_t *handle, gpud_error *err);

void queue_close_item(struct list *in_client);

/* Copies a caller's options, from this or another release, over a zeroed struct of `bytes`. Each
 * starts with its size and its flags. */
gpud_status options_read(const void *given, void *options, size_t bytes, uint32_t known_flags,
                         gpud_error *err);

/* For an argument that must not be NULL. */
#define missing(err, what) error_set(err, GPUD_INVALID, "%s: %s is NULL", __func__, what)
