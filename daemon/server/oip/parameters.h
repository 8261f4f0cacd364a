/* parameters.h: the parameters of an inference and of its tensors, and what they mean for its
 * request. Those that gpud does not know are ignored.
 *
 * Thread: any that has the call to itself.
 */
#pragma once

#include "server/oip/call.h"

struct parameter {
    const char *key;
    bool is_count, is_flag; /* A count is a whole number from 0. */
    uint64_t value;         /* Of either. */
    const char *text;       /* NULL unless it is a string. */
};

gpud_status parameter_read(struct oip_call *call, struct parameter parameter, gpud_error *err);

/* `output` is NULL for an input's. */
gpud_status parameter_read_for_tensor(struct call_output *output, struct parameter parameter,
                                      gpud_error *err);

/* Sets the request's priority and timeout. `config` may be NULL. */
void parameters_schedule(struct oip_call *call, const struct triton_config *config);
