/* bind.c: proves that a padded plan serves a call's shapes, and finds its hidden inputs. */
#include <stdlib.h>
#include <string.h>

#include "compiler/lengths/template.h"

#define UNKNOWN INT64_MIN

struct binding_search {
    const struct size_template *t;
    int64_t *sizes;
    const struct value **values; /* The call's, for each node. */
    void *hidden[HIDDEN_INPUTS];
};

static bool set_size(struct binding_search *s, int size, int64_t number)
{
    if (s->sizes[size] != UNKNOWN)
        return s->sizes[size] == number;
    s->sizes[size] = number;
    return !s->t->sizes[size].is_extent || (number > 0 && number <= s->t->sizes[size].at[0]);
}

static bool set_value(struct binding_search *s, int node, const struct value *v)
{
    if (node == NO_INDEX || !v)
        return node == NO_INDEX && !v;
    if (!s->values[node])
        s->values[node] = v;
    return s->values[node] == v;
}

/* A table lies at the start of each axis of its capacity, as an input does. */
static bool fill_table(struct binding_search *s, const struct template_node *node,
                       const struct value *v)
{
    const enum hidden_input which = hidden_input_for(v->dtype);
    for (int64_t i = 0; i < value_count(v); i++) {
        int64_t at = node->offset;
        for (int64_t axis = node->rank - 1, rest = i, stride = 1; axis >= 0; axis--) {
            at += rest % v->shape.dims[axis] * stride;
            rest /= v->shape.dims[axis];
            stride *= s->t->sizes[node->dims[axis]].at[0];
        }
        if (which == HIDDEN_FLOATS)
            ((double *)s->hidden[which])[at] = element_get_float(v->dtype, v->data, (size_t)i);
        else
            ((int64_t *)s->hidden[which])[at] = element_get_int(v->dtype, v->data, (size_t)i);
    }
    return true;
}

static bool match_node(struct binding_search *s, int index)
{
    const struct template_node *node = &s->t->nodes[index];
    const struct value *v = s->values[index];
    if (node->kind == NODE_FIXED)
        return digest_equal(v->digest, node->digest);
    bool matches = v->shape.rank == node->rank;
    for (int axis = 0; matches && axis < node->rank; axis++)
        matches = set_size(s, node->dims[axis], v->shape.dims[axis]);
    if (!matches)
        return false;
    if (!node_is_present(node, v))
        return node->may_vanish && set_size(s, node->amount, 0) &&
               set_value(s, node->operands[0], v);
    if (!digest_equal(node_digest(v), node->digest))
        return false;
    if (node->kind == NODE_TABLE)
        return fill_table(s, node, v);
    for (int i = 0; matches && i < node->operand_count; i++)
        matches = set_value(s, node->operands[i], v->operands[i]);
    return matches && set_size(s, node->amount, node_amount(v));
}

static bool solve(struct binding_search *s, struct equation e)
{
    const int64_t product = s->sizes[e.product], outer = s->sizes[e.outer];
    const int64_t inner = s->sizes[e.inner];
    if (inner < 1)
        return false;
    if (outer != UNKNOWN)
        return set_size(s, e.product, outer * inner);
    return product != UNKNOWN && product % inner == 0 && set_size(s, e.outer, product / inner);
}

static gpud_status match_graph(struct binding_search *s, const struct lowering *call,
                               gpud_error *err)
{
    const struct size_template *t = s->t;
    for (int i = 0; i < t->size_count; i++)
        s->sizes[i] = t->sizes[i].varies ? UNKNOWN : t->sizes[i].at[0];
    bool matches = call->result_count == (size_t)t->root_count;
    for (int i = 0; matches && i < t->root_count; i++)
        matches = set_value(s, t->roots[i], call->results[i]);
    for (int i = t->node_count - 1; matches && i >= 0; i--) {
        if (!match_node(s, i))
            return error_set(err, GPUD_UNSUPPORTED, "%s: it computes something else at these sizes",
                             s->values[i]->origin ? s->values[i]->origin : "an input");
    }
    for (int i = 0; matches && i < t->equation_count; i++)
        matches = solve(s, t->equations[i]);
    for (int i = 0; matches && i < t->size_count; i++) {
        if (t->sizes[i].slot == NO_INDEX)
            continue;
        ((int64_t *)s->hidden[HIDDEN_INTEGERS])[t->sizes[i].slot] = s->sizes[i];
        matches = s->sizes[i] != UNKNOWN;
    }
    return matches ? GPUD_OK
                   : error_set(err, GPUD_UNSUPPORTED, "the sizes do not divide as the plan's do");
}

/* One allocation holds the struct, its ports and its hidden inputs. */
static struct plan_sizes *new_sizes(const struct plan *plan, const struct lowering *call)
{
    const size_t inputs = call->signature->input_count, outputs = call->signature->output_count;
    size_t bytes = sizeof(struct plan_sizes) + (inputs + outputs) * sizeof(struct plan_port);
    for (size_t i = 0; i < plan->hidden_inputs; i++)
        bytes += plan->inputs[inputs + i].unit_bytes;
    struct plan_sizes *sizes = calloc(1, bytes);
    if (!sizes)
        return NULL;
    sizes->bytes = bytes;
    sizes->inputs = memcpy(sizes + 1, call->inputs, inputs * sizeof *call->inputs);
    sizes->outputs = memcpy(sizes->inputs + inputs, call->outputs, outputs * sizeof *call->outputs);
    char *next = (char *)(sizes->outputs + outputs);
    for (size_t i = 0; i < plan->hidden_inputs; next += plan->inputs[inputs + i++].unit_bytes)
        sizes->hidden[i] = next;
    for (size_t i = 0; i < inputs; i++) {
        sizes->inputs[i].key = NULL;
        sizes->input_bytes += sizes->inputs[i].unit_bytes;
    }
    return sizes;
}

static gpud_status bind_lowering(const struct plan *plan, const struct lowering *call,
                                 struct plan_sizes **out, gpud_error *err)
{
    const struct size_template *t = plan->size_template;
    struct binding_search s = {t, calloc((size_t)t->size_count + 1, sizeof *s.sizes),
                               calloc((size_t)t->node_count + 1, sizeof(struct value *))};
    struct plan_sizes *sizes = new_sizes(plan, call);
    gpud_status status = GPUD_OK;
    if (sizes && s.sizes && s.values) {
        memcpy(s.hidden, sizes->hidden, sizeof s.hidden);
        status = match_graph(&s, call, err);
    } else {
        status = error_no_memory(err);
    }
    if (status == GPUD_OK)
        *out = sizes;
    else
        free(sizes);
    free(s.sizes);
    free(s.values);
    return status;
}

gpud_status plan_bind(const struct plan *plan, const struct source *source,
                      const struct target *target, const struct argument *arguments,
                      struct plan_sizes **out, gpud_error *err)
{
    const size_t count = source->signature.input_count;
    struct argument *keyed = calloc(count, sizeof *keyed);
    if (!keyed)
        return error_no_memory(err);
    int row_axes[MAX_PORTS];
    for (size_t i = 0; i < count; i++) {
        keyed[i] = (struct argument){arguments[i].dtype, arguments[i].shape, plan->inputs[i].key};
        row_axes[i] = plan->inputs[i].row_axis;
    }
    const struct lowering_request request = {source, target, keyed,
                                             plan->batching == BATCH_ROWS ? row_axes : NULL};
    struct lowering call;
    gpud_status status = lower_call(&request, &call, err);
    if (status == GPUD_OK)
        status = bind_lowering(plan, &call, out, err);
    lowering_free(&call);
    free(keyed);
    return status;
}
