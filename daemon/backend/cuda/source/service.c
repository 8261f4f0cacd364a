/* service.c: writes the kernels that kernels/service.cuh describes. */
#include "backend/cuda/source/writer.h"

#define ARRAY_CALL ", const __grid_constant__ array_call a"

void write_service_kernels(struct writer *w)
{
    static const struct {
        const char *job, *more, *body;
        int pointers;
    } kernels[SERVICE_KERNELS] = {
        [SERVICE_FILL] = {"fill", ARRAY_CALL, "fill_array(p[0], a)", 1},
        [SERVICE_MEASURE] = {"measure", ARRAY_CALL, "measure_array(p[0], (comparison *)p[1], a)",
                             2},
        [SERVICE_COMPARE] = {"compare", ARRAY_CALL,
                             "compare_arrays(p[0], p[1], (comparison *)p[2], a)", 3},
        [SERVICE_MOVE] = {"move_units", ", const __grid_constant__ move_call m",
                          "move_part(call.header, m)"},
        [SERVICE_STEER] = {"steer_loop", ", const __grid_constant__ loop_call loop",
                           "steer_loop(call.header, (uint8 *)p[0], loop)", 1},
    };
    for (size_t i = 0; i < ARRAY_LEN(kernels); i++) {
        struct text body = {0};
        writer_include(w, "service.cuh");
        writer_begin(w, &body);
        text_printf(
            &body,
            "    void *const *p = call.pointers;\n    %s;\n    end(call.header, gridDim.x);\n",
            kernels[i].body);
        writer_add_kernel(w, kernels[i].job, kernels[i].more, 0, &body,
                          &(struct generated){.pointer_count = kernels[i].pointers,
                                              .block_threads = BLOCK_THREADS});
    }
}
