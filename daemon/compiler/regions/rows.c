/* rows.c: finds the runs of dense layers and kernels that can take each row from the first
 * to the last without it leaving the chip. */
#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

/* What a few threads can hold of a row, and a block of the weights. */
#define MAX_ROW_BYTES 1024
#define MAX_WEIGHT_BYTES (200 * KIB)
#define MAX_BUFFERS 192

/* A wide run is worth a kernel if it has a layer with so many weights. */
#define LEAST_WIDE_LAYER 8192

struct run {
    const struct arrangement *a;
    bool is_wide;
    int64_t rows, packet;
    gpud_dtype dtype;
    size_t weight_bytes;
    int layers;
    int64_t largest_layer;
    bool is_joined; /* The newest step reads what the run has written. */

    /* After a layer that is too wide to hold: the buffer that only the next layer may take up. */
    bool is_streaming;
    int hidden;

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

static bool is_written(struct run *run, int id)
{
    const struct run_buffer *known = find_buffer(run, id);
    return known && known->is_written;
}

static bool fits_narrow_run(struct run *run, const struct matmul *m)
{
    run->weight_bytes += buffer_bytes(&run->a->program->buffers[m->right.buffer]);
    return (size_t)(m->n + m->k) * dtype_size(run->dtype) <= MAX_ROW_BYTES &&
           run->weight_bytes <= MAX_WEIGHT_BYTES;
}

static bool fits_wide_run(struct run *run, const struct matmul *m)
{
    const bool ends_pair = run->is_streaming;
    const bool has_operand = ends_pair ? m->left.buffer == run->hidden : m->k <= MAX_HELD_COLUMNS;
    run->is_streaming = m->n > MAX_HELD_COLUMNS;
    run->hidden = run->a->uses[m->epilogue.out].readers == 1 ? m->epilogue.out : NO_BUFFER;
    run->largest_layer = max_i64(run->largest_layer, m->n * m->k);
    return has_operand && ++run->layers <= MAX_WIDE_LAYERS &&
           !(run->is_streaming && (ends_pair || is_written(run, m->epilogue.addend)));
}

/* The epilogue of a layer that is too wide to hold. */
static bool fits_stream(struct run *run, const struct kernel *kernel, int sums)
{
    const int first_store = kernel_first_store(kernel),
              result = kernel->instructions[first_store].buffer;
    const bool is_hidden = run->hidden == sums && first_store + 1 == kernel->instruction_count &&
                           run->a->uses[result].readers == 1;
    run->hidden = is_hidden ? result : NO_BUFFER;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + first_store; in++) {
        if (instruction_reads(in) && in->buffer != sums && is_written(run, in->buffer))
            return false;
    }
    return true;
}

static bool admit_layer(struct run *run, const struct matmul *m)
{
    const struct buffer *buffers = run->a->program->buffers, *left = &buffers[m->left.buffer],
                        *right = &buffers[m->right.buffer];
    return m->batches == 1 && m->m == run->rows && left->dtype == run->dtype &&
           buffers[m->epilogue.out].dtype == run->dtype && left->storage == STORAGE_ARENA &&
           right->storage == STORAGE_WEIGHT && m->left.column_stride == 1 &&
           (m->n | m->k | m->left.offset | m->left.row_stride | left->count) % run->packet == 0 &&
           (run->is_wide ? fits_wide_run : fits_narrow_run)(run, m) &&
           admit_read(run, m->left.buffer, left->count == m->m * m->k) &&
           (m->epilogue.addend == NO_BUFFER || admit_read(run, m->epilogue.addend, true)) &&
           admit_write(run, m->epilogue.out, true);
}

static bool admit_kernel(struct run *run, const struct kernel *kernel)
{
    const int64_t columns = kernel->iterations / run->rows;
    bool fits = kernel->iterations % (run->rows * run->packet) == 0 &&
                (run->is_wide ? run->is_streaming || columns <= MAX_HELD_COLUMNS
                              : (size_t)columns * dtype_size(run->dtype) <= MAX_ROW_BYTES) &&
                (kernel->row_length == 1 || kernel->row_length == columns);
    for (const struct instruction *in = kernel->instructions;
         fits && in < kernel->instructions + kernel->instruction_count; in++) {
        const struct access *a = in->access;
        fits = !a || a->sizes[a->loop_dims - 1] % run->packet == 0;
        if (!fits || !(instruction_reads(in) || in->kind == OP_STORE))
            continue;
        const bool is_in_order = in->kind != OP_GATHER && access_is_identity_but_for_guards(a) &&
                                 run->a->program->buffers[in->buffer].count == kernel->iterations;
        fits = (in->kind == OP_STORE ? admit_write : admit_read)(run, in->buffer, is_in_order);
    }
    return fits;
}

static bool admit(struct run *run, struct item *item)
{
    const struct step *step = &item->step;
    if (step->kind == STEP_KERNEL)
        return !run->is_streaming && admit_kernel(run, &step->kernel);
    if (step->kind == STEP_MATMUL)
        return admit_layer(run, &step->matmul);
    if (step->kind != STEP_REGION || step->region.kind != REGION_EPILOGUE ||
        !admit(run, item_at(item->body.next)))
        return false;
    const struct kernel *after = &item_at(item->body.previous)->step.kernel;
    const int sums = item_at(item->body.next)->step.matmul.epilogue.out;
    const bool is_joined = run->is_joined,
               fits = (!run->is_streaming || fits_stream(run, after, sums)) &&
                      admit_kernel(run, after);
    run->is_joined = is_joined;
    return fits;
}

static bool admit_scatter(struct run *run, const struct scatter *s)
{
    const struct run_buffer *updates = find_buffer(run, s->updates);
    return s->op == MAP_ADD && s->outer == 1 && s->count == run->rows &&
           s->count > MAX_ORDERED_UPDATES && s->indices.column_stride == 0 &&
           run->a->program->buffers[s->out].dtype == GPUD_FLOAT32 && updates &&
           updates->is_in_order && !run->is_streaming && !find_buffer(run, s->out) &&
           !is_written(run, s->indices.buffer);
}

/* Is it a kernel that writes the buffer, and has nothing to do with the run? */
static bool only_prepares(struct run *run, const struct step *step, int buffer)
{
    int ids[MAX_STEP_BUFFERS];
    bool prepares = false;
    for (int i = step_writes(step, ids); i-- > 0;)
        prepares |= ids[i] == buffer;
    for (int i = step_buffers(step, ids); i-- > 0;)
        prepares &= !find_buffer(run, ids[i]);
    return prepares && step->kind == STEP_KERNEL;
}

/* Returns the scatter that ends the run, or else `last`. A kernel between the two that prepares
 * what the rows are added to moves to before the run. */
static struct item *take_scatter(struct run *run, struct item *first, struct item *last)
{
    struct list *next = last->in_block.next;
    struct list *link =
        next != last->block && item_at(next)->step.kind == STEP_KERNEL ? next->next : next;
    if (link == last->block || item_at(link)->step.kind != STEP_SCATTER)
        return last;
    const struct scatter *s = &item_at(link)->step.scatter;
    if (!admit_scatter(run, s) ||
        (link != next && !only_prepares(run, &item_at(next)->step, s->out)))
        return last;
    if (link != next)
        item_move(item_at(next), first->block, &first->in_block);
    return item_at(link);
}

/* The last item of the longest run that starts at `first`, or NULL. */
static struct item *find_last(struct run run, struct item *first)
{
    struct item *last = NULL;
    for (struct list *link = &first->in_block; link != first->block; link = link->next) {
        struct run longer = run;
        longer.is_joined = !last;
        if (!admit(&longer, item_at(link)) || !longer.is_joined)
            break;
        run = longer;
        last = item_at(link);
    }
    if (!last || (run.is_wide && run.largest_layer < LEAST_WIDE_LAYER))
        return NULL;
    last = take_scatter(&run, first, last);
    return last == first ? NULL : last;
}

static void find_runs(struct arrangement *a, struct list *block, bool are_wide)
{
    for (struct list *link = block->next; link != block; link = link->next) {
        struct item *first = item_at(link), *last = NULL;
        const bool has_epilogue =
            first->step.kind == STEP_REGION && first->step.region.kind == REGION_EPILOGUE;
        const struct step *layer = has_epilogue ? &item_at(first->body.next)->step : &first->step;
        if (layer->kind != STEP_MATMUL)
            continue;
        const gpud_dtype dtype = a->program->buffers[layer->matmul.left.buffer].dtype;
        if (are_wide ? !dtype_is_half(dtype) : dtype == GPUD_FLOAT64)
            continue;
        const struct run run = {a, are_wide, layer->matmul.m, 16 / (int64_t)dtype_size(dtype),
                                dtype};
        /* It may start with the kernel that makes the layer's operand. */
        if (link->previous != block && item_at(link->previous)->step.kind == STEP_KERNEL)
            last = find_last(run, item_at(link->previous));
        if (last)
            first = item_at(link->previous);
        else
            last = find_last(run, first);
        const struct step_region marks = {are_wide ? REGION_WIDE_ROWS : REGION_ROWS,
                                          .rows = run.rows};
        struct item *region = last ? items_group(a, first, last, marks) : NULL;
        if (region && are_wide)
            find_runs(a, &region->body, false);
        if (region)
            link = &region->in_block;
    }
}

void find_rows(struct arrangement *a, struct list *block)
{
    if (a->target->wide_rows > 0)
        find_runs(a, block, true);
    find_runs(a, block, false);
}
