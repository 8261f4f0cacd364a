/* call.h: one inference, from the bytes of its request to the bytes of its reply:
 *
 *   expand -> decode -> match to the model -> run on the device -> classify -> encode -> deliver
 *
 * A frontend supplies decode, encode and deliver. A step that could hold up the loop runs on a
 * worker.
 *
 * Thread: the loop, but for decode() and encode(), which have the call to themselves on any thread.
 * Ownership: once started, a call frees itself, after deliver() or call_abandon().
 */
#pragma once

#include "common/region.h"
#include "server/oip/compress.h"
#include "server/oip/service.h"

struct call_input {
    const char *name;
    gpud_dtype dtype; /* GPUD_NO_DTYPE: bare bytes, to be read as the model's only input. */
    struct shape shape;
    void *data;
    size_t bytes;
    bool is_string; /* It came as BYTES, and is int64 codes once it is decoded. */
};

struct call_output {
    const char *name;
    bool binary;          /* For a frontend that has a choice. */
    uint64_t class_count; /* If not 0, it is answered with that many classes, as strings. */
    json_t *labels;       /* Held; or NULL. */
    bool is_string;
};

static inline bool call_output_is_text(const struct call_output *output)
{
    return output->class_count || output->is_string;
}

struct oip_call;

struct call_step {
    uint64_t (*effort_ns)(const struct oip_call *call); /* A rough guess. */
    gpud_status (*run)(struct oip_call *call, gpud_error *err);
};

struct call_ops {
    size_t bytes;            /* Of the frontend's struct, which starts with the call. */
    struct call_step decode; /* Reads `body`. */
    struct call_step encode; /* Writes `reply`, if the model has answered. */

    /* The outcome is in `request.error`. It may take `reply`. Never called from call_start(). */
    void (*deliver)(struct oip_call *call);
};

struct oip_call {
    const struct call_ops *ops;
    struct client *client;

    /* The frontend sets these before the start. */
    void *owner;
    struct blob body;
    enum encoding encoding;
    uint64_t deadline_ns; /* Default: NEVER. */

    /* And these by the end of decode(), in memory from call_alloc() or in `body`. */
    const char *model, *version, *id; /* The last two may stay empty. */
    struct call_input *inputs;
    struct call_output *outputs; /* None means all. encode() finds them listed. */
    size_t input_count, output_count;
    bool binary_outputs; /* If none is listed. */

    /* From the request's parameters. A sequence is named by a number or by a text. */
    uint64_t priority, timeout_us, sequence_id;
    const char *sequence_text;
    bool starts_sequence, ends_sequence;

    /* For encode(). The request's outputs are in the order of `outputs`. */
    struct request request;
    char answering_version[24];
    struct blob output_data, classes, reply;

    struct region memory;
    size_t charged_bytes;
    uint64_t arrival_ns;
    bool has_batch_axis;
    struct served_model *string_source; /* Held, if an output has its strings. */
    struct list in_client; /* Until it and its connection's earlier calls are decoded. */
    bool is_decoded;
    struct sequence *sequence;
    struct list in_sequence;
    bool carries_state;
    atomic_bool abandoned;
    bool on_device;
    struct task task;
    const struct call_step *step;
    void (*next)(struct oip_call *call);
};

/* Each call that this gives must be started. */
gpud_status call_new(const struct call_ops *ops, struct client *client, struct oip_call **out,
                     gpud_error *err);

/* With a failure in `request.error`, it only delivers that. */
void call_start(struct oip_call *call);

/* For a call that has not been delivered, and now will not be. */
void call_abandon(struct oip_call *call);

/* ---- For decode() and encode() ---- */

/* Zeroed memory that lasts as long as the call. They return NULL with `err` set. */
void *call_alloc(struct oip_call *call, size_t count, size_t element_bytes, gpud_error *err);
const char *call_keep(struct oip_call *call, const char *text, gpud_error *err);

gpud_status call_list_tensors(struct oip_call *call, size_t inputs, size_t outputs,
                              gpud_error *err);

/* Checks and sets an input's type and shape, and from them its `bytes`. `dims` is read only if the
 * rank is valid. */
gpud_status call_describe_input(struct oip_call *call, struct call_input *input,
                                const char *datatype, size_t rank, const int64_t *dims,
                                gpud_error *err);

/* The protocol's name for the type in which an output is answered. */
const char *call_output_datatype(const struct oip_call *call, size_t index);

static inline bool call_names_sequence(const struct oip_call *call)
{
    return call->sequence_id || *call->sequence_text;
}
