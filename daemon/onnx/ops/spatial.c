#include "onnx/ops/spatial.h"

#include <inttypes.h>

#include "ir/counts.h"

/* Keeps the products of a window's numbers from overflowing. */
#define MAX_EXTENT (INT64_C(1) << 28)

/* Reads `lists` lists, one after another, into the last axes of each of `outs`. */
static void read_lists(struct builder *b, const struct node *node, const struct window *w,
                       const char *name, int64_t least, int64_t *const *outs, size_t lists)
{
    const size_t axes = (size_t)w->rank - 2;
    size_t count;
    const int64_t *values = attr_ints(b, node, name, &count);
    if (count != 0 && count != lists * axes) {
        builder_fail(b, GPUD_INVALID, "attribute '%s' has %zu values; expected %zu", name, count,
                     lists * axes);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (values[i] < least || values[i] > MAX_EXTENT)
            builder_fail(b, GPUD_INVALID,
                         "attribute '%s' has the value %" PRId64 "; expected %" PRId64
                         " to %" PRId64,
                         name, values[i], least, MAX_EXTENT);
        else
            outs[i / axes][CONV_AXES - axes + i % axes] = values[i];
    }
}

void window_read_list(struct builder *b, const struct node *node, const struct window *w,
                      const char *name, int64_t least, int64_t out[CONV_AXES])
{
    read_lists(b, node, w, name, least, &out, 1);
}

static int64_t spatial_size(struct builder *b, const struct value *x, int a, int64_t least)
{
    const int axis = x->shape.rank - CONV_AXES + a;
    const int64_t size = axis < 2 ? 1 : x->shape.dims[axis];
    if (builder_require_fixed(b, size) && (size < least || size > MAX_EXTENT))
        builder_fail(b, GPUD_INVALID,
                     "the size of axis %d of %s is outside %" PRId64 " to %" PRId64, axis,
                     shape_label(&x->shape).chars, least, MAX_EXTENT);
    return size;
}

bool window_read(struct builder *b, const struct node *node, const struct value *x,
                 const struct value *filters, struct window *w)
{
    const int rank = x->shape.rank;
    if (rank > 2 + CONV_AXES)
        builder_fail(b, GPUD_UNSUPPORTED, "it has %d spatial axes; at most %d are supported",
                     rank - 2, CONV_AXES);
    if (!require_rank(b, x, "the input", 3, 2 + CONV_AXES) ||
        !(filters ? require_rank(b, filters, "the filters' tensor", rank, rank)
                  : attr_require(b, node, "kernel_shape")))
        return false;

    *w = (struct window){.rank = rank};
    for (int a = 0; a < CONV_AXES; a++) {
        w->lengths[a] = spatial_size(b, x, a, 0);
        w->sizes[a] = filters ? spatial_size(b, filters, a, 1) : 1;
        w->strides[a] = w->dilations[a] = 1;
    }
    window_read_list(b, node, w, "kernel_shape", 1, w->sizes);
    window_read_list(b, node, w, "strides", 1, w->strides);
    window_read_list(b, node, w, "dilations", 1, w->dilations);
    for (int a = 0; filters && a < CONV_AXES; a++)
        if (w->sizes[a] != spatial_size(b, filters, a, 1))
            builder_fail(b, GPUD_INVALID, "attribute 'kernel_shape' does not match the filters, %s",
                         shape_label(&filters->shape).chars);

    /* Some exporters write an empty string for NOTSET. */
    if (*attr_string(b, node, "auto_pad", ""))
        w->auto_pad = attr_choice(b, node, "auto_pad", "NOTSET VALID SAME_UPPER SAME_LOWER");
    if (w->auto_pad == PAD_NOTSET)
        read_lists(b, node, w, "pads", 0, (int64_t *[]){w->before, w->after}, 2);
    return !builder_failed(b);
}

void window_share_padding(struct window *w, int a, int64_t total)
{
    total = max_i64(total, 0);
    w->before[a] = w->auto_pad == PAD_SAME_UPPER ? total / 2 : total - total / 2;
    w->after[a] = total - w->before[a];
}

void window_pad_same(struct builder *b, struct window *w)
{
    for (int a = 0; w->auto_pad >= PAD_SAME_UPPER && a < CONV_AXES; a++) {
        const int64_t last_start = (ceil_div(w->lengths[a], w->strides[a]) - 1) * w->strides[a];
        /* What comes before may follow from a remainder, which a few probes would not show. */
        window_share_padding(w, a, window_span(w, a) - 1);
        const int64_t most = w->before[a];
        window_share_padding(w, a, window_span(w, a) - w->strides[a]);
        if (w->before[a] != most)
            counts_note_trend(b, w->lengths[a] % w->strides[a]);

        window_share_padding(w, a, last_start + window_span(w, a) - w->lengths[a]);
    }
}

struct value *to_image(struct builder *b, struct value *x)
{
    const int rank = x->shape.rank;
    x = ir_move_axis(b, x, 1, rank - 1);
    for (int i = rank; i < 2 + CONV_AXES; i++)
        x = unsqueeze(b, x, FIRST_SPATIAL);
    return x;
}

struct value *from_image(struct builder *b, struct value *image, int rank)
{
    image = squeeze(b, image, axis_range(FIRST_SPATIAL, FIRST_SPATIAL + 2 + CONV_AXES - rank));
    return ir_move_axis(b, image, rank - 1, 1);
}

struct value *lower_channels_last(struct builder *b, const struct node *node, const char *name)
{
    struct value **inputs = builder_alloc(b, node->input_count, sizeof *inputs);
    const int last = node->inputs[0]->shape.rank - 1;
    for (size_t i = 0; inputs && i < node->input_count; i++)
        inputs[i] = i ? node->inputs[i] : ir_move_axis(b, node->inputs[0], last, 1);
    return ir_move_axis(b, node_lower_as(b, node, name, inputs, node->input_count), 1, last);
}
