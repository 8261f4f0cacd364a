/* trees.c: reads the tree ensembles of ai.onnx.ml into forests. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/operators.h"
#include "onnx/ops/forest.h"
#include "onnx/ops/tabular.h"

static int64_t length_of(struct builder *b, const struct node *node, const char *name)
{
    return attr_numbers(b, node, name).shape.dims[0];
}

/* One of the lists that have an entry for each node, or for each leaf. */
static struct tensor column(struct builder *b, const struct node *node, const char *name,
                            int64_t count)
{
    const struct tensor list = attr_numbers(b, node, name);
    if (list.shape.dims[0] != count)
        builder_fail(b, GPUD_INVALID, "attribute '%s' has %" PRId64 " values; expected %" PRId64,
                     name, list.shape.dims[0], count);
    return list;
}

/* Zero beyond the list's end. */
static int64_t int_at(const struct tensor *list, int64_t i)
{
    return i < list->shape.dims[0] ? element_get_int(list->dtype, list->data, (size_t)i) : 0;
}

static double float_at(const struct tensor *list, int64_t i)
{
    return i < list->shape.dims[0] ? element_get_float(list->dtype, list->data, (size_t)i) : 0;
}

/* The lists that both forms of ensemble have. */
struct branches {
    int64_t count;
    struct tensor features, thresholds, if_true, if_false, missing_is_true;
};

static struct branches read_branches(struct builder *b, const struct node *node,
                                     const char *thresholds)
{
    static const char missing[] = "nodes_missing_value_tracks_true";
    const int64_t count = length_of(b, node, "nodes_featureids");
    return (struct branches){
        .count = count,
        .features = column(b, node, "nodes_featureids", count),
        .thresholds = column(b, node, thresholds, count),
        .if_true = column(b, node, "nodes_truenodeids", count),
        .if_false = column(b, node, "nodes_falsenodeids", count),
        .missing_is_true = column(b, node, missing, length_of(b, node, missing) ? count : 0),
    };
}

/* ---- TreeEnsembleRegressor and TreeEnsembleClassifier, which name a node by tree and id ---- */

struct name {
    int64_t tree, id;
    int32_t node;
};

static int compare_names(const void *left, const void *right)
{
    const struct name *x = left, *y = right;
    if (x->tree != y->tree)
        return x->tree < y->tree ? -1 : 1;
    return (x->id > y->id) - (x->id < y->id);
}

static int32_t find_node(const struct forest *f, const struct name *names, int64_t tree, int64_t id)
{
    const struct name key = {tree, id};
    const struct name *found =
        bsearch(&key, names, (size_t)f->node_count, sizeof key, compare_names);
    if (!found)
        builder_fail(f->b, GPUD_INVALID, "tree %" PRId64 " has no node %" PRId64, tree, id);
    return found ? found->node : 0;
}

/* Sorts the nodes' names, and adds the trees. The root of each is its first node. */
static const struct name *read_names(struct forest *f, const struct node *node)
{
    const struct tensor trees = column(f->b, node, "nodes_treeids", f->node_count);
    const struct tensor ids = column(f->b, node, "nodes_nodeids", f->node_count);
    struct name *names = builder_alloc(f->b, (size_t)f->node_count, sizeof *names);
    if (!names)
        return NULL;
    for (int32_t i = 0; i < f->node_count; i++)
        names[i] = (struct name){int_at(&trees, i), int_at(&ids, i), i};
    qsort(names, (size_t)f->node_count, sizeof *names, compare_names);

    for (int64_t i = 0; i < f->node_count; i++) {
        const struct name *name = &names[i];
        if (i == 0 || name->tree != name[-1].tree)
            forest_add_tree(f, name->node);
        else if (name->id == name[-1].id)
            builder_fail(f->b, GPUD_INVALID, "tree %" PRId64 " has two nodes %" PRId64, name->tree,
                         name->id);
        else if (name->node < f->roots[f->tree_count - 1])
            f->roots[f->tree_count - 1] = name->node;
    }
    return names;
}

static void link_named_nodes(struct forest *f, const struct node *node, const struct name *names)
{
    static const char known[] = "BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ";
    const struct branches all = read_branches(f->b, node, "nodes_values");
    size_t count;
    const char *const *modes = attr_strings(f->b, node, "nodes_modes", &count);
    if ((int64_t)count != all.count)
        builder_fail(f->b, GPUD_INVALID,
                     "attribute 'nodes_modes' has %zu values; expected %" PRId64, count, all.count);
    for (const struct name *name = names; name < names + count && !builder_failed(f->b); name++) {
        const int32_t i = name->node;
        const int branch = word_position(known, modes[i]);
        if (branch >= 0)
            forest_set_branch(f, i, branch, int_at(&all.features, i), float_at(&all.thresholds, i),
                              find_node(f, names, name->tree, int_at(&all.if_true, i)),
                              find_node(f, names, name->tree, int_at(&all.if_false, i)),
                              int_at(&all.missing_is_true, i) != 0);
        else if (strcmp(modes[i], "LEAF") != 0)
            builder_fail(f->b, GPUD_UNSUPPORTED, "the mode '%s' is not supported", modes[i]);
    }
}

/* `lists` names the leaves' trees, ids, targets and scores. Scores for the target `shift` go to
 * target 0, and so on. */
static struct value *named_scores(struct forest *f, const struct node *node,
                                  const char *const lists[4], int64_t shift)
{
    struct builder *b = f->b;
    f->x = feature_rows(b, node);
    f->node_count = length_of(b, node, "nodes_featureids");
    const struct name *names = forest_init(f) ? read_names(f, node) : NULL;
    if (!names)
        return f->x;
    link_named_nodes(f, node, names);

    const int64_t count = length_of(b, node, lists[0]);
    struct tensor leaves[4];
    for (int i = 0; i < 4; i++)
        leaves[i] = column(b, node, lists[i], count);
    for (int64_t i = 0; i < count && !builder_failed(b); i++)
        forest_add_score(f, find_node(f, names, int_at(&leaves[0], i), int_at(&leaves[1], i)),
                         int_at(&leaves[2], i) - shift, float_at(&leaves[3], i));

    struct value *scores = forest_scores(f);
    struct value *base = attr_vector(b, node, "base_values", scores->dtype);
    if (base && value_count(base) > f->targets)
        base = ir_slice(b, base, 0, shift, f->targets, 1);
    return base ? add(b, scores, base) : scores;
}

static struct value *lower_regressor(struct builder *b, const struct node *node)
{
    static const char *const lists[] = {"target_treeids", "target_nodeids", "target_ids",
                                        "target_weights"};
    static const enum aggregate aggregates[] = {AGGREGATE_SUM, AGGREGATE_AVERAGE, AGGREGATE_MIN,
                                                AGGREGATE_MAX};
    struct forest f = {
        .b = b,
        .aggregate = aggregates[attr_choice(b, node, "aggregate_function", "SUM AVERAGE MIN MAX")],
        .targets = attr_int(b, node, "n_targets", 1),
    };
    struct value *scores = named_scores(&f, node, lists, 0);
    return ir_cast(b, transformed(b, scores, attr_transform(b, node)), GPUD_FLOAT32);
}

/* With two classes, converters score only one, and mean the second whichever they name. Scores
 * that are never negative and have no transform are its probability, and others are margins. */
static struct value *lower_classifier(struct builder *b, const struct node *node)
{
    static const char *const lists[] = {"class_treeids", "class_nodeids", "class_ids",
                                        "class_weights"};
    const struct tensor classes = attr_numbers(b, node, "class_ids");
    const struct tensor weights = attr_numbers(b, node, "class_weights");
    struct value *labels = class_labels(b, node);
    const int64_t class_count = labels ? value_count(labels) : 0, first = int_at(&classes, 0);
    bool single = class_count == 2 && (first == 0 || first == 1);
    bool probability = attr_transform(b, node) == TRANSFORM_NONE;
    for (int64_t i = 0; i < classes.shape.dims[0]; i++) {
        single &= int_at(&classes, i) == first;
        probability &= float_at(&weights, i) >= 0;
    }
    /* ONNX does not say which applies, and its reference and ONNX Runtime differ. */
    const struct tensor base = attr_numbers(b, node, "base_values");
    if (single && base.shape.dims[0] > 1 && float_at(&base, 0) != float_at(&base, 1))
        return builder_fail(b, GPUD_UNSUPPORTED, "one score has two different base values");

    struct forest f = {.b = b, .aggregate = AGGREGATE_SUM, .targets = single ? 1 : class_count};
    return classify(b, node, named_scores(&f, node, lists, single ? first : 0), labels,
                    probability);
}

/* ---- TreeEnsemble. Its branches come first, then its leaves, then the nodes of its sets. ---- */

struct sets {
    struct tensor values; /* Each set ends with a NaN. */
    int64_t next_value;
    int32_t first_node; /* Value i may become node first_node + i. */
    double *sorted;
};

static int compare_floats(const void *left, const void *right)
{
    const double x = *(const double *)left, y = *(const double *)right;
    return (x > y) - (x < y);
}

/* Makes `node` the root of a binary search among the sorted values [from, to). `ends` has the
 * successors for a member, a missing value, and (as LESS) anything else. */
static void search_set(struct forest *f, const struct sets *sets, int32_t node, int64_t feature,
                       int64_t from, int64_t to, const int32_t ends[OUTCOMES])
{
    const int64_t middle = (from + to) / 2;
    const int32_t lower = sets->first_node + (int32_t)((from + middle) / 2);
    const int32_t upper = sets->first_node + (int32_t)((middle + 1 + to) / 2);
    const int32_t successors[OUTCOMES] = {from < middle ? lower : ends[LESS],
                                          from < to ? ends[EQUAL] : ends[LESS],
                                          middle + 1 < to ? upper : ends[LESS], ends[MISSING]};
    forest_set_node(f, node, feature, sets->sorted[middle], successors);
    if (from < middle)
        search_set(f, sets, lower, feature, from, middle, ends);
    if (middle + 1 < to)
        search_set(f, sets, upper, feature, middle + 1, to, ends);
}

static void set_membership(struct forest *f, struct sets *sets, int32_t node, int64_t feature,
                           const int32_t ends[OUTCOMES])
{
    const int64_t from = sets->next_value, count = sets->values.shape.dims[0];
    if (from > count) {
        builder_fail(f->b, GPUD_INVALID, "attribute 'membership_values' has too few sets");
        return;
    }
    int64_t to = from;
    for (; to < count && !isnan(float_at(&sets->values, to)); to++)
        sets->sorted[to] = float_at(&sets->values, to);
    sets->next_value = to + 1;
    qsort(sets->sorted + from, (size_t)(to - from), sizeof(double), compare_floats);
    search_set(f, sets, node, feature, from, to, ends);
}

static int32_t numbered_node(struct builder *b, int64_t id, bool is_leaf, int64_t branches,
                             int64_t leaves)
{
    if (id >= 0 && id < (is_leaf ? leaves : branches))
        return (int32_t)(is_leaf ? branches + id : id);
    builder_fail(b, GPUD_INVALID, "there is no %s %" PRId64, is_leaf ? "leaf" : "node", id);
    return 0;
}

static void link_numbered_nodes(struct forest *f, const struct node *node, int64_t leaves)
{
    struct builder *b = f->b;
    const struct branches all = read_branches(b, node, "nodes_splits");
    const struct tensor modes = column(b, node, "nodes_modes", all.count);
    const struct tensor true_is_leaf = column(b, node, "nodes_trueleafs", all.count);
    const struct tensor false_is_leaf = column(b, node, "nodes_falseleafs", all.count);
    struct sets sets = {attr_numbers(b, node, "membership_values"), 0,
                        (int32_t)(all.count + leaves)};
    sets.sorted = builder_alloc(b, (size_t)sets.values.shape.dims[0] + 1, sizeof(double));

    for (int32_t i = 0; i < all.count && !builder_failed(b); i++) {
        const int64_t mode = int_at(&modes, i), feature = int_at(&all.features, i);
        const bool missing_is_true = int_at(&all.missing_is_true, i) != 0;
        const int32_t yes =
            numbered_node(b, int_at(&all.if_true, i), int_at(&true_is_leaf, i), all.count, leaves);
        const int32_t no = numbered_node(b, int_at(&all.if_false, i), int_at(&false_is_leaf, i),
                                         all.count, leaves);
        if (mode == BRANCH_MEMBER)
            set_membership(f, &sets, i, feature,
                           (int32_t[OUTCOMES]){no, yes, no, missing_is_true ? yes : no});
        else if (mode >= 0 && mode < BRANCH_MEMBER)
            forest_set_branch(f, i, (enum branch)mode, feature, float_at(&all.thresholds, i), yes,
                              no, missing_is_true);
        else
            builder_fail(b, GPUD_UNSUPPORTED, "the mode %" PRId64 " is not supported", mode);
    }
}

static int numbered_choice(struct builder *b, const struct node *node, const char *name,
                           int fallback, int last)
{
    const int64_t choice = attr_int(b, node, name, fallback);
    if (choice >= 0 && choice <= last)
        return (int)choice;
    builder_fail(b, GPUD_INVALID, "attribute '%s' is %" PRId64 "; expected 0 to %d", name, choice,
                 last);
    return fallback;
}

static struct value *lower_ensemble(struct builder *b, const struct node *node)
{
    const int64_t branches = length_of(b, node, "nodes_featureids");
    const int64_t leaves = length_of(b, node, "leaf_targetids");
    const struct tensor targets = column(b, node, "leaf_targetids", leaves);
    const struct tensor weights = column(b, node, "leaf_weights", leaves);
    const struct tensor roots = attr_numbers(b, node, "tree_roots");
    struct forest f = {
        .b = b,
        .x = feature_rows(b, node),
        .aggregate = numbered_choice(b, node, "aggregate_function", AGGREGATE_SUM, AGGREGATE_MAX),
        .node_count = branches + leaves + length_of(b, node, "membership_values"),
        .targets = attr_int(b, node, "n_targets", 1),
    };
    if (!forest_init(&f))
        return f.x;
    link_numbered_nodes(&f, node, leaves);
    for (int64_t i = 0; i < roots.shape.dims[0]; i++)
        forest_add_tree(&f, numbered_node(b, int_at(&roots, i), false, branches, leaves));
    for (int64_t i = 0; i < leaves; i++)
        forest_add_score(&f, (int32_t)(branches + i), int_at(&targets, i), float_at(&weights, i));
    const int transform = numbered_choice(b, node, "post_transform", 0, TRANSFORM_PROBIT);
    return ir_cast(b, transformed(b, forest_scores(&f), transform), node_input(b, node, 0)->dtype);
}

#define BRANCH_ATTRIBUTES                                                                 \
    "nodes_falsenodeids nodes_featureids nodes_hitrates nodes_missing_value_tracks_true " \
    "nodes_modes nodes_truenodeids post_transform "
#define NAMED_ATTRIBUTES                                                                          \
    BRANCH_ATTRIBUTES "base_values base_values_as_tensor nodes_hitrates_as_tensor nodes_nodeids " \
                      "nodes_treeids nodes_values nodes_values_as_tensor "

const struct op_def trees_ops[] = {
    {"TreeEnsemble", .inputs = {1, 1},
     .attributes = BRANCH_ATTRIBUTES "aggregate_function leaf_targetids leaf_weights "
                                     "membership_values n_targets nodes_falseleafs nodes_splits "
                                     "nodes_trueleafs tree_roots",
     .lower = lower_ensemble, .limits = "Depth at most 512"},
    {"TreeEnsembleClassifier", .inputs = {1, 1}, .outputs = 2,
     .attributes =
         NAMED_ATTRIBUTES "class_ids class_nodeids class_treeids class_weights "
                          "class_weights_as_tensor classlabels_int64s classlabels_strings",
     .lower = lower_classifier, .limits = "Depth at most 512"},
    {"TreeEnsembleRegressor", .inputs = {1, 1},
     .attributes = NAMED_ATTRIBUTES "aggregate_function n_targets target_ids target_nodeids "
                                    "target_treeids target_weights target_weights_as_tensor",
     .lower = lower_regressor, .limits = "Depth at most 512"},
    {0},
};
