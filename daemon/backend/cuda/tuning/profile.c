/* profile.c: times each node of an executable alone, as it was chosen to run. */
#include <stdio.h>

#include "backend/cuda/tuning/trial.h"

struct profiling {
    struct preparation p;
    const struct bucket *bucket;
    const struct profile_sink *sink;
};

static gpud_status profile_node(const struct profiling *pr, const struct node *node, int64_t trips,
                                gpud_error *err)
{
    const struct executable *e = pr->p.executable;
    struct choice *choice = pr->bucket->choices[node->id];
    const struct candidate candidate = choice ? choice->winners.alone : plain_candidate(node);
    gpud_status status = GPUD_OK;
    if (candidate.kind == CANDIDATE_STEPS) {
        trips *= node->kind == NODE_LOOP && node->steps->loop.active == NO_BUFFER
                     ? node->steps->loop.trips
                     : 1;
        for (size_t i = 0; i < node->child_count && status == GPUD_OK; i++)
            status = profile_node(pr, &node->children[i], trips, err);
        return status;
    }
    if (node->step_count == 0)
        return GPUD_OK;
    struct trial trial;
    float us = 0;
    status = trial_open(&trial, &pr->p, node, pr->bucket, err);
    if (choice)
        pthread_mutex_lock(&choice->lock);
    if (status == GPUD_OK)
        status = trial_time(&trial, candidate, choice ? choice->state : NULL, &us, err);
    if (choice)
        pthread_mutex_unlock(&choice->lock);
    trial_close(&trial);
    const struct label library = candidate_label(node, candidate);
    const struct generated *launch = candidate.kind == CANDIDATE_VARIANT
                                         ? &node->variants[candidate.index]
                                         : own_launch(node, pr->bucket->units);
    if (status == GPUD_OK)
        pr->sink->add(pr->sink->self,
                      &(struct step_time){node->steps, node->step_count, pr->bucket->units, trips,
                                          candidate.kind == CANDIDATE_LIBRARY
                                              ? library.chars
                                              : e->schedule.kernels[launch->kernel].name,
                                          us});
    return status;
}

gpud_status gpu_profile(struct backend *self, struct executable *e, int64_t units,
                        const struct binding *binding, const struct profile_sink *sink,
                        gpud_error *err)
{
    const struct schedule *s = &e->schedule;
    struct profiling pr = {{gpu_of(self), NULL, e, binding}, e->buckets, sink};
    while (pr.bucket->units < units)
        pr.bucket++;
    gpud_status status = library_context_take(pr.p.gpu, FOR_GRAPHS, &pr.p.libraries, err);
    for (const struct node *node = s->nodes;
         node < (s->tail ? s->tail->children : s->nodes + s->node_count) && status == GPUD_OK;
         node++)
        status = profile_node(&pr, node, 1, err);
    if (s->tail && status == GPUD_OK)
        status = profile_node(&pr, s->tail, 1, err);
    if (pr.p.libraries)
        library_context_return(pr.p.gpu, pr.p.libraries);
    return status;
}
