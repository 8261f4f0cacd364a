/* timings.h: how long calls took, in fixed memory and to within 0.2%.
 *
 * Thread: one at a time. A zeroed struct is empty. It holds no pointers, so processes may
 * share it. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* Each doubling of the time is divided into 256 buckets. The last bucket is at about 18 minutes. */
#define TIMINGS_STEP_BITS 8
#define TIMINGS_BUCKETS (33 << TIMINGS_STEP_BITS)

struct timings {
    uint64_t calls;
    uint64_t first_start_ns, last_end_ns;
    uint64_t buckets[TIMINGS_BUCKETS];
};

/* Calls are added in the order of time. */
void timings_add(struct timings *t, uint64_t start_ns, uint64_t end_ns);
void timings_merge(struct timings *into, const struct timings *from);

/* The time within which `fraction` of the calls ended. */
double timings_quantile_us(const struct timings *t, double fraction);

/* An object with calls, seconds, calls_per_second and latency_us. NULL if memory ran out. */
json_t *timings_report(const struct timings *t);

/* An array of {up_to_us, calls}, from the quickest calls to the slowest, with six bounds to each
 * power of ten. NULL if memory ran out. */
json_t *timings_histogram(const struct timings *t);
