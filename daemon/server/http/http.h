/* http.h: the HTTP/1.1 frontend of the Open Inference Protocol, which also serves /metrics.
 *
 * Thread: the loop.
 * Ownership: the service closes it. The backend must last until the loop has ended.
 */
#pragma once

#include "backend/backend.h"
#include "server/oip/service.h"

/* Takes `listener`, a listening socket, even on failure. */
gpud_status http_open(struct service *service, int listener, struct backend *backend,
                      gpud_error *err);
