#include "backend/cpu/walk.h"

#include "base/macros.h"

/* Adds a more significant digit, merged with the one before it if it only continues that. */
static void append(struct walk *walk, const struct walk_digit *digit)
{
    if (digit->size == 1)
        return;
    struct walk_digit *last = &walk->digits[walk->digit_count - 1];
    if (last->size == 1) {
        *last = *digit;
        return;
    }
    bool continues = true;
    for (int s = 0; s < walk->sum_count; s++)
        continues &= digit->strides[s] == last->strides[s] * last->size;
    if (continues)
        last->size *= digit->size;
    else
        walk->digits[walk->digit_count++] = *digit;
}

static void start_empty(struct walk *walk, int sum_count)
{
    walk->digit_count = 1;
    walk->sum_count = sum_count;
    walk->digits[0] = (struct walk_digit){.size = 1};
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
    for (int d = access->digits - 1; d >= 0; d--) {
        struct walk_digit digit = {access->sizes[d], {access->at.strides[d]}};
        for (int g = 0; g < access->guard_count; g++)
            digit.strides[1 + g] = access->guards[g].at.strides[d];
        append(walk, &digit);
    }
    append(walk, &(struct walk_digit){units, {unit_stride}});
}

bool walk_split(const struct walk *walk, int64_t row_length, struct walk *rows, struct walk *along)
{
    start_empty(rows, walk->sum_count);
    start_empty(along, walk->sum_count);
    for (int s = 0; s < walk->sum_count; s++) {
        rows->offsets[s] = walk->offsets[s];
        rows->limits[s] = walk->limits[s];
    }
    for (int d = 0; d < walk->digit_count; d++) {
        struct walk_digit low = walk->digits[d], high = low;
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
    for (int d = 0; d < walk->digit_count; d++) {
        const struct walk_digit *digit = &walk->digits[d];
        int64_t value = first;
        first = first < digit->size ? 0 : first / digit->size;
        cursor->digits[d] = value -= first * digit->size;
        for (int s = 0; s < walk->sum_count; s++)
            cursor->sums[s] += value * digit->strides[s];
    }
}

void walk_add_sums(const struct walk *walk, int64_t point, int64_t sums[MAX_SUMS])
{
    struct cursor cursor;
    cursor_start(&cursor, walk, point, 1);
    for (int s = 0; s < walk->sum_count; s++)
        sums[s] += cursor.sums[s];
}

/* Raises digit `d` by `amount`, at most to its size, and carries. */
static void advance(struct cursor *cursor, int d, int64_t amount)
{
    const struct walk *walk = cursor->walk;
    for (; d < walk->digit_count; d++, amount = 1) {
        const struct walk_digit *digit = &walk->digits[d];
        bool carries = cursor->digits[d] + amount == digit->size;
        if (carries)
            amount -= digit->size;
        cursor->digits[d] += amount;
        for (int s = 0; s < walk->sum_count; s++)
            cursor->sums[s] += amount * digit->strides[s];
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

/* How many whole runs of the lowest digit follow each other with no guard changing. */
static int64_t count_repeats(const struct cursor *cursor)
{
    const struct walk *walk = cursor->walk;
    const struct walk_digit *low = &walk->digits[0], *next = &walk->digits[1];
    int64_t repeats = min_i64(cursor->left / low->size, next->size - cursor->digits[1]);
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
    const struct walk_digit *low = &walk->digits[0];
    *block = (struct block){
        .index = cursor->sums[0],
        .count = min_i64(cursor->left, low->size - cursor->digits[0]),
        .stride = low->strides[0],
        .repeats = 1,
    };
    bool holds = true;
    for (int s = 1; s < walk->sum_count; s++)
        holds &= clip_to_guard(cursor->sums[s], low->strides[s], walk->limits[s], &block->count);

    if (block->count == low->size && walk->digit_count > 1) {
        block->repeats = count_repeats(cursor);
        block->repeat_stride = walk->digits[1].strides[0];
        advance(cursor, 1, block->repeats);
    } else {
        advance(cursor, 0, block->count);
    }
    cursor->left -= block->count * block->repeats;
    return holds;
}
