/* Operators that make a tensor from attributes and sizes. */
#include <math.h>

#include "compiler/fold.h"
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/graph.h"
#include "onnx/operators.h"

enum window {
    HANN,
    HAMMING,
    BLACKMAN
};

static struct value *lower_constant(struct builder *b, const struct node *node)
{
    if (node->attribute_count != 1)
        return builder_fail(b, GPUD_INVALID, "it has %zu values; expected 1",
                            node->attribute_count);
    const struct attribute *value = &node->attributes[0];
    switch (value->type) {
    case ATTR_FLOAT:
        return ir_constant(b, GPUD_FLOAT32, SCALAR_SHAPE, value->floats);
    case ATTR_FLOATS:
        return ir_constant(b, GPUD_FLOAT32, SHAPE((int64_t)value->count), value->floats);
    case ATTR_INT:
        return ir_constant(b, GPUD_INT64, SCALAR_SHAPE, value->ints);
    case ATTR_INTS:
        return ir_constant(b, GPUD_INT64, SHAPE((int64_t)value->count), value->ints);
    case ATTR_STRING:
        return ir_constant(b, GPUD_INT64, SCALAR_SHAPE, attr_codes(b, value));
    case ATTR_STRINGS:
        return ir_constant(b, GPUD_INT64, SHAPE((int64_t)value->count), attr_codes(b, value));
    case ATTR_TENSOR:
        return graph_lower_tensor(b, value->tensor);
    default:
        return builder_fail(b, GPUD_INVALID, "attribute '%s' holds no numbers", value->name);
    }
}

static struct value *lower_constant_of_shape(struct builder *b, const struct node *node)
{
    const struct tensor *value = attr_tensor(b, node, "value");
    struct value *one = value ? graph_lower_tensor(b, value) : ir_float(b, GPUD_FLOAT32, 0);
    return ir_expand(b, ir_reshape(b, one, SCALAR_SHAPE), node_sizes(b, node, 0));
}

/* These two return -1 if the count is undefined or too large. */
static int64_t count_integers(int64_t start, int64_t limit, int64_t step)
{
    int64_t distance;
    if (step == 0 || __builtin_sub_overflow(limit, start, &distance) || distance == INT64_MIN)
        return -1;
    if (distance == 0 || (distance < 0) != (step < 0))
        return 0;
    return distance / step + (distance % step != 0);
}

static int64_t count_floats(struct builder *b, struct value *const bounds[3])
{
    double numbers[3];
    for (int i = 0; i < 3; i++) {
        const void *data = fold_data(b, bounds[i]);
        numbers[i] = data && !builder_failed(b) ? element_get_float(bounds[i]->dtype, data, 0) : 0;
    }
    /* Rounding the distance to the tensors' type is what makes 0.1 to 0.3 by 0.1 two steps. */
    double distance = numbers[1] - numbers[0];
    double count =
        ceil((bounds[0]->dtype == GPUD_FLOAT32 ? (float)distance : distance) / numbers[2]);
    return isfinite(count) && count < 0x1p62 ? (int64_t)fmax(count, 0) : -1;
}

static int64_t count_computed(struct builder *b, const struct node *node,
                              struct value *const bounds[3])
{
    int64_t distance;
    if (!dtype_is_float(bounds[0]->dtype) && !is_computed(b, bounds[2]) && !node->deferred_axes &&
        constant_difference(b, element_of(b, bounds[1], 0), element_of(b, bounds[0], 0), &distance))
        return count_integers(0, distance, node_int(b, node, 2));
    struct value *steps = ir_cast(b, subtract(b, bounds[1], bounds[0]), GPUD_FLOAT64);
    steps = map1(b, MAP_CEIL, divide(b, steps, ir_cast(b, bounds[2], GPUD_FLOAT64)));
    return computed_size(b, node, steps, -1);
}

static int64_t count_steps(struct builder *b, const struct node *node,
                           struct value *const bounds[3])
{
    if (node->deferred_axes || is_computed(b, bounds[0]) || is_computed(b, bounds[1]) ||
        is_computed(b, bounds[2]))
        return count_computed(b, node, bounds);
    if (dtype_is_float(bounds[0]->dtype))
        return count_floats(b, bounds);
    return count_integers(node_int(b, node, 0), node_int(b, node, 1), node_int(b, node, 2));
}

static struct value *lower_range(struct builder *b, const struct node *node)
{
    gpud_dtype dtype = node_input(b, node, 0)->dtype;
    struct value *bounds[3];
    for (size_t i = 0; i < 3; i++)
        bounds[i] = ir_reshape(b, widened(b, node_input(b, node, i)), SCALAR_SHAPE);
    /* TensorFlow numbers the rows in int32. */
    const bool may_number = dtype == GPUD_INT64 || (dtype == GPUD_INT32 && builder_is_symbolic(b) &&
                                                    !is_computed(b, bounds[1]));
    if (may_number && !is_computed(b, bounds[0]) && !is_computed(b, bounds[2]) &&
        node_int(b, node, 0) == 0 && node_int(b, node, 2) == 1) {
        int64_t limit = 0; /* It may count rows. */
        if (node->deferred_axes || is_computed(b, bounds[1]))
            limit = computed_size(b, node, bounds[1], -1);
        else
            fold_sizes(b, bounds[1], &limit, 1);
        return ir_cast(b, ir_iota(b, max_i64(limit, 0)), dtype);
    }
    int64_t count = count_steps(b, node, bounds);
    if (count < 0)
        return builder_fail(b, GPUD_INVALID, "the step is 0, or the range has no end");
    struct value *steps = ir_cast(b, ir_iota(b, count), bounds[0]->dtype);
    return ir_cast(b, add(b, bounds[0], multiply(b, steps, bounds[2])), dtype);
}

/* The sum of weights[k] * cos(2 pi k n / period). */
static struct value *lower_window(struct builder *b, const struct node *node)
{
    static const double weights[][3] = {
        [HANN] = {0.5, -0.5},
        [HAMMING] = {25.0 / 46, -21.0 / 46},
        [BLACKMAN] = {0.42, -0.5, 0.08},
    };
    int64_t size = node_int(b, node, 0);
    double period = (double)size - !attr_int(b, node, "periodic", 1);
    struct value *at = ir_cast(b, ir_iota(b, size), GPUD_FLOAT64), *sum = like(b, at, 0);
    for (int k = 0; k < 3; k++) {
        struct value *wave = map1(b, MAP_COS, scaled(b, at, 2 * M_PI * k / period));
        sum = add(b, sum, scaled(b, wave, weights[node->op->variant][k]));
    }
    return ir_cast(b, sum, attr_dtype(b, node, "output_datatype", GPUD_FLOAT32));
}

#define WINDOW .inputs = {1, 1}, .attributes = "output_datatype periodic", .lower = lower_window

const struct op_def constant_ops[] = {
    {"BlackmanWindow", WINDOW, .variant = BLACKMAN},
    {"Constant",
     .attributes = "value value_float value_floats value_int value_ints value_string value_strings",
     .lower = lower_constant},
    {"ConstantOfShape", .inputs = {1, 1}, .attributes = "value", .lower = lower_constant_of_shape},
    {"HammingWindow", WINDOW, .variant = HAMMING},
    {"HannWindow", WINDOW, .variant = HANN},
    {"Range", .inputs = {3, 3}, .attributes = "stash_type", .lower = lower_range},
    {0},
};
