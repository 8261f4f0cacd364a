/* tabular.c: the linear models of ai.onnx.ml, and the operators that prepare their features. */
#include "onnx/ops/tabular.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/string_codes.h"
#include "onnx/operators.h"

static struct value *as_feature(struct builder *b, struct value *x)
{
    return x->dtype == GPUD_FLOAT64 ? x : ir_cast(b, x, GPUD_FLOAT32);
}

struct value *feature_rows(struct builder *b, const struct node *node)
{
    struct value *x = as_feature(b, node_input(b, node, 0));
    require_rank(b, x, "the input", 1, 2);
    return x->shape.rank == 1 ? unsqueeze(b, x, 0) : x;
}

struct tensor attr_numbers(struct builder *b, const struct node *node, const char *name)
{
    char other[64];
    (void)snprintf(other, sizeof other, "%s_as_tensor", name);
    const struct attribute *a = attr_find(node, other);
    if (!a && !(a = attr_find(node, name)))
        return (struct tensor){GPUD_FLOAT32, SHAPE(0)};
    if (a->type == ATTR_TENSOR)
        return (struct tensor){a->tensor->dtype, SHAPE(shape_count(&a->tensor->shape)),
                               a->tensor->data};
    if (a->type == ATTR_INTS || a->type == ATTR_INT)
        return (struct tensor){GPUD_INT64, SHAPE((int64_t)a->count), a->ints};
    if (a->type == ATTR_FLOATS || a->type == ATTR_FLOAT)
        return (struct tensor){GPUD_FLOAT32, SHAPE((int64_t)a->count), a->floats};
    const int64_t *codes =
        a->type == ATTR_STRINGS || a->type == ATTR_STRING ? attr_codes(b, a) : NULL;
    if (codes)
        return (struct tensor){GPUD_INT64, SHAPE((int64_t)a->count), codes};
    builder_fail(b, GPUD_INVALID, "attribute '%s' is not a list of numbers", a->name);
    return (struct tensor){GPUD_FLOAT32, SHAPE(0)};
}

struct value *attr_vector(struct builder *b, const struct node *node, const char *name,
                          gpud_dtype dtype)
{
    const struct tensor t = attr_numbers(b, node, name);
    return t.shape.dims[0] ? ir_cast(b, ir_constant(b, t.dtype, t.shape, t.data), dtype) : NULL;
}

static struct value *required_vector(struct builder *b, const struct node *node, const char *name,
                                     gpud_dtype dtype)
{
    struct value *vector = attr_vector(b, node, name, dtype);
    return vector ? vector : builder_fail(b, GPUD_INVALID, "attribute '%s' is missing", name);
}

/* The first of the attributes that is given, in its own type; or NULL. The list ends with NULL. */
static struct value *any_vector(struct builder *b, const struct node *node,
                                const char *const *names)
{
    struct value *vector = NULL;
    for (; *names && !vector; names++)
        vector = attr_vector(b, node, *names, attr_numbers(b, node, *names).dtype);
    return vector;
}

struct value *class_labels(struct builder *b, const struct node *node)
{
    return any_vector(
        b, node,
        (const char *[]){"classlabels_strings", "classlabels_ints", "classlabels_int64s", NULL});
}

/* ---- Scores ---- */

enum transform attr_transform(struct builder *b, const struct node *node)
{
    return attr_choice(b, node, "post_transform", "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT");
}

/* The normal quantile, by the approximation to the inverse of erf that ONNX's reference uses. */
static struct value *probit(struct builder *b, struct value *p)
{
    const double a = 0.147;
    struct value *one = like(b, p, 1), *x = subtract(b, scaled(b, p, 2), one);
    struct value *logs = map1(b, MAP_LOG, multiply(b, subtract(b, one, x), add(b, one, x)));
    struct value *v = add(b, scaled(b, logs, 0.5), like(b, p, 2 / (M_PI * a)));
    struct value *root = map1(b, MAP_SQRT, subtract(b, multiply(b, v, v), scaled(b, logs, 1 / a)));
    struct value *size = map1(b, MAP_SQRT, scaled(b, subtract(b, root, v), 2));
    return ir_where(b, map2(b, MAP_LT, x, like(b, x, 0)), map1(b, MAP_NEG, size), size);
}

/* A softmax in which scores of zero stay zero. */
static struct value *softmax_zero(struct builder *b, struct value *scores)
{
    struct value *is_zero = map2(b, MAP_LE, map1(b, MAP_ABS, scores), like(b, scores, 1e-7));
    struct value *rest = ir_where(b, is_zero, like(b, scores, -INFINITY), scores);
    return ir_where(b, is_zero, like(b, scores, 0), softmax(b, rest, 1U << 1));
}

struct value *transformed(struct builder *b, struct value *scores, enum transform transform)
{
    switch (transform) {
    case TRANSFORM_SOFTMAX:
        return softmax(b, scores, 1U << 1);
    case TRANSFORM_LOGISTIC:
        return map1(b, MAP_SIGMOID, scores);
    case TRANSFORM_SOFTMAX_ZERO:
        return softmax_zero(b, scores);
    case TRANSFORM_PROBIT:
        return probit(b, scores);
    default:
        return scores;
    }
}

struct value *classify(struct builder *b, const struct node *node, struct value *scores,
                       struct value *labels, double total)
{
    const int64_t classes = labels ? value_count(labels) : 0;
    if (classes == 2 && scores->shape.dims[1] == 1) {
        struct value *first = subtract(b, like(b, scores, total), scores);
        scores = ir_concat(b, (struct value *[]){first, scores}, 2, 1);
    }
    if (!labels || scores->shape.dims[1] != classes)
        return builder_fail(b, GPUD_INVALID, "it has %" PRId64 " labels for %" PRId64 " scores",
                            classes, scores->shape.dims[1]);
    node_set_output(node, 1,
                    ir_cast(b, transformed(b, scores, attr_transform(b, node)), GPUD_FLOAT32));
    return take(b, labels, squeeze(b, arg_extreme(b, MAP_MAX, scores, 1, false), 1U << 1), 0);
}

/* ---- Linear models ---- */

static struct value *linear_scores(struct builder *b, const struct node *node)
{
    struct value *x = feature_rows(b, node);
    struct value *weights = required_vector(b, node, "coefficients", x->dtype);
    struct value *intercepts = attr_vector(b, node, "intercepts", x->dtype);
    const int64_t features = x->shape.dims[1], count = value_count(weights);
    if (features == 0 || count % features != 0)
        return builder_fail(b, GPUD_INVALID,
                            "%" PRId64 " coefficients do not fit %" PRId64 " features", count,
                            features);
    weights = ir_reshape(b, weights, SHAPE(count / features, features));
    struct value *scores = ir_matmul(b, x, ir_move_axis(b, weights, 0, 1));
    return intercepts ? add(b, scores, ir_expand(b, intercepts, scores->shape)) : scores;
}

static struct value *lower_linear_regressor(struct builder *b, const struct node *node)
{
    struct value *scores = linear_scores(b, node);
    const int64_t targets = attr_int(b, node, "targets", 1);
    if (scores->shape.dims[1] != targets)
        return builder_fail(b, GPUD_INVALID,
                            "the coefficients are for %" PRId64 " targets, not %" PRId64,
                            scores->shape.dims[1], targets);
    return ir_cast(b, transformed(b, scores, attr_transform(b, node)), GPUD_FLOAT32);
}

static struct value *lower_linear_classifier(struct builder *b, const struct node *node)
{
    return classify(b, node, linear_scores(b, node), class_labels(b, node), 0);
}

/* ---- Features ---- */

/* A list with one value, or one for each feature; or else `fallback`. */
static struct value *per_feature(struct builder *b, const struct node *node, const char *name,
                                 const struct value *x, double fallback)
{
    struct value *vector = attr_vector(b, node, name, x->dtype);
    return vector ? ir_expand(b, vector, x->shape) : like(b, x, fallback);
}

static struct value *lower_scaler(struct builder *b, const struct node *node)
{
    struct value *x = as_feature(b, node_input(b, node, 0));
    x = subtract(b, x, per_feature(b, node, "offset", x, 0));
    return ir_cast(b, multiply(b, x, per_feature(b, node, "scale", x, 1)), GPUD_FLOAT32);
}

static struct value *lower_normalizer(struct builder *b, const struct node *node)
{
    enum {
        BY_MAX,
        BY_L1,
        BY_L2
    };
    const int norm = attr_choice(b, node, "norm", "MAX L1 L2");
    struct value *x = feature_rows(b, node);
    x = norm == BY_MAX ? divide_unless_zero(b, x, ir_reduce(b, MAP_MAX, x, 1U << 1))
                       : unit_norm(b, x, 1U << 1, norm == BY_L2);
    return ir_reshape(b, ir_cast(b, x, GPUD_FLOAT32), node_input(b, node, 0)->shape);
}

static struct value *lower_binarizer(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *y = as_feature(b, x);
    struct value *threshold = like(b, y, attr_float(b, node, "threshold", 0));
    return ir_cast(b, map2(b, MAP_LT, threshold, y), x->dtype);
}

/* x == y, where a NaN equals a NaN. */
static struct value *matches(struct builder *b, struct value *x, struct value *y)
{
    struct value *either = map2(b, MAP_OR, map2(b, MAP_EQ, x, x), map2(b, MAP_EQ, y, y));
    return map2(b, MAP_OR, map2(b, MAP_EQ, x, y), map1(b, MAP_NOT, either));
}

static struct value *lower_imputer(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0);
    const bool floats = dtype_is_float(x->dtype);
    struct value *missing =
        per_feature(b, node, floats ? "replaced_value_float" : "replaced_value_int64", x, 0);
    struct value *values = required_vector(
        b, node, floats ? "imputed_value_floats" : "imputed_value_int64s", x->dtype);
    return ir_where(b, matches(b, x, missing), ir_expand(b, values, x->shape), x);
}

static struct value *lower_array_feature_extractor(struct builder *b, const struct node *node)
{
    struct value *x = node_input(b, node, 0), *indices = node_indices(b, node, 1);
    x = x->shape.rank == 1 ? unsqueeze(b, x, 0) : x;
    require_rank(b, x, "the input", 1, MAX_RANK);
    indices = merge_axes(b, indices, 0, indices->shape.rank);
    return take(b, x, indices, normal_axis(b, -1, x->shape.rank));
}

static struct value *lower_one_hot_encoder(struct builder *b, const struct node *node)
{
    struct value *x = ir_cast(b, node_input(b, node, 0), GPUD_INT64);
    struct value *categories =
        required_vector(b, node, node->takes_strings ? "cats_strings" : "cats_int64s", GPUD_INT64);
    const int last = x->shape.rank;
    struct value *hot = map2(b, MAP_EQ, unsqueeze(b, x, last), categories);
    if (attr_int(b, node, "zeros", 1) == 0) {
        /* An unknown category becomes a bad index, which fails its request. */
        struct value *known = ir_reduce(b, MAP_MAX, hot, 1U << last);
        known = node->taken ? map2(b, MAP_OR, known, map1(b, MAP_NOT, node->taken)) : known;
        struct value *beyond = ir_int(b, GPUD_INT64, value_count(categories));
        hot = ir_gather(b, hot, ir_where(b, known, positions(b, hot, last), beyond), last);
    }
    return ir_cast(b, hot, GPUD_FLOAT32);
}

/* Maps each element of input 0 that is a key to its value. Of equal keys, the last counts. */
static struct value *look_up(struct builder *b, const struct node *node, struct value *keys,
                             struct value *values, bool gives_strings)
{
    struct value *x = node_input(b, node, 0);
    if (!keys || !values || value_count(keys) != value_count(values))
        return builder_fail(b, GPUD_INVALID, "it needs keys, and as many values");
    const bool floats = dtype_is_float(values->dtype);
    const char *name = gives_strings ? "default_string"
                       : floats      ? "default_float"
                                     : "default_int64";
    struct value *fallback = attr_vector(
        b, node, attr_find(node, "default_tensor") ? "default_tensor" : name, values->dtype);
    if (!fallback && gives_strings)
        fallback = ir_int(b, GPUD_INT64, string_code(UNUSED_STRING, strlen(UNUSED_STRING)));
    fallback =
        fallback ? ir_reshape(b, fallback, SCALAR_SHAPE) : like(b, values, floats ? -0.0 : -1);

    const int last = x->shape.rank;
    struct value *hits = matches(b, unsqueeze(b, x, last), ir_cast(b, keys, x->dtype));
    struct value *none = ir_int(b, GPUD_INT64, -1);
    struct value *at = ir_where(b, hits, positions(b, hits, last), none);
    at = squeeze(b, ir_reduce(b, MAP_MAX, at, 1U << last), 1U << last);
    return ir_where(b, map2(b, MAP_EQ, at, none), fallback, take(b, values, at, 0));
}

/* Between strings and integers, in the direction that the input's type implies. */
static struct value *map_strings(struct builder *b, const struct node *node, struct value *strings,
                                 struct value *integers)
{
    return node->takes_strings ? look_up(b, node, strings, integers, false)
                               : look_up(b, node, integers, strings, true);
}

static struct value *lower_category_mapper(struct builder *b, const struct node *node)
{
    return map_strings(b, node, attr_vector(b, node, "cats_strings", GPUD_INT64),
                       attr_vector(b, node, "cats_int64s", GPUD_INT64));
}

static struct value *lower_label_encoder(struct builder *b, const struct node *node)
{
    struct value *classes = attr_vector(b, node, "classes_strings", GPUD_INT64);
    if (classes)
        return map_strings(b, node, classes, positions(b, classes, 0));
    const struct tensor *table = attr_tensor(b, node, "values_tensor");
    return look_up(b, node,
                   any_vector(b, node,
                              (const char *[]){"keys_tensor", "keys_int64s", "keys_floats",
                                               "keys_strings", NULL}),
                   any_vector(b, node,
                              (const char *[]){"values_tensor", "values_int64s", "values_floats",
                                               "values_strings", NULL}),
                   table ? table->is_string
                         : attr_numbers(b, node, "values_strings").shape.dims[0] > 0);
}

static struct value *lower_feature_vectorizer(struct builder *b, const struct node *node)
{
    size_t count;
    const int64_t *widths = attr_ints(b, node, "inputdimensions", &count);
    struct value **parts = builder_alloc(b, count, sizeof *parts);
    if (!parts || count != node->input_count)
        return builder_fail(b, GPUD_INVALID,
                            "attribute 'inputdimensions' needs a width for each input");
    for (size_t i = 0; i < count; i++) {
        struct value *x = ir_cast(b, node_input(b, node, i), GPUD_FLOAT32);
        x = x->shape.rank == 1 ? unsqueeze(b, x, 0) : merge_axes(b, x, 1, x->shape.rank);
        x = ir_slice(b, x, 1, 0, min_i64(x->shape.dims[1], widths[i]), 1);
        parts[i] = builder_failed(b) ? x : ir_pad(b, x, 1, 0, widths[i] - x->shape.dims[1], NULL);
    }
    return ir_concat(b, parts, count, 1);
}

const struct op_def tabular_ops[] = {
    {"ArrayFeatureExtractor", .inputs = {2, 2}, .lower = lower_array_feature_extractor},
    {"Binarizer", .inputs = {1, 1}, .attributes = "threshold", .lower = lower_binarizer},
    {"CategoryMapper", .inputs = {1, 1},
     .attributes = "cats_int64s cats_strings default_int64 default_string",
     .lower = lower_category_mapper},
    {"FeatureVectorizer", .inputs = {1, VARIADIC}, .attributes = "inputdimensions",
     .lower = lower_feature_vectorizer},
    {"Imputer", .inputs = {1, 1},
     .attributes = "imputed_value_floats imputed_value_int64s replaced_value_float "
                   "replaced_value_int64",
     .lower = lower_imputer},
    {"LabelEncoder", .inputs = {1, 1},
     .attributes = "classes_strings default_float default_int64 default_string default_tensor "
                   "keys_floats keys_int64s keys_strings keys_tensor values_floats values_int64s "
                   "values_strings values_tensor",
     .lower = lower_label_encoder},
    {"LinearClassifier", .inputs = {1, 1}, .outputs = 2,
     .attributes = "classlabels_ints classlabels_strings coefficients intercepts multi_class "
                   "post_transform",
     .lower = lower_linear_classifier},
    {"LinearRegressor", .inputs = {1, 1},
     .attributes = "coefficients intercepts post_transform targets",
     .lower = lower_linear_regressor},
    {"Normalizer", .inputs = {1, 1}, .attributes = "norm", .lower = lower_normalizer},
    {"OneHotEncoder", .inputs = {1, 1}, .attributes = "cats_int64s cats_strings zeros",
     .lower = lower_one_hot_encoder},
    {"Scaler", .inputs = {1, 1}, .attributes = "offset scale", .lower = lower_scaler},
    {"ZipMap", .inputs = {1, 1}, .attributes = "classlabels_int64s classlabels_strings",
     .limits = "served as its tensor of probabilities"},
    {0},
};
