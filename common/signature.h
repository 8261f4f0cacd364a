/* signature.h: the inputs and outputs that a model declares, and the checks of a call against them.
 *
 * Thread: any; nothing here changes or allocates.
 */
#pragma once

#include "common/dtype.h"
#include "common/shape.h"
#include "common/string_codes.h"

/* The most inputs, and the most outputs, that a model may have. */
#define MAX_PORTS 256

struct port {
    const char *name;
    gpud_dtype dtype;
    bool any_rank;                         /* The model gives no shape. */
    struct shape shape;                    /* -1 on a dynamic axis. */
    const char *axis_names[GPUD_MAX_RANK]; /* Of dynamic axes; NULL if unnamed. */
    bool is_string;                        /* Its int64 elements are the codes of strings. */
};

struct signature {
    size_t input_count, output_count;
    const struct port *inputs, *outputs;
    struct string_table strings; /* Those that its outputs can hold. */
};

/* An input of at most this size may decide a shape or a branch. */
#define MAX_KEY_BYTES 256

/* One input of a call, in the model's order. */
struct argument {
    gpud_dtype dtype;
    struct shape shape;
    /* Read only if the tensor has at most MAX_KEY_BYTES. May be unaligned. NULL on the device. */
    const void *data;
};

/* A model whose shapes are all fixed also accepts several calls' inputs in one. */
enum stacking {
    STACK_NONE,
    STACK_FIRST_AXIS, /* Every input declares a first axis of 1, and N came. */
    STACK_NEW_AXIS,   /* Every input came with one more axis, of size N, in front. */
};

/* How a call divides into units, the pieces that are batched. */
struct fit {
    int64_t units;
    enum stacking stacking;
    const struct plan_sizes *sizes; /* In a padded plan: the call's true sizes. */
};

/* Checks types and shapes; a message says what was expected and what came. Sets `fit` by
 * stacking alone. */
gpud_status signature_check(const struct signature *signature, const struct argument *arguments,
                            struct fit *fit, gpud_error *err);

/* Does it declare all of its sizes? */
bool port_is_fixed(const struct port *port);

/* Such as "float32 [batch, 2, 6, 7]". */
struct label port_label(const struct port *port);

static inline const char *port_type_name(const struct port *port)
{
    return port->is_string ? "string" : dtype_name(port->dtype);
}
