#include <inttypes.h>
#include <stdio.h>

#include "backend/cuda/source/writer.h"

/* A chain takes in the entry kernels if they are no larger than this. */
#define MAX_CHAINED_ENTRY_ITERATIONS 8192

/* With no more than this for each multiprocessor, more threads make a kernel shorter. */
#define FEW_THREADS 512

/* ---- Launches of parts ---- */

struct parts {
    struct text body;
    struct generated *launch;
};

static struct parts begin_parts(struct writer *w, struct generated *launch)
{
    struct parts parts = {.launch = launch};
    *launch = (struct generated){.block_threads = BLOCK_THREADS};
    writer_include(w, "instructions.cuh");
    text_printf(&parts.body, "    uint32 block = blockIdx.x;\n");
    writer_begin(w, &parts.body);
    return parts;
}

static void add_part(struct writer *w, struct parts *parts, const struct step_call *call)
{
    const char *index = call->threads * w->plan->max_units <= INT32_MAX ? "uint32" : "uint64";
    text_printf(&parts->body,
                "    run_part<%s, %" PRId64 ">(call.header, block, [&](uint32 unit, %s thread) {\n"
                "        ",
                index, call->threads, index);
    writer_call(w, &parts->body, parts->launch, call);
    text_printf(&parts->body, ");\n    });\n");
    parts->launch->part_threads[parts->launch->part_count++] = call->threads;
}

static void end_parts(struct writer *w, struct parts *parts, const char *job,
                      const struct kernel *first)
{
    char name[96];
    snprintf(name, sizeof name, "%s%.60s", job, first ? operations_label(first).chars : "");
    text_printf(&parts->body, "    end(call.header, gridDim.x);\n");
    writer_add_kernel(w, name, "", 0, &parts->body, parts->launch);
}

void write_kernel_alone(struct writer *w, const struct kernel *kernel, struct generated *launch)
{
    struct parts parts = begin_parts(w, launch);
    struct step_call call;
    fused_call(w, kernel, (struct thread_goal){0}, &call);
    add_part(w, &parts, &call);
    end_parts(w, &parts, "fused", kernel);
}

/* Takes as many kernels as may run together and fit one launch, which may be none. Returns how
 * many. */
static size_t write_launch(struct writer *w, const struct step *steps, size_t available,
                           struct thread_goal goal, struct generated *launch)
{
    struct parts parts = begin_parts(w, launch);
    struct step_call call;
    int64_t threads = 1;
    size_t count = 0;
    for (; count < available && count < MAX_PARTS; count++) {
        if (count > 0 && (!steps[count].joins_previous ||
                          launch->pointer_count + (int)ARRAY_LEN(call.pointers) > MAX_POINTERS))
            break;
        fused_call(w, &steps[count].kernel, goal, &call);
        add_part(w, &parts, &call);
        threads += call.threads;
        launch->max_units = max_i64(launch->max_units, call.host_units);
    }
    if (launch->max_units == 0)
        launch->max_units = (int64_t)FEW_THREADS * w->gpu->multiprocessors / threads;
    end_parts(w, &parts, "fused", available ? &steps->kernel : NULL);
    return count;
}

/* A reproducible plan adds in one order for every batch. */
static void write_kernels(struct writer *w, struct node *node, size_t available)
{
    struct generated few;
    node->step_count = write_launch(w, node->steps, available, (struct thread_goal){0}, &node->own);
    if (w->plan->reproducible)
        return;
    write_launch(w, node->steps, node->step_count, (struct thread_goal){.is_few = true}, &few);
    if (few.max_units >= w->plan->max_units)
        node->own = few;
    else if (few.max_units > 0 && few.kernel != node->own.kernel &&
             (node->for_few = writer_alloc(w, 1, sizeof few)))
        *node->for_few = few;
}

static void write_plain_step(struct writer *w, struct node *node)
{
    struct parts parts = begin_parts(w, &node->own);
    struct step_call call;
    plain_call(w, node->steps, &call);
    add_part(w, &parts, &call);
    end_parts(w, &parts,
              node->steps->kind == STEP_SCATTER ? "scatter"
              : node->steps->kind == STEP_SORT  ? "sort"
                                                : "scan",
              NULL);
}

/* ---- Nodes ---- */

static size_t write_nodes(struct writer *w, const struct step *step, const struct step *end,
                          bool fuses_products, struct node *nodes);

static void start_node(struct writer *w, struct node *node, enum node_kind kind,
                       const struct step *steps, size_t count)
{
    *node = (struct node){kind, w->schedule->node_total++, steps, count};
    if (kind == NODE_PRODUCT || kind == NODE_REGION)
        w->failed |= !steps_digest(&w->plan->program, steps, count, &node->digest);
}

static void write_children(struct writer *w, struct node *node, bool fuses_products)
{
    node->children = writer_alloc(w, node->steps->body_count, sizeof *node->children);
    if (node->children)
        node->child_count = write_nodes(w, node->steps + 1, step_after(node->steps), fuses_products,
                                        node->children);
}

static void write_region(struct writer *w, struct node *node)
{
    const struct step *body = node->steps + 1;
    switch (node->steps->region.kind) {
    case REGION_EPILOGUE:
        write_product_variants(w, node, body, &body[1].kernel);
        /* The same tiles with a kernel after them could only be slower. */
        write_children(w, node, node->variant_count == 0);
        return;
    case REGION_ATTENTION:
        write_attention(w, node);
        return;
    case REGION_TOWER:
        write_towers(w, node);
        break;
    case REGION_ROWS:
        write_rows(w, node);
        break;
    case REGION_WIDE_ROWS:
        write_wide_rows(w, node);
        break;
    case REGION_CHAIN:
        write_recurrences(w, node);
        if (node->variant_count == 0)
            write_chains(w, node);
        break;
    }
    write_children(w, node, true);
}

static void write_node(struct writer *w, struct node *node, const struct step *step,
                       size_t available, bool fuses_products)
{
    if (available == 0 || step->kind == STEP_KERNEL) {
        start_node(w, node, NODE_LAUNCH, step, 0);
        write_kernels(w, node, available);
    } else if (step_epilogue(step)) {
        start_node(w, node, NODE_PRODUCT, step, 1);
        write_plain_product(w, node);
        if (fuses_products)
            write_product_variants(w, node, step, NULL);
    } else if (step->kind == STEP_REGION) {
        start_node(w, node, NODE_REGION, step, 1 + step->body_count);
        write_region(w, node);
    } else if (step->kind == STEP_LOOP) {
        start_node(w, node, NODE_LOOP, step, 1 + step->body_count);
        write_children(w, node, true);
    } else {
        start_node(w, node, NODE_LAUNCH, step, 1);
        write_plain_step(w, node);
    }
}

/* Returns how many nodes it wrote. */
static size_t write_nodes(struct writer *w, const struct step *step, const struct step *end,
                          bool fuses_products, struct node *nodes)
{
    size_t count = 0;
    for (; step < end && !w->failed; step += nodes[count++].step_count)
        write_node(w, &nodes[count], step, (size_t)(end - step), fuses_products);
    return count;
}

/* Adds to the schedule's own nodes, and returns how many. */
static size_t add_nodes(struct writer *w, const struct step *step, const struct step *end,
                        bool at_least_one)
{
    struct schedule *s = w->schedule;
    size_t count = write_nodes(w, step, end, true, s->nodes + s->node_count);
    if (count == 0 && at_least_one)
        write_node(w, &s->nodes[s->node_count + count++], step, 0, true);
    s->node_count += count;
    return count;
}

/* The chain that holds the exit kernels, or NULL. */
static const struct step *find_tail(const struct program *program)
{
    const struct step *end = program->steps + program->step_count;
    for (const struct step *step = program->steps; step < end; step = step_after(step)) {
        if (step->kind == STEP_REGION && step_after(step) == end && program->exit_count > 0)
            return step;
    }
    return NULL;
}

static void write_tail(struct writer *w, const struct step *start, size_t first_node)
{
    const struct program *program = &w->plan->program;
    struct schedule *s = w->schedule;
    bool takes_entry = start == program->steps + program->entry_count;
    for (size_t i = 0; i < program->entry_count; i++)
        takes_entry &= program->steps[i].kernel.iterations <= MAX_CHAINED_ENTRY_ITERATIONS;
    if (takes_entry) {
        start = program->steps;
        first_node = 0;
    }
    if (!(s->tail = writer_alloc(w, 1, sizeof *s->tail)))
        return;
    start_node(w, s->tail, NODE_REGION, start,
               (size_t)(program->steps + program->step_count - start));
    s->tail->children = s->nodes + first_node;
    s->tail->child_count = s->node_count - first_node;
    write_chains(w, s->tail);
}

gpud_status schedule_make(const struct plan *plan, const struct gpu_traits *gpu,
                          struct schedule *out, gpud_error *err)
{
    const struct program *program = &plan->program;
    struct writer w = {plan, gpu, out, .turn = "turn_of(call.header)"};
    *out = (struct schedule){0};
    out->nodes = writer_alloc(&w, program->step_count + 2, sizeof *out->nodes);
    out->lives = writer_alloc(&w, program->buffer_count, sizeof *out->lives);
    if (w.failed)
        return error_no_memory(err);
    lifetimes_find(program->steps, program->step_count, true, out->lives);
    write_service_kernels(&w);

    const struct step *middle = program->steps + program->entry_count,
                      *end = program->steps + program->step_count;
    const struct step *exit = end - program->exit_count, *tail = find_tail(program);
    out->entry_count = add_nodes(&w, program->steps, middle, exit > program->steps);
    add_nodes(&w, middle, tail ? tail : exit, false);
    const size_t tail_start = out->node_count;
    if (tail)
        add_nodes(&w, tail + 1, exit, false);
    out->exit_count = add_nodes(&w, exit, end, true);
    if (tail && !w.failed)
        write_tail(&w, tail, tail_start);
    return writer_close(&w, err);
}

void schedule_drop_sources(struct schedule *schedule)
{
    region_free(&schedule->sources);
    for (size_t i = 0; i < schedule->kernel_count; i++)
        schedule->kernels[i].text = NULL;
}

void schedule_free(struct schedule *schedule)
{
    region_free(&schedule->sources);
    region_free(&schedule->memory);
}

int64_t generated_blocks(const struct generated *launch, int64_t units)
{
    if (launch->tiling.tile_items) {
        int64_t blocks = ceil_div(units * launch->tiling.unit_items, launch->tiling.tile_items) *
                         launch->tiling.tile_blocks;
        return launch->max_blocks ? min_i64(blocks, launch->max_blocks) : blocks;
    }
    int64_t blocks = 0;
    for (int i = 0; i < launch->part_count; i++)
        blocks += ceil_div(units * launch->part_threads[i], BLOCK_THREADS);
    return max_i64(blocks, 1);
}

struct block_order generated_block_order(const struct generated *launch)
{
    if (!launch->tiling.tile_items || launch->spreads_tiles)
        return (struct block_order){0};
    return (struct block_order){(uint64_t)launch->tiling.unit_items,
                                (unsigned)launch->tiling.tile_items,
                                divisor_of(launch->tiling.tile_blocks)};
}
