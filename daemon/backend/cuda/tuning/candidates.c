#include "backend/cuda/tuning/candidates.h"

#include <string.h>

/* In a small model, a small product's candidates differ too little to be worth a slower load. */
#define SMALL_MODEL_FLOPS 4e6
#define SMALL_PRODUCT_FLOPS 2e8

/* cuDNN takes long to start and to plan, and our tiles win below this much work. */
#define LEAST_DNN_FLOPS 1e9

#define SPARING_REACH 3

static void add(struct candidates *c, enum candidate_kind kind, int index)
{
    if (c->count < MAX_CANDIDATES)
        c->list[c->count++] = (struct candidate){kind, index};
}

/* How far the batch is from those that suit the variant: 1 if it is among them. */
static double distance(const struct generated *variant, int64_t units)
{
    double below = (double)variant->min_units / (double)units,
           above = (double)units / ((double)variant->max_units + 0.5);
    return below > 1 ? below : above > 1 ? above : 1;
}

/* The product that the node is or starts with, or NULL. */
static const struct step *product_of(const struct node *node)
{
    if (node->kind == NODE_PRODUCT)
        return node->steps;
    return node->steps->kind == STEP_REGION && node->steps->region.kind == REGION_EPILOGUE
               ? node->steps + 1
               : NULL;
}

static void add_variants(struct candidates *c, const struct node *node, int64_t units)
{
    int nearest = 0;
    for (int i = 0; i < node->variant_count; i++) {
        if (distance(&node->variants[i], units) == 1)
            add(c, CANDIDATE_VARIANT, i);
        if (distance(&node->variants[i], units) < distance(&node->variants[nearest], units))
            nearest = i;
    }
    if (c->count == 0 && node->variant_count > 0 && product_of(node))
        add(c, CANDIDATE_VARIANT, nearest);
}

/* Those for somewhat larger batches have fewer blocks, and may win on a crowded GPU. */
static void add_sparing_variants(struct candidates *c, const struct node *node, int64_t units)
{
    /* The nearest one may be listed already, for want of any that suits the batch. */
    const int first = c->count > 0 && c->list[0].kind == CANDIDATE_VARIANT ? c->list[0].index : -1;
    for (int i = 0; i < node->variant_count; i++) {
        const int64_t least = node->variants[i].min_units;
        if (units < least && least <= SPARING_REACH * units && i != first)
            add(c, CANDIDATE_VARIANT, i);
    }
}

static void add_others(struct candidates *c, const struct node *node)
{
    if (node->children)
        add(c, CANDIDATE_STEPS, 0);
    for (int i = 0;
         node->kind == NODE_PRODUCT && node->steps && i < library_for(node->steps)->algorithms; i++)
        add(c, CANDIDATE_LIBRARY, i);
}

static struct candidates forced(const struct node *node, const char *name)
{
    struct candidates all = {0}, kept = {.is_timed = true};
    for (int i = 0; i < node->variant_count; i++)
        add(&all, CANDIDATE_VARIANT, i);
    add_others(&all, node);
    if (!node->children)
        add(&all, CANDIDATE_PLAIN, 0);
    for (int i = 0; i < all.count; i++) {
        if (strncmp(candidate_label(node, all.list[i]).chars, name, strlen(name)) == 0)
            add(&kept, all.list[i].kind, all.list[i].index);
    }
    return kept;
}

static bool holds(const struct node *node, const char *name)
{
    bool found = false;
    for (size_t i = 0; i < node->child_count && !found; i++)
        found = forced(&node->children[i], name).count > 0 || holds(&node->children[i], name);
    return found;
}

/* One kernel for every batch, whose sums do not depend on where a unit lies in it. */
static struct candidates reproducible(const struct node *node, int64_t most_units)
{
    struct candidates c = {0};
    const bool is_tower =
        node->steps->kind == STEP_REGION && node->steps->region.kind == REGION_TOWER;
    if (product_of(node) || is_tower || !node->children)
        add_variants(&c, node, (most_units + 7) / 8);
    c.count = c.count > 0;
    return c;
}

/* Libraries and tensor maps name one set of weights, and a tile cannot hold several units. */
static struct candidates mixed(const struct executable *e, const struct node *node)
{
    struct candidates c = {.is_timed = true};
    for (int i = 0; i < node->variant_count; i++) {
        const struct generated *v = &node->variants[i];
        const int64_t most_items = product_of(node) ? max_i64(64, 2 * v->tiling.unit_items) : 1;
        if (can_launch_mixed(e->gpu, v) && (c.count == 0 || v->tiling.tile_items <= most_items))
            add(&c, CANDIDATE_VARIANT, i);
    }
    if (node->children && (c.count == 0 || !product_of(node)))
        add(&c, CANDIDATE_STEPS, 0);
    return c;
}

struct candidates candidates_of(const struct executable *e, const struct node *node, int64_t units)
{
    if (e->plan->is_mixed)
        return mixed(e, node);
    const struct switches *switches = &e->gpu->switches;
    struct candidates c = *switches->force ? forced(node, switches->force) : (struct candidates){0};
    if (c.count > 0 || (*switches->force && holds(node, switches->force)))
        return c;
    if (e->plan->reproducible)
        return reproducible(node, e->plan->max_units);

    const struct step *product = product_of(node);
    const double flops = step_flops(node->steps) * (double)units;
    add_variants(&c, node, units);
    const struct generated *first = c.count > 0 ? &node->variants[c.list[0].index] : NULL;
    /* A whole batch as one launch of one wave cannot be beaten. */
    const bool is_one_wave = first && node == e->schedule.tail && first->cluster_blocks == 1 &&
                             generated_blocks(first, units) <= e->gpu->traits.multiprocessors;
    const bool is_small =
        product && e->plan->unit_flops < SMALL_MODEL_FLOPS && flops < SMALL_PRODUCT_FLOPS;
    const bool is_for_tiles =
        first && product && product->kind == STEP_CONV &&
        (flops < LEAST_DNN_FLOPS || product->conv.geometry.groups == product->conv.in_channels);
    /* The libraries do not promise that their ReLU keeps a NaN, which may be all that an overflow
     * has left to notice. */
    const bool may_hide_overflow = first && product && !node->children &&
                                   e->plan->program.overflow_fault &&
                                   step_epilogue(product)->activation == MAP_RELU;
    /* A loop that keeps its weights in registers beats its steps one by one. */
    const bool is_recurrence = first && strncmp(first->name, "recurrence", 10) == 0;
    c.is_timed = switches->check_all || !(is_one_wave || is_small);
    if (!first || switches->check_all ||
        !(is_one_wave || is_small || is_for_tiles || is_recurrence || may_hide_overflow))
        add_others(&c, node);
    if (first && !c.is_timed)
        c.count = 1;
    else if (node != e->schedule.tail)
        add_sparing_variants(&c, node, units);
    return c;
}

bool candidates_have_library(const struct candidates *c)
{
    bool found = false;
    for (int i = 0; i < c->count; i++)
        found |= c->list[i].kind == CANDIDATE_LIBRARY;
    return found;
}
