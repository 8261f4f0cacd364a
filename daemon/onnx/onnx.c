#include "onnx/onnx.h"

#include <stdlib.h>
#include <string.h>

#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/container.h"
#include "onnx/reader.h"

/* Decoding inflates a field of two bytes up to 100 times, but most of a large file is weights. */
#define BASE_BUDGET_BYTES (16 * MIB)
#define MAX_INFLATION 64
#define MAX_INFLATED_BYTES (2 * GIB)
#define WEIGHT_INFLATION 4

#define EXPANSION_PER_BYTE 4
#define LACKS_IN_ERROR 4
#define MAX_PINS 8

/* The structure is sent to each client that opens the model. */
#define STRUCTURE_KEY "gpud.structure"
#define MAX_STRUCTURE_BYTES (64 * KIB)

static void lower_graph(const struct onnx_model *model, struct builder *b,
                        struct model_lowering *lowering, struct value *const *inputs,
                        struct value **outputs)
{
    const struct graph *graph = &model->graph;
    lowering->slots = builder_alloc(b, model->slot_count, sizeof *lowering->slots);
    if (!lowering->slots)
        return;
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct slot *slot = graph->inputs[i];
        if (!slot)
            continue;
        struct value *x = *inputs++;
        lowering->slots[slot->number] =
            slot->narrow ? narrow_cast(b, x, slot->narrow, false, MAP_ROUND) : x;
    }
    graph_lower(b, graph, lowering, NULL, outputs);
    for (size_t i = 0; i < graph->output_count; i++)
        outputs[i] = require_tensor(b, outputs[i]);
}

static void start_again(struct builder *b)
{
    builder_retract_error(b);
    builder_counts(b)->count = builder_counts(b)->note_count = 0;
    builder_counts(b)->branches = builder_counts(b)->trends = (struct digest){0};
    builder_counts(b)->checks = (struct checks){0};
    *graph_open_loop(b) = NULL;
}

/* Lowers the graph a second time only if a loop has a check that no output needs. */
static void lower_with_checks(const struct onnx_model *model, struct builder *b,
                              struct model_lowering *lowering, struct value *const *inputs,
                              struct value **outputs)
{
    lower_graph(model, b, lowering, inputs, outputs);
    if (builder_failed(b) || checks_require(b, outputs, model->graph.output_count))
        return;
    start_again(b);
    graph_forget_folds(b, 0);
    builder_counts(b)->checks.leave_loops = true;
    lower_graph(model, b, lowering, inputs, outputs);
    if (!builder_failed(b))
        checks_require(b, outputs, model->graph.output_count);
}

/* Counts are lowered at their bounds, where a model may take a branch that few calls reach and that
 * the rest of it cannot work with. The first error stands if avoiding such branches does
 * not help. */
static void avoid_odd_branches(const struct onnx_model *model, struct builder *b,
                               struct value *const *inputs, struct value **outputs)
{
    gpud_error first;
    builder_status(b, &first);
    start_again(b);
    graph_forget_folds(b, 0);
    lower_with_checks(model, b, &(struct model_lowering){.avoids_odd_branches = true}, inputs,
                      outputs);
    if (builder_failed(b) && builder_retract_refusal(b))
        builder_fail(b, first.status, "%s", first.message);
}

/* A computed size may have to equal an input's, as the greatest of some lengths must equal the
 * width of what it masks. So if the shapes do not fit, each of those sizes is tried in
 * its place. */
static void pin_computed_sizes(const struct onnx_model *model, struct builder *b,
                               struct value *const *inputs, struct value **outputs)
{
    int64_t tried[MAX_PINS];
    size_t count = 0;
    gpud_error first;
    builder_status(b, &first);
    for (size_t i = 0; i < model->source.signature.input_count; i++) {
        for (int axis = inputs[i]->shape.rank; axis-- > 0 && count < MAX_PINS;) {
            struct model_lowering lowering = {.pinned_size = tried[count] =
                                                  inputs[i]->shape.dims[axis]};
            size_t earlier = 0;
            while (tried[earlier] != lowering.pinned_size)
                earlier++;
            if (earlier < count || lowering.pinned_size < 2)
                continue;
            count++;
            start_again(b);
            lower_with_checks(model, b, &lowering, inputs, outputs);
            if (builder_status(b, NULL) != GPUD_INVALID)
                return;
        }
    }
    builder_retract_error(b);
    bool has_unread_input = false;
    for (size_t i = 0; i < model->source.signature.input_count; i++)
        has_unread_input |= inputs[i]->prim == PRIM_INPUT && !inputs[i]->offered &&
                            value_bytes(inputs[i]) <= MAX_KEY_BYTES;
    if (has_unread_input)
        builder_fail(b, GPUD_UNSUPPORTED,
                     "a shape depends on data; only inputs in host memory may decide this one");
    else
        builder_fail(b, first.status, "%s", first.message);
}

static void lower(const struct source *source, struct builder *b, struct value *const *inputs,
                  struct value **outputs)
{
    const struct onnx_model *model = CONTAINER_OF(source, struct onnx_model, source);
    const struct graph *graph = &model->graph;
    struct model_lowering lowering = {0};
    lower_with_checks(model, b, &lowering, inputs, outputs);
    if (!lowering.slots)
        return;
    if (lowering.has_counted_branches && builder_status(b, NULL) == GPUD_INVALID)
        avoid_odd_branches(model, b, inputs, outputs);
    if (lowering.has_computed_sizes && builder_status(b, NULL) == GPUD_INVALID)
        pin_computed_sizes(model, b, inputs, outputs);

    for (size_t i = 0; i < graph->output_count; i++) {
        const struct port *port = &source->signature.outputs[i];
        if (outputs[i]->dtype != port->dtype)
            builder_fail(b, GPUD_INVALID, "output '%s' is declared as %s, but is computed as %s",
                         port->name, dtype_name(port->dtype), dtype_name(outputs[i]->dtype));
    }
}

gpud_status reader_begin(struct onnx_reader *r, size_t file_bytes)
{
    r->model = calloc(1, sizeof *r->model);
    if (!r->model)
        return error_no_memory(r->err);
    r->model->source.lower = lower;
    r->model->content_bytes = file_bytes;
    r->model->decoder.budget_bytes = BASE_BUDGET_BYTES + WEIGHT_INFLATION * file_bytes +
                                     min_size(MAX_INFLATION * file_bytes, MAX_INFLATED_BYTES);
    r->expansion_bytes = BASE_BUDGET_BYTES / 4 + EXPANSION_PER_BYTE * file_bytes;
    return GPUD_OK;
}

static gpud_status decode(struct onnx_reader *r, ProtobufCBinaryData file, Pb__Model **out)
{
    void *proto = NULL;
    gpud_status status = reader_begin(r, file.len);
    if (status == GPUD_OK)
        status = decoder_unpack(&r->model->decoder, &pb__model__descriptor, file, &proto, r->err);
    *out = proto;
    return status;
}

static gpud_status read_structure(struct onnx_reader *r, const Pb__Model *proto)
{
    const char *text = "";
    for (size_t i = 0; i < proto->n_metadata_props; i++) {
        if (strcmp(proto->metadata_props[i]->key, STRUCTURE_KEY) == 0)
            text = proto->metadata_props[i]->value;
    }
    if (strlen(text) > MAX_STRUCTURE_BYTES)
        return error_set(r->err, GPUD_INVALID, "the metadata '%s' has %zu bytes; the limit is %s",
                         STRUCTURE_KEY, strlen(text), bytes_label(MAX_STRUCTURE_BYTES).chars);
    r->model->summary.structure = region_strdup(&r->model->region, text);
    return r->model->summary.structure ? GPUD_OK : error_no_memory(r->err);
}

static gpud_status read_model(struct onnx_reader *r, const Pb__Model *proto)
{
    if (!proto->graph)
        return error_set(r->err, GPUD_INVALID, "not valid ONNX: it has no graph");
    r->model->summary.producer =
        reader_format(&r->model->region, "%.80s%s%.80s", proto->producer_name,
                      *proto->producer_version ? " " : "", proto->producer_version);
    if (!r->model->summary.producer)
        return error_no_memory(r->err);
    gpud_status status = read_structure(r, proto);
    if (status == GPUD_OK)
        status = read_main_graph(r, proto);
    if (status == GPUD_OK)
        status = read_ports(r, proto->graph);
    if (status == GPUD_OK)
        status = read_narrow_types(r);
    if (status == GPUD_OK)
        status = read_strings(r);
    r->model->content_bytes += r->files.read_bytes;
    r->model->summary.fingerprint = r->files.digest;
    return status == GPUD_OK ? read_skeleton(r, proto) : status;
}

gpud_status reader_end(struct onnx_reader *r, gpud_status status, Pb__Model *proto,
                       struct onnx_model **out)
{
    if (status == GPUD_OK)
        status = read_model(r, proto);
    if (r->model)
        decoder_release(&r->model->decoder, proto);
    names_free(&r->functions);
    names_free(&r->strings);
    region_free(&r->temporary);
    files_free(&r->files);

    if (status == GPUD_OK)
        *out = r->model;
    else
        onnx_free(r->model);
    return status;
}

gpud_status onnx_load(const char *path, struct onnx_model **out, gpud_error *err)
{
    struct onnx_reader r = {.err = err, .files.wants_digest = true};
    ProtobufCBinaryData file = {0};
    Pb__Model *proto = NULL;
    gpud_status status = files_read_model(&r.files, path, &file.data, &file.len, err);
    if (status == GPUD_OK)
        status = decode(&r, file, &proto);
    free(file.data);
    return reader_end(&r, status, proto, out);
}

gpud_status onnx_read(const void *data, size_t bytes, struct onnx_model **out, gpud_error *err)
{
    struct onnx_reader r = {.err = err};
    Pb__Model *proto = NULL;
    gpud_status status = decode(&r, (ProtobufCBinaryData){bytes, (uint8_t *)data}, &proto);
    return reader_end(&r, status, proto, out);
}

gpud_status onnx_check(const struct onnx_model *model, struct text *all, gpud_error *err)
{
    if (model->lack_count == 0)
        return GPUD_OK;
    for (size_t i = 0; all && i < model->lack_count; i++)
        text_printf(all, "%s\n", model->lacks[i].line);

    struct text first = {0};
    for (size_t i = 0; i < min_size(model->lack_count, LACKS_IN_ERROR); i++)
        text_printf(&first, "%s%s", i ? "; " : "", model->lacks[i].line);
    if (model->lack_count > LACKS_IN_ERROR)
        text_printf(&first, "; and %zu more", model->lack_count - LACKS_IN_ERROR);
    error_format(err, GPUD_UNSUPPORTED, "%s", first.failed ? model->lacks[0].line : first.chars);
    text_free(&first);
    return GPUD_UNSUPPORTED;
}

const struct lack *onnx_lack(const struct onnx_model *model, size_t index)
{
    return index < model->lack_count ? &model->lacks[index] : NULL;
}

const struct source *onnx_source(const struct onnx_model *model)
{
    return &model->source;
}

struct onnx_summary onnx_summarize(const struct onnx_model *model)
{
    return model->summary;
}

struct onnx_model *onnx_share(struct onnx_model *model)
{
    model->other_owners++;
    return model;
}

void onnx_free(struct onnx_model *model)
{
    if (!model || atomic_fetch_sub(&model->other_owners, 1) > 0)
        return;
    decoder_free(&model->decoder);
    region_free(&model->region);
    free(model);
}
