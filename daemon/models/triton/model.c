#include "models/triton/model.h"

#include <stdlib.h>
#include <string.h>

#include "model_config.pb-c.h"
#include "models/triton/ensemble.h"

/* How one of the model's ports relates to the network's. */
struct port_mapping {
    size_t port;
    bool reshapes;
    struct shape outer, inner; /* The nth -1 of one is the nth of the other. */
};

size_t triton_find_port(const struct port *ports, size_t count, const char *name)
{
    size_t index = 0;
    while (index < count && strcmp(ports[index].name, name) != 0)
        index++;
    return index;
}

bool triton_shapes_fit(const struct shape *a, const struct shape *b)
{
    bool fit = a->rank == b->rank;
    for (int axis = 0; fit && axis < a->rank; axis++)
        fit = a->dims[axis] < 0 || b->dims[axis] < 0 || a->dims[axis] == b->dims[axis];
    return fit;
}

/* ---- Lowering ---- */

static struct value *reshape(struct builder *b, struct value *x, const struct shape *from,
                             struct shape to)
{
    if (!triton_shapes_fit(&x->shape, from))
        return builder_fail(b, GPUD_INVALID, TRITON_CONFIG " reshapes %s, and got %s",
                            shape_label(from).chars, shape_label(&x->shape).chars);
    for (int axis = 0, next = 0; axis < to.rank; axis++) {
        if (to.dims[axis] >= 0)
            continue;
        while (from->dims[next] >= 0)
            next++;
        to.dims[axis] = x->shape.dims[next++];
    }
    return ir_reshape(b, x, to);
}

static void lower(const struct source *source, struct builder *b, struct value *const *inputs,
                  struct value **outputs)
{
    const struct triton_model *model = CONTAINER_OF(source, struct triton_model, source);
    struct value *given[MAX_PORTS], *results[MAX_PORTS] = {NULL};
    for (size_t i = 0; i < source->signature.input_count; i++) {
        const struct port_mapping *m = &model->inputs[i];
        given[m->port] = m->reshapes ? reshape(b, inputs[i], &m->outer, m->inner) : inputs[i];
    }
    if (!builder_failed(b))
        model->network->lower(model->network, b, given, results);
    for (size_t i = 0; i < source->signature.output_count && !builder_failed(b); i++) {
        const struct port_mapping *m = &model->outputs[i];
        struct value *result = results[m->port];
        outputs[i] = m->reshapes ? reshape(b, result, &m->inner, m->outer) : result;
    }
}

/* ---- Ports ---- */

/* Both have as many sizes of -1, and as many elements before, between and after them. */
static bool can_reshape(const struct shape *a, const struct shape *b)
{
    for (int i = 0, k = 0;; i++, k++) {
        int64_t count_a = 1, count_b = 1;
        for (; i < a->rank && a->dims[i] >= 0; i++)
            count_a *= a->dims[i];
        for (; k < b->rank && b->dims[k] >= 0; k++)
            count_b *= b->dims[k];
        if (count_a != count_b || i == a->rank || k == b->rank)
            return count_a == count_b && i == a->rank && k == b->rank;
    }
}

static gpud_status read_shapes(const struct triton_config *config, const struct text_field *tensor,
                               const struct port *port, struct port_mapping *m, gpud_error *err)
{
    const struct text_field *reshaped = field_get(tensor, "reshape");
    gpud_status status = triton_shape(config, tensor, "dims", &m->outer, err);
    m->inner = m->outer;
    if (status == GPUD_OK && reshaped)
        status = triton_shape(config, reshaped, "shape", &m->inner, err);
    if (status != GPUD_OK)
        return status;
    /* The file has no way to declare a scalar but as [1]. */
    bool is_scalar = !port->any_rank && port->shape.rank == 0 && shape_equal(&m->inner, &SHAPE(1));
    m->inner = is_scalar ? SCALAR_SHAPE : m->inner;
    m->reshapes = reshaped || is_scalar;
    if (reshaped && !can_reshape(&m->outer, &m->inner))
        return triton_refuse(err, GPUD_INVALID, reshaped, "cannot reshape %s to %s",
                             shape_label(&m->outer).chars, shape_label(&m->inner).chars);
    if (!port->any_rank && !triton_shapes_fit(&port->shape, &m->inner))
        return triton_refuse(err, GPUD_INVALID, tensor,
                             "'%s' is %s by its dims and max_batch_size, and %s in the model",
                             port->name, shape_label(&m->inner).chars, port_label(port).chars);
    return GPUD_OK;
}

/* `port` starts as the network's. A size is fixed if either the file or the network fixes it. */
static gpud_status map_port(const struct triton_config *config, const struct text_field *tensor,
                            struct port *port, struct port_mapping *m, gpud_error *err)
{
    gpud_dtype dtype = triton_dtype(tensor);
    const bool is_string = field_integer(tensor, "data_type") == TRITON__DATA_TYPE__TYPE_STRING;
    if (is_string ? !port->is_string
                  : dtype != GPUD_NO_DTYPE && (dtype != port->dtype || port->is_string))
        return triton_refuse(err, GPUD_INVALID, field_get(tensor, "data_type"),
                             "'%s' has the data_type %s, and is %s in the model", port->name,
                             field_text(tensor, "data_type"), port_type_name(port));
    if (!field_get(tensor, "dims"))
        return GPUD_OK;
    gpud_status status = read_shapes(config, tensor, port, m, err);
    if (status != GPUD_OK)
        return status;
    const struct port own = *port;
    *port = (struct port){own.name, own.dtype, .shape = m->outer, .is_string = own.is_string};
    for (int axis = 0, inner = 0; !own.any_rank && axis < m->outer.rank; axis++) {
        if (m->outer.dims[axis] >= 0)
            continue;
        while (m->inner.dims[inner] >= 0)
            inner++;
        port->shape.dims[axis] = own.shape.dims[inner];
        port->axis_names[axis] = own.axis_names[inner++];
    }
    return GPUD_OK;
}

/* Keeps the network's order. If the file lists outputs, only those and a sequence's states stay. */
static gpud_status map_ports(struct triton_model *model, bool are_outputs, gpud_error *err)
{
    const struct triton_config *config = model->config;
    const struct signature *own = &model->network->signature;
    const char *side = are_outputs ? "output" : "input";
    const struct port *from = are_outputs ? own->outputs : own->inputs;
    size_t count = are_outputs ? own->output_count : own->input_count, kept = 0;
    FIELD_EACH (tensor, config->root, side) {
        if (triton_find_port(from, count, field_text(tensor, "name")) == count)
            return triton_refuse(err, GPUD_INVALID, tensor, "the model has no %s named '%.128s'",
                                 side, field_text(tensor, "name"));
    }
    struct port *ports = region_alloc(&model->memory, count + 1, sizeof *ports);
    struct port_mapping *mappings = region_alloc(&model->memory, count + 1, sizeof *mappings);
    if (!ports || !mappings)
        return error_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        const struct text_field *tensor = field_find(config->root, side, "name", from[i].name);
        if (!tensor && are_outputs && field_get(config->root, side) &&
            !field_find(config->sequences, "state", "output_name", from[i].name))
            continue;
        ports[kept] = from[i];
        mappings[kept].port = i;
        gpud_status status = map_port(config, tensor, &ports[kept], &mappings[kept], err);
        if (status != GPUD_OK)
            return status;
        kept++;
    }
    struct signature *signature = &model->source.signature;
    signature->strings = own->strings;
    *(are_outputs ? &signature->outputs : &signature->inputs) = ports;
    *(are_outputs ? &signature->output_count : &signature->input_count) = kept;
    *(are_outputs ? &model->outputs : &model->inputs) = mappings;
    return GPUD_OK;
}

/* ---- The model ---- */

gpud_status triton_model_make(struct triton_config *config, const struct onnx_model *onnx,
                              struct ensemble_context *context, struct triton_model **out,
                              gpud_error *err)
{
    struct triton_model *model = *out = calloc(1, sizeof *model);
    if (!model)
        return error_no_memory(err);
    model->config = triton_config_hold(config);
    model->network = onnx ? onnx_source(onnx) : NULL;
    model->source.lower = onnx ? lower : ensemble_lower;
    if (onnx) {
        model->source.lent = onnx_source(onnx)->lent;
        model->source.lent_count = onnx_source(onnx)->lent_count;
    }
    gpud_status status = onnx ? map_ports(model, false, err) : ensemble_load(model, context, err);
    if (status == GPUD_OK && onnx)
        status = map_ports(model, true, err);
    if (status == GPUD_OK && config->sequences)
        status = triton_read_sequences(model, err);
    for (size_t i = 0; status == GPUD_OK && i < model->source.signature.output_count; i++) {
        json_t *labels = json_object_get(config->labels, model->source.signature.outputs[i].name);
        model->labels[i] = labels ? labels : model->labels[i];
    }
    if (status != GPUD_OK) {
        triton_model_free(model);
        *out = NULL;
    }
    return status;
}

gpud_status triton_model_new(struct triton_config *config, const struct onnx_model *onnx,
                             const char *models, struct triton_model **out, gpud_error *err)
{
    return triton_model_make(config, onnx, &(struct ensemble_context){models}, out, err);
}

bool triton_model_is_current(const struct triton_model *model, const struct triton_config *config)
{
    if (!model || !config)
        return !model && !config;
    return digest_equal(model->config->digest, config->digest) &&
           (!model->ensemble || ensemble_is_current(model->ensemble));
}

void triton_model_free(struct triton_model *model)
{
    if (!model)
        return;
    ensemble_free(model->ensemble);
    triton_config_drop(model->config);
    region_free(&model->memory);
    free(model);
}
