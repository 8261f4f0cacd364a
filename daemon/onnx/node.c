#include "onnx/node.h"

#include <inttypes.h>
#include <string.h>

#include "common/string_codes.h"
#include "compiler/fold.h"
#include "onnx/computed.h"
#include "onnx/formula.h"
#include "onnx/operators.h"

bool node_is(const struct node *node, const char *names)
{
    return word_position(names, node->op->name) >= 0;
}

struct value *node_lower_as(struct builder *b, const struct node *node, const char *name,
                            struct value **inputs, size_t count)
{
    struct node other = *node;
    other.op = operators_find(ONNX_DOMAIN, name);
    other.opset = NEWEST_OPSET;
    other.inputs = inputs;
    other.input_count = count;
    if (builder_failed(b))
        return node_input(b, node, SIZE_MAX);
    return other.op->lower ? other.op->lower(b, &other) : map1(b, other.op->map, inputs[0]);
}

struct value *node_optional(const struct node *node, size_t index)
{
    return index < node->input_count ? node->inputs[index] : NULL;
}

struct value *node_input(struct builder *b, const struct node *node, size_t index)
{
    struct value *input = node_optional(node, index);
    return input ? input : builder_fail(b, GPUD_INVALID, "input %zu is missing", index);
}

struct value *node_indices(struct builder *b, const struct node *node, size_t index)
{
    struct value *indices = node_input(b, node, index);
    if (indices->dtype != GPUD_INT32 && indices->dtype != GPUD_INT64)
        return builder_fail(b, GPUD_INVALID, "indices are %s; expected int32 or int64",
                            dtype_name(indices->dtype));
    return node->taken ? ir_where(b, node->taken, indices, like(b, indices, 0)) : indices;
}

int node_ints(struct builder *b, const struct node *node, const char *name, size_t index,
              int64_t *out, int capacity)
{
    struct value *input = node_optional(node, index);
    if (input)
        return fold_ints(b, input, out, capacity);

    size_t count;
    const int64_t *ints = attr_ints(b, node, name, &count);
    if (count > (size_t)capacity) {
        builder_fail(b, GPUD_INVALID, "attribute '%s' has %zu values; expected at most %d", name,
                     count, capacity);
        return 0;
    }
    for (size_t i = 0; i < count; i++)
        out[i] = ints[i];
    return (int)count;
}

int64_t node_int(struct builder *b, const struct node *node, size_t index)
{
    int64_t number;
    if (fold_ints(b, node_input(b, node, index), &number, 1) == 1)
        return number;
    builder_fail(b, GPUD_INVALID, "input %zu is empty; expected one element", index);
    return 0;
}

struct shape node_sizes(struct builder *b, const struct node *node, size_t index)
{
    struct shape shape = SCALAR_SHAPE;
    struct value *list = node_input(b, node, index);
    if (value_count(list) > MAX_RANK || (!is_computed(b, list) && !node->deferred_axes)) {
        shape.rank = fold_sizes(b, list, shape.dims, MAX_RANK);
        return shape;
    }
    for (; shape.rank < value_count(list); shape.rank++) {
        struct value *size = element_of(b, list, shape.rank);
        if (is_computed(b, size) || node->deferred_axes >> shape.rank & 1)
            shape.dims[shape.rank] = computed_size(b, node, size, -1);
        else
            fold_sizes(b, size, &shape.dims[shape.rank], 1);
    }
    return shape;
}

void node_set_output(const struct node *node, size_t index, struct value *value)
{
    if (index < node->output_count)
        node->outputs[index] = value;
}

const struct attribute *attr_find(const struct node *node, const char *name)
{
    for (size_t i = 0; i < node->attribute_count; i++)
        if (strcmp(node->attributes[i].name, name) == 0)
            return &node->attributes[i];
    return NULL;
}

bool attr_is_set(const struct node *node, const char *name)
{
    const struct attribute *found = attr_find(node, name);
    return found && (found->type != ATTR_INT || found->ints[0]);
}

bool attr_require(struct builder *b, const struct node *node, const char *name)
{
    if (attr_find(node, name))
        return true;
    builder_fail(b, GPUD_INVALID, "attribute '%s' is missing", name);
    return false;
}

static const struct attribute *find_typed(struct builder *b, const struct node *node,
                                          const char *name, enum attribute_type type)
{
    static const char *const types[] = {
        [ATTR_FLOAT] = "a float",
        [ATTR_INT] = "an integer",
        [ATTR_STRING] = "a string",
        [ATTR_TENSOR] = "a tensor",
        [ATTR_GRAPH] = "a graph",
        [ATTR_FLOATS] = "a list of floats",
        [ATTR_INTS] = "a list of integers",
        [ATTR_STRINGS] = "a list of strings",
        [ATTR_TYPE] = "a type",
    };
    const struct attribute *found = attr_find(node, name);
    if (!found || found->type == type)
        return found;
    builder_fail(b, GPUD_INVALID, "attribute '%s' is %s; expected %s", name, types[found->type],
                 types[type]);
    return NULL;
}

int64_t attr_int(struct builder *b, const struct node *node, const char *name, int64_t fallback)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_INT);
    return found ? found->ints[0] : fallback;
}

double attr_float(struct builder *b, const struct node *node, const char *name, double fallback)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_FLOAT);
    return found ? found->floats[0] : fallback;
}

const char *attr_string(struct builder *b, const struct node *node, const char *name,
                        const char *fallback)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_STRING);
    return found ? found->strings[0] : fallback;
}

int attr_choice(struct builder *b, const struct node *node, const char *name, const char *choices)
{
    const char *word = attr_string(b, node, name, NULL);
    int position = word ? word_position(choices, word) : 0;
    if (position >= 0)
        return position;
    builder_fail(b, GPUD_UNSUPPORTED, "attribute '%s' is '%s'; expected one of: %s", name, word,
                 choices);
    return 0;
}

int attr_axis(struct builder *b, const struct node *node, const char *name, int64_t fallback,
              int rank)
{
    return normal_axis(b, attr_int(b, node, name, fallback), rank);
}

gpud_dtype attr_dtype(struct builder *b, const struct node *node, const char *name,
                      gpud_dtype fallback)
{
    int64_t number = attr_int(b, node, name, fallback);
    if (number > 0 && number <= INT_MAX && dtype_size((gpud_dtype)number))
        return (gpud_dtype)number;
    builder_fail(b, GPUD_UNSUPPORTED, "attribute '%s' is the unknown type %" PRId64, name, number);
    return GPUD_FLOAT32;
}

const int64_t *attr_ints(struct builder *b, const struct node *node, const char *name,
                         size_t *count)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_INTS);
    *count = found ? found->count : 0;
    return found ? found->ints : NULL;
}

const float *attr_floats(struct builder *b, const struct node *node, const char *name,
                         size_t *count)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_FLOATS);
    *count = found ? found->count : 0;
    return found ? found->floats : NULL;
}

const char *const *attr_strings(struct builder *b, const struct node *node, const char *name,
                                size_t *count)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_STRINGS);
    *count = found ? found->count : 0;
    return found ? found->strings : NULL;
}

const int64_t *attr_codes(struct builder *b, const struct attribute *strings)
{
    int64_t *codes = builder_alloc(b, strings->count, sizeof *codes);
    for (size_t i = 0; codes && i < strings->count; i++)
        codes[i] = string_code(strings->strings[i], strlen(strings->strings[i]));
    return codes;
}

const struct tensor *attr_tensor(struct builder *b, const struct node *node, const char *name)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_TENSOR);
    return found ? found->tensor : NULL;
}

const struct graph *attr_graph(struct builder *b, const struct node *node, const char *name)
{
    const struct attribute *found = find_typed(b, node, name, ATTR_GRAPH);
    return found ? found->graph : NULL;
}

int word_position(const char *list, const char *word)
{
    size_t length = strlen(word);
    for (int position = 0; list && *list; position++) {
        size_t span = strcspn(list, " ");
        if (span == length && memcmp(list, word, length) == 0)
            return position;
        list += span + (list[span] == ' ');
    }
    return -1;
}
