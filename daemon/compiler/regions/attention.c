/* attention.c: finds two products around a softmax, which a backend can run as one kernel that
 * never holds all the scores. */
#include <math.h>

#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

/* The products, the softmax, and a copy of each operand and of the result. */
#define MAX_MEMBERS 7
#define NONE (-1)

struct search {
    struct arrangement *a;
    struct list *block;
    struct attention found;
    struct item *members[MAX_MEMBERS];
    int member_count;
};

/* The step at the other end of a buffer that only passes between two, if it is of this kind. */
static struct item *partner(const struct search *s, int buffer, bool writes, enum step_kind kind)
{
    const struct buffer_use *use = &s->a->uses[buffer];
    struct item *item = writes ? use->writer : use->reader;
    return use->writers == 1 && use->readers == 1 && item->step.kind == kind &&
                   item->block == s->block
               ? item
               : NULL;
}

static bool is_dense(const struct search *s, const struct matrix *m, struct shape shape)
{
    const struct view view = {shape, {m->batch_stride, m->row_stride, m->column_stride}, m->offset};
    struct access a = access_of_view(&view);
    return access_is_identity(&a) && shape_count(&shape) == s->a->program->buffers[m->buffer].count;
}

/* A kernel's last store, if that fills its buffer in order. */
static const struct instruction *dense_store(const struct kernel *kernel)
{
    const struct instruction *store = &kernel->instructions[kernel->instruction_count - 1];
    return access_is_identity(store->access) && store->turn_stride == 0 ? store : NULL;
}

/* The load of a kernel that only copies, or NULL. */
static const struct instruction *copy_in(const struct item *item)
{
    const struct kernel *kernel = item ? &item->step.kernel : NULL;
    if (!kernel || kernel->instruction_count != 2 || !dense_store(kernel))
        return NULL;
    const struct instruction *load = kernel->instructions;
    return load->kind == OP_LOAD && load->turn_stride == 0 ? load : NULL;
}

/* Finds the heads of this shape that the access visits, in one group or in several. */
static bool find_heads(const struct access *a, int buffer, struct shape shape, struct matrix *out)
{
    const int64_t heads = shape.dims[0];
    struct view view = {shape};
    if (access_as_view(a, &view)) {
        *out =
            (struct matrix){buffer, view.offset, view.strides[0], view.strides[1], view.strides[2]};
        return true;
    }
    const int64_t groups = a->sizes[0];
    view.shape = SHAPE(groups, heads / groups, shape.dims[1], shape.dims[2]);
    if (heads % groups != 0 || !access_as_view(a, &view))
        return false;
    *out = (struct matrix){buffer,          view.offset,    view.strides[1], view.strides[2],
                           view.strides[3], heads / groups, view.strides[0]};
    return true;
}

static struct matrix transposed(struct matrix m)
{
    return (struct matrix){m.buffer, m.offset, m.batch_stride, m.column_stride, m.row_stride};
}

static bool is_aligned(const struct search *s, struct matrix m)
{
    return m.column_stride == 1 && (m.offset | m.batch_stride | m.row_stride | m.group_stride |
                                    s->a->program->buffers[m.buffer].count) %
                                           8 ==
                                       0;
}

/* An operand where it lies, before the copy that BLAS would need. */
static struct matrix find_source(struct search *s, struct matrix m, struct shape shape)
{
    struct item *copy = partner(s, m.buffer, true, STEP_KERNEL);
    const struct instruction *load = copy_in(copy);
    struct matrix source;
    if (!load || !is_dense(s, &m, shape) ||
        !find_heads(load->access, load->buffer, shape, &source) || !is_aligned(s, source))
        return m;
    s->members[s->member_count++] = copy;
    return source;
}

/* Where the result goes after the copy that puts its heads side by side. */
static struct matrix find_destination(struct search *s, int out, struct shape shape)
{
    const struct matrix dense = {out, 0, shape.dims[1] * shape.dims[2], shape.dims[2], 1};
    struct matrix destination;
    struct item *copy = partner(s, out, false, STEP_KERNEL);
    const struct instruction *load = copy_in(copy);
    struct access inverse;
    if (!load || copy->step.kernel.iterations != shape_count(&shape) ||
        s->a->uses[load[1].buffer].writers != 1 || load->access->loop_dims > MAX_RANK ||
        !access_invert(load->access, &inverse) ||
        !find_heads(&inverse, load[1].buffer, shape, &destination) || !is_aligned(s, destination))
        return dense;
    s->members[s->member_count++] = copy;
    return destination;
}

/* ---- The softmax, in a kernel's instructions. NONE matches nothing. ---- */

static int past_casts(const struct kernel *k, int at)
{
    while (at != NONE && k->instructions[at].kind == OP_MAP && k->instructions[at].op == MAP_CAST &&
           dtype_is_float(k->instructions[k->instructions[at].operands[0]].dtype))
        at = k->instructions[at].operands[0];
    return at;
}

static int operand_of(const struct kernel *k, int at, enum instruction_kind kind, enum map_op op,
                      int which)
{
    if (at == NONE || k->instructions[at].kind != kind || k->instructions[at].op != op)
        return NONE;
    return k->instructions[at].operands[which];
}

static bool is_literal(const struct kernel *k, int at, double number)
{
    at = past_casts(k, at);
    return at != NONE && k->instructions[at].kind == OP_LITERAL &&
           element_get_float(k->instructions[at].dtype, &k->instructions[at].literal, 0) == number;
}

/* Is the condition true just where a row's weights are NaN, or where its greatest score is -inf? */
static bool tests_for_nan(const struct kernel *k, int condition, int weights, int greatest)
{
    int equal = operand_of(k, condition, OP_MAP, MAP_NOT, 0);
    if (equal != NONE)
        return past_casts(k, operand_of(k, equal, OP_MAP, MAP_EQ, 0)) == weights &&
               past_casts(k, operand_of(k, equal, OP_MAP, MAP_EQ, 1)) == weights;
    int most = operand_of(k, condition, OP_MAP, MAP_EQ, 0);
    return is_literal(k, operand_of(k, condition, OP_MAP, MAP_EQ, 1), -INFINITY) &&
           past_casts(k, operand_of(k, most, OP_REDUCE, MAP_MAX, 0)) ==
               past_casts(k, operand_of(k, greatest, OP_REDUCE, MAP_MAX, 0));
}

static bool has_reduction(const struct kernel *k, int root)
{
    bool reduced[2 * MAX_STEP_READS] = {0};
    for (int at = 0; at <= root && at < (int)ARRAY_LEN(reduced); at++) {
        const struct instruction *in = &k->instructions[at];
        reduced[at] = in->kind == OP_REDUCE;
        for (int i = 0; i < instruction_operand_count(in); i++)
            reduced[at] |= reduced[in->operands[i]];
    }
    return root >= (int)ARRAY_LEN(reduced) || reduced[root];
}

/* Is every index a function of the row plus one of the key? */
static bool separates_keys(const struct kernel *k)
{
    for (const struct instruction *in = k->instructions;
         in < k->instructions + k->instruction_count; in++) {
        int64_t left = k->row_length;
        for (int d = in->access ? in->access->loop_dims : 0; d-- > 0 && left > 1;) {
            int64_t size = in->access->sizes[d];
            if (max_i64(size, left) % min_i64(size, left) != 0)
                return false;
            left /= min_i64(size, left);
        }
    }
    return true;
}

static bool match_softmax(const struct kernel *k, struct attention *found)
{
    int weights = past_casts(k, dense_store(k)->operands[0]);
    int condition = operand_of(k, weights, OP_MAP, MAP_WHERE, 0);
    if (condition != NONE && is_literal(k, operand_of(k, weights, OP_MAP, MAP_WHERE, 1), 0))
        weights = past_casts(k, operand_of(k, weights, OP_MAP, MAP_WHERE, 2));
    int power = operand_of(k, weights, OP_MAP, MAP_DIV, 0),
        sum = operand_of(k, weights, OP_MAP, MAP_DIV, 1);
    int shifted = operand_of(k, power, OP_MAP, MAP_EXP, 0),
        greatest = operand_of(k, shifted, OP_MAP, MAP_SUB, 1);
    found->score = operand_of(k, shifted, OP_MAP, MAP_SUB, 0);
    found->zeroing = condition == NONE                                      ? ZEROES_NONE
                     : operand_of(k, condition, OP_MAP, MAP_NOT, 0) == NONE ? ZEROES_MASKED
                                                                            : ZEROES_NAN;
    found->softmax = *k;
    return found->score != NONE && separates_keys(k) &&
           operand_of(k, sum, OP_REDUCE, MAP_ADD, 0) == power &&
           past_casts(k, operand_of(k, greatest, OP_REDUCE, MAP_MAX, 0)) ==
               past_casts(k, found->score) &&
           !has_reduction(k, found->score) &&
           (condition == NONE || tests_for_nan(k, condition, weights, greatest));
}

/* ---- The whole ---- */

static bool is_bare(const struct item *matmul)
{
    const struct epilogue *epilogue = &matmul->step.matmul.epilogue;
    return epilogue->bias == NO_BUFFER && epilogue->addend == NO_BUFFER &&
           epilogue->activation == MAP_NONE;
}

/* The product whose results the kernel reads, each at its own iteration and in no other way. */
static struct item *find_scorer(const struct search *s, const struct kernel *kernel,
                                const struct matmul *mix)
{
    struct item *scorer = NULL;
    const struct instruction *end = kernel->instructions + kernel->instruction_count;
    for (const struct instruction *in = kernel->instructions; in < end && !scorer; in++) {
        scorer = in->kind == OP_LOAD ? partner(s, in->buffer, true, STEP_MATMUL) : NULL;
        const struct matmul *m = scorer ? &scorer->step.matmul : NULL;
        if (m &&
            (!is_bare(scorer) || m->batches != mix->batches || m->m != mix->m || m->n != mix->k))
            scorer = NULL;
    }
    for (const struct instruction *in = kernel->instructions; in < end && scorer; in++) {
        if (instruction_reads(in) && in->buffer == scorer->step.matmul.epilogue.out &&
            (in->kind == OP_GATHER || !access_is_identity(in->access)))
            return NULL;
    }
    return scorer;
}

static const char *check_target(const struct search *s)
{
    const struct attention *a = &s->found;
    const struct buffer *buffers = s->a->program->buffers;
    gpud_dtype dtype = buffers[a->query.buffer].dtype;
    if (!(s->a->target->attention_dtypes >> dtype & 1) || buffers[a->value.buffer].dtype != dtype ||
        buffers[a->out.buffer].dtype != dtype)
        return "the device has no kernel for its types";
    if (max_i64(a->depth, a->width) * (int64_t)dtype_size(dtype) > s->a->target->max_head_bytes)
        return "its heads are too wide";
    if ((a->depth | a->width) % 8 != 0 || !is_aligned(s, a->query) || !is_aligned(s, a->key) ||
        !is_aligned(s, a->value) || !is_aligned(s, a->out))
        return "its heads are not contiguous multiples of 8 elements";
    return NULL;
}

/* Why no attention ends with this product, or NULL. */
static const char *match(struct search *s, struct item *mixer, struct item *softmax)
{
    const struct matmul *mix = &mixer->step.matmul;
    struct item *scorer = find_scorer(s, &softmax->step.kernel, mix);
    if (!scorer || !is_bare(mixer))
        return "the scores are used elsewhere, or a product has a bias";
    const struct matmul *score = &scorer->step.matmul;
    struct attention *a = &s->found;
    *a = (struct attention){mix->batches,
                            mix->m,
                            mix->k,
                            score->k,
                            mix->n,
                            .products = score->epilogue.out,
                            .band = {1 - mix->m, mix->k - 1}};
    if (!match_softmax(&softmax->step.kernel, a))
        return "the weights are not a softmax";
    if (s->a->target->tensor_cores)
        find_bands(s->a, a);
    softmax->step.kernel = a->softmax;
    /* A copy that holds two operands stays, since only one of them could be read before it. */
    bool apart = score->left.buffer != score->right.buffer;
    a->query = score->left;
    a->key = transposed(score->right);
    if (apart) {
        a->query = find_source(s, a->query, SHAPE(a->heads, a->queries, a->depth));
        a->key = find_source(s, a->key, SHAPE(a->heads, a->keys, a->depth));
    }
    a->value = find_source(s, mix->right, SHAPE(a->heads, a->keys, a->width));
    s->members[s->member_count++] = scorer;
    s->members[s->member_count++] = softmax;
    s->members[s->member_count++] = mixer;
    a->out = find_destination(s, mix->epilogue.out, SHAPE(a->heads, a->queries, a->width));
    return check_target(s);
}

/* Only members read what the others write, so they can all move to the last of them. */
static struct item *group(struct search *s)
{
    struct attention *kept = arrange_alloc(s->a, s->a->memory, 1, sizeof *kept);
    struct item *last = s->members[s->member_count - 1];
    if (!kept)
        return NULL;
    *kept = s->found;

    for (int i = 0; i < s->member_count - 1; i++) {
        int ids[MAX_STORES];
        step_writes(&s->members[i]->step, ids);
        s->a->program->buffers[ids[0]].storage = STORAGE_NONE;
        item_move(s->members[i], s->block, &last->in_block);
    }
    return items_group(s->a, s->members[0], last, (struct step_region){REGION_ATTENTION, kept});
}

void find_attentions(struct arrangement *a, struct list *block)
{
    for (struct list *link = block->previous; link != block; link = link->previous) {
        struct search s = {a, block};
        struct item *mixer = item_at(link);
        const struct matmul *mix = &mixer->step.matmul;
        struct item *softmax = mixer->step.kind == STEP_MATMUL
                                   ? partner(&s, mix->left.buffer, true, STEP_KERNEL)
                                   : NULL;
        if (!softmax || mix->k == 1 || softmax->step.kernel.row_length != mix->k ||
            !dense_store(&softmax->step.kernel) ||
            a->program->buffers[mix->right.buffer].storage == STORAGE_WEIGHT ||
            mix->left.buffer == mix->right.buffer ||
            !is_dense(&s, &mix->left, SHAPE(mix->batches, mix->m, mix->k)))
            continue;
        const char *objection = match(&s, mixer, softmax);
        struct item *region = objection ? NULL : group(&s);
        if (objection)
            text_printf(&a->notes, "no attention for %s: %s\n",
                        mixer->step.nodes ? mixer->step.nodes : "a product", objection);
        if (region)
            link = &region->in_block;
    }
}
