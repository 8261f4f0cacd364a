/* autotune.c: times the algorithms of running a product against each other. */
#include <math.h>

#include "backend/cuda/product.h"
#include "common/log.h"

#define REPEATS 4
#define ROUNDS 2

/* In a small model, the algorithms of a small product differ too little to be worth a slower load.
 */
#define SMALL_MODEL_FLOPS 4e6
#define SMALL_PRODUCT_FLOPS 2e8

/* Libraries list their favourites first, which noise should not overrule. */
#define WINNING_RATIO 0.98F

struct candidate {
    int algorithm;
    cudaGraphExec_t graph;
    cudaEvent_t marks[ROUNDS + 1];
};

struct autotune {
    const struct product *product;
    const struct stage *stage;
    struct launch_context context;
    int count;
    struct candidate candidates[MAX_ALGORITHMS];
};

static gpud_status enqueue_repeats(void *argument, gpud_error *err)
{
    const struct autotune *r = argument;
    gpud_status status = GPUD_OK;
    for (int i = 0; i < REPEATS && status == GPUD_OK; i++)
        status = r->product->library->enqueue(r->product->state, r->stage, &r->context, err);
    return status;
}

/* Takes up to `most` of the algorithms that can be captured. */
static void enter(struct library_context *libraries, struct autotune *r, int most)
{
    for (int algorithm = 0; algorithm < r->product->library->algorithms && r->count < most;
         algorithm++) {
        struct candidate candidate = {algorithm};
        if (r->product->library->select(r->product->state, algorithm) &&
            library_context_capture(libraries, enqueue_repeats, r, &candidate.graph, NULL) ==
                GPUD_OK) {
            for (int i = 0; i <= ROUNDS; i++)
                cudaEventCreate(&candidate.marks[i]);
            r->candidates[r->count++] = candidate;
        }
    }
}

/* Device thread. The launch before a candidate's first mark is its warm-up. One that fails leaves a
 * mark unset, and so has no time. */
static void start(void *argument)
{
    const struct autotune *r = argument;
    for (const struct candidate *e = r->candidates; e < r->candidates + r->count; e++) {
        for (int i = 0; i <= ROUNDS && cudaGraphLaunch(e->graph, r->context.stream) == cudaSuccess;
             i++)
            cudaEventRecord(e->marks[i], r->context.stream);
    }
}

static float time_us(const struct candidate *e)
{
    float best_ms = INFINITY, ms;
    for (int i = 0; i < ROUNDS; i++) {
        if (cudaEventElapsedTime(&ms, e->marks[i], e->marks[i + 1]) == cudaSuccess)
            best_ms = fminf(best_ms, ms);
    }
    return best_ms * 1000 / REPEATS;
}

static int run(const struct preparation *p, struct autotune *r, const char *description)
{
    pthread_mutex_lock(&p->gpu->timing_lock);
    p->binding->on_device.run(p->binding->on_device.self, start, r);
    cudaStreamSynchronize(r->context.stream);
    pthread_mutex_unlock(&p->gpu->timing_lock);

    int best = -1;
    float best_us = INFINITY;
    struct text times = {0};
    for (const struct candidate *e = r->candidates; e < r->candidates + r->count; e++) {
        float us = time_us(e);
        text_printf(&times, " %d:%.1f", e->algorithm, us);
        if (us < best_us * WINNING_RATIO) {
            best = e->algorithm;
            best_us = us;
        }
    }
    log_debug("%s: algorithm %d takes %.1f us; of%s", description, best, best_us,
              times.chars ? times.chars : " none");
    text_free(&times);
    return best;
}

int find_best_algorithm(const struct preparation *p, const struct product *product,
                        const struct stage *stage, int64_t units, const char *description)
{
    struct autotune r = {product,
                         stage,
                         {p->executable, p->libraries->stream, p->binding->scratch, units,
                          .overlaps = true, .libraries = p->libraries}};
    r.context.header.facts.units = (unsigned)units;
    bool small = p->executable->plan->unit_flops < SMALL_MODEL_FLOPS &&
                 step_flops(stage->steps) * (double)units < SMALL_PRODUCT_FLOPS;
    enter(p->libraries, &r, small ? 1 : MAX_ALGORITHMS);
    int best = r.count > 1    ? run(p, &r, description)
               : r.count == 1 ? r.candidates[0].algorithm
                              : -1;
    for (const struct candidate *e = r.candidates; e < r.candidates + r.count; e++) {
        cudaGraphExecDestroy(e->graph);
        for (int i = 0; i <= ROUNDS; i++)
            cudaEventDestroy(e->marks[i]);
    }
    return best;
}
