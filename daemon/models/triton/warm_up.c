/* warm_up.c: turns `model_warmup` into calls to compile for. Their data matters only where it is
 * small enough to decide a shape. */
#include <stdlib.h>
#include <string.h>

#include "models/triton/model.h"

static gpud_status read_data(const struct triton_config *config, const struct text_field *file,
                             size_t bytes, char *out, gpud_error *err)
{
    uint8_t *data;
    size_t file_bytes = 0;
    gpud_status status = triton_read_file(config, "warmup/", file, &data, &file_bytes, err);
    /* The file has one row, and each row gets a copy. */
    for (size_t i = 0; status == GPUD_OK && file_bytes > 0 && i < bytes; i++)
        out[i] = (char)data[i % file_bytes];
    free(data);
    return status;
}

/* Without `input`, the port has its own shape, with 1 on each dynamic axis. */
static gpud_status read_argument(const struct triton_config *config, const struct text_field *input,
                                 const struct port *port, struct region *memory,
                                 struct argument *out, gpud_error *err)
{
    char *data = region_alloc(memory, MAX_KEY_BYTES, 1);
    *out = (struct argument){port->dtype, port->shape, data};
    gpud_status status = data ? GPUD_OK : error_no_memory(err);
    if (status == GPUD_OK && input)
        status = triton_shape(config, input, "dims", &out->shape, err);
    /* A model whose batch axis was left to be found still has it left out here. */
    if (status == GPUD_OK && !port->any_rank && out->shape.rank + 1 == port->shape.rank) {
        memmove(out->shape.dims + 1, out->shape.dims, (size_t)out->shape.rank++ * sizeof(int64_t));
        out->shape.dims[0] = 1;
    }
    for (int axis = 0; axis < out->shape.rank; axis++)
        out->shape.dims[axis] = out->shape.dims[axis] < 0 ? 1 : out->shape.dims[axis];
    const struct text_field *file = field_get(input, "input_data_file");
    if (status != GPUD_OK || !file ||
        (size_t)shape_count(&out->shape) * dtype_size(port->dtype) > MAX_KEY_BYTES)
        return status;
    return read_data(config, file, MAX_KEY_BYTES, data, err);
}

gpud_status triton_warm_up(const struct triton_model *model, struct region *memory,
                           struct model_origin *out, gpud_error *err)
{
    const struct signature *s = &model->source.signature;
    struct argument *call = region_alloc(memory, MAX_PLANS * s->input_count + 1, sizeof *call);
    if (!call)
        return error_no_memory(err);
    out->calls = call;
    FIELD_EACH (sample, model->config->root, "model_warmup") {
        if (out->call_count == MAX_PLANS)
            break;
        FIELD_EACH (entry, sample, "inputs") {
            const char *name = field_text(entry, "key");
            if (triton_find_port(s->inputs, s->input_count, name) == s->input_count)
                return triton_refuse(err, GPUD_INVALID, entry,
                                     "model_warmup: no input is named '%.128s'", name);
        }
        for (size_t i = 0; i < s->input_count; i++) {
            const struct text_field *entry = field_find(sample, "inputs", "key", s->inputs[i].name);
            gpud_status status = read_argument(model->config, field_get(entry, "value"),
                                               &s->inputs[i], memory, &call[i], err);
            if (status != GPUD_OK)
                return status;
        }
        struct fit fit;
        if (signature_check(s, call, &fit, err) != GPUD_OK) {
            error_prefix(err, TRITON_CONFIG ": line %d: model_warmup", sample->line);
            return err->status;
        }
        call += s->input_count;
        out->call_count++;
    }
    return GPUD_OK;
}
