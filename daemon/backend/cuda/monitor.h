/* monitor.h: reads a GPU's load through NVML, which comes with the driver. Thread: any. */
#pragma once

#include "backend/backend.h"

struct monitor;

/* NULL if NVML cannot be used. The other functions accept that. */
struct monitor *monitor_open(const char *uuid);
void monitor_read(const struct monitor *m, struct device_readings *readings);
void monitor_close(struct monitor *m);
