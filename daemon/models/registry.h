/* registry.h: the daemon's models, by name and version, and the changes that are made to them.
 *
 * A model's changes happen one after another, each on a thread that may block, and take effect on
 * the loop. Those of different models do not wait for each other.
 *
 * Thread: the loop.
 * Ownership: an entry or a version lasts for this turn of the loop, and a version for as long as
 * its `served` is held.
 */
#pragma once

#include "config/config.h"
#include "device/plans/model.h"
#include "device/workers.h"
#include "models/store.h"
#include "models/triton/model.h"
#include "models/watcher.h"
#include "onnx/onnx.h"

#define MAX_MODELS 32768 /* Names, including those that were unloaded. */

struct model_version {
    struct model_entry *entry;
    struct served_model served;
    struct model_settings chosen;      /* By whoever loaded it. */
    struct model_settings settings;    /* Those, and the configuration's. */
    struct onnx_model *onnx;           /* NULL for an ensemble. */
    struct triton_model *triton;       /* NULL without a config.pbtxt. */
    struct result_cache *result_cache; /* Or NULL. */

    bool from_directory;
    uint64_t folder;
    bool from_start; /* It was loaded when the daemon started. */
    bool is_live;    /* It has been among its entry's versions. */
    bool may_be_spare;
    uint32_t handle; /* Pinned to it, or 0. */
    struct task task;
};

struct model_entry {
    struct registry *registry;
    struct model_stats stats; /* Of all its versions together. */
    struct usage usage;       /* Likewise. The device thread's. */
    size_t version_count;
    struct model_version *versions[MAX_KEPT_VERSIONS]; /* Oldest first. */
    gpud_error *failure; /* Why what its files hold does not serve; or NULL. */

    uint32_t handle; /* Follows the newest version while that has `ports`; or 0. */
    struct digest ports;
    struct model_version *spare_weights;
    size_t leaving_count; /* Versions that are dropped and not yet freed. */
    struct list changes;  /* The first is under way. */
    bool awaits_leaving;  /* That is all that is left of it. */
    bool has_numbering, is_restored;
    struct numbering numbering;
    struct triton_config *triton_config; /* Held, for the versions that are made next; or NULL. */
    char name[];
};

struct registry {
    /* The caller sets these, and zeroes the rest. post() may be called from any thread. */
    const struct config *config;
    struct stats *stats;
    void (*post_to_loop)(void *loop, struct task *task);
    void *loop;

    struct model_entry **entries; /* In the order of their names. */
    size_t count, ready_count, failed_count;

    struct device *device;
    struct store store;
    struct listing first_listing;
    struct watcher *watcher;
    struct workers *updaters; /* For the changes of models that serve already. */
    size_t first_loads;
    atomic_size_t busy; /* Changes, and versions that are leaving. */
    atomic_bool stopping;
    struct task *loaded, *stopped;
};

/* ---- Starting and stopping ---- */

/* Lists the model directory and opens the state directory. Takes `exec_state`, unless it is -1. */
gpud_status registry_open(struct registry *registry, int exec_state, gpud_error *err);

/* Loads what the two hold, runs `loaded`, and goes on watching the model directory. */
gpud_status registry_start(struct registry *registry, struct device *device, struct task *loaded,
                           gpud_error *err);

/* Reads the model directory's files again, whether or not they seem to have changed. */
void registry_reread(struct registry *registry);

/* Refuses the changes that have not begun, and runs `stopped` once the others have ended. */
void registry_stop(struct registry *registry, struct task *stopped);

/* Before an exec: gives a descriptor that tells the next registry_open() the version numbers;
 * or -1 if the state directory does. */
int registry_save_exec_state(const struct registry *registry);

/* After `stopped`, and once the device has settled. */
void registry_free(struct registry *registry);

/* ---- Finding ---- */

/* An entry that is not listed only remembers its version numbers. */
static inline bool model_entry_is_listed(const struct model_entry *entry)
{
    return entry->version_count > 0 || entry->failure;
}

/* NULL if there is none. */
static inline struct model_version *model_entry_newest(const struct model_entry *entry)
{
    return entry->version_count > 0 ? entry->versions[entry->version_count - 1] : NULL;
}

/* Version 0 is the newest. A model that failed to load gives that failure. */
gpud_status registry_find(const struct registry *registry, const char *name, uint64_t version,
                          struct model_version **out, gpud_error *err);

/* A handle that is pinned to the version, or one that follows the newest, which it must be. */
gpud_status model_version_handle(struct model_version *version, bool pinned, uint32_t *handle,
                                 gpud_error *err);

/* ---- Changing ---- */

enum change_kind {
    CHANGE_LOAD,
    CHANGE_PUSH,
    CHANGE_SNAPSHOT,
    CHANGE_UNLOAD,
    CHANGE_READ_DIRECTORY, /* Makes the model's file the newest version, unless it is already. */

    /* The registry's own. These load only what is new. */
    CHANGE_START,
    CHANGE_NOTICE, /* Of the files whose stamps differ. */
    CHANGE_REREAD,
};

/* The caller keeps it, and all that it points to, until done(). */
struct model_change {
    enum change_kind kind;
    const char *name;
    uint64_t version; /* To unload, or 0 for all. After any other change, the newest. */
    void (*done)(struct model_change *self);
    gpud_error error;

    /* For a load or a push. */
    const void *onnx;
    size_t onnx_bytes;
    const struct named_tensor *weights;
    size_t weight_count;
    const struct model_settings *settings;
    bool persists;

    struct onnx_model *original; /* For a snapshot: a share, which the caller frees. */

    struct list in_entry;
};

/* The loop calls done() exactly once, perhaps before this returns. */
void registry_change(struct registry *registry, struct model_change *change);
