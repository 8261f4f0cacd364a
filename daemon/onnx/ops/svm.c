/* Support vector machines, as libsvm evaluates them. */
#include <inttypes.h>

#include "onnx/operators.h"
#include "onnx/ops/tabular.h"

#define MAX_CLASSES 256
#define COUPLING_TURNS 100
#define COUPLING_TOLERANCE 0.005
#define LEAST_PROBABILITY 1e-7

/* A list of numbers as a matrix with this many rows. */
static struct value *matrix(struct builder *b, const struct node *node, const char *name,
                            int64_t rows, gpud_dtype dtype)
{
    struct value *list = attr_vector(b, node, name, dtype);
    if (!list || rows < 1 || value_count(list) % rows != 0)
        return builder_fail(b, GPUD_INVALID, "attribute '%s' does not make %" PRId64 " rows", name,
                            rows);
    return ir_reshape(b, list, SHAPE(rows, value_count(list) / rows));
}

static struct value *times_rows(struct builder *b, struct value *x, struct value *rows)
{
    return ir_matmul(b, x, ir_move_axis(b, rows, 0, 1));
}

/* The kernel of each row of x with each of the vectors. */
static struct value *kernels(struct builder *b, const struct node *node, struct value *x,
                             struct value *vectors)
{
    enum {
        LINEAR,
        POLYNOMIAL,
        RADIAL,
        SIGMOID
    };
    const int kind = attr_choice(b, node, "kernel_type", "LINEAR POLY RBF SIGMOID");
    size_t count;
    const float *given = attr_floats(b, node, "kernel_params", &count);
    const double gamma = count > 0 ? given[0] : 0, shift = count > 1 ? given[1] : 0;
    if (kind == RADIAL)
        return map1(b, MAP_EXP, scaled(b, squared_distances(b, x, vectors), -gamma));
    struct value *y = times_rows(b, x, vectors);
    if (kind == LINEAR)
        return y;
    y = add(b, scaled(b, y, gamma), like(b, y, shift));
    return kind == SIGMOID ? map1(b, MAP_TANH, y)
                           : map2(b, MAP_POW, y, like(b, y, count > 2 ? given[2] : 0));
}

static struct value *plus_rho(struct builder *b, const struct node *node, struct value *scores)
{
    return add(b, scores, ir_expand(b, matrix(b, node, "rho", 1, scores->dtype), scores->shape));
}

static struct value *lower_regressor(struct builder *b, const struct node *node)
{
    struct value *x = feature_rows(b, node);
    const int64_t count = attr_int(b, node, "n_supports", 0);
    if (count > 0)
        x = kernels(b, node, x, matrix(b, node, "support_vectors", count, x->dtype));
    struct value *y =
        plus_rho(b, node, times_rows(b, x, matrix(b, node, "coefficients", 1, x->dtype)));
    if (attr_int(b, node, "one_class", 0))
        y = ir_where(b, map2(b, MAP_LT, like(b, y, 0), y), like(b, y, 1), like(b, y, -1));
    return ir_cast(b, y, GPUD_FLOAT32);
}

/* ---- One classifier for each pair of classes ---- */

/* The pairs are (0, 1), (0, 2), ... (1, 2), ...; `first` is the lower class. */
static int64_t pair_number(int64_t classes, int64_t first, int64_t second)
{
    return first * (2 * classes - first - 1) / 2 + second - first - 1;
}

/* The coefficients as [pairs, vectors]. Each vector takes part in the pairs of its own class. */
static struct value *pair_weights(struct builder *b, const struct node *node, const int64_t *counts,
                                  int64_t classes, int64_t vectors, gpud_dtype dtype)
{
    struct value *given = matrix(b, node, "coefficients", classes - 1, dtype);
    const int64_t pairs = classes * (classes - 1) / 2;
    int32_t *rows = builder_alloc(b, (size_t)(pairs * vectors), sizeof *rows);
    for (int64_t i = 0; rows && i < pairs * vectors; i++)
        rows[i] = (int32_t)classes - 1; /* A row of zeros. */
    for (int64_t own = 0, start = 0; rows && own < classes; start += counts[own++]) {
        for (int64_t other = 0; other < classes; other++) {
            const int64_t pair = pair_number(classes, min_i64(own, other), max_i64(own, other));
            for (int64_t v = start; other != own && v < start + counts[own]; v++)
                rows[pair * vectors + v] = (int32_t)(other - (other > own));
        }
    }
    if (!rows)
        return given;
    return ir_gather(b, ir_pad(b, given, 0, 0, 1, NULL),
                     ir_constant(b, GPUD_INT32, SHAPE(pairs, vectors), rows), 0);
}

/* Turns each pair's chance that its first class wins into [rows, classes, classes]: the chance of
 * each class against each other one, and 0 against itself. */
static struct value *against_each(struct builder *b, struct value *chances, int64_t classes)
{
    int32_t *pairs = builder_alloc(b, (size_t)(classes * classes), sizeof *pairs);
    if (!pairs)
        return chances;
    for (int64_t i = 0; i < classes; i++)
        for (int64_t k = i + 1; k < classes; k++)
            pairs[i * classes + k] = pairs[k * classes + i] = (int32_t)pair_number(classes, i, k);
    struct value *y =
        take(b, chances, ir_constant(b, GPUD_INT32, SHAPE(classes, classes), pairs), 1);
    struct value *own = positions(b, y, 1), *other = positions(b, y, 2);
    y = ir_where(b, map2(b, MAP_LT, own, other), y, subtract(b, like(b, y, 1), y));
    return ir_where(b, map2(b, MAP_EQ, own, other), like(b, y, 0), y);
}

static struct value *sum_last(struct builder *b, struct value *x)
{
    return ir_reduce(b, MAP_ADD, x, 1U << 2);
}

/* One sweep of the coupling. `p` is [rows, 1, classes], and q is symmetric. */
static struct value *sweep(struct builder *b, struct value *q, struct value *p)
{
    struct value *turn = ir_loop_begin(b, p->shape.dims[2]), *now = ir_carried(b, turn, p);
    struct value *at = positions(b, p, 2), *row = ir_at_turn(b, turn, q, 1, false);
    struct value *is_own = map2(b, MAP_EQ, at, ir_at_turn(b, turn, at, 2, false));
    struct value *products = ir_move_axis(b, sum_last(b, multiply(b, q, now)), 1, 2);
    struct value *gap =
        subtract(b, sum_last(b, multiply(b, products, now)), sum_last(b, multiply(b, row, now)));
    struct value *step = divide(b, gap, sum_last(b, ir_where(b, is_own, row, like(b, p, 0))));
    struct value *next =
        divide(b, ir_where(b, is_own, add(b, now, step), now), add(b, step, like(b, p, 1)));
    return ir_loop_final(b, ir_loop_end(b, turn, &(struct loop_body){1, 0, &now, &next}), 0);
}

/* The second method of Wu, Lin and Weng. A row that has converged stays as it is, so that all rows
 * make the same turns and can share a batch. */
static struct value *couple(struct builder *b, struct value *r)
{
    const int64_t classes = r->shape.dims[2];
    struct value *reverse = ir_move_axis(b, r, 1, 2);
    struct value *q = ir_where(b, map2(b, MAP_EQ, positions(b, r, 1), positions(b, r, 2)),
                               sum_last(b, multiply(b, reverse, reverse)),
                               map1(b, MAP_NEG, multiply(b, r, reverse)));
    struct value *turn = ir_loop_begin(b, COUPLING_TURNS);
    struct value *p = ir_carried(
        b, turn, filled(b, r->dtype, SHAPE(r->shape.dims[0], 1, classes), 1.0 / (double)classes));
    struct value *products = ir_move_axis(b, sum_last(b, multiply(b, q, p)), 1, 2);
    struct value *error =
        map1(b, MAP_ABS, subtract(b, products, sum_last(b, multiply(b, products, p))));
    struct value *is_done = map2(b, MAP_LT, ir_reduce(b, MAP_MAX, error, 1U << 2),
                                 like(b, p, COUPLING_TOLERANCE / (double)classes));
    struct value *next = ir_where(b, is_done, p, sweep(b, q, p));
    return squeeze(b,
                   ir_loop_final(b, ir_loop_end(b, turn, &(struct loop_body){1, 0, &p, &next}), 0),
                   1U << 1);
}

static struct value *probabilities(struct builder *b, const struct node *node, struct value *scores,
                                   int64_t classes)
{
    struct value *x = multiply(b, scores, matrix(b, node, "prob_a", 1, scores->dtype));
    x = map1(b, MAP_SIGMOID,
             map1(b, MAP_NEG, add(b, x, matrix(b, node, "prob_b", 1, scores->dtype))));
    x = clamp(b, x, like(b, x, LEAST_PROBABILITY), like(b, x, 1 - LEAST_PROBABILITY));
    return couple(b, against_each(b, x, classes));
}

static struct value *lower_classifier(struct builder *b, const struct node *node)
{
    struct value *x = feature_rows(b, node), *labels = class_labels(b, node);
    const int64_t classes = labels ? value_count(labels) : 0;
    size_t listed;
    const int64_t *counts = attr_ints(b, node, "vectors_per_class", &listed);
    int64_t vectors = 0;
    bool fits = (int64_t)listed == classes && classes >= 2;
    for (size_t i = 0; i < listed; i++) {
        fits &= counts[i] >= 0 && counts[i] <= INT32_MAX;
        vectors += fits ? counts[i] : 0;
    }
    if (listed == 0) {
        x = plus_rho(b, node, times_rows(b, x, matrix(b, node, "coefficients", classes, x->dtype)));
        return classify(b, node, x, labels, 0);
    }
    if (!fits || classes > MAX_CLASSES)
        return builder_fail(b, fits ? GPUD_UNSUPPORTED : GPUD_INVALID,
                            "it needs 2 to %d labels, and a count of vectors for each",
                            MAX_CLASSES);

    x = kernels(b, node, x, matrix(b, node, "support_vectors", vectors, x->dtype));
    if (builder_failed(b))
        return x;
    struct value *scores = plus_rho(
        b, node, times_rows(b, x, pair_weights(b, node, counts, classes, vectors, x->dtype)));
    struct value *wins = ir_cast(b, map2(b, MAP_LT, like(b, x, 0), scores), x->dtype);
    struct value *best =
        arg_extreme(b, MAP_MAX, sum_last(b, against_each(b, wins, classes)), 1, false);
    const enum transform transform = attr_transform(b, node);
    if (attr_vector(b, node, "prob_a", x->dtype))
        scores = probabilities(b, node, scores, classes);
    else if (classes == 2)
        scores = ir_concat(b, (struct value *[]){map1(b, MAP_NEG, scores), scores}, 2, 1);
    node_set_output(node, 1, ir_cast(b, transformed(b, scores, transform), GPUD_FLOAT32));
    return take(b, labels, squeeze(b, best, axis_range(1, 3)), 0);
}

#define SHARED "coefficients kernel_params kernel_type post_transform rho support_vectors "

const struct op_def svm_ops[] = {
    {"SVMClassifier", .inputs = {1, 1}, .outputs = 2,
     .attributes = SHARED "classlabels_ints classlabels_strings prob_a prob_b vectors_per_class",
     .lower = lower_classifier, .limits = "at most 256 classes"},
    {"SVMRegressor", .inputs = {1, 1}, .attributes = SHARED "n_supports one_class",
     .lower = lower_regressor},
    {0},
};
