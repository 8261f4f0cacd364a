/* attention.c: writes the kernels of kernels/attention.cuh and kernels/attention_pipeline.cuh. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/source/expression.h"

#define PLAIN_THREADS 64
#define LEAST_STAGES 3
#define MOST_STAGES 6

enum attention_method {
    BY_THREADS, /* The reference. */
    BY_WARPS,
    BY_WARPGROUPS,
    BY_PIPELINE,
};

struct attention_shape {
    enum attention_method method;
    int rows, keys, splits;
};

static const struct attention_shape shapes[] = {
    {BY_WARPS, 64, 32, 1},      {BY_WARPS, 64, 64, 1},       {BY_WARPS, 128, 64, 1},
    {BY_WARPGROUPS, 64, 64, 1}, {BY_WARPGROUPS, 64, 128, 1}, {BY_WARPGROUPS, 128, 64, 1},
};

/* For batches that have too few queries to fill the GPU. */
static const struct attention_shape split_shapes[] = {
    {BY_WARPS, 16, 256, 4},
    {BY_WARPS, 32, 256, 4},
    {BY_WARPGROUPS, 64, 256, 2},
};

static const struct attention_shape pipeline_shapes[] = {
    {BY_PIPELINE, 128, 128, 1},
    {BY_PIPELINE, 192, 128, 1},
    {BY_PIPELINE, 256, 64, 1},
};

struct attention_writer {
    struct writer *w;
    struct node *node;
    const struct attention *a;
    gpud_dtype dtype;
    bool has_warpgroups;
};

static void write_heads(struct writer *w, struct text *out, struct generated *launch,
                        const struct matrix *m)
{
    text_printf(out, "{");
    writer_pointer(w, out, launch, (struct pointer){m->buffer, m->offset}, GPUD_NO_DTYPE);
    if (m->group)
        text_printf(out, " + a.head / %d * %" PRId64 "ll + a.head %% %d", (int)m->group,
                    m->group_stride, (int)m->group);
    else
        text_printf(out, " + a.head");
    text_printf(out, " * %" PRId64 "ll, %" PRId64 "}, ", m->batch_stride, m->row_stride);
}

/* Adds the matrix's box map, and writes the head's place in that. An axis along which the matrix
 * repeats has one place. */
static void write_place(const struct attention_writer *aw, struct text *out,
                        struct generated *launch, const struct matrix *m, int64_t rows,
                        int64_t length, int box_rows)
{
    const int64_t group = m->group ? m->group : aw->a->heads,
                  padded = (int64_t)align_up((size_t)length, 16);
    struct box_map map = {
        {m->buffer, m->offset},
        {length, rows, group, aw->a->heads / group, 0},
        {1, m->row_stride, m->batch_stride, m->group ? m->group_stride : 0,
         buffer_unit_stride(writer_buffer(aw->w, m->buffer))},
        {padded % 64 == 0   ? 64
         : padded % 32 == 0 ? 32
                            : 16,
         box_rows, 1, 1, 1},
    };
    text_printf(out, "{int(a.head %% %d) * %d, int(a.head / %d) * %d, int(a.unit) * %d}, ",
                (int)group, map.strides[2] != 0, (int)group, map.strides[3] != 0,
                map.strides[4] != 0);
    for (int i = 2; i < BOX_AXES; i++)
        map.sizes[i] = map.strides[i] ? map.sizes[i] : 1;
    writer_add_box_map(aw->w, launch, map);
}

static void write_places(const struct attention_writer *aw, const struct attention_shape *s,
                         struct text *out, struct generated *launch)
{
    const struct attention *a = aw->a;
    text_printf(out, ", maps, [](const Item &a) {\n        return HeadPlaces{");
    write_place(aw, out, launch, &a->query, a->queries, a->depth, s->rows);
    write_place(aw, out, launch, &a->key, a->keys, a->depth, s->keys);
    write_place(aw, out, launch, &a->value, a->keys, a->width, s->keys);
    text_printf(out, "};\n    }");
}

/* If the score ends by shrinking by a constant, the softmax's own FMA can do that. Returns the
 * factor, and leaves it out of the job. */
static float take_scale(struct epilogue_job *job)
{
    const struct instruction *list = job->kernel->instructions, *last = &list[job->result];
    const bool divides = last->op == MAP_DIV;
    if (last->kind != OP_MAP || last->dtype != GPUD_FLOAT32 || !(divides || last->op == MAP_MUL))
        return 1;
    for (int i = divides; i < 2; i++) {
        const struct instruction *factor = &list[last->operands[i]];
        float scale;
        memcpy(&scale, &factor->literal, sizeof scale);
        scale = divides ? 1 / scale : scale;
        if (factor->kind == OP_LITERAL && scale > 0x1p-16F && scale <= 1) {
            job->result = last->operands[1 - i];
            return scale;
        }
    }
    return 1;
}

static int64_t count_items(const struct attention *a, const struct attention_shape *s)
{
    return a->heads * ceil_div(a->queries, s->rows);
}

/* `run` names the function, and may use the type `Item`. */
static void write_kernel(const struct attention_writer *aw, const struct attention_shape *s,
                         const char *run, int least_blocks, struct generated *launch)
{
    static const char *const zeroings[] = {"ZEROES_NONE", "ZEROES_MASKED", "ZEROES_NAN"};
    const struct attention *a = aw->a;
    struct epilogue_job score = {&a->softmax, a->products, a->keys, 2, a->score};
    if (s->method == BY_THREADS || !can_write_epilogue(&score))
        score.width = 1;
    const float scale = s->method == BY_THREADS ? 1 : take_scale(&score);
    uint32_t scale_bits;
    memcpy(&scale_bits, &scale, sizeof scale);
    launch->tiling.unit_items = launch->tiling.tile_items = 1;
    launch->tiling.tile_blocks = count_items(a, s);
    struct text body = {0};
    text_printf(&body,
                "    using Item = Attention<%s, %d, %d, %d, %d, %d, %s, %#x, %d, %d, %d, %d, %d>;\n"
                "    %s(call.header, [&](const Item &a) {\n"
                "        const uint32 unit = a.unit;\n        return HeadMatrices<%s>{",
                stored_type(aw->dtype), (int)a->heads, (int)a->queries, (int)a->keys, (int)a->depth,
                (int)a->width, zeroings[a->zeroing], scale_bits, s->rows, s->keys, s->splits,
                (int)a->band.first, (int)a->band.last, run, stored_type(aw->dtype));
    const struct matrix *const matrices[] = {&a->query, &a->key, &a->value, &a->out};
    for (size_t i = 0; i < ARRAY_LEN(matrices); i++)
        write_heads(aw->w, &body, launch, matrices[i]);
    text_printf(&body, "};\n    }, %s", write_epilogue(aw->w, &score, launch).chars);
    if (s->method == BY_PIPELINE)
        write_places(aw, s, &body, launch);
    text_printf(&body, ");\n");
    char job[sizeof "attention_" + sizeof launch->name];
    snprintf(job, sizeof job, "attention_%s", launch->name);
    writer_add_kernel(aw->w, job, "", least_blocks, &body, launch);
}

/* Of a row in shared memory. */
static size_t line_bytes(const struct attention_writer *aw, int64_t length)
{
    return align_up((size_t)length * dtype_size(aw->dtype), 32);
}

static bool has_even_heads(const struct attention_writer *aw)
{
    return line_bytes(aw, aw->a->depth) == line_bytes(aw, aw->a->width);
}

/* The shortest tiles that are no more in number. Panels of unlike widths would lose their
 * alignment. */
static struct attention_shape trim_tiles(const struct attention_writer *aw,
                                         struct attention_shape s)
{
    const int64_t keys = aw->a->keys;
    if (has_even_heads(aw))
        s.keys =
            (int)align_up((size_t)ceil_div(keys, ceil_div(keys, s.keys)), 16 * (size_t)s.splits);
    return s;
}

static size_t tile_bytes(const struct attention_writer *aw, const struct attention_shape *s)
{
    return (size_t)s->keys * (line_bytes(aw, aw->a->depth) + line_bytes(aw, aw->a->width));
}

static size_t shared_bytes_for(const struct attention_writer *aw, const struct attention_shape *s)
{
    const struct attention *a = aw->a;
    const size_t parts = (size_t)(s->splits - 1) * (size_t)s->rows *
                         (align_up((size_t)a->width, 16) + 8) * sizeof(float);
    return (size_t)s->rows * line_bytes(aw, max_i64(a->depth, a->width)) +
           max_size((a->keys > s->keys ? 2 : 1) * tile_bytes(aw, s), parts);
}

/* Returns the type that does the two products. */
static struct label write_products(const struct attention_writer *aw,
                                   const struct attention_shape *s)
{
    struct label type;
    if (s->method == BY_WARPS) {
        snprintf(type.chars, sizeof type.chars, "WarpProducts<%s, %d>", stored_type(aw->dtype),
                 aw->dtype == GPUD_FLOAT32 && !aw->a->tf32);
        return type;
    }
    const struct label score =
        write_wgmma(aw->w, aw->dtype, s->keys / s->splits, WGMMA_LEFT_IN_SHARED_MEMORY);
    const struct label mix = write_wgmma(aw->w, aw->dtype, (int)align_up((size_t)aw->a->width, 16),
                                         WGMMA_RIGHT_TRANSPOSED);
    snprintf(type.chars, sizeof type.chars, "WarpgroupProducts<%s, %.20s, %.20s>",
             stored_type(aw->dtype), score.chars, mix.chars);
    return type;
}

/* Roughly, for one thread. */
static int64_t count_registers(const struct attention_writer *aw, const struct attention_shape *s)
{
    return s->keys / s->splits * 3 / 4 + aw->a->width / 2 + (dtype_is_half(aw->dtype) ? 36 : 110);
}

static bool suits(const struct attention_writer *aw, const struct attention_shape *s)
{
    const struct attention *a = aw->a;
    if (s->method == BY_WARPS ? aw->has_warpgroups && s->rows > 64 : !aw->has_warpgroups)
        return false;
    /* The smallest tile is for wide heads, which need the registers, and for few keys. */
    if (s->keys == 32 && a->keys > 32 && tile_bytes(aw, s) <= 8 * KIB)
        return false;
    return aw->node->variant_count == 0 ||
           ((s->rows == 16 || a->queries > s->rows / 2) && a->keys > s->keys / 2);
}

static void write_variant(const struct attention_writer *aw, struct attention_shape s)
{
    const struct gpu_traits *gpu = aw->w->gpu;
    if (!suits(aw, &s))
        return;
    s = trim_tiles(aw, s);
    struct generated launch = {
        .block_threads = 2 * s.rows * s.splits,
        .shared_bytes = shared_bytes_for(aw, &s),
        .max_units = s.splits == 1 ? INT32_MAX : 2 * gpu->multiprocessors / count_items(aw->a, &s),
    };
    if (launch.shared_bytes > gpu->shared_bytes || launch.max_units == 0)
        return;
    snprintf(launch.name, sizeof launch.name, "%s_%dx%d",
             s.splits > 1                ? "split"
             : s.method == BY_WARPGROUPS ? "wgmma"
                                         : "mma",
             s.rows, s.keys);

    writer_include(aw->w, "attention.cuh");
    char run[200];
    snprintf(run, sizeof run, "Item{blockIdx.x, threadIdx.x}.run<%s>",
             write_products(aw, &s).chars);
    /* Other blocks' products hide a block's softmax, so as many as the registers allow
     * should fit. */
    const int64_t threads = s.splits > 1 ? 0 : min_i64(1024, 65536 / count_registers(aw, &s));
    write_kernel(aw, &s, run, (int)max_i64(1, threads / launch.block_threads), &launch);
    writer_add_variant(aw->w, aw->node, &launch);
}

/* Few and long tiles wait for memory least often. Two blocks of warps share a multiprocessor. */
static void write_split(const struct attention_writer *aw, struct attention_shape s)
{
    const size_t most_bytes = aw->w->gpu->shared_bytes / (s.method == BY_WARPS ? 2 : 1);
    while (s.keys > (s.method == BY_WARPS ? 16 : 64) * s.splits &&
           (aw->a->keys <= s.keys / 2 || shared_bytes_for(aw, &s) > most_bytes))
        s.keys /= 2;
    if (count_registers(aw, &s) * 2 * s.rows * s.splits <= 65536)
        write_variant(aw, s);
}

static void write_pipeline(const struct attention_writer *aw, struct attention_shape s)
{
    const struct attention *a = aw->a;
    const struct gpu_traits *gpu = aw->w->gpu;
    const size_t other_bytes = 2 * (size_t)s.rows * line_bytes(aw, a->depth) + KIB;
    /* The count of registers is rough, so many workers may exceed their share by a few. */
    const int64_t registers = WORKER_REGISTERS(s.rows / 64) + (s.rows > 128 ? 4 : 0);
    /* An item needs several tiles, and few of its warpgroups may be without queries. */
    if (!aw->has_warpgroups || a->keys <= 128 || !has_even_heads(aw) ||
        4 * ceil_div(a->queries, s.rows) * s.rows > 5 * ceil_div(a->queries, 64) * 64)
        return;
    while (s.keys >= 64 && (other_bytes + LEAST_STAGES * tile_bytes(aw, &s) > gpu->shared_bytes ||
                            count_registers(aw, &s) > registers))
        s.keys -= 32;
    if (s.keys < 64)
        return;
    s = trim_tiles(aw, s);
    const size_t stages =
        min_size(MOST_STAGES, (gpu->shared_bytes - other_bytes) / tile_bytes(aw, &s));
    struct generated launch = {
        .block_threads = 128 + 2 * s.rows,
        .shared_bytes = other_bytes + stages * tile_bytes(aw, &s),
        .max_blocks = gpu->multiprocessors,
        .min_units = ceil_div(gpu->multiprocessors, 2 * count_items(a, &s)),
        .max_units = INT32_MAX,
    };
    snprintf(launch.name, sizeof launch.name, "pipeline_%dx%d", s.rows, s.keys);
    writer_include(aw->w, "attention_pipeline.cuh");
    char run[200];
    snprintf(run, sizeof run, "AttentionPipeline<Item, %s, %zu>::run", write_products(aw, &s).chars,
             stages);
    write_kernel(aw, &s, run, 1, &launch);
    writer_add_variant(aw->w, aw->node, &launch);
}

void write_attention(struct writer *w, struct node *node)
{
    const struct attention *a = node->steps->region.attention;
    const gpud_dtype dtype = writer_buffer(w, a->out.buffer)->dtype;
    const struct attention_writer aw = {w, node, a, dtype,
                                        w->gpu->arch == 90 && dtype_is_half(dtype)};
    node->own = (struct generated){.block_threads = PLAIN_THREADS, .name = "plain"};
    writer_include(w, "attention.cuh");
    write_kernel(&aw, &(struct attention_shape){BY_THREADS, PLAIN_THREADS, 16, 1},
                 "Item{blockIdx.x, threadIdx.x}.run_plainly", 0, &node->own);
    for (size_t i = 0; i < ARRAY_LEN(shapes); i++)
        write_variant(&aw, shapes[i]);
    for (size_t i = 0; i < ARRAY_LEN(split_shapes); i++)
        write_split(&aw, split_shapes[i]);
    for (size_t i = 0; i < ARRAY_LEN(pipeline_shapes); i++)
        write_pipeline(&aw, pipeline_shapes[i]);
}
