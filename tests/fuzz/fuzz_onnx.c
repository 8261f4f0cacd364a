/* An ONNX file, as the daemon loads it: read, checked, compiled, and its weights computed. */
#include <stdlib.h>

#include "fuzz.h"
#include "onnx/onnx.h"

static void compute_weights(const struct plan *plan)
{
    for (size_t i = 0; i < plan->weight_count; i++) {
        gpud_error err;
        void *host = malloc(plan->weights[i].bytes);
        if (host)
            plan_compute_weight(plan, i, host, &err);
        free(host);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static const struct target targets[] = {{PRECISION_FP32, false, 1e9},
                                            {PRECISION_FP16, true, 1e9}};
    struct onnx_model *model = NULL;
    struct plan *plan = NULL;
    gpud_error err = {0};
    bool guessed;
    gpud_status status = onnx_load(fuzz_file("model.onnx", data, bytes), &model, &err);
    if (status == GPUD_OK)
        status = onnx_check(model, NULL, &err);
    if (status == GPUD_OK)
        status = compile_trial(onnx_source(model), &targets[bytes % 2], &plan, &guessed, &err);
    REQUIRE(status == GPUD_OK || (err.status == status && err.message[0]));
    if (plan)
        compute_weights(plan);
    plan_free(plan);
    onnx_free(model);
    return 0;
}
