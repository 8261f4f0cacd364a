/* sources.c: chooses the values whose padding is zeroed where they are made.
 *
 * A mask on the way into a product may need a kernel of its own, or a second copy of a value that
 * has other users. At the source, it joins the kernel that computes the value. The choice is only a
 * guess, since each rule still masks what is not known to be harmless.
 *
 * A target may also ask for padding that stays finite.
 */
#include "compiler/lengths/layout.h"

static const struct template_node *operand_of(const struct masking *m,
                                              const struct template_node *node, int operand)
{
    return &m->t->nodes[node->operands[operand]];
}

static bool is_primitive(const struct template_node *node, enum prim prim)
{
    return node->kind == NODE_PRIMITIVE && node->prim == prim;
}

bool conv_needs_zeros(const struct masking *m, const struct template_node *conv)
{
    const struct conv_geometry *geometry = &conv->sample->attr.conv;
    bool reads_neighbours = false;
    for (int a = 0; a < CONV_AXES; a++)
        reads_neighbours |= capacity(m, operand_of(m, conv, PRODUCT_RIGHT)->dims[a + 1]) > 1 ||
                            geometry->pads[a] > 0 || geometry->strides[a] > 1;
    return reads_neighbours;
}

/* The only operand that depends on an input, if the node just moves it, adds to it or scales it. */
static const struct template_node *adjusted_by(const struct masking *m,
                                               const struct template_node *node)
{
    if (node->kind != NODE_PRIMITIVE ||
        !(value_only_moves(node->sample) || map_keeps_finite(node->sample)))
        return NULL;
    const struct template_node *first = operand_of(m, node, 0),
                               *last = operand_of(m, node, node->operand_count - 1);
    return first == last || !last->sample->varies ? first : first->sample->varies ? NULL : last;
}

/* The operand of the dense layer that made a value, such as an attention's values; or NO_INDEX. */
static int dense_input_of(const struct masking *m, const struct template_node *node)
{
    while (node && !is_primitive(node, PRIM_MATMUL))
        node = adjusted_by(m, node);
    return node && !operand_of(m, node, PRODUCT_RIGHT)->sample->varies
               ? node->operands[PRODUCT_LEFT]
               : NO_INDEX;
}

static int wanted_by(const struct masking *m, const struct template_node *node)
{
    if (is_primitive(node, PRIM_CONV) && conv_needs_zeros(m, node))
        return node->operands[PRODUCT_LEFT];
    if (is_primitive(node, PRIM_MATMUL) && varies(m, operand_of(m, node, PRODUCT_RIGHT)->dims[1]))
        return dense_input_of(m, operand_of(m, node, PRODUCT_RIGHT));
    return NO_INDEX;
}

/* Can padding that is finite, and of an ordinary size, be otherwise after it? */
static bool may_spoil_padding(const struct value *v)
{
    static const bool is_singular[MAP_OP_COUNT] = {
        [MAP_SQRT] = true,  [MAP_EXP] = true,  [MAP_EXPM1] = true, [MAP_LOG] = true,
        [MAP_LOG1P] = true, [MAP_TAN] = true,  [MAP_ASIN] = true,  [MAP_ACOS] = true,
        [MAP_SINH] = true,  [MAP_COSH] = true, [MAP_ACOSH] = true, [MAP_ATANH] = true,
        [MAP_DIV] = true,   [MAP_REM] = true,  [MAP_POW] = true,
    };
    /* A scatter leaves the infinities that it began with in the elements that get no update. */
    const bool chooses =
        v->prim == PRIM_SCATTER && (v->attr.op == MAP_MAX || v->attr.op == MAP_MIN);
    return dtype_is_float(v->dtype) &&
           (v->prim == PRIM_INPUT || chooses || (v->prim == PRIM_MAP && is_singular[v->attr.op]));
}

bool *choose_zeroed_sources(struct masking *m)
{
    bool *chosen = builder_alloc(m->b, (size_t)m->t->node_count, sizeof *chosen);
    for (int i = m->t->node_count - 1; chosen && i >= 0; i--) {
        const struct template_node *node = &m->t->nodes[i];
        if (wanted_by(m, node) != NO_INDEX)
            chosen[wanted_by(m, node)] = true;
        const bool passes_on =
            is_primitive(node, PRIM_RESHAPE) || is_primitive(node, PRIM_PERMUTE) ||
            (is_primitive(node, PRIM_CONCAT) && !varies(m, node->dims[node->axis]));
        for (int k = 0; chosen[i] && passes_on && k < node->operand_count; k++)
            chosen[node->operands[k]] = true;
        chosen[i] &= node->kind == NODE_PRIMITIVE &&
                     (node->prim == PRIM_MAP || value_is_product(node->sample));
        chosen[i] |=
            m->zeroes_padding && node->kind == NODE_PRIMITIVE && may_spoil_padding(node->sample);
    }
    return chosen;
}
