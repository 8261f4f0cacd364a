/* spatial.h: what convolutions and pools share: their window, and images with channels last.
 *
 * Both always have CONV_AXES spatial axes here. An operator with fewer gets leading ones of
 * size 1. */
#pragma once

#include "onnx/formula.h"
#include "onnx/node.h"

#define WINDOW_ATTRIBUTES "auto_pad dilations kernel_shape pads strides"

/* Spatial axis a of an image is its axis FIRST_SPATIAL + a. */
#define FIRST_SPATIAL 1
#define CHANNEL_AXIS (FIRST_SPATIAL + CONV_AXES)

enum auto_pad {
    PAD_NOTSET,
    PAD_VALID,
    PAD_SAME_UPPER,
    PAD_SAME_LOWER
};

struct window {
    int rank; /* Of the operator's input. */
    enum auto_pad auto_pad;
    int64_t lengths[CONV_AXES]; /* Of the input. */
    int64_t sizes[CONV_AXES], strides[CONV_AXES], dilations[CONV_AXES];
    int64_t before[CONV_AXES], after[CONV_AXES];
};

/* Reads and checks the attributes. `filters` gives the sizes, unless it is NULL. */
bool window_read(struct builder *b, const struct node *node, const struct value *x,
                 const struct value *filters, struct window *w);

/* One more attribute that has a number, `least` or more, for each spatial axis. */
void window_read_list(struct builder *b, const struct node *node, const struct window *w,
                      const char *name, int64_t least, int64_t out[CONV_AXES]);

/* How far the window reaches along an axis, with its dilation. */
static inline int64_t window_span(const struct window *w, int a)
{
    return (w->sizes[a] - 1) * w->dilations[a] + 1;
}

/* Shares `total` between the two ends of an axis. Only SAME_UPPER puts the odd one last. */
void window_share_padding(struct window *w, int a, int64_t total);

/* If auto_pad asks for it, pads so that there is a window for each stride of the input. */
void window_pad_same(struct builder *b, struct window *w);

/* From ONNX's [N, C, ...] to [N, depth, height, width, C], and back to `rank` axes. */
struct value *to_image(struct builder *b, struct value *x);
struct value *from_image(struct builder *b, struct value *image, int rank);

/* Lowers the standard operator `name` for a node whose first input and output have
 * channels last. */
struct value *lower_channels_last(struct builder *b, const struct node *node, const char *name);
