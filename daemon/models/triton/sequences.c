/* sequences.c: reads `sequence_batching`: which inputs the daemon fills, and with what. */
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "model_config.pb-c.h"
#include "models/triton/model.h"

#define DEFAULT_IDLE_US 1000000
#define MAX_IDLE_US (INT64_MAX / 2000)
#define MAX_STATE_BYTES GIB

static gpud_status take_input(struct triton_model *model, const struct text_field *field,
                              const char *name, gpud_dtype dtype, size_t *port, gpud_error *err)
{
    const struct signature *s = &model->source.signature;
    *port = triton_find_port(s->inputs, s->input_count, name);
    if (*port == s->input_count)
        return triton_refuse(err, GPUD_INVALID, field, "the model has no input named '%.128s'",
                             name);
    if (model->sequences->is_implicit_input[*port])
        return triton_refuse(err, GPUD_INVALID, field, "the input '%s' has two sources", name);
    if (dtype != s->inputs[*port].dtype)
        return triton_refuse(err, GPUD_INVALID, field, "'%s' is %s here, and %s in the model", name,
                             dtype_name(dtype), dtype_name(s->inputs[*port].dtype));
    model->sequences->is_implicit_input[*port] = true;
    return GPUD_OK;
}

static gpud_status read_false_true(const struct text_field *field, struct sequence_control *control,
                                   gpud_error *err)
{
    static const struct {
        const char *name;
        gpud_dtype dtype;
    } lists[] = {{"int32_false_true", GPUD_INT32},
                 {"fp32_false_true", GPUD_FLOAT32},
                 {"bool_false_true", GPUD_BOOL}};
    size_t given = 0;
    for (size_t i = 0; i < ARRAY_LEN(lists); i++) {
        size_t count = field_count(field, lists[i].name), index = 0;
        given += count;
        if (count != 2)
            continue;
        control->dtype = lists[i].dtype;
        FIELD_EACH (value, field, lists[i].name)
            element_set_float(control->dtype, &control->values[index++], 0,
                              control->dtype == GPUD_FLOAT32 ? value->real
                                                             : (double)value->integer);
    }
    if (given != 2 || control->dtype == GPUD_NO_DTYPE)
        return triton_refuse(
            err, GPUD_INVALID, field,
            "a control needs one list of two values, as in fp32_false_true: [0, 1]");
    return GPUD_OK;
}

static gpud_status read_control(struct triton_model *model, const struct text_field *input,
                                struct sequence_control *control, gpud_error *err)
{
    const struct text_field *field = field_get(input, "control");
    if (field_count(input, "control") != 1)
        return triton_refuse(err, GPUD_INVALID, input, "a control_input needs exactly one control");
    control->kind = (enum control_kind)field_integer(field, "kind");
    gpud_status status = GPUD_OK;
    if (control->kind == CONTROL_ID) {
        control->dtype = triton_dtype(field);
        if (dtype_is_float(control->dtype) || dtype_size(control->dtype) < sizeof(int32_t))
            return triton_refuse(
                err, GPUD_INVALID, field,
                "CONTROL_SEQUENCE_CORRID needs an integer data_type of 32 or 64 bits");
    } else {
        status = read_false_true(field, control, err);
    }
    if (status == GPUD_OK)
        status = take_input(model, input, field_text(input, "name"), control->dtype, &control->port,
                            err);
    if (status != GPUD_OK)
        return status;
    const struct port *port = &model->source.signature.inputs[control->port];
    control->shape = !port->any_rank                 ? port->shape
                     : model->config->has_batch_axis ? SHAPE(1, 1)
                                                     : SHAPE(1);
    for (int axis = 0; axis < control->shape.rank; axis++) {
        if (llabs(control->shape.dims[axis]) != 1)
            return triton_refuse(err, GPUD_INVALID, input,
                                 "a control is one element, and '%s' is %s", port->name,
                                 port_label(port).chars);
        control->shape.dims[axis] = 1;
    }
    return GPUD_OK;
}

static gpud_status read_initial_data(struct triton_model *model, const struct text_field *file,
                                     struct sequence_state *state, gpud_error *err)
{
    state->initial = region_alloc(&model->memory, state->bytes + 1, 1);
    if (!state->initial)
        return error_no_memory(err);
    if (!file)
        return GPUD_OK;
    uint8_t *data;
    size_t bytes = 0;
    gpud_status status = triton_read_file(model->config, INITIAL_STATES, file, &data, &bytes, err);
    if (status == GPUD_OK && bytes != state->bytes)
        status = triton_refuse(err, GPUD_INVALID, file, "%s has %zu bytes, and the state has %zu",
                               file->text, bytes, state->bytes);
    if (status == GPUD_OK)
        memcpy(state->initial, data, bytes);
    free(data);
    return status;
}

static gpud_status read_first_shape(const struct triton_model *model,
                                    const struct text_field *field, struct sequence_state *state,
                                    gpud_error *err)
{
    const struct triton_config *config = model->config;
    const struct text_field *initial = field_get(field, "initial_state");
    const struct port *port = &model->source.signature.inputs[state->input];
    struct shape declared;
    if (triton_shape(config, field, "dims", &declared, err) != GPUD_OK ||
        triton_shape(config, initial ? initial : field, "dims", &state->shape, err) != GPUD_OK)
        return err->status;
    if (initial && (field_next(initial) || triton_dtype(initial) != state->dtype ||
                    !triton_shapes_fit(&declared, &state->shape)))
        return triton_refuse(err, GPUD_INVALID, initial,
                             "expected one initial_state, with the state's data_type and dims");
    state->is_fixed = true;
    for (int axis = 0; axis < declared.rank; axis++) {
        state->is_fixed &= declared.dims[axis] >= 0 || (axis == 0 && config->has_batch_axis);
        state->shape.dims[axis] = llabs(state->shape.dims[axis]);
    }
    if (!port->any_rank && !triton_shapes_fit(&port->shape, &state->shape))
        return triton_refuse(err, GPUD_INVALID, field, "'%s' starts as %s, and is %s in the model",
                             port->name, shape_label(&state->shape).chars, port_label(port).chars);
    state->bytes = (size_t)shape_count(&state->shape) * dtype_size(state->dtype);
    if (state->bytes > MAX_STATE_BYTES)
        return triton_refuse(err, GPUD_UNSUPPORTED, field, "a state has at most %s",
                             bytes_label(MAX_STATE_BYTES).chars);
    return GPUD_OK;
}

static gpud_status read_state(struct triton_model *model, const struct text_field *field,
                              struct sequence_state *state, gpud_error *err)
{
    const struct signature *s = &model->source.signature;
    const char *input = field_text(field, "input_name"), *output = field_text(field, "output_name");
    state->dtype = triton_dtype(field);
    state->output = triton_find_port(s->outputs, s->output_count, output);
    if (state->output == s->output_count || s->outputs[state->output].dtype != state->dtype)
        return triton_refuse(err, GPUD_INVALID, field, "the model has no %s output named '%.128s'",
                             dtype_name(state->dtype), output);
    if (field_find(model->config->sequences, "state", "output_name", output) != field)
        return triton_refuse(err, GPUD_INVALID, field, "the output '%s' is two states", output);
    if (take_input(model, field, input, state->dtype, &state->input, err) != GPUD_OK ||
        read_first_shape(model, field, state, err) != GPUD_OK)
        return err->status;
    struct sequence_spec *spec = model->sequences;
    spec->is_implicit_output[state->output] =
        !field_find(model->config->root, "output", "name", output);

    digest_add(&spec->layout, input, strlen(input));
    const uint64_t facts[] = {state->dtype, state->is_fixed,
                              spec->is_implicit_output[state->output]};
    digest_add(&spec->layout, state->shape.dims, (size_t)state->shape.rank * sizeof(int64_t));
    digest_add(&spec->layout, facts, sizeof facts);
    return read_initial_data(model, field_get(field_get(field, "initial_state"), "data_file"),
                             state, err);
}

gpud_status triton_read_sequences(struct triton_model *model, gpud_error *err)
{
    _Static_assert((int)CONTROL_ID ==
                       TRITON__SEQUENCE_BATCHING__CONTROL__KIND__CONTROL_SEQUENCE_CORRID,
                   "The kinds have the file's numbers.");
    const struct text_field *field = model->config->sequences;
    struct region *memory = &model->memory;
    struct sequence_spec *spec = model->sequences = region_alloc(memory, 1, sizeof *spec);
    if (!spec ||
        !(spec->controls = region_alloc(memory, field_count(field, "control_input") + 1,
                                        sizeof *spec->controls)) ||
        !(spec->states =
              region_alloc(memory, field_count(field, "state") + 1, sizeof *spec->states)))
        return error_no_memory(err);
    int64_t idle_us = min_i64(field_integer(field, "max_sequence_idle_microseconds"), MAX_IDLE_US);
    spec->idle_ns = (uint64_t)(idle_us ? idle_us : DEFAULT_IDLE_US) * NS_PER_US;
    FIELD_EACH (input, field, "control_input") {
        if (read_control(model, input, &spec->controls[spec->control_count++], err) != GPUD_OK)
            return err->status;
    }
    FIELD_EACH (state, field, "state") {
        if (read_state(model, state, &spec->states[spec->state_count++], err) != GPUD_OK)
            return err->status;
    }
    return GPUD_OK;
}
