/* forest.h: decision trees as tables, and their walk as rounds of gathers.
 *
 * Every node compares one feature with a threshold, and has a successor for each outcome. That
 * covers all of ONNX's kinds of branch. A leaf is its own successor, so every walk can take as
 * many rounds as the deepest. Ownership: the tables belong to the builder.
 */
#pragma once

#include "ir/builder.h"

enum outcome {
    LESS,
    EQUAL,
    GREATER,
    MISSING,
    OUTCOMES
};

/* Numbered as in TreeEnsemble. */
enum branch {
    BRANCH_LEQ,
    BRANCH_LT,
    BRANCH_GTE,
    BRANCH_GT,
    BRANCH_EQ,
    BRANCH_NEQ,
    BRANCH_MEMBER
};
enum aggregate {
    AGGREGATE_AVERAGE,
    AGGREGATE_SUM,
    AGGREGATE_MIN,
    AGGREGATE_MAX
};

struct forest {
    struct builder *b;
    struct value *x; /* [rows, features] */
    enum aggregate aggregate;
    int64_t node_count, targets, tree_count;
    int32_t *roots, *features, (*successors)[OUTCOMES];
    double *thresholds;
    double *scores; /* [nodes, targets] */
};

/* Makes the tables for a forest whose first five fields are set. All nodes start as leaves. */
bool forest_init(struct forest *f);

/* Callers have checked the nodes' numbers; these check the rest. */
void forest_add_tree(struct forest *f, int32_t root);
void forest_set_node(struct forest *f, int32_t node, int64_t feature, double threshold,
                     const int32_t successors[OUTCOMES]);
void forest_set_branch(struct forest *f, int32_t node, enum branch branch, int64_t feature,
                       double threshold, int32_t if_true, int32_t if_false, bool missing_is_true);
void forest_add_score(struct forest *f, int32_t leaf, int64_t target, double score);

/* The aggregate of the trees' scores: [rows, targets], in x's type. */
struct value *forest_scores(const struct forest *f);
