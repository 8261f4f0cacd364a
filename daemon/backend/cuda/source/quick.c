#include "backend/cuda/source/quick.h"

#include <stdio.h>

#include "backend/cuda/source/bytecode.h"

/* Idle blocks cost a small batch little, and in a large one, each ends soon enough for other
 * streams to get their turn. */
#define BLOCKS_PER_MULTIPROCESSOR 32

/* An attention's four matrices, and its score's buffers. */
#define QUICK_POINTERS (4 + MAX_STEP_BUFFERS)

/* A first plan may have to wait for those that it needs, so each is kept small. */
enum quick_kernel {
    QUICK_ATTENTION = SERVICE_KERNELS,
    QUICK_USUAL_KERNEL,
    QUICK_ANY_KERNEL,
    QUICK_PRODUCTS, /* One for each value_kind of floats. */
    QUICK_SCATTER = QUICK_PRODUCTS + VALUE_FLOAT64 + 1,
    QUICK_LINES,
    QUICK_FLOAT16_TILES,
    QUICK_BFLOAT16_TILES,
};

struct quick_writer {
    struct writer w;
    bool is_declined;
};

/* ---- The kernels ---- */

static bool is_usual_map(enum map_op op)
{
    return op < MAP_SIN || op > MAP_ATANH || op == MAP_TANH;
}

static bool is_usual(const struct kernel *kernel)
{
    bool usual = true;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++)
        usual &= in->dtype != GPUD_FLOAT64 && (in->kind != OP_MAP || is_usual_map(in->op));
    return usual;
}

static void define_maps(struct text *out, bool only_usual)
{
    static const char *const classes[] = {[ON_ANY] = "ON_ANY",
                                          [ON_NUMBERS] = "ON_NUMBERS",
                                          [ON_FLOATS] = "ON_FLOATS",
                                          [ON_BITS] = "ON_BITS",
                                          [COMPARES] = "COMPARES"};
    text_printf(out, "#define HAS_FLOAT64 %d\nenum { MAP_none", !only_usual);
    for (int op = MAP_NONE + 1; op < MAP_OP_COUNT; op++)
        text_printf(out, ", MAP_%s", map_ops[op].name);
    text_printf(out, " };\n#define MAPS(X)");
    for (int op = MAP_NONE + 1; op < MAP_OP_COUNT; op++) {
        if (op != MAP_CAST && op != MAP_WHERE && (!only_usual || is_usual_map((enum map_op)op)))
            text_printf(out, " X(%d, %s, %d, %s)", op, map_ops[op].name, map_ops[op].operands,
                        classes[map_ops[op].applies]);
    }
    text_printf(out, "\n");
}

/* In the order of enum quick_kernel. */
static void write_quick_kernels(struct writer *w)
{
    static const struct {
        const char *job, *function, *argument, *file;
        bool only_usual;
    } kernels[] = {
        {"quick_attention", "interpret_attention", "quick_attention", "interpreter.cuh", true},
        {"quick_usual", "interpret_kernel", "bytecode", "interpreter.cuh", true},
        {"quick_any", "interpret_kernel", "bytecode", "interpreter.cuh"},
        {"quick_product", "run_product<float32>", "quick_product", "quick_steps.cuh"},
        {"quick_product", "run_product<float16>", "quick_product", "quick_steps.cuh"},
        {"quick_product", "run_product<bfloat16>", "quick_product", "quick_steps.cuh"},
        {"quick_product", "run_product<float64>", "quick_product", "quick_steps.cuh"},
        {"quick_scatter", "run_scatter", "quick_scatter", "quick_steps.cuh"},
        {"quick_lines", "run_lines", "quick_lines", "quick_steps.cuh"},
        {"quick_tiles", "run_tiles<float16>", "quick_product", "quick_steps.cuh"},
        {"quick_tiles", "run_tiles<bfloat16>", "quick_product", "quick_steps.cuh"},
    };
    for (size_t i = 0; i < ARRAY_LEN(kernels); i++) {
        struct text body = {0};
        struct label more;
        snprintf(more.chars, sizeof more.chars, ", const __grid_constant__ %s step",
                 kernels[i].argument);
        define_maps(&w->prelude, kernels[i].only_usual);
        writer_include(w, kernels[i].file);
        text_printf(&body,
                    "    begin(call.header);\n    %s(call.header, call.pointers, step);\n"
                    "    end(call.header, gridDim.x);\n",
                    kernels[i].function);
        writer_add_kernel(
            w, kernels[i].job, more.chars, 0, &body,
            &(struct generated){.pointer_count = QUICK_POINTERS, .block_threads = BLOCK_THREADS});
    }
}

/* ---- Launches ---- */

/* Returns the kernel's second argument, zeroed; or NULL if there is no memory. */
static void *begin_launch(struct writer *w, struct generated *launch, enum quick_kernel kernel,
                          size_t argument_bytes)
{
    void *argument = writer_alloc(w, 1, argument_bytes);
    *launch = (struct generated){kernel, .product = argument, .tiling = {1, BLOCK_THREADS, 1},
                                 .max_blocks =
                                     (int64_t)BLOCKS_PER_MULTIPROCESSOR * w->gpu->multiprocessors,
                                 .block_threads = BLOCK_THREADS};
    return argument;
}

static struct value_type type_of(const struct writer *w, int buffer)
{
    return value_type_of(writer_buffer(w, buffer)->dtype);
}

/* Adds a pointer to the buffer, and returns its stride from unit to unit. */
static int64_t add_buffer(struct writer *w, struct generated *launch, int buffer, int64_t offset)
{
    writer_add_pointer(w, launch, (struct pointer){buffer, offset});
    return buffer == NO_BUFFER ? 0 : buffer_unit_stride(writer_buffer(w, buffer));
}

static struct quick_matrix add_matrix(struct writer *w, struct generated *launch,
                                      const struct matrix *m)
{
    return (struct quick_matrix){add_buffer(w, launch, m->buffer, m->offset),
                                 m->batch_stride,
                                 m->row_stride,
                                 m->column_stride,
                                 m->group_stride,
                                 m->group ? (unsigned)m->group : INT32_MAX};
}

/* With no kernel, the launch only does what every kernel does as it starts and ends. */
static void write_fused(struct quick_writer *q, const struct kernel *kernel,
                        struct generated *launch)
{
    struct bytecode *code = begin_launch(
        &q->w, launch, !kernel || is_usual(kernel) ? QUICK_USUAL_KERNEL : QUICK_ANY_KERNEL,
        sizeof *code);
    if (!code)
        return;
    code->lanes = 1;
    q->is_declined |= kernel && !bytecode_of_kernel(&q->w, kernel, launch, code);
    launch->tiling.unit_items = max_i64((int64_t)code->rows * code->lanes, 1);
}

static void write_quick_attention(struct quick_writer *q, const struct attention *a,
                                  struct generated *launch)
{
    struct quick_attention *call = begin_launch(&q->w, launch, QUICK_ATTENTION, sizeof *call);
    if (!call)
        return;
    *call = (struct quick_attention){(unsigned)a->heads,          (unsigned)a->queries,
                                     (unsigned)a->keys,           (unsigned)a->depth,
                                     (unsigned)a->width,          type_of(&q->w, a->out.buffer),
                                     a->zeroing == ZEROES_MASKED, a->zeroing == ZEROES_NAN};
    const struct matrix *const matrices[] = {&a->query, &a->key, &a->value, &a->out};
    for (size_t i = 0; i < ARRAY_LEN(matrices); i++)
        call->matrices[i] = add_matrix(&q->w, launch, matrices[i]);
    q->is_declined |= a->width > MAX_HEAD_WIDTH || !is_usual(&a->softmax) ||
                      !bytecode_of_score(&q->w, a, launch, &call->score);
    launch->tiling.unit_items = a->heads * a->queries * 32;
}

static void write_product(struct writer *w, const struct step *step, struct generated *launch)
{
    const struct program *program = &w->plan->program;
    const struct epilogue *fixed = step_epilogue(step);
    const bool is_conv = step->kind == STEP_CONV;
    struct quick_product *call = begin_launch(
        w, launch, QUICK_PRODUCTS + type_of(w, step_operand(step, false)).kind, sizeof *call);
    if (!call)
        return;
    *call = (struct quick_product){product_numbers_of(program, step), type_of(w, fixed->out),
                                   is_conv, product_has_packets(program, step)};
    add_buffer(w, launch, step_operand(step, false), is_conv ? 0 : step->matmul.left.offset);
    add_buffer(w, launch, step_operand(step, true), is_conv ? 0 : step->matmul.right.offset);
    add_buffer(w, launch, fixed->bias, 0);
    add_buffer(w, launch, fixed->addend, 0);
    add_buffer(w, launch, fixed->out, 0);
    struct product_numbers *n = &call->numbers;
    const gpud_dtype dtype = writer_buffer(w, step_operand(step, false))->dtype;
    const bool is_tiled = dtype_is_half(dtype) && call->has_packets && n->groups == 1 &&
                          n->batches == 1 && n->right_strides[0] == 0;
    if (is_tiled)
        launch->kernel = dtype == GPUD_FLOAT16 ? QUICK_FLOAT16_TILES : QUICK_BFLOAT16_TILES;
    const int64_t column_tiles =
        ceil_div((int64_t)n->columns * n->groups, is_tiled ? QUICK_TILE_COLUMNS : 8);
    n->column_tiles = divisor_of(column_tiles);
    launch->tiling.unit_items =
        n->unit_rows.value * column_tiles * (is_tiled ? 32 / QUICK_TILE_ROWS : 8);
}

static void write_scatter(struct writer *w, const struct scatter *s, struct generated *launch)
{
    struct quick_scatter *call = begin_launch(w, launch, QUICK_SCATTER, sizeof *call);
    if (!call)
        return;
    *call = (struct quick_scatter){s->outer,
                                   s->size,
                                   s->count,
                                   s->inner,
                                   s->count <= MAX_ORDERED_UPDATES ? s->count : 1,
                                   .update_type = type_of(w, s->updates),
                                   .type = type_of(w, s->out),
                                   .op = s->op,
                                   .fault = s->fault};
    call->indices = add_matrix(w, launch, &s->indices);
    call->update_unit_stride = add_buffer(w, launch, s->updates, 0);
    call->out_unit_stride = add_buffer(w, launch, s->out, 0);
    launch->tiling.unit_items = s->outer * (s->count / call->in_order) * s->inner;
}

static void write_lines(struct writer *w, const struct step *step, struct generated *launch)
{
    const struct lines *lines = &step->lines;
    struct quick_lines *call = begin_launch(w, launch, QUICK_LINES, sizeof *call);
    if (!call)
        return;
    *call =
        (struct quick_lines){lines->lines, lines->length, .type = type_of(w, lines->in),
                             .is_sort = step->kind == STEP_SORT, .descending = lines->descending};
    call->in_unit_stride = add_buffer(w, launch, lines->in, 0);
    call->out_unit_stride = add_buffer(w, launch, lines->out, 0);
    launch->tiling.unit_items = lines->lines * (call->is_sort ? BLOCK_THREADS : 1);
}

/* ---- Nodes ---- */

static size_t write_nodes(struct quick_writer *q, const struct step *step, const struct step *end,
                          struct node *nodes);

static void write_node(struct quick_writer *q, const struct step *step, struct node *node)
{
    struct writer *w = &q->w;
    *node = (struct node){step->kind == STEP_LOOP ? NODE_LOOP : NODE_LAUNCH,
                          w->schedule->node_total++, step, 1 + step->body_count};
    switch (step->kind) {
    case STEP_KERNEL:
        write_fused(q, &step->kernel, &node->own);
        break;
    case STEP_MATMUL:
    case STEP_CONV:
        write_product(w, step, &node->own);
        break;
    case STEP_SCATTER:
        write_scatter(w, &step->scatter, &node->own);
        break;
    case STEP_SORT:
    case STEP_SCAN:
        write_lines(w, step, &node->own);
        break;
    case STEP_LOOP:
        node->children = writer_alloc(w, step->body_count, sizeof *node->children);
        node->child_count = write_nodes(q, step + 1, step_after(step), node->children);
        break;
    case STEP_REGION:
        write_quick_attention(q, step->region.attention, &node->own);
        break;
    }
    q->is_declined |= node->own.pointer_count > QUICK_POINTERS;
}

/* A region runs as its steps, unless it is an attention, whose scores have no memory. Returns how
 * many nodes it wrote. */
static size_t write_nodes(struct quick_writer *q, const struct step *step, const struct step *end,
                          struct node *nodes)
{
    size_t count = 0;
    while (step < end && !q->w.failed) {
        if (step->kind == STEP_REGION && step->region.kind != REGION_ATTENTION) {
            step++;
        } else {
            write_node(q, step, &nodes[count++]);
            step = step_after(step);
        }
    }
    return count;
}

/* Adds to the schedule's own nodes, and returns how many. */
static size_t add_nodes(struct quick_writer *q, const struct step *step, const struct step *end,
                        bool at_least_one)
{
    struct schedule *s = q->w.schedule;
    struct node *nodes = s->nodes + s->node_count;
    size_t count = write_nodes(q, step, end, nodes);
    if (count == 0 && at_least_one) {
        nodes[count++] = (struct node){NODE_LAUNCH, s->node_total++, step};
        write_fused(q, NULL, &nodes->own);
    }
    s->node_count += count;
    return count;
}

static void write_program(struct quick_writer *q, const struct program *program)
{
    struct schedule *s = q->w.schedule;
    s->nodes = writer_alloc(&q->w, program->step_count + 2, sizeof *s->nodes);
    s->lives = writer_alloc(&q->w, program->buffer_count, sizeof *s->lives);
    if (q->w.failed)
        return;
    lifetimes_find(program->steps, program->step_count, true, s->lives);
    const struct step *middle = program->steps + program->entry_count,
                      *end = program->steps + program->step_count,
                      *exit = end - program->exit_count;
    s->entry_count = add_nodes(q, program->steps, middle, exit > program->steps);
    add_nodes(q, middle, exit, false);
    s->exit_count = add_nodes(q, exit, end, true);
}

gpud_status schedule_make_quick(const struct plan *plan, const struct gpu_traits *gpu,
                                struct schedule *out, gpud_error *err)
{
    static const struct plan no_plan;
    struct quick_writer q = {{plan ? plan : &no_plan, gpu, out}};
    *out = (struct schedule){0};
    write_service_kernels(&q.w);
    write_quick_kernels(&q.w);
    if (plan)
        write_program(&q, &plan->program);
    if (writer_close(&q.w, err) != GPUD_OK)
        return GPUD_NO_MEMORY;
    return q.is_declined ? error_set(err, GPUD_UNSUPPORTED, "a step is beyond the interpreter")
                         : GPUD_OK;
}
