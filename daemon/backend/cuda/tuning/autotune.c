#include "backend/cuda/tuning/autotune.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/tuning/trial.h"
#include "common/log.h"
#include "ir/print.h"

/* Earlier candidates are preferred, which noise should not overrule. */
#define WINNING_RATIO 0.98F

/* What a batch pays for launching a graph and the kernels around it, where a chain would be one
 * launch. */
#define SEPARATE_LAUNCHES_US 4.0F

/* On a crowded GPU, a kernel that takes every multiprocessor costs the other batches this many
 * times its own time. */
#define CROWDING_WEIGHT 1.5F

struct autotune {
    const struct preparation *p;
    const struct node *node;
    struct digest node_key;
    struct choice *choice;
    struct candidates candidates;
    float us[MAX_CANDIDATES]; /* Infinite for those that are out. */
    struct opened_library library;
    struct trial trial;
    const char *what;
    struct text account; /* For the log. */
};

/* The entry that marks a candidate as having lost the device. One of our kernels is then out for
 * every size of batch, but a library numbers its algorithms anew for each. */
static struct digest ban_of(const struct autotune *t, struct candidate candidate)
{
    struct digest key = candidate.kind == CANDIDATE_LIBRARY ? t->choice->shared.key : t->node_key;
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

/* The share of the multiprocessors that a candidate takes. */
static float occupancy_of(const struct autotune *t, struct candidate candidate)
{
    if (candidate.kind != CANDIDATE_VARIANT)
        return 1;
    const struct generated *launch = &t->node->variants[candidate.index];
    const int64_t blocks = generated_blocks(launch, t->trial.context.bucket->units);
    return fminf(1, (float)blocks / (float)t->p->gpu->traits.multiprocessors);
}

/* Returns the cheapest of those that cost less than `limit`, and makes it infinite; or -1. */
static int take_cheapest(float *costs, int count, float limit)
{
    int best = -1;
    for (int i = 0; i < count; i++) {
        if (costs[i] < (best < 0 ? limit : costs[best]) * WINNING_RATIO)
            best = i;
    }
    if (best >= 0)
        costs[best] = INFINITY;
    return best;
}

static gpud_status check_candidate(struct autotune *t, int index, bool *is_right, gpud_error *err)
{
    const struct candidate candidate = t->candidates.list[index];
    gpud_error failure;
    *is_right = candidate.kind == CANDIDATE_STEPS || candidate.kind == CANDIDATE_PLAIN;
    if (*is_right || !can_try(t, candidate))
        return GPUD_OK;
    if (trial_check(&t->trial, candidate, t->choice->state, is_right, &failure) != GPUD_OK)
        return note_failure(t, index, &failure, err);
    if (*is_right)
        return GPUD_OK;
    log_warning("%s: %s gives wrong results, and is not used", t->what,
                candidate_label(t->node, candidate).chars);
    return note_failure(t, index, &(gpud_error){GPUD_INTERNAL, "its results are wrong"}, err);
}

/* Finds the cheapest candidate that is right and costs less than `limit`. `*winner` stays as it is
 * if there is none. */
static gpud_status find_winner(struct autotune *t, float *costs, float limit, bool checks_all,
                               int *winner, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    bool is_found = false;
    for (int i; status == GPUD_OK && (checks_all || !is_found) &&
                (i = take_cheapest(costs, t->candidates.count, limit)) >= 0;) {
        bool is_right;
        status = check_candidate(t, i, &is_right, err);
        *winner = is_right && !is_found ? i : *winner;
        is_found |= is_right;
    }
    return status;
}

static float crowded_cost(const struct autotune *t, int index)
{
    return t->us[index] * (1 + CROWDING_WEIGHT * occupancy_of(t, t->candidates.list[index]));
}

/* Only a variant replaces the winner in a crowd, since a choice holds one library's algorithm.
 * Steps that won stay steps, each with its own choice: a region's one kernel is far
 * slower there. */
static gpud_status find_winners(struct autotune *t, gpud_error *err)
{
    const struct candidates *c = &t->candidates;
    float costs[MAX_CANDIDATES];
    int winner = -1;
    memcpy(costs, t->us, sizeof costs);
    gpud_status status =
        find_winner(t, costs, INFINITY, t->p->gpu->switches.check_all, &winner, err);
    if (status != GPUD_OK || winner < 0)
        return status;
    t->choice->winners.alone = c->list[winner];
    if (c->list[winner].kind != CANDIDATE_STEPS && !t->p->executable->plan->is_mixed &&
        t->node != t->p->executable->schedule.tail) {
        for (int i = 0; i < c->count; i++)
            costs[i] = c->list[i].kind == CANDIDATE_VARIANT ? crowded_cost(t, i) : INFINITY;
        status = find_winner(t, costs, crowded_cost(t, winner), false, &winner, err);
    }
    t->choice->winners.crowded = c->list[winner];
    return status;
}

static gpud_status open_library(struct autotune *t, int64_t units, gpud_error *err)
{
    const gpud_status status = prefetch_take(t->p->prefetch, t->choice->shared.key, t->node, units,
                                             t->p->libraries, &t->library, err);
    t->choice->library = library_for(t->node->steps);
    t->choice->state = t->library.state;
    return status;
}

gpud_status autotune(const struct preparation *p, const struct bucket *bucket,
                     const struct node *node, const struct candidates *candidates,
                     struct digest node_key, struct choice *choice, gpud_error *err)
{
    struct autotune t = {p, node, node_key, choice, *candidates};
    const struct winners *winners = &choice->winners;
    struct text what = {0};
    text_printf(&what, "%" PRId64 " x", bucket->units);
    for (size_t i = 0; i < min_size(node->step_count, 3); i++) {
        text_printf(&what, i ? ", " : " ");
        step_print(&node->steps[i], &what);
    }
    t.what = what.chars;
    gpud_status status = what.failed ? error_no_memory(err) : GPUD_OK;
    if (status == GPUD_OK && candidates_have_library(candidates))
        status = open_library(&t, bucket->units, err);
    if (status == GPUD_OK)
        status = trial_open(&t.trial, p, node, bucket, err);
    if (status == GPUD_OK)
        status = time_candidates(&t, err);
    if (status == GPUD_OK)
        status = find_winners(&t, err);
    if (status == GPUD_OK)
        log_debug("%s: runs as %s, and in a crowd as %s; in us:%s", what.chars,
                  candidate_label(node, winners->alone).chars,
                  candidate_label(node, winners->crowded).chars,
                  t.account.chars ? t.account.chars : " untimed");
    else if (!what.failed)
        error_prefix(err, "%s", what.chars);
    if (status == GPUD_OK && winners->alone.kind == CANDIDATE_LIBRARY)
        choice->library->select(choice->state, winners->alone.index);
    trial_close(&t.trial);
    text_free(&t.account);
    text_free(&what);
    return status;
}
