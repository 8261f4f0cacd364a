/* results.h: prints or saves the outputs of a call. */
#pragma once

#include "cli/files/file.h"
#include "common/signature.h"
#include "common/text.h"

struct results {
    const char *model;
    uint64_t version;
    struct spools outputs;            /* From spools_extend(). */
    const struct spooled_file *table; /* The one whose ids go with the outputs, or NULL. */
    const gpud_model *source;         /* It has the outputs' strings. */
};

/* Without values, it prints only each output's type and shape. */
gpud_status results_print(const struct results *results, bool json, bool with_values,
                          gpud_error *err);

/* "-" is standard output. */
gpud_status results_save_csv(const struct results *results, const char *path, gpud_error *err);

/* The same results, with their stores mapped into memory, as the writers see them. */
struct mapped_results {
    const char *model;
    uint64_t version;
    size_t count;
    gpud_tensor outputs[MAX_PORTS];
    struct {
        size_t count; /* Of columns. */
        const char *const *names;
        int64_t row_count;
        char *cells; /* Row by row, each with a NUL. */
        size_t bytes;
    } ids;
    const gpud_model *source;
};

/* These take one of `outputs`. An element that is no string, or an unknown one, gives NULL. */
const char *results_type_name(const struct mapped_results *results, const gpud_tensor *output);
const char *results_string(const struct mapped_results *results, const gpud_tensor *output,
                           size_t index);

/* Keeps what has been written already from filling the memory. It can still be read. */
void results_release_pages(const struct mapped_results *results);
