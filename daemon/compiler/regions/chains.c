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
static bool admit(const struct program *program, struct item *item, bool in_loop,
                  struct tally *tally)
{
    const struct step *step = &item->step;
    const int launches = tally->launches;
    bool fits = ++tally->steps <= MAX_CHAIN_STEPS;
    LIST_EACH (link, &item->body)
        fits = fits && admit(program, item_at(link), in_loop || step->kind == STEP_LOOP, tally);
    tally->launches = launches + (step->kind == STEP_LOOP ? MAX_CHAIN_STEPS : 1);
    tally->layers += step->kind == STEP_MATMUL || step->kind == STEP_LOOP;
    switch (step->kind) {
    case STEP_KERNEL:
        return fits && step->kernel.iterations <= MAX_KERNEL_ITERATIONS;
    case STEP_MATMUL:
        return fits && is_dense_layer(program, &step->matmul);
    case STEP_LOOP:
        return fits && !in_loop && step->loop.active == NO_BUFFER;
    default:
        return fits && step->kind == STEP_REGION && step->region.kind == REGION_EPILOGUE;
    }
}

void find_chains(struct arrangement *a)
{
    struct list *middle = &a->stages[STAGE_MIDDLE], *exit = &a->stages[STAGE_EXIT];
    struct tally of_exit = {0};
    bool takes_exit = !list_is_empty(exit);
    LIST_EACH (link, exit)
        takes_exit = takes_exit && admit(a->program, item_at(link), false, &of_exit);

    for (struct list *last = middle->previous; last != middle; takes_exit = false) {
        struct tally tally = takes_exit ? of_exit : (struct tally){0};
        struct list *before = last;
        for (struct tally more = tally;
             before != middle && admit(a->program, item_at(before), false, &more); tally = more)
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
