#include "backend/cpu/walk.h"

#include "common/macros.h"

/* Adds a more significant loop dimension, merged with the one before it if it only
 * continues that. */
static void append(struct walk *walk, const struct walk_dim *dim)
{
    if (dim->size == 1)
        return;
    struct walk_dim *last = &walk->loop_dims[walk->dim_count - 1];
    if (last->size == 1) {
        *last = *dim;
        return;
    }
    bool continues = true;
    for (int s = 0; s < walk->sum_count; s++)
        continues &= dim->strides[s] == last->strides[s] * last->size;
    if (continues)
        last->size *= dim->size;
    else
        walk->loop_dims[walk->dim_count++] = *dim;
}

static void start_empty(struct walk *walk, int sum_count)
{
    walk->dim_count = 1;
    walk->sum_count = sum_count;
    walk->loop_dims[0] = (struct walk_dim){.size = 1};
    for (int s = 0; s < MAX_SUMS; s++)
        walk->offsets[s] = walk->limits[s] = 0;
}

void walk_init(struct walk *walk, const struct access *access, int64_t units, int64_t unit_stride)
{
    start_empty(walk, 1 + access->guard_count);
    walk->offsets[0] = access->at.offset;
    for (int g = 0; g < access->guard_count; g++) {
        walk->offsets[1 + g] = access->guards[g].at.offset;
        walk->limits[1 + g] = access->guards[g].limit;
    }
    for (int d = access->loop_dims - 1; d >= 0; d--) {
        struct walk_dim dim = {access->sizes[d], {access->at.strides[d]}};
        for (int g = 0; g < access->guard_count; g++)
            dim.strides[1 + g] = access->guards[g].at.strides[d];
        append(walk, &dim);
    }
    append(walk, &(struct walk_dim){units, {unit_stride}});
}

bool walk_split(const struct walk *walk, int64_t row_length, struct walk *rows, struct walk *along)
{
    start_empty(rows, walk->sum_count);
    start_empty(along, walk->sum_count);
    for (int s = 0; s < walk->sum_count; s++) {
        rows->offsets[s] = walk->offsets[s];
        rows->limits[s] = walk->limits[s];
    }
    for (int d = 0; d < walk->dim_count; d++) {
        struct walk_dim low = walk->loop_dims[d], high = low;
        low.size = min_i64(low.size, row_length);
        if (row_length % low.size != 0 || high.size % low.size != 0)
            return false;
        row_length /= low.size;
        high.size /= low.size;
        for (int s = 0; s < walk->sum_count; s++)
            high.strides[s] *= low.size;
        append(along, &low);
        append(rows, &high);
    }
    return true;
}

void cursor_start(struct cursor *cursor, const struct walk *walk, int64_t first, int64_t count)
{
    cursor->walk = walk;
    cursor->left = count;
    for (int s = 0; s < MAX_SUMS; s++)
        cursor->sums[s] = walk->offsets[s];
    for (int d = 0; d < walk->dim_count; d++) {
        const struct walk_dim *dim = &walk->loop_dims[d];
        int64_t value = first;
        first = first < dim->size ? 0 : first / dim->size;
        cursor->dims[d] = value -= first * dim->size;
        for (int s = 0; s < walk->sum_count; s++)
            cursor->sums[s] += value * dim->strides[s];
    }
}

void walk_add_sums(const struct walk *walk, int64_t iteration, int64_t sums[MAX_SUMS])
{
    struct cursor cursor;
    cursor_start(&cursor, walk, iteration, 1);
    for (int s = 0; s < walk->sum_count; s++)
        sums[s] += cursor.sums[s];
}

/* Raises loop dimension `d` by `amount`, at most to its size, and carries. */
static void advance(struct cursor *cursor, int d, int64_t amount)
{
    const struct walk *walk = cursor->walk;
    for (; d < walk->dim_count; d++, amount = 1) {
        const struct walk_dim *dim = &walk->loop_dims[d];
        bool carries = cursor->dims[d] + amount == dim->size;
        if (carries)
            amount -= dim->size;
        cursor->dims[d] += amount;
        for (int s = 0; s < walk->sum_count; s++)
            cursor->sums[s] += amount * dim->strides[s];
        if (!carries)
            return;
    }
}

/* Shortens `*count` to the steps for which a guard stays as it is, and returns whether it holds. */
static bool clip_to_guard(int64_t at, int64_t stride, int64_t limit, int64_t *count)
{
    if (stride < 0) {
        at = limit - 1 - at;
        stride = -stride;
    }
    int64_t edge = at < 0 ? 0 : limit;
    if (at < limit && at + (*count - 1) * stride >= edge)
        *count = ceil_div(edge - at, stride);
    return at >= 0 && at < limit;
}

/* How many whole runs of the lowest loop dimension follow each other with no guard changing. */
static int64_t count_repeats(const struct cursor *cursor)
{
    const struct walk *walk = cursor->walk;
    const struct walk_dim *low = &walk->loop_dims[0], *next = &walk->loop_dims[1];
    int64_t repeats = min_i64(cursor->left / low->size, next->size - cursor->dims[1]);
    for (int s = 1; s < walk->sum_count; s++) {
        if (low->strides[s] != 0 && next->strides[s] != 0)
            return 1;
        clip_to_guard(cursor->sums[s], next->strides[s], walk->limits[s], &repeats);
    }
    return repeats;
}

bool cursor_next(struct cursor *cursor, struct block *block)
{
    const struct walk *walk = cursor->walk;
    const struct walk_dim *low = &walk->loop_dims[0];
    *block = (struct block){
        .index = cursor->sums[0],
        .count = min_i64(cursor->left, low->size - cursor->dims[0]),
        .stride = low->strides[0],
        .repeats = 1,
    };
    bool holds = true;
    for (int s = 1; s < walk->sum_count; s++)
        holds &= clip_to_guard(cursor->sums[s], low->strides[s], walk->limits[s], &block->count);

    if (block->count == low->size && walk->dim_count > 1) {
        block->repeats = count_repeats(cursor);
        block->repeat_stride = walk->loop_dims[1].strides[0];
        advance(cursor, 1, block->repeats);
    } else {
        advance(cursor, 0, block->count);
    }
    cursor->left -= block->count * block->repeats;
    return holds;
}
