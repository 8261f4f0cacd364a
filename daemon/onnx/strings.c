/* strings.c: follows strings through a graph. Each is lowered as its int64 code
 * (common/string_codes.h), which only the operators that move or look up elements may be given. */
#include <string.h>

#include "onnx/reader.h"

/* These take strings, and give numbers unless an attribute says otherwise. */
#define READERS "CategoryMapper Equal LabelEncoder OneHotEncoder Shape Size"

gpud_status reader_note_string(struct onnx_reader *r, const char *text)
{
    struct onnx_model *model = r->model;
    if (names_find(&r->strings, text))
        return GPUD_OK;
    const char **all =
        region_grow(&model->region, model->strings, model->string_count, sizeof text);
    if (!all || !names_set(&r->strings, text, model))
        return error_no_memory(r->err);
    model->strings = all;
    all[model->string_count++] = text;
    return GPUD_OK;
}

static bool holds_strings(const struct attribute *a)
{
    if (a && a->type == ATTR_TENSOR)
        return a->tensor->is_string;
    return a && (a->type == ATTR_STRINGS || a->type == ATTR_STRING) && a->count > 0;
}

static bool casts_to_string(const struct node *node)
{
    const struct attribute *to = attr_find(node, "to");
    return node_is(node, "Cast") && to && to->type == ATTR_INT && to->ints[0] == STRING_TYPE;
}

/* Notes the strings that the node's attributes can put in its first output. */
static gpud_status note_results(struct onnx_reader *r, const struct node *node, bool takes_strings,
                                bool *gives_strings)
{
    static const char results[] =
        "classlabels_strings value value_string value_strings values_strings values_tensor";
    gpud_status status = GPUD_OK;
    for (const struct attribute *a = node->attributes; a < node->attributes + node->attribute_count;
         a++) {
        const bool is_table =
            !takes_strings && (node_is(node, "CategoryMapper LabelEncoder") &&
                               word_position("cats_strings classes_strings", a->name) >= 0);
        if (!holds_strings(a) || node_is(node, "ZipMap") ||
            (!is_table && word_position(results, a->name) < 0))
            continue;
        *gives_strings = true;
        for (size_t i = 0; a->type != ATTR_TENSOR && status == GPUD_OK && i < a->count; i++)
            status = reader_note_string(r, a->strings[i]);
    }
    const struct attribute *fallback = attr_find(node, "default_string");
    if (status == GPUD_OK && *gives_strings && node_is(node, "CategoryMapper LabelEncoder"))
        status = reader_note_string(
            r, fallback && fallback->type == ATTR_STRING ? fallback->strings[0] : UNUSED_STRING);
    return status;
}

static gpud_status follow_node(struct onnx_reader *r, struct graph_node *n)
{
    struct node *node = &n->node;
    bool takes = false, gives = false, captures = false;
    for (size_t i = 0; i < node->input_count; i++)
        takes |= n->inputs[i] && n->inputs[i]->is_string;
    for (size_t i = 0; i < n->capture_count; i++)
        captures |= n->captures[i]->is_string;
    const bool moves = node_is(node, MOVING_OPERATORS) || casts_to_string(node);
    if (captures || (takes && !moves && !node_is(node, READERS)))
        return reader_note_lack(r, n->origin, node->op->name, "the type string");
    if (casts_to_string(node) && !takes)
        return reader_note_lack(r, n->origin, node->op->name, "turning numbers into strings");
    node->takes_strings = takes;
    gpud_status status = note_results(r, node, takes, &gives);
    for (size_t i = 0; i < node->output_count; i++)
        if (n->outputs[i])
            n->outputs[i]->is_string = (takes && moves) || (gives && i == 0);
    return status;
}

static gpud_status check_nested_output(struct onnx_reader *r, const struct slot *slot,
                                       const char *origin)
{
    return slot->is_string ? reader_note_lack(r, origin, NULL, "the type string") : GPUD_OK;
}

gpud_status read_strings(struct onnx_reader *r)
{
    struct onnx_model *model = r->model;
    struct signature *signature = &model->source.signature;
    gpud_status status = reader_follow(r, (struct follower){follow_node, check_nested_output});
    bool gives_strings = false;
    for (size_t i = 0; status == GPUD_OK && !model->lack_count && i < signature->output_count;
         i++) {
        const struct port *port = &signature->outputs[i];
        gives_strings |= port->is_string;
        if (port->is_string != model->graph.outputs[i]->is_string)
            return error_set(r->err, GPUD_INVALID,
                             "output '%s' is declared as %s, but is computed as %s", port->name,
                             port->is_string ? "strings" : "numbers",
                             port->is_string ? "numbers" : "strings");
    }
    if (status != GPUD_OK || !gives_strings)
        return status;
    return string_table_init(&signature->strings, model->strings, model->string_count,
                             &model->region, r->err);
}
