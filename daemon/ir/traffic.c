#include "ir/traffic.h"

#include <math.h>
#include <stdlib.h>

struct traffic {
    const struct program *program;
    struct buffer_use {
        const struct step *first, *last;
        double reached; /* Elements for each unit. 0 between calls of traffic_bytes(). */
    } uses[];
};

struct traffic *traffic_new(const struct program *program)
{
    struct traffic *traffic =
        calloc(1, sizeof *traffic + program->buffer_count * sizeof *traffic->uses);
    if (!traffic)
        return NULL;
    traffic->program = program;
    for (const struct step *s = program->steps; s < program->steps + program->step_count; s++) {
        int ids[MAX_STEP_BUFFERS];
        for (int i = step_buffers(s, ids); i-- > 0;) {
            struct buffer_use *use = &traffic->uses[ids[i]];
            use->first = use->first ? use->first : s;
            use->last = s;
        }
    }
    return traffic;
}

static void add_reached(struct traffic *traffic, const struct step *steps, size_t count,
                        double runs)
{
    for (const struct step *s = steps; s < steps + count; s = step_after(s)) {
        if (s->kind == STEP_KERNEL) {
            for (int i = 0; i < s->kernel.instruction_count; i++) {
                const struct instruction *in = &s->kernel.instructions[i];
                if (instruction_reads(in) || in->kind == OP_STORE)
                    traffic->uses[in->buffer].reached += runs * (double)s->kernel.iterations;
            }
            continue;
        }
        int ids[MAX_STEP_BUFFERS];
        for (int i = step_buffers(s, ids); i-- > 0;)
            traffic->uses[ids[i]].reached = INFINITY;
        add_reached(traffic, s + 1, s->body_count,
                    s->kind == STEP_LOOP ? runs * (double)s->loop.trips : runs);
    }
}

double traffic_bytes(struct traffic *traffic, const struct step *steps, size_t count, int64_t units)
{
    add_reached(traffic, steps, count, 1);
    double bytes = 0;
    for (const struct step *s = steps; s < steps + count; s++) {
        int ids[MAX_STEP_BUFFERS];
        for (int i = step_buffers(s, ids); i-- > 0;) {
            const struct buffer *buffer = &traffic->program->buffers[ids[i]];
            struct buffer_use *use = &traffic->uses[ids[i]];
            const bool is_shared = use->first < steps || use->last >= steps + count;
            const double copies = buffer->storage == STORAGE_WEIGHT ? 1 : (double)units;
            if (buffer->storage == STORAGE_ARENA ? is_shared : buffer->storage != STORAGE_NONE)
                bytes += fmin(use->reached * (double)units, (double)buffer->count * copies) *
                         (double)dtype_size(buffer->dtype);
            use->reached = 0;
        }
    }
    return bytes;
}
