/* sequence.h: the sequence extension. The calls that name one sequence run one at a time, in order,
 * on any connection, and the daemon carries the model's state from each to the next.
 *
 * As for a native client's state, a value has two places in a device tensor: a call reads one and
 * writes the other, and only its success swaps them. A value stays on the host if its shape may
 * change, if it is small enough to decide a shape, or if clients may ask for it.
 *
 * Thread: the loop.
 */
#pragma once

#include "server/oip/call.h"
#include "server/oip/models.h"

#define MAX_SEQUENCES 65536

/* Gives the call its turn. If that is false and the call has not failed, it waits, and its `task`
 * is posted to the loop when it should ask again. */
bool sequence_join(struct oip_call *call, const struct model_view *model);

/* For a call whose turn it is: whose request this is to be, or NULL for its own connection's. */
struct device_client *sequence_device_client(const struct oip_call *call);

/* Adds the controls and the states to a request that has the client's tensors. */
gpud_status sequence_fill_request(struct oip_call *call, const struct sequence_spec *spec,
                                  gpud_error *err);

/* Ends the call's turn, if it has one. A call that succeeded advances the state, or fails here. */
void sequence_leave(struct oip_call *call);

/* Once no call is left. Accepts NULL. */
void sequences_close(struct sequences *all);
