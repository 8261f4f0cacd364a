#include "compiler/indexing.h"

#include <stdlib.h>
#include <string.h>

#define MAX_MOVEMENTS 8

struct view view_dense(const struct shape *shape)
{
    struct view view = {.shape = *shape};
    for (int axis = 0; axis < shape->rank; axis++)
        view.strides[axis] = shape_span(shape, axis + 1, shape->rank);
    return view;
}

int axis_after_reshape(const struct shape *from, int axis, const struct shape *to)
{
    for (int i = 0; i < to->rank; i++) {
        if (to->dims[i] == from->dims[axis] && shape_span(to, 0, i) == shape_span(from, 0, axis))
            return i;
    }
    return -1;
}

struct view view_padded(const struct shape *source, const struct shape *shape, int axis,
                        int64_t before)
{
    struct view view = view_dense(source);
    view.shape = *shape;
    view.offset = -before * view.strides[axis];
    view.padded_axis = axis;
    view.before = before;
    view.inside = source->dims[axis];
    return view;
}

struct view view_of_movement(const struct value *v)
{
    const struct attributes *attr = &v->attr;
    const struct view source = view_dense(&v->operands[0]->shape);
    struct view view = source;
    view.shape = v->shape;
    switch (v->prim) {
    case PRIM_PERMUTE:
        for (int axis = 0; axis < v->shape.rank; axis++)
            view.strides[axis] = source.strides[attr->order[axis]];
        break;
    case PRIM_EXPAND:
        for (int axis = 0; axis < v->shape.rank; axis++)
            view.strides[axis] *= source.shape.dims[axis] != 1;
        break;
    case PRIM_SLICE:
        view.offset = attr->start * source.strides[attr->axis];
        view.strides[attr->axis] *= attr->step;
        break;
    case PRIM_WINDOW:
        view.strides[attr->axis] *= attr->step;
        view.strides[v->shape.rank - 1] = source.strides[attr->axis] * attr->dilation;
        break;
    case PRIM_PAD:
        return view_padded(&source.shape, &v->shape, attr->axis, attr->before);
    default:
        return view_dense(&v->shape);
    }
    return view;
}

/* The same view with as few axes as can be, and at least one. */
static struct view coalesce(const struct view *view)
{
    struct view out = {.offset = view->offset, .before = view->before, .inside = view->inside};
    int rank = 0;
    bool may_merge = false;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        int64_t size = view->shape.dims[axis], stride = view->strides[axis];
        bool padded = view->inside && axis == view->padded_axis;
        if (size == 1)
            continue;
        if (may_merge && !padded && out.strides[rank - 1] == stride * size)
            size *= out.shape.dims[--rank];
        if (padded)
            out.padded_axis = rank;
        out.shape.dims[rank] = size;
        out.strides[rank++] = stride;
        may_merge = !padded;
    }
    if (rank == 0)
        out.shape.dims[rank++] = 1;
    out.shape.rank = rank;
    return out;
}

/* Number 0 is the index, and the rest are the guards. */
static struct affine *affine_at(struct access *a, int number)
{
    return number == 0 ? &a->at : &a->guards[number - 1].at;
}

static void canonicalize(struct access *a)
{
    int kept = 0;
    for (int d = 0; d < a->loop_dims; d++) {
        int64_t size = a->sizes[d];
        if (size == 1)
            continue;
        bool merges = kept > 0;
        for (int i = 0; i <= a->guard_count && merges; i++)
            merges = affine_at(a, i)->strides[kept - 1] == affine_at(a, i)->strides[d] * size;
        if (merges)
            size *= a->sizes[--kept];
        for (int i = 0; i <= a->guard_count; i++)
            affine_at(a, i)->strides[kept] = affine_at(a, i)->strides[d];
        a->sizes[kept++] = size;
    }
    for (int d = kept; d < MAX_LOOP_DIMS; d++) {
        a->sizes[d] = 1;
        for (int i = 0; i <= a->guard_count; i++)
            affine_at(a, i)->strides[d] = 0;
    }
    a->loop_dims = kept ? kept : 1;
}

struct access access_of_view(const struct view *view)
{
    _Static_assert(MAX_LOOP_DIMS >= MAX_RANK, "an axis becomes a dim");
    struct access a = {.loop_dims = view->shape.rank, .at.offset = view->offset};
    memcpy(a.sizes, view->shape.dims, sizeof view->shape.dims);
    memcpy(a.at.strides, view->strides, sizeof view->strides);
    canonicalize(&a);
    return a;
}

struct access access_identity(int64_t iterations)
{
    return access_of_view(&(struct view){.shape = SHAPE(iterations), .strides = {1}});
}

/* Makes loop dimension d into two, the less significant of which has size `low`. */
static bool split_dim(struct access *a, int d, int64_t low)
{
    if (a->loop_dims == MAX_LOOP_DIMS || a->sizes[d] % low != 0)
        return false;
    size_t moved_bytes = (size_t)(a->loop_dims++ - d) * sizeof(int64_t);
    memmove(&a->sizes[d + 1], &a->sizes[d], moved_bytes);
    a->sizes[d] /= low;
    a->sizes[d + 1] = low;
    for (int i = 0; i <= a->guard_count; i++) {
        int64_t *strides = affine_at(a, i)->strides;
        memmove(&strides[d + 1], &strides[d], moved_bytes);
        strides[d] *= low;
    }
    return true;
}

static bool is_guarded(const struct access *a, int d)
{
    for (int g = 0; g < a->guard_count; g++) {
        if (a->guards[g].at.strides[d] != 0)
            return true;
    }
    return false;
}

/* The outermost axis of a dense shape that one step of `stride` elements moves along. */
static int axis_of_stride(const struct view *dense, int64_t stride)
{
    int axis = 0;
    while (axis + 1 < dense->shape.rank && dense->strides[axis] > llabs(stride))
        axis++;
    return axis;
}

/* Splits the loop dimensions that run over the end of an axis, such as one that a reshape has
 * merged. */
static bool split_at_axes(struct access *a, const struct view *dense)
{
    for (int d = 0; d < a->loop_dims; d++) {
        int64_t stride = llabs(a->at.strides[d]);
        int axis = axis_of_stride(dense, stride);
        if (stride == 0 || axis == 0 || is_guarded(a, d))
            continue;
        int64_t span = dense->strides[axis - 1];
        if (stride * (a->sizes[d] - 1) < span)
            continue;
        if (span % stride != 0 || !split_dim(a, d, span / stride))
            return false;
        d--; /* The more significant half may run over again. */
    }
    return true;
}

/* Where the guards can hold: each loop dimension's range, and one iteration at which they
 * all do. */
struct domain {
    int64_t low[MAX_LOOP_DIMS], high[MAX_LOOP_DIMS], iteration[MAX_LOOP_DIMS];
};

static int64_t floor_div(int64_t a, int64_t b)
{
    return a / b - (a % b < 0);
}

static int64_t value_at(const struct affine *f, const int64_t *iteration)
{
    int64_t sum = f->offset;
    for (int d = 0; d < MAX_LOOP_DIMS; d++)
        sum += f->strides[d] * iteration[d];
    return sum;
}

/* The one loop dimension that `f` depends on, or -1. */
static int sole_dim(const struct affine *f)
{
    int found = -1;
    for (int d = 0; d < MAX_LOOP_DIMS; d++) {
        if (f->strides[d] != 0 && found >= 0)
            return -1;
        if (f->strides[d] != 0)
            found = d;
    }
    return found;
}

static bool find_domain(const struct access *a, struct domain *domain)
{
    *domain = (struct domain){0};
    for (int d = 0; d < a->loop_dims; d++)
        domain->high[d] = a->sizes[d] - 1;
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        int d = sole_dim(&g->at);
        if (d < 0 || g->at.strides[d] < 0)
            continue;
        int64_t stride = g->at.strides[d];
        domain->low[d] = max_i64(domain->low[d], -floor_div(g->at.offset, stride));
        domain->high[d] = min_i64(domain->high[d], floor_div(g->limit - 1 - g->at.offset, stride));
        if (domain->low[d] > domain->high[d])
            return false;
        domain->iteration[d] = domain->low[d];
    }
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        for (int d = a->loop_dims - 1; d >= 0; d--) {
            int64_t shortfall = -value_at(&g->at, domain->iteration), stride = g->at.strides[d];
            if (shortfall > 0 && stride > 0)
                domain->iteration[d] =
                    min_i64(domain->high[d], domain->iteration[d] + ceil_div(shortfall, stride));
        }
    }
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        int64_t at = value_at(&g->at, domain->iteration);
        if (at < 0 || at >= g->limit)
            return false;
    }
    return true;
}

/* k, if f has k times the guard's stride on each of the guard's loop dimensions; else 0. */
static int64_t guard_multiple(const struct affine *f, const struct guard *g)
{
    int64_t k = 0;
    for (int d = 0; d < MAX_LOOP_DIMS; d++) {
        int64_t stride = g->at.strides[d];
        if (stride == 0)
            continue;
        if (k == 0)
            k = f->strides[d] / stride;
        if (k <= 0 || f->strides[d] != k * stride)
            return 0;
    }
    return k;
}

/* Is 0 <= f < size wherever the guards hold? */
static bool stays_within(struct affine f, int64_t size, const struct access *a,
                         const struct domain *domain)
{
    int64_t least = 0, greatest = 0;
    for (const struct guard *g = a->guards; g < a->guards + a->guard_count; g++) {
        int64_t k = sole_dim(&g->at) < 0 ? guard_multiple(&f, g) : 0;
        greatest += k * (g->limit - 1);
        f.offset -= k * g->at.offset;
        for (int d = 0; d < a->loop_dims; d++)
            f.strides[d] -= k * g->at.strides[d];
    }
    for (int d = 0; d < a->loop_dims; d++) {
        least += f.strides[d] * (f.strides[d] > 0 ? domain->low[d] : domain->high[d]);
        greatest += f.strides[d] * (f.strides[d] > 0 ? domain->high[d] : domain->low[d]);
    }
    return f.offset + least >= 0 && f.offset + greatest < size;
}

/* The index as one coordinate for each axis of a dense shape. They are right wherever the guards
 * hold, because no axis then carries into the next. */
static bool find_coordinates(struct access *a, const struct view *dense, struct affine *coordinates)
{
    struct domain domain;
    if (!split_at_axes(a, dense) || !find_domain(a, &domain))
        return false;
    for (int d = 0; d < a->loop_dims; d++) {
        int64_t stride = domain.low[d] < domain.high[d] ? a->at.strides[d] : 0;
        int axis = axis_of_stride(dense, stride);
        if (stride % dense->strides[axis] != 0)
            return false;
        coordinates[axis].strides[d] = stride / dense->strides[axis];
    }
    int64_t index = value_at(&a->at, domain.iteration);
    for (int axis = 0; axis < dense->shape.rank; axis++) {
        struct affine *f = &coordinates[axis];
        f->offset = index / dense->strides[axis] - value_at(f, domain.iteration);
        index %= dense->strides[axis];
        if (axis > 0 && !stays_within(*f, dense->shape.dims[axis], a, &domain))
            return false;
    }
    return true;
}

bool access_through(struct access *a, const struct view *view)
{
    const struct view simple = coalesce(view), dense = view_dense(&simple.shape);
    if (simple.shape.rank == 1 && simple.strides[0] == 1 && !simple.inside) {
        a->at.offset += simple.offset;
        return true;
    }
    struct affine coordinates[MAX_RANK] = {0};
    if (!find_coordinates(a, &dense, coordinates))
        return false;

    a->at = (struct affine){.offset = simple.offset};
    for (int axis = 0; axis < simple.shape.rank; axis++) {
        a->at.offset += coordinates[axis].offset * simple.strides[axis];
        for (int d = 0; d < a->loop_dims; d++)
            a->at.strides[d] += coordinates[axis].strides[d] * simple.strides[axis];
    }
    if (simple.inside) {
        if (a->guard_count == MAX_GUARDS)
            return false;
        struct guard *guard = &a->guards[a->guard_count++];
        *guard = (struct guard){coordinates[simple.padded_axis], simple.inside};
        guard->at.offset -= simple.before;
    }
    canonicalize(a);
    return true;
}

bool access_of_movements(const struct value *v, struct access *access)
{
    *access = access_identity(value_count(v));
    for (int i = 0; i < MAX_MOVEMENTS && value_only_moves(v) && !v->data; i++, v = v->operands[0]) {
        struct view view = view_of_movement(v);
        if (!access_through(access, &view))
            return false;
    }
    return true;
}

static bool append_dim(struct access *a, int64_t size, int64_t stride)
{
    if (a->loop_dims == MAX_LOOP_DIMS)
        return false;
    a->sizes[a->loop_dims] = size;
    a->at.strides[a->loop_dims++] = stride;
    canonicalize(a);
    return true;
}

bool access_repeat(struct access *a, int64_t count)
{
    return append_dim(a, count, 0);
}

bool access_into_reduction(struct access *a, const struct value *reduction)
{
    const struct view operand = view_dense(&reduction->operands[0]->shape);
    struct view kept = operand;
    kept.shape = reduction->shape;
    a->sizes[a->loop_dims - 1] /= shape_count(&operand.shape) / value_count(reduction);
    canonicalize(a);
    if (!access_through(a, &kept))
        return false;
    for (int axis = 0; axis < kept.shape.rank; axis++) {
        if (reduction->attr.axes >> axis & 1 &&
            !append_dim(a, operand.shape.dims[axis], operand.strides[axis]))
            return false;
    }
    return true;
}

static bool is_ignored(const struct access *a, int d)
{
    return a->at.strides[d] == 0 && !is_guarded(a, d);
}

int64_t access_run(const struct access *a)
{
    return is_ignored(a, a->loop_dims - 1) ? a->sizes[a->loop_dims - 1] : 1;
}

int64_t access_repeats(const struct access *a)
{
    int64_t repeats = 1;
    for (int d = 0; d < a->loop_dims; d++)
        repeats *= is_ignored(a, d) ? a->sizes[d] : 1;
    return repeats;
}

int64_t access_repeats_despite_guards(const struct access *a)
{
    struct access unguarded = *a;
    unguarded.guard_count = 0;
    return access_repeats(&unguarded);
}

int64_t access_iterations(const struct access *a)
{
    int64_t iterations = 1;
    for (int d = 0; d < a->loop_dims; d++)
        iterations *= a->sizes[d];
    return iterations;
}

bool access_equal(const struct access *a, const struct access *b)
{
    return a->guard_count == b->guard_count && memcmp(a->sizes, b->sizes, sizeof a->sizes) == 0 &&
           memcmp(&a->at, &b->at, sizeof a->at) == 0 &&
           memcmp(a->guards, b->guards, (size_t)a->guard_count * sizeof(struct guard)) == 0;
}

bool access_is_identity_but_for_guards(const struct access *a)
{
    int64_t place = 1;
    for (int d = a->loop_dims - 1; d >= 0 && a->at.strides[d] == place; d--)
        place *= a->sizes[d];
    return a->at.offset == 0 && place == access_iterations(a);
}

bool access_as_view(const struct access *a, struct view *view)
{
    int d = a->loop_dims - 1;
    int64_t left = a->sizes[d], stride = a->at.strides[d];
    for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
        int64_t size = view->shape.dims[axis];
        if (left == 1 && d > 0) {
            left = a->sizes[--d];
            stride = a->at.strides[d];
        }
        if (left % size != 0)
            return false;
        view->strides[axis] = size > 1 ? stride : 0;
        left /= size;
        stride *= size;
    }
    view->offset = a->at.offset;
    return a->guard_count == 0;
}

bool access_invert(const struct access *a, struct access *inverse)
{
    struct view view = {.shape.rank = a->loop_dims};
    int64_t stride = 1;
    for (int axis = a->loop_dims - 1; axis >= 0; axis--) {
        int d = a->loop_dims - 1;
        for (view.strides[axis] = 1; d >= 0 && a->at.strides[d] != stride; d--)
            view.strides[axis] *= a->sizes[d];
        if (d < 0)
            return false;
        view.shape.dims[axis] = a->sizes[d];
        stride *= a->sizes[d];
    }
    *inverse = access_of_view(&view);
    return a->at.offset == 0 && a->guard_count == 0;
}
