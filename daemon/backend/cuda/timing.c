/* timing.c: races the ways of running a product against each other. */
#include <math.h>

#include "backend/cuda/product.h"
#include "base/log.h"

#define REPEATS 4
#define ROUNDS 2

/* In a small model, the ways of a small product differ too little to be worth a slower load. */
#define SMALL_MODEL_FLOPS 4e6
#define SMALL_PRODUCT_FLOPS 2e8

/* Libraries list their favourites first, which noise should not overrule. */
#define WINNING_RATIO 0.98F

struct entrant {
    int way;
    cudaGraphExec_t graph;
    cudaEvent_t marks[ROUNDS + 1];
};

struct race {
    const struct product *product;
    const struct stage *stage;
    struct site site;
    int count;
    struct entrant entrants[MAX_WAYS];
};

static gpud_status enqueue_repeats(void *argument, gpud_error *err)
{
    const struct race *r = argument;
    gpud_status status = GPUD_OK;
    for (int i = 0; i < REPEATS && status == GPUD_OK; i++)
        status = r->product->library->enqueue(r->product->state, r->stage, &r->site, err);
    return status;
}

/* Takes up to `most` of the ways that can be captured. */
static void enter(struct workshop *shop, struct race *r, int most)
{
    for (int way = 0; way < r->product->library->ways && r->count < most; way++) {
        struct entrant entrant = {way};
        if (r->product->library->select(r->product->state, way) &&
            workshop_capture(shop, enqueue_repeats, r, &entrant.graph, NULL) == GPUD_OK) {
            for (int i = 0; i <= ROUNDS; i++)
                cudaEventCreate(&entrant.marks[i]);
            r->entrants[r->count++] = entrant;
        }
    }
}

/* Device thread. The launch before an entrant's first mark is its warm-up. One that fails leaves a
 * mark unset, and so has no time. */
static void start(void *argument)
{
    const struct race *r = argument;
    for (const struct entrant *e = r->entrants; e < r->entrants + r->count; e++) {
        for (int i = 0; i <= ROUNDS && cudaGraphLaunch(e->graph, r->site.stream) == cudaSuccess;
             i++)
            cudaEventRecord(e->marks[i], r->site.stream);
    }
}

static float time_us(const struct entrant *e)
{
    float best_ms = INFINITY, ms;
    for (int i = 0; i < ROUNDS; i++) {
        if (cudaEventElapsedTime(&ms, e->marks[i], e->marks[i + 1]) == cudaSuccess)
            best_ms = fminf(best_ms, ms);
    }
    return best_ms * 1000 / REPEATS;
}

static int run(const struct preparation *p, struct race *r, const char *description)
{
    pthread_mutex_lock(&p->gpu->timing_lock);
    p->binding->on_device.run(p->binding->on_device.self, start, r);
    cudaStreamSynchronize(r->site.stream);
    pthread_mutex_unlock(&p->gpu->timing_lock);

    int best = -1;
    float best_us = INFINITY;
    struct text times = {0};
    for (const struct entrant *e = r->entrants; e < r->entrants + r->count; e++) {
        float us = time_us(e);
        text_printf(&times, " %d:%.1f", e->way, us);
        if (us < best_us * WINNING_RATIO) {
            best = e->way;
            best_us = us;
        }
    }
    log_debug("%s: way %d takes %.1f us; of%s", description, best, best_us,
              times.chars ? times.chars : " none");
    text_free(&times);
    return best;
}

int find_best_way(const struct preparation *p, const struct product *product,
                  const struct stage *stage, int64_t units, const char *description)
{
    struct race r = {product,
                     stage,
                     {p->executable, p->shop->stream, p->binding->scratch, units, .overlaps = true,
                      .shop = p->shop}};
    r.site.header.facts.units = (unsigned)units;
    bool small = p->executable->plan->unit_flops < SMALL_MODEL_FLOPS &&
                 step_flops(stage->steps) * (double)units < SMALL_PRODUCT_FLOPS;
    enter(p->shop, &r, small ? 1 : MAX_WAYS);
    int best = r.count > 1 ? run(p, &r, description) : r.count == 1 ? r.entrants[0].way : -1;
    for (const struct entrant *e = r.entrants; e < r.entrants + r.count; e++) {
        cudaGraphExecDestroy(e->graph);
        for (int i = 0; i <= ROUNDS; i++)
            cudaEventDestroy(e->marks[i]);
    }
    return best;
}
