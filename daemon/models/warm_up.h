/* warm_up.h: reads the calls that a model should be compiled for when it loads.
 *
 * Commas part the calls, and blanks a call's shapes. "ids=1x64" is one input's shape, and "1x64"
 * is that of every input whose shape varies and is not named. Any other input has its declared
 * shape, with one row.
 *
 * Thread: any.
 */
#pragma once

#include "common/region.h"
#include "device/plans/model.h"

/* Sets the origin's calls, whose small inputs are all zeros. */
gpud_status warm_up_read(const char *text, const struct signature *signature, struct region *memory,
                         struct model_origin *out, gpud_error *err);
