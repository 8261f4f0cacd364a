/* client.h: what lies behind the API's handles. Thread: any. */
#pragma once

#include "common/region.h"
#include "common/string_codes.h"
#include "lib/memory/buffer.h"
#include "lib/memory/copiers.h"
#include "lib/transport/routes.h"

struct gpud_client {
    _Atomic(struct link *) link; /* The newest link of any route. Older ones are chained to it. */
    size_t route_count;
    uint64_t timeout_us;
    struct greeting greeting; /* Owns the token. */
    struct interrupt interrupt;
    struct buffer_table buffers;
    struct copiers copiers;

    struct route routes[MAX_ROUTES];
    atomic_size_t turns; /* Of calls, among several routes. */
    atomic_bool closing; /* Ends the dialers. */

    pthread_mutex_t lock; /* Held only briefly, and across a fork. */
    pthread_cond_t attempt_ended;
    uint32_t generation;
    struct list models, queues, states;
    struct list in_process;
    unsigned forks; /* How many forks lie between the process that made it and this one. */
};

/* The id that each daemon has given to a model or a buffer, with the generation of the link on
 * which that id is valid. */
typedef struct {
    _Atomic uint64_t by_route[MAX_ROUTES];
} remote_id;

static inline void remote_id_set(remote_id *t, const struct link *link, uint32_t number)
{
    t->by_route[link->route] = (uint64_t)link->generation << 32 | number;
}

/* False if it is from another link, or was never set. */
static inline bool remote_id_get(const remote_id *t, const struct link *link, uint32_t *number)
{
    uint64_t value = t->by_route[link->route];
    *number = (uint32_t)value;
    return value >> 32 == link->generation;
}

struct gpud_model {
    gpud_client *client;
    const char *name;
    uint64_t version;
    size_t input_count, output_count;
    gpud_port *inputs, *outputs;
    struct string_table strings;
    const char *structure; /* Or NULL. */
    remote_id handle;

    /* On each route's link: twice the highest version that answered, plus one if it
     * is ephemeral. */
    _Atomic uint64_t answered[MAX_ROUTES];
    _Atomic float room_ratio;     /* Bytes of output for each byte of input, as last seen. */
    atomic_bool has_result_cache; /* As last seen. */
    struct list in_client;
    struct region memory;
};

/* The link of the first route that serves. While none does, it waits for one until the deadline. */
gpud_status client_link(gpud_client *client, uint64_t deadline_ns, struct link **out,
                        gpud_error *err);

/* Should a request that ended on `link` with this status be made again, on the next link? */
bool client_should_retry(struct link *link, gpud_status status, uint64_t deadline_ns);

/* The deadline of something that starts now and has no timeout of its own. */
uint64_t client_deadline(const gpud_client *client);

/* Adds to, or takes from, one of the client's lists. */
void client_adopt(gpud_client *client, struct list *list, struct list *item);
void client_forget(gpud_client *client, struct list *item);

/* Opens the model again if the link is new to it. */
gpud_status model_handle(gpud_model *model, struct link *link, uint64_t deadline_ns,
                         uint32_t *handle, gpud_error *err);

/* Remembers the newest version that answered, so that a restart cannot silently take the model back
 * to older weights. */
static inline void model_note_answer(gpud_model *model, const struct link *link, uint64_t version,
                                     bool is_ephemeral)
{
    uint64_t answered = 2 * version + is_ephemeral;
    if (answered > model->answered[link->route])
        model->answered[link->route] = answered;
}

/* The live link that the tensor was made on. It never outlives that one. */
gpud_status device_find_link(const gpud_client *client, gpud_device_tensor tensor,
                             struct link **out, gpud_error *err);

/* For gpud_close(). */
void queue_close_item(struct list *in_client);
void state_close_item(struct list *in_client);

/* Copies a caller's options, from this or another release, over a zeroed struct of `bytes`. Each
 * starts with its size and its flags. */
gpud_status options_read(const void *given, void *options, size_t bytes, uint32_t known_flags,
                         gpud_error *err);

#define later_option(err) \
    error_set(err, GPUD_UNSUPPORTED, "an option is set that libgpud %s lacks", GPUD_VERSION)

/* For an argument that must not be NULL. */
#define missing(err, what) error_set(err, GPUD_INVALID, "%s: %s is NULL", __func__, what)
