/* The backend of gpud-gpu-plans, a daemon for tests: the CPU, running the plans that a GPU would
 * get. That tests the passes for tensor cores on a machine with no GPU. An attention stays in its
 * steps, since only a GPU can run it without memory for the scores.
 */
#include "backend/backend.h"

/* The linker sends the daemon's call here. NOLINTBEGIN(bugprone-reserved-identifier) */
__typeof__(backend_open) __real_backend_open, __wrap_backend_open;

gpud_status __wrap_backend_open(const struct backend_options *options, struct backend **out,
                                gpud_error *err)
{
    gpud_status status = __real_backend_open(options, out, err);
    if (status == GPUD_OK) {
        (*out)->target.tensor_cores = true;
        (*out)->target.reads_host = false;
    }
    return status;
}
/* NOLINTEND(bugprone-reserved-identifier) */
