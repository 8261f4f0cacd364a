/* tabular.h: what the linear models and the tree ensembles of ai.onnx.ml share. */
#pragma once

#include "onnx/formula.h"
#include "onnx/node.h"

/* Numbered as in TreeEnsemble. */
enum transform {
    TRANSFORM_NONE,
    TRANSFORM_SOFTMAX,
    TRANSFORM_LOGISTIC,
    TRANSFORM_SOFTMAX_ZERO,
    TRANSFORM_PROBIT,
};

/* Input 0 as [rows, features], in float64 if it is that, and otherwise in float32. */
struct value *feature_rows(struct builder *b, const struct node *node);

/* A list of numbers that is the attribute `name` or `name`_as_tensor; empty if it is neither.
 * Strings become their codes. */
struct tensor attr_numbers(struct builder *b, const struct node *node, const char *name);

/* That list as a vector of this type, or NULL if it is empty. */
struct value *attr_vector(struct builder *b, const struct node *node, const char *name,
                          gpud_dtype dtype);

/* The attribute post_transform, where it is a string. */
enum transform attr_transform(struct builder *b, const struct node *node);

/* Scores are [rows, classes]. */
struct value *transformed(struct builder *b, struct value *scores, enum transform transform);

/* Sets a classifier's second output and returns its first. A single score for two classes is that
 * of the second; the first class has `total` less that. */
struct value *classify(struct builder *b, const struct node *node, struct value *scores,
                       struct value *labels, double total);

/* A classifier's integers or the codes of its strings; NULL if it has neither. */
struct value *class_labels(struct builder *b, const struct node *node);
