/* quick.h: the schedules of the quick tier. Its few kernels are the same for every plan, so they
 * are compiled once for a GPU. They take a step as data, and work on a batch's true units, so one
 * graph serves every batch size.
 */
#pragma once

#include "backend/cuda/source/schedule.h"

/* As schedule_make(), with only launches and loops for nodes. GPUD_UNSUPPORTED if a step is
 * beyond the interpreter. With no plan, the schedule has just the kernels. */
gpud_status schedule_make_quick(const struct plan *plan, const struct gpu_traits *gpu,
                                struct schedule *out, gpud_error *err);
