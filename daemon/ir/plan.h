/* plan.h: a model compiled for some input shapes, and how calls map onto its units.
 *
 * Thread: any, once compiled; nothing here changes or allocates.
 * Ownership: compiler.h makes and frees plans.
 */
#pragma once

#include "common/choices.h"
#include "common/signature.h"
#include "ir/step.h"

/* An input or output. A batch holds `unit_bytes` of it for each unit, one after another. */
struct plan_port {
    gpud_dtype dtype;
    struct shape shape; /* In a call of one unit. */
    size_t unit_bytes;
    int row_axis;    /* The axis that grows with the rows, or -1. */
    int64_t outer;   /* A call's tensor is [outer, units, unit_bytes / outer]. */
    bool shared;     /* It has no rows: all units of a call get, or give, the whole tensor. */
    const void *key; /* If set, the plan serves only calls whose input has these bytes. */

    /* On these axes, `shape` is a capacity, and a call's elements come first. */
    unsigned padded_axes;
    uint8_t padding; /* The byte that fills the rest of an input. */
};

#define MAX_HIDDEN_INPUTS 2

/* How the calls of one shape lie in a padded plan. It is one allocation, of `bytes`. */
struct plan_sizes {
    struct plan_port *inputs, *outputs; /* The model's, as an exact plan would have them. */
    void *hidden[MAX_HIDDEN_INPUTS];    /* What each unit gets as the hidden inputs. */
    size_t input_bytes;                 /* Of a unit, without its padding. */
    size_t bytes;
};

struct plan_weight {
    struct digest id;   /* Plans of one model can share the weights whose ids are equal. */
    size_t bytes;       /* Never 0. */
    const void *origin; /* Where the compiler found it as it is, or NULL. It may be freed by now. */
};

enum batching {
    BATCH_ROWS,     /* Rows are independent: a unit is a row. */
    BATCH_REQUESTS, /* A unit is a whole request, or one of those stacked in a call. */
};

struct plan {
    const struct signature *signature;
    struct plan_port *inputs, *outputs;

    /* The last of the signature's ports, which backends treat like any other and callers never see.
     * A padded plan has its true sizes as inputs; one with sizes that depend on data has an int64
     * output for them. Either has a template, which holds its signature. */
    size_t hidden_inputs, hidden_outputs;
    struct size_template *size_template;

    enum batching batching;
    const char *batching_reason; /* Why rows are not the unit, or NULL. */

    struct program program;
    enum precision precision;
    int growth;          /* Its target's. */
    bool reproducible;   /* As in struct target. */
    bool zeroes_padding; /* Likewise, but false without a template. */
    bool is_mixed;       /* Each unit of a batch has its own weights: see struct launch. */
    int64_t max_units;   /* The most that a batch may hold. A larger call is split. */
    double unit_flops;
    double unit_traffic; /* The bytes that a batch of one unit moves, with its weights. */
    size_t launches;     /* About how many kernels a batch takes. */

    size_t weight_count;
    struct plan_weight *weights;

    /* A unit's fault f > 0 means faults[f - 1], a message for GPUD_INVALID. */
    size_t fault_count;
    const char **faults;

    const char *notes; /* A line for each region that was declined, with the reason. May be NULL. */
};

/* Equal for plans that differ only in the values of their weights. */
struct digest plan_digest(const struct plan *plan);

static inline size_t plan_input_count(const struct plan *plan)
{
    return plan->signature->input_count - plan->hidden_inputs;
}

static inline size_t plan_output_count(const struct plan *plan)
{
    return plan->signature->output_count - plan->hidden_outputs;
}

/* Does it serve a range of input sizes? */
static inline bool plan_is_padded(const struct plan *plan)
{
    return plan->hidden_inputs > 0;
}

/* The bytes of the inputs of a unit, with their padding. */
size_t plan_input_bytes(const struct plan *plan);

/* Does the plan serve this call? `fit` comes from signature_check(), and gets the unit count.
 * For a padded plan, this only says that the call is within its capacity: see plan_bind(). */
bool plan_match(const struct plan *plan, const struct argument *arguments, struct fit *fit);

/* An output's port in a call that matched. If its size depends on data, this has the bound. */
static inline const struct plan_port *plan_output(const struct plan *plan, size_t output,
                                                  struct fit fit)
{
    return fit.sizes ? &fit.sizes->outputs[output] : &plan->outputs[output];
}

/* An output's port with the true sizes, given the hidden output of its unit. */
struct plan_port plan_counted_output(const struct plan *plan, size_t output, const void *sizes);

/* The shape of an output in a call that matched. Its rank may exceed GPUD_MAX_RANK. */
void plan_output_shape(const struct plan *plan, size_t output, struct fit fit, struct shape *out);

/* The size of the port's tensor in a call of `units` units. */
size_t plan_port_bytes(const struct plan_port *port, int64_t units);

/* If so, units [first, first + count) of a call's tensor are already laid out as a batch wants
 * them, from byte first * unit_bytes. */
bool plan_port_is_dense(const struct plan_port *port);

/* Copy units [first, first + count) of a call with `units` units to and from a batch. */
void plan_port_pack(const struct plan_port *port, const void *tensor, int64_t units, int64_t first,
                    int64_t count, void *batch);
void plan_port_unpack(const struct plan_port *port, const void *batch, int64_t units, int64_t first,
                      int64_t count, void *tensor);

/* Likewise for a port with padded axes, where the call's tensor is as `actual` describes. */
void plan_port_pack_padded(const struct plan_port *port, const struct plan_port *actual,
                           const void *tensor, int64_t units, int64_t first, int64_t count,
                           void *batch);
void plan_port_unpack_padded(const struct plan_port *port, const struct plan_port *actual,
                             const void *batch, int64_t units, int64_t first, int64_t count,
                             void *tensor);
