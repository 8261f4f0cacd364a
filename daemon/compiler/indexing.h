/* indexing.h: follows an access through the primitives that move elements.
 *
 * Accesses are kept in a canonical form, so that two that index alike compare equal. A function
 * that returns false leaves its access unusable: the movement must then be done in memory.
 */
#pragma once

#include "ir/kernel.h"
#include "ir/value.h"

/* Element (i0, i1, ...) of a result is element offset + i0 * strides[0] + ... of the source. */
struct view {
    struct shape shape;
    int64_t strides[MAX_RANK];
    int64_t offset;
    /* Unless `inside` is 0, only `inside` positions of this axis, from `before`, have a source. */
    int padded_axis;
    int64_t before, inside;
};

struct view view_dense(const struct shape *shape);

/* Where a reshape puts an axis, or -1 if it splits it or merges it with another. */
int axis_after_reshape(const struct shape *from, int axis, const struct shape *to);

/* Of `shape`, in which a dense source starts at position `before` of one axis. */
struct view view_padded(const struct shape *source, const struct shape *shape, int axis,
                        int64_t before);

/* Of a value for which value_only_moves(). */
struct view view_of_movement(const struct value *v);

/* Visits the view's elements in order. It has no padding. */
struct access access_of_view(const struct view *view);
struct access access_identity(int64_t iterations);

/* From indexing the view's result to indexing its source. Always true for access_identity(). */
bool access_through(struct access *a, const struct view *view);

/* How a value's elements are found in what lies behind the movements that make it. */
bool access_of_movements(const struct value *v, struct access *access);

/* From indexing a reduction's result, alike all along each row, to indexing its operand. */
bool access_into_reduction(struct access *a, const struct value *reduction);

/* Makes each iteration into `count` consecutive iterations with its index. */
bool access_repeat(struct access *a, int64_t count);

/* How many consecutive iterations have the same index. */
int64_t access_run(const struct access *a);

/* How many times over the access visits its elements, from broadcasting alone. */
int64_t access_repeats(const struct access *a);

/* Likewise, but also along the dimensions in which only its guards differ. */
int64_t access_repeats_despite_guards(const struct access *a);

int64_t access_iterations(const struct access *a);
bool access_equal(const struct access *a, const struct access *b);

/* Such guards only mark a padded product's extra columns, whose values a select drops. */
bool access_is_identity_but_for_guards(const struct access *a);

/* Sets the strides and offset of `view` so that it visits what the access does, if it can. */
bool access_as_view(const struct access *a, struct view *view);

/* For an access that visits each of the first elements once: the iteration at which it
 * visits each. */
bool access_invert(const struct access *a, struct access *inverse);
