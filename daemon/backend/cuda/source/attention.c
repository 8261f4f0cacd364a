/* attention.c: writes the kernels that kernels/attention.cuh describes. */
#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/source/expression.h"

#define PLAIN_THREADS 64
#define SPLITS 4

static const struct attention_shape {
    int rows, keys;
    bool by_warpgroup;
    int splits;
} shapes[] = {
    {64, 32, false, 1}, {64, 64, false, 1}, {128, 64, false, 1}, {64, 64, true, 1},
    {64, 128, true, 1}, {128, 64, true, 1}, {128, 128, true, 1},
};

static void write_heads(struct writer *w, struct text *out, struct generated *launch,
                        const struct matrix *m)
{
    text_printf(out, ", {");
    writer_pointer(w, out, launch, (struct pointer){m->buffer, m->offset}, GPUD_NO_DTYPE);
    if (m->group)
        text_printf(out, " + a.head / %d * %" PRId64 "ll + a.head %% %d", (int)m->group,
                    m->group_stride, (int)m->group);
    else
        text_printf(out, " + a.head");
    text_printf(out, " * %" PRId64 "ll, %" PRId64 "}", m->batch_stride, m->row_stride);
}

/* `run` names the member function, with its template's arguments. */
static void write_kernel(struct writer *w, const struct attention *a, const char *run, int rows,
                         int splits, int width, int least_blocks, struct generated *launch)
{
    static const char *const zeroings[] = {"ZEROES_NONE", "ZEROES_MASKED", "ZEROES_NAN"};
    struct epilogue_job score = {&a->softmax, a->products, a->keys, width, a->score};
    if (!can_write_epilogue(&score))
        score.width = 1;
    launch->tiling.unit_items = launch->tiling.tile_items = 1;
    launch->tiling.tile_blocks = a->heads * ceil_div(a->queries, rows);
    struct text body = {0};
    text_printf(&body,
                "    const Attention<%s, %d, %d, %d, %d, %d, %s, %d, %d, %d, %d> a;\n    const "
                "uint32 unit = "
                "a.unit;\n    a.%s(call.header",
                stored_type(writer_buffer(w, a->out.buffer)->dtype), (int)a->heads, (int)a->queries,
                (int)a->keys, (int)a->depth, (int)a->width, zeroings[a->zeroing], rows, splits,
                (int)a->band.first, (int)a->band.last, run);
    const struct matrix *const matrices[] = {&a->query, &a->key, &a->value, &a->out};
    for (size_t i = 0; i < ARRAY_LEN(matrices); i++)
        write_heads(w, &body, launch, matrices[i]);
    text_printf(&body, ", %s);\n", write_epilogue(w, &score, launch).chars);
    char job[sizeof "attention_" + sizeof launch->name];
    snprintf(job, sizeof job, "attention_%s", launch->name);
    writer_add_kernel(w, job, "", least_blocks, &body, launch);
}

static size_t panels_bytes(int lines, int64_t length, gpud_dtype dtype)
{
    return align_up((size_t)length * dtype_size(dtype), 32) * (size_t)lines;
}

static size_t shared_bytes_for(const struct attention *a, const struct attention_shape *s,
                               gpud_dtype dtype)
{
    const size_t stages = a->keys > s->keys ? 2 : 1;
    const size_t tiles =
        stages * (panels_bytes(s->keys, a->depth, dtype) + panels_bytes(s->keys, a->width, dtype));
    const size_t parts = (size_t)(s->splits - 1) * (size_t)s->rows *
                         (align_up((size_t)a->width, 16) + 8) * sizeof(float);
    return panels_bytes(s->rows, max_i64(a->depth, a->width), dtype) + max_size(tiles, parts);
}

static void write_variant(struct writer *w, struct node *node, const struct attention *a,
                          const struct attention_shape *s)
{
    const gpud_dtype dtype = writer_buffer(w, a->out.buffer)->dtype;
    const bool has_warpgroups = w->gpu->arch == 90 && dtype_is_half(dtype);
    struct generated launch = {
        .block_threads = 2 * s->rows * s->splits,
        .shared_bytes = shared_bytes_for(a, s, dtype),
        .max_units = s->splits == 1
                         ? INT32_MAX
                         : 2 * w->gpu->multiprocessors / (a->heads * ceil_div(a->queries, s->rows)),
    };
    const bool is_first = node->variant_count == 0;
    if (launch.shared_bytes > w->gpu->shared_bytes || launch.max_units == 0 ||
        (s->by_warpgroup && !has_warpgroups) ||
        (!is_first && ((s->rows > 16 && a->queries <= s->rows / 2) || a->keys <= s->keys / 2 ||
                       (!s->by_warpgroup && has_warpgroups && s->rows > 64))))
        return;
    /* The smallest tile is for wide heads, which need the registers, and for few keys. */
    if (s->keys == 32 && a->keys > 32 && (a->depth + a->width) * (int64_t)dtype_size(dtype) <= 256)
        return;
    snprintf(launch.name, sizeof launch.name, "%s_%dx%d",
             s->by_warpgroup ? "wgmma"
             : s->splits > 1 ? "split"
                             : "mma",
             s->rows, s->keys);
    writer_include(w, "attention.cuh");
    char run[200];
    if (s->by_warpgroup) {
        struct label score = write_wgmma(w, dtype, s->keys, WGMMA_LEFT_IN_SHARED_MEMORY);
        struct label mix =
            write_wgmma(w, dtype, (int)align_up((size_t)a->width, 16), WGMMA_RIGHT_TRANSPOSED);
        snprintf(run, sizeof run, "run<WarpgroupProducts<%s, %.40s, %.40s>, %d>",
                 stored_type(dtype), score.chars, mix.chars, s->keys);
    } else {
        snprintf(run, sizeof run, "run<WarpProducts<%s, %d>, %d>", stored_type(dtype),
                 dtype == GPUD_FLOAT32 && !a->tf32, s->keys);
    }
    /* Other blocks' products hide a block's softmax, so as many as the registers allow should fit.
     */
    const int64_t registers = s->keys * 3 / 4 + a->width / 2 + (dtype_is_half(dtype) ? 36 : 110);
    write_kernel(w, a, run, s->rows, s->splits, 2,
                 s->splits > 1
                     ? 1
                     : (int)max_i64(1, min_i64(1024, 65536 / registers) / launch.block_threads),
                 &launch);
    writer_add_variant(w, node, &launch);
}

void write_attention(struct writer *w, struct node *node)
{
    const struct attention *a = node->steps->region.attention;
    node->own = (struct generated){.block_threads = PLAIN_THREADS, .name = "plain"};
    writer_include(w, "attention.cuh");
    write_kernel(w, a, "run_plainly", PLAIN_THREADS, 1, 1, 0, &node->own);
    for (size_t i = 0; i < ARRAY_LEN(shapes); i++)
        write_variant(w, node, a, &shapes[i]);
    /* Few and long tiles wait for memory least often. */
    for (struct attention_shape s = {16, 256, false, SPLITS}; s.rows <= 32; s.rows *= 2) {
        while (s.keys > 16 * SPLITS &&
               (a->keys <= s.keys / 2 ||
                2 * shared_bytes_for(a, &s, writer_buffer(w, a->out.buffer)->dtype) >
                    w->gpu->shared_bytes))
            s.keys /= 2;
        write_variant(w, node, a, &s);
    }
}
