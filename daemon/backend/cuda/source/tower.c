/* tower.c: writes the variants of kernels/tower.cuh. */
#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/source/writer.h"

/* wgmma is at most this wide, and a thread holds half as many sums. */
#define MAX_POSITIONS 256
#define MAX_TOWER_CHANNELS 256
#define MAX_IMAGES 8

/* False if that many images do not fit a block. */
static bool write_tower(struct writer *w, struct node *node, int images)
{
    const struct step *steps = node->steps + 1;
    const struct conv *c = &steps->conv;
    int layers = (int)node->steps->body_count, channels = (int)c->in_channels;
    int height = (int)c->in_size[1], width = (int)c->in_size[2], margin = width + 2;
    int positions = (int)align_up((size_t)(images * (height + 1) * (width + 1) - margin), 8);
    struct generated launch = {
        .tiling = {1, images, 1},
        .block_threads = 2 * channels,
        .shared_bytes = (size_t)(positions + 2 * margin) * (size_t)channels * 2 * sizeof(uint16_t),
        .min_units = images == 1 ? 1 : w->gpu->multiprocessors * images / 4,
        .max_units = INT32_MAX,
    };
    /* More warpgroups leave each thread fewer registers. */
    if (positions > (channels > 128 ? MAX_POSITIONS / 2 : MAX_POSITIONS) ||
        launch.shared_bytes > w->gpu->shared_bytes)
        return false;
    snprintf(launch.name, sizeof launch.name, "tower_%d", images);
    writer_add_pointer(w, &launch, (struct pointer){c->in});
    writer_add_pointer(w, &launch, (struct pointer){steps[layers - 1].conv.epilogue.out});
    uint64_t adds = 0, relus = 0;
    for (int i = 0; i < layers; i++) {
        const struct conv *layer = &steps[i].conv;
        writer_add_pointer(w, &launch, (struct pointer){layer->filters});
        writer_add_pointer(w, &launch, (struct pointer){layer->epilogue.bias});
        adds |= (uint64_t)(layer->epilogue.addend != NO_BUFFER) << i;
        relus |= (uint64_t)(layer->epilogue.activation == MAP_RELU) << i;
    }
    gpud_dtype dtype = writer_buffer(w, c->in)->dtype;
    struct text body = {0};
    writer_include(w, "tower.cuh");
    text_printf(&body,
                "    Tower<%s, %s, %d, %d, %d, %d, %d, %d, %" PRIu64 "u, %" PRIu64
                "u>::run(call.header, call.pointers);\n",
                stored_type(dtype), write_wgmma(w, dtype, positions, WGMMA_LEFT_IN_REGISTERS).chars,
                channels, height, width, images, positions, layers, adds, relus);
    writer_add_kernel(w, launch.name, "", 0, &body, &launch);
    writer_add_variant(w, node, &launch);
    return true;
}

void write_towers(struct writer *w, struct node *node)
{
    const struct conv *c = &node->steps[1].conv;
    if (w->gpu->arch != 90 || !dtype_is_half(writer_buffer(w, c->in)->dtype) ||
        c->in_channels % 64 != 0 || c->in_channels > MAX_TOWER_CHANNELS)
        return;
    for (int images = 1; images <= MAX_IMAGES && write_tower(w, node, images);)
        images *= 2;
}
