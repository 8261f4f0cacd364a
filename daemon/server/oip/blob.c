#include "server/oip/blob.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"

gpud_status blob_reserve(struct blob *blob, size_t more, gpud_error *err)
{
    if (more > blob->limit_bytes - blob->bytes)
        return error_set(err, GPUD_NO_MEMORY, "over the limit of %s",
                         bytes_label(blob->limit_bytes).chars);
    size_t needed = blob->bytes + more;
    if (blob->data && needed <= blob->capacity)
        return GPUD_OK;
    size_t capacity = min_size(max_size(needed, 2 * blob->capacity), blob->limit_bytes);
    gpud_status status = budget_take(blob->budget, blob->capacity, capacity, err);
    if (status != GPUD_OK)
        return status;
    char *data = realloc(blob->data, capacity + 1);
    if (!data) {
        budget_give(blob->budget, capacity - blob->capacity);
        return error_no_memory(err);
    }
    blob->data = data;
    blob->capacity = capacity;
    return GPUD_OK;
}

gpud_status blob_append(struct blob *blob, const void *data, size_t bytes, gpud_error *err)
{
    gpud_status status = blob_reserve(blob, bytes, err);
    if (status == GPUD_OK && bytes > 0) {
        memcpy(blob->data + blob->bytes, data, bytes);
        blob->bytes += bytes;
    }
    return status;
}

struct blob blob_move(struct blob *blob)
{
    struct blob moved = *blob;
    *blob = (struct blob){moved.budget, moved.limit_bytes};
    return moved;
}

void blob_free(struct blob *blob)
{
    struct blob freed = blob_move(blob);
    budget_give(freed.budget, freed.capacity);
    free(freed.data);
}
