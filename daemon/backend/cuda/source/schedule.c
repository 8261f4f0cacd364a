#include <inttypes.h>

#include "backend/cuda/source/writer.h"

/* A launch of parts, while it is written. */
struct parts {
    struct text body;
    struct generated *launch;
};

static struct parts begin_parts(struct generated *launch)
{
    struct parts parts = {.launch = launch};
    *launch = (struct generated){.block_threads = BLOCK_THREADS};
    text_printf(&parts.body, "    uint32 block = blockIdx.x;\n    begin(call.header);\n");
    return parts;
}

static void add_part(struct writer *w, struct parts *parts, const struct step_call *call)
{
    const struct pointer *written = &call->pointers[call->pointer_count - 1];
    const char *index = call->threads * w->plan->max_units <= INT32_MAX ? "uint32" : "uint64";
    text_printf(&parts->body,
                "    run_part<%s, %" PRId64 ">(call.header, block, [&](uint32 unit, %s thread) {\n"
                "        %s",
                index, call->threads, index, call->head);
    for (int i = 0; i < call->pointer_count; i++) {
        text_printf(&parts->body, ", ");
        writer_pointer(w, &parts->body, parts->launch, call->pointers[i],
                       w->plan->program.buffers[written->buffer].dtype);
    }
    text_printf(&parts->body, ");\n    });\n");
    parts->launch->part_threads[parts->launch->part_count++] = call->threads;
}

static void end_parts(struct writer *w, struct parts *parts)
{
    text_printf(&parts->body, "    end(call.header, gridDim.x);\n");
    writer_add_kernel(w, &parts->body, parts->launch);
}

static void write_alone(struct writer *w, const struct step_call *call, struct generated *launch)
{
    struct parts parts = begin_parts(launch);
    add_part(w, &parts, call);
    end_parts(w, &parts);
}

static bool is_fused(struct writer *w, const struct step *step)
{
    return step->attention && can_fuse_attention(w, step->attention);
}

/* Takes as many kernels as may run together and fit one launch, which may be none. */
static void write_kernels(struct writer *w, struct stage *stage, size_t available)
{
    struct parts parts = begin_parts(&stage->own);
    struct step_call call;
    for (size_t i = 0; i < available && i < MAX_PARTS; i++) {
        if (i > 0 && (!stage->steps[i].joins_previous || is_fused(w, &stage->steps[i]) ||
                      stage->own.pointer_count + (int)ARRAY_LEN(call.pointers) > MAX_POINTERS))
            break;
        fused_call(w, &stage->steps[i].kernel, &call);
        add_part(w, &parts, &call);
        stage->step_count++;
    }
    end_parts(w, &parts);
}

static void write_stage(struct writer *w, struct stage *stage, size_t available)
{
    const struct step *step = stage->steps;
    if (available == 0 || step->kind == STEP_KERNEL) {
        write_kernels(w, stage, available);
        return;
    }
    struct step_call call;
    stage->step_count = 1;
    if (step->kind != STEP_MATMUL) {
        plain_call(w, step, &call);
        write_alone(w, &call, &stage->own);
    }
    if (step->kind == STEP_CONV) {
        finish_call(w, &step->conv, &call);
        write_alone(w, &call, &stage->finish);
        write_tiled_convs(w, stage);
        write_towers(w, stage);
    }
}

/* Returns how many stages it added for steps [from, to). */
static size_t write_stages(struct writer *w, size_t from, size_t to, bool at_least_one)
{
    struct schedule *s = w->schedule;
    size_t before = s->stage_count;
    for (; from < to || at_least_one; at_least_one = false) {
        const struct step *step = w->plan->program.steps + from;
        bool fused = from < to && is_fused(w, step);
        if (fused && step != step->attention->last) {
            from++;
            continue;
        }
        struct stage *stage = &s->stages[s->stage_count++];
        *stage = (struct stage){step, fused, .is_attention = fused};
        if (fused)
            write_attention(w, step->attention, &stage->own);
        else
            write_stage(w, stage, to - from);
        from += stage->step_count;
    }
    return s->stage_count - before;
}

gpud_status schedule_make(const struct plan *plan, const struct gpu_traits *gpu,
                          struct schedule *out, gpud_error *err)
{
    const struct program *program = &plan->program;
    *out = (struct schedule){0};
    out->stages = region_alloc(&out->memory, program->step_count + 2, sizeof(struct stage));
    if (!out->stages)
        return error_no_memory(err);

    struct writer w = {plan, gpu, out};
    size_t exit_start = program->step_count - program->exit_count;
    writer_include(&w, "plain.cuh");
    out->entry_count = write_stages(&w, 0, program->entry_count, exit_start > 0);
    write_stages(&w, program->entry_count, exit_start, false);
    out->exit_count = write_stages(&w, exit_start, program->step_count, true);
    write_chains(&w);
    return w.failed || out->source.failed ? error_no_memory(err) : GPUD_OK;
}

void schedule_free(struct schedule *schedule)
{
    text_free(&schedule->source);
    region_free(&schedule->memory);
}

int64_t generated_blocks(const struct generated *launch, int64_t units)
{
    if (launch->tiling.tile_items)
        return ceil_div(units * launch->tiling.unit_items, launch->tiling.tile_items) *
               launch->tiling.tile_blocks;
    int64_t blocks = 0;
    for (int i = 0; i < launch->part_count; i++)
        blocks += ceil_div(units * launch->part_threads[i], BLOCK_THREADS);
    return max_i64(blocks, 1);
}
