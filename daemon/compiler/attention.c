#include "compiler/attention.h"

#include "compiler/indexing.h"

/* The products, the row kernel, and a copy of each operand and of the result. */
#define MAX_MEMBERS 7

/* Who uses a buffer. Each step counts only if it is the only one. */
struct users {
    struct step *writer, *reader;
    int writers, readers;
};

struct search {
    const struct program *program;
    const struct users *users;
    struct attention found;
    struct step *members[MAX_MEMBERS];
    int member_count;
};

/* The step at the other end of a buffer that only passes between two, if it is of this kind. */
static struct step *partner(const struct search *s, int buffer, bool writes, enum step_kind kind)
{
    const struct program *program = s->program;
    const struct users *users = &s->users[buffer];
    struct step *step = writes ? users->writer : users->reader;
    if (users->writers != 1 || users->readers != 1 || step->kind != kind || step->attention ||
        step < program->steps + program->entry_count ||
        step >= program->steps + program->step_count - program->exit_count)
        return NULL;
    return step;
}

static bool is_identity(const struct access *a)
{
    struct access identity = access_identity(access_iterations(a));
    return access_equal(a, &identity);
}

static bool is_dense(const struct search *s, const struct matrix *m, struct shape shape)
{
    const struct view view = {shape, {m->batch_stride, m->row_stride, m->column_stride}, m->offset};
    struct access a = access_of_view(&view);
    return is_identity(&a) && shape_count(&shape) == s->program->buffers[m->buffer].count;
}

/* The load of a kernel that only copies, or NULL. */
static const struct instruction *copy_in(const struct step *step)
{
    if (!step || step->kernel.instruction_count != 1 || !is_identity(step->kernel.store))
        return NULL;
    return step->kernel.instructions->kind == OP_LOAD ? step->kernel.instructions : NULL;
}

static struct matrix matrix_at(int buffer, const struct view *view)
{
    return (struct matrix){buffer, view->offset, view->strides[0], view->strides[1],
                           view->strides[2]};
}

/* An operand where it lies, before the copy that BLAS would need. */
static struct matrix find_source(struct search *s, struct matrix m, struct shape shape)
{
    struct step *copy = partner(s, m.buffer, true, STEP_KERNEL);
    const struct instruction *load = copy_in(copy);
    struct view view = {shape};
    if (!load || !is_dense(s, &m, shape) || !access_as_view(load->access, &view))
        return m;
    s->members[s->member_count++] = copy;
    return matrix_at(load->buffer, &view);
}

/* Where the result goes after the copy that puts its heads side by side. */
static struct matrix find_destination(struct search *s, int out, struct shape shape)
{
    struct view view = view_dense(&shape);
    const struct matrix dense = matrix_at(out, &view);
    struct step *copy = partner(s, out, false, STEP_KERNEL);
    const struct instruction *load = copy_in(copy);
    struct access inverse;
    if (!load || copy->kernel.iterations != shape_count(&shape) ||
        s->users[copy->kernel.buffer].writers != 1 || !access_invert(load->access, &inverse) ||
        !access_as_view(&inverse, &view))
        return dense;
    s->members[s->member_count++] = copy;
    return matrix_at(copy->kernel.buffer, &view);
}

static bool is_bare(const struct step *matmul)
{
    const struct epilogue *epilogue = &matmul->matmul.epilogue;
    return epilogue->bias == NO_BUFFER && epilogue->addend == NO_BUFFER &&
           epilogue->activation == MAP_NONE;
}

/* The product whose results the kernel reads, each at its own iteration and in no other way. */
static struct step *find_scorer(const struct search *s, const struct kernel *kernel)
{
    struct step *scorer = NULL;
    const struct instruction *end = kernel->instructions + kernel->instruction_count;
    for (const struct instruction *in = kernel->instructions; in < end && !scorer; in++)
        scorer = in->kind == OP_LOAD ? partner(s, in->buffer, true, STEP_MATMUL) : NULL;
    for (const struct instruction *in = kernel->instructions; in < end && scorer; in++) {
        if ((in->kind == OP_LOAD || in->kind == OP_GATHER) &&
            in->buffer == scorer->matmul.epilogue.out &&
            (in->kind == OP_GATHER || !is_identity(in->access)))
            return NULL;
    }
    return scorer;
}

/* Does an attention end with this product? */
static bool match(struct search *s, struct step *mixer)
{
    const struct matmul *mix = &mixer->matmul;
    struct step *weigher = partner(s, mix->left.buffer, true, STEP_KERNEL);
    if (!weigher || !is_bare(mixer) || mix->left.buffer == mix->right.buffer ||
        !is_dense(s, &mix->left, SHAPE(mix->batches, mix->m, mix->k)) ||
        weigher->kernel.row_length != mix->k || !is_identity(weigher->kernel.store))
        return false;
    struct step *scorer = find_scorer(s, &weigher->kernel);
    const struct matmul *score = scorer ? &scorer->matmul : NULL;
    if (!score || !is_bare(scorer) || score->batches != mix->batches || score->m != mix->m ||
        score->n != mix->k)
        return false;

    struct attention *a = &s->found;
    *a = (struct attention){
        .heads = mix->batches,
        .queries = mix->m,
        .keys = mix->k,
        .depth = score->k,
        .width = mix->n,
        .weigh = &weigher->kernel,
        .scores = score->epilogue.out,
    };
    s->members[s->member_count++] = scorer;
    s->members[s->member_count++] = weigher;
    s->members[s->member_count++] = mixer;
    /* A copy that holds both operands stays, since only one of them could be read before it. */
    bool apart = score->left.buffer != score->right.buffer;
    a->query =
        apart ? find_source(s, score->left, SHAPE(a->heads, a->queries, a->depth)) : score->left;
    struct matrix key =
        apart ? find_source(s, score->right, SHAPE(a->heads, a->depth, a->keys)) : score->right;
    a->key = (struct matrix){key.buffer, key.offset, key.batch_stride, key.column_stride,
                             key.row_stride};
    a->value = find_source(s, mix->right, SHAPE(a->heads, a->keys, a->width));
    a->out = find_destination(s, mix->epilogue.out, SHAPE(a->heads, a->queries, a->width));
    return true;
}

static void find_users(struct program *program, struct users *users)
{
    for (struct step *step = program->steps; step < program->steps + program->step_count; step++) {
        int reads[MAX_STEP_READS];
        for (int i = step_reads(step, reads); i-- > 0;) {
            users[reads[i]].reader = step;
            users[reads[i]].readers++;
        }
        users[step_writes(step)].writer = step;
        users[step_writes(step)].writers++;
    }
}

bool find_attentions(struct program *program, struct region *memory)
{
    struct users *users = region_alloc(memory, program->buffer_count, sizeof *users);
    if (!users)
        return false;
    find_users(program, users);
    for (struct step *step = program->steps; step < program->steps + program->step_count; step++) {
        struct search s = {program, users};
        if (step->kind != STEP_MATMUL || step->attention || !match(&s, step))
            continue;
        s.found.last = step;
        for (int i = 0; i < s.member_count; i++)
            s.found.last = s.members[i] > s.found.last ? s.members[i] : s.found.last;
        const struct attention *kept = region_copy(memory, &s.found, sizeof s.found);
        if (!kept)
            return false;
        for (int i = 0; i < s.member_count; i++)
            s.members[i]->attention = kept;
    }
    return true;
}
