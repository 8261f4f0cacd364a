/* compiler.h: turns a model into a plan: lower, batch, fold, rewrite, fuse, arrange, place.
 *
 * Thread: any; calls share nothing but the source, which they only read.
 * Ownership: the source must outlive its plans, or their graphs.
 */
#pragma once

#include "backend/backend.h"
#include "compiler/fold.h"

/* A plan with lent weights cannot be handed to the next version, so small ones are copied. */
#define LEAST_LENT_BYTES MIB

/* A model, in whatever format. lower() adds its graph to the builder and sets every output, or
 * leaves an error in the builder. It is called several times, from any threads. */
struct source {
    struct signature signature;
    void (*lower)(const struct source *self, struct builder *b, struct value *const *inputs,
                  struct value **outputs);

    /* Large weights that stay in place while the source lasts. A backend that computes in host
     * memory reads them there, if a plan uses them as they are. */
    size_t lent_count;
    const void **lent;
};

/* Makes a plan that serves a call, which has passed signature_check(). */
gpud_status compile(const struct source *source, const struct target *target,
                    const struct argument *arguments, struct plan **out, gpud_error *err);

/* Likewise, but the plan is padded: it has room for the sizes around the call's, up to about
 * lengths_capacity() of each. GPUD_UNSUPPORTED, naming the node, if the model needs exact plans. */
gpud_status compile_padded(const struct source *source, const struct target *target,
                           const struct argument *arguments, struct plan **out, gpud_error *err);

int64_t lengths_capacity(int64_t size);

/* Proves that a padded plan serves the shapes of a call that matches it. That takes one lowering.
 * GPUD_UNSUPPORTED if it does not. The caller frees `*out`. */
gpud_status plan_bind(const struct plan *plan, const struct source *source,
                      const struct target *target, const struct argument *arguments,
                      struct plan_sizes **out, gpud_error *err);

/* Compiles with no call at hand, so that refusals come at load. `*out` may be NULL on success,
 * if only a call can tell which shapes or values the model takes. `*guessed` is set if the plan
 * has made-up sizes on dynamic axes other than the rows', and so may never serve a call. */
gpud_status compile_trial(const struct source *source, const struct target *target,
                          struct plan **out, bool *guessed, gpud_error *err);

/* Computes weight `index`, in the layout and type that the plan wants, into host memory.
 * One thread at a time for each plan. */
gpud_status plan_compute_weight(const struct plan *plan, size_t index, void *host, gpud_error *err);

/* Likewise, but in pieces, so that a large weight needs little memory. */
gpud_status plan_stream_weight(const struct plan *plan, size_t index, fold_sink *sink,
                               void *context, gpud_error *err);

/* Frees the graph that computes the weights. Only that refers to the source, so the plan may then
 * outlive it, once `signature` points elsewhere. */
void plan_drop_graph(struct plan *plan);

/* The host memory that a plan holds without its graph. */
size_t plan_host_bytes(const struct plan *plan);

/* Accepts NULL. */
void plan_free(struct plan *plan);
