/* models.h: the registry, as the protocol sees it.
 *
 * Thread: the loop.
 * Ownership: a view is good until the loop next runs something else.
 */
#pragma once

#include "server/oip/service.h"

/* One version of a model. If its files failed to load, only `name` and `failure` are set. */
struct model_view {
    const char *name;
    const char *failure;

    struct served_model *served;
    uint64_t version;
    bool is_newest;
    const struct signature *signature;
    const struct triton_model *triton; /* NULL without a config.pbtxt. */
    const struct model_stats *stats;   /* Of all its versions together. */
    int64_t max_batch_rows;            /* 0 unless it is known to batch by rows. */
};

/* Is it a control or a state, which the daemon deals with for a sequence? */
bool model_view_hides_port(const struct model_view *view, bool is_output, size_t port);

/* By its config.pbtxt if that says, or else as Triton would find from its shapes. */
bool model_view_has_batch_axis(const struct model_view *view);

/* GPUD_UNAVAILABLE until the daemon has started. */
gpud_status models_check_loaded(const struct service *service, gpud_error *err);

/* Finds one that is ready. An empty `version` means the newest. */
gpud_status models_find(const struct service *service, const char *name, const char *version,
                        struct model_view *view, gpud_error *err);

/* Visits every version of every model, in the order of their names. */
gpud_status models_visit(const struct service *service,
                         void (*visit)(const struct model_view *view, void *context), void *context,
                         gpud_error *err);
