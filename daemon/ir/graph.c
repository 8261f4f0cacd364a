#include "ir/graph.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ir/counts.h"

/* Bounds what a small file can make the compiler allocate, such as by unrolling. */
#define MAX_VALUES ((size_t)4 << 20)
#define MAX_BUILDER_BYTES (4 * GIB)

#define ALLOCATIONS_PER_WATCH_CHECK 1024

struct builder {
    struct region memory;
    bool symbolic;
    const char *origin;
    gpud_error error;
    struct value failure;
    struct value *open_loop;
    struct counts counts;
    const struct compile_watch *watch;
    size_t allocations;

    size_t value_count, visit;
    struct value **table; /* Open addressing by digest, at most half full. */
    size_t table_size;
};

struct builder *builder_create(bool symbolic)
{
    static const float zero = 0;
    struct builder *b = calloc(1, sizeof *b);
    if (b) {
        b->symbolic = symbolic;
        b->failure = (struct value){.prim = PRIM_CONSTANT, .dtype = GPUD_FLOAT32, .data = &zero};
    }
    return b;
}

void builder_free(struct builder *b)
{
    if (!b)
        return;
    region_free(&b->memory);
    free(b->table);
    free(b);
}

struct value *graph_failure(struct builder *b)
{
    return &b->failure;
}

/* Writes the sizes that count rows as N, 2N and so on. The message only gets shorter. */
static void name_row_counts(const struct builder *b, char *message)
{
    for (char *end; *(message += strcspn(message, "123456789")); message = end) {
        const int64_t size = strtoll(message, &end, 10);
        if (!builder_counts_rows(b, size))
            continue;
        if (size != SYMBOLIC_ROWS)
            message += snprintf(message, (size_t)(end - message), "%" PRId64, size / SYMBOLIC_ROWS);
        *message++ = 'N';
        end = memmove(message, end, strlen(end) + 1);
    }
}

struct value *builder_fail(struct builder *b, gpud_status status, const char *format, ...)
{
    if (!builder_failed(b)) {
        va_list args;
        va_start(args, format);
        error_vformat(&b->error, status, format, args);
        va_end(args);
        name_row_counts(b, b->error.message);
        if (b->origin)
            error_prefix(&b->error, "%s", b->origin);
    }
    return &b->failure;
}

bool builder_failed(const struct builder *b)
{
    return b->error.status != GPUD_OK;
}

gpud_status builder_status(const struct builder *b, gpud_error *err)
{
    if (err && builder_failed(b))
        *err = b->error;
    return b->error.status;
}

void builder_retract_error(struct builder *b)
{
    b->error.status = GPUD_OK;
}

bool builder_retract_refusal(struct builder *b)
{
    if (b->error.status == GPUD_INVALID || b->error.status == GPUD_UNSUPPORTED)
        builder_retract_error(b);
    return !builder_failed(b);
}

const char *builder_set_origin(struct builder *b, const char *origin)
{
    const char *before = b->origin;
    b->origin = origin;
    return before;
}

void builder_watch(struct builder *b, const struct compile_watch *watch)
{
    b->watch = watch;
}

struct counts *builder_counts(struct builder *b)
{
    return &b->counts;
}

void *builder_alloc(struct builder *b, size_t count, size_t element_bytes)
{
    if (++b->allocations % ALLOCATIONS_PER_WATCH_CHECK == 0 && !builder_failed(b))
        compile_watch_check(b->watch, &b->error);
    size_t bytes;
    if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes > MAX_BUILDER_BYTES ||
        b->memory.used_bytes + bytes > MAX_BUILDER_BYTES) {
        builder_fail(b, GPUD_UNSUPPORTED, "compiling needs more than %s for tables and constants",
                     bytes_label(MAX_BUILDER_BYTES).chars);
        return NULL;
    }
    void *memory = region_alloc(&b->memory, count, element_bytes);
    if (!memory)
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

bool builder_is_symbolic(const struct builder *b)
{
    return b->symbolic;
}

bool builder_counts_rows(const struct builder *b, int64_t size)
{
    return b->symbolic && size != 0 && size % SYMBOLIC_ROWS == 0;
}

bool builder_require_fixed(struct builder *b, int64_t size)
{
    if (builder_counts_rows(b, size))
        builder_fail(b, GPUD_UNSUPPORTED, "it depends on the number of rows");
    return !builder_failed(b);
}

void graph_end_symbolic(struct builder *b)
{
    b->symbolic = false;
}

bool graph_can_add(struct builder *b, struct value *const *operands, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!operands[i])
            builder_fail(b, GPUD_INVALID, "a required input is missing");
    }
    return !builder_failed(b);
}

bool graph_has_axis(struct builder *b, struct value *x, int axis)
{
    if (graph_can_add(b, &x, 1) && (axis < 0 || axis >= x->shape.rank))
        builder_fail(b, GPUD_INVALID, "shape %s has no axis %d", shape_label(&x->shape).chars,
                     axis);
    return !builder_failed(b);
}

static struct value **find_slot(struct value **table, size_t size, struct digest digest)
{
    size_t at = digest.low & (size - 1);
    while (table[at] && !digest_equal(table[at]->digest, digest))
        at = (at + 1) & (size - 1);
    return &table[at];
}

static bool make_room(struct builder *b)
{
    if (2 * b->value_count < b->table_size)
        return true;
    if (b->value_count >= MAX_VALUES) {
        builder_fail(b, GPUD_UNSUPPORTED, "the graph needs more than %zu primitives", MAX_VALUES);
        return false;
    }
    size_t size = max_size(2 * b->table_size, 256);
    struct value **table = calloc(size, sizeof(struct value *));
    if (!table) {
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
        return false;
    }
    for (size_t i = 0; i < b->table_size; i++) {
        if (b->table[i])
            *find_slot(table, size, b->table[i]->digest) = b->table[i];
    }
    free(b->table);
    b->table = table;
    b->table_size = size;
    return true;
}

/* C leaves a union's bytes beyond the member in use unspecified, so only that member counts. */
static void add_attributes(struct digest *d, const struct value *v)
{
    size_t bytes = 0;
    switch (v->prim) {
    case PRIM_INPUT:
    case PRIM_RANDOM:
    case PRIM_REDUCE:
    case PRIM_GATHER:
    case PRIM_SORT:
    case PRIM_MATMUL:
    case PRIM_LOOP:
        bytes = sizeof(int64_t);
        break;
    case PRIM_PAD:
    case PRIM_TURN:
    case PRIM_CARRIED:
        bytes = 2 * sizeof(int64_t);
        break;
    case PRIM_SLICE:
    case PRIM_WINDOW:
    case PRIM_AT_TURN:
    case PRIM_RESULT:
        bytes = 3 * sizeof(int64_t);
        break;
    case PRIM_PERMUTE:
        bytes = (size_t)v->shape.rank;
        break;
    case PRIM_CONV:
        bytes = sizeof v->attr.conv;
        break;
    default:
        break;
    }
    digest_add_word(d, (uint64_t)v->attr.op << 32 | (uint32_t)v->attr.axis);
    digest_add(d, &v->attr.conv, bytes);
}

struct digest graph_attribute_digest(const struct value *v)
{
    struct digest d = {0};
    add_attributes(&d, v);
    return d;
}

static struct digest digest_of(const struct value *v)
{
    struct digest d = {0};
    digest_add_word(&d, (uint64_t)v->prim << 32 | (uint64_t)v->dtype << 8 | v->counts_rows);
    digest_add(&d, v->shape.dims, (size_t)v->shape.rank * sizeof(int64_t));
    add_attributes(&d, v);
    for (int i = 0; i < v->operand_count; i++) {
        struct digest operand = v->operands[i] ? v->operands[i]->digest : (struct digest){0};
        digest_add(&d, &operand, sizeof operand);
    }
    /* A weight is named by where the model keeps it, and never read here. */
    if (v->prim == PRIM_CONSTANT && v->is_weight)
        digest_add_word(&d, (uintptr_t)v->data);
    else if (v->prim == PRIM_CONSTANT)
        digest_add(&d, v->data, value_bytes(v));
    return d;
}

/* The fields of the sketch that count, with the flags that follow from them. */
static struct value complete(const struct value *sketch)
{
    static const uint64_t nothing = 0;
    struct value v = {.prim = PRIM_CONSTANT, .dtype = sketch->dtype, .shape = sketch->shape};
    if (value_count(sketch) == 0) {
        v.data = &nothing;
    } else if (sketch->prim == PRIM_CONSTANT) {
        v.data = sketch->data;
        v.is_weight = sketch->is_weight;
        v.counts_rows = sketch->counts_rows;
    } else {
        v.prim = sketch->prim;
        v.attr = sketch->attr;
        v.operand_count = sketch->operand_count;
        v.operands = sketch->operands;
        v.varies = v.prim == PRIM_INPUT || v.prim == PRIM_RANDOM || v.prim == PRIM_TURN;
    }
    for (int i = 0; i < v.operand_count; i++) {
        if (v.operands[i]) {
            v.varies |= v.operands[i]->varies;
            v.is_weight |= v.operands[i]->is_weight;
            v.counts_rows |= v.operands[i]->counts_rows;
            /* An inner loop begins after the outer one. */
            struct value *turn = v.operands[i]->turn;
            v.turn = turn && (!v.turn || turn->id > v.turn->id) ? turn : v.turn;
        }
    }
    if (v.prim == PRIM_LOOP)
        v.turn = v.operands[LOOP_TURN]->operands[0];
    v.digest = digest_of(&v);
    return v;
}

/* Walks stop at a folded value, so a pass that makes it again must not see its operands. */
static struct value *as_constant(struct builder *b, const struct value *folded)
{
    struct value sketch = *folded;
    sketch.prim = PRIM_CONSTANT;
    sketch.is_weight = false;
    return graph_add(b, &sketch);
}

static void *keep(struct builder *b, const void *data, size_t bytes)
{
    void *copy = builder_alloc(b, bytes, 1);
    return copy && bytes ? memcpy(copy, data, bytes) : copy;
}

struct value *graph_add(struct builder *b, const struct value *sketch)
{
    size_t bytes;
    gpud_error err;
    if (shape_bytes(&sketch->shape, dtype_size(sketch->dtype), &bytes, &err) != GPUD_OK)
        return builder_fail(b, err.status, "%s", err.message);
    if (dtype_kind(sketch->dtype) == KIND_NONE)
        return builder_fail(b, GPUD_UNSUPPORTED, "element type %d is not supported", sketch->dtype);
    if (builder_failed(b) || !make_room(b))
        return &b->failure;

    struct value v = complete(sketch);
    struct value **slot = find_slot(b->table, b->table_size, v.digest);
    /* Probes of counts must agree on the primitive, even if one's happens to have been folded. */
    if (*slot)
        return (*slot)->data && v.operand_count > 0 && b->counts.count == 0 ? as_constant(b, *slot)
                                                                            : *slot;

    if (v.prim == PRIM_CONSTANT && !v.is_weight)
        v.data = keep(b, v.data, bytes);
    v.operands = keep(b, v.operands, (size_t)v.operand_count * sizeof(struct value *));
    v.id = b->value_count;
    v.origin = b->origin;
    struct value *kept = keep(b, &v, sizeof v);
    if (builder_failed(b))
        return &b->failure;
    if (v.prim == PRIM_TURN)
        kept->turn = kept;
    *slot = kept;
    b->value_count++;
    return *slot;
}

struct value *graph_copy(struct builder *b, const struct value *model, struct value **operands)
{
    struct value sketch = *model;
    sketch.operands = operands;
    return graph_add(b, &sketch);
}

struct value **graph_open_loop(struct builder *b)
{
    return &b->open_loop;
}

int64_t graph_serial(const struct builder *b)
{
    return (int64_t)b->value_count;
}

void graph_forget_folds(struct builder *b, int64_t serial)
{
    for (size_t i = 0; i < b->table_size && !b->symbolic; i++) {
        struct value *v = b->table[i];
        if (v && v->id >= (size_t)serial && v->prim != PRIM_CONSTANT)
            v->data = NULL;
    }
}

struct value *ir_random(struct builder *b, struct shape shape)
{
    return graph_add(b, &(struct value){.prim = PRIM_RANDOM,
                                        .dtype = GPUD_FLOAT32,
                                        .shape = shape,
                                        .attr.index = graph_serial(b)});
}

static void visit(struct builder *b, struct walk *walk, struct value *v)
{
    if (!v || v->visit == b->visit || builder_failed(b))
        return;
    if ((walk->count & (walk->count - 1)) == 0) {
        struct value **larger =
            reallocarray(walk->values, max_size(2 * walk->count, 1), sizeof(struct value *));
        if (!larger) {
            builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
            return;
        }
        walk->values = larger;
    }
    v->visit = b->visit;
    walk->values[walk->count++] = v;
}

static int compare_ids(const void *a, const void *b)
{
    size_t x = (*(struct value *const *)a)->id, y = (*(struct value *const *)b)->id;
    return (x > y) - (x < y);
}

struct walk graph_walk(struct builder *b, struct value *const *roots, size_t root_count,
                       bool (*stop)(const struct value *v))
{
    struct walk walk = {0};
    b->visit++;
    for (size_t i = 0; i < root_count; i++)
        visit(b, &walk, roots[i]);
    for (size_t next = 0; next < walk.count; next++) {
        const struct value *v = walk.values[next];
        for (int i = 0; i < v->operand_count && !(stop && stop(v)); i++)
            visit(b, &walk, v->operands[i]);
    }
    if (builder_failed(b) || walk.count == 0) {
        walk_free(&walk);
        return walk;
    }
    qsort(walk.values, walk.count, sizeof(struct value *), compare_ids);
    for (size_t i = 0; i < walk.count; i++)
        walk.values[i]->position = i;
    return walk;
}

void walk_free(struct walk *walk)
{
    free(walk->values);
    *walk = (struct walk){0};
}
