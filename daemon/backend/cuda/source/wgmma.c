/* wgmma.c: writes a warpgroup's product. The instruction names each of its sums, so it cannot be a
 * template. It also says how the instruction wants its weights. */
#include "backend/cuda/source/writer.h"

struct label write_wgmma(struct writer *w, gpud_dtype dtype, int columns, enum wgmma_form form)
{
    const bool is_half = dtype_is_half(dtype);
    const char *type = dtype == GPUD_FLOAT16 ? "f16" : is_half ? "bf16" : "tf32";
    const bool in_registers = form != WGMMA_LEFT_IN_SHARED_MEMORY;
    const int count = columns / 2;
    struct text body = {0};
    text_printf(&body,
                "(float (&s)[%d], %s a, uint64 b, bool adds)\n{\n"
                "    asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %%%d, 0; "
                "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {",
                count, in_registers ? "uint4" : "uint64", count, columns, is_half ? 16 : 8, type,
                type);
    for (int i = 0; i < count; i++)
        text_printf(&body, "%s%%%d", i ? ", " : "", i);
    if (in_registers)
        text_printf(&body,
                    "}, {%%%d, %%%d, %%%d, %%%d}, %%%d, p, 1, 1, %d; }\"\n        :", count + 2,
                    count + 3, count + 4, count + 5, count + 1, form == WGMMA_RIGHT_TRANSPOSED);
    else
        text_printf(&body, "}, %%%d, %%%d, p, 1, 1%s; }\"\n        :", count + 2, count + 1,
                    is_half ? ", 0, 0" : "");
    for (int i = 0; i < count; i++)
        text_printf(&body, "%s \"+f\"(s[%d])", i ? "," : "", i);
    text_printf(&body, "\n        : \"r\"(int(adds)), \"l\"(b), %s);\n}\n",
                in_registers ? "\"r\"(a.x), \"r\"(a.y), \"r\"(a.z), \"r\"(a.w)" : "\"l\"(a)");
    return writer_define(w, "DEVICE void", &body);
}

struct box_map box_map_in_packets(struct pointer start, struct weights_shape shape, int box_depth,
                                  int box_columns)
{
    const int64_t stride = shape.column_stride;
    return (struct box_map){start,
                            {shape.depth, 2, shape.is_ragged ? shape.columns / 8 : 4, 4,
                             shape.is_ragged ? 1 : shape.columns / 32},
                            {1, stride, 8 * stride, 2 * stride, 32 * stride},
                            {box_depth, 2, 4, 4, shape.is_ragged ? 1 : box_columns / 32}};
}
