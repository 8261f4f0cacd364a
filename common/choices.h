/* choices.h: the settings of a model that are chosen by name. */
#pragma once

enum precision {
    PRECISION_FP32,
    PRECISION_TF32,
    PRECISION_FP16,
    PRECISION_BF16,
    PRECISION_COUNT,
};

/* "fp32" and so on. */
extern const char *const precision_names[PRECISION_COUNT];

/* From GPUD_PRIORITY_LOW upwards. */
#define PRIORITY_COUNT 3
extern const char *const priority_names[PRIORITY_COUNT];
