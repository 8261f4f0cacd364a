/* convolutions.c: writes the kernels that compete with cuDNN. Timing decides between them. */
#include <inttypes.h>

#include "backend/cuda/source/writer.h"

/* wgmma is at most this wide, and a thread holds half as many sums. */
#define MAX_POSITIONS 256
#define MAX_TOWER_CHANNELS 256

/* Pixels and filters for each thread, and the depth of a stage: for large products, and for those
 * that would leave multiprocessors idle. */
static const int tile_shapes[][3] = {{8, 8, 16}, {8, 4, 16}, {4, 4, 32}, {2, 2, 64}};

static void add_pointers(struct writer *w, struct generated *launch, const int *buffers, int count)
{
    for (int i = 0; i < count; i++)
        writer_add_pointer(w, launch, (struct pointer){buffers[i], 0});
}

static const struct conv_numbers *numbers_of(struct writer *w, const struct conv *c)
{
    const struct conv_geometry *g = &c->geometry;
    const struct conv_numbers numbers = {
        (int)c->images,         (int)c->in_channels,
        (int)c->out_channels,   c->epilogue.activation == MAP_RELU,
        (int)c->in_size[1],     (int)c->in_size[2],
        (int)c->out_size[1],    (int)c->out_size[2],
        (int)c->filter_size[1], (int)c->filter_size[2],
        (int)g->strides[1],     (int)g->strides[2],
        (int)g->dilations[1],   (int)g->dilations[2],
        (int)g->pads[1],        (int)g->pads[2],
    };
    const struct conv_numbers *kept = region_copy(&w->schedule->memory, &numbers, sizeof numbers);
    w->failed |= !kept;
    return kept;
}

void write_tiled_convs(struct writer *w, struct stage *stage)
{
    _Static_assert(ARRAY_LEN(tile_shapes) <= MAX_VARIANTS, "each shape is a variant");
    const struct conv *c = &stage->steps->conv;
    const struct buffer *buffers = w->plan->program.buffers;
    if (buffers[c->in].dtype != GPUD_FLOAT32 || c->epilogue.tf32 || c->geometry.groups != 1 ||
        !conv_is_flat(c) || c->in_channels % 4 != 0 || buffers[c->in].storage != STORAGE_ARENA ||
        buffers[c->filters].storage != STORAGE_WEIGHT)
        return;

    for (size_t i = 0; i < ARRAY_LEN(tile_shapes); i++) {
        const int *shape = tile_shapes[i];
        struct generated *launch = writer_add_variant(w, &stage->tiled);
        if (!launch)
            return;
        *launch = (struct generated){
            .numbers = numbers_of(w, c),
            .tiling = {buffers[c->epilogue.out].count / c->out_channels, INT64_C(16) * shape[0],
                       ceil_div(c->out_channels, INT64_C(16) * shape[1])},
            .block_threads = BLOCK_THREADS,
        };
        add_pointers(
            w, launch,
            (int[]){c->in, c->filters, c->epilogue.bias, c->epilogue.addend, c->epilogue.out}, 5);
        struct text body = {0};
        writer_include(w, "tiled_conv.cuh");
        text_printf(&body,
                    "    TiledConv<%d, %d, %d>::run(call.header, call.pointers, call.numbers);\n",
                    shape[0], shape[1], shape[2]);
        writer_add_kernel(w, &body, launch);
    }
}

/* The instruction names each of its sums, so it cannot be a template. */
static struct kernel_name write_wgmma(struct writer *w, gpud_dtype dtype, int positions)
{
    const char *type = dtype == GPUD_FLOAT16 ? "f16" : "bf16";
    int count = positions / 2;
    struct text body = {0};
    text_printf(&body,
                "(float (&s)[%d], uint4 a, uint64 b)\n{\n"
                "    asm volatile(\"wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {",
                count, positions, type, type);
    for (int i = 0; i < count; i++)
        text_printf(&body, "%s%%%d", i ? ", " : "", i);
    text_printf(&body, "}, {%%%d, %%%d, %%%d, %%%d}, %%%d, 1, 1, 1, 0;\"\n        :", count,
                count + 1, count + 2, count + 3, count + 4);
    for (int i = 0; i < count; i++)
        text_printf(&body, "%s \"+f\"(s[%d])", i ? "," : "", i);
    text_printf(&body,
                "\n        : \"r\"(a.x), \"r\"(a.y), \"r\"(a.z), \"r\"(a.w), \"l\"(b));\n}\n");
    return writer_add_function(w, &body);
}

/* False if that many images do not fit a block. */
static bool write_tower(struct writer *w, struct stage *stage, int images)
{
    const struct step *steps = stage->steps;
    const struct conv *c = &steps->conv;
    int layers = steps->tower_length, channels = (int)c->in_channels;
    int height = (int)c->in_size[1], width = (int)c->in_size[2], margin = width + 2;
    int positions = (int)align_up((size_t)(images * (height + 1) * (width + 1) - margin), 8);
    size_t shared_bytes =
        (size_t)(positions + 2 * margin) * (size_t)channels * 2 * sizeof(uint16_t);
    /* More warpgroups leave each thread fewer registers. */
    if (positions > (channels > 128 ? MAX_POSITIONS / 2 : MAX_POSITIONS) ||
        shared_bytes > w->gpu->shared_bytes)
        return false;
    struct generated *launch = writer_add_variant(w, &stage->towers);
    if (!launch)
        return false;
    *launch = (struct generated){
        .tiling = {1, images, 1},
        .block_threads = 2 * channels,
        .shared_bytes = shared_bytes,
    };
    add_pointers(w, launch, (int[]){c->in, steps[layers - 1].conv.epilogue.out}, 2);
    uint64_t adds = 0, relus = 0;
    for (int i = 0; i < layers; i++) {
        const struct conv *layer = &steps[i].conv;
        add_pointers(w, launch, (int[]){layer->filters, layer->epilogue.bias}, 2);
        adds |= (uint64_t)(layer->epilogue.addend != NO_BUFFER) << i;
        relus |= (uint64_t)(layer->epilogue.activation == MAP_RELU) << i;
    }
    gpud_dtype dtype = w->plan->program.buffers[c->in].dtype;
    struct text body = {0};
    writer_include(w, "tower.cuh");
    text_printf(&body,
                "    Tower<%s, %s, %d, %d, %d, %d, %d, %d, %" PRIu64 "u, %" PRIu64
                "u>::run(call.header, call.pointers);\n",
                stored_type(dtype), write_wgmma(w, dtype, positions).chars, channels, height, width,
                images, positions, layers, adds, relus);
    writer_add_kernel(w, &body, launch);
    return true;
}

void write_towers(struct writer *w, struct stage *stage)
{
    const struct conv *c = &stage->steps->conv;
    if (stage->steps->tower_length == 0 || w->gpu->arch != 90 ||
        !dtype_is_half(w->plan->program.buffers[c->in].dtype) || c->in_channels % 64 != 0 ||
        c->in_channels > MAX_TOWER_CHANNELS)
        return;
    for (int images = 1; images < 1 << MAX_VARIANTS && images <= w->plan->max_units; images *= 2) {
        if (!write_tower(w, stage, images))
            break;
    }
}
