/* epilogues.c: finds the kernels that can run on a product's accumulator. */
#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

#define MAX_ITEMS_SEARCHED 64

/* The one access by which the kernel reads the buffer, or NULL. */
static const struct access *sole_access(const struct kernel *kernel, int buffer)
{
    const struct access *found = NULL;
    for (const struct instruction *in = kernel->instructions;
         in < kernel->instructions + kernel->instruction_count; in++) {
        if (!instruction_reads(in) || in->buffer != buffer)
            continue;
        if (in->kind == OP_GATHER || (found && !access_equal(found, in->access)))
            return NULL;
        found = in->access;
    }
    return found;
}

/* Stores that scatter a row's neighbours would cost more than the launch that is saved. */
static bool stores_along_rows(const struct kernel *kernel)
{
    for (int i = kernel_first_store(kernel); i < kernel->instruction_count; i++) {
        const struct access *access = kernel->instructions[i].access;
        if (access->at.strides[access->loop_dims - 1] != 1)
            return false;
    }
    return true;
}

/* Why the reader of a product's result cannot be its epilogue; or NULL, with the two made
 * neighbours. */
static const char *attach(struct arrangement *a, struct item *product, struct item *reader)
{
    int out = step_epilogue(&product->step)->out;
    struct kernel kernel = reader->step.kernel;
    const struct access *access = sole_access(&kernel, out);
    struct access inverse;

    if (kernel.row_length > 1)
        return "the next kernel reduces";
    if (!access || kernel.iterations != a->program->buffers[out].count)
        return "the next kernel does not read each element once";
    if (!access_is_identity_but_for_guards(access) &&
        (access->loop_dims > MAX_RANK || !access_invert(access, &inverse) ||
         !kernel_reorder(a, &kernel, &inverse) || !stores_along_rows(&kernel)))
        return "the next kernel reads in another order";
    if (!items_bring_together(product, reader))
        return "other steps must run in between";
    reader->step.kernel = kernel;
    return NULL;
}

/* The first kernel that reads the product's result, or NULL. */
static struct item *find_reader(const struct arrangement *a, struct item *product, int out)
{
    struct list *link = product->in_block.next;
    if (a->uses[out].readers == 1)
        link = &a->uses[out].reader->in_block;
    for (int i = 0;
         i < MAX_ITEMS_SEARCHED && link != product->block && item_at(link)->block == product->block;
         i++, link = link->next) {
        int ids[MAX_STEP_READS];
        for (int j = item_at(link)->step.kind == STEP_KERNEL ? step_reads(&item_at(link)->step, ids)
                                                             : 0;
             j-- > 0;) {
            if (ids[j] == out)
                return item_at(link);
        }
    }
    return NULL;
}

void find_epilogues(struct arrangement *a, struct list *block)
{
    /* Backwards, so that a kernel which reads two products goes to the later one. */
    for (struct list *link = block->previous; link != block;) {
        struct item *product = item_at(link);
        const struct epilogue *epilogue = step_epilogue(&product->step);
        struct item *reader = epilogue ? find_reader(a, product, epilogue->out) : NULL;
        link = link->previous;
        if (!reader)
            continue;
        const char *objection = attach(a, product, reader);
        if (objection)
            text_printf(&a->notes, "no epilogue for %s: %s\n",
                        product->step.nodes ? product->step.nodes : "a product", objection);
        else
            items_group(a, product, reader, (struct step_region){REGION_EPILOGUE});
    }
}
