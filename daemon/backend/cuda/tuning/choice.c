#include "backend/cuda/tuning/choice.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cache.h"
#include "backend/cuda/cubin.h"
#include "backend/cuda/tuning/autotune.h"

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

static bool exists(const struct node *node, struct candidate candidate)
{
    return candidate.kind != CANDIDATE_VARIANT || candidate.index < node->variant_count;
}

static bool read_winners(const struct gpu *gpu, const struct node *node, struct digest key,
                         struct winners *out)
{
    size_t bytes = 0;
    struct winners *cached = cache_read(gpu->cache, key, &bytes);
    bool found =
        bytes == sizeof *cached && exists(node, cached->alone) && exists(node, cached->crowded);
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

/* Returns whether the node's children run. */
static bool want_winners(struct executable *e, const struct node *node, struct winners winners)
{
    want_candidate(e, node, winners.alone);
    want_candidate(e, node, winners.crowded);
    return winners.alone.kind == CANDIDATE_STEPS;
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

/* Returns whether the node's children may run. */
static bool want_own_kernels(const struct preparation *p, const struct node *node, int64_t units)
{
    struct executable *e = p->executable;

    if (node->kind == NODE_LAUNCH)
        want_plain(e, node);
    if (node->kind == NODE_LAUNCH || node->kind == NODE_LOOP)
        return true;
    struct winners winners;
    const struct digest key = key_of(e, node, units);
    struct shared_cache_item *shared = shared_cache_take(&e->gpu->choices, key);
    if (shared) {
        winners = CONTAINER_OF(shared, struct choice, shared)->winners;
        shared_cache_drop(&e->gpu->choices, shared);
    } else if (!read_winners(e->gpu, node, key, &winners)) {
        const struct candidates c = candidates_of(e, node, units);
        if (candidates_have_library(&c))
            prefetch_add(p->prefetch, key, node, units);
        return want_candidates(e, node, &c);
    }
    return want_winners(e, node, winners);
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

/* ---- Choosing ---- */

static gpud_status choose_nodes(const struct preparation *p, struct bucket *bucket,
                                const struct node *nodes, size_t count, gpud_error *err);

static gpud_status tune(const struct preparation *p, struct bucket *bucket, const struct node *node,
                        struct choice *choice, gpud_error *err)
{
    struct executable *e = p->executable;
    const struct candidates candidates = candidates_of(e, node, bucket->units);
    gpud_status status = GPUD_OK;
    choice->winners.alone = choice->winners.crowded = plain_candidate(node);
    if (want_candidates(e, node, &candidates))
        status = choose_nodes(p, bucket, node->children, node->child_count, err);
    if (status == GPUD_OK)
        status = kernel_set_load(p->gpu, &e->kernels, p->binding->watch, err);
    if (status == GPUD_OK)
        status = autotune(p, bucket, node, &candidates, key_of(e, node, 0), choice, err);
    if (status == GPUD_OK)
        cache_write(p->gpu->cache, choice->shared.key, &choice->winners, sizeof choice->winners);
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
    bool is_known = read_winners(p->gpu, node, key, &choice->winners);
    gpud_status status = GPUD_OK;
    if (is_known && choice->winners.alone.kind == CANDIDATE_LIBRARY) {
        choice->library = library_for(node->steps);
        status = choice->library->open(p->gpu, p->libraries, &p->executable->plan->program,
                                       node->steps, bucket->units, &choice->state, err);
        is_known = status == GPUD_OK &&
                   choice->library->select(choice->state, choice->winners.alone.index);
    }
    if (!is_known) {
        close_library(choice);
        status = status == GPUD_OK ? tune(p, bucket, node, choice, err) : status;
    }
    if (choice->winners.alone.kind != CANDIDATE_LIBRARY)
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
    return want_winners(p->executable, node, bucket->choices[node->id]->winners)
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
        bucket->choices[s->tail->id]->winners.alone.kind == CANDIDATE_VARIANT)
        bucket->tail = &s->tail->variants[bucket->choices[s->tail->id]->winners.alone.index];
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
