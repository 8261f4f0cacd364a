/* The steps that go along an axis in order: scatter, sort and scan. */
#include <math.h>
#include <string.h>

#include "backend/cpu/registers.h"
#include "backend/cpu/steps.h"

#define SIGN_BIT (UINT64_C(1) << 63)

union element {
    float f32;
    double f64;
    int64_t i64;
};

static void update(enum map_op op, gpud_dtype dtype, void *out, int64_t to,
                   gpud_dtype updates_dtype, const void *updates, int64_t from)
{
    union element old, given;
    registers_load(updates_dtype, updates, dense_block(from, 1), &given);
    if (op != MAP_NONE) {
        registers_load(dtype, out, dense_block(to, 1), &old);
        registers_map(op, dtype, (const void *[3]){&old, &given}, 1, &given);
    }
    registers_store(dtype, out, dense_block(to, 1), &given);
}

static void scatter_unit(const struct scatter *s, const struct batch_memory *memory, int64_t unit)
{
    const gpud_dtype dtype = memory->buffers[s->out].dtype;
    void *out = batch_address(memory, s->out, unit);
    const void *updates = batch_address(memory, s->updates, unit);
    const int64_t *indices =
        (const int64_t *)batch_address(memory, s->indices.buffer, unit) + s->indices.offset;
    int64_t from = 0;
    for (int64_t line = 0; line < s->outer * s->count; line++) {
        const int64_t first = line / s->count * s->size;
        for (int64_t i = 0; i < s->inner; i++, from++) {
            int64_t index =
                indices[line / s->count * s->indices.batch_stride +
                        line % s->count * s->indices.row_stride + i * s->indices.column_stride];
            index += index < 0 ? s->size : 0;
            if (index >= 0 && index < s->size)
                update(s->op, dtype, out, (first + index) * s->inner + i,
                       memory->buffers[s->updates].dtype, updates, from);
            else if (s->fault != 0)
                memory->launch->faults[unit] = s->fault;
        }
    }
}

void run_scatter(const struct scatter *scatter, const struct batch_memory *memory)
{
    for (int64_t unit = 0; unit < memory->launch->units; unit++)
        scatter_unit(scatter, memory, unit);
}

struct entry {
    uint64_t key;
    int64_t index;
};

/* A number whose unsigned order is the elements' order. */
static uint64_t sort_key(gpud_dtype dtype, const void *array, size_t index)
{
    if (!dtype_is_float(dtype))
        return (uint64_t)element_get_int(dtype, array, index) ^
               (dtype == GPUD_UINT64 ? 0 : SIGN_BIT);
    union element x = {.f64 = element_get_float(dtype, array, index)};
    if (isnan(x.f64))
        return UINT64_MAX;
    return x.f64 < 0 ? ~(uint64_t)x.i64 : (uint64_t)x.i64 | SIGN_BIT; /* Both zeros are equal. */
}

/* A stable merge sort; qsort() would allocate. Returns the array that holds the result. */
static const struct entry *sort(struct entry *from, struct entry *to, int64_t count)
{
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t first = 0; first < count; first += 2 * width) {
            const int64_t middle = min_i64(first + width, count);
            const int64_t end = min_i64(middle + width, count);
            for (int64_t i = first, a = first, b = middle; i < end; i++)
                to[i] = from[a < middle && (b == end || from[a].key <= from[b].key) ? a++ : b++];
        }
        struct entry *merged = to;
        to = from;
        from = merged;
    }
    return from;
}

size_t sort_scratch_bytes(const struct lines *lines)
{
    return 2 * (size_t)lines->length * sizeof(struct entry);
}

void run_sort(const struct lines *lines, const struct batch_memory *memory)
{
    const gpud_dtype dtype = memory->buffers[lines->in].dtype;
    const int64_t length = lines->length;
    struct entry *entries = memory->scratch;
    for (int64_t unit = 0; unit < memory->launch->units; unit++) {
        const void *in = batch_address(memory, lines->in, unit);
        int64_t *out = (int64_t *)batch_address(memory, lines->out, unit);
        for (int64_t first = 0; first < lines->lines * length; first += length) {
            for (int64_t i = 0; i < length; i++) {
                uint64_t key = sort_key(dtype, in, (size_t)(first + i));
                entries[i] = (struct entry){lines->descending ? ~key : key, i};
            }
            const struct entry *sorted = sort(entries, entries + length, length);
            for (int64_t i = 0; i < length; i++)
                out[first + i] = sorted[i].index;
        }
    }
}

static void scan_line(gpud_dtype dtype, const void *in, void *out, size_t first, size_t end)
{
    if (dtype_is_float(dtype)) {
        double sum = 0;
        for (size_t i = first; i < end; i++) {
            sum += element_get_float(dtype, in, i);
            element_set_float(dtype, out, i, sum);
        }
    } else {
        uint64_t sum = 0;
        for (size_t i = first; i < end; i++) {
            sum += (uint64_t)element_get_int(dtype, in, i);
            element_set_int(dtype, out, i, (int64_t)sum);
        }
    }
}

void run_scan(const struct lines *lines, const struct batch_memory *memory)
{
    const size_t length = (size_t)lines->length;
    for (int64_t unit = 0; unit < memory->launch->units; unit++)
        for (size_t line = 0; line < (size_t)lines->lines; line++)
            scan_line(memory->buffers[lines->in].dtype, batch_address(memory, lines->in, unit),
                      batch_address(memory, lines->out, unit), line * length, (line + 1) * length);
}
