/* call.h: one inference, from the caller's tensors to a lane or the socket, and back.
 *
 * Thread: one at a time.
 * Ownership: it borrows the tensors. From call_prepare() on, it needs call_end().
 */
#pragma once

#include "common/signature.h"
#include "lib/client.h"

struct client_call {
    gpud_model *model;
    const gpud_tensor *inputs;
    gpud_tensor *outputs;
    size_t output_count;
    uint64_t timeout_us;
    uint64_t *version;
    int16_t priority;
    bool is_seeded;
    uint64_t seed;
    gpud_state *state; /* Taken until call_end(); or NULL. */

    struct link *home; /* The link that holds its device tensors, and so must run it; or NULL. */
    unsigned tries, losses;
    struct link *link;
    uint32_t handle;
    struct pending pending; /* Has the deadline, and the client slot of a call on a lane. */

    /* On a lane. */
    size_t input_bytes, room_bytes;
    const char *room; /* Where the daemon puts the outputs that are not in buffers. */
    uint32_t in_room; /* A bit for each of them. */

    size_t hashed_rows; /* 0 if the slot has no hashes. */
    bool is_streamed;
    size_t large_input_count; /* Those that filling the slot has left to be copied. */
    struct copy_part large_inputs[SLOT_TENSORS];

    uint8_t input_of_port[MAX_PORTS], port_of_output[MAX_PORTS];
};

/* An output as the daemon describes it. `data` is NULL if it is in place already. */
struct result {
    uint32_t dtype;
    size_t rank;
    const int64_t *shape;
    const void *data;
    size_t bytes;
};

/* Checks the arguments, and resolves their names. */
gpud_status call_prepare(struct client_call *call, gpud_model *model, const gpud_tensor *inputs,
                         size_t input_count, gpud_tensor *outputs, size_t output_count,
                         const gpud_call_options *options, gpud_error *err);

bool call_takes_lane(const struct client_call *call);

static inline size_t call_max_output_bytes(const gpud_tensor *output)
{
    return output->data || output->device ? output->bytes : SIZE_MAX;
}

/* Fills all of the caller's outputs, or fails and allocates none. */
gpud_status call_deliver(struct client_call *call, const struct result *results, uint64_t version,
                         gpud_error *err);

/* Lets go of what a try holds. Another may follow. */
void call_release(struct client_call *call);

/* Releases the last try, and the call's carried state. */
void call_end(struct client_call *call);

/* call_retry.c */

/* The link whose turn it is, or NULL if none serves now. */
struct link *call_find_link(const struct client_call *call);

gpud_status call_begin_try(struct client_call *call, struct link *link, gpud_error *err);

/* Decides from a try's status whether to try again. Call it once for each try. It takes no lock. */
bool call_is_retried(struct client_call *call, gpud_status status);

/* Turns the status of a call's last try into the status that the caller gets. */
gpud_status call_give_up(const struct client_call *call, gpud_status status, gpud_error *err);

/* call_lane.c */

/* Writes the call into a slot of a lane, and first takes one if the call has none. */
gpud_status call_fill_slot(struct client_call *call, gpud_error *err);

/* The same, and then submits it and waits. The daemon starts while large inputs are copied. */
gpud_status call_run_in_slot(struct client_call *call, gpud_error *err);

/* True if the answer says that the outputs need more room. It notes the size for the next
 * call_fill_slot(). */
bool call_needs_room(struct client_call *call);

gpud_status call_read_slot(struct client_call *call, gpud_error *err);

/* call_socket.c */

/* With `wait`, it returns once the reply has come. Otherwise it returns as link_send() does. */
gpud_status call_send(struct client_call *call, bool wait, gpud_error *err);

/* The same, as any command whose message is an Infer. */
gpud_status call_send_as(struct client_call *call, Gpud__Request__CommandCase command, bool wait,
                         gpud_error *err);

gpud_status call_read_reply(struct client_call *call, gpud_error *err);
