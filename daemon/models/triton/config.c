#include "models/triton/config.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/choices.h"
#include "common/onnx_files.h"
#include "model_config.pb-c.h"

#define MAX_CONFIG_BYTES MIB

/* Triton takes its cache's size from a flag, and not from the file. */
#define RESPONSE_CACHE_BYTES (64 * MIB)

void triton_format_error(gpud_error *err, gpud_status status, const struct text_field *field,
                         const char *format, ...)
{
    va_list args;
    va_start(args, format);
    error_vformat(err, status, format, args);
    va_end(args);
    error_prefix(err, TRITON_CONFIG ": line %d", field->line);
}

gpud_dtype triton_dtype(const struct text_field *message)
{
    static const gpud_dtype dtypes[] = {GPUD_NO_DTYPE, GPUD_BOOL,     GPUD_UINT8,   GPUD_UINT16,
                                        GPUD_UINT32,   GPUD_UINT64,   GPUD_INT8,    GPUD_INT16,
                                        GPUD_INT32,    GPUD_INT64,    GPUD_FLOAT16, GPUD_FLOAT32,
                                        GPUD_FLOAT64,  GPUD_NO_DTYPE, GPUD_BFLOAT16};
    return dtypes[field_integer(message, "data_type")];
}

gpud_status triton_shape(const struct triton_config *config, const struct text_field *message,
                         const char *name, struct shape *out, gpud_error *err)
{
    *out = config->has_batch_axis ? SHAPE(-1) : SCALAR_SHAPE;
    struct shape least = SCALAR_SHAPE;
    size_t bytes;
    FIELD_EACH (size, message, name) {
        if (out->rank == GPUD_MAX_RANK)
            return triton_refuse(err, GPUD_UNSUPPORTED, size, "a tensor has at most %d axes",
                                 GPUD_MAX_RANK);
        out->dims[out->rank++] = size->integer;
        least.dims[least.rank++] = size->integer == -1 ? 1 : size->integer;
        if (shape_bytes(&least, sizeof(double), &bytes, NULL) != GPUD_OK)
            return triton_refuse(err, GPUD_INVALID, size, "%s cannot have the size %" PRId64, name,
                                 size->integer);
    }
    return GPUD_OK;
}

/* ---- Files ---- */

static gpud_status read_whole(const char *folder, const char *subfolder, const char *name,
                              uint8_t **data, size_t *bytes, gpud_error *err)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s%s", folder, subfolder, name) >= PATH_MAX)
        return error_set(err, GPUD_INVALID, "the path of '%.64s' is too long", name);
    struct files files = {0};
    gpud_status status = files_read_model(&files, path, data, bytes, err);
    files_free(&files);
    return status;
}

static gpud_status check_path(const struct text_field *field, gpud_error *err)
{
    if (!path_stays_below(field->text))
        return triton_refuse(err, GPUD_INVALID, field, "%s leads out of the model's folder",
                             field->type->name);
    return GPUD_OK;
}

gpud_status triton_read_file(const struct triton_config *config, const char *subfolder,
                             const struct text_field *field, uint8_t **data, size_t *bytes,
                             gpud_error *err)
{
    *data = NULL;
    gpud_status status = check_path(field, err);
    if (status != GPUD_OK)
        return status;
    status = read_whole(config->folder, subfolder, field->text, data, bytes, err);
    if (status != GPUD_OK)
        error_prefix(err, TRITON_CONFIG ": line %d: %s", field->line, field->type->name);
    return status;
}

/* One on each line. Their bytes reach clients as they are, whatever their encoding. */
static gpud_status split_labels(const char *at, const char *end, json_t *labels, gpud_error *err)
{
    at += end - at >= 3 && memcmp(at, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    while (at < end) {
        const char *stop = at;
        while (stop < end && *stop != '\n' && *stop != '\r')
            stop++;
        if (json_array_append_new(labels, json_stringn_nocheck(at, (size_t)(stop - at))) != 0)
            return error_no_memory(err);
        at = stop + (end - stop >= 2 && memcmp(stop, "\r\n", 2) == 0 ? 2 : stop < end);
    }
    return GPUD_OK;
}

static gpud_status read_labels(struct triton_config *config, const struct text_field *output,
                               gpud_error *err)
{
    const struct text_field *file = field_get(output, "label_filename");
    if (!file || !*file->text)
        return GPUD_OK;
    json_t *labels = json_array();
    if (json_object_set_new(config->labels, field_text(output, "name"), labels) != 0)
        return error_no_memory(err);
    uint8_t *data;
    size_t bytes = 0;
    gpud_status status = triton_read_file(config, "", file, &data, &bytes, err);
    if (status == GPUD_OK && memchr(data, 0, bytes))
        status = triton_refuse(err, GPUD_INVALID, file,
                               "%s has NUL bytes, as UTF-16 does; save it as UTF-8", file->text);
    if (status == GPUD_OK) {
        digest_add(&config->digest, data, bytes);
        status = split_labels((char *)data, (char *)data + bytes, labels, err);
    }
    free(data);
    return status;
}

/* ---- Refusals ---- */

/* What gpud does not do, and could not leave out without changing an answer. */
static const struct {
    const char *name, *reason;
} unsupported[] = {
    {"batch_input", "gpud does not make inputs that describe a batch"},
    {"batch_output", "gpud does not scatter ragged outputs"},
    {"allow_ragged_batch", "gpud does not join requests into one flat tensor"},
    {"is_shape_tensor", "shape tensors are TensorRT's"},
    {"is_non_linear_format_io", "gpud's tensors are row-major"},
    {"cc_model_filenames", "gpud serves the same file on every GPU"},
    {"op_library_filename", "gpud loads no custom operators"},
    {"agents", "gpud runs no repository agents"},
    {"decoupled", "gpud gives one response to each request"},
    {"iterative_sequence", "gpud gives one response to each request"},
    {"model_namespace", "gpud has one repository"},
    {"runtime", "gpud runs ONNX files itself"},
};

static bool is_set(const struct text_field *field)
{
    return field->type->type == PROTOBUF_C_TYPE_MESSAGE || field->integer || *field->text;
}

static gpud_status check_support(const struct text_field *message, gpud_error *err)
{
    for (const struct text_field *field = message->children; field; field = field->next) {
        const char *name = field->type->name;
        for (size_t i = 0; i < ARRAY_LEN(unsupported); i++) {
            if (is_set(field) && strcmp(name, unsupported[i].name) == 0)
                return triton_refuse(err, GPUD_UNSUPPORTED, field, "%s is unsupported: %s", name,
                                     unsupported[i].reason);
        }
        gpud_status status = check_support(field, err);
        if (status != GPUD_OK)
            return status;
    }
    return GPUD_OK;
}

/* `names` ends with NULL. */
static gpud_status check_one_of(const struct text_field *message, const char *const *names,
                                gpud_error *err)
{
    const struct text_field *first = NULL;
    for (; *names; names++) {
        const struct text_field *field = field_get(message, *names);
        if (first && field)
            return triton_refuse(err, GPUD_INVALID, field, "%s cannot be given with %s", *names,
                                 first->type->name);
        first = first ? first : field;
    }
    return GPUD_OK;
}

static gpud_status check_backend(const struct triton_config *config, gpud_error *err)
{
    const struct text_field *platform = field_get(config->root, "platform");
    const struct text_field *backend = field_get(config->root, "backend");
    if (platform && !config->ensemble && strcmp(platform->text, "ensemble") == 0)
        return triton_refuse(err, GPUD_INVALID, platform, "ensemble_scheduling is missing");
    const struct text_field *fields[] = {platform, backend};
    static const char *const ours[] = {"",     "onnxruntime_onnx", "onnxruntime",
                                       "gpud", "onnx_onnxv1",      "ensemble"};
    for (size_t i = 0; i < ARRAY_LEN(fields); i++) {
        bool is_ours = !fields[i];
        for (size_t k = 0; !is_ours && k < ARRAY_LEN(ours); k++)
            is_ours = strcmp(fields[i]->text, ours[k]) == 0;
        if (!is_ours)
            return triton_refuse(err, GPUD_UNSUPPORTED, fields[i],
                                 "%s \"%.64s\" is unsupported: gpud serves ONNX models and "
                                 "ensembles of them",
                                 fields[i]->type->name, fields[i]->text);
    }
    return GPUD_OK;
}

static gpud_status check_tensors(const struct text_field *root, const char *side, gpud_error *err)
{
    if (field_count(root, side) > MAX_PORTS)
        return triton_refuse(err, GPUD_UNSUPPORTED, field_get(root, side),
                             "a model has at most %d %ss", MAX_PORTS, side);
    FIELD_EACH (tensor, root, side) {
        const char *name = field_text(tensor, "name");
        const struct text_field *last = field_find(root, side, "name", name);
        if (last != tensor)
            return triton_refuse(err, GPUD_INVALID, last, "%s '%.128s' is given twice", side, name);
    }
    return GPUD_OK;
}

static gpud_status check(const struct triton_config *config, gpud_error *err)
{
    static const char *const policies[] = {"latest", "all", "specific", NULL};
    static const char *const schedulers[] = {"dynamic_batching", "sequence_batching",
                                             "ensemble_scheduling", NULL};
    const struct text_field *root = config->root;
    const struct text_field *file = field_get(root, "default_model_filename");
    if (check_backend(config, err) != GPUD_OK || check_support(root, err) != GPUD_OK ||
        check_one_of(field_get(root, "version_policy"), policies, err) != GPUD_OK ||
        check_one_of(root, schedulers, err) != GPUD_OK ||
        check_tensors(root, "input", err) != GPUD_OK ||
        check_tensors(root, "output", err) != GPUD_OK || (file && check_path(file, err) != GPUD_OK))
        return err->status;
    const struct text_field *batching = field_get(root, "dynamic_batching");
    int64_t levels = field_integer(batching, "priority_levels");
    int64_t usual = field_integer(batching, "default_priority_level");
    if (levels > 0 && (usual == 0 || usual > levels))
        return triton_refuse(err, GPUD_INVALID, batching,
                             "default_priority_level must be from 1 to priority_levels");
    return GPUD_OK;
}

/* ---- Versions ---- */

static size_t count_versions(const struct text_field *policy)
{
    const struct text_field *latest = field_get(policy, "latest");
    if (field_get(policy, "all"))
        return SIZE_MAX;
    if (field_get(policy, "specific"))
        return field_count(field_get(policy, "specific"), "versions");
    return latest ? (size_t)field_integer(latest, "num_versions") : 1;
}

gpud_status triton_config_select(const struct triton_config *config, struct listing *listing,
                                 gpud_error *err)
{
    const struct text_field *policy = field_get(config->root, "version_policy");
    const struct text_field *specific = field_get(policy, "specific");
    size_t kept = 0;
    for (size_t i = 0; specific && i < listing->count; i++) {
        bool is_named = false;
        FIELD_EACH (version, specific, "versions")
            is_named |= (uint64_t)version->integer == max_size(listing->files[i].folder, 1);
        if (is_named)
            listing->files[kept++] = listing->files[i];
    }
    listing->count = specific ? kept : listing->count;
    listing_keep_last(listing, count_versions(policy));
    if (policy && listing->count == 0)
        return triton_refuse(err, GPUD_INVALID, policy, "no folder matches the version_policy");
    if (policy && listing->count > MAX_KEPT_VERSIONS)
        return triton_refuse(err, GPUD_UNSUPPORTED, policy,
                             "version_policy asks for %zu versions, and gpud serves at most %d",
                             listing->count, MAX_KEPT_VERSIONS);
    return GPUD_OK;
}

/* ---- Reading ---- */

static void read_settings(struct triton_config *config)
{
    static const int priorities[] = {GPUD_PRIORITY_NORMAL, GPUD_PRIORITY_HIGH, GPUD_PRIORITY_LOW};
    const struct text_field *root = config->root;
    struct model_settings *settings = &config->settings;
    const struct text_field *batchers[] = {field_get(root, "dynamic_batching"),
                                           field_get(config->sequences, "direct"),
                                           field_get(config->sequences, "oldest")};
    for (size_t i = 0; i < ARRAY_LEN(batchers); i++) {
        int64_t delay_us = field_integer(batchers[i], "max_queue_delay_microseconds");
        /* A batch of the size that it waits for must leave at once, so that is the largest. */
        int64_t rows = 0;
        FIELD_EACH (size, batchers[i], "preferred_batch_size")
            rows = max_i64(rows, size->integer);
        rows = rows ? rows : max_i64(field_integer(root, "max_batch_size"), 0);
        if (delay_us > 0) {
            settings->batch_delay_us = (uint64_t)min_i64(delay_us, MAX_BATCH_DELAY_US);
            settings->max_batch = (uint64_t)min_i64(rows, MAX_BATCH_LIMIT);
        }
    }
    if (field_integer(field_get(root, "response_cache"), "enable") && !config->sequences)
        settings->result_cache_bytes = RESPONSE_CACHE_BYTES;
    settings->priority = priorities[field_integer(field_get(root, "optimization"), "priority")];
    size_t versions = count_versions(field_get(root, "version_policy"));
    settings->keep_versions =
        (uint32_t)min_size(max_size(versions, DEFAULT_KEPT_VERSIONS), MAX_KEPT_VERSIONS);
}

static gpud_status digest_initial_state(struct triton_config *config,
                                        const struct text_field *state, gpud_error *err)
{
    const struct text_field *file = field_get(field_get(state, "initial_state"), "data_file");
    uint8_t *data = NULL;
    size_t bytes = 0;
    gpud_status status =
        file ? triton_read_file(config, INITIAL_STATES, file, &data, &bytes, err) : GPUD_OK;
    if (file && status == GPUD_OK)
        digest_add(&config->digest, data, bytes);
    free(data);
    return status;
}

static gpud_status interpret(struct triton_config *config, gpud_error *err)
{
    const struct text_field *root = config->root;
    const char *file_name = field_text(root, "default_model_filename");
    config->file_name = *file_name ? file_name : NULL;
    config->has_batch_axis = field_integer(root, "max_batch_size") > 0;
    config->ensemble = field_get(root, "ensemble_scheduling");
    config->sequences = field_get(root, "sequence_batching");
    read_settings(config);
    config->json = text_format_to_json(root, &triton__config__descriptor);
    config->labels = json_object();
    gpud_status status = config->json && config->labels ? check(config, err) : error_no_memory(err);
    FIELD_EACH (output, root, "output") {
        if (status == GPUD_OK)
            status = read_labels(config, output, err);
    }
    FIELD_EACH (state, config->sequences, "state") {
        if (status == GPUD_OK)
            status = digest_initial_state(config, state, err);
    }
    return status;
}

gpud_status triton_config_parse(const char *folder, const char *text, size_t bytes,
                                struct triton_config **out, gpud_error *err)
{
    *out = NULL;
    if (bytes > MAX_CONFIG_BYTES)
        return error_set(err, GPUD_INVALID, TRITON_CONFIG " has %s, and the limit is %s",
                         bytes_label(bytes).chars, bytes_label(MAX_CONFIG_BYTES).chars);
    struct triton_config *config = calloc(1, sizeof *config);
    if (!config)
        return error_no_memory(err);
    config->holds = 1;
    digest_add(&config->digest, text, bytes);
    config->folder = region_strdup(&config->memory, folder);
    gpud_status status = config->folder
                             ? text_format_parse(text, bytes, &triton__config__descriptor,
                                                 &config->memory, &config->root, err)
                             : error_no_memory(err);
    if (status == GPUD_OK)
        status = interpret(config, err);
    else
        error_prefix(err, TRITON_CONFIG);
    if (status == GPUD_OK)
        *out = config;
    else
        triton_config_drop(config);
    return status;
}

gpud_status triton_config_read(const struct listing *listing, struct triton_config **out,
                               gpud_error *err)
{
    *out = NULL;
    const char *folder = listing->count ? listing->files[0].config_folder : NULL;
    if (!folder)
        return GPUD_OK;
    uint8_t *text = NULL;
    size_t bytes = 0;
    gpud_status status = read_whole(folder, "", TRITON_CONFIG, &text, &bytes, err);
    if (status == GPUD_OK)
        status = triton_config_parse(folder, (char *)text, bytes, out, err);
    free(text);
    return status;
}

struct triton_config *triton_config_hold(struct triton_config *config)
{
    if (config)
        config->holds++;
    return config;
}

void triton_config_drop(struct triton_config *config)
{
    if (!config || --config->holds > 0)
        return;
    json_decref(config->json);
    json_decref(config->labels);
    region_free(&config->memory);
    free(config);
}
