/* model_section.h: the keys of a [model NAME] section. */
#pragma once

#include "config/config.h"

struct model_key {
    const char *name;
    gpud_status (*set)(struct model_settings *settings, const char *text, gpud_error *err);
};

#define MODEL_KEY_COUNT 8
extern const struct model_key model_keys[MODEL_KEY_COUNT];

/* Adds empty settings for a model that has none. They last until the next are added. */
gpud_status model_section_add(struct config *config, const char *name, struct model_settings **out,
                              gpud_error *err);
