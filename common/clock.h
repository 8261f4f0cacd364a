/* clock.h: the time that deadlines use. All processes on a host read the same clock. */
#pragma once

#include <stdint.h>
#include <time.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

static inline uint64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

/* A deadline that never comes. */
#define NEVER UINT64_MAX

/* Saturates at NEVER. */
static inline uint64_t clock_after_us(uint64_t now_ns, uint64_t wait_us)
{
    return wait_us < (NEVER - now_ns) / NS_PER_US ? now_ns + wait_us * NS_PER_US : NEVER;
}

/* 0 once the deadline has passed. */
static inline uint64_t clock_left_ns(uint64_t deadline_ns)
{
    uint64_t now_ns = clock_now_ns();
    return deadline_ns > now_ns ? deadline_ns - now_ns : 0;
}

static inline struct timespec clock_timespec(uint64_t time_ns)
{
    return (struct timespec){(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
}
