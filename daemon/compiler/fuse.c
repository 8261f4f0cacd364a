#include <inttypes.h>
#include <stdio.h>

#include "compiler/fusion.h"
#include "compiler/place.h"

static void *checked(struct fusion *f, void *memory)
{
    if (!memory)
        builder_fail(f->b, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

void *fusion_alloc(struct fusion *f, struct region *region, size_t count, size_t element_bytes)
{
    return checked(f, region_alloc(region, count, element_bytes));
}

struct draft *fusion_add_step(struct fusion *f, struct step step)
{
    struct draft *draft = fusion_alloc(f, &f->scratch, 1, sizeof *draft);
    if (draft) {
        *draft = (struct draft){.step = step,
                                .buffer = NO_BUFFER,
                                .turn = f->turn,
                                .reads_arena = f->turn != NULL,
                                .next = f->drafts};
        step_add_nodes(&f->arrangement, &draft->step, f->origin);
        f->drafts = draft;
    }
    return draft;
}

int fusion_add_buffer(struct fusion *f, enum storage storage, const struct value *v, size_t index)
{
    struct program *program = &f->out->program;
    if (value_count(v) > INT32_MAX)
        builder_fail(f->b, GPUD_UNSUPPORTED, "a tensor of shape %s has more than %d elements",
                     shape_label(&v->shape).chars, INT32_MAX);
    struct buffer *buffers = checked(
        f, region_grow(f->memory, program->buffers, program->buffer_count, sizeof *buffers));
    if (!buffers || builder_failed(f->b))
        return NO_BUFFER;
    program->buffers = buffers;
    buffers[program->buffer_count] =
        (struct buffer){storage, v->dtype, value_count(v), index, .shape = v->shape};
    return (int)program->buffer_count++;
}

int fusion_add_weight(struct fusion *f, struct value *v)
{
    struct fused *out = f->out;
    struct value **weights =
        checked(f, region_grow(f->memory, out->weights, out->weight_count, sizeof(struct value *)));
    if (!weights)
        return NO_BUFFER;
    out->weights = weights;
    weights[out->weight_count] = v;
    return fusion_add_buffer(f, STORAGE_WEIGHT, v, out->weight_count++);
}

static uint32_t add_fault(struct fusion *f, const char *message)
{
    struct fused *out = f->out;
    const char **faults =
        checked(f, region_grow(f->memory, out->faults, out->fault_count, sizeof(char *)));
    if (!faults)
        return 0;
    out->faults = faults;
    faults[out->fault_count++] = checked(f, region_strdup(f->memory, message));
    return (uint32_t)out->fault_count;
}

uint32_t fusion_add_fault(struct fusion *f, const struct value *v)
{
    struct program *program = &f->out->program;
    if (v->attr.index == CHECK_VALID)
        return add_fault(f, v->origin);
    if (v->prim == PRIM_GATHER && v->attr.index == CHECK_BOUND)
        return program->bound_fault =
                   program->bound_fault ? program->bound_fault : add_fault(f, v->origin);
    char message[320];
    int64_t size = v->operands[0]->shape.dims[v->attr.axis];
    snprintf(message, sizeof message,
             "%.200s: an index is out of range for an axis of size %" PRId64,
             v->origin ? v->origin : "the model", size);
    return add_fault(f, message);
}

static void add_overflow_fault(struct fusion *f, const struct target *target)
{
    struct program *program = &f->out->program;
    for (size_t i = 0; target && target->reports_overflow && target->precision == PRECISION_FP16 &&
                       i < program->buffer_count;
         i++) {
        if (program->buffers[i].dtype == GPUD_FLOAT16 &&
            program->buffers[i].storage == STORAGE_ARENA) {
            program->overflow_fault = add_fault(f, "a value is beyond the range of fp16");
            return;
        }
    }
}

static void add_loop_fault(struct fusion *f)
{
    struct program *program = &f->out->program;
    for (size_t i = 0; i < program->step_count && !program->loop_fault; i++) {
        if (program->steps[i].kind == STEP_LOOP && program->steps[i].loop.active != NO_BUFFER)
            program->loop_fault = add_fault(f, "a loop of the model did not end by the deadline");
    }
}

bool fusion_is_weight(const struct fusion *f, const struct value *v)
{
    return f->arrangement.target ? !v->varies : v->data != NULL;
}

int fusion_store(struct fusion *f, struct value *v)
{
    while (v->prim == PRIM_RESHAPE && !v->data)
        v = v->operands[0];
    int *buffer = &f->demands[v->position].buffer;
    if (*buffer == NO_BUFFER && v->prim == PRIM_RESULT)
        *buffer = loop_result_buffer(f, v);
    if (*buffer == NO_BUFFER)
        *buffer = fusion_is_weight(f, v) ? fusion_add_weight(f, v)
                                         : fusion_add_buffer(f, STORAGE_ARENA, v, 0);
    return *buffer;
}

static void visit(struct fusion *f, struct value *v)
{
    struct demand *demand = &f->demands[v->position];
    builder_set_origin(f->b, v->origin);
    f->origin = v->origin;
    f->turn = v->turn;
    if (demand->is_needed)
        loop_compute(f, v);
    if (demand->transposed_buffer != NO_BUFFER && v->varies)
        steps_transpose(f, v, demand->transposed_buffer);
    if (demand->concat.place)
        concat_fill_host(f, v);
    if (demand->buffer == NO_BUFFER)
        kernel_inline(f, v);
    if (demand->requests && fusion_store(f, v) != demand->buffer)
        builder_fail(f->b, GPUD_INTERNAL, "a kernel reads a value that is stored nowhere");
    if (demand->buffer == NO_BUFFER || builder_failed(f->b))
        return;
    for (struct request *r = demand->requests; r; r = r->next)
        kernel_load(f, r, demand->buffer);
    if (!fusion_is_weight(f, v))
        steps_compute(f, v, demand->buffer);
}

static bool writes_output(const struct fusion *f, const struct draft *draft)
{
    return draft->buffer != NO_BUFFER &&
           f->out->program.buffers[draft->buffer].storage == STORAGE_OUTPUT;
}

/* Kernels at either end of the program read an input where it lies. The rest read a copy. */
static void visit_input(struct fusion *f, struct value *v)
{
    struct demand *demand = &f->demands[v->position];
    f->origin = NULL;
    f->turn = NULL;
    if (demand->transposed_buffer != NO_BUFFER)
        steps_transpose(f, v, demand->transposed_buffer);
    int input = fusion_add_buffer(f, STORAGE_INPUT, v, (size_t)v->attr.index);
    for (struct request *r = demand->requests; r && !builder_failed(f->b); r = r->next) {
        bool at_an_end = !r->kernel->reads_arena || writes_output(f, r->kernel);
        int buffer = at_an_end ? input : fusion_store(f, v);
        if (buffer != NO_BUFFER)
            kernel_load(f, r, buffer);
    }
    if (demand->buffer == NO_BUFFER || builder_failed(f->b))
        return;
    demand->requests = NULL;
    kernel_copy(f, v, demand->buffer, access_identity(value_count(v)));
    if (demand->requests)
        kernel_load(f, demand->requests, input);
}

static enum stage stage_of(const struct fusion *f, const struct draft *draft)
{
    if (writes_output(f, draft))
        return STAGE_EXIT;
    return draft->reads_input ? STAGE_ENTRY : STAGE_MIDDLE;
}

/* The block of the steps that run in a loop; with no turn, that of a stage. */
static struct list *block_of(struct fusion *f, const struct value *turn, enum stage stage)
{
    if (!turn)
        return &f->arrangement.stages[stage];
    struct list **body = &f->demands[turn->position].body;
    if (!*body && (*body = fusion_alloc(f, &f->scratch, 1, sizeof **body)))
        list_init(*body);
    return *body;
}

/* A loop step is made before the steps of its body, and so comes after them here. */
static void list_steps(struct fusion *f)
{
    struct arrangement *a = &f->arrangement;
    for (struct draft *d = f->drafts; d && !builder_failed(f->b); d = d->next) {
        if (d->step.kind == STEP_KERNEL)
            kernel_finish(f, d);
        struct list *block = block_of(f, d->turn, stage_of(f, d));
        struct item *item = block ? item_add(a, block, block, d->step) : NULL;
        struct list *body = item && d->opens ? block_of(f, d->opens, STAGE_MIDDLE) : NULL;
        while (body && !list_is_empty(body))
            item_move(item_at(body->next), &item->body, &item->body);
    }
    a->weights = f->out->weights;
    arrange(a);
    if (a->notes.chars)
        f->out->notes = checked(f, region_strdup(f->memory, a->notes.chars));
    text_free(&a->notes);
}

void fuse(struct builder *b, struct value *const *roots, size_t root_count,
          const struct target *target, struct region *memory, struct fused *out)
{
    *out = (struct fused){0};
    struct fusion f = {.b = b, .memory = memory, .out = out};
    f.arrangement = (struct arrangement){b, target, &out->program, memory, &f.scratch};
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        list_init(&f.arrangement.stages[stage]);
    const char *origin = builder_set_origin(b, NULL);
    struct walk walk = graph_walk(b, roots, root_count, value_is_known);
    f.demands = fusion_alloc(&f, &f.scratch, walk.count, sizeof *f.demands);
    for (size_t i = 0; f.demands && i < walk.count; i++)
        f.demands[i].buffer = f.demands[i].transposed_buffer = NO_BUFFER;
    if (f.demands)
        concats_prepare(&f, &walk);

    for (size_t i = 0; i < root_count && !builder_failed(b); i++) {
        int64_t count = value_count(roots[i]);
        int buffer = fusion_add_buffer(&f, STORAGE_OUTPUT, roots[i], i);
        if (count > 0)
            kernel_copy(&f, roots[i], buffer, access_identity(count));
    }
    for (size_t i = walk.count; i-- > 0 && !builder_failed(b);) {
        if (walk.values[i]->prim != PRIM_INPUT || walk.values[i]->data)
            visit(&f, walk.values[i]);
    }
    /* Inputs come last, once it is known what else each kernel reads. */
    for (size_t i = 0; i < walk.count && !builder_failed(b); i++) {
        if (walk.values[i]->prim == PRIM_INPUT && !walk.values[i]->data)
            visit_input(&f, walk.values[i]);
    }
    builder_set_origin(b, origin);
    list_steps(&f);
    add_overflow_fault(&f, target);
    add_loop_fault(&f);
    if (!builder_failed(b) && !place(&out->program))
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
    walk_free(&walk);
    region_free(&f.scratch);
}
