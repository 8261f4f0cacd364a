#include "backend/cuda/switches.h"

#include <stdio.h>
#include <stdlib.h>

gpud_status switches_read(struct switches *out, gpud_error *err)
{
    enum {
        ARCH,
        FORCE,
        CHECK_ALL,
        PLANT,
        UNITS,
        QUICK,
        TUNED,
        GATE_WAIT,
        GATE_MISSES
    };
    static char *const words[] = {"arch",  "force", "check-all", "plant",       "units",
                                  "quick", "tuned", "gate-wait", "gate-misses", NULL};
    int *const numbers[] = {
        [ARCH] = &out->arch, [UNITS] = &out->units, [GATE_WAIT] = &out->gate_wait_ms};
    int *const flags[] = {
        [CHECK_ALL] = &out->check_all, [PLANT] = &out->plant, [GATE_MISSES] = &out->gate_misses};
    const char *given = getenv("GPUD_CUDA_TEST");
    char text[256], *rest = text, *value;
    snprintf(text, sizeof text, "%s", given ? given : "");
    *out = (struct switches){0};
    while (*rest) {
        int word = getsubopt(&rest, words, &value);
        if (word == CHECK_ALL || word == PLANT || word == GATE_MISSES)
            *flags[word] = 1;
        else if (word == QUICK || word == TUNED)
            out->tier = word == QUICK ? TIER_QUICK : TIER_TUNED;
        else if (word < 0 || !value)
            return error_set(err, GPUD_INVALID,
                             "GPUD_CUDA_TEST has an unknown switch, or one without its value: %s",
                             given);
        else if (word == FORCE)
            snprintf(out->force, sizeof out->force, "%s", value);
        else
            *numbers[word] = (int)strtol(value, NULL, 10);
    }
    if (out->tier == TIER_BOTH && (*out->force || out->check_all || out->plant))
        out->tier = TIER_TUNED;
    return GPUD_OK;
}
