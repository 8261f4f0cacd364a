#include "server/oip/match.h"

#include <string.h>

#include "common/suggest.h"
#include "device/plans/model.h"
#include "server/oip/strings.h"

static gpud_status find_port(const struct model_view *model, bool is_output, const char *name,
                             size_t *port, gpud_error *err)
{
    const struct signature *s = model->signature;
    const struct port *ports = is_output ? s->outputs : s->inputs;
    size_t count = is_output ? s->output_count : s->input_count;
    const char *kind = is_output ? "output" : "input";
    *port = triton_find_port(ports, count, name);
    if (*port < count && model_view_hides_port(model, is_output, *port))
        return error_set(err, GPUD_INVALID, "the %s '%s' belongs to the sequence batcher", kind,
                         name);
    if (*port < count)
        return GPUD_OK;
    struct suggestion nearest = {.typed = name};
    for (size_t i = 0; i < count; i++)
        suggestion_offer(&nearest, ports[i].name);
    if (!nearest.best)
        return error_set(err, GPUD_INVALID, "no %s is named '%.128s'", kind, name);
    return error_set(err, GPUD_INVALID, "no %s is named '%.128s'; the nearest is '%s'", kind, name,
                     nearest.best);
}

/* The size settles one dynamic axis. Of two, the first is taken for a batch of one. */
static gpud_status shape_bare_input(struct call_input *input, const struct signature *signature,
                                    gpud_error *err)
{
    if (signature->input_count != 1)
        return error_set(err, GPUD_INVALID, "a body without JSON is one input, and %zu are needed",
                         signature->input_count);
    const struct port *port = &signature->inputs[0];
    struct shape *shape = &input->shape;
    input->name = port->name;
    input->dtype = port->dtype;
    *shape = port->shape;
    int open_axis = -1;
    bool is_settled = !port->any_rank;
    for (int axis = 0; is_settled && axis < shape->rank; axis++) {
        if (shape->dims[axis] < 0) {
            is_settled = open_axis <= 0;
            open_axis = axis;
            shape->dims[axis] = 1;
        }
    }
    size_t step_bytes = 0;
    if (!is_settled || shape_bytes(shape, dtype_size(port->dtype), &step_bytes, NULL) != GPUD_OK)
        return error_set(err, GPUD_INVALID, "a body without JSON does not tell the shape of %s",
                         port_label(port).chars);
    if (open_axis >= 0 && step_bytes > 0)
        shape->dims[open_axis] = (int64_t)(input->bytes / step_bytes);
    return GPUD_OK;
}

static gpud_status match_inputs(struct oip_call *call, const struct model_view *model,
                                gpud_error *err)
{
    const struct signature *signature = model->signature;
    bool given[MAX_PORTS] = {false};
    for (size_t i = 0; i < call->input_count; i++) {
        struct call_input *input = &call->inputs[i];
        size_t port;
        if (input->dtype == GPUD_NO_DTYPE && shape_bare_input(input, signature, err) != GPUD_OK)
            return GPUD_INVALID;
        if (find_port(model, false, input->name, &port, err) != GPUD_OK)
            return GPUD_INVALID;
        if (given[port])
            return error_set(err, GPUD_INVALID, "input '%s' is given twice", input->name);
        given[port] = true;
        if (input->is_string != signature->inputs[port].is_string)
            return error_set(err, GPUD_INVALID, "input '%s': expected %s, got %s", input->name,
                             port_datatype(&signature->inputs[port]),
                             input->is_string ? STRING_DATATYPE : "numbers");
        if (!request_set_input(&call->request, port, input->dtype, (size_t)input->shape.rank,
                               input->shape.dims,
                               (struct span){.host = input->data, .bytes = input->bytes}))
            return call->request.error.status;
    }
    for (size_t port = 0; port < signature->input_count; port++) {
        if (!given[port] && !model_view_hides_port(model, false, port))
            return error_set(err, GPUD_INVALID, "input '%s' is missing: expected %s",
                             signature->inputs[port].name,
                             port_label(&signature->inputs[port]).chars);
    }
    return GPUD_OK;
}

/* The names are copied, since the model may be gone by the time of the reply. */
static gpud_status want_all_outputs(struct oip_call *call, const struct model_view *model,
                                    gpud_error *err)
{
    const struct signature *signature = model->signature;
    call->outputs = call_alloc(call, signature->output_count, sizeof *call->outputs, err);
    if (!call->outputs)
        return err->status;
    for (size_t port = 0; port < signature->output_count; port++) {
        if (model_view_hides_port(model, true, port))
            continue;
        const char *name = call_keep(call, signature->outputs[port].name, err);
        if (!name)
            return err->status;
        call->outputs[call->output_count++] = (struct call_output){name, call->binary_outputs};
        if (!request_want_output(&call->request, port, SIZE_MAX))
            return call->request.error.status;
    }
    return GPUD_OK;
}

static gpud_status note_strings(struct oip_call *call, const struct model_view *model,
                                gpud_error *err)
{
    for (size_t i = 0; i < call->output_count; i++) {
        struct call_output *output = &call->outputs[i];
        output->is_string = model->signature->outputs[call->request.outputs[i].port].is_string;
        if (output->is_string && output->class_count)
            return error_set(err, GPUD_INVALID, "output '%s' holds strings, which have no classes",
                             output->name);
        if (output->is_string && !call->string_source)
            model_hold(call->string_source = model->served);
    }
    return GPUD_OK;
}

gpud_status match_tensors(struct oip_call *call, const struct model_view *model, gpud_error *err)
{
    gpud_status status = match_inputs(call, model, err);
    if (status == GPUD_OK && call->output_count == 0)
        return want_all_outputs(call, model, err) == GPUD_OK ? note_strings(call, model, err)
                                                             : err->status;
    for (size_t i = 0; status == GPUD_OK && i < call->output_count; i++) {
        size_t port;
        status = find_port(model, true, call->outputs[i].name, &port, err);
        if (status == GPUD_OK && !request_want_output(&call->request, port, SIZE_MAX))
            status = call->request.error.status;
        if (status == GPUD_OK && call->outputs[i].class_count && model->triton)
            call->outputs[i].labels = json_incref(model->triton->labels[port]);
    }
    return status == GPUD_OK ? note_strings(call, model, err) : status;
}
