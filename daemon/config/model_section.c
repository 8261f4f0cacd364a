#include "config/model_section.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/size.h"
#include "config/options.h"

static gpud_status set_precision(struct model_settings *settings, const char *text, gpud_error *err)
{
    size_t choice = 0;
    gpud_status status = option_choose(text, precision_names, PRECISION_COUNT, &choice, err);
    settings->precision = precision_names[choice];
    return status;
}

static gpud_status set_max_batch(struct model_settings *settings, const char *text, gpud_error *err)
{
    return option_count(text, MAX_BATCH_LIMIT, &settings->max_batch, err);
}

static gpud_status set_batch_delay(struct model_settings *settings, const char *text,
                                   gpud_error *err)
{
    char *unit = NULL;
    double number = strtod(text, &unit);
    bool is_plain = unit > text && unit == text + strspn(text, "0123456789.");
    unit += strspn(unit, " ");
    double scale = strcasecmp(unit, "us") == 0 ? 1 : strcasecmp(unit, "ms") == 0 ? 1000 : 0;
    if (!is_plain || (scale == 0 && (*unit || number > 0)) || number * scale > MAX_BATCH_DELAY_US)
        return error_set(err, GPUD_INVALID, "'%s' is not a time such as 200us or 2ms, up to %dms",
                         text, MAX_BATCH_DELAY_US / 1000);
    settings->batch_delay_us = (uint64_t)llround(number * scale);
    settings->has_batch_delay = true;
    return GPUD_OK;
}

static gpud_status set_priority(struct model_settings *settings, const char *text, gpud_error *err)
{
    size_t choice = 0;
    gpud_status status = option_choose(text, priority_names, PRIORITY_COUNT, &choice, err);
    settings->priority = GPUD_PRIORITY_LOW + (int)choice;
    settings->has_priority = true;
    return status;
}

static gpud_status set_keep_versions(struct model_settings *settings, const char *text,
                                     gpud_error *err)
{
    uint64_t count = 0;
    gpud_status status = option_count(text, MAX_KEPT_VERSIONS, &count, err);
    settings->keep_versions = (uint32_t)count;
    return status;
}

static gpud_status set_warm_up(struct model_settings *settings, const char *text, gpud_error *err)
{
    struct model_settings chosen;
    gpud_status status = model_settings_read(&(gpud_load_options){.warm_up = text}, &chosen, err);
    model_settings_apply(settings, &chosen);
    return status;
}

static gpud_status set_result_cache(struct model_settings *settings, const char *text,
                                    gpud_error *err)
{
    settings->has_result_cache = true;
    if (strcmp(text, "0") == 0)
        return GPUD_OK;
    return size_parse(text, &settings->result_cache_bytes, err);
}

static gpud_status set_reproducible(struct model_settings *settings, const char *text,
                                    gpud_error *err)
{
    return option_yes_or_no(text, &settings->is_reproducible, err);
}

const struct model_key model_keys[] = {
    {"precision", set_precision},         {"max-batch", set_max_batch},
    {"batch-delay", set_batch_delay},     {"priority", set_priority},
    {"keep-versions", set_keep_versions}, {"warm-up", set_warm_up},
    {"result-cache", set_result_cache},   {"reproducible", set_reproducible},
};

const struct model_settings *config_find_model(const struct config *config, const char *name)
{
    for (size_t i = 0; i < config->model_section_count; i++) {
        if (strcmp(config->model_sections[i].name, name) == 0)
            return &config->model_sections[i].settings;
    }
    return NULL;
}

gpud_status model_section_add(struct config *config, const char *name, struct model_settings **out,
                              gpud_error *err)
{
    if (!name[0])
        return error_set(err, GPUD_INVALID, "expected a model's name, as in [model ranker]");
    if (config_find_model(config, name))
        return error_set(err, GPUD_INVALID, "model '%.255s' already has a section", name);
    struct model_section section = {region_strdup(&config->strings, name)};
    struct model_section *sections = region_grow(&config->strings, config->model_sections,
                                                 config->model_section_count, sizeof section);
    if (!section.name || !sections)
        return error_no_memory(err);
    config->model_sections = sections;
    sections[config->model_section_count] = section;
    *out = &sections[config->model_section_count++].settings;
    return GPUD_OK;
}
