#include "models/record.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

#define WORD_DIGITS 16

static struct label hex_of(struct digest digest)
{
    struct label hex;
    snprintf(hex.chars, sizeof hex.chars, "%016" PRIx64 "%016" PRIx64, digest.high, digest.low);
    return hex;
}

static bool parse_hex(const char *hex, struct digest *out)
{
    char high[WORD_DIGITS + 1];
    if (strlen(hex) != 2 * WORD_DIGITS || strspn(hex, "0123456789abcdef") != 2 * WORD_DIGITS)
        return false;
    snprintf(high, sizeof high, "%.16s", hex);
    *out = (struct digest){strtoull(hex + WORD_DIGITS, NULL, 16), strtoull(high, NULL, 16)};
    return true;
}

static json_t *file_to_json(const struct numbered_file *file)
{
    return json_pack("{sI sI ss}", "version", (json_int_t)file->version, "folder",
                     (json_int_t)file->folder, "fingerprint", hex_of(file->fingerprint).chars);
}

static json_t *saved_to_json(const struct saved_version *saved)
{
    const struct model_settings *s = &saved->settings;
    return json_pack("{sI ss s{ss sI sI si si ss sI sb}}", "version", (json_int_t)saved->version,
                     "fingerprint", hex_of(saved->fingerprint).chars, "settings", "precision",
                     s->precision ? s->precision : "", "max_batch", (json_int_t)s->max_batch,
                     "batch_delay_us", (json_int_t)s->batch_delay_us, "priority", s->priority,
                     "keep_versions", (int)s->keep_versions, "warm_up", s->warm_up, "result_cache",
                     (json_int_t)s->result_cache_bytes, "reproducible", s->is_reproducible);
}

json_t *record_to_json(const struct record *record)
{
    const struct numbering *numbering = &record->numbering;
    json_t *files = json_array(), *saved = json_array();
    int failures = 0;
    for (size_t i = 0; i < numbering->file_count; i++)
        failures -= json_array_append_new(files, file_to_json(&numbering->files[i]));
    for (size_t i = 0; i < record->saved_count; i++)
        failures -= json_array_append_new(saved, saved_to_json(&record->saved[i]));
    uint64_t last = max_size(numbering->last_version, numbering->reserved_version);
    json_t *json =
        json_pack("{sI so so}", "last_version", (json_int_t)last, "files", files, "saved", saved);
    if (failures == 0)
        return json;
    json_decref(json);
    return NULL;
}

static bool file_from_json(json_t *json, uint64_t last, struct numbered_file *out)
{
    json_int_t version, folder;
    const char *hex;
    if (json_unpack(json, "{sI sI ss}", "version", &version, "folder", &folder, "fingerprint",
                    &hex) != 0)
        return false;
    *out = (struct numbered_file){(uint64_t)folder, (uint64_t)version};
    return version > 0 && out->version <= last && parse_hex(hex, &out->fingerprint);
}

static bool saved_from_json(json_t *json, uint64_t last, struct saved_version *out)
{
    json_int_t version, max_batch, batch_delay_us, result_cache = 0;
    int priority, keep_versions, is_reproducible = 0;
    const char *hex;
    gpud_load_options options = {0};
    if (json_unpack(json, "{sI ss s{ss sI sI si si ss s?I s?b}}", "version", &version,
                    "fingerprint", &hex, "settings", "precision", &options.precision, "max_batch",
                    &max_batch, "batch_delay_us", &batch_delay_us, "priority", &priority,
                    "keep_versions", &keep_versions, "warm_up", &options.warm_up, "result_cache",
                    &result_cache, "reproducible", &is_reproducible) != 0)
        return false;
    options.max_batch = (uint64_t)max_batch;
    options.batch_delay_us = (uint64_t)batch_delay_us;
    options.result_cache = (uint64_t)result_cache;
    options.flags = is_reproducible ? GPUD_LOAD_REPRODUCIBLE : 0;
    options.priority = priority;
    options.keep_versions = (uint32_t)keep_versions;
    out->version = (uint64_t)version;
    return version > 0 && out->version <= last && parse_hex(hex, &out->fingerprint) &&
           model_settings_read(&options, &out->settings, NULL) == GPUD_OK;
}

gpud_status record_from_json(json_t *json, struct record *out, gpud_error *err)
{
    json_int_t last;
    json_t *files, *saved;
    if (json_unpack(json, "{sI so so}", "last_version", &last, "files", &files, "saved", &saved) ||
        last < 0 || last > MAX_VERSION || !json_is_array(files) || !json_is_array(saved) ||
        max_size(json_array_size(files), json_array_size(saved)) > MAX_KEPT_VERSIONS)
        return error_set(err, GPUD_INVALID, "expected last_version, files and saved");

    struct numbering *numbering = &out->numbering;
    *numbering = (struct numbering){(uint64_t)last, (uint64_t)last, json_array_size(files)};
    for (size_t i = 0; i < numbering->file_count; i++) {
        if (!file_from_json(json_array_get(files, i), (uint64_t)last, &numbering->files[i]))
            return error_set(err, GPUD_INVALID, "files[%zu] is malformed", i);
    }
    out->saved_count = json_array_size(saved);
    for (size_t i = 0; i < out->saved_count; i++) {
        if (!saved_from_json(json_array_get(saved, i), (uint64_t)last, &out->saved[i]) ||
            (i > 0 && out->saved[i].version <= out->saved[i - 1].version))
            return error_set(err, GPUD_INVALID, "saved[%zu] is malformed", i);
    }
    return GPUD_OK;
}

void record_filter(struct record *record, bool (*keeps)(const void *context, uint64_t version),
                   const void *context)
{
    size_t kept = 0;
    for (size_t i = 0; i < record->saved_count; i++) {
        if (keeps(context, record->saved[i].version))
            record->saved[kept++] = record->saved[i];
    }
    record->saved_count = kept;
}
