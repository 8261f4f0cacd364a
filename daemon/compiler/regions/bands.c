/* bands.c: finds an attention's constant masks that only depend on whether a key lies within some
 * distance of its query, as causal and sliding ones do. They become index arithmetic, and the keys
 * that they hide need not be visited. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "compiler/fold.h"
#include "compiler/indexing.h"
#include "compiler/regions/arrange.h"

#define MAX_MASK_ELEMENTS (1 << 24)
#define MAX_DEPTH 8

/* A load becomes a guard, two literals and a choice. */
#define ADDED_INSTRUCTIONS 3

/* A key whose score is this low has no weight beside one that is not masked. */
#define HIDDEN_SCORE (-1e8)

struct mask {
    struct band band;
    uint64_t inside, outside;
};

static uint64_t mask_at(const struct view *view, const char *data, size_t bytes, int64_t head,
                        int64_t query, int64_t key)
{
    uint64_t bits = 0;
    memcpy(&bits,
           data + (size_t)(view->offset + head * view->strides[0] + query * view->strides[1] +
                           key * view->strides[2]) *
                      bytes,
           bytes);
    return bits;
}

/* The first query's own key tells what is inside, and the first row and column how far
 * that goes. */
static bool is_band(const struct view *view, const char *data, size_t bytes, struct mask *m)
{
    const int64_t heads = view->strides[0] ? view->shape.dims[0] : 1, queries = view->shape.dims[1],
                  keys = view->shape.dims[2], own = max_i64(keys - queries, 0);
    *m = (struct mask){{own, own}, mask_at(view, data, bytes, 0, 0, own)};
    while (m->band.last + 1 < keys &&
           mask_at(view, data, bytes, 0, 0, m->band.last + 1) == m->inside)
        m->band.last++;
    while (m->band.first > 1 - queries &&
           mask_at(view, data, bytes, 0, max_i64(1 - m->band.first, 0),
                   max_i64(m->band.first - 1, 0)) == m->inside)
        m->band.first--;
    m->outside = m->band.last + 1 < keys ? mask_at(view, data, bytes, 0, 0, keys - 1)
                                         : mask_at(view, data, bytes, 0, queries - 1, 0);
    for (int64_t row = 0; row < heads * queries; row++) {
        for (int64_t key = 0, query = row % queries; key < keys; key++) {
            const bool is_inside = key - query >= m->band.first && key - query <= m->band.last;
            if (mask_at(view, data, bytes, row / queries, query, key) !=
                (is_inside ? m->inside : m->outside))
                return false;
        }
    }
    return true;
}

static bool loads_band(struct arrangement *a, const struct attention *attention,
                       const struct instruction *in, struct mask *m)
{
    struct view view = {SHAPE(attention->heads, attention->queries, attention->keys)};
    const struct buffer *buffer = in->kind == OP_LOAD ? &a->program->buffers[in->buffer] : NULL;
    if (!buffer || buffer->storage != STORAGE_WEIGHT || buffer->count > MAX_MASK_ELEMENTS ||
        in->turn_stride || in->access->guard_count > 0 || !access_as_view(in->access, &view) ||
        !view.strides[1] || !view.strides[2])
        return false;
    char *data = malloc(buffer_bytes(buffer));
    if (data)
        fold_into(a->b, a->weights[buffer->index], data);
    else
        builder_fail(a->b, GPUD_NO_MEMORY, "out of host memory");
    const bool found =
        data && !builder_failed(a->b) && is_band(&view, data, dtype_size(in->dtype), m);
    free(data);
    return found;
}

static bool replace_load(struct arrangement *a, const struct attention *attention,
                         struct kernel *kernel, int load, const struct mask *m)
{
    const int count = kernel->instruction_count + ADDED_INSTRUCTIONS;
    struct instruction *list = arrange_alloc(a, a->memory, (size_t)count, sizeof *list);
    struct access *access = arrange_alloc(a, a->memory, 1, sizeof *access);
    if (!list || !access)
        return false;
    for (int i = 0; i < kernel->instruction_count; i++) {
        struct instruction *in = &list[i + (i >= load ? ADDED_INSTRUCTIONS : 0)];
        *in = kernel->instructions[i];
        for (int j = 0; j < instruction_operand_count(in); j++)
            in->operands[j] += in->operands[j] >= load ? ADDED_INSTRUCTIONS : 0;
    }
    *access = (struct access){
        3,
        {attention->heads, attention->queries, attention->keys},
        .guard_count = 1,
        .guards = {{{-m->band.first, {0, -1, 1}}, m->band.last - m->band.first + 1}}};
    const gpud_dtype dtype = kernel->instructions[load].dtype;
    list[load] = (struct instruction){OP_GUARD, GPUD_BOOL, .access = access};
    list[load + 1] = (struct instruction){OP_LITERAL, dtype, .literal = m->inside};
    list[load + 2] = (struct instruction){OP_LITERAL, dtype, .literal = m->outside};
    list[load + 3] = (struct instruction){OP_MAP, dtype, MAP_WHERE, {load, load + 1, load + 2}};
    mark_per_row(list, count, kernel->row_length);
    kernel->instructions = list;
    kernel->instruction_count = count;
    return true;
}

/* The instruction's value if it is known from whether the guard holds; or NaN. A very low one that
 * is added to a score counts as the sum. */
static double value_given(const struct kernel *kernel, int at, int guard, bool holds, int depth)
{
    const struct instruction *in = &kernel->instructions[at];
    if (at == guard || in->kind == OP_LITERAL)
        return at == guard ? holds : element_get_float(in->dtype, &in->literal, 0);
    if (in->kind != OP_MAP || depth == 0)
        return NAN;
    const double x = value_given(kernel, in->operands[0], guard, holds, depth - 1);
    if (in->op == MAP_WHERE)
        return isnan(x)
                   ? x
                   : value_given(kernel, in->operands[x != 0 ? 1 : 2], guard, holds, depth - 1);
    if (in->op == MAP_CAST && dtype_is_float(in->dtype))
        return x;
    const double lowest =
        in->op == MAP_ADD ? fmin(x, value_given(kernel, in->operands[1], guard, holds, depth - 1))
                          : 0;
    return lowest <= HIDDEN_SCORE ? lowest : NAN;
}

/* A finite mask hides nothing in a row whose other keys are hidden too. */
static bool hides_keys(const struct attention *attention, const struct kernel *kernel, int guard,
                       const struct mask *m)
{
    const double outside = value_given(kernel, attention->score, guard, false, MAX_DEPTH);
    bool may_hide_more = false;
    for (int i = 0; i < attention->score; i++) {
        const struct instruction *in = &kernel->instructions[i];
        may_hide_more |=
            in->access && i != guard && !(in->kind == OP_LOAD && in->buffer == attention->products);
    }
    return isnan(value_given(kernel, attention->score, guard, true, MAX_DEPTH)) &&
           attention->queries - 1 + m->band.first < attention->keys &&
           (outside == -INFINITY || (outside <= HIDDEN_SCORE && !may_hide_more));
}

void find_bands(struct arrangement *a, struct attention *attention)
{
    struct kernel *kernel = &attention->softmax;
    for (int i = 0; i <= attention->score; i++) {
        struct mask m;
        if (!loads_band(a, attention, &kernel->instructions[i], &m) ||
            !replace_load(a, attention, kernel, i, &m))
            continue;
        attention->score += ADDED_INSTRUCTIONS;
        if (hides_keys(attention, kernel, i, &m))
            attention->band = m.band;
    }
}
