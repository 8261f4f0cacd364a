/* config.h: a model's config.pbtxt, with the files that it names. docs/triton.md says what each
 * setting does.
 *
 * Thread: any. It does not change once it has been read.
 * Ownership: it is freed when its last hold is dropped.
 */
#pragma once

#include <stdatomic.h>

#include "common/signature.h"
#include "config/model_settings.h"
#include "models/directory.h"
#include "models/triton/text_format.h"

struct triton_config {
    const struct text_field *root;
    const char *folder;   /* The model's. */
    struct digest digest; /* Of all that was read. */
    json_t *json;         /* For clients that ask for the configuration. */
    json_t *labels;       /* An array of strings for each output that has them, by its name. */

    struct model_settings settings;
    const char *file_name; /* Within a version's folder; or NULL for the default. */
    bool has_batch_axis;   /* Every tensor has a first axis that its `dims` leave out. */
    const struct text_field *ensemble, *sequences; /* Either may be NULL. */

    atomic_size_t holds;
    struct region memory;
};

/* `*out` is NULL if the listing's model has no config.pbtxt. */
gpud_status triton_config_read(const struct listing *listing, struct triton_config **out,
                               gpud_error *err);

/* The same for a file's text, which is not kept. */
gpud_status triton_config_parse(const char *folder, const char *text, size_t bytes,
                                struct triton_config **out, gpud_error *err);

/* Both accept NULL. */
struct triton_config *triton_config_hold(struct triton_config *config);
void triton_config_drop(struct triton_config *config);

/* Leaves in one model's listing the versions that the policy serves. That may be none, which is a
 * failure; any other failure leaves some. */
gpud_status triton_config_select(const struct triton_config *config, struct listing *listing,
                                 gpud_error *err);

/* ---- For the code that interprets the fields ---- */

/* Fails with the file's name and the field's line. */
void triton_format_error(gpud_error *err, gpud_status status, const struct text_field *field,
                         const char *format, ...) PRINTF_LIKE(4, 5);
#define triton_refuse(err, status, ...) \
    (triton_format_error(err, status, __VA_ARGS__), (gpud_status)(status))

/* GPUD_NO_DTYPE if the message has no `data_type`. */
gpud_dtype triton_dtype(const struct text_field *message);

/* The sizes in the field `name`, after a first axis of -1 if the model has a batch axis. */
gpud_status triton_shape(const struct triton_config *config, const struct text_field *message,
                         const char *name, struct shape *out, gpud_error *err);

/* Reads the file that `field` names, in a subfolder such as "warmup/" or in "". The caller frees
 * `*data`, even on failure. */
gpud_status triton_read_file(const struct triton_config *config, const char *subfolder,
                             const struct text_field *field, uint8_t **data, size_t *bytes,
                             gpud_error *err);
