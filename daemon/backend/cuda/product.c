#include "backend/cuda/product.h"

#include <inttypes.h>

#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cache.h"

static gpud_status tune(const struct preparation *p, struct product *product,
                        const struct stage *stage, int64_t units, const char *description,
                        gpud_error *err)
{
    size_t bytes = 0;
    int *cached = cache_read(p->gpu->cache_dir, product->key, &bytes);
    int way = bytes == sizeof way ? *cached : -1;
    free(cached);
    if (way >= 0 && way < product->library->ways && product->library->select(product->state, way))
        return GPUD_OK;

    way = find_best_way(p, product, stage, units, description);
    if (way < 0 || !product->library->select(product->state, way))
        return error_set(err, GPUD_UNSUPPORTED, "the GPU's libraries cannot run %s", description);
    cache_write(p->gpu->cache_dir, product->key, &way, sizeof way);
    return GPUD_OK;
}

/* Describes the product that a stage needs, and returns the executable's, if it has one. */
static struct product *find(const struct executable *e, const struct product_library *library,
                            const struct stage *stage, int64_t units, struct text *description,
                            struct digest *key)
{
    text_printf(description, "%" PRId64 " x ", units);
    library->describe(&e->plan->program, stage->steps, description);
    *key = (struct digest){0};
    digest_add(key, GPUD_VERSION, sizeof GPUD_VERSION);
    digest_add(key, e->gpu->backend.name, strlen(e->gpu->backend.name));
    digest_add_word(key, cublasLtGetVersion());
    digest_add_word(key, cudnnGetVersion());
    digest_add(key, description->chars, description->length);

    struct product *product = description->failed ? NULL : e->products;
    while (product && !digest_equal(product->key, *key))
        product = product->next;
    return product;
}

gpud_status product_prepare(const struct preparation *p, const struct product_library *library,
                            const struct stage *stage, int64_t units, gpud_error *err)
{
    struct executable *e = p->executable;
    struct text description = {0};
    struct digest key;
    gpud_status status = GPUD_OK;
    if (find(e, library, stage, units, &description, &key))
        goto done;
    struct product *product = description.failed ? NULL : malloc(sizeof *product);
    if (!product) {
        status = error_no_memory(err);
        goto done;
    }
    *product = (struct product){library, NULL, key, e->products};
    e->products = product;
    status = library->open(p->shop, &e->plan->program, stage, units, &product->state, err);
    if (status == GPUD_OK)
        status = tune(p, product, stage, units, description.chars, err);
done:
    text_free(&description);
    return status;
}

gpud_status product_enqueue(const struct product_library *library, const struct stage *stage,
                            const struct site *site, gpud_error *err)
{
    struct text description = {0};
    struct digest key;
    const struct product *product =
        find(site->executable, library, stage, site->bucket_units, &description, &key);
    text_free(&description);
    return product ? library->enqueue(product->state, stage, site, err) : error_no_memory(err);
}

void products_free(struct product *first)
{
    while (first) {
        struct product *next = first->next;
        if (first->state)
            first->library->close(first->state);
        free(first);
        first = next;
    }
}

void epilogue_describe(const struct program *program, const struct epilogue *then, struct text *out)
{
    text_printf(out, " %s%s%s%s",
                then->tf32 ? "tf32" : dtype_name(program->buffers[then->out].dtype),
                then->bias != NO_BUFFER ? " bias" : "", then->addend != NO_BUFFER ? " addend" : "",
                then->activation == MAP_RELU ? " relu" : "");
}
