/* grpc.h: the gRPC frontend of the Open Inference Protocol, over HTTP/2 without TLS.
 *
 * Thread: the loop.
 * Ownership: the service closes it.
 */
#pragma once

#include "server/oip/service.h"

/* Takes `listener`, a listening socket, Unix or TCP, even on failure. */
gpud_status grpc_open(struct service *service, int listener, gpud_error *err);
