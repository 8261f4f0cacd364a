#include "compiler/lengths/template.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Every unit of a batch carries the tables. */
#define MAX_TABLE_ELEMENTS 16384

/* Room for the sizes that masking derives. */
#define SPARE_SLOTS 8

/* One value from each probe. */
struct tuple {
    const struct value *values[MAX_PROBES];
    struct template_node node;
    struct tuple **operands;
    size_t id_sum; /* Greater than that of any operand. */
    int index;
};

struct matching {
    struct size_template *t;
    struct region scratch;
    void *tree;
    struct tuple **tuples;
    size_t tuple_count;
    gpud_error error;
};

static bool failed(const struct matching *m)
{
    return m->error.status != GPUD_OK;
}

static void *checked(struct matching *m, void *memory)
{
    if (!memory && !failed(m))
        error_format(&m->error, GPUD_NO_MEMORY, "out of host memory");
    return memory;
}

static void refuse(struct matching *m, const struct value *v, const char *why)
{
    if (!failed(m))
        error_format(&m->error, GPUD_UNSUPPORTED, "%s: %s", v->origin ? v->origin : "an input",
                     why);
}

int template_size(struct size_template *t, const int64_t *at)
{
    const size_t bytes = (size_t)t->probe_count * sizeof *at;
    for (int i = 0; i < t->size_count; i++) {
        if (t->sizes[i].at[0] == at[0] && memcmp(t->sizes[i].at, at, bytes) == 0)
            return i;
    }
    struct size *sizes =
        t->size_count < MAX_SIZES
            ? region_grow(&t->memory, t->sizes, (size_t)t->size_count, sizeof *sizes)
            : NULL;
    if (!sizes)
        return NO_INDEX;
    t->sizes = sizes;
    struct size *size = &sizes[t->size_count];
    *size = (struct size){.slot = NO_INDEX};
    for (int p = 0; p < t->probe_count; p++) {
        size->at[p] = at[p];
        size->varies |= at[p] != at[0];
    }
    return t->size_count++;
}

int64_t node_amount(const struct value *v)
{
    if (v->prim == PRIM_SLICE)
        return v->attr.start;
    if (v->prim == PRIM_PAD)
        return v->attr.before;
    return v->prim == PRIM_TURN ? v->attr.trips : 0;
}

struct digest node_digest(const struct value *v)
{
    struct value bare = *v;
    if (v->data)
        bare = (struct value){.prim = PRIM_CONSTANT};
    else if (v->prim == PRIM_SLICE)
        bare.attr.start = 0;
    else if (v->prim == PRIM_PAD)
        bare.attr.before = 0;
    else if (v->prim == PRIM_TURN || v->prim == PRIM_CARRIED || v->prim == PRIM_RANDOM)
        bare.attr.serial = bare.attr.trips = 0;
    struct digest d = graph_attribute_digest(&bare);
    digest_add_word(&d,
                    (uint64_t)bare.prim << 32 | (uint64_t)v->dtype << 8 | (uint8_t)v->shape.rank);
    digest_add_word(&d, (uint64_t)bare.operand_count);
    return d;
}

static int compare_tuples(const void *a, const void *b)
{
    return memcmp(a, b, MAX_PROBES * sizeof(struct value *));
}

static struct tuple *find_tuple(struct matching *m, const struct value *const *values)
{
    struct tuple *const *found = tfind(values, &m->tree, compare_tuples);
    if (found)
        return *found;
    struct tuple *tuple = checked(m, region_alloc(&m->scratch, 1, sizeof *tuple));
    struct tuple **all =
        checked(m, region_grow(&m->scratch, m->tuples, m->tuple_count, sizeof(struct tuple *)));
    if (!tuple || !all)
        return NULL;
    for (int p = 0; p < m->t->probe_count; p++) {
        tuple->values[p] = values[p];
        tuple->id_sum += values[p]->id;
    }
    m->tuples = all;
    m->tuples[m->tuple_count++] = tuple;
    return checked(m, tsearch(tuple, &m->tree, compare_tuples)) ? tuple : NULL;
}

static int vanishing_depth(const struct value *v)
{
    int depth = 0;
    for (; !v->data && prim_may_vanish(v->prim) && depth < MAX_RANK; v = v->operands[0])
        depth++;
    return depth;
}

/* Where the probes differ, the outermost primitive is taken to be that of the longest run of those
 * that may vanish. Lowerings go through the axes in rising order. */
static const struct value *choose_sample(const struct matching *m, const struct tuple *tuple)
{
    const struct value *sample = tuple->values[0];
    for (int p = 1; p < m->t->probe_count; p++) {
        const struct value *v = tuple->values[p];
        const int lead = vanishing_depth(v) - vanishing_depth(sample);
        if (lead > 0 || (lead == 0 && v->attr.axis > sample->attr.axis))
            sample = v;
    }
    return sample;
}

static int add_size(struct matching *m, const struct tuple *tuple, const int64_t *at)
{
    const int size = template_size(m->t, at);
    if (size == NO_INDEX)
        refuse(m, tuple->node.sample, "the model has too many different sizes");
    return size;
}

static void add_dims(struct matching *m, struct tuple *tuple)
{
    tuple->node.rank = tuple->node.sample->shape.rank;
    for (int axis = 0; axis < tuple->node.rank && !failed(m); axis++) {
        int64_t at[MAX_PROBES] = {0};
        for (int p = 0; p < m->t->probe_count; p++)
            at[p] = tuple->values[p]->shape.dims[axis];
        tuple->node.dims[axis] = add_size(m, tuple, at);
        if (!failed(m))
            m->t->sizes[tuple->node.dims[axis]].is_extent = true;
    }
}

static void add_table(struct matching *m, struct tuple *tuple)
{
    int64_t *used = &m->t->hidden_counts[hidden_input_for(tuple->node.sample->dtype)];
    tuple->node.kind = NODE_TABLE;
    tuple->node.offset = *used;
    tuple->node.tables =
        checked(m, region_copy(&m->t->memory, tuple->values, sizeof tuple->values));
    *used += value_count(tuple->values[0]);
    if (*used > MAX_TABLE_ELEMENTS)
        refuse(m, tuple->node.sample, "it needs a large table for each size");
}

static void add_operands(struct matching *m, struct tuple *tuple)
{
    struct template_node *node = &tuple->node;
    int64_t amounts[MAX_PROBES] = {0};
    node->kind = NODE_PRIMITIVE;
    node->operand_count = tuple->node.sample->operand_count;
    tuple->operands =
        checked(m, region_alloc(&m->scratch, (size_t)node->operand_count, sizeof(struct tuple *)));
    for (int i = 0; i < node->operand_count && !failed(m); i++) {
        const struct value *operands[MAX_PROBES] = {0};
        for (int p = 0; p < m->t->probe_count; p++) {
            const struct value *v = tuple->values[p];
            operands[p] = node_is_present(node, v) ? v->operands[i] : v;
            amounts[p] = node_is_present(node, v) ? node_amount(v) : 0;
            if (!operands[p] != !operands[0])
                refuse(m, v, "what it computes changes with the sizes");
        }
        if (operands[0] && !failed(m))
            tuple->operands[i] = find_tuple(m, operands);
    }
    node->amount = add_size(m, tuple, amounts);
}

/* A value that was folded in only some probes stands for the primitive that it was made by. */
static void unfold_strays(const struct matching *m, const struct tuple *tuple)
{
    bool all_known = true;
    for (int p = 0; p < m->t->probe_count; p++)
        all_known &= tuple->values[p]->data != NULL;
    for (int p = 0; p < m->t->probe_count && !all_known; p++) {
        struct value *v = (struct value *)tuple->values[p];
        if (!v->varies && v->prim != PRIM_CONSTANT)
            v->data = NULL;
    }
}

static void match_tuple(struct matching *m, struct tuple *tuple)
{
    unfold_strays(m, tuple);
    const struct value *sample = choose_sample(m, tuple);
    struct template_node *node = &tuple->node;
    *node = (struct template_node){NODE_FIXED, sample->data ? PRIM_CONSTANT : sample->prim,
                                   node_digest(sample), sample->attr.axis, .sample = sample};
    node->may_vanish =
        prim_may_vanish(node->prim) && (node->prim != PRIM_SLICE || sample->attr.step == 1);
    bool is_fixed = !sample->varies;
    for (int p = 0; p < m->t->probe_count; p++) {
        const struct value *v = tuple->values[p];
        is_fixed &= digest_equal(v->digest, sample->digest);
        if (node_is_present(node, v) ? !digest_equal(node_digest(v), node->digest)
                                     : v->shape.rank != sample->shape.rank || !node->may_vanish)
            refuse(m, sample, "what it computes changes with the sizes");
    }
    add_dims(m, tuple);
    if (failed(m))
        return;
    if (is_fixed)
        node->digest = sample->digest;
    else if (sample->data)
        add_table(m, tuple);
    else
        add_operands(m, tuple);
}

static int compare_id_sums(const void *a, const void *b)
{
    const struct tuple *x = *(struct tuple *const *)a, *y = *(struct tuple *const *)b;
    if (x->id_sum != y->id_sum)
        return x->id_sum > y->id_sum ? 1 : -1;
    return x->index - y->index;
}

/* Copies the tuples into the template, with operands first. */
static void keep_nodes(struct matching *m, struct tuple *const *roots)
{
    struct size_template *t = m->t;
    t->nodes = checked(m, region_alloc(&t->memory, m->tuple_count, sizeof *t->nodes));
    t->roots = checked(m, region_alloc(&t->memory, (size_t)t->root_count, sizeof *t->roots));
    if (m->tuple_count > 0)
        qsort(m->tuples, m->tuple_count, sizeof(struct tuple *), compare_id_sums);
    for (; (size_t)t->node_count < m->tuple_count && !failed(m); t->node_count++) {
        struct tuple *tuple = m->tuples[t->node_count];
        struct template_node *node = &tuple->node;
        tuple->index = t->node_count;
        node->operands =
            checked(m, region_alloc(&t->memory, (size_t)node->operand_count, sizeof(int)));
        for (int i = 0; node->operands && i < node->operand_count; i++)
            node->operands[i] = tuple->operands[i] ? tuple->operands[i]->index : NO_INDEX;
        t->nodes[t->node_count] = *node;
    }
    for (int i = 0; i < t->root_count && !failed(m); i++)
        t->roots[i] = roots[i]->index;

    t->free_slot = (int)t->hidden_counts[HIDDEN_INTEGERS];
    t->hidden_counts[HIDDEN_INTEGERS] += SPARE_SLOTS;
    for (int i = 0; i < t->size_count; i++)
        t->hidden_counts[HIDDEN_INTEGERS] += t->sizes[i].varies;
}

static void match_all(struct matching *m, const struct lowering *probes)
{
    struct size_template *t = m->t;
    struct tuple **roots =
        checked(m, region_alloc(&m->scratch, (size_t)t->root_count, sizeof(struct tuple *)));
    for (int p = 0; p < t->probe_count && !failed(m); p++) {
        if (probes[p].result_count != probes[0].result_count)
            error_format(&m->error, GPUD_UNSUPPORTED, "which sizes depend on data is not fixed");
    }
    for (int i = 0; i < t->root_count && !failed(m); i++) {
        const struct value *values[MAX_PROBES] = {0};
        for (int p = 0; p < t->probe_count; p++)
            values[p] = probes[p].results[i];
        roots[i] = find_tuple(m, values);
    }
    for (size_t next = 0; next < m->tuple_count && !failed(m); next++) {
        m->tuples[next]->index = (int)next;
        match_tuple(m, m->tuples[next]);
    }
    if (!failed(m))
        keep_nodes(m, roots);
}

static void leave_alone(void *tuple)
{
    (void)tuple;
}

gpud_status template_match(const struct lowering *probes, int count, struct size_template **out,
                           gpud_error *err)
{
    struct matching m = {calloc(1, sizeof *m.t)};
    if (!m.t)
        return error_no_memory(err);
    m.t->probe_count = count;
    m.t->root_count = (int)probes[0].result_count;
    match_all(&m, probes);
    tdestroy(m.tree, leave_alone);
    region_free(&m.scratch);
    if (failed(&m)) {
        template_free(m.t);
        return error_set(err, m.error.status, "%s", m.error.message);
    }
    *out = m.t;
    return GPUD_OK;
}

void template_free(struct size_template *t)
{
    if (t)
        region_free(&t->memory);
    free(t);
}

size_t template_bytes(const struct size_template *t)
{
    return t ? t->memory.used_bytes : 0;
}
