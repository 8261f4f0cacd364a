#include "compiler/regions/arrange.h"

#include <stdio.h>
#include <string.h>

#include "compiler/indexing.h"

/* These bound the work for each step. */
#define MAX_ITEMS_PASSED 256
#define MAX_NODES_BYTES 400

void *arrange_alloc(struct arrangement *a, struct region *region, size_t count,
                    size_t element_bytes)
{
    void *memory = region_alloc(region, count, element_bytes);
    if (!memory)
        builder_fail(a->b, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

void item_move(struct item *item, struct list *block, struct list *place)
{
    list_move_to_end(place, &item->in_block);
    item->block = block;
}

struct item *item_add(struct arrangement *a, struct list *block, struct list *place,
                      struct step step)
{
    struct item *item = arrange_alloc(a, a->scratch, 1, sizeof *item);
    if (item) {
        item->step = step;
        list_init(&item->in_block);
        list_init(&item->body);
        item_move(item, block, place);
    }
    return item;
}

struct item *items_group(struct arrangement *a, struct item *first, struct item *last,
                         struct step_region region)
{
    struct item *group =
        item_add(a, first->block, &first->in_block, (struct step){STEP_REGION, .region = region});
    while (group && last->block != &group->body)
        item_move(item_at(group->in_block.next), &group->body, &group->body);
    return group;
}

static bool writes_any(const struct step *writer, const int *buffers, int count)
{
    int writes[MAX_STORES];
    for (int i = step_writes(writer, writes); i-- > 0;) {
        for (int j = 0; j < count; j++) {
            if (writes[i] == buffers[j])
                return true;
        }
    }
    return false;
}

static bool writes_what_is_read(const struct step *writer, const struct step *reader)
{
    int reads[MAX_STEP_READS];
    return writes_any(writer, reads, step_reads(reader, reads));
}

static bool write_one_buffer(const struct step *x, const struct step *y)
{
    int writes[MAX_STORES];
    return writes_any(x, writes, step_writes(y, writes));
}

/* Two steps that only write one buffer fill different parts of it, and so do not conflict. But a
 * loop's body replaces a carried value, even one that it never reads. */
static bool conflicts(const struct step *step, struct item *other, bool is_in_loop)
{
    LIST_EACH (link, &other->body) {
        if (conflicts(step, item_at(link), is_in_loop || other->step.kind == STEP_LOOP))
            return true;
    }
    return writes_what_is_read(step, &other->step) || writes_what_is_read(&other->step, step) ||
           (is_in_loop && write_one_buffer(step, &other->step));
}

bool items_bring_together(struct item *first, struct item *second)
{
    bool first_may_move = true, second_may_move = true;
    int passed = 0;
    for (struct list *link = first->in_block.next; link != &second->in_block; link = link->next) {
        if (link == first->block || ++passed > MAX_ITEMS_PASSED)
            return false;
        first_may_move = first_may_move && !conflicts(&first->step, item_at(link), false);
        second_may_move = second_may_move && !conflicts(&second->step, item_at(link), false);
        if (!first_may_move && !second_may_move)
            return false;
    }
    if (passed > 0 && second_may_move)
        item_move(second, first->block, first->in_block.next);
    else if (passed > 0)
        item_move(first, second->block, &second->in_block);
    return true;
}

void step_add_nodes(struct arrangement *a, struct step *step, const char *more)
{
    size_t length = step->nodes ? strlen(step->nodes) : 0;
    if (!more || !a->target || length > MAX_NODES_BYTES || (length && strstr(step->nodes, more)))
        return;
    size_t bytes = length + strlen(more) + sizeof ", ";
    char *joined = arrange_alloc(a, a->scratch, bytes, 1);
    if (joined)
        snprintf(joined, bytes, "%s%s%s", length ? step->nodes : "", length ? ", " : "", more);
    step->nodes = joined;
}

void mark_per_row(struct instruction *list, int count, int64_t row_length)
{
    for (struct instruction *in = list; in < list + count; in++) {
        in->per_row = !in->access || access_run(in->access) % row_length == 0;
        for (int i = 0; in->kind != OP_REDUCE && i < instruction_operand_count(in); i++)
            in->per_row &= list[in->operands[i]].per_row;
    }
}

bool kernel_reorder(struct arrangement *a, struct kernel *kernel, const struct access *order)
{
    size_t count = (size_t)kernel->instruction_count;
    struct instruction *list = arrange_alloc(a, a->memory, count, sizeof *list);
    for (size_t i = 0; list && i < count; i++) {
        const struct access *old = (list[i] = kernel->instructions[i]).access;
        if (!old)
            continue;
        struct access *access = arrange_alloc(a, a->memory, 1, sizeof *access);
        if (!access || old->guard_count > 0 || old->loop_dims > MAX_RANK)
            return false;
        struct view view = {.shape.rank = old->loop_dims, .offset = old->at.offset};
        for (int d = 0; d < old->loop_dims; d++) {
            view.shape.dims[d] = old->sizes[d];
            view.strides[d] = old->at.strides[d];
        }
        *access = *order;
        if (!access_through(access, &view))
            return false;
        list[i].access = access;
    }
    if (list)
        kernel->instructions = list;
    return list != NULL;
}

static size_t count_uses(struct arrangement *a, struct list *block)
{
    size_t items = 0;
    LIST_EACH (link, block) {
        struct item *item = item_at(link);
        int ids[MAX_STEP_READS];
        for (int i = step_reads(&item->step, ids); i-- > 0;) {
            a->uses[ids[i]].reader = item;
            a->uses[ids[i]].readers++;
        }
        for (int i = step_writes(&item->step, ids); i-- > 0;) {
            a->uses[ids[i]].writer = item;
            a->uses[ids[i]].writers++;
        }
        items += 1 + count_uses(a, &item->body);
    }
    return items;
}

/* Returns how many items there are. */
static size_t recount(struct arrangement *a)
{
    size_t items = 0;
    memset(a->uses, 0, a->program->buffer_count * sizeof *a->uses);
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        items += count_uses(a, &a->stages[stage]);
    return items;
}

typedef void block_pass(struct arrangement *a, struct list *block);

static void run_on_block(struct arrangement *a, struct list *block, block_pass *pass)
{
    LIST_EACH (link, block) {
        if (item_at(link)->step.kind == STEP_LOOP)
            run_on_block(a, &item_at(link)->body, pass);
    }
    if (!builder_failed(a->b))
        pass(a, block);
}

static void run_pass(struct arrangement *a, block_pass *pass)
{
    recount(a);
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        run_on_block(a, &a->stages[stage], pass);
}

static void list_block(struct arrangement *a, struct list *block)
{
    struct program *program = a->program;
    LIST_EACH (link, block) {
        struct step *step = &program->steps[program->step_count++];
        *step = item_at(link)->step;
        size_t bytes = step->nodes ? strlen(step->nodes) + 1 : 0;
        char *nodes = bytes ? arrange_alloc(a, a->memory, bytes, 1) : NULL;
        step->nodes = nodes ? memcpy(nodes, step->nodes, bytes) : NULL;
        list_block(a, &item_at(link)->body);
        step->body_count = (size_t)(program->steps + program->step_count - step - 1);
    }
}

static size_t block_length(struct list *block)
{
    size_t length = 0;
    LIST_EACH (link, block)
        length++;
    return length;
}

void arrange(struct arrangement *a)
{
    struct program *program = a->program;
    a->uses = arrange_alloc(a, a->scratch, program->buffer_count, sizeof *a->uses);
    if (builder_failed(a->b))
        return;
    bool has_regions = a->target && a->target->tensor_cores;
    if (has_regions)
        run_pass(a, find_attentions);
    /* Stores that merging has made needless no longer count against a kernel's limit. */
    for (int round = 0; a->target && round < 2; round++) {
        run_pass(a, merge_kernels);
        run_pass(a, drop_unread_stores);
    }
    program->entry_count = block_length(&a->stages[STAGE_ENTRY]);
    program->exit_count = block_length(&a->stages[STAGE_EXIT]);
    if (has_regions) {
        run_pass(a, find_epilogues);
        run_pass(a, find_towers);
        recount(a);
        find_rows(a, &a->stages[STAGE_MIDDLE]);
        find_chains(a);
        hoist_fills(&a->stages[STAGE_MIDDLE]);
    }
    program->steps = arrange_alloc(a, a->memory, recount(a), sizeof(struct step));
    for (int stage = 0; stage < STAGE_COUNT && !builder_failed(a->b); stage++)
        list_block(a, &a->stages[stage]);
}
