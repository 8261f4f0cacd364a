#include "compiler/fold.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "common/thread.h"
#include "compiler/fuse.h"
#include "ir/counts.h"

/* Shapes and branches are decided by small tensors. */
#define MAX_FOLDED_BYTES (256 * MIB)

/* What cannot be computed in part is computed again for each piece, so there are few. */
#define PIECE_BYTES (16 * MIB)
#define MAX_PIECES 16

/* A piece is shared among threads, which each take at least this much. */
#define PART_BYTES (256 * KIB)
#define MAX_PARTS 8

/* A value's program, which can run on another thread. */
struct folding {
    struct region memory;
    struct fused fused;
    void **weights, *host;
    uint32_t fault;
    gpud_error error;
    pthread_t thread;
    bool has_thread;
};

static void folding_begin(struct builder *b, struct value *v, void *host, struct folding *f)
{
    *f = (struct folding){.host = host};
    fuse(b, &v, 1, NULL, &f->memory, &f->fused);
    f->weights = region_alloc(&f->memory, f->fused.weight_count, sizeof(void *));
    if (!f->weights)
        builder_fail(b, GPUD_NO_MEMORY, "out of host memory");
    for (size_t i = 0; f->weights && !builder_failed(b) && i < f->fused.weight_count; i++)
        f->weights[i] = (void *)f->fused.weights[i]->data;
}

static void *folding_run(void *argument)
{
    struct folding *f = argument;
    struct launch launch = {.units = 1, .outputs = &f->host, .faults = &f->fault};
    f->error.status = cpu_run_program(&f->fused.program, f->weights, &launch, &f->error);
    return NULL;
}

static void folding_end(struct builder *b, struct folding *f)
{
    if (f->has_thread)
        pthread_join(f->thread, NULL);
    if (f->error.status != GPUD_OK) {
        builder_fail(b, f->error.status, "%s", f->error.message);
    } else if (f->fault) {
        builder_set_origin(b, NULL); /* The message names its own node. */
        builder_fail(b, GPUD_INVALID, "%s", f->fused.faults[f->fault - 1]);
    }
    region_free(&f->memory);
}

void fold_into(struct builder *b, struct value *v, void *host)
{
    struct folding f;
    folding_begin(b, v, host, &f);
    if (!builder_failed(b))
        folding_run(&f);
    folding_end(b, &f);
}

/* Returns false, with nothing computed, if the parts would need much memory: each would then
 * compute what all of them share. */
static bool fold_in_parts(struct builder *b, struct value *v, int axis, char *host)
{
    const int64_t wanted =
        min_i64(min_i64(core_count(), MAX_PARTS), (int64_t)(value_bytes(v) / PART_BYTES));
    if (wanted < 2)
        return false;
    const int64_t size = v->shape.dims[axis], step = ceil_div(size, wanted);
    const size_t line_bytes = value_bytes(v) / (size_t)size;
    struct folding parts[MAX_PARTS];
    int count = 0;
    bool is_lean = true;
    for (int64_t first = 0; first < size && is_lean && !builder_failed(b); first += step) {
        struct folding *f = &parts[count++];
        folding_begin(b, ir_slice(b, v, axis, first, min_i64(step, size - first), 1),
                      host + (size_t)first * line_bytes, f);
        is_lean = f->fused.program.arena_bytes <= 2 * (size_t)step * line_bytes;
    }
    for (struct folding *f = parts; f < parts + count && is_lean && !builder_failed(b); f++) {
        f->has_thread =
            f + 1 < parts + count && pthread_create(&f->thread, NULL, folding_run, f) == 0;
        if (!f->has_thread)
            folding_run(f);
    }
    for (int i = 0; i < count; i++)
        folding_end(b, &parts[i]);
    return is_lean;
}

gpud_status fold_in_pieces(struct builder *b, struct value *v, fold_sink *sink, void *context,
                           gpud_error *err)
{
    if (v->data)
        return sink(context, 0, v->data, value_bytes(v), err);
    int axis = 0;
    while (axis < v->shape.rank && v->shape.dims[axis] == 1)
        axis++;
    const int64_t size = axis < v->shape.rank ? v->shape.dims[axis] : 1;
    const size_t line_bytes = value_bytes(v) / (size_t)size;
    const int64_t step =
        ceil_div(size, (int64_t)min_size(value_bytes(v) / PIECE_BYTES + 1, MAX_PIECES));
    void *piece = malloc((size_t)step * line_bytes);
    gpud_status status = piece ? GPUD_OK : error_no_memory(err);
    for (int64_t first = 0; status == GPUD_OK && first < size; first += step) {
        const int64_t count = min_i64(step, size - first);
        struct value *lines = count == size ? v : ir_slice(b, v, axis, first, count, 1);
        if (!builder_failed(b) && !fold_in_parts(b, lines, axis, piece))
            fold_into(b, lines, piece);
        status = builder_status(b, err);
        if (status == GPUD_OK)
            status =
                sink(context, (size_t)first * line_bytes, piece, (size_t)count * line_bytes, err);
    }
    free(piece);
    return status;
}

/* For a value that is right only for the symbolic row count. */
static void refuse_rows(struct builder *b)
{
    builder_require_fixed(b, SYMBOLIC_ROWS);
}

static bool is_rows(const struct builder *b, const struct value *v, size_t i)
{
    return (v->dtype == GPUD_INT64 || v->dtype == GPUD_INT32) &&
           builder_counts_rows(b, element_get_int(v->dtype, v->data, i));
}

static bool has_rows(const struct builder *b, const struct value *v)
{
    for (size_t i = 0; builder_is_symbolic(b) && i < (size_t)value_count(v); i++) {
        if (is_rows(b, v, i))
            return true;
    }
    return false;
}

/* Does element i of a map come out as it would for every row count from 1 up? */
static bool holds_for_all_rows(const struct builder *b, const struct value *v, size_t i)
{
    const struct value *x = v->operands[0], *y = v->operands[v->operand_count - 1];
    bool x_rows = is_rows(b, x, i), y_rows = is_rows(b, y, i);
    if (v->attr.op == MAP_WHERE || (!x_rows && !y_rows))
        return true;
    int64_t left = element_get_int(x->dtype, x->data, i);
    int64_t right = element_get_int(y->dtype, y->data, i);
    int64_t result = element_get_int(v->dtype, v->data, i), exact;
    int64_t rows = x_rows ? left : right, other = x_rows ? right : left;
    bool both = x_rows && y_rows;
    switch (v->attr.op) {
    case MAP_CAST:
    case MAP_ABS:
        return is_rows(b, v, i) && result == left;
    case MAP_NEG:
        return is_rows(b, v, i);
    case MAP_ADD:
        return !__builtin_add_overflow(left, right, &exact) && exact == result && (both || !other);
    case MAP_SUB:
        return !__builtin_sub_overflow(left, right, &exact) && exact == result && (both || !other);
    case MAP_MUL:
        return !__builtin_mul_overflow(left, right, &exact) && exact == result && !both;
    case MAP_DIV:
        return x_rows && right > 0 && left % right == 0;
    case MAP_MAX:
        return both || (rows > 0 && other <= 1);
    case MAP_EQ:
    case MAP_LT:
    case MAP_LE:
    case MAP_MIN:
        return both || (rows > 0 && other <= 0);
    default:
        return false;
    }
}

/* A product of sizes is a multiple of the row count, unless it has wrapped or has it twice. */
static bool multiplies_sizes(const struct builder *b, const struct value *v)
{
    if (v->attr.op != MAP_MUL || value_count(v) != 1 || !is_rows(b, v, 0))
        return false;
    return !builder_counts_rows(b, element_get_int(v->dtype, v->data, 0) / SYMBOLIC_ROWS);
}

/* Having evaluated a value made from the row count, checks that it is right for any. */
static void follow_rows(struct builder *b, struct value *v)
{
    const bool indexes =
        v->prim == PRIM_GATHER || (v->prim == PRIM_SCATTER && v->attr.op == MAP_NONE);
    bool sound = value_only_moves(v) || v->prim == PRIM_CONCAT || v->prim == PRIM_MAP ||
                 (indexes && !v->operands[1]->counts_rows) ||
                 (v->prim == PRIM_REDUCE && multiplies_sizes(b, v));
    for (size_t i = 0; v->prim == PRIM_MAP && sound && i < (size_t)value_count(v); i++)
        sound = holds_for_all_rows(b, v, i);
    /* An ordinary number that only looks like a multiple would be taken for one. */
    for (int i = 0; i < v->operand_count && sound; i++)
        sound = v->operands[i]->counts_rows || !has_rows(b, v->operands[i]);
    if (!sound)
        refuse_rows(b);
    v->counts_rows = has_rows(b, v);
}

static bool operands_count_rows(const struct value *v)
{
    for (int i = 0; i < v->operand_count; i++) {
        if (v->operands[i] && v->operands[i]->counts_rows)
            return true;
    }
    return false;
}

/* Its operands are known. */
static void evaluate_one(struct builder *b, struct value *v)
{
    for (int axis = 0; axis < v->shape.rank; axis++)
        builder_require_fixed(b, v->shape.dims[axis]);
    if (v->prim == PRIM_INPUT && v->offered) {
        v->data = v->offered;
        return;
    }
    if (v->prim == PRIM_INPUT || v->prim == PRIM_RANDOM || v->prim == PRIM_TURN ||
        value_bytes(v) > MAX_FOLDED_BYTES)
        builder_fail(b, GPUD_UNSUPPORTED,
                     "a shape or an option depends on data; only constants and inputs of up to %d "
                     "bytes in host memory may decide one",
                     MAX_KEY_BYTES);
    void *data = builder_failed(b) ? NULL : builder_alloc(b, value_bytes(v), 1);
    if (!data)
        return;
    fold_into(b, v, data);
    v->data = data;
    v->counts_rows = false;
    if (operands_count_rows(v) && !builder_failed(b))
        follow_rows(b, v);
    if (builder_failed(b)) {
        v->data = NULL;
        v->counts_rows = operands_count_rows(v);
    }
}

static bool evaluate(struct builder *b, struct value *v)
{
    if (!graph_can_add(b, &v, 1))
        return false;
    struct walk walk = graph_walk(b, &v, 1, value_is_known);
    /* An input that cannot be known says so before anything is computed. */
    for (size_t i = 0; i < walk.count; i++) {
        if (!walk.values[i]->data && walk.values[i]->operand_count == 0)
            evaluate_one(b, walk.values[i]);
    }
    for (size_t i = 0; i < walk.count && !builder_failed(b); i++) {
        if (!walk.values[i]->data)
            evaluate_one(b, walk.values[i]);
    }
    walk_free(&walk);
    return !builder_failed(b);
}

bool fold_is_decidable(struct builder *b, struct value *v)
{
    struct walk walk = graph_walk(b, &v, 1, value_is_fixed);
    bool decidable = walk.count > 0;
    for (size_t i = 0; i < walk.count; i++) {
        const struct value *part = walk.values[i];
        if (part->prim == PRIM_RANDOM || part->prim == PRIM_TURN ||
            (part->prim == PRIM_INPUT && (!part->offered || dtype_is_float(part->dtype))))
            decidable = false;
    }
    walk_free(&walk);
    return decidable;
}

const void *fold_data(struct builder *b, struct value *v)
{
    if (evaluate(b, v) && v->counts_rows)
        refuse_rows(b);
    return builder_failed(b) ? NULL : v->data;
}

int fold_sizes(struct builder *b, struct value *v, int64_t *out, int capacity)
{
    if (v && value_count(v) > capacity)
        builder_fail(b, GPUD_INVALID, "expected at most %d values, got %" PRId64, capacity,
                     value_count(v));
    if (!evaluate(b, v) || !v || (!v->counts_rows && has_rows(b, v))) {
        refuse_rows(b);
        return 0;
    }
    for (size_t i = 0; i < (size_t)value_count(v); i++)
        out[i] = element_get_int(v->dtype, v->data, i);
    return (int)value_count(v);
}

static bool has_known_operands(const struct value *v)
{
    for (int i = 0; i < v->operand_count; i++) {
        if (v->operands[i] && !v->operands[i]->data)
            return false;
    }
    return true;
}

/* The trend of element i of a map whose operands are known, or 0 if it has none. */
static int64_t trend_of(const struct value *v, size_t i)
{
    const struct value *x = v->operands[0], *y = v->operands[v->operand_count - 1];
    const double left = element_get_float(x->dtype, x->data, i);
    const double right = v->operand_count == 1 ? 0 : element_get_float(y->dtype, y->data, i);
    switch (v->attr.op) {
    case MAP_CAST:
        return v->dtype == GPUD_BOOL ? (left > 0) - (left < 0) : 0;
    case MAP_EQ:
        return (left > right) - (left < right);
    case MAP_LT:
    case MAP_LE:
        return element_get_int(v->dtype, v->data, i) ? 2 : 3;
    case MAP_DIV:
    case MAP_REM:
        return element_get_int(x->dtype, x->data, i);
    default:
        return 0;
    }
}

/* A condition such as n == 3 or n % 16 == 0 may be false in every probe of a count. */
static void note_trends(struct builder *b, struct value *condition)
{
    struct walk walk = graph_walk(b, &condition, 1, NULL);
    for (size_t at = 0; at < walk.count; at++) {
        const struct value *v = walk.values[at];
        if (v->prim != PRIM_MAP || !v->data || !has_known_operands(v))
            continue;
        for (size_t i = 0; i < (size_t)value_count(v); i++) {
            if (trend_of(v, i) != 0)
                counts_note_trend(b, trend_of(v, i));
        }
    }
    walk_free(&walk);
}

int fold_ints(struct builder *b, struct value *v, int64_t *out, int capacity)
{
    int count = fold_sizes(b, v, out, capacity);
    if (count > 0 && v->dtype == GPUD_BOOL) {
        digest_add(&builder_counts(b)->branches, out, (size_t)count * sizeof *out);
        if (builder_counts(b)->count > 0)
            note_trends(b, v);
    }
    return fold_data(b, v) ? count : 0;
}

void fold_loose_ends(struct builder *b, struct value *const *outputs, size_t count)
{
    struct walk walk = graph_walk(b, outputs, count, value_is_known);
    for (size_t i = 0; i < walk.count && !builder_failed(b); i++) {
        struct value *v = walk.values[i];
        if (v->data || v->varies)
            continue;
        v->counts_rows = operands_count_rows(v);
        builder_set_origin(b, v->origin);
        /* A scalar that is made from a count is right only at this probe's, unless it is only
         * reshaped. */
        if (v->counts_rows || (!v->is_weight && value_count(v) == 1 && has_known_operands(v) &&
                               (builder_counts(b)->count == 0 || v->prim == PRIM_RESHAPE)))
            evaluate(b, v);
    }
    builder_set_origin(b, NULL);
    walk_free(&walk);
}
