/* chains.c: finds the runs of small steps that a block of threads can take a few units through. */
#include "compiler/regions/arrange.h"

#define MAX_CHAIN_STEPS 96
#define MAX_KERNEL_ITERATIONS 8192
#define MAX_LAYER_COLUMNS 2048
#define MAX_LAYER_BYTES (2560 * KIB)

struct tally {
    int steps, launches, layers;
};

static bool is_dense_layer(const struct program *program, const struct matmul *m)
{
    const struct buffer *left = &program->buffers[m->left.buffer],
                        *right = &program->buffers[m->right.buffer];
    int64_t packet = 16 / (int64_t)dtype_size(left->dtype);
    return m->batches == 1 && m->m == 1 && left->dtype != GPUD_FLOAT64 &&
           left->dtype == program->buffers[m->epilogue.out].dtype &&
           left->storage == STORAGE_ARENA && right->storage == STORAGE_WEIGHT &&
           m->left.column_stride == 1 &&
           (m->n | m->k | m->left.offset | left->count) % packet == 0 &&
           m->n <= MAX_LAYER_COLUMNS && buffer_bytes(right) <= MAX_LAYER_BYTES;
}

/* Adds the item to the tally, and returns whether a chain can hold it. */
static bool admit(const struct program *program, struct item *item, struct tally *tally)
{
    const struct step *step = &item->step;
    bool fits = ++tally->steps <= MAX_CHAIN_STEPS;
    LIST_EACH (link, &item->body)
        fits = fits && admit(program, item_at(link), tally);
    tally->layers += step->kind == STEP_MATMUL;
    switch (step->kind) {
    case STEP_KERNEL:
        tally->launches++;
        return fits && step->kernel.iterations <= MAX_KERNEL_ITERATIONS;
    case STEP_MATMUL:
        tally->launches++;
        return fits && is_dense_layer(program, &step->matmul);
    case STEP_REGION:
        tally->launches -= step->region.kind == REGION_EPILOGUE;
        return fits && (step->region.kind == REGION_EPILOGUE || step->region.kind == REGION_ROWS ||
                        step->region.kind == REGION_WIDE_ROWS);
    default:
        return false;
    }
}

static bool is_small_loop(const struct program *program, struct list *link, struct list *block)
{
    struct item *loop = item_at(link);
    struct tally tally = {0};
    if (link == block || loop->step.kind != STEP_LOOP || loop->step.loop.active != NO_BUFFER)
        return false;
    LIST_EACH (inner, &loop->body) {
        if (!admit(program, item_at(inner), &tally))
            return false;
    }
    return true;
}

/* A loop is a chain by itself, so that all of a block's registers serve its turns. The two
 * directions of a layer are one, and may then run side by side. */
static void chain_loops(struct arrangement *a, struct list *block)
{
    for (struct list *link = block->next; link != block; link = link->next) {
        if (!is_small_loop(a->program, link, block))
            continue;
        struct list *last = is_small_loop(a->program, link->next, block) ? link->next : link;
        struct item *chain =
            items_group(a, item_at(link), item_at(last), (struct step_region){REGION_CHAIN});
        link = chain ? &chain->in_block : last;
    }
}

void find_chains(struct arrangement *a)
{
    struct list *middle = &a->stages[STAGE_MIDDLE], *exit = &a->stages[STAGE_EXIT];
    struct tally of_exit = {0};
    chain_loops(a, middle);
    bool takes_exit = !list_is_empty(exit);
    LIST_EACH (link, exit)
        takes_exit = takes_exit && admit(a->program, item_at(link), &of_exit);

    for (struct list *last = middle->previous; last != middle; takes_exit = false) {
        struct tally tally = takes_exit ? of_exit : (struct tally){0};
        struct list *before = last;
        for (struct tally more = tally;
             before != middle && admit(a->program, item_at(before), &more); tally = more)
            before = before->previous;
        if (tally.layers > 0 && tally.launches > 1) {
            while (takes_exit && !list_is_empty(exit)) {
                item_move(item_at(exit->next), middle, middle);
                last = middle->previous;
            }
            items_group(a, item_at(before->next), item_at(last),
                        (struct step_region){REGION_CHAIN});
        }
        last = before == last ? last->previous : before;
    }
}
