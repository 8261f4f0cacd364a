/* inputs.h: makes the inputs of a call, from files or at random.
 *
 * Inputs fill an empty list in the model's order. Free it even after a failure.
 */
#pragma once

#include "cli/files/file.h"
#include "common/signature.h"

struct input_file {
    const char *name; /* Of the input that it was given for, or NULL. */
    const char *path;
    struct spooled_file content;
};

struct input_files {
    const struct signature *model;
    size_t count;
    struct input_file *items;
    const struct spooled_file *with_ids; /* The table whose ids pass through, or NULL. */
};

/* Each word is FILE or NAME=FILE. Close `files` even after a failure. */
gpud_status inputs_open(const struct signature *model, char *const *words, size_t word_count,
                        const struct table_options *options, struct input_files *files,
                        gpud_error *err);
void inputs_close(struct input_files *files);

/* Says on standard error where a table may have been read otherwise than was meant. */
void inputs_warn(const struct input_files *files);

/* How many rows each of the files' tensors has, or 0 if they differ, and the bytes of them all. */
int64_t inputs_count_rows(const struct input_files *files, size_t *bytes);

/* Checks the shapes of files of that many rows, without reading them. `*kept` says whether those
 * are the inputs' rows too, and not, say, the elements of one example. */
gpud_status inputs_check_rows(const struct input_files *files, int64_t rows, bool *kept,
                              gpud_error *err);

/* Tensors with no name go to the inputs that are left, in order. */
gpud_status inputs_take(const struct input_files *files, struct rows rows, struct tensors *inputs,
                        gpud_error *err);

/* Opens the files, takes all of their rows and closes them. */
gpud_status inputs_read(const struct signature *model, char *const *words, size_t word_count,
                        struct tensors *inputs, gpud_error *err);

/* Floats are standard normal, and other types 0 or 1. The same arguments give the same numbers. A
 * model of fixed shapes gets `rows` calls stacked. */
gpud_status inputs_make_up(const struct signature *model, int64_t rows, struct tensors *inputs,
                           gpud_error *err);

/* Goes before a model's refusal of made-up inputs. */
#define RANDOM_INPUTS_ADVICE "random inputs do not suit this model, so name files of real ones"
