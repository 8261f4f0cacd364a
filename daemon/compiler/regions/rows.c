/* rows.c: finds the runs of narrow dense layers and kernels that can take each row from the first
 * to the last without it leaving the chip. */
#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

/* What a few threads can hold of a row, and a block of the weights. */
#define MAX_ROW_BYTES 1024
#define MAX_WEIGHT_BYTES (200 * KIB)
#define MAX_BUFFERS 192

struct run {
    const struct program *program;
    int64_t rows, packet;
    gpud_dtype dtype;
    size_t weight_bytes;
    bool is_joined; /* The newest step reads what the run has written. */

    int buffer_count;
    struct run_buffer {
        int id;
        bool is_written, is_in_order; /* The latter if it was written whole, row by row. */
    } buffers[MAX_BUFFERS];
};

static struct run_buffer *find_buffer(struct run *run, int id)
{
    for (int i = 0; i < run->buffer_count; i++) {
        if (run->buffers[i].id == id)
            return &run->buffers[i];
    }
    return NULL;
}

static bool add_buffer(struct run *run, struct run_buffer buffer)
{
    if (run->buffer_count == MAX_BUFFERS)
        return false;
    run->buffers[run->buffer_count++] = buffer;
    return true;
}

static bool admit_read(struct run *run, int id, bool is_in_order)
{
    const struct run_buffer *known = find_buffer(run, id);
    if (!known)
        return add_buffer(run, (struct run_buffer){id});
    run->is_joined |= known->is_written;
    return !known->is_written || (known->is_in_order && is_in_order);
}

static bool admit_write(struct run *run, int id, bool is_in_order)
{
    return !find_buffer(run, id) && add_buffer(run, (struct run_buffer){id, true, is_in_order});
}

static bool admit_layer(struct run *run, const struct matmul *m)
{
    const struct buffer *buffers = run->program->buffers, *left = &buffers[m->left.buffer],
                        *right = &buffers[m->right.buffer];
    run->weight_bytes += buffer_bytes(right);
    return m->batches == 1 && m->m == run->rows && left->dtype == run->dtype &&
           buffers[m->epilogue.out].dtype == run->dtype && left->storage == STORAGE_ARENA &&
           right->storage == STORAGE_WEIGHT && m->left.column_stride == 1 &&
           (m->n | m->k | m->left.offset | m->left.row_stride | left->count) % run->packet == 0 &&
           (size_t)(m->n + m->k) * dtype_size(run->dtype) <= MAX_ROW_BYTES &&
           run->weight_bytes <= MAX_WEIGHT_BYTES &&
           admit_read(run, m->left.buffer, left->count == m->m * m->k) &&
           (m->epilogue.addend == NO_BUFFER || admit_read(run, m->epilogue.addend, true)) &&
           admit_write(run, m->epilogue.out, true);
}

static bool admit_kernel(struct run *run, const struct kernel *kernel)
{
    const int64_t columns = kernel->iterations / run->rows;
    bool fits = kernel->iterations % (run->rows * run->packet) == 0 &&
                (size_t)columns * dtype_size(run->dtype) <= MAX_ROW_BYTES &&
                (kernel->row_length == 1 || kernel->row_length == columns);
    for (const struct instruction *in = kernel->instructions;
         fits && in < kernel->instructions + kernel->instruction_count; in++) {
        const struct access *a = in->access;
        fits = !a || a->sizes[a->loop_dims - 1] % run->packet == 0;
        if (!fits || !(instruction_reads(in) || in->kind == OP_STORE))
            continue;
        const bool is_in_order = in->kind != OP_GATHER && access_is_identity_but_for_guards(a) &&
                                 run->program->buffers[in->buffer].count == kernel->iterations;
        fits = (in->kind == OP_STORE ? admit_write : admit_read)(run, in->buffer, is_in_order);
    }
    return fits;
}

static bool admit(struct run *run, struct item *item)
{
    const struct step *step = &item->step;
    if (step->kind == STEP_KERNEL)
        return admit_kernel(run, &step->kernel);
    if (step->kind == STEP_MATMUL)
        return admit_layer(run, &step->matmul);
    if (step->kind != STEP_REGION || step->region.kind != REGION_EPILOGUE ||
        !admit(run, item_at(item->body.next)))
        return false;
    const bool is_joined = run->is_joined, fits = admit(run, item_at(item->body.previous));
    run->is_joined = is_joined;
    return fits;
}

/* The last item of the longest run that starts at `first`, or NULL. */
static struct item *find_last(struct run run, struct item *first)
{
    struct item *last = NULL;
    for (struct list *link = &first->in_block; link != first->block; link = link->next) {
        run.is_joined = !last;
        if (!admit(&run, item_at(link)) || !run.is_joined)
            break;
        last = item_at(link);
    }
    return last == first ? NULL : last;
}

void find_rows(struct arrangement *a, struct list *block)
{
    for (struct list *link = block->next; link != block; link = link->next) {
        struct item *first = item_at(link), *last = NULL;
        const bool has_epilogue =
            first->step.kind == STEP_REGION && first->step.region.kind == REGION_EPILOGUE;
        const struct step *layer = has_epilogue ? &item_at(first->body.next)->step : &first->step;
        if (layer->kind != STEP_MATMUL)
            continue;
        const gpud_dtype dtype = a->program->buffers[layer->matmul.left.buffer].dtype;
        if (dtype == GPUD_FLOAT64)
            continue;
        const struct run run = {a->program, layer->matmul.m, 16 / (int64_t)dtype_size(dtype),
                                dtype};
        /* It may start with the kernel that makes the layer's operand. */
        if (link->previous != block && item_at(link->previous)->step.kind == STEP_KERNEL)
            last = find_last(run, item_at(link->previous));
        if (last)
            first = item_at(link->previous);
        else
            last = find_last(run, first);
        struct item *region =
            last ? items_group(a, first, last, (struct step_region){REGION_ROWS, .rows = run.rows})
                 : NULL;
        if (region)
            link = &region->in_block;
    }
}
