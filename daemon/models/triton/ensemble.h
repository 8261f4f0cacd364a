/* ensemble.h: what model.c and ensemble.c need of each other. */
#pragma once

#include "models/triton/model.h"

/* Shared by an ensemble and those within it. */
struct ensemble_context {
    const char *models; /* The model directory, which outlives the ensemble. */
    int depth, step_count;
};

gpud_status triton_model_make(struct triton_config *config, const struct onnx_model *onnx,
                              struct ensemble_context *context, struct triton_model **out,
                              gpud_error *err);

/* Sets the model's `ensemble`, even on failure, its signature and the labels that its
 * steps have. */
gpud_status ensemble_load(struct triton_model *model, struct ensemble_context *context,
                          gpud_error *err);

void ensemble_lower(const struct source *source, struct builder *b, struct value *const *inputs,
                    struct value **outputs);

/* Are its steps' files as they were? */
bool ensemble_is_current(const struct ensemble *ensemble);

/* Accepts NULL. */
void ensemble_free(struct ensemble *ensemble);
