/* passes.h: the two halves of one attempt at a plan, with the row axes already chosen. */
#pragma once

#include "compiler/compiler.h"

struct lowering_request {
    const struct source *source;
    const struct target *target;
    const struct argument *arguments;
    const int *row_axes; /* An axis or -1 for each input. NULL makes the whole request the unit. */

    /* As in struct counts. */
    int probe;
    size_t forced_count;
    int64_t forced_size;
    const struct counts *at_bound;
    const int64_t *given_sizes;
};

/* The graph of one unit, before it is optimized. Its arrays belong to the builder, and have room
 * for hidden ports. */
struct lowering {
    struct builder *builder;
    const struct signature *signature;
    struct plan_port *inputs, *outputs;
    size_t hidden_inputs, hidden_outputs;
    struct value **results; /* The outputs, and then any counts. */
    size_t result_count;
    struct size_template *size_template; /* Its own; may be NULL. */
    bool has_rows;
    bool keyed; /* An input's values were used. This is set even on failure. */
};

/* Call lowering_free() even after a failure. */
gpud_status lower_call(const struct lowering_request *request, struct lowering *out,
                       gpud_error *err);

/* Takes the builder and the template. `reason` is why the rows are not the unit, if they
 * are not. */
gpud_status finish_plan(struct lowering *lowering, const struct target *target, const char *reason,
                        struct plan **out, gpud_error *err);

/* Accepts a zeroed struct, and leaves one. */
void lowering_free(struct lowering *lowering);
