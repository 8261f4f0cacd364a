#include "onnx/ops/forest.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "onnx/formula.h"

#define MAX_DEPTH 512
#define MAX_SCORES (INT64_C(1) << 27)

/* The score of a leaf that says nothing about a target. */
static double no_score(const struct forest *f)
{
    if (f->aggregate == AGGREGATE_MIN || f->aggregate == AGGREGATE_MAX)
        return f->aggregate == AGGREGATE_MIN ? INFINITY : -INFINITY;
    return 0;
}

bool forest_init(struct forest *f)
{
    if (f->node_count < 1 || f->targets < 1)
        builder_fail(f->b, GPUD_INVALID, "it has %" PRId64 " nodes and %" PRId64 " targets",
                     f->node_count, f->targets);
    else if (f->targets > MAX_SCORES / f->node_count)
        builder_fail(f->b, GPUD_UNSUPPORTED,
                     "%" PRId64 " nodes times %" PRId64 " targets are more than %" PRId64,
                     f->node_count, f->targets, MAX_SCORES);
    if (builder_failed(f->b))
        return false;

    const size_t count = (size_t)f->node_count;
    f->roots = builder_alloc(f->b, count, sizeof *f->roots);
    f->features = builder_alloc(f->b, count, sizeof *f->features);
    f->successors = builder_alloc(f->b, count, sizeof *f->successors);
    f->thresholds = builder_alloc(f->b, count, sizeof *f->thresholds);
    f->scores = builder_alloc(f->b, count * (size_t)f->targets, sizeof *f->scores);
    if (builder_failed(f->b))
        return false;
    for (int32_t node = 0; node < f->node_count; node++)
        for (int outcome = 0; outcome < OUTCOMES; outcome++)
            f->successors[node][outcome] = node;
    for (int64_t i = 0; i < f->node_count * f->targets; i++)
        f->scores[i] = no_score(f);
    return true;
}

void forest_add_tree(struct forest *f, int32_t root)
{
    if (f->tree_count == f->node_count)
        builder_fail(f->b, GPUD_INVALID, "it has more trees than nodes");
    else
        f->roots[f->tree_count++] = root;
}

void forest_set_node(struct forest *f, int32_t node, int64_t feature, double threshold,
                     const int32_t successors[OUTCOMES])
{
    if (feature < 0 || feature >= min_i64(f->x->shape.dims[1], INT32_MAX))
        builder_fail(f->b, GPUD_INVALID, "a tree reads feature %" PRId64 " of %" PRId64, feature,
                     f->x->shape.dims[1]);
    for (int outcome = 0; outcome < OUTCOMES; outcome++)
        if (successors[outcome] == node)
            builder_fail(f->b, GPUD_INVALID, "a tree's node is its own child");
    f->features[node] = (int32_t)feature;
    f->thresholds[node] = threshold;
    memcpy(f->successors[node], successors, sizeof f->successors[node]);
}

void forest_set_branch(struct forest *f, int32_t node, enum branch branch, int64_t feature,
                       double threshold, int32_t if_true, int32_t if_false, bool missing_is_true)
{
    static const bool holds[][OUTCOMES] = {
        [BRANCH_LEQ] = {[LESS] = true, [EQUAL] = true},
        [BRANCH_LT] = {[LESS] = true},
        [BRANCH_GTE] = {[EQUAL] = true, [GREATER] = true},
        [BRANCH_GT] = {[GREATER] = true},
        [BRANCH_EQ] = {[EQUAL] = true},
        [BRANCH_NEQ] = {[LESS] = true, [GREATER] = true, [MISSING] = true},
    };
    int32_t successors[OUTCOMES];
    for (int outcome = 0; outcome < OUTCOMES; outcome++) {
        /* Comparing with a threshold that is NaN is like comparing a missing value. */
        const bool is_true = holds[branch][isnan(threshold) ? MISSING : outcome];
        successors[outcome] =
            is_true || (outcome == MISSING && missing_is_true) ? if_true : if_false;
    }
    forest_set_node(f, node, feature, isnan(threshold) ? 0 : threshold, successors);
}

void forest_add_score(struct forest *f, int32_t leaf, int64_t target, double score)
{
    if (target < 0 || target >= f->targets) {
        builder_fail(f->b, GPUD_INVALID, "a leaf scores target %" PRId64 " of %" PRId64, target,
                     f->targets);
        return;
    }
    double *total = &f->scores[leaf * f->targets + target];
    if (f->aggregate == AGGREGATE_MIN || f->aggregate == AGGREGATE_MAX)
        *total = f->aggregate == AGGREGATE_MIN ? fmin(*total, score) : fmax(*total, score);
    else
        *total += score;
}

/* Records in `heights` one more than the rounds from a node to its deepest leaf, and returns that.
 * A cycle ends as a path that is too long. */
static int height(const struct forest *f, int32_t node, int depth, int *heights)
{
    if (heights[node] > 0)
        return heights[node];
    int below = depth > MAX_DEPTH ? MAX_DEPTH + 1 : 0;
    for (int outcome = 0; outcome < OUTCOMES && below <= MAX_DEPTH; outcome++)
        if (f->successors[node][outcome] != node)
            below =
                (int)max_i64(below, height(f, f->successors[node][outcome], depth + 1, heights));
    return heights[node] = below + 1;
}

static int count_rounds(const struct forest *f)
{
    int *heights = builder_alloc(f->b, (size_t)f->node_count, sizeof *heights);
    int rounds = 0;
    for (int64_t i = 0; heights && i < f->tree_count; i++)
        rounds = (int)max_i64(rounds, height(f, f->roots[i], 0, heights) - 1);
    if (rounds > MAX_DEPTH)
        builder_fail(f->b, GPUD_UNSUPPORTED, "a tree has a cycle, or is deeper than %d", MAX_DEPTH);
    return rounds;
}

/* Each row's leaf in each tree: [rows, trees]. */
static struct value *find_leaves(const struct forest *f)
{
    struct builder *b = f->b;
    const struct shape each = SHAPE(f->node_count);
    struct value *features = ir_constant(b, GPUD_INT32, each, f->features);
    struct value *thresholds =
        ir_cast(b, ir_constant(b, GPUD_FLOAT64, each, f->thresholds), f->x->dtype);
    struct value *successors =
        ir_constant(b, GPUD_INT32, SHAPE(f->node_count * OUTCOMES), f->successors);
    struct value *at = ir_constant(b, GPUD_INT32, SHAPE(1, f->tree_count), f->roots);
    for (int round = count_rounds(f); round > 0 && !builder_failed(b); round--) {
        struct value *x = ir_gather(b, f->x, take(b, features, at, 0), 1);
        struct value *threshold = take(b, thresholds, at, 0);
        struct value *outcome =
            ir_where(b, map2(b, MAP_EQ, x, threshold), like(b, at, EQUAL), like(b, at, MISSING));
        outcome = ir_where(b, map2(b, MAP_LT, x, threshold), like(b, at, LESS), outcome);
        outcome = ir_where(b, map2(b, MAP_LT, threshold, x), like(b, at, GREATER), outcome);
        at = take(b, successors, add(b, scaled(b, at, OUTCOMES), outcome), 0);
    }
    return ir_expand(b, at, SHAPE(f->x->shape.dims[0], f->tree_count));
}

struct value *forest_scores(const struct forest *f)
{
    static const enum map_op combiners[] = {MAP_ADD, MAP_ADD, MAP_MIN, MAP_MAX};
    struct builder *b = f->b;
    if (builder_failed(b) || f->tree_count == 0)
        return builder_fail(b, GPUD_INVALID, "it has no trees");
    struct value *table = ir_constant(b, GPUD_FLOAT64, SHAPE(f->node_count, f->targets), f->scores);
    struct value *scores = take(b, ir_cast(b, table, f->x->dtype), find_leaves(f), 0);
    scores = squeeze(b, ir_reduce(b, combiners[f->aggregate], scores, 1U << 1), 1U << 1);
    if (f->aggregate == AGGREGATE_AVERAGE)
        return divide(b, scores, like(b, scores, (double)f->tree_count));
    if (f->aggregate == AGGREGATE_SUM)
        return scores;
    return ir_where(b, map2(b, MAP_EQ, scores, like(b, scores, no_score(f))), like(b, scores, 0),
                    scores);
}
