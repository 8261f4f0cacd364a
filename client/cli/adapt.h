/* adapt.h: fits a tensor from a file to the type and shape that a model declares. */
#pragma once

#include "cli/files/tensors.h"
#include "common/signature.h"

/* A missing batch axis is added, and a `table` is given whatever shape its rows were flattened
 * from. A shape that cannot be mended is kept, for the model's own check to report. */
struct shape adapt_shape(struct shape given, bool table, const struct port *port);

/* Appends `given` to `inputs`, in that shape, under the port's name and in its type. A conversion
 * may round a float, but fails rather than overflow or drop a fraction. */
gpud_status adapt_input(const gpud_tensor *given, bool table, const struct port *port,
                        struct tensors *inputs, gpud_error *err);
