#include "backend/cuda/tuning/choice.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/cubin.h"
#include "backend/cuda/tuning/candidates.h"
#include "backend/cuda/tuning/trial.h"
#include "common/log.h"
#include "ir/print.h"

/* Earlier candidates are preferred, which noise should not overrule. */
#define WINNING_RATIO 0.98F

/* What a batch pays for launching a graph and the kernels around it, where a chain would be one
 * launch. */
#define SEPARATE_LAUNCHES_US 4.0F

struct label candidate_label(const struct node *node, struct candidate candidate)
{
    struct label label;
    if (candidate.kind == CANDIDATE_LIBRARY)
        snprintf(label.chars, sizeof label.chars, "%s_%d", library_for(node->steps)->name,
                 candidate.index);
    else
        snprintf(label.chars, sizeof label.chars, "%s",
                 candidate.kind == CANDIDATE_VARIANT ? node->variants[candidate.index].name
                 : candidate.kind == CANDIDATE_STEPS ? "steps"
                                                     : "plain");
    return label;
}

/* ---- What is known already ---- */

void choices_digest_gpu(const struct gpu *gpu, struct digest *key)
{
    const struct digest kernels = kernel_files_digest();
    digest_add(key, GPUD_VERSION, sizeof GPUD_VERSION);
    digest_add(key, &kernels, sizeof kernels);
    digest_add(key, gpu->backend.name, strlen(gpu->backend.name));
    digest_add(key, &gpu->switches, offsetof(struct switches, tier));
    digest_add_word(key, cublasLtGetVersion());
    digest_add_word(key, cudnnGetVersion());
}

static struct digest key_of(const struct executable *e, const struct node *node, int64_t units)
{
    struct digest key = node->digest;
    choices_digest_gpu(e->gpu, &key);
    const uint64_t words[] = {(uint64_t)units,
                              e->plan->reproducible ? (uint64_t)e->plan->max_units : 0};
    digest_add(&key, words, sizeof words);
    digest_add_word(&key, e->plan->is_mixed);
    return key;
}

static bool read_candidate(const struct gpu *gpu, const struct node *node, struct digest key,
                           struct candidate *out)
{
    size_t bytes = 0;
    struct candidate *cached = cache_read(gpu->cache, key, &bytes);
    bool found = bytes == sizeof *cached &&
                 (cached->kind != CANDIDATE_VARIANT || cached->index < node->variant_count);
    if (found)
        *out = *cached;
    free(cached);
    return found;
}

/* ---- Kernels ---- */

static void want_plain(struct executable *e, const struct node *node)
{
    if (!node->children) {
        e->kernels.needs[node->own.kernel] = KERNEL_NEEDED;
        e->kernels.needs[own_launch(node, 1)->kernel] = KERNEL_NEEDED;
        return;
    }
    for (size_t i = 0; i < node->child_count; i++)
        want_plain(e, &node->children[i]);
}

static void want_candidate(struct executable *e, const struct node *node,
                           struct candidate candidate)
{
    if (candidate.kind == CANDIDATE_VARIANT)
        e->kernels.needs[node->variants[candidate.index].kernel] = KERNEL_NEEDED;
    else if (candidate.kind == CANDIDATE_LIBRARY && node->finish)
        e->kernels.needs[node->finish->kernel] = KERNEL_NEEDED;
    else if (candidate.kind == CANDIDATE_PLAIN)
        want_plain(e, node);
}

/* Returns whether the node's children are among the candidates. */
static bool want_candidates(struct executable *e, const struct node *node,
                            const struct candidates *c)
{
    bool has_steps = c->count == 0;
    for (int i = 0; i < c->count; i++) {
        if (c->list[i].kind == CANDIDATE_VARIANT && !e->gpu->switches.check_all)
            kernel_set_want(&e->kernels, node->variants[c->list[i].index].kernel, KERNEL_OPTIONAL);
        else
            want_candidate(e, node, c->list[i]);
        has_steps |= c->list[i].kind == CANDIDATE_STEPS;
    }
    if (c->count > 1 || !has_steps || !node->children)
        want_plain(e, node);
    for (int i = SERVICE_FILL; i <= SERVICE_COMPARE && c->count > 0; i++)
        e->kernels.needs[i] = KERNEL_NEEDED;
    return has_steps;
}

static bool has_library(const struct candidates *c)
{
    bool found = false;
    for (int i = 0; i < c->count; i++)
        found |= c->list[i].kind == CANDIDATE_LIBRARY;
    return found;
}

/* Returns whether the node's children may run. */
static bool want_own_kernels(const struct preparation *p, const struct node *node, int64_t units)
{
    struct executable *e = p->executable;

    if (node->kind == NODE_LAUNCH)
        want_plain(e, node);
    if (node->kind == NODE_LAUNCH || node->kind == NODE_LOOP)
        return true;
    struct candidate candidate;
    const struct digest key = key_of(e, node, units);
    struct shared_cache_item *shared = shared_cache_take(&e->gpu->choices, key);
    if (shared) {
        candidate = CONTAINER_OF(shared, struct choice, shared)->candidate;
        shared_cache_drop(&e->gpu->choices, shared);
    } else if (!read_candidate(e->gpu, node, key, &candidate)) {
        const struct candidates c = candidates_of(e, node, units);
        if (has_library(&c))
            prefetch_add(p->prefetch, key, node, units);
        return want_candidates(e, node, &c);
    }
    want_candidate(e, node, candidate);
    return candidate.kind == CANDIDATE_STEPS;
}

static void want_kernels(const struct preparation *p, const struct node *nodes, size_t count,
                         int64_t units)
{
    for (const struct node *node = nodes; node < nodes + count; node++) {
        if (want_own_kernels(p, node, units) && node->children)
            want_kernels(p, node->children, node->child_count, units);
    }
}

static size_t nodes_before_tail(const struct schedule *s)
{
    return s->tail ? (size_t)(s->tail->children - s->nodes) : s->node_count;
}

void choices_want_kernels(const struct preparation *p, const struct bucket *bucket)
{
    const struct schedule *s = &p->executable->schedule;
    want_kernels(p, s->nodes, nodes_before_tail(s), bucket->units);
    if (s->tail)
        want_kernels(p, s->tail, 1, bucket->units);
    for (size_t i = 0; i < p->executable->plan->program.step_count; i++) {
        if (p->executable->plan->program.steps[i].kind == STEP_LOOP)
            p->executable->kernels.needs[SERVICE_STEER] = KERNEL_NEEDED;
    }
}

/* ---- Tuning ---- */

struct autotune {
    const struct preparation *p;
    const struct node *node;
    struct choice *choice;
    struct candidates candidates;
    float us[MAX_CANDIDATES]; /* Infinite for those that are out. */
    struct opened_library library;
    struct trial trial;
    const char *what;
    struct text account; /* For the log. */
};

static gpud_status choose_nodes(const struct preparation *p, struct bucket *bucket,
                                const struct node *nodes, size_t count, gpud_error *err);

/* The entry that marks a candidate as having lost the device. One of our kernels is then out for
 * every size of batch, but a library numbers its algorithms anew for each. */
static struct digest ban_of(const struct autotune *t, struct candidate candidate)
{
    struct digest key = candidate.kind == CANDIDATE_LIBRARY ? t->choice->shared.key
                                                            : key_of(t->p->executable, t->node, 0);
    digest_add(&key, &candidate, sizeof candidate);
    return key;
}

static bool can_try(const struct autotune *t, struct candidate candidate)
{
    if (candidate.kind == CANDIDATE_VARIANT &&
        !t->p->executable->kernels.loaded[t->node->variants[candidate.index].kernel])
        return false;
    return !cache_has(t->p->gpu->cache, ban_of(t, candidate)) &&
           (candidate.kind != CANDIDATE_LIBRARY ||
            (t->library.algorithms >> candidate.index & 1 &&
             t->choice->library->select(t->choice->state, candidate.index)));
}

/* A candidate that cannot run is only left out, unless it has lost the device. */
static gpud_status note_failure(struct autotune *t, int index, const gpud_error *failure,
                                gpud_error *err)
{
    const struct candidate candidate = t->candidates.list[index];
    t->us[index] = INFINITY;
    text_printf(&t->account, " %s: %s;", candidate_label(t->node, candidate).chars,
                failure->message);
    if (failure->status == GPUD_UNAVAILABLE && t->trial.lost_device) {
        log_error("%s: %s lost the device, and will not be tried again", t->what,
                  candidate_label(t->node, candidate).chars);
        cache_write(t->p->gpu->cache, ban_of(t, candidate), "lost", 4);
    } else if (failure->status != GPUD_UNAVAILABLE &&
               (candidate.kind == CANDIDATE_LIBRARY || !t->p->gpu->switches.check_all)) {
        return GPUD_OK;
    }
    return error_set(err, failure->status, "%s: %s", candidate_label(t->node, candidate).chars,
                     failure->message);
}

static gpud_status time_candidates(struct autotune *t, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (int i = 0; i < t->candidates.count && status == GPUD_OK; i++) {
        const struct candidate candidate = t->candidates.list[i];
        gpud_error failure;
        t->us[i] = 0;
        if (!t->candidates.is_timed || t->candidates.count == 1)
            continue;
        if (!can_try(t, candidate)) {
            t->us[i] = INFINITY;
        } else if (trial_time(&t->trial, candidate, t->choice->state, &t->us[i], &failure) !=
                   GPUD_OK) {
            status = note_failure(t, i, &failure, err);
        } else {
            text_printf(&t->account, " %s %.1f", candidate_label(t->node, candidate).chars,
                        (double)t->us[i]);
            t->us[i] += candidate.kind == CANDIDATE_STEPS &&
                                t->node->children == t->p->executable->schedule.nodes
                            ? SEPARATE_LAUNCHES_US
                            : 0;
        }
    }
    return status;
}

static int take_fastest(struct autotune *t)
{
    int best = -1;
    for (int i = 0; i < t->candidates.count; i++) {
        if (t->us[i] < (best < 0 ? INFINITY : t->us[best] * WINNING_RATIO))
            best = i;
    }
    if (best >= 0)
        t->us[best] = INFINITY;
    return best;
}

/* Leaves the choice alone if no candidate is right. */
static gpud_status check_candidates(struct autotune *t, gpud_error *err)
{
    const bool checks_all = t->p->gpu->switches.check_all;
    gpud_status status = GPUD_OK;
    bool is_chosen = false;
    for (int i; status == GPUD_OK && (checks_all || !is_chosen) && (i = take_fastest(t)) >= 0;) {
        const struct candidate candidate = t->candidates.list[i];
        gpud_error failure;
        bool is_right = candidate.kind == CANDIDATE_STEPS || candidate.kind == CANDIDATE_PLAIN;
        if (!is_right && !can_try(t, candidate))
            continue;
        if (!is_right &&
            trial_check(&t->trial, candidate, t->choice->state, &is_right, &failure) != GPUD_OK) {
            status = note_failure(t, i, &failure, err);
        } else if (!is_right) {
            log_warning("%s: %s gives wrong results, and is not used", t->what,
                        candidate_label(t->node, candidate).chars);
            status = note_failure(t, i, &(gpud_error){GPUD_INTERNAL, "its results are wrong"}, err);
        } else if (!is_chosen) {
            t->choice->candidate = candidate;
            is_chosen = true;
        }
    }
    return status;
}

static gpud_status tune(const struct preparation *p, struct bucket *bucket, const struct node *node,
                        struct choice *choice, gpud_error *err)
{
    struct autotune t = {p, node, choice, candidates_of(p->executable, node, bucket->units)};
    struct text what = {0};
    text_printf(&what, "%" PRId64 " x", bucket->units);
    for (size_t i = 0; i < min_size(node->step_count, 3); i++) {
        text_printf(&what, i ? ", " : " ");
        step_print(&node->steps[i], &what);
    }
    t.what = what.chars;
    choice->candidate = plain_candidate(node);
    gpud_status status = what.failed ? error_no_memory(err) : GPUD_OK;
    if (status == GPUD_OK && want_candidates(p->executable, node, &t.candidates))
        status = choose_nodes(p, bucket, node->children, node->child_count, err);
    if (status == GPUD_OK)
        status = kernel_set_load(p->gpu, &p->executable->kernels, p->binding->watch, err);
    if (status == GPUD_OK && has_library(&t.candidates)) {
        status = prefetch_take(p->prefetch, choice->shared.key, node, bucket->units, p->libraries,
                               &t.library, err);
        choice->library = library_for(node->steps);
        choice->state = t.library.state;
    }
    if (status == GPUD_OK)
        status = trial_open(&t.trial, p, node, bucket, err);
    if (status == GPUD_OK)
        status = time_candidates(&t, err);
    if (status == GPUD_OK)
        status = check_candidates(&t, err);
    if (status == GPUD_OK)
        log_debug("%s: runs as %s; in us:%s", what.chars,
                  candidate_label(node, choice->candidate).chars,
                  t.account.chars ? t.account.chars : " untimed");
    else if (!what.failed)
        error_prefix(err, "%s", what.chars);
    if (status == GPUD_OK && choice->candidate.kind == CANDIDATE_LIBRARY)
        choice->library->select(choice->state, choice->candidate.index);
    if (status == GPUD_OK)
        cache_write(p->gpu->cache, choice->shared.key, &choice->candidate,
                    sizeof choice->candidate);
    trial_close(&t.trial);
    text_free(&t.account);
    text_free(&what);
    return status;
}

static void close_library(struct choice *choice)
{
    if (choice->state)
        choice->library->close(choice->state);
    choice->state = NULL;
}

static void free_choice(struct shared_cache_item *item)
{
    struct choice *choice = CONTAINER_OF(item, struct choice, shared);
    close_library(choice);
    pthread_mutex_destroy(&choice->lock);
    free(choice);
}

static gpud_status make_choice(const struct preparation *p, struct bucket *bucket,
                               const struct node *node, struct digest key, gpud_error *err)
{
    struct choice *choice = bucket->choices[node->id] = malloc(sizeof *choice);
    if (!choice)
        return error_no_memory(err);
    *choice = (struct choice){{key, 1, free_choice}, .lock = PTHREAD_MUTEX_INITIALIZER};
    bool is_known = read_candidate(p->gpu, node, key, &choice->candidate);
    gpud_status status = GPUD_OK;
    if (is_known && choice->candidate.kind == CANDIDATE_LIBRARY) {
        choice->library = library_for(node->steps);
        status = choice->library->open(p->gpu, p->libraries, &p->executable->plan->program,
                                       node->steps, bucket->units, &choice->state, err);
        is_known =
            status == GPUD_OK && choice->library->select(choice->state, choice->candidate.index);
    }
    if (!is_known) {
        close_library(choice);
        status = status == GPUD_OK ? tune(p, bucket, node, choice, err) : status;
    }
    if (choice->candidate.kind != CANDIDATE_LIBRARY)
        close_library(choice);
    if (status == GPUD_OK)
        shared_cache_offer(&p->gpu->choices, &choice->shared);
    return status;
}

static gpud_status choose(const struct preparation *p, struct bucket *bucket,
                          const struct node *node, gpud_error *err)
{
    if (node->kind == NODE_LAUNCH)
        want_plain(p->executable, node);
    if (node->kind == NODE_LAUNCH || node->kind == NODE_LOOP)
        return choose_nodes(p, bucket, node->children, node->child_count, err);
    gpud_status status = compile_watch_check(p->binding->watch, err);
    if (status == GPUD_OK && !bucket->choices[node->id]) {
        const struct digest key = key_of(p->executable, node, bucket->units);
        struct shared_cache_item *shared = shared_cache_take(&p->gpu->choices, key);
        if (shared)
            bucket->choices[node->id] = CONTAINER_OF(shared, struct choice, shared);
        else
            status = make_choice(p, bucket, node, key, err);
    }
    if (status != GPUD_OK)
        return status;
    const struct candidate candidate = bucket->choices[node->id]->candidate;
    want_candidate(p->executable, node, candidate);
    return candidate.kind == CANDIDATE_STEPS
               ? choose_nodes(p, bucket, node->children, node->child_count, err)
               : GPUD_OK;
}

static gpud_status choose_nodes(const struct preparation *p, struct bucket *bucket,
                                const struct node *nodes, size_t count, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; i < count && status == GPUD_OK; i++)
        status = choose(p, bucket, &nodes[i], err);
    return status;
}

gpud_status choices_make(const struct preparation *p, struct bucket *bucket, gpud_error *err)
{
    struct schedule *s = &p->executable->schedule;
    bucket->choices = (struct choice **)region_alloc(&s->memory, s->node_total, sizeof(void *));
    gpud_status status = bucket->choices
                             ? choose_nodes(p, bucket, s->nodes, nodes_before_tail(s), err)
                             : error_no_memory(err);
    if (status == GPUD_OK && s->tail)
        status = choose(p, bucket, s->tail, err);
    if (status == GPUD_OK && s->tail &&
        bucket->choices[s->tail->id]->candidate.kind == CANDIDATE_VARIANT)
        bucket->tail = &s->tail->variants[bucket->choices[s->tail->id]->candidate.index];
    return status == GPUD_OK
               ? kernel_set_load(p->gpu, &p->executable->kernels, p->binding->watch, err)
               : status;
}

void choices_drop(struct executable *e, struct bucket *bucket)
{
    for (size_t i = 0; bucket->choices && i < e->schedule.node_total; i++) {
        if (bucket->choices[i])
            shared_cache_drop(&e->gpu->choices, &bucket->choices[i]->shared);
    }
}
