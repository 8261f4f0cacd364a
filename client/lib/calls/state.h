/* state.h: what an actor carries from one call to the next, in device tensors.
 *
 * Each carried value has two tensors. A call reads one and writes the other, and only its success
 * swaps them, so a call that fails or is given up leaves the state as it was.
 *
 * Thread: whichever has taken it. One call or function uses a state at a time.
 */
#pragma once

#include "lib/client.h"

struct client_call;

struct carried {
    gpud_tensor input; /* Its name, type and shape; `device` holds the present value. */
    const char *output;
    gpud_device_tensor next;
};

struct gpud_state {
    gpud_client *client;
    struct list in_client;
    atomic_bool is_taken;
    bool is_zero;       /* It was reset, so `zeros` stands for the present values. */
    bool next_is_stale; /* A call that was given up may yet write the `next` tensors. */
    void *zeros;        /* As large as the largest value. */

    /* The tensors of the call that has taken it: the caller's, and then the carried ones. */
    gpud_tensor *tensors, *callers_outputs;
    size_t tensor_capacity;

    struct region names;
    size_t count;
    struct carried carried[];
};

/* Takes the state for the call, and adds its tensors to the call's. `*input_count` is updated. */
gpud_status state_join_call(gpud_state *state, struct client_call *call, size_t *input_count,
                            gpud_error *err);

/* Before the outputs are delivered: can the `index`th of the call, of this size, be carried? */
gpud_status state_check_output(const struct client_call *call, size_t index, size_t bytes,
                               gpud_error *err);

/* After they are: hands the caller its own, and makes the carried ones the present values. */
void state_advance(struct client_call *call);

void state_release(gpud_state *state);
