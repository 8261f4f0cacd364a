#include "onnx/reader.h"

#include <stdio.h>

#include "onnx/remedies.h"

const char *reader_format(struct region *region, const char *pattern, ...)
{
    va_list args;
    va_start(args, pattern);
    size_t bytes = (size_t)vsnprintf(NULL, 0, pattern, args) + 1;
    va_end(args);
    char *text = region_alloc(region, bytes, 1);
    va_start(args, pattern);
    if (text)
        vsnprintf(text, bytes, pattern, args);
    va_end(args);
    return text;
}

gpud_status reader_note_lack(struct onnx_reader *r, const char *subject, const char *op,
                             const char *what)
{
    struct onnx_model *model = r->model;
    const struct lack lack = {
        reader_format(&model->region, "%s: %s is not supported", subject, what),
        op ? reader_format(&model->region, "%.80s", op) : NULL, region_strdup(&model->region, what),
        remedy_for(op, what)};
    struct lack *lacks = region_grow(&model->region, model->lacks, model->lack_count, sizeof lack);
    if (!lack.line || !lack.what || !lacks)
        return error_no_memory(r->err);
    model->lacks = lacks;
    lacks[model->lack_count++] = lack;
    return GPUD_OK;
}

/* `within` is the origin of the node that holds the graph, or NULL. */
static gpud_status follow_graph(struct onnx_reader *r, struct follower follower,
                                const struct graph *graph, const char *within)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < graph->node_count; i++) {
        struct graph_node *n = graph->nodes[i];
        status = follower.node(r, n);
        for (size_t k = 0; status == GPUD_OK && k < n->node.attribute_count; k++)
            if (n->node.attributes[k].type == ATTR_GRAPH)
                status = follow_graph(r, follower, n->node.attributes[k].graph, n->origin);
    }
    for (size_t i = 0; within && status == GPUD_OK && i < graph->output_count; i++)
        status = follower.nested_output(r, graph->outputs[i], within);
    return status;
}

gpud_status reader_follow(struct onnx_reader *r, struct follower follower)
{
    return r->model->lack_count ? GPUD_OK : follow_graph(r, follower, &r->model->graph, NULL);
}
