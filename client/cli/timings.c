#include "cli/timings.h"

#include <math.h>

#include "common/clock.h"
#include "common/json.h"
#include "common/macros.h"

#define STEPS (1U << TIMINGS_STEP_BITS)

static size_t bucket_of(uint64_t ns)
{
    size_t shift = (size_t)(63 - __builtin_clzll(ns | STEPS) - TIMINGS_STEP_BITS);
    return min_size(shift * STEPS + (ns >> shift), TIMINGS_BUCKETS - 1);
}

static uint64_t middle_ns(size_t bucket)
{
    size_t shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
    return ((bucket - shift * STEPS) << shift) + (UINT64_C(1) << shift) / 2;
}

void timings_add(struct timings *t, uint64_t start_ns, uint64_t end_ns)
{
    if (t->calls++ == 0)
        t->first_start_ns = start_ns;
    t->last_end_ns = end_ns;
    t->buckets[bucket_of(end_ns - start_ns)]++;
}

void timings_merge(struct timings *into, const struct timings *from)
{
    if (from->calls == 0)
        return;
    if (into->calls == 0 || from->first_start_ns < into->first_start_ns)
        into->first_start_ns = from->first_start_ns;
    if (from->last_end_ns > into->last_end_ns)
        into->last_end_ns = from->last_end_ns;
    into->calls += from->calls;
    for (size_t i = 0; i < TIMINGS_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
}

double timings_quantile_us(const struct timings *t, double fraction)
{
    uint64_t wanted = (uint64_t)ceil(fraction * (double)t->calls), seen = 0;
    size_t bucket = 0;
    while ((seen += t->buckets[bucket]) < wanted)
        bucket++;
    return (double)middle_ns(bucket) / NS_PER_US;
}

json_t *timings_report(const struct timings *t)
{
    double seconds = (double)(t->last_end_ns - t->first_start_ns) / NS_PER_S;
    double rate = seconds > 0 ? (double)t->calls / seconds : 0;
    return json_pack("{sI sf sf s{sf sf sf sf}}", "calls", (json_int_t)t->calls, "seconds", seconds,
                     "calls_per_second", rate, "latency_us", "median", timings_quantile_us(t, 0.5),
                     "p90", timings_quantile_us(t, 0.9), "p99", timings_quantile_us(t, 0.99), "max",
                     timings_quantile_us(t, 1));
}

json_t *timings_histogram(const struct timings *t)
{
    static const double bounds[] = {1, 1.5, 2, 3, 5, 7};
    json_t *bars = json_array();
    uint64_t seen = 0;
    for (size_t bar = 0, bucket = 0; seen < t->calls; bar++) {
        size_t decade = bar / ARRAY_LEN(bounds);
        double bound_us = bounds[bar % ARRAY_LEN(bounds)] * pow(10, (double)decade);
        uint64_t calls = 0;
        while (bucket < TIMINGS_BUCKETS && (double)middle_ns(bucket) <= bound_us * NS_PER_US)
            calls += t->buckets[bucket++];
        seen += calls;
        if (seen > 0)
            bars = append(bars,
                          json_pack("{sf sI}", "up_to_us", bound_us, "calls", (json_int_t)calls));
    }
    return bars;
}
