/* Resolves names to slots, finds each node's operator, and expands calls of local functions. */
#include <inttypes.h>
#include <string.h>

#include "onnx/masked_updates.h"
#include "onnx/operators.h"
#include "onnx/reader.h"

#define MAX_DEPTH 32

/* The versions that a model or a function imports; 0 for none. */
struct opsets {
    int64_t onnx, ml;
};

/* The names that the nodes of a graph, or of one call of a function, can see. */
struct scope {
    struct names slots;
    const struct scope *outer;      /* NULL in the main graph and in a function. */
    struct graph *graph;            /* Where its nodes go. */
    const struct names *attributes; /* In a function: the Pb__Attribute for each reference. */
    const char *call;               /* In a function: the origin of the outermost call. */
    struct opsets opsets;
};

/* What a function's parameter is bound to, if the call leaves it out. */
static struct slot left_out;

static gpud_status read_graph(struct onnx_reader *r, const Pb__Graph *proto, struct scope *scope);
static gpud_status read_nodes(struct onnx_reader *r, Pb__Node *const *protos, size_t count,
                              struct scope *scope);

static const char *domain_name(const char *domain)
{
    return *domain ? domain : ONNX_DOMAIN;
}

static struct opsets read_opsets(Pb__Opset *const *imports, size_t count, struct opsets opsets)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(domain_name(imports[i]->domain), ONNX_DOMAIN) == 0)
            opsets.onnx = imports[i]->version;
        else if (strcmp(imports[i]->domain, ML_DOMAIN) == 0)
            opsets.ml = imports[i]->version;
    }
    return opsets;
}

static const char *function_key(struct onnx_reader *r, const char *domain, const char *name,
                                const char *overload)
{
    return reader_format(&r->temporary, "%s\n%s\n%s", domain_name(domain), name, overload);
}

/* ---- Names ---- */

static gpud_status define(struct onnx_reader *r, struct scope *scope, const char *name,
                          struct slot *slot)
{
    if (names_find(&scope->slots, name))
        return error_set(r->err, GPUD_INVALID, "the name '%s' is defined twice", name);
    return names_set(&scope->slots, name, slot) ? GPUD_OK : error_no_memory(r->err);
}

static gpud_status declare(struct onnx_reader *r, struct scope *scope, const char *name,
                           struct slot **out)
{
    *out = region_alloc(&r->model->region, 1, sizeof **out);
    if (!*out)
        return error_no_memory(r->err);
    **out = (struct slot){.number = r->model->slot_count++, .owner = scope->graph};
    return define(r, scope, name, *out);
}

/* Sets `*out` to NULL for an input that is left out. */
static gpud_status resolve(struct onnx_reader *r, const struct scope *scope, const char *name,
                           struct slot **out)
{
    struct slot *slot = *name ? NULL : &left_out;
    for (const struct scope *s = scope; s && !slot; s = s->outer)
        slot = names_find(&s->slots, name);
    if (!slot)
        return error_set(r->err, GPUD_INVALID, "nothing defines '%s'", name);
    *out = slot == &left_out ? NULL : slot;

    struct graph *owner = slot->owner;
    if (!owner || owner == scope->graph)
        return GPUD_OK;
    struct slot **captures =
        region_grow(&r->model->region, owner->captures, owner->capture_count, sizeof slot);
    if (!captures)
        return error_no_memory(r->err);
    owner->captures = captures;
    captures[owner->capture_count++] = slot;
    return GPUD_OK;
}

static gpud_status resolve_output(struct onnx_reader *r, const struct scope *scope,
                                  const char *name, struct slot **out)
{
    gpud_status status = resolve(r, scope, name, out);
    if (status == GPUD_OK && !*out)
        return error_set(r->err, GPUD_INVALID, "the output '%s' has no value", name);
    return status;
}

/* ---- Nodes ---- */

static struct graph_node *create_node(struct onnx_reader *r, const char *origin, size_t inputs,
                                      size_t outputs)
{
    struct graph_node *n = region_alloc(&r->model->region, 1, sizeof *n);
    struct slot **slots = region_alloc(&r->model->region, inputs + outputs, sizeof *slots);
    if (!n || !slots || !origin)
        return NULL;
    *n = (struct graph_node){.node = {.input_count = inputs, .output_count = outputs},
                             .origin = origin,
                             .inputs = slots,
                             .outputs = slots + inputs};
    return n;
}

static gpud_status add_node(struct onnx_reader *r, struct graph *graph, struct graph_node *n)
{
    struct graph_node **nodes =
        region_grow(&r->model->region, graph->nodes, graph->node_count, sizeof n);
    if (!nodes)
        return error_no_memory(r->err);
    graph->nodes = nodes;
    nodes[graph->node_count++] = n;
    for (size_t i = 0; i < n->node.output_count; i++)
        if (n->outputs[i])
            n->outputs[i]->producer = n;
    n->captures = graph->captures;
    n->capture_count = graph->capture_count;
    graph->captures = NULL;
    graph->capture_count = 0;
    return GPUD_OK;
}

static gpud_status descend(struct onnx_reader *r)
{
    if (++r->depth <= MAX_DEPTH)
        return GPUD_OK;
    return error_set(r->err, GPUD_INVALID,
                     "graphs and functions nest more than %d deep, or a function calls itself",
                     MAX_DEPTH);
}

/* Accounts for a part of the file that is about to be read once more. */
static gpud_status spend(struct onnx_reader *r, const ProtobufCMessage *message)
{
    size_t bytes = protobuf_c_message_get_packed_size(message);
    if (bytes > r->expansion_bytes)
        return error_set(r->err, GPUD_INVALID, "functions expand too far for a file this size");
    r->expansion_bytes -= bytes;
    return GPUD_OK;
}

static gpud_status read_nested(struct onnx_reader *r, const Pb__Attribute *proto,
                               const struct scope *outer, struct attribute *out)
{
    struct scope scope = *outer;
    scope.slots = (struct names){0};
    scope.outer = outer;
    scope.graph = region_alloc(&r->model->region, 1, sizeof *scope.graph);
    *out = (struct attribute){out->name, ATTR_GRAPH, 1, .graph = scope.graph};

    void *graph = NULL;
    gpud_status status = scope.graph ? descend(r) : error_no_memory(r->err);
    if (status == GPUD_OK)
        status =
            decoder_unpack(&r->model->decoder, &pb__graph__descriptor, proto->g, &graph, r->err);
    if (status == GPUD_OK)
        status = read_graph(r, graph, &scope);
    decoder_release(&r->model->decoder, graph);
    r->depth--;
    return status;
}

/* The attribute that holds the value. NULL if it refers to one that the call leaves out. */
static Pb__Attribute *dereference(const struct scope *scope, Pb__Attribute *proto)
{
    if (!*proto->ref_attr_name)
        return proto;
    return scope->attributes ? names_find(scope->attributes, proto->ref_attr_name) : NULL;
}

static const char *lacks_attribute(struct onnx_reader *r, const struct op_def *op,
                                   const Pb__Attribute *proto, const Pb__Attribute *value)
{
    if (word_position(op->attributes, proto->name) < 0) {
        const char *what = reader_format(&r->temporary, "the attribute '%.80s'", proto->name);
        return what ? what : "an attribute";
    }
    if (value != proto && reader_attribute_type(value) == ATTR_GRAPH)
        return "a graph that is passed to a function";
    return reader_lacks_attribute(proto->name, value);
}

/* Sets `*lacks` at the first problem. Nested graphs are read even then, to list theirs. */
static gpud_status read_attributes(struct onnx_reader *r, const Pb__Node *proto,
                                   struct scope *scope, struct node *node, const char **lacks)
{
    struct attribute *all = region_alloc(&r->model->region, proto->n_attribute, sizeof *all);
    gpud_status status = all ? GPUD_OK : error_no_memory(r->err);
    node->attributes = all;
    for (size_t i = 0; status == GPUD_OK && i < proto->n_attribute; i++) {
        const char *name = proto->attribute[i]->name;
        const Pb__Attribute *value = dereference(scope, proto->attribute[i]);
        if (!value || name[0] == '_') /* Exporters keep their own notes under such names. */
            continue;
        if (value != proto->attribute[i] && spend(r, &value->base) != GPUD_OK)
            return GPUD_INVALID;
        if (!*lacks)
            *lacks = lacks_attribute(r, node->op, proto->attribute[i], value);
        if (!*lacks && attr_find(node, name))
            return error_set(r->err, GPUD_INVALID, "attribute '%s' is given twice", name);

        struct attribute *out = &all[node->attribute_count++];
        out->name = region_strdup(&r->model->region, name);
        if (!out->name)
            return error_no_memory(r->err);
        if (value == proto->attribute[i] && reader_attribute_type(value) == ATTR_GRAPH)
            status = read_nested(r, value, scope, out);
        else if (!*lacks)
            status = read_attribute(r, value, out);
    }
    return status;
}

static gpud_status check_counts(struct onnx_reader *r, const struct graph_node *n)
{
    const struct op_def *op = n->node.op;
    size_t outputs = op->outputs ? (size_t)op->outputs : 1;
    for (size_t i = 0; i < (size_t)op->inputs.min; i++)
        if (i >= n->node.input_count || !n->inputs[i])
            return error_set(r->err, GPUD_INVALID, "input %zu is missing", i);
    if (n->node.input_count > (size_t)op->inputs.max)
        return error_set(r->err, GPUD_INVALID, "it has %zu inputs; expected at most %d",
                         n->node.input_count, op->inputs.max);
    if (n->node.output_count > outputs)
        return error_set(r->err, GPUD_INVALID, "it has %zu outputs; expected at most %zu",
                         n->node.output_count, outputs);
    return GPUD_OK;
}

static const char *lacks_operator(struct onnx_reader *r, const Pb__Node *proto,
                                  const struct scope *scope, struct node *node)
{
    const char *domain = domain_name(proto->domain), *what;
    bool is_ml = strcmp(domain, ML_DOMAIN) == 0;
    int64_t version = is_ml ? scope->opsets.ml : scope->opsets.onnx;
    int newest = is_ml ? NEWEST_ML_OPSET : NEWEST_OPSET;
    if (!node->op) {
        what = reader_format(&r->temporary, "the operator %.80s of %.80s", proto->op_type, domain);
    } else if (version < 1 || version > newest) {
        what = reader_format(&r->temporary, "opset %" PRId64 " of %s, outside 1 to %d,", version,
                             domain, newest);
    } else {
        node->opset = (int)version;
        return NULL;
    }
    return what ? what : "the operator";
}

static gpud_status read_operator(struct onnx_reader *r, const Pb__Node *proto, struct scope *scope,
                                 struct graph_node *n)
{
    const char *lacks = lacks_operator(r, proto, scope, &n->node);
    gpud_status status = read_attributes(r, proto, scope, &n->node, &lacks);
    for (size_t i = 0; !lacks && i < n->node.input_count; i++)
        lacks = n->inputs[i] ? n->inputs[i]->lacks : NULL;
    if (status == GPUD_OK && !lacks)
        status = check_counts(r, n);
    if (status == GPUD_OK && !lacks && n->node.op->lacks)
        lacks = n->node.op->lacks(&n->node);
    if (status == GPUD_OK && lacks)
        status = reader_note_lack(r, n->origin, proto->op_type, lacks);
    r->model->summary.node_count++;
    return status == GPUD_OK ? add_node(r, scope->graph, n) : status;
}

/* ---- Functions ---- */

static gpud_status bind_attributes(struct onnx_reader *r, const struct scope *caller,
                                   Pb__Attribute *const *protos, size_t count, struct names *out)
{
    for (size_t i = 0; i < count; i++) {
        Pb__Attribute *value = dereference(caller, protos[i]);
        if (value && !names_set(out, protos[i]->name, value))
            return error_no_memory(r->err);
    }
    return GPUD_OK;
}

/* Reads the body into the caller's graph, and passes each result on through an Identity. */
static gpud_status expand(struct onnx_reader *r, const Pb__Function *function, struct scope *scope,
                          const struct graph_node *call)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < function->n_input; i++) {
        struct slot *argument = i < call->node.input_count ? call->inputs[i] : NULL;
        status = define(r, scope, function->input[i], argument ? argument : &left_out);
    }
    if (status == GPUD_OK)
        status = read_nodes(r, function->node, function->n_node, scope);

    for (size_t i = 0; status == GPUD_OK && i < call->node.output_count; i++) {
        if (!call->outputs[i])
            continue;
        struct graph_node *n = create_node(r, call->origin, 1, 1);
        if (!n)
            return error_no_memory(r->err);
        n->node.op = operators_find(ONNX_DOMAIN, "Identity");
        n->outputs[0] = call->outputs[i];
        status = resolve_output(r, scope, function->output[i], &n->inputs[0]);
        if (status == GPUD_OK && n->inputs[0]->lacks)
            status = reader_note_lack(r, call->origin, NULL, n->inputs[0]->lacks);
        if (status == GPUD_OK)
            status = add_node(r, scope->graph, n);
    }
    return status;
}

static gpud_status read_call(struct onnx_reader *r, const Pb__Node *proto,
                             const struct scope *caller, const Pb__Function *function,
                             const struct graph_node *call)
{
    if (proto->n_input > function->n_input || proto->n_output > function->n_output)
        return error_set(r->err, GPUD_INVALID,
                         "it has %zu inputs and %zu outputs; the function has %zu and %zu",
                         proto->n_input, proto->n_output, function->n_input, function->n_output);
    if (spend(r, &function->base) != GPUD_OK)
        return GPUD_INVALID;

    struct names attributes = {0};
    struct scope scope = {
        .graph = caller->graph,
        .attributes = &attributes,
        .call = caller->call ? caller->call : call->origin,
        .opsets = read_opsets(function->opset_import, function->n_opset_import, caller->opsets),
    };
    gpud_status status = descend(r);
    if (status == GPUD_OK)
        status = bind_attributes(r, caller, function->defaults, function->n_defaults, &attributes);
    if (status == GPUD_OK)
        status = bind_attributes(r, caller, proto->attribute, proto->n_attribute, &attributes);
    if (status == GPUD_OK)
        status = expand(r, function, &scope, call);
    names_free(&scope.slots);
    names_free(&attributes);
    r->depth--;
    return status;
}

/* ---- Graphs ---- */

/* A node with no name goes by its first output. */
static const char *describe(struct onnx_reader *r, const Pb__Node *proto, const struct scope *scope)
{
    const char *name = *proto->name || !proto->n_output ? proto->name : proto->output[0];
    return reader_format(&r->model->region, "node '%.120s' (%.80s)%s%s", name, proto->op_type,
                         scope->call ? " in " : "", scope->call ? scope->call : "");
}

static gpud_status read_node(struct onnx_reader *r, const Pb__Node *proto, struct scope *scope,
                             struct graph_node *n)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < proto->n_input; i++)
        status = resolve(r, scope, proto->input[i], &n->inputs[i]);
    if (status != GPUD_OK)
        return status;

    n->node.op = operators_find(domain_name(proto->domain), proto->op_type);
    if (n->node.op)
        return read_operator(r, proto, scope, n);
    const char *key = function_key(r, proto->domain, proto->op_type, proto->overload);
    if (!key)
        return error_no_memory(r->err);
    const Pb__Function *function = names_find(&r->functions, key);
    return function ? read_call(r, proto, scope, function, n) : read_operator(r, proto, scope, n);
}

/* Declares every output first, since the nodes may come in any order. */
static gpud_status read_nodes(struct onnx_reader *r, Pb__Node *const *protos, size_t count,
                              struct scope *scope)
{
    struct graph_node **nodes = region_alloc(&r->temporary, count, sizeof *nodes);
    if (!nodes)
        return error_no_memory(r->err);
    gpud_status status = GPUD_OK;
    const char *origin = NULL;
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        origin = describe(r, protos[i], scope);
        nodes[i] = create_node(r, origin, protos[i]->n_input, protos[i]->n_output);
        if (!nodes[i])
            return error_no_memory(r->err);
        for (size_t k = 0; status == GPUD_OK && k < protos[i]->n_output; k++)
            if (*protos[i]->output[k])
                status = declare(r, scope, protos[i]->output[k], &nodes[i]->outputs[k]);
    }
    for (size_t i = 0; status == GPUD_OK && i < count; i++) {
        origin = nodes[i]->origin;
        status = read_node(r, protos[i], scope, nodes[i]);
    }
    /* Only the innermost node is named, so that the cause is not cut off. */
    if (status != GPUD_OK && !r->named_node)
        error_prefix(r->err, "%s", origin);
    r->named_node |= status != GPUD_OK;
    return status;
}

static gpud_status list_initializer(struct onnx_reader *r, const char *name,
                                    const struct tensor *tensor)
{
    struct onnx_model *model = r->model;
    struct initializer item = {region_strdup(&model->region, name), tensor};
    model->initializers =
        region_grow(&model->region, model->initializers, model->initializer_count, sizeof item);
    if (!item.name || !model->initializers)
        return error_no_memory(r->err);
    model->initializers[model->initializer_count++] = item;
    return GPUD_OK;
}

static gpud_status read_initializers(struct onnx_reader *r, const Pb__Graph *proto,
                                     struct scope *scope)
{
    for (size_t i = 0; i < proto->n_initializer + proto->n_sparse_initializer; i++) {
        bool is_sparse = i >= proto->n_initializer;
        const Pb__Tensor *tensor = is_sparse
                                       ? proto->sparse_initializer[i - proto->n_initializer]->values
                                       : proto->initializer[i];
        if (!tensor)
            return error_set(r->err, GPUD_INVALID, "a sparse initializer has no values");
        struct slot *slot;
        gpud_status status = declare(r, scope, tensor->name, &slot);
        if (status == GPUD_OK)
            slot->lacks = is_sparse ? "a sparse tensor" : reader_lacks_dtype(tensor->data_type);
        if (status == GPUD_OK && !slot->lacks)
            status = read_tensor(r, tensor, true, &slot->initializer);
        if (status == GPUD_OK) {
            slot->is_string = tensor->data_type == STRING_TYPE;
            slot->narrow = narrow_find(tensor->data_type);
        }
        if (status == GPUD_OK && !is_sparse && scope->graph == &r->model->graph)
            status = list_initializer(r, tensor->name,
                                      slot->narrow || slot->is_string ? NULL : slot->initializer);
        if (status != GPUD_OK) {
            error_prefix(r->err, "initializer '%.120s'", tensor->name);
            return status;
        }
    }
    return GPUD_OK;
}

static gpud_status read_graph(struct onnx_reader *r, const Pb__Graph *proto, struct scope *scope)
{
    struct graph *graph = scope->graph;
    graph->input_count = proto->n_input;
    graph->output_count = proto->n_output;
    graph->inputs =
        region_alloc(&r->model->region, proto->n_input + proto->n_output, sizeof *graph->inputs);
    if (!graph->inputs)
        return error_no_memory(r->err);
    graph->outputs = graph->inputs + proto->n_input;

    gpud_status status = read_initializers(r, proto, scope);
    for (size_t i = 0; status == GPUD_OK && i < proto->n_input; i++) {
        const struct slot *known = names_find(&scope->slots, proto->input[i]->name);
        if (!known || !(known->initializer || known->lacks))
            status = declare(r, scope, proto->input[i]->name, &graph->inputs[i]);
    }
    if (status == GPUD_OK)
        status = read_nodes(r, proto->node, proto->n_node, scope);
    for (size_t i = 0; status == GPUD_OK && i < proto->n_output; i++)
        status = resolve_output(r, scope, proto->output[i]->name, &graph->outputs[i]);
    names_free(&scope->slots);
    if (status == GPUD_OK)
        status = graph_sort(graph, r->err);
    if (status == GPUD_OK && r->model->lack_count == 0)
        masked_updates_mark(graph);
    return status;
}

gpud_status read_main_graph(struct onnx_reader *r, const Pb__Model *proto)
{
    for (size_t i = 0; i < proto->n_functions; i++) {
        Pb__Function *function = proto->functions[i];
        const char *key = function_key(r, function->domain, function->name, function->overload);
        if (key && names_find(&r->functions, key))
            return error_set(r->err, GPUD_INVALID, "the function '%s' is defined twice",
                             function->name);
        if (!key || !names_set(&r->functions, key, function))
            return error_no_memory(r->err);
    }
    struct scope scope = {
        .graph = &r->model->graph,
        .opsets = read_opsets(proto->opset_import, proto->n_opset_import, (struct opsets){0}),
    };
    r->model->summary.opset = scope.opsets.onnx;
    return read_graph(r, proto->graph, &scope);
}
