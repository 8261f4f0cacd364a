/* idle.h: closes HTTP and gRPC connections that do no work, so that they cannot keep out a health
 * check or a caller.
 *
 * Thread: the loop.
 *
 * A client is anonymous if the daemon asks it for the token and it has not shown that yet. An
 * anonymous client is closed after a short time with no request. Any idle client may be closed when
 * its frontend has too many.
 */
#pragma once

#include "server/oip/service.h"

/* How many connections a frontend keeps before it closes idle ones for new ones. */
size_t idle_connection_limit(void);

/* Starts to watch a new client, and closes another if that makes too many. */
void idle_watch(struct client *client);

/* Harmless for a client that is no longer watched. */
void idle_forget(struct client *client);

/* Around each request of a client. */
void idle_begin_request(struct client *client);
void idle_end_request(struct client *client);

/* To be called about once a second. */
void idle_sweep(struct service *service);
