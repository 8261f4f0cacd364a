/* strings.h: the protocol's BYTES tensors, which reach a model as the codes of their strings.
 *
 * On the wire, a string is its length, in four bytes, and then its bytes.
 * Thread: any that has the call to itself.
 */
#pragma once

#include "server/oip/call.h"

#define STRING_DATATYPE "BYTES"

/* Replaces an input's data, which is as it was on the wire, with its codes. */
gpud_status strings_read(struct oip_call *call, struct call_input *input, gpud_error *err);

/* Appends an output's strings to the call's `classes`, and sets the size of its span. */
gpud_status strings_write(struct oip_call *call, const struct string_table *table,
                          struct request_output *output, gpud_error *err);

/* The protocol's name for a port's type. */
const char *port_datatype(const struct port *port);
