#include <inttypes.h>
#include <stdio.h>

#include "compiler/attention.h"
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
        *draft = (struct draft){.step = step, .next = f->drafts};
        f->drafts = draft;
        f->out->program.step_count++;
    }
    return draft;
}

static int add_buffer(struct fusion *f, enum storage storage, const struct value *v, size_t index)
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
    buffers[program->buffer_count] = (struct buffer){storage, v->dtype, value_count(v), index};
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
    return add_buffer(f, STORAGE_WEIGHT, v, out->weight_count++);
}

uint32_t fusion_add_fault(struct fusion *f, const struct value *v)
{
    char message[320];
    int64_t size = v->operands[0]->shape.dims[v->attr.axis];
    snprintf(message, sizeof message,
             "%.200s: an index is out of range for an axis of size %" PRId64,
             v->origin ? v->origin : "the model", size);
    struct fused *out = f->out;
    const char **faults =
        checked(f, region_grow(f->memory, out->faults, out->fault_count, sizeof(char *)));
    if (!faults)
        return 0;
    out->faults = faults;
    faults[out->fault_count++] = checked(f, region_strdup(f->memory, message));
    return (uint32_t)out->fault_count;
}

bool fusion_is_weight(const struct fusion *f, const struct value *v)
{
    return f->mode == FUSE_PLAN ? !v->varies : v->data != NULL;
}

int fusion_store(struct fusion *f, struct value *v)
{
    while (v->prim == PRIM_RESHAPE && !v->data)
        v = v->operands[0];
    int *buffer = &f->demands[v->position].buffer;
    if (*buffer == NO_BUFFER)
        *buffer =
            fusion_is_weight(f, v) ? fusion_add_weight(f, v) : add_buffer(f, STORAGE_ARENA, v, 0);
    return *buffer;
}

static void visit(struct fusion *f, struct value *v)
{
    struct demand *demand = &f->demands[v->position];
    builder_set_origin(f->b, v->origin);
    if (demand->buffer == NO_BUFFER)
        kernel_inline(f, v);
    if (demand->requests)
        fusion_store(f, v);
    if (demand->buffer == NO_BUFFER || builder_failed(f->b))
        return;
    for (struct request *r = demand->requests; r; r = r->next)
        kernel_load(f, r, demand->buffer);
    if (!fusion_is_weight(f, v))
        steps_compute(f, v, demand->buffer);
}

static bool writes_output(const struct fusion *f, const struct draft *draft)
{
    return f->out->program.buffers[step_writes(&draft->step)].storage == STORAGE_OUTPUT;
}

/* Kernels at either end of the program read an input where it lies. The rest read a copy. */
static void visit_input(struct fusion *f, struct value *v)
{
    struct demand *demand = &f->demands[v->position];
    int input = add_buffer(f, STORAGE_INPUT, v, (size_t)v->attr.index);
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

enum stage {
    STAGE_ENTRY,
    STAGE_MIDDLE,
    STAGE_EXIT,
};

static enum stage stage_of(const struct fusion *f, const struct draft *draft)
{
    if (writes_output(f, draft))
        return STAGE_EXIT;
    return draft->reads_input ? STAGE_ENTRY : STAGE_MIDDLE;
}

static void list_steps(struct fusion *f)
{
    struct program *program = &f->out->program;
    program->steps = fusion_alloc(f, f->memory, program->step_count, sizeof(struct step));
    size_t count = 0;
    for (enum stage stage = STAGE_ENTRY; stage <= STAGE_EXIT; stage++) {
        for (struct draft *d = f->drafts; d && !builder_failed(f->b); d = d->next) {
            if (stage_of(f, d) != stage)
                continue;
            if (d->step.kind == STEP_KERNEL)
                kernel_finish(f, d);
            program->steps[count++] = d->step;
            program->entry_count += stage == STAGE_ENTRY;
            program->exit_count += stage == STAGE_EXIT;
        }
    }
}

void fuse(struct builder *b, struct value *const *roots, size_t root_count, enum fuse_mode mode,
          struct region *memory, struct fused *out)
{
    *out = (struct fused){0};
    struct fusion f = {.b = b, .mode = mode, .memory = memory, .out = out};
    const char *origin = builder_set_origin(b, NULL);
    struct walk walk = graph_walk(b, roots, root_count, value_is_known);
    f.demands = fusion_alloc(&f, &f.scratch, walk.count, sizeof *f.demands);
    for (size_t i = 0; f.demands && i < walk.count; i++)
        f.demands[i].buffer = f.demands[i].transposed_buffer = NO_BUFFER;

    for (size_t i = 0; i < root_count && !builder_failed(b); i++) {
        int64_t count = value_count(roots[i]);
        int buffer = add_buffer(&f, STORAGE_OUTPUT, roots[i], i);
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
    if (!builder_failed(b) && !(find_attentions(&out->program, memory) && place(&out->program)))
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
    walk_free(&walk);
    region_free(&f.scratch);
}
