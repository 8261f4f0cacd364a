/* flows.c: how buffers pass into, through and out of steps that run as one kernel. */
#include <stdlib.h>

#include "backend/cuda/source/writer.h"

struct buffer_flow *find_flows(struct writer *w, const struct node *node)
{
    const struct program *program = &w->plan->program;
    const size_t start = (size_t)(node->steps - program->steps) + 1;
    struct buffer_flow *flows = calloc(program->buffer_count, sizeof *flows);
    w->failed |= !flows;
    for (int at = 0, numbered = 0; flows && at < (int)node->step_count; at++) {
        int ids[MAX_STEP_BUFFERS];
        const int reads = step_reads(&node->steps[at], ids);
        for (int i = 0, count = reads + step_writes(&node->steps[at], ids + reads); i < count;
             i++) {
            struct buffer_flow *flow = &flows[ids[i]];
            const struct lifetime *life = &w->schedule->lives[ids[i]];
            if (!flow->is_read && !flow->is_written)
                *flow = (struct buffer_flow){.number = numbered++,
                                             .first = at,
                                             .enters = life->first < start,
                                             .leaves = life->last >= start + node->step_count};
            flow->last = at;
            flow->is_read |= i < reads;
            flow->is_written |= i >= reads;
            flow->is_inner = flow->is_read && flow->is_written;
        }
    }
    return flows;
}
