#include "cli/files/spool.h"

#include <stdlib.h>
#include <string.h>

gpud_status spools_add(struct spools *list, const char *name, struct spool **added, gpud_error *err)
{
    struct spool spool = {.name = name ? region_strdup(&list->memory, name) : NULL};
    struct spool *items = region_grow(&list->memory, list->items, list->count, sizeof *items);
    if ((name && !spool.name) || !items)
        return error_no_memory(err);
    list->items = items;
    *added = &items[list->count++];
    **added = spool;
    return GPUD_OK;
}

void spools_free(struct spools *list)
{
    for (size_t i = 0; i < list->count; i++)
        store_close(&list->items[i].store);
    region_free(&list->memory);
    *list = (struct spools){0};
}

/* ---- Writing ---- */

/* Turns the int64 elements from `offset` on into float64 ones. */
static gpud_status make_floats(struct store *store, size_t offset, gpud_error *err)
{
    int64_t block[4096] = {0};
    gpud_status status = GPUD_OK;
    for (; status == GPUD_OK && offset < store->bytes; offset += sizeof block) {
        size_t bytes = min_size(sizeof block, store->bytes - offset);
        status = store_read(store, offset, block, bytes, err);
        for (size_t i = 0; i < bytes / sizeof *block; i++)
            element_set_float(GPUD_FLOAT64, block, i, element_get_float(GPUD_INT64, block, i));
        if (status == GPUD_OK)
            status = store_write(store, offset, block, bytes, err);
    }
    return status;
}

static gpud_status add_rows(struct spool *spool, const gpud_tensor *tensor, gpud_error *err)
{
    struct shape added = tensor_shape(tensor), expected = spool->shape;
    expected.dims[0] = added.dims[0];
    if (added.rank == 0 || !shape_equal(&added, &expected))
        return error_set(err, GPUD_INVALID, "rows of the shape %s follow rows of the shape %s",
                         shape_label(&added).chars, shape_label(&spool->shape).chars);
    gpud_status status = GPUD_OK;
    if (spool->dtype == GPUD_INT64 && tensor->dtype == GPUD_FLOAT64) {
        spool->dtype = GPUD_FLOAT64;
        status = make_floats(&spool->store, 0, err);
    }
    size_t end = spool->store.bytes;
    if (status == GPUD_OK)
        status = store_write(&spool->store, end, tensor->data, tensor->bytes, err);
    if (status == GPUD_OK && spool->dtype != tensor->dtype)
        status = make_floats(&spool->store, end, err);
    spool->shape.dims[0] += added.dims[0];
    return status;
}

static gpud_status add_first(struct spools *list, const gpud_tensor *tensor, gpud_error *err)
{
    struct spool *spool;
    gpud_status status = spools_add(list, tensor->name, &spool, err);
    if (status != GPUD_OK)
        return status;
    spool->dtype = tensor->dtype;
    spool->shape = tensor_shape(tensor);
    return store_write(&spool->store, 0, tensor->data, tensor->bytes, err);
}

static struct spool *find(const struct spools *list, const char *name)
{
    for (struct spool *spool = list->items; spool < list->items + list->count; spool++) {
        if (name && spool->name ? strcmp(name, spool->name) == 0 : name == spool->name)
            return spool;
    }
    return NULL;
}

gpud_status spools_extend(struct spools *list, const gpud_tensor *tensors, size_t count,
                          gpud_error *err)
{
    bool first = list->count == 0;
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        struct spool *spool = first || count != list->count ? NULL : find(list, tensors[i].name);
        if (first)
            status = add_first(list, &tensors[i], err);
        else if (spool)
            status = add_rows(spool, &tensors[i], err);
        else
            status = error_set(err, GPUD_INVALID, "the records do not have the first one's names");
    }
    return status;
}

/* ---- Reading ---- */

static void copy_from_column_major(gpud_tensor *tensor, const char *data)
{
    struct shape shape = tensor_shape(tensor);
    size_t count = tensor_count(tensor), width = dtype_size(tensor->dtype);
    for (size_t from = 0; from < count; from++) {
        size_t to = 0, rest = from;
        for (int axis = 0; axis < shape.rank; axis++) {
            size_t size = (size_t)shape.dims[axis];
            to = to * size + rest % size;
            rest /= size;
        }
        memcpy((char *)tensor->data + to * width, data + from * width, width);
    }
}

static void swap_bytes(gpud_tensor *tensor)
{
    size_t width = dtype_size(tensor->dtype);
    for (size_t offset = 0; offset < tensor->bytes; offset += width) {
        char *low = (char *)tensor->data + offset, *high = low + width - 1;
        for (; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
}

/* In column-major order, the wanted rows are one run of each column. */
static gpud_status read_columns(const struct spool *spool, size_t first_row, gpud_tensor *tensor,
                                gpud_error *err)
{
    size_t width = dtype_size(spool->dtype), column_bytes = (size_t)spool->shape.dims[0] * width;
    size_t run_bytes = (size_t)tensor->shape[0] * width;
    run_bytes = run_bytes == column_bytes ? tensor->bytes : run_bytes;
    char *data = malloc(tensor->bytes);
    gpud_status status = data ? GPUD_OK : error_no_memory(err);
    for (size_t run = 0; status == GPUD_OK && run * run_bytes < tensor->bytes; run++)
        status = store_read(&spool->store, spool->offset + run * column_bytes + first_row * width,
                            data + run * run_bytes, run_bytes, err);
    if (status == GPUD_OK)
        copy_from_column_major(tensor, data);
    free(data);
    return status;
}

gpud_status spool_read(const struct spool *spool, struct rows rows, struct tensors *list,
                       gpud_error *err)
{
    struct shape shape = spool->shape;
    if (rows.count >= 0)
        shape.dims[0] = rows.count;
    gpud_tensor *tensor;
    gpud_status status = tensors_add(list, spool->name, spool->dtype, &shape, &tensor, err);
    if (status != GPUD_OK || tensor->bytes == 0)
        return status;
    size_t skipped_bytes =
        rows.count > 0 ? tensor->bytes / (size_t)rows.count * (size_t)rows.first : 0;
    if (spool->column_major && shape.rank > 1)
        status = read_columns(spool, (size_t)rows.first, tensor, err);
    else
        status = store_read(&spool->store, spool->offset + skipped_bytes, tensor->data,
                            tensor->bytes, err);
    if (spool->big_endian)
        swap_bytes(tensor);
    return status;
}
