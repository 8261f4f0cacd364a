/* profile.h: the CPU backend's `profile` operation. Thread: any. */
#pragma once

#include "backend/cpu/steps.h"

/* `arena` is as large as a stream's, and no batch uses it meanwhile. */
gpud_status profile_plan(const struct plan *plan, void *const *weights, int64_t units, char *arena,
                         const struct profile_sink *sink, gpud_error *err);
