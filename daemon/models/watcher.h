/* watcher.h: tells which models' files have changed in the model directory.
 *
 * It looks at the files' times rather than asking the kernel for events, which do not come through
 * links or from other hosts. A change is told once it has lasted for two looks.
 *
 * Thread: it has its own, which makes the calls. One other thread starts, pokes and stops it.
 */
#pragma once

#include "models/directory.h"

struct watcher;

/* `was_poked`: the files need not have changed. Returns false to be told again at the next look. */
typedef bool watcher_handler(void *context, const char *name, bool was_poked);

/* `known` is what the directory held. `folder` is borrowed. */
gpud_status watcher_start(const char *folder, const struct listing *known, watcher_handler *handler,
                          void *context, struct watcher **out, gpud_error *err);

/* Has it look now, and tell of every model. Both accept NULL. */
void watcher_poke(struct watcher *watcher);
void watcher_stop(struct watcher *watcher);
