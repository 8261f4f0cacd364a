/* dial.h: finds a daemon and connects a socket to it. Thread: any. */
#pragma once

#include "lib/interrupt.h"

#define MAX_ADDRESS_BYTES 512

/* With an empty `address`, it tries the default sockets, and on success writes there the one that
 * answered. `origin` follows the address in a message. */
gpud_status dial(char address[MAX_ADDRESS_BYTES], const char *origin, uint64_t deadline_ns,
                 struct interrupt interrupt, int *socket, gpud_error *err);
