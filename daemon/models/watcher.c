#include "models/watcher.h"

#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/thread.h"

#define IDLE_NS (500 * NS_PER_MS)
#define SETTLING_NS (200 * NS_PER_MS)
#define IDLE_PER_LOOK 20 /* A large or slow directory is looked at less often. */

/* One model's files, together. */
struct sighting {
    const char *name;
    struct digest stamp; /* Zero if they have gone. */
    bool is_told;
};

struct view {
    struct sighting *sightings; /* By name. */
    size_t count;
    struct region memory;
};

struct watcher {
    const char *folder;
    watcher_handler *handler;
    void *context;
    struct view view;
    bool is_settling, is_failing;
    pthread_t thread;
    sem_t pokes;
    atomic_bool stopping;
};

static bool add_sighting(struct view *view, struct sighting sighting)
{
    sighting.name = region_strdup(&view->memory, sighting.name);
    view->sightings = region_grow(&view->memory, view->sightings, view->count, sizeof sighting);
    if (!sighting.name || !view->sightings)
        return false;
    view->sightings[view->count++] = sighting;
    return true;
}

/* Takes the files that have the name of the one at `*at`. */
static struct sighting take_files(const struct listing *listing, size_t *at)
{
    struct sighting sighting = {listing->files[*at].name};
    for (; *at < listing->count && strcmp(listing->files[*at].name, sighting.name) == 0; ++*at)
        digest_add(&sighting.stamp, &listing->files[*at].stamp, sizeof(struct digest));
    return sighting;
}

/* Walks the old view and the listing side by side. False if there is no memory. */
static bool compare(struct watcher *w, const struct listing *listing, bool was_poked,
                    struct view *next)
{
    w->is_settling = false;
    for (size_t old = 0, new = 0; old < w->view.count || new < listing->count;) {
        int order = old == w->view.count ? 1
                    : new == listing->count
                        ? -1
                        : strcmp(w->view.sightings[old].name, listing->files[new].name);
        struct sighting before = order <= 0 ? w->view.sightings[old++] : (struct sighting){0};
        struct sighting now =
            order >= 0 ? take_files(listing, &new) : (struct sighting){before.name};
        bool is_same = digest_equal(before.stamp, now.stamp);
        now.is_told = is_same && before.is_told;
        if (was_poked || (is_same && !before.is_told))
            now.is_told = w->handler(w->context, now.name, was_poked);
        w->is_settling |= !now.is_told;
        if ((order >= 0 || !now.is_told) && !add_sighting(next, now))
            return false;
    }
    return true;
}

static void look(struct watcher *w, bool was_poked)
{
    struct listing listing = {0};
    struct view next = {0};
    gpud_error err;
    bool failed = directory_scan(w->folder, was_poked, &listing, &err) != GPUD_OK;
    if (failed && (was_poked || !w->is_failing))
        log_warning("the models stay as they are: %s", err.message);
    w->is_failing = failed;
    if (!failed && compare(w, &listing, was_poked, &next)) {
        region_free(&w->view.memory);
        w->view = next;
    } else {
        region_free(&next.memory);
    }
    region_free(&listing.memory);
}

static void *watch(void *argument)
{
    struct watcher *w = argument;
    for (uint64_t look_ns = 0;;) {
        uint64_t idle_ns =
            max_size(w->is_settling ? SETTLING_NS : IDLE_NS, IDLE_PER_LOOK * look_ns);
        struct timespec until = clock_timespec(clock_now_ns() + idle_ns);
        bool was_poked = sem_clockwait(&w->pokes, CLOCK_MONOTONIC, &until) == 0;
        if (w->stopping)
            return NULL;
        uint64_t start_ns = clock_now_ns();
        look(w, was_poked);
        look_ns = min_size(clock_now_ns() - start_ns, IDLE_NS);
    }
}

static void free_watcher(struct watcher *w)
{
    sem_destroy(&w->pokes);
    region_free(&w->view.memory);
    free(w);
}

gpud_status watcher_start(const char *folder, const struct listing *known, watcher_handler *handler,
                          void *context, struct watcher **out, gpud_error *err)
{
    struct watcher *w = malloc(sizeof *w);
    if (!w)
        return error_no_memory(err);
    *w = (struct watcher){folder, handler, context};
    sem_init(&w->pokes, 0, 0);
    gpud_status status = GPUD_OK;
    for (size_t at = 0; status == GPUD_OK && at < known->count;) {
        struct sighting sighting = take_files(known, &at);
        sighting.is_told = true;
        if (!add_sighting(&w->view, sighting))
            status = error_no_memory(err);
    }
    if (status == GPUD_OK)
        status = thread_start(&w->thread, "gpud-watcher", watch, w, err);
    if (status == GPUD_OK)
        *out = w;
    else
        free_watcher(w);
    return status;
}

void watcher_poke(struct watcher *watcher)
{
    if (watcher)
        sem_post(&watcher->pokes);
}

void watcher_stop(struct watcher *watcher)
{
    if (!watcher)
        return;
    watcher->stopping = true;
    sem_post(&watcher->pokes);
    pthread_join(watcher->thread, NULL);
    free_watcher(watcher);
}
