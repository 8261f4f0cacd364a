/* ensemble.c: loads an ensemble's steps, orders them, and lowers them into one graph. */
#include "models/triton/ensemble.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_STEPS 256
#define MAX_NESTING 8
#define NO_TENSOR SIZE_MAX

struct ensemble_step {
    const struct text_field *field;
    const char *name;    /* Of its model. */
    struct digest stamp; /* Of that model's files. */
    struct onnx_model *onnx;
    struct triton_model *triton;
    const struct source *source;
    size_t inputs[MAX_PORTS], outputs[MAX_PORTS]; /* The tensor of each port. */
};

struct ensemble_tensor {
    const char *name;
    const struct port *source; /* For its type. */
    json_t *labels;
};

struct ensemble {
    const char *models;
    struct ensemble_step *steps; /* Each after those that it needs. */
    size_t step_count;
    struct ensemble_tensor *tensors; /* The ensemble's inputs come first. */
    size_t tensor_count;
    size_t outputs[MAX_PORTS];
};

/* ---- The steps' models ---- */

static gpud_status choose_file(const struct text_field *step, const struct listing *listing,
                               const struct model_file **out, gpud_error *err)
{
    int64_t version = field_integer(step, "model_version");
    for (size_t i = listing->count; i-- > 0;) {
        *out = &listing->files[i];
        if (version <= 0 || (uint64_t)version == max_size((*out)->folder, 1))
            return GPUD_OK;
    }
    if (listing->count == 0)
        return error_set(err, GPUD_INVALID, "the model directory has no such model");
    return error_set(err, GPUD_INVALID, "it serves no version %" PRId64, version);
}

static gpud_status load_network(struct ensemble_step *step, const struct model_file *file,
                                struct triton_config *config, struct ensemble_context *context,
                                gpud_error *err)
{
    gpud_status status = GPUD_OK;
    if (config && config->sequences)
        return triton_refuse(err, GPUD_UNSUPPORTED, config->sequences,
                             "sequence_batching is unsupported within an ensemble");
    if (!config || !config->ensemble) {
        char path[PATH_MAX];
        model_file_path(file, config ? config->file_name : NULL, path);
        status = onnx_load(path, &step->onnx, err);
        if (status == GPUD_OK)
            status = onnx_check(step->onnx, NULL, err);
    }
    if (status == GPUD_OK && config)
        status = triton_model_make(config, step->onnx, context, &step->triton, err);
    if (status == GPUD_OK)
        step->source = config ? &step->triton->source : onnx_source(step->onnx);
    return status;
}

static gpud_status load_step(struct ensemble_step *step, struct ensemble_context *context,
                             gpud_error *err)
{
    struct listing listing = {0};
    struct triton_config *config = NULL;
    const struct model_file *file = NULL;
    gpud_status status = model_name_check(step->name, err);
    if (status == GPUD_OK)
        status = directory_find(context->models, step->name, &listing, err);
    step->stamp = listing_stamp(&listing);
    if (status == GPUD_OK)
        status = triton_config_read(&listing, &config, err);
    if (status == GPUD_OK && config)
        status = triton_config_select(config, &listing, err);
    if (status == GPUD_OK)
        status = choose_file(step->field, &listing, &file, err);
    if (status == GPUD_OK)
        status = load_network(step, file, config, context, err);
    if (status == GPUD_OK && !model_file_is_unchanged(file))
        status = error_set(err, GPUD_BUSY, "%s changed while it was being read", file->path);
    triton_config_drop(config);
    region_free(&listing.memory);
    /* A long chain of prefixes would push the cause out of the message. */
    if (status != GPUD_OK && context->depth <= 2)
        error_prefix(err, TRITON_CONFIG ": line %d: step '%.64s'", step->field->line, step->name);
    return status;
}

/* ---- The tensors between them ---- */

static size_t find_tensor(const struct ensemble *ensemble, const char *name)
{
    for (size_t i = 0; i < ensemble->tensor_count; i++) {
        if (strcmp(ensemble->tensors[i].name, name) == 0)
            return i;
    }
    return NO_TENSOR;
}

static gpud_status add_tensor(struct triton_model *model, const struct text_field *field,
                              struct ensemble_tensor tensor, gpud_error *err)
{
    struct ensemble *e = model->ensemble;
    if (find_tensor(e, tensor.name) != NO_TENSOR)
        return triton_refuse(err, GPUD_INVALID, field, "the tensor '%.128s' has two sources",
                             tensor.name);
    e->tensors = region_grow(&model->memory, e->tensors, e->tensor_count, sizeof tensor);
    if (!e->tensors)
        return error_no_memory(err);
    e->tensors[e->tensor_count++] = tensor;
    return GPUD_OK;
}

static gpud_status use_tensor(const struct ensemble *e, const struct text_field *field,
                              const char *name, const struct port *user, size_t *out,
                              gpud_error *err)
{
    *out = find_tensor(e, name);
    if (*out == NO_TENSOR)
        return triton_refuse(err, GPUD_INVALID, field,
                             "the tensor '%.128s' comes from no input and no earlier step", name);
    const struct port *source = e->tensors[*out].source;
    if (source->dtype != user->dtype || source->is_string != user->is_string)
        return triton_refuse(err, GPUD_INVALID, field,
                             "the tensor '%.128s' is %s, and %s is needed", name,
                             port_type_name(source), port_type_name(user));
    return GPUD_OK;
}

static gpud_status check_keys(const struct ensemble_step *step, const char *map,
                              const struct port *ports, size_t count, gpud_error *err)
{
    FIELD_EACH (entry, step->field, map) {
        if (triton_find_port(ports, count, field_text(entry, "key")) == count)
            return triton_refuse(err, GPUD_INVALID, entry, "%s names '%.128s', which '%s' lacks",
                                 map, field_text(entry, "key"), step->name);
    }
    return GPUD_OK;
}

static gpud_status connect_step(struct triton_model *model, struct ensemble_step *step,
                                gpud_error *err)
{
    const struct signature *s = &step->source->signature;
    gpud_status status = check_keys(step, "input_map", s->inputs, s->input_count, err);
    if (status == GPUD_OK)
        status = check_keys(step, "output_map", s->outputs, s->output_count, err);
    for (size_t i = 0; status == GPUD_OK && i < s->input_count; i++) {
        const struct port *port = &s->inputs[i];
        const struct text_field *entry = field_find(step->field, "input_map", "key", port->name);
        status =
            entry ? use_tensor(model->ensemble, entry, field_text(entry, "value"), port,
                               &step->inputs[i], err)
                  : triton_refuse(err, GPUD_INVALID, step->field,
                                  "input_map lacks the input '%s' of '%s'", port->name, step->name);
    }
    for (size_t i = 0; status == GPUD_OK && i < s->output_count; i++) {
        const struct port *port = &s->outputs[i];
        const struct text_field *entry = field_find(step->field, "output_map", "key", port->name);
        struct ensemble_tensor tensor = {field_text(entry, "value"), port,
                                         step->triton ? step->triton->labels[i] : NULL};
        step->outputs[i] = entry ? model->ensemble->tensor_count : NO_TENSOR;
        status = entry ? add_tensor(model, entry, tensor, err) : GPUD_OK;
    }
    return status;
}

static bool is_ready(const struct ensemble *ensemble, const struct ensemble_step *step)
{
    FIELD_EACH (entry, step->field, "input_map") {
        if (find_tensor(ensemble, field_text(entry, "value")) == NO_TENSOR)
            return false;
    }
    return true;
}

/* If no step is ready, connecting the next one says which tensor it lacks. */
static gpud_status order_steps(struct triton_model *model, gpud_error *err)
{
    struct ensemble *e = model->ensemble;
    gpud_status status = GPUD_OK;
    for (size_t done = 0; status == GPUD_OK && done < e->step_count; done++) {
        size_t next = done;
        while (next < e->step_count && !is_ready(e, &e->steps[next]))
            next++;
        if (next > done && next < e->step_count) {
            struct ensemble_step ready = e->steps[next];
            e->steps[next] = e->steps[done];
            e->steps[done] = ready;
        }
        status = connect_step(model, &e->steps[done], err);
    }
    return status;
}

/* ---- The ensemble ---- */

static gpud_status read_ports(struct triton_model *model, const char *side, const struct port **out,
                              size_t *count, gpud_error *err)
{
    const struct triton_config *config = model->config;
    if (!field_get(config->root, side))
        return triton_refuse(err, GPUD_INVALID, config->ensemble, "an ensemble must list its %ss",
                             side);
    struct port *ports =
        region_alloc(&model->memory, field_count(config->root, side), sizeof *ports);
    if (!ports)
        return error_no_memory(err);
    *out = ports;
    FIELD_EACH (tensor, config->root, side) {
        struct port *port = &ports[(*count)++];
        *port = (struct port){field_text(tensor, "name"), triton_dtype(tensor)};
        if (port->dtype == GPUD_NO_DTYPE)
            return triton_refuse(err, GPUD_INVALID, tensor,
                                 "'%.128s' needs a data_type other than TYPE_STRING", port->name);
        if (field_get(tensor, "reshape"))
            return triton_refuse(err, GPUD_UNSUPPORTED, field_get(tensor, "reshape"),
                                 "reshape is unsupported on an ensemble's own tensors");
        gpud_status status = triton_shape(config, tensor, "dims", &port->shape, err);
        if (status != GPUD_OK)
            return status;
    }
    return GPUD_OK;
}

static gpud_status connect(struct triton_model *model, gpud_error *err)
{
    struct ensemble *e = model->ensemble;
    const struct port *port = model->source.signature.inputs;
    gpud_status status = GPUD_OK;
    for (const struct text_field *input = field_get(model->config->root, "input");
         status == GPUD_OK && input; input = field_next(input), port++)
        status = add_tensor(model, input, (struct ensemble_tensor){port->name, port}, err);
    if (status == GPUD_OK)
        status = order_steps(model, err);
    const struct text_field *output = field_get(model->config->root, "output");
    for (size_t i = 0; status == GPUD_OK && output; i++, output = field_next(output)) {
        port = &model->source.signature.outputs[i];
        status = use_tensor(e, output, port->name, port, &e->outputs[i], err);
        model->labels[i] = status == GPUD_OK ? e->tensors[e->outputs[i]].labels : NULL;
    }
    return status;
}

gpud_status ensemble_load(struct triton_model *model, struct ensemble_context *context,
                          gpud_error *err)
{
    const struct text_field *field = model->config->ensemble;
    size_t count = field_count(field, "step");
    context->step_count += (int)count;
    if (context->depth == MAX_NESTING)
        return error_set(err, GPUD_INVALID, "ensembles contain themselves, or nest over %d deep",
                         MAX_NESTING);
    if (context->step_count > MAX_STEPS)
        return triton_refuse(err, GPUD_UNSUPPORTED, field,
                             "an ensemble has at most %d steps in all", MAX_STEPS);
    struct ensemble *e = model->ensemble = region_alloc(&model->memory, 1, sizeof *e);
    if (!e || !(e->steps = region_alloc(&model->memory, count + 1, sizeof *e->steps)))
        return error_no_memory(err);
    e->models = context->models;

    struct signature *s = &model->source.signature;
    gpud_status status = read_ports(model, "input", &s->inputs, &s->input_count, err);
    if (status == GPUD_OK)
        status = read_ports(model, "output", &s->outputs, &s->output_count, err);
    context->depth++;
    for (field = field_get(field, "step"); status == GPUD_OK && field; field = field_next(field)) {
        struct ensemble_step *step = &e->steps[e->step_count++];
        step->field = field;
        step->name = field_text(field, "model_name");
        status = load_step(step, context, err);
    }
    context->depth--;
    return status == GPUD_OK ? connect(model, err) : status;
}

/* Between a model with a batch axis and one without, a first axis of 1 comes or goes. */
static struct value *fit_port(struct builder *b, struct value *x, const struct port *port,
                              const char *model)
{
    struct shape shape = x->shape;
    if (port->any_rank)
        return x;
    if (shape.rank + 1 == port->shape.rank) {
        memmove(shape.dims + 1, shape.dims, (size_t)shape.rank++ * sizeof *shape.dims);
        shape.dims[0] = 1;
    } else if (shape.rank == port->shape.rank + 1 && shape.dims[0] == 1) {
        memmove(shape.dims, shape.dims + 1, (size_t)--shape.rank * sizeof *shape.dims);
    }
    if (!triton_shapes_fit(&shape, &port->shape))
        return builder_fail(b, GPUD_INVALID, "'%s' of %s is %s, and got %s", port->name, model,
                            port_label(port).chars, shape_label(&x->shape).chars);
    return shape.rank == x->shape.rank ? x : ir_reshape(b, x, shape);
}

void ensemble_lower(const struct source *source, struct builder *b, struct value *const *inputs,
                    struct value **outputs)
{
    const struct ensemble *e = CONTAINER_OF(source, struct triton_model, source)->ensemble;
    struct value **tensors = builder_alloc(b, e->tensor_count, sizeof(struct value *));
    for (size_t i = 0; tensors && i < source->signature.input_count; i++)
        tensors[i] = inputs[i];
    for (size_t k = 0; tensors && k < e->step_count && !builder_failed(b); k++) {
        const struct ensemble_step *step = &e->steps[k];
        const struct signature *s = &step->source->signature;
        struct value *given[MAX_PORTS], *results[MAX_PORTS] = {NULL};
        for (size_t i = 0; i < s->input_count; i++)
            given[i] = fit_port(b, tensors[step->inputs[i]], &s->inputs[i], step->name);
        if (!builder_failed(b))
            step->source->lower(step->source, b, given, results);
        for (size_t i = 0; i < s->output_count; i++) {
            if (step->outputs[i] != NO_TENSOR)
                tensors[step->outputs[i]] = results[i];
        }
    }
    for (size_t i = 0; tensors && i < source->signature.output_count && !builder_failed(b); i++)
        outputs[i] =
            fit_port(b, tensors[e->outputs[i]], &source->signature.outputs[i], "the ensemble");
}

bool ensemble_is_current(const struct ensemble *ensemble)
{
    bool is_current = true;
    for (size_t i = 0; is_current && i < ensemble->step_count; i++) {
        const struct ensemble_step *step = &ensemble->steps[i];
        struct listing listing = {0};
        is_current = directory_find(ensemble->models, step->name, &listing, NULL) == GPUD_OK &&
                     digest_equal(listing_stamp(&listing), step->stamp) &&
                     (!step->triton || triton_model_is_current(step->triton, step->triton->config));
        region_free(&listing.memory);
    }
    return is_current;
}

void ensemble_free(struct ensemble *ensemble)
{
    for (size_t i = 0; ensemble && i < ensemble->step_count; i++) {
        triton_model_free(ensemble->steps[i].triton);
        onnx_free(ensemble->steps[i].onnx);
    }
}
