#include "compiler/lengths/probing.h"

bool probing_add(struct probing *p, const struct lowering_request *request)
{
    if (p->count == MAX_PROBES)
        return false;
    struct lowering *probe = &p->probes[p->count];
    struct size_template *t = NULL;
    p->has_branches = lower_call(request, probe, &p->refusal) == GPUD_OK;
    if (p->has_branches) {
        p->branches = builder_counts(probe->builder)->branches;
        p->trends = builder_counts(probe->builder)->trends;
        p->counts_differ |=
            builder_counts(probe->builder)->count != builder_counts(p->probes[0].builder)->count;
    }
    if (!p->has_branches ||
        (p->count > 0 && template_match(p->probes, p->count + 1, &t, &p->refusal) != GPUD_OK)) {
        lowering_free(probe);
        return false;
    }
    template_free(p->t);
    p->t = t;
    p->count++;
    return true;
}

void probing_sizes_of_count(const struct probing *p, size_t count, int64_t at[MAX_PROBES])
{
    for (int i = 0; i < p->count; i++)
        at[i] = builder_counts(p->probes[i].builder)->sizes[count];
}

void probing_finish(struct probing *p)
{
    while (p->count > 1)
        lowering_free(&p->probes[--p->count]);
    p->probes[0].size_template = p->t;
    p->t = NULL;
}
