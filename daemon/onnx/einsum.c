#include "onnx/einsum.h"

#include <inttypes.h>
#include <string.h>

#include "onnx/formula.h"

/* A label is a letter, or one of the axes that "..." stands for. Those come first, so that
 * ascending order is the order of an implicit output. A set of labels has a bit for each. */
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
#define LABEL_COUNT (MAX_RANK + sizeof LETTERS - 1)
_Static_assert(LABEL_COUNT <= 64, "a set of labels is one word");

struct labels {
    int count;
    uint8_t at[2 * MAX_RANK];
};

/* A tensor with a label for each axis. */
struct term {
    struct value *value;
    struct labels labels;
    uint64_t needed_after; /* The labels of the later terms and the output. */
};

struct equation {
    struct term *terms;
    struct labels output;
    int64_t sizes[LABEL_COUNT];
};

static uint64_t bit(int label)
{
    return UINT64_C(1) << label;
}

static uint64_t set_of(const struct labels *labels)
{
    uint64_t set = 0;
    for (int i = 0; i < labels->count; i++)
        set |= bit(labels->at[i]);
    return set;
}

static int axis_of(const struct labels *labels, int label)
{
    const uint8_t *found = memchr(labels->at, label, (size_t)labels->count);
    return found ? (int)(found - labels->at) : -1;
}

/* Appends those of `from` that are in `set`, and returns the new count. */
static int append(struct labels *to, const struct labels *from, uint64_t set)
{
    for (int i = 0; i < from->count; i++)
        if (set & bit(from->at[i]))
            to->at[to->count++] = from->at[i];
    return to->count;
}

/* ---- Parsing ---- */

/* Reads labels up to the first other character. "..." takes the axes that `rank` leaves for it,
 * or `dotted` of them if rank is negative. False if they do not fit. */
static bool parse_labels(const char **text, int rank, int dotted, struct labels *out)
{
    struct labels letters = {0};
    int dots_at = -1;
    for (; **text && strchr(LETTERS ". ", **text); (*text)++) {
        if (dots_at < 0 && strncmp(*text, "...", 3) == 0) {
            dots_at = letters.count;
            *text += 2;
        } else if (**text == '.' || (**text != ' ' && letters.count == MAX_RANK)) {
            return false;
        } else if (**text != ' ') {
            letters.at[letters.count++] =
                (uint8_t)(MAX_RANK + strcspn(LETTERS, (char[]){**text, 0}));
        }
    }
    dotted = dots_at < 0 ? 0 : rank < 0 ? dotted : rank - letters.count;
    *out = (struct labels){0};
    for (int i = 0; i <= letters.count; i++) {
        for (int k = MAX_RANK - dotted; i == dots_at && k < MAX_RANK; k++)
            out->at[out->count++] = (uint8_t)k;
        if (i < letters.count)
            out->at[out->count++] = letters.at[i];
    }
    return rank < 0 ? out->count <= MAX_RANK : out->count == rank;
}

static bool parse_output(const char *text, uint64_t seen, uint64_t repeated, struct labels *out)
{
    uint64_t dots = bit(MAX_RANK) - 1;
    if (*text == '\0') {
        uint64_t kept = seen & (dots | ~repeated);
        for (int label = 0; label < (int)LABEL_COUNT && out->count <= MAX_RANK; label++)
            if (kept & bit(label))
                out->at[out->count++] = (uint8_t)label;
        return out->count <= MAX_RANK;
    }
    if (strncmp(text, "->", 2) != 0)
        return false;
    text += 2;
    return parse_labels(&text, -1, __builtin_popcountll(seen & dots), out) && *text == '\0' &&
           __builtin_popcountll(set_of(out) & seen) == out->count;
}

static bool parse(const char *text, size_t count, struct equation *eq)
{
    uint64_t seen = 0, repeated = 0;
    for (size_t i = 0; i < count; i++) {
        struct term *term = &eq->terms[i];
        if ((i > 0 && *text++ != ',') ||
            !parse_labels(&text, term->value->shape.rank, 0, &term->labels))
            return false;
        for (int axis = 0; axis < term->labels.count; axis++) {
            repeated |= seen & bit(term->labels.at[axis]);
            seen |= bit(term->labels.at[axis]);
        }
    }
    return parse_output(text, seen, repeated, &eq->output);
}

/* ---- Computing ---- */

static struct value *with_axes(struct builder *b, const struct equation *eq, struct value *x,
                               const struct labels *labels)
{
    if (labels->count > MAX_RANK)
        return builder_fail(b, GPUD_UNSUPPORTED, "it needs more than %d axes", MAX_RANK);
    struct shape shape = {.rank = labels->count};
    for (int i = 0; i < labels->count; i++)
        shape.dims[i] = eq->sizes[labels->at[i]];
    return ir_reshape(b, x, shape);
}

/* Drops axes of size 1, which broadcast, and takes the diagonal of a repeated label. */
static void simplify(struct builder *b, struct equation *eq, struct term *term)
{
    struct labels kept = {0};
    for (int i = 0; i < term->labels.count && !builder_failed(b); i++) {
        int label = term->labels.at[i], axis = kept.count, twin = axis_of(&kept, label);
        struct value *x = term->value;
        int64_t size = x->shape.dims[axis], *known = &eq->sizes[label];
        if (size != 1 && *known != 1 && size != *known)
            builder_fail(b, GPUD_INVALID, "one label has the sizes %" PRId64 " and %" PRId64,
                         *known, size);
        if (size == 1) {
            term->value = squeeze(b, x, 1U << axis);
        } else if (twin >= 0) {
            term->value = squeeze(b, ir_gather(b, x, positions(b, x, twin), axis), 1U << axis);
        } else {
            *known = size;
            kept.at[kept.count++] = (uint8_t)label;
        }
    }
    term->labels = kept;
}

/* Sums over the labels that `order` lacks, and puts the rest in that order. */
static struct value *arranged(struct builder *b, const struct term *term,
                              const struct labels *order)
{
    struct labels kept = {0};
    append(&kept, &term->labels, set_of(order));
    unsigned summed = 0;
    for (int axis = 0; axis < term->labels.count; axis++)
        summed |= (unsigned)(axis_of(order, term->labels.at[axis]) < 0) << axis;
    struct value *x = term->value;
    if (summed && !builder_failed(b))
        x = squeeze(b, ir_reduce(b, MAP_ADD, x, summed), summed);

    int permutation[MAX_RANK] = {0};
    for (int i = 0; i < order->count && i < MAX_RANK; i++)
        permutation[i] = axis_of(&kept, order->at[i]);
    return ir_permute(b, x, permutation);
}

/* The term as [batch axes..., first, second], where each of the two merges a set of labels. */
static struct value *as_matrices(struct builder *b, const struct term *term,
                                 const struct labels *batch, const struct labels *first,
                                 const struct labels *second)
{
    struct labels order = *batch;
    int middle = append(&order, first, UINT64_MAX), end = append(&order, second, UINT64_MAX);
    return merge_axes(b, merge_axes(b, arranged(b, term, &order), middle, end), batch->count,
                      middle);
}

static struct term contract(struct builder *b, const struct equation *eq, const struct term *x,
                            const struct term *y)
{
    uint64_t shared = set_of(&x->labels) & set_of(&y->labels), needed = y->needed_after;
    struct labels batch = {0}, rows = {0}, inner = {0}, columns = {0};
    append(&batch, &x->labels, shared & needed);
    append(&inner, &x->labels, shared & ~needed);
    append(&rows, &x->labels, ~shared & needed);
    append(&columns, &y->labels, ~shared & needed);

    struct value *left = as_matrices(b, x, &batch, &rows, &inner);
    struct value *right = as_matrices(b, y, &batch, &inner, &columns);
    struct value *product = inner.count ? ir_matmul(b, left, right) : multiply(b, left, right);
    struct term result = {.labels = batch};
    append(&result.labels, &rows, UINT64_MAX);
    append(&result.labels, &columns, UINT64_MAX);
    result.value = with_axes(b, eq, product, &result.labels);
    return result;
}

struct value *einsum(struct builder *b, const char *equation, struct value *const *operands,
                     size_t count)
{
    struct equation eq = {.terms = builder_alloc(b, count, sizeof *eq.terms)};
    if (!eq.terms)
        return operands[0];
    for (size_t i = 0; i < count; i++)
        eq.terms[i].value = operands[i];
    if (!parse(equation, count, &eq))
        return builder_fail(b, GPUD_INVALID,
                            "the equation '%.200s' is malformed, or does not fit its %zu inputs",
                            equation, count);

    for (size_t label = 0; label < LABEL_COUNT; label++)
        eq.sizes[label] = 1;
    uint64_t needed = set_of(&eq.output);
    for (size_t i = count; i-- > 0;) {
        simplify(b, &eq, &eq.terms[i]);
        eq.terms[i].needed_after = needed;
        needed |= set_of(&eq.terms[i].labels);
    }
    struct term result = eq.terms[0];
    for (size_t i = 1; i < count && !builder_failed(b); i++)
        result = contract(b, &eq, &result, &eq.terms[i]);
    if (builder_failed(b))
        return operands[0];

    struct labels order = {0};
    append(&order, &eq.output, set_of(&result.labels));
    return with_axes(b, &eq, arranged(b, &result, &order), &eq.output);
}
