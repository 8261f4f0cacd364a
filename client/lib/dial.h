/* dial.h: finds a daemon and connects a socket to it. Thread: any. */
#pragma once

#include "base/error.h"

#define MAX_ADDRESS_BYTES 512

/* With an empty `address`, it tries $GPUD_SERVER or else the default sockets, and on success writes
 * there the one that answered. */
gpud_status dial(char address[MAX_ADDRESS_BYTES], uint64_t deadline_ns, int *socket,
                 gpud_error *err);
