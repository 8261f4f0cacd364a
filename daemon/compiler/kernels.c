/* kernels.c: grows kernels backwards from the value that each stores. */
#include <stdlib.h>
#include <string.h>

#include "compiler/fusion.h"

/* An operation has at most three operands, which bounds the buffers that a kernel reads. */
#define MAX_OPERATIONS ((MAX_STEP_READS - 8) / 2)

/* Up to this many iterations, computing a value many times costs less than another kernel. */
#define FEW_ITERATIONS 4096
#define MANY_ITERATIONS 131072
#define PACKET_ELEMENTS 8

/* A padded row may compute its reduction anew for each element, if it has no more than this. */
#define MOST_GUARDED_REPEATS 8

#define MAX_REARRANGED_PARTS 4
#define MAX_VIEW_DEPTH 8

static struct demand *demand_for(struct fusion *f, const struct value *v)
{
    return &f->demands[v->position];
}

static void ask(struct fusion *f, struct value *v, struct draft *kernel,
                const struct access *access, struct term **answer)
{
    struct request *request = fusion_alloc(f, &f->scratch, 1, sizeof *request);
    if (!request)
        return;
    *request = (struct request){kernel, *access, answer, demand_for(f, v)->requests};
    demand_for(f, v)->requests = request;
}

/* An access made before its kernel took in a reduction has one iteration for each row. */
static void catch_up(struct fusion *f, const struct draft *kernel, struct access *access)
{
    int64_t missing = kernel->step.kernel.iterations / access_iterations(access);
    if (missing > 1 && !access_repeat(access, missing))
        builder_fail(f->b, GPUD_UNSUPPORTED, "its indexing needs more than %d axes", MAX_LOOP_DIMS);
}

static struct term *add_term(struct fusion *f, struct draft *kernel, struct term **answer,
                             struct instruction instruction, const struct access *access)
{
    struct term *term = fusion_alloc(f, &f->scratch, 1, sizeof *term);
    if (!term)
        return NULL;
    term->instruction = instruction;
    if (access) {
        term->access = *access;
        term->instruction.access = &term->access;
    }
    term->next = kernel->terms;
    kernel->terms = *answer = term;
    return term;
}

static void note_read(struct fusion *f, struct draft *kernel, int buffer)
{
    if (buffer == NO_BUFFER)
        return;
    kernel->reads_arena |= f->out->program.buffers[buffer].storage == STORAGE_ARENA;
    kernel->reads_input |= f->out->program.buffers[buffer].storage == STORAGE_INPUT;
}

void kernel_load(struct fusion *f, struct request *request, int buffer)
{
    struct draft *kernel = request->kernel;
    catch_up(f, kernel, &request->access);
    /* Only the newest terms can be shared, since a term must run before all its users. */
    for (struct term *t = kernel->terms; t && t->instruction.kind == OP_LOAD; t = t->next) {
        if (t->instruction.buffer == buffer && !t->instruction.turn_stride &&
            access_equal(&t->access, &request->access)) {
            *request->answer = t;
            return;
        }
    }
    gpud_dtype dtype = f->out->program.buffers[buffer].dtype;
    add_term(f, kernel, request->answer, (struct instruction){OP_LOAD, dtype, .buffer = buffer},
             &request->access);
    note_read(f, kernel, buffer);
}

static void add_literal(struct fusion *f, struct draft *kernel, struct term **answer,
                        gpud_dtype dtype, const void *element)
{
    struct instruction literal = {OP_LITERAL, dtype};
    memcpy(&literal.literal, element, dtype_size(dtype));
    add_term(f, kernel, answer, literal, NULL);
}

/* A choice by the access's guards. Its other two operands are still to be given. */
static struct term *add_guarded_choice(struct fusion *f, struct draft *kernel, struct term **answer,
                                       gpud_dtype dtype, const struct access *access)
{
    struct term *choice =
        add_term(f, kernel, answer, (struct instruction){OP_MAP, dtype, MAP_WHERE}, NULL);
    if (choice)
        add_term(f, kernel, &choice->operands[0], (struct instruction){OP_GUARD, GPUD_BOOL},
                 access);
    return choice;
}

static bool inline_movement(struct fusion *f, struct value *v, const struct request *r)
{
    struct view view = view_of_movement(v);
    struct access access = r->access;
    /* A reshape has no buffer of its own to be loaded from, so it must never be declined. */
    if (v->prim != PRIM_RESHAPE && !access_through(&access, &view))
        return false;
    struct term **answer = r->answer;
    if (v->prim == PRIM_PAD) {
        struct term *choice = add_guarded_choice(f, r->kernel, answer, v->dtype, &access);
        if (!choice)
            return true;
        add_literal(f, r->kernel, &choice->operands[2], v->dtype, &v->attr.fill);
        answer = &choice->operands[1];
    }
    ask(f, v->operands[0], r->kernel, &access, answer);
    return true;
}

/* Each part is read as if it were padded to the whole. */
static bool inline_concat(struct fusion *f, struct value *v, const struct request *r)
{
    struct access accesses[MAX_REARRANGED_PARTS];
    int64_t before = 0;
    if (r->kernel->operations + v->operand_count > MAX_OPERATIONS)
        return false;
    for (int i = 0; i < v->operand_count; i++) {
        const struct view view =
            view_padded(&v->operands[i]->shape, &v->shape, v->attr.axis, before);
        accesses[i] = r->access;
        if (!access_through(&accesses[i], &view))
            return false;
        before += view.inside;
    }
    r->kernel->operations += v->operand_count;
    struct term **answer = r->answer;
    for (int i = 0; i + 1 < v->operand_count; i++) {
        struct term *choice = add_guarded_choice(f, r->kernel, answer, v->dtype, &accesses[i]);
        if (!choice)
            return true;
        ask(f, v->operands[i], r->kernel, &accesses[i], &choice->operands[1]);
        answer = &choice->operands[2];
    }
    ask(f, v->operands[v->operand_count - 1], r->kernel, &accesses[v->operand_count - 1], answer);
    return true;
}

static bool inline_map(struct fusion *f, struct value *v, const struct request *r)
{
    struct term *term =
        add_term(f, r->kernel, r->answer, (struct instruction){OP_MAP, v->dtype, v->attr.op}, NULL);
    for (int i = 0; term && i < v->operand_count; i++)
        ask(f, v->operands[i], r->kernel, &r->access, &term->operands[i]);
    return true;
}

static bool inline_gather(struct fusion *f, struct value *v, const struct request *r)
{
    struct view view;
    int axis = v->attr.axis;
    struct instruction gather = {OP_GATHER, v->dtype,
                                 .buffer = steps_view(f, v->operands[0], &view, NULL)};
    gather.gather.size = view.shape.dims[axis];
    gather.gather.stride = view.strides[axis];
    view.shape = v->shape;
    view.strides[axis] = 0;
    struct access access = r->access;
    if (!access_through(&access, &view))
        return false;

    gather.gather.fault = fusion_add_fault(f, v);
    struct term *term = add_term(f, r->kernel, r->answer, gather, &access);
    if (term)
        ask(f, v->operands[1], r->kernel, &r->access, &term->operands[0]);
    note_read(f, r->kernel, gather.buffer);
    return true;
}

static bool inline_at_turn(struct fusion *f, struct value *v, const struct request *r)
{
    if (r->kernel->turn != v->operands[0])
        return false;
    struct view view;
    int axis = v->attr.axis;
    struct instruction load = {OP_LOAD, v->dtype,
                               .buffer = steps_view(f, v->operands[1], &view, NULL)};
    load.turn_stride = view.strides[axis] * v->attr.step;
    view.offset += v->attr.step < 0 ? view.strides[axis] * (view.shape.dims[axis] - 1) : 0;
    view.shape = v->shape;
    struct access access = r->access;
    if (!access_through(&access, &view))
        return false;
    add_term(f, r->kernel, r->answer, load, &access);
    return true;
}

/* A large pool of an image keeps its channels together. A kernel that wants its results in another
 * order, as an output does, would read all its pixels a channel at a time. */
static bool would_read_across(const struct fusion *f, const struct value *v,
                              const struct access *access)
{
    const struct value *x = v->operands[0];
    return f->arrangement.target && f->arrangement.target->tensor_cores &&
           value_count(x) >= MANY_ITERATIONS && access_iterations(access) == value_count(v) &&
           llabs(access->at.strides[access->loop_dims - 1]) >= PACKET_ELEMENTS;
}

/* A reduction joins a kernel that wants each result once along a row of the right length. A
 * kernel that has no rows yet, and wants each result just once, grows them. */
static bool inline_reduction(struct fusion *f, struct value *v, const struct request *r)
{
    struct kernel *kernel = &r->kernel->step.kernel;
    int64_t length = value_count(v->operands[0]) / value_count(v);
    struct access access = r->access;
    bool grows = kernel->row_length == 1 && access_repeats(&access) == 1 &&
                 access_repeats_despite_guards(&access) <= MOST_GUARDED_REPEATS;
    if (grows && would_read_across(f, v, &access))
        return false;
    if (grows && (kernel->iterations > INT32_MAX / length || !access_repeat(&access, length)))
        return false;
    if (access_run(&access) != length || access_repeats(&access) != length ||
        (kernel->row_length != 1 && kernel->row_length != length) ||
        !access_into_reduction(&access, v))
        return false;

    kernel->row_length = length;
    if (grows)
        kernel->iterations *= length;
    struct term *term = add_term(f, r->kernel, r->answer,
                                 (struct instruction){OP_REDUCE, v->dtype, v->attr.op}, NULL);
    if (term)
        ask(f, v->operands[0], r->kernel, &access, &term->operands[0]);
    return true;
}

/* What a part of a concatenation is a view of, perhaps with another sign or type. */
static const struct value *viewed_by(const struct value *part)
{
    for (int i = 0;
         i < MAX_VIEW_DEPTH && !part->data && part->prim != PRIM_EXPAND &&
         (value_only_moves(part) || value_is_map(part, MAP_NEG) || value_is_map(part, MAP_CAST));
         i++)
        part = part->operands[0];
    return part;
}

bool is_rearrangement(const struct value *v)
{
    if (v->prim != PRIM_CONCAT || !v->varies || v->operand_count > MAX_REARRANGED_PARTS)
        return false;
    bool has_one_source = true;
    for (int i = 1; i < v->operand_count; i++)
        has_one_source &= viewed_by(v->operands[i]) == viewed_by(v->operands[0]);
    return has_one_source;
}

/* Computes the value for one request. False if the request's indexing does not allow it. */
static bool inline_value(struct fusion *f, struct value *v, const struct request *r)
{
    switch (v->prim) {
    case PRIM_IOTA:
        add_term(f, r->kernel, r->answer, (struct instruction){OP_INDEX, v->dtype}, &r->access);
        return true;
    case PRIM_RANDOM:
        add_term(f, r->kernel, r->answer,
                 (struct instruction){OP_RANDOM, v->dtype, .draw = v->attr.index}, &r->access);
        return true;
    case PRIM_MAP:
        return inline_map(f, v, r);
    case PRIM_CONCAT:
        return inline_concat(f, v, r);
    case PRIM_GATHER:
        return inline_gather(f, v, r);
    case PRIM_AT_TURN:
        return inline_at_turn(f, v, r);
    case PRIM_REDUCE:
        return inline_reduction(f, v, r);
    default:
        return value_only_moves(v) && inline_movement(f, v, r);
    }
}

/* So cheap that each user may as well do it again. */
static bool is_free(const struct value *v)
{
    return value_only_moves(v) || value_is_widened(v) || v->prim == PRIM_IOTA ||
           v->prim == PRIM_AT_TURN;
}

static bool is_worth_inlining(const struct value *v, const struct request *first)
{
    for (const struct request *r = first->next; r; r = r->next) {
        if (r->kernel != first->kernel || !access_equal(&r->access, &first->access))
            return false;
    }
    const struct kernel *kernel = &first->kernel->step.kernel;
    int64_t computed = kernel->iterations / access_run(&first->access);
    return first->kernel->turn == v->turn && first->kernel->operations < MAX_OPERATIONS &&
           (kernel->iterations <= FEW_ITERATIONS || computed / 8 <= value_count(v));
}

void kernel_inline(struct fusion *f, struct value *v)
{
    struct request **link = &demand_for(f, v)->requests;
    for (struct request *r = *link; r; r = r->next)
        catch_up(f, r->kernel, &r->access);

    if (v->data && !v->is_weight && value_count(v) == 1) {
        for (; *link; *link = (*link)->next)
            add_literal(f, (*link)->kernel, (*link)->answer, v->dtype, v->data);
    } else if (v->data) {
        return;
    } else if (is_free(v) || (is_rearrangement(v) && f->arrangement.target &&
                              f->arrangement.target->tensor_cores)) {
        while (*link) {
            if (inline_value(f, v, *link))
                *link = (*link)->next;
            else
                link = &(*link)->next;
        }
    } else if (*link && !fusion_is_weight(f, v) && v->prim != PRIM_CONCAT &&
               is_worth_inlining(v, *link) && inline_value(f, v, *link)) {
        (*link)->kernel->operations++;
        step_add_nodes(&f->arrangement, &(*link)->kernel->step, v->origin);
        for (struct request *r = (*link)->next; r; r = r->next)
            *r->answer = *(*link)->answer;
        *link = NULL;
    }
}

static struct draft *add_kernel(struct fusion *f, const struct value *v, int buffer,
                                struct access store)
{
    struct kernel kernel = {.iterations = value_count(v), .row_length = 1};
    struct draft *draft = fusion_add_step(f, (struct step){STEP_KERNEL, .kernel = kernel});
    if (draft) {
        draft->buffer = buffer;
        draft->store = store;
    }
    return draft;
}

struct draft *kernel_copy(struct fusion *f, struct value *v, int buffer, struct access store)
{
    struct access all = access_identity(value_count(v));
    struct draft *kernel = add_kernel(f, v, buffer, store);
    if (kernel)
        ask(f, v, kernel, &all, &kernel->root);
    return kernel;
}

void kernel_copy_in_order(struct fusion *f, struct value *v, int buffer, struct access order)
{
    struct draft *kernel = add_kernel(f, v, buffer, access_identity(value_count(v)));
    if (kernel)
        ask(f, v, kernel, &order, &kernel->root);
}

void kernel_copy_buffer(struct fusion *f, const struct value *like, int from, int to)
{
    struct access all = access_identity(value_count(like));
    struct draft *kernel = add_kernel(f, like, to, all);
    if (kernel && !builder_failed(f->b))
        kernel_load(f, &(struct request){kernel, all, &kernel->root}, from);
}

void kernel_compute(struct fusion *f, struct value *v, int buffer)
{
    struct access all = access_identity(value_count(v));
    struct draft *kernel = add_kernel(f, v, buffer, all);
    if (!kernel)
        return;
    struct request request = {kernel, all, &kernel->root};
    if (!inline_value(f, v, &request))
        builder_fail(f->b, GPUD_UNSUPPORTED,
                     "a tensor of shape %s is too large or has too many axes",
                     shape_label(&v->operands[0]->shape).chars);
}

static const struct access *keep_access(struct fusion *f, const struct draft *kernel,
                                        struct access access)
{
    struct access *kept = fusion_alloc(f, f->memory, 1, sizeof *kept);
    catch_up(f, kernel, &access);
    if (kept)
        *kept = access;
    return kept;
}

void kernel_finish(struct fusion *f, struct draft *draft)
{
    struct kernel *kernel = &draft->step.kernel;
    for (struct term *t = draft->terms; t; t = t->next)
        t->number = kernel->instruction_count++;
    struct instruction *list =
        fusion_alloc(f, f->memory, (size_t)++kernel->instruction_count, sizeof *list);
    kernel->instructions = list;

    for (struct term *t = draft->terms; t && list && !builder_failed(f->b); t = t->next) {
        struct instruction *in = &list[t->number];
        *in = t->instruction;
        if (in->access)
            in->access = keep_access(f, draft, t->access);
        for (int i = 0; i < 3 && t->operands[i]; i++)
            in->operands[i] = t->operands[i]->number;
    }
    const struct access *store = keep_access(f, draft, draft->store);
    if (!list || builder_failed(f->b))
        return;
    list[kernel->instruction_count - 1] =
        (struct instruction){OP_STORE,
                             f->out->program.buffers[draft->buffer].dtype,
                             .operands = {draft->root->number},
                             .buffer = draft->buffer,
                             .access = store,
                             .turn_stride = draft->turn_stride};
    mark_per_row(list, kernel->instruction_count, kernel->row_length);
}
