/* plan_device.h: the choices of `inspect --device`, which gpud-cli passes to gpud-inspect. */
#pragma once

enum plan_device {
    PLAN_FOR_CUDA,
    PLAN_FOR_CPU,
    PLAN_DEVICE_COUNT,
};

static const char *const plan_device_names[PLAN_DEVICE_COUNT] = {"cuda", "cpu"};
