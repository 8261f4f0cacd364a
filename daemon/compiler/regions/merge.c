/* merge.c: makes one kernel of two that have the same iteration space, if one reads what the other
 * stores or both read the same elements. That saves a launch and a pass over memory. */
#include <string.h>

#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

#define MAX_MERGED_INSTRUCTIONS 160
#define MAX_ITEMS_SEARCHED 128
#define MAX_ITEMS_RESHAPED 4

/* A fill that moves further would hold its memory for too long. */
#define MAX_ITEMS_HOISTED 8

/* Elementwise work would lose too many threads by joining a longer row. */
#define MAX_JOINED_ROW 8192

/* Fewer neighbours in memory than this do not make a packet. */
#define LEAST_RUN 8

static bool is_same_place(const struct instruction *x, const struct instruction *y)
{
    return x->kind != OP_GATHER && y->kind != OP_GATHER && x->buffer == y->buffer &&
           x->turn_stride == y->turn_stride && access_equal(x->access, y->access);
}

static bool touches_memory(const struct instruction *in)
{
    return instruction_reads(in) || in->kind == OP_STORE;
}

/* The store of `first` that a load of the next kernel reads back, or NULL. */
static const struct instruction *store_behind(const struct kernel *first,
                                              const struct instruction *load)
{
    for (int i = kernel_first_store(first); i < first->instruction_count; i++) {
        if (is_same_place(&first->instructions[i], load))
            return &first->instructions[i];
    }
    return NULL;
}

static bool have_one_space(const struct kernel *x, const struct kernel *y)
{
    int reads = 0, stores = 0;
    if (x->iterations != y->iterations ||
        (x->row_length != y->row_length &&
         (min_i64(x->row_length, y->row_length) > 1 ||
          max_i64(x->row_length, y->row_length) > MAX_JOINED_ROW)))
        return false;
    for (const struct kernel *k = x; k; k = k == x ? y : NULL) {
        for (int i = 0; i < k->instruction_count; i++) {
            reads += instruction_reads(&k->instructions[i]);
            stores += k->instructions[i].kind == OP_STORE;
        }
    }
    return reads <= MAX_STEP_READS && stores <= MAX_STORES &&
           x->instruction_count + y->instruction_count <= MAX_MERGED_INSTRUCTIONS;
}

static bool is_worth_merging(const struct arrangement *a, const struct kernel *first,
                             const struct kernel *second)
{
    if (!have_one_space(first, second))
        return false;
    bool gains = false, has_rows = first->row_length > 1 || second->row_length > 1;
    for (const struct instruction *y = second->instructions;
         y < second->instructions + second->instruction_count; y++) {
        for (int i = 0; touches_memory(y) && i < first->instruction_count; i++) {
            const struct instruction *x = &first->instructions[i];
            if (!touches_memory(x) || x->buffer != y->buffer)
                continue;
            bool x_stores = x->kind == OP_STORE, y_stores = y->kind == OP_STORE;
            /* Another iteration's element may not be there yet, or may be gone. A row reads its
             * elements more than once. */
            if (x_stores != y_stores && (!is_same_place(x, y) || (y_stores && has_rows)))
                return false;
            gains |= is_same_place(x, y) &&
                     a->program->buffers[x->buffer].storage != STORAGE_WEIGHT &&
                     (x_stores || access_repeats(x->access) == 1);
        }
    }
    return gains;
}

struct merged {
    struct instruction *list;
    int count;
};

static bool are_twins(const struct instruction *x, const struct instruction *y)
{
    if (x->kind != y->kind || x->dtype != y->dtype || x->op != y->op ||
        memcmp(x->operands, y->operands, sizeof x->operands) != 0)
        return false;
    if (x->kind == OP_LOAD)
        return is_same_place(x, y);
    return x->kind == OP_MAP || x->kind == OP_REDUCE ||
           (x->kind == OP_LITERAL && x->literal == y->literal);
}

/* Returns the number of the instruction or of its twin. `numbers` renames its operands. */
static int append(struct merged *m, struct instruction in, const int *numbers)
{
    for (int i = 0; numbers && i < instruction_operand_count(&in); i++)
        in.operands[i] = numbers[in.operands[i]];
    for (int i = 0; i < m->count; i++) {
        if (are_twins(&m->list[i], &in))
            return i;
    }
    m->list[m->count] = in;
    return m->count++;
}

/* A stored value as a load would give it: a half type is rounded. */
static int read_back(struct merged *m, int value)
{
    const struct instruction *in = &m->list[value];
    if (!dtype_is_half(in->dtype) || in->kind == OP_LOAD ||
        (in->kind == OP_MAP && in->op == MAP_CAST))
        return value;
    return append(m, (struct instruction){OP_MAP, in->dtype, MAP_CAST, {value}}, NULL);
}

/* The result replaces `second`. */
static void merge(struct arrangement *a, const struct kernel *first, struct kernel *second)
{
    struct merged m = {arrange_alloc(
        a, a->memory, (size_t)first->instruction_count + (size_t)second->instruction_count,
        sizeof *m.list)};
    int numbers[2][MAX_MERGED_INSTRUCTIONS];
    const struct kernel *const parts[] = {first, second};
    for (int k = 0; m.list && k < 2; k++) {
        for (int i = 0; i < kernel_first_store(parts[k]); i++) {
            const struct instruction *in = &parts[k]->instructions[i];
            const struct instruction *store =
                k && in->kind == OP_LOAD ? store_behind(first, in) : NULL;
            numbers[k][i] =
                store ? read_back(&m, numbers[0][store->operands[0]]) : append(&m, *in, numbers[k]);
        }
    }
    for (int k = 0; m.list && k < 2; k++) {
        for (int i = kernel_first_store(parts[k]); i < parts[k]->instruction_count; i++)
            append(&m, parts[k]->instructions[i], numbers[k]);
    }
    *second = (struct kernel){first->iterations, max_i64(first->row_length, second->row_length),
                              m.count, m.list};
    mark_per_row(m.list, m.count, second->row_length);
}

/* A kernel that has an iteration for each of another's rows, as one with those rows. It is
 * unchanged if that cannot be. */
static struct kernel along_rows_of(struct arrangement *a, const struct kernel *rows,
                                   struct kernel kernel)
{
    if (kernel.row_length > 1 || rows->row_length == 1 ||
        kernel.iterations * rows->row_length != rows->iterations)
        return kernel;
    struct instruction *list =
        arrange_alloc(a, a->memory, (size_t)kernel.instruction_count, sizeof *list);
    if (!list)
        return kernel;
    for (int i = 0; i < kernel.instruction_count; i++) {
        list[i] = kernel.instructions[i];
        struct access *access =
            list[i].access ? arrange_alloc(a, a->memory, 1, sizeof *access) : NULL;
        if (!access)
            continue;
        *access = *list[i].access;
        if (!access_repeat(access, rows->row_length))
            return kernel;
        list[i].access = access;
    }
    return builder_failed(a->b) ? kernel
                                : (struct kernel){rows->iterations, rows->row_length,
                                                  kernel.instruction_count, list};
}

/* The access by which `rows` visits a whole buffer in another order than `other` does; or NULL. */
static const struct access *order_of_rows(const struct kernel *rows, const struct kernel *other)
{
    if (rows->row_length == 1 || other->row_length > 1 || rows->iterations != other->iterations)
        return NULL;
    for (const struct instruction *x = rows->instructions;
         x < rows->instructions + rows->instruction_count; x++) {
        struct access inverse;
        const struct access *order = x->access;
        if (x->kind != OP_LOAD || order->loop_dims == 1 || order->loop_dims > MAX_RANK ||
            order->at.strides[order->loop_dims - 1] != 1 ||
            order->sizes[order->loop_dims - 1] < LEAST_RUN || !access_invert(order, &inverse))
            continue;
        /* `other` reads that buffer too, or what `rows` has made of it. */
        for (const struct instruction *y = other->instructions;
             y < other->instructions + other->instruction_count; y++) {
            if (y->kind == OP_LOAD && access_is_identity(y->access) && y->buffer == x->buffer)
                return order;
            for (int i = kernel_first_store(rows);
                 y->kind == OP_LOAD && i < rows->instruction_count; i++) {
                if (rows->instructions[i].buffer == y->buffer)
                    return order;
            }
        }
    }
    return NULL;
}

/* The kernel in the form in which it is most likely to merge with `first`. A group norm, for one,
 * is applied in the order of its groups. */
static struct kernel fitted_to(struct arrangement *a, const struct kernel *first,
                               struct kernel kernel)
{
    const struct access *order = order_of_rows(first, &kernel);
    if (order && !is_worth_merging(a, first, &kernel))
        kernel_reorder(a, &kernel, order);
    return along_rows_of(a, first, kernel);
}

static bool merge_with_earlier(struct arrangement *a, struct item *second)
{
    struct list *link = second->in_block.previous;
    for (int i = 0; link != second->block && i < MAX_ITEMS_SEARCHED; i++, link = link->previous) {
        struct item *first = item_at(link);
        if (first->step.kind != STEP_KERNEL)
            continue;
        struct kernel kernel = i < MAX_ITEMS_RESHAPED
                                   ? fitted_to(a, &first->step.kernel, second->step.kernel)
                                   : second->step.kernel;
        if (!is_worth_merging(a, &first->step.kernel, &kernel) ||
            !items_bring_together(first, second))
            continue;
        merge(a, &first->step.kernel, &kernel);
        second->step.kernel = kernel;
        step_add_nodes(a, &second->step, first->step.nodes);
        list_remove(&first->in_block);
        return !builder_failed(a->b);
    }
    return false;
}

void merge_kernels(struct arrangement *a, struct list *block)
{
    LIST_EACH (link, block) {
        bool merged = item_at(link)->step.kind == STEP_KERNEL;
        while (merged && !builder_failed(a->b))
            merged = merge_with_earlier(a, item_at(link));
    }
}

void drop_unread_stores(struct arrangement *a, struct list *block)
{
    LIST_EACH (link, block) {
        if (item_at(link)->step.kind != STEP_KERNEL)
            continue;
        struct kernel *kernel = &item_at(link)->step.kernel;
        struct instruction *list = (struct instruction *)kernel->instructions;
        const int first = kernel_first_store(kernel);
        int kept = first;
        for (int i = first; i < kernel->instruction_count; i++) {
            if (a->uses[list[i].buffer].readers > 0 ||
                a->program->buffers[list[i].buffer].storage != STORAGE_ARENA)
                list[kept++] = list[i];
        }
        kernel->instruction_count = kept;
        if (kept == first)
            list_remove(link);
    }
}

static bool is_fill(const struct step *step)
{
    int reads[MAX_STEP_READS];
    return step->kind == STEP_KERNEL && step_reads(step, reads) == 0;
}

static bool is_kernel_at(const struct list *block, struct list *link)
{
    return link != block && item_at(link)->step.kind == STEP_KERNEL;
}

void hoist_fills(struct list *block)
{
    LIST_EACH (link, block) {
        if (!is_fill(&item_at(link)->step) || is_kernel_at(block, link->next))
            continue;
        struct list *earlier = link->previous;
        for (int i = 0; i < MAX_ITEMS_HOISTED && earlier != block && !is_kernel_at(block, earlier);
             i++)
            earlier = earlier->previous;
        if (is_kernel_at(block, earlier))
            items_bring_together(item_at(earlier), item_at(link));
    }
}
