/* model_settings.h: what the configuration, or a load, may choose for one model.
 *
 * Thread: any. The struct owns nothing, so it may be copied.
 */
#pragma once

#include <stdbool.h>

#include "common/error.h"

#define MAX_KEPT_VERSIONS 16
#define DEFAULT_KEPT_VERSIONS 2
#define MAX_BATCH_LIMIT 1000000
#define MAX_BATCH_DELAY_US 1000000

/* Zero is "not chosen". */
struct model_settings {
    const char *precision; /* One of precision_names. */
    uint64_t max_batch;
    uint64_t batch_delay_us;
    int priority;
    uint32_t keep_versions;
    char warm_up[1024];
    size_t result_cache_bytes;
    bool is_reproducible;
    bool has_batch_delay, has_priority,
        has_result_cache; /* They were chosen, even if they are zero. */
};

/* Checks and copies the settings that came with a load. */
gpud_status model_settings_read(const gpud_load_options *options, struct model_settings *out,
                                gpud_error *err);

/* Overwrites those that `chosen` has. */
void model_settings_apply(struct model_settings *settings, const struct model_settings *chosen);
