/* concats.c: stores concatenations. One that is a run of another's parts lies within that one's
 * buffer, so that a list which grows, as in a DenseNet, has each part written once. */
#include <string.h>

#include "compiler/fusion.h"

static struct concat_note *note_of(const struct fusion *f, const struct value *v)
{
    return &f->demands[v->position].concat;
}

static bool starts_with(const struct value *v, const struct value *prefix)
{
    return prefix->attr.axis == v->attr.axis && prefix->operand_count < v->operand_count &&
           memcmp(prefix->operands, v->operands,
                  (size_t)prefix->operand_count * sizeof(struct value *)) == 0;
}

void concats_prepare(struct fusion *f, const struct walk *walk)
{
    for (size_t at = 0; at < walk->count; at++) {
        struct value *v = walk->values[at];
        if (v->data)
            continue;
        if (v->prim == PRIM_CONCAT) {
            struct value **latest = &note_of(f, v->operands[0])->latest_started;
            if (*latest && starts_with(v, *latest))
                note_of(f, v)->prefix = *latest;
            *latest = v;
        } else if (value_is_product(v)) {
            note_of(f, value_viewed(v->operands[PRODUCT_LEFT]))->is_multiplied = true;
        }
    }
}

/* Leaves it to `inner` to fill its place, if that saves a copy. A product reads a dense buffer. */
static bool nest(struct fusion *f, const struct value *inner, int buffer, struct view place)
{
    struct concat_note *note = note_of(f, inner);
    if (inner->prim != PRIM_CONCAT || inner->data || !inner->varies || f->turn || note->place ||
        note->is_multiplied || f->demands[inner->position].buffer != NO_BUFFER ||
        is_rearrangement(inner))
        return false;
    note->place = fusion_alloc(f, &f->scratch, 1, sizeof place);
    if (note->place)
        *note->place = place;
    note->host = buffer;
    return true;
}

void concat_write(struct fusion *f, const struct value *v, int buffer, struct view place)
{
    const int axis = v->attr.axis;
    struct value *prefix = note_of(f, v)->prefix;
    int first = 0;
    if (prefix) {
        place.shape = prefix->shape;
        if (nest(f, prefix, buffer, place)) {
            first = prefix->operand_count;
            place.offset += place.shape.dims[axis] * place.strides[axis];
        }
    }
    for (int i = first; i < v->operand_count; i++) {
        place.shape = v->operands[i]->shape;
        if (!nest(f, v->operands[i], buffer, place))
            kernel_copy(f, v->operands[i], buffer, access_of_view(&place));
        place.offset += place.shape.dims[axis] * place.strides[axis];
    }
}

void concat_fill_host(struct fusion *f, const struct value *v)
{
    const struct concat_note *note = note_of(f, v);
    for (struct request **link = &f->demands[v->position].requests; *link;) {
        struct request within = **link;
        if (access_through(&within.access, note->place)) {
            kernel_load(f, &within, note->host);
            *link = within.next;
        } else {
            link = &(*link)->next;
        }
    }
    concat_write(f, v, note->host, *note->place);
}
