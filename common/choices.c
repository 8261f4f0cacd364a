#include "common/choices.h"

const char *const precision_names[PRECISION_COUNT] = {"fp32", "tf32", "fp16", "bf16"};
const char *const priority_names[PRIORITY_COUNT] = {"low", "normal", "high"};
