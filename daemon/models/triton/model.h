/* model.h: a network as its config.pbtxt presents it: an ONNX model with reshaped ports, or an
 * ensemble. Either is one source for the compiler, so an ensemble becomes one plan, and what passes
 * between its steps stays on the device.
 *
 * Thread: one that may block makes it. It does not change after that.
 */
#pragma once

#include "device/plans/model.h"
#include "models/triton/config.h"
#include "onnx/onnx.h"

enum control_kind {
    CONTROL_START,
    CONTROL_READY,
    CONTROL_END,
    CONTROL_ID,
};

struct sequence_control {
    enum control_kind kind;
    size_t port;
    gpud_dtype dtype;
    struct shape shape;
    uint64_t values[2]; /* For false and true. Each starts with one element of the type. */
};

/* An output that is an input of a sequence's next call. */
struct sequence_state {
    size_t input, output;
    gpud_dtype dtype;
    struct shape shape; /* Of `initial`. */
    size_t bytes;
    void *initial;
    bool is_fixed; /* It always has that shape. */
};

struct sequence_spec {
    uint64_t idle_ns;
    struct sequence_control *controls;
    struct sequence_state *states;
    size_t control_count, state_count;
    struct digest layout; /* Versions that agree in this can take over each other's sequences. */

    /* Clients of the Open Inference Protocol do not see these ports. Native ones do. */
    bool is_implicit_input[MAX_PORTS], is_implicit_output[MAX_PORTS];
};

struct triton_model {
    struct source source;
    struct triton_config *config;    /* Held. */
    json_t *labels[MAX_PORTS];       /* Borrowed, for each output; or NULL. */
    struct sequence_spec *sequences; /* NULL without `sequence_batching`. */

    const struct source *network; /* NULL for an ensemble. */
    struct port_mapping *inputs, *outputs;
    struct ensemble *ensemble;
    struct region memory;
};

/* ---- model.c ---- */

/* `onnx` is borrowed, and NULL for an ensemble, which reads its own copies of its steps' models
 * from the model directory `models`. */
gpud_status triton_model_new(struct triton_config *config, const struct onnx_model *onnx,
                             const char *models, struct triton_model **out, gpud_error *err);

/* Would it be made the same from this configuration, and from its steps' files as they are now?
 * Either may be NULL. */
bool triton_model_is_current(const struct triton_model *model, const struct triton_config *config);

/* Accepts NULL. */
void triton_model_free(struct triton_model *model);

/* The index of the port with this name, or `count`. */
size_t triton_find_port(const struct port *ports, size_t count, const char *name);

/* Could a tensor have both shapes? A size of -1 fits any. */
bool triton_shapes_fit(const struct shape *a, const struct shape *b);

/* ---- sequences.c ---- */

/* Sets `sequences`, once the model has its ports. */
gpud_status triton_read_sequences(struct triton_model *model, gpud_error *err);

/* ---- warm_up.c ---- */

/* Sets the origin's calls from `model_warmup`. */
gpud_status triton_warm_up(const struct triton_model *model, struct region *memory,
                           struct model_origin *out, gpud_error *err);
