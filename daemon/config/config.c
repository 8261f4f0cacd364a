#include "config/config.h"

#include <stdlib.h>
#include <string.h>

#include "common/flags.h"
#include "common/thread.h"
#include "config/file.h"
#include "config/options.h"

/* The flags are the settings, and then these. */
enum {
    FLAG_CONFIG = OPTION_COUNT,
    FLAG_HELP,
    FLAG_VERSION,
    FLAG_COUNT
};

static const struct option_def commands[FLAG_COUNT - OPTION_COUNT] = {
    {"config", .argument = "FILE", .help = "read settings from an INI file; flags beat it"},
    {"help", .argument = "", .help = "print this text"},
    {"version", .argument = "", .help = "print the release"},
};

static const struct option_def *flag_def(size_t flag)
{
    return flag < OPTION_COUNT ? &option_defs[flag] : &commands[flag - OPTION_COUNT];
}

static gpud_status refuse_word(const struct parsed_word *found, gpud_error *err)
{
    if (found->kind == WORD_OPERAND)
        return error_set(err, GPUD_INVALID,
                         "unexpected argument '%s'; to serve a folder, use --models DIR",
                         found->word);

    if (!found->nearest)
        return error_set(err, GPUD_INVALID, "unknown flag '%s'; gpud --help lists them",
                         found->word);
    return error_set(err, GPUD_INVALID, "unknown flag '%s'; the nearest is --%s", found->word,
                     found->nearest);
}

/* Sets values[flag] for each flag that is given, to the last of its values. */
static gpud_status split_flags(int argc, char *const *argv, const char *values[FLAG_COUNT],
                               gpud_error *err)
{
    struct flag_parser parser = {argc, argv};
    for (size_t flag = 0; flag < FLAG_COUNT; flag++) {
        const struct option_def *def = flag_def(flag);
        flags_add(&parser, def->name, def->argument[0] != '\0', flag);
    }
    flags_add(&parser, "h", false, FLAG_HELP);

    for (struct parsed_word found; flags_next(&parser, &found);) {
        if (found.kind != WORD_FLAG)
            return refuse_word(&found, err);
        const struct option_def *def = flag_def(found.id);
        const char *value = def->argument[0] ? found.value : "";
        /* In "--models --http H:P", the folder was forgotten. */
        if (!value || (!strchr(found.word, '=') && strncmp(value, "--", 2) == 0))
            return error_set(err, GPUD_INVALID, "--%s needs a value: %s", def->name, def->argument);
        values[found.id] = value;
    }
    return GPUD_OK;
}

static gpud_status find_default_cache(struct config *config, gpud_error *err)
{
    static const struct {
        const char *variable, *below;
    } places[] = {{"CACHE_DIRECTORY", ""}, {"XDG_CACHE_HOME", "/gpud"}, {"HOME", "/.cache/gpud"}};

    for (size_t i = 0; i < ARRAY_LEN(places); i++) {
        const char *folder = getenv(places[i].variable);
        if (folder && folder[0] == '/')
            return option_keep(config, folder, places[i].below, &config->cache, err);
    }
    return GPUD_OK;
}

/* systemd lists a unit's state directories with colons between them. */
static gpud_status find_default_state(struct config *config, gpud_error *err)
{
    const char *folders = getenv("STATE_DIRECTORY");
    if (!folders || folders[0] != '/')
        return GPUD_OK;
    char *first = region_strdup(&config->strings, folders);
    if (!first)
        return error_no_memory(err);
    config->state = strsep(&first, ":");
    return GPUD_OK;
}

gpud_status config_read(struct config *config, int argc, char *const *argv, gpud_error *err)
{
    *config = (struct config){
        .socket_mode = 0660,
        .queue_limit = 4096,
        .connection_limit = 8192,
        .stall_timeout_s = 60,
        .request_limit_bytes = GIB,
        .payload_limit_bytes = host_memory_bytes() / 4,
        .log_level = LOG_LEVEL_INFO,
        .device = "auto",
        .precision = PRECISION_FP32,
    };
    const char *values[FLAG_COUNT] = {0};
    gpud_status status = split_flags(argc, argv, values, err);
    if (status != GPUD_OK)
        return status;
    if (values[FLAG_HELP] || values[FLAG_VERSION]) {
        config->action = values[FLAG_HELP] ? CONFIG_SHOW_HELP : CONFIG_SHOW_VERSION;
        return GPUD_OK;
    }

    status = find_default_cache(config, err);
    if (status == GPUD_OK)
        status = find_default_state(config, err);
    if (status == GPUD_OK && values[FLAG_CONFIG])
        status = config_file_read(config, values[FLAG_CONFIG], err);
    for (size_t i = 0; status == GPUD_OK && i < OPTION_COUNT; i++) {
        if (!values[i])
            continue;
        status = option_defs[i].set(config, (struct option_value){values[i], ""}, err);
        if (status != GPUD_OK)
            error_prefix(err, "--%s", option_defs[i].name);
    }
    return status;
}

void config_show(enum config_action action, FILE *out)
{
    if (action == CONFIG_SHOW_VERSION) {
        fputs("gpud " GPUD_VERSION "\n", out);
        return;
    }
    fputs("Usage: gpud [FLAG]...\n"
          "Owns one GPU and runs ONNX models on it for any number of threads and processes.\n\n",
          out);
    for (size_t flag = 0; flag < FLAG_COUNT; flag++) {
        const struct option_def *def = flag_def(flag);
        fprintf(out, "  --%s %-*s %s\n", def->name, 23 - (int)strlen(def->name), def->argument,
                def->help);
    }
    fputs("\nExample: gpud --models ./models --precision fp16\n", out);
}

void config_free(struct config *config)
{
    region_free(&config->strings);
}
