/* profile.c: times each step of a program, in order, so that each reads what the others wrote. */
#include "backend/cpu/profile.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/region.h"

/* A step's time is its least in this many runs, or in as many as start within the patience. */
#define MAX_RUNS 5
#define PATIENCE_NS (20 * NS_PER_MS)

static double time_step_us(const struct step *step, const struct batch_memory *memory)
{
    const uint64_t first_ns = clock_now_ns();
    uint64_t least_ns = UINT64_MAX, start_ns = first_ns;
    for (int run = 0; run < MAX_RUNS && start_ns - first_ns < PATIENCE_NS; run++) {
        run_step(step, memory);
        const uint64_t end_ns = clock_now_ns();
        least_ns = min_size(least_ns, end_ns - start_ns);
        start_ns = end_ns;
    }
    return (double)least_ns / 1e3;
}

static const char *routine_of(const struct step *step)
{
    static const char *const names[] = {
        [STEP_KERNEL] = "interpreter", [STEP_MATMUL] = "gemm", [STEP_CONV] = "conv",
        [STEP_SCATTER] = "scatter",    [STEP_SORT] = "sort",   [STEP_SCAN] = "scan",
    };
    return names[step->kind];
}

/* Only a loop's first turn is run. One that can end early counts as a single turn. */
static void time_steps(const struct step *steps, size_t count, int64_t runs,
                       const struct batch_memory *memory, const struct profile_sink *sink)
{
    for (const struct step *s = steps; runs > 0 && s < steps + count; s = step_after(s)) {
        if (s->kind == STEP_REGION) {
            time_steps(s + 1, s->body_count, runs, memory, sink);
        } else if (s->kind == STEP_LOOP) {
            const bool may_end = s->loop.active != NO_BUFFER;
            const int64_t trips = may_end ? min_i64(s->loop.trips, 1) : s->loop.trips;
            time_steps(s + 1, s->body_count, runs * trips, memory, sink);
        } else {
            sink->add(sink->self, &(struct step_time){s, 1, memory->launch->units, runs,
                                                      routine_of(s), time_step_us(s, memory)});
        }
    }
}

/* Floats get values in (0, 1], and the other types zeros. */
static bool make_up_ports(const struct plan_port *ports, size_t count, int64_t units,
                          struct region *region, void **addresses)
{
    for (size_t i = 0; i < count; i++) {
        const size_t bytes = ports[i].unit_bytes * (size_t)units;
        addresses[i] = region_alloc(region, max_size(bytes, 1), 1);
        if (!addresses[i])
            return false;
        const gpud_dtype dtype = ports[i].dtype;
        for (size_t j = 0; dtype_is_float(dtype) && j < bytes / dtype_size(dtype); j++)
            element_set_float(dtype, addresses[i], j, (double)(j * 37 % 64 + 1) / 64);
    }
    return true;
}

gpud_status profile_plan(const struct plan *plan, void *const *weights, int64_t units, char *arena,
                         const struct profile_sink *sink, gpud_error *err)
{
    const struct program *program = &plan->program;
    const size_t inputs = plan->signature->input_count, outputs = plan->signature->output_count;
    struct region region = {0};
    void **ports = region_alloc(&region, inputs + outputs + 1, sizeof *ports);
    uint32_t *faults = region_alloc(&region, (size_t)plan->max_units, sizeof *faults);
    const bool ready = ports && faults &&
                       make_up_ports(plan->inputs, inputs, units, &region, ports) &&
                       make_up_ports(plan->outputs, outputs, units, &region, ports + inputs);
    if (ready) {
        const struct launch launch = {units, ports, ports + inputs, faults};
        const struct batch_memory memory = batch_memory_of(program, weights, &launch, arena);
        time_steps(program->steps, program->step_count, 1, &memory, sink);
    }
    region_free(&region);
    return ready ? GPUD_OK : error_no_memory(err);
}
