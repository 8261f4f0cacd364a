/* products.c: a product's sizes, its reference kernel, and its whole epilogue as one kernel. */
#include "backend/cuda/source/products.h"

#include <stdio.h>
#include <string.h>

/* The sums, the bias and its sum, the addend and its sum, ReLU, and a store. */
#define MAX_FIXED_INSTRUCTIONS 7

static void set_strides(int *strides, const struct program *program, const struct matrix *m)
{
    const int all[] = {(int)buffer_unit_stride(&program->buffers[m->buffer]), (int)m->batch_stride,
                       (int)m->row_stride, (int)m->column_stride};
    memcpy(strides, all, sizeof all);
}

struct product_numbers product_numbers_of(const struct program *program, const struct step *step)
{
    const struct matmul *m = &step->matmul;
    const struct conv *c = &step->conv;
    struct product_numbers p = {
        .groups = 1, .batches = 1, .relu = step_epilogue(step)->activation == MAP_RELU};
    if (step->kind == STEP_MATMUL) {
        p.unit_rows = divisor_of(m->batches * m->m);
        p.channels = divisor_of(m->k);
        p.columns = (int)m->n;
        p.depth = (int)m->k;
        p.batches = (int)m->batches;
        set_strides(p.left_strides, program, &m->left);
        set_strides(p.right_strides, program, &m->right);
        p.pitch = m->m == 1 ? p.left_strides[0] : p.left_strides[2];
        return p;
    }
    p.groups = (int)c->geometry.groups;
    p.unit_rows = divisor_of(c->images * c->out_size[0] * c->out_size[1] * c->out_size[2]);
    p.channels = divisor_of(c->in_channels / p.groups);
    p.columns = (int)c->out_channels / p.groups;
    p.depth = (int)(p.channels.value * c->filter_size[0] * c->filter_size[1] * c->filter_size[2]);
    p.pitch = (int)c->in_channels;
    set_strides(p.left_strides, program, &(struct matrix){c->in});
    set_strides(p.right_strides, program,
                &(struct matrix){c->filters, .row_stride = 1, .column_stride = p.depth});
    for (int a = 0; a < CONV_AXES; a++)
        p.axes[a] = (struct conv_axis){
            (int)c->in_size[a],       (int)c->geometry.strides[a], (int)c->geometry.dilations[a],
            (int)c->geometry.pads[a], divisor_of(c->out_size[a]),  divisor_of(c->filter_size[a])};
    return p;
}

int product_axes(const struct product_numbers *p)
{
    int first = CONV_AXES;
    bool is_pointwise = true;
    for (int a = CONV_AXES; p->axes[0].in > 0 && a-- > 0;) {
        const struct conv_axis *axis = &p->axes[a];
        const bool keeps_pixels = axis->filter.value == 1 && axis->pad == 0 &&
                                  (int)axis->out.value == axis->in &&
                                  (axis->stride == 1 || axis->in == 1);
        is_pointwise &= keeps_pixels;
        first = keeps_pixels && axis->in == 1 ? first : a;
    }
    return is_pointwise ? 0 : CONV_AXES - first;
}

static int64_t operand_offset(const struct step *step, bool right)
{
    return step->kind == STEP_CONV ? 0
           : right                 ? step->matmul.right.offset
                                   : step->matmul.left.offset;
}

struct product_call *product_begin(const struct fused_product *p, struct generated *launch)
{
    struct product_call *call = writer_alloc(p->w, 1, sizeof *call);
    for (int right = 0; right < 2; right++)
        writer_add_pointer(
            p->w, launch,
            (struct pointer){step_operand(p->step, right), operand_offset(p->step, right)});
    if (call)
        call->product = p->numbers;
    launch->product = call;
    return call;
}

void product_operands(const struct fused_product *p, struct text *run)
{
    const char *type = stored_type(p->dtype);
    text_printf(run,
                ">::run(call.header, p.product, (%s *)call.pointers[0], (%s *)call.pointers[1]",
                type, type);
}

void product_end(const struct fused_product *p, struct generated *launch, struct text *run,
                 int width, int least_blocks)
{
    struct epilogue_job job = product_epilogue(p, width);
    job.numbers = ((struct product_call *)launch->product)->numbers;
    text_printf(run, ", %s);\n", write_epilogue(p->w, &job, launch).chars);
    char name[128];
    snprintf(name, sizeof name, "%s_%s%.60s", p->step->kind == STEP_CONV ? "conv" : "matmul",
             launch->name, operations_label(&p->epilogue).chars);
    writer_add_kernel(p->w, name,
                      launch->map_rows ? PRODUCT_CALL ", const __grid_constant__ TensorMaps maps"
                                       : PRODUCT_CALL,
                      least_blocks, run, launch);
    writer_add_variant(p->w, p->node, launch);
}

bool product_has_packets(const struct program *program, const struct step *step)
{
    const struct product_numbers n = product_numbers_of(program, step);
    const gpud_dtype dtype = program->buffers[step_operand(step, false)].dtype;
    const int *l = n.left_strides, *r = n.right_strides;
    int64_t starts = operand_offset(step, false) | operand_offset(step, true) | n.channels.value |
                     l[0] | l[1] | r[0] | r[1] | r[3];
    starts |= step->kind == STEP_CONV ? n.pitch : l[2];
    return starts % (16 / (int64_t)dtype_size(dtype)) == 0 && r[2] == 1 &&
           (step->kind == STEP_CONV || l[3] == 1);
}

static struct fused_product describe(struct writer *w, struct node *node, const struct step *step)
{
    return (struct fused_product){w, node, step, product_numbers_of(&w->plan->program, step),
                                  writer_buffer(w, step_operand(step, false))->dtype};
}

/* The product's own bias, addend and ReLU as instructions, followed by those of `after` or
 * a store. */
static bool join_epilogue(struct fused_product *p, const struct kernel *after)
{
    const struct epilogue *fixed = step_epilogue(p->step);
    const struct buffer *out = writer_buffer(p->w, fixed->out);
    const int64_t columns = (int64_t)p->numbers.columns * p->numbers.groups;
    const int more = after ? after->instruction_count : 0;
    struct instruction *list =
        writer_alloc(p->w, (size_t)more + MAX_FIXED_INSTRUCTIONS, sizeof *list);
    struct access *accesses = writer_alloc(p->w, 2, sizeof *accesses);
    int *numbers = region_alloc(&p->w->schedule->sources, (size_t)more, sizeof *numbers), count = 0;
    p->w->failed |= !numbers;
    if (p->w->failed)
        return false;
    accesses[0] = (struct access){1, {out->count}, {0, {1}}};
    accesses[1] = (struct access){2, {out->count / columns, columns}, {0, {0, 1}}};
    const int addends[] = {fixed->bias, fixed->addend};
    list[count++] =
        (struct instruction){OP_LOAD, out->dtype, .buffer = fixed->out, .access = &accesses[0]};
    for (int i = 0; i < 2; i++) {
        if (addends[i] == NO_BUFFER)
            continue;
        list[count] = (struct instruction){OP_LOAD, out->dtype, .buffer = addends[i],
                                           .access = &accesses[1 - i]};
        list[count + 1] = (struct instruction){OP_MAP, out->dtype, MAP_ADD, {count - 1, count}};
        count += 2;
    }
    if (fixed->activation == MAP_RELU) {
        list[count] = (struct instruction){OP_MAP, out->dtype, MAP_RELU, {count - 1}};
        count++;
    }
    const int result = count - 1;

    for (int i = 0; i < more; i++) {
        struct instruction in = after->instructions[i];
        for (int j = 0; j < instruction_operand_count(&in); j++)
            in.operands[j] = numbers[in.operands[j]];
        numbers[i] = in.kind == OP_LOAD && in.buffer == fixed->out ? result : count;
        if (numbers[i] == count)
            list[count++] = in;
    }
    /* The next kernel may not be the result's only reader. */
    if (!after ||
        p->w->schedule->lives[fixed->out].last > (size_t)(p->step - p->w->plan->program.steps) + 2)
        list[count++] = (struct instruction){OP_STORE, out->dtype, .operands = {result},
                                             .buffer = fixed->out, .access = &accesses[0]};
    p->epilogue = (struct kernel){out->count, 1, count, list};
    return true;
}

bool product_describe(struct writer *w, struct node *node, const struct step *step,
                      const struct kernel *after, struct fused_product *out)
{
    *out = describe(w, node, step);
    return join_epilogue(out, after);
}

/* Loads and stores of the result, where a library has left the bare product. */
static void write_finish(struct fused_product *p)
{
    struct node *node = p->node;
    if (!join_epilogue(p, NULL) || !(node->finish = writer_alloc(p->w, 1, sizeof *node->finish)))
        return;
    struct instruction *list = (struct instruction *)p->epilogue.instructions;
    for (int i = 0; i < p->epilogue.instruction_count; i++)
        list[i].per_row = true;
    write_kernel_alone(p->w, &p->epilogue, node->finish);
}

void write_plain_product(struct writer *w, struct node *node)
{
    struct fused_product p = describe(w, node, node->steps);
    const struct epilogue *fixed = step_epilogue(p.step);
    const int64_t column_tiles = ceil_div((int64_t)p.numbers.columns * p.numbers.groups, 8);
    node->own =
        (struct generated){.tiling = {p.numbers.unit_rows.value, BLOCK_THREADS / 8, column_tiles},
                           .block_threads = BLOCK_THREADS,
                           .name = "plain"};
    struct product_call *call = product_begin(&p, &node->own);
    if (!call)
        return;
    call->product.column_tiles = divisor_of(column_tiles);
    const int rest[] = {fixed->bias, fixed->addend, fixed->out};
    for (size_t i = 0; i < ARRAY_LEN(rest); i++)
        writer_add_pointer(w, &node->own, (struct pointer){rest[i]});
    struct text body = {0};
    writer_include(w, "plain_product.cuh");
    text_printf(&body,
                "    PlainProduct<%s, %s, %d>::run<%d>(call.header, p.product, call.pointers);\n",
                stored_type(p.dtype), stored_type(writer_buffer(w, fixed->out)->dtype),
                product_has_packets(&w->plan->program, p.step) ? 16 / (int)dtype_size(p.dtype) : 1,
                p.step->kind == STEP_CONV);
    writer_add_kernel(w, p.step->kind == STEP_CONV ? "conv_plain" : "matmul_plain", PRODUCT_CALL, 0,
                      &body, &node->own);
    if (p.step->kind == STEP_CONV &&
        (fixed->bias != NO_BUFFER || fixed->addend != NO_BUFFER || fixed->activation != MAP_NONE))
        write_finish(&p);
}

void write_product_variants(struct writer *w, struct node *node, const struct step *product,
                            const struct kernel *after)
{
    struct fused_product p = describe(w, node, product);
    const struct product_numbers *n = &p.numbers;
    const struct buffer *left = writer_buffer(w, step_operand(product, false));
    /* The rows of all units must follow each other evenly. */
    const bool is_stack =
        product->kind == STEP_CONV ||
        (n->batches == 1 && (int64_t)n->pitch * n->unit_rows.value == left->count);
    if (p.dtype == GPUD_FLOAT64 || !is_stack || left->storage != STORAGE_ARENA ||
        writer_buffer(w, step_operand(product, true))->storage != STORAGE_WEIGHT ||
        !join_epilogue(&p, after))
        return;
    if (product->kind == STEP_CONV && n->groups > 1 && n->channels.value == 1 && n->columns == 1) {
        write_depthwise(&p);
    } else if (product_has_packets(&w->plan->program, p.step)) {
        write_tiles(&p);
        write_halos(&p);
    }
}
