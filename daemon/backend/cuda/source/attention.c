/* attention.c: writes the launch that kernels/attention.cuh describes. */
#include <inttypes.h>

#include "backend/cuda/source/writer.h"

#define TILE_ROWS 32
#define MAX_DEPTH 256

static const struct buffer *buffer_of(const struct writer *w, const struct matrix *m)
{
    return &w->plan->program.buffers[m->buffer];
}

static size_t shared_bytes(const struct attention *a)
{
    size_t span = align_up((size_t)a->keys, 16);
    return (2 * TILE_ROWS * (span + 8) + span * ((size_t)a->width + 8)) * sizeof(uint16_t);
}

/* Its rows can be read 16 bytes at a time. */
static bool is_aligned(const struct writer *w, const struct matrix *m)
{
    return m->column_stride == 1 &&
           (m->offset | m->batch_stride | m->row_stride | buffer_of(w, m)->count) % 8 == 0;
}

/* How many threads share a row of scores, or 0 if the row kernel cannot run on a tile. */
static int64_t count_lanes(struct writer *w, const struct attention *a, struct step_call *call)
{
    fused_call(w, a->weigh, call);
    return call->needs_block ? 0 : call->threads / (a->heads * a->queries);
}

bool can_fuse_attention(struct writer *w, const struct attention *a)
{
    struct step_call call;
    return w->gpu->arch >= 80 && dtype_is_half(buffer_of(w, &a->out)->dtype) && a->depth % 8 == 0 &&
           a->depth <= MAX_DEPTH && a->width % 8 == 0 && shared_bytes(a) <= w->gpu->shared_bytes &&
           is_aligned(w, &a->query) && is_aligned(w, &a->key) && is_aligned(w, &a->value) &&
           is_aligned(w, &a->out) && count_lanes(w, a, &call) > 0;
}

static void write_rows(struct writer *w, struct text *out, struct generated *launch,
                       const struct matrix *m)
{
    text_printf(out, "{");
    writer_pointer(w, out, launch, (struct pointer){m->buffer, m->offset}, GPUD_NO_DTYPE);
    text_printf(out, " + a.head * %" PRId64 "ll, %" PRId64 "}", m->batch_stride, m->row_stride);
}

static void write_weighing(struct writer *w, struct text *out, struct generated *launch,
                           const struct attention *a)
{
    struct step_call call;
    int64_t lanes = count_lanes(w, a, &call);
    text_printf(
        out, "    a.weigh<%" PRId64 ">([&](uint32 thread, auto scores, auto weights) {\n        %s",
        lanes, call.head);
    for (int i = 0; i < call.pointer_count - 1; i++) {
        text_printf(out, ", %s", call.pointers[i].buffer == a->scores ? "scores" : "");
        if (call.pointers[i].buffer != a->scores)
            writer_pointer(w, out, launch, call.pointers[i], GPUD_NO_DTYPE);
    }
    text_printf(out, ", weights);\n    });\n");
}

void write_attention(struct writer *w, const struct attention *a, struct generated *launch)
{
    *launch = (struct generated){
        .tiling = {1, 1, a->heads * ceil_div(a->queries, TILE_ROWS)},
        .block_threads = BLOCK_THREADS,
        .shared_bytes = shared_bytes(a),
    };
    struct text body = {0};
    text_printf(&body,
                "    const Attention<%s, %d, %d, %d, %d, %d, %d> a;\n"
                "    const uint32 unit = a.unit;\n    begin(call.header);\n    a.fetch(",
                stored_type(buffer_of(w, &a->out)->dtype), (int)a->heads, (int)a->queries,
                (int)a->keys, (int)a->depth, (int)a->width, TILE_ROWS);
    write_rows(w, &body, launch, &a->value);
    text_printf(&body, ");\n    a.score(");
    write_rows(w, &body, launch, &a->query);
    text_printf(&body, ", ");
    write_rows(w, &body, launch, &a->key);
    text_printf(&body, ");\n");
    write_weighing(w, &body, launch, a);
    text_printf(&body, "    a.mix(");
    write_rows(w, &body, launch, &a->out);
    text_printf(&body, ");\n");
    writer_include(w, "attention.cuh");
    writer_add_kernel(w, &body, launch);
}
