#include "backend/cuda/monitor.h"

#include <dlfcn.h>
#include <stdlib.h>

/* The few parts of NVML's interface that are used. Every call returns 0 on success. */
struct nvml_memory {
    unsigned long long total, free, used;
};

struct nvml_utilization {
    unsigned gpu_percent, memory_percent;
};

#define NVML_TEMPERATURE_GPU 0

struct monitor {
    void *device;
    int (*shutdown)(void);
    int (*memory)(void *device, struct nvml_memory *out);
    int (*utilization)(void *device, struct nvml_utilization *out);
    int (*power)(void *device, unsigned *milliwatts);
    int (*temperature)(void *device, int sensor, unsigned *celsius);
};

struct monitor *monitor_open(const char *uuid)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!library)
        return NULL;
    int (*init)(void) = dlsym(library, "nvmlInit_v2");
    int (*find)(const char *, void **) = dlsym(library, "nvmlDeviceGetHandleByUUID");
    struct monitor found = {
        .shutdown = dlsym(library, "nvmlShutdown"),
        .memory = dlsym(library, "nvmlDeviceGetMemoryInfo"),
        .utilization = dlsym(library, "nvmlDeviceGetUtilizationRates"),
        .power = dlsym(library, "nvmlDeviceGetPowerUsage"),
        .temperature = dlsym(library, "nvmlDeviceGetTemperature"),
    };
    if (!init || !find || !found.shutdown || init() != 0)
        return NULL;
    struct monitor *m = find(uuid, &found.device) == 0 ? malloc(sizeof *m) : NULL;
    if (m)
        *m = found;
    else
        found.shutdown();
    return m;
}

void monitor_read(const struct monitor *m, struct device_readings *readings)
{
    *readings = (struct device_readings){-1, -1, -1, -1, -1};
    if (!m)
        return;
    struct nvml_memory memory;
    struct nvml_utilization utilization;
    unsigned number;
    if (m->memory && m->memory(m->device, &memory) == 0) {
        readings->memory_used_bytes = (double)memory.used;
        readings->memory_total_bytes = (double)memory.total;
    }
    if (m->utilization && m->utilization(m->device, &utilization) == 0)
        readings->utilization_ratio = utilization.gpu_percent / 100.0;
    if (m->power && m->power(m->device, &number) == 0)
        readings->power_watts = number / 1000.0;
    if (m->temperature && m->temperature(m->device, NVML_TEMPERATURE_GPU, &number) == 0)
        readings->temperature_celsius = number;
}

void monitor_close(struct monitor *m)
{
    if (m)
        m->shutdown();
    free(m);
}
