#include <stdio.h>
#include <string.h>

#include "onnx/reader.h"

static const char *lacks_type(const Pb__Type *type)
{
    if (type->tensor_type)
        return reader_lacks_dtype(type->tensor_type->elem_type);
    if (type->has_sequence_type)
        return "a sequence";
    if (type->has_map_type)
        return "a map";
    return type->has_optional_type ? "an optional value" : "anything but a dense tensor";
}

static bool is_made_by(const struct slot *slot, const char *name)
{
    const struct graph_node *n = slot_made_by(slot, name);
    return n && n->node.input_count == 1;
}

/* How many labels the ZipMap that makes this output has; 0 if none does. */
static int64_t zipped_classes(const struct slot *slot)
{
    while (is_made_by(slot, "Identity"))
        slot = slot->producer->inputs[0];
    if (!is_made_by(slot, "ZipMap") || slot->producer->node.attribute_count == 0)
        return 0;
    return (int64_t)slot->producer->node.attributes[0].count;
}

static gpud_status read_shape(struct onnx_reader *r, const Pb__Shape *proto, struct port *port)
{
    if (proto->n_dim > GPUD_MAX_RANK)
        return error_set(r->err, GPUD_INVALID, "it has %zu axes; the limit is %d", proto->n_dim,
                         GPUD_MAX_RANK);
    struct shape least = {.rank = (int)proto->n_dim};
    port->shape.rank = least.rank;
    for (int axis = 0; axis < least.rank; axis++) {
        const Pb__Dimension *dim = proto->dim[axis];
        int64_t size = port->shape.dims[axis] = dim->has_dim_value ? dim->dim_value : -1;
        least.dims[axis] = size == -1 ? 1 : size;

        /* Some exporters give one such name to all dynamic axes, equal or not. */
        if (size != -1 || !*dim->dim_param || word_position("? None -1", dim->dim_param) >= 0)
            continue;
        port->axis_names[axis] = region_strdup(&r->model->region, dim->dim_param);
        if (!port->axis_names[axis])
            return error_no_memory(r->err);
    }
    size_t bytes;
    return shape_bytes(&least, 1, &bytes, r->err);
}

static gpud_status read_port(struct onnx_reader *r, const char *kind, const Pb__ValueInfo *proto,
                             const struct slot *slot, struct port *port)
{
    char subject[160];
    snprintf(subject, sizeof subject, "%s '%.120s'", kind, proto->name);
    port->name = region_strdup(&r->model->region, proto->name);
    if (!port->name)
        return error_no_memory(r->err);
    int64_t classes = zipped_classes(slot);
    if (classes) {
        port->dtype = GPUD_FLOAT32;
        port->shape = SHAPE(-1, classes);
        return GPUD_OK;
    }
    if (!proto->type)
        return error_set(r->err, GPUD_INVALID, "%s has no type", subject);

    const char *lacks = slot->lacks ? slot->lacks : lacks_type(proto->type);
    const Pb__TensorType *type = proto->type->tensor_type;
    port->any_rank = lacks || !type->shape;
    if (lacks)
        return reader_note_lack(r, subject, NULL, lacks);
    port->is_string = type->elem_type == STRING_TYPE;
    port->dtype = port->is_string ? GPUD_INT64 : (gpud_dtype)type->elem_type;
    if (narrow_find(type->elem_type))
        port->dtype = narrow_find(type->elem_type)->dtype;
    gpud_status status = type->shape ? read_shape(r, type->shape, port) : GPUD_OK;
    if (status != GPUD_OK)
        error_prefix(r->err, "%s", subject);
    return status;
}

gpud_status read_ports(struct onnx_reader *r, const Pb__Graph *proto)
{
    struct graph *graph = &r->model->graph;
    size_t count = 0;
    for (size_t i = 0; i < graph->input_count; i++)
        count += graph->inputs[i] != NULL;
    if (count > MAX_PORTS || graph->output_count > MAX_PORTS)
        return error_set(r->err, GPUD_UNSUPPORTED,
                         "the model has %zu inputs and %zu outputs; the limit is %d of each", count,
                         graph->output_count, MAX_PORTS);
    if (graph->output_count == 0)
        return error_set(r->err, GPUD_INVALID, "the model has no outputs");
    struct port *ports =
        region_alloc(&r->model->region, count + graph->output_count, sizeof *ports);
    if (!ports)
        return error_no_memory(r->err);
    r->model->source.signature =
        (struct signature){count, graph->output_count, ports, ports + count};

    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < graph->input_count; i++) {
        if (!graph->inputs[i])
            continue;
        status = read_port(r, "input", proto->input[i], graph->inputs[i], ports);
        graph->inputs[i]->is_string = ports++->is_string;
        if (status == GPUD_OK && proto->input[i]->type->tensor_type)
            graph->inputs[i]->narrow = narrow_find(proto->input[i]->type->tensor_type->elem_type);
    }
    for (size_t i = 0; status == GPUD_OK && i < graph->output_count; i++)
        status = read_port(r, "output", proto->output[i], graph->outputs[i], ports++);
    return status;
}
