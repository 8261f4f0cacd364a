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
    int *cached = cache_read(p->gpu->cache, product->shared.key, &bytes);
    int algorithm = bytes == sizeof algorithm ? *cached : -1;
    free(cached);
    if (algorithm >= 0 && algorithm < product->library->algorithms &&
        product->library->select(product->state, algorithm))
        return GPUD_OK;

    algorithm = find_best_algorithm(p, product, stage, units, description);
    if (algorithm < 0 || !product->library->select(product->state, algorithm))
        return error_set(err, GPUD_UNSUPPORTED, "the GPU's libraries cannot run %s", description);
    cache_write(p->gpu->cache, product->shared.key, &algorithm, sizeof algorithm);
    return GPUD_OK;
}

/* Describes the product that a stage needs, and returns the executable's, if it has one. */
static struct product *find(const struct executable *e, const struct product_library *library,
                            const struct stage *stage, int64_t units, struct text *description,
                            struct digest *key)
{
    text_printf(description, "%" PRId64 " x ", units);
    library->describe(&e->plan->program, stage, description);
    *key = (struct digest){0};
    digest_add(key, GPUD_VERSION, sizeof GPUD_VERSION);
    digest_add(key, e->gpu->backend.name, strlen(e->gpu->backend.name));
    digest_add_word(key, cublasLtGetVersion());
    digest_add_word(key, cudnnGetVersion());
    digest_add(key, description->chars, description->length);

    /* The newest are of the bucket at hand. */
    for (size_t i = e->product_count; i-- > 0 && !description->failed;) {
        if (digest_equal(e->products[i]->shared.key, *key))
            return e->products[i];
    }
    return NULL;
}

static void free_product(struct shared_cache_item *item)
{
    struct product *product = CONTAINER_OF(item, struct product, shared);
    if (product->state)
        product->library->close(product->state);
    pthread_mutex_destroy(&product->lock);
    free(product);
}

/* Even on failure, `*out` is NULL or must be dropped. */
static gpud_status make(const struct preparation *p, const struct product_library *library,
                        const struct stage *stage, int64_t units, const char *description,
                        struct digest key, struct product **out, gpud_error *err)
{
    struct product *product = *out = malloc(sizeof *product);
    if (!product)
        return error_no_memory(err);
    *product = (struct product){{key, 1, free_product}, library, .lock = PTHREAD_MUTEX_INITIALIZER};
    gpud_status status = library->open(p->libraries, &p->executable->plan->program, stage, units,
                                       &product->state, err);
    if (status == GPUD_OK)
        status = tune(p, product, stage, units, description, err);
    if (status == GPUD_OK)
        shared_cache_offer(&p->gpu->products, &product->shared);
    return status;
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
    struct product **products =
        region_grow(&e->schedule.memory, (void *)e->products, e->product_count, sizeof(void *));
    if (!products || description.failed) {
        status = error_no_memory(err);
        goto done;
    }
    e->products = products;
    struct shared_cache_item *found = shared_cache_take(&p->gpu->products, key);
    struct product *product = found ? CONTAINER_OF(found, struct product, shared) : NULL;
    if (!product)
        status = make(p, library, stage, units, description.chars, key, &product, err);
    if (product)
        products[e->product_count++] = product;
done:
    text_free(&description);
    return status;
}

gpud_status product_enqueue(const struct product_library *library, const struct stage *stage,
                            const struct launch_context *context, gpud_error *err)
{
    struct text description = {0};
    struct digest key;
    struct product *product =
        find(context->executable, library, stage, context->bucket_units, &description, &key);
    text_free(&description);
    if (!product)
        return error_no_memory(err);
    pthread_mutex_lock(&product->lock);
    gpud_status status = library->enqueue(product->state, stage, context, err);
    pthread_mutex_unlock(&product->lock);
    return status;
}

void products_drop(struct gpu *gpu, struct executable *e)
{
    while (e->product_count > 0)
        shared_cache_drop(&gpu->products, &e->products[--e->product_count]->shared);
}

void epilogue_describe(const struct program *program, const struct epilogue *epilogue,
                       struct text *out)
{
    text_printf(out, " %s%s%s%s",
                epilogue->tf32 ? "tf32" : dtype_name(program->buffers[epilogue->out].dtype),
                epilogue->bias != NO_BUFFER ? " bias" : "",
                epilogue->addend != NO_BUFFER ? " addend" : "",
                epilogue->activation == MAP_RELU ? " relu" : "");
}
