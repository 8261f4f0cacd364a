/* A config.pbtxt, and what is made of it for a small network or as an ensemble. Its folder is also
 * the model directory, and holds that network as "net". */
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "models/triton/model.h"
#include "tests/unit/onnx/wire.h"

#define ROWS         \
    FLOATS("1{2'n'}" \
           "1{2'm'}")
#define NET                                                                     \
    MODEL(INPUT("x", ROWS) INPUT("s", ROWS) OUTPUT("y", ROWS) OUTPUT("t", ROWS) \
              NODE("Neg", IN("x") OUT("y")) NODE("Add", IN("x") IN("s") OUT("t")))

static struct onnx_model *onnx;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    size_t bytes;
    uint8_t *file = wire_encode(NET, &bytes);
    REQUIRE(onnx_load(fuzz_file("net.onnx", file, bytes), &onnx, NULL) == GPUD_OK);
    free(file);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    gpud_error err = {0};
    struct triton_config *config;
    if (triton_config_parse(fuzz_folder(), (const char *)data, bytes, &config, &err) != GPUD_OK) {
        REQUIRE(err.status == GPUD_NO_MEMORY || strstr(err.message, "line "));
        return 0;
    }
    struct model_file files[] = {{.folder = 1}, {.folder = 2}, {.folder = 7}};
    triton_config_select(config, &(struct listing){files, ARRAY_LEN(files)}, &err);

    struct triton_model *model;
    if (triton_model_new(config, config->ensemble ? NULL : onnx, fuzz_folder(), &model, &err) ==
        GPUD_OK) {
        struct region memory = {0};
        triton_warm_up(model, &memory, &(struct model_origin){0}, &err);
        region_free(&memory);
        struct plan *plan;
        bool guessed;
        compile_trial(&model->source, &(struct target){PRECISION_FP32, false, 1e9}, &plan, &guessed,
                      &err);
        plan_free(plan);
        triton_model_free(model);
    }
    triton_config_drop(config);
    return 0;
}
