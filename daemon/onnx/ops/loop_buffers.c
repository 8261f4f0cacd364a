#include "onnx/ops/loop_buffers.h"

#include "compiler/fold.h"
#include "ir/counts.h"
#include "ir/graph.h"
#include "onnx/computed.h"
#include "onnx/container.h"
#include "onnx/formula.h"

/* Each unrolled turn has counts of its own, and each count costs many lowerings. */
#define MOST_UNROLLED_WITH_COUNTS 8

enum form {
    FORM_KEPT, /* The body passes it on, so it needs no buffer. */
    FORM_TENSOR,
    FORM_LIST,   /* Its items have one shape. */
    FORM_JOINED, /* It starts empty, and the body only gives a piece to be joined to it. */
};

enum trial {
    TRIAL_FIRST,
    TRIAL_SECOND,
    TRIAL_LONGEST, /* With the changing axes at their bounds. */
    TRIALS
};

/* One carried value, as a tensor. */
struct part {
    enum form form;
    const struct node *joiner; /* Has the axis of FORM_JOINED. */
    struct value *start;       /* NULL for an empty one, until a trial has shown its shape. */
    struct shape before[TRIALS], after[TRIALS];
    struct length *lengths[MAX_RANK]; /* NULL for an axis that does not change. */
};

/* The size of the shortest of some axes that change alike. */
struct length {
    const struct part *part;
    int axis;
    int64_t least, most; /* In the body. */
    int64_t room;        /* After it. */

    /* Of the lowering at hand. */
    int64_t size;
};

struct loop_buffers {
    const struct loop_node *loop;
    struct part *parts;
    struct length *lengths;
    size_t length_count;
    bool has_counts;    /* A trial met a size from data. */
    bool is_steady;     /* There are no counts in the loop or before it, so trials show the pace. */
    bool is_by_weights; /* A trial's condition followed from weights and data. */
    int64_t guess;      /* How many turns to make room for. */
};

static struct part *parts_end(const struct loop_buffers *s)
{
    return s->parts + s->loop->carried_count;
}

static int64_t change(const struct part *p, int axis, enum trial trial)
{
    return p->after[trial].dims[axis] - p->before[trial].dims[axis];
}

static int64_t first_size(const struct length *length)
{
    return length->part->before[TRIAL_FIRST].dims[length->axis];
}

/* How much longer a changing axis is than its length. */
static int64_t excess(const struct part *p, int axis)
{
    return p->before[TRIAL_FIRST].dims[axis] - first_size(p->lengths[axis]);
}

/* ---- The body, over tensors ---- */

static struct value *list_stack(struct builder *b, struct value *list)
{
    struct value *stack = container_stack(b, as_container(list));
    return stack ? stack
                 : builder_fail(b, GPUD_UNSUPPORTED,
                                "it carries a sequence whose items differ in shape, for a number "
                                "of turns that depends on data");
}

static struct value *join(struct builder *b, struct part *p, struct value *so_far,
                          struct value *given)
{
    struct value *piece = as_container(given) ? as_container(given)->items[0] : given;
    const int axis = attr_axis(b, p->joiner, "axis", 0, piece->shape.rank);
    if (so_far)
        return ir_concat(b, (struct value *[]){so_far, piece}, 2, axis);
    struct shape none = piece->shape;
    none.dims[axis] = 0;
    p->start = filled(b, piece->dtype, none, 0);
    return piece;
}

/* Replaces each of `tensors` with its next. The loop's first inputs are set. */
static void call_with_tensors(struct builder *b, const struct loop_buffers *s, struct value *taken,
                              struct value **tensors)
{
    const struct loop_node *l = s->loop;
    for (size_t i = 0; i < l->carried_count; i++) {
        struct value **input = &l->inputs[FIRST_CARRIED + i];
        if (!tensors[i] || s->parts[i].form == FORM_JOINED)
            *input = l->initial[i];
        else
            *input = s->parts[i].form == FORM_LIST ? container_unstack(b, tensors[i]) : tensors[i];
    }
    graph_call(b, l->body, l->node->lowering, taken, l->inputs, l->outputs);
    for (size_t i = 0; i < l->carried_count && !builder_failed(b); i++) {
        struct part *p = &s->parts[i];
        struct value *y = l->outputs[1 + i];
        if (p->form == FORM_KEPT)
            continue;
        if (p->form == FORM_JOINED)
            y = join(b, p, tensors[i], y);
        else
            y = p->form == FORM_LIST ? list_stack(b, y) : require_tensor(b, y);
        if (!p->start) {
            struct shape none = y->shape;
            none.dims[0] = 0;
            p->start = filled(b, y->dtype, none, 0);
        }
        if (y->shape.rank != p->start->shape.rank)
            builder_fail(b, GPUD_UNSUPPORTED, "a loop turns %s into %s",
                         shape_label(&p->start->shape).chars, shape_label(&y->shape).chars);
        tensors[i] = y;
    }
}

/* ---- Trials ---- */

static struct value *stand_in(struct builder *b, struct value *turn, struct value *start,
                              struct shape shape)
{
    struct value *x = start;
    for (int axis = 0; axis < shape.rank; axis++)
        x = ir_slice(b, ir_pad(b, x, axis, 0, shape.dims[axis], NULL), axis, 0, shape.dims[axis],
                     1);
    return ir_carried(b, turn, x);
}

/* Lowers a turn from the shapes in `before`, only to learn those in `after`. */
static bool run_trial(struct builder *b, struct loop_buffers *s, enum trial trial)
{
    static const int probes[TRIALS] = {PROBE_OF_LEAST_SIZES, PROBE_OF_MIXED_SIZES, 0};
    const struct loop_node *l = s->loop;
    struct value **tensors = builder_alloc(b, l->carried_count, sizeof *tensors);
    if (builder_failed(b))
        return false;
    struct counts *counts = builder_counts(b);
    const struct counts saved = *counts;
    const int64_t serial = graph_serial(b);
    counts_choose_probe(b, probes[trial]);
    struct value *outer = *graph_open_loop(b), *turn = ir_loop_begin(b, INT32_MAX);
    l->inputs[IN_TRIPS] = ir_carried(b, turn, int64_of(b, 0));
    l->inputs[IN_CONDITION] = ir_int(b, GPUD_BOOL, 1);
    for (size_t i = 0; i < l->carried_count; i++) {
        if (s->parts[i].start)
            tensors[i] = stand_in(b, turn, s->parts[i].start, s->parts[i].before[trial]);
    }
    call_with_tensors(b, s, ir_carried(b, turn, l->inputs[IN_CONDITION]), tensors);
    for (size_t i = 0; i < l->carried_count && !builder_failed(b); i++) {
        if (!tensors[i])
            continue;
        s->parts[i].after[trial] = tensors[i]->shape;
        s->guess = max_i64(s->guess, guess_bound_in_loop(b, tensors[i]));
    }
    s->has_counts |= counts->count > saved.count;
    s->is_steady = !s->has_counts && saved.count == 0;
    s->is_by_weights |= l->outputs[0]->varies && l->outputs[0]->is_weight;
    *counts = saved;
    graph_forget_folds(b, serial);
    *graph_open_loop(b) = outer;
    return !builder_failed(b);
}

static void choose_form(struct builder *b, const struct loop_node *l, size_t index, struct part *p)
{
    const struct container *list = as_container(l->initial[index]);
    if (loop_keeps(l, index))
        return;
    if (loop_collects(l, index))
        p->joiner = loop_joiner(l, index);
    else if (!list && shape_equal(&l->initial[index]->shape, &SHAPE(0)))
        p->joiner = loop_appender(l, index);
    p->form = p->joiner ? FORM_JOINED : (list ? FORM_LIST : FORM_TENSOR);
    if (p->form == FORM_TENSOR)
        p->start = l->initial[index];
    else if (p->form == FORM_LIST && (list->count > 0 || list->stack))
        p->start = list_stack(b, l->initial[index]);
    if (p->start)
        p->before[TRIAL_FIRST] = p->start->shape;
}

/* Runs the first trial. NULL on failure. */
static struct loop_buffers *survey(struct builder *b, const struct loop_node *l)
{
    struct loop_buffers *s = builder_alloc(b, 1, sizeof *s);
    if (!s)
        return NULL;
    *s = (struct loop_buffers){l, builder_alloc(b, l->carried_count, sizeof *s->parts),
                               builder_alloc(b, l->carried_count * MAX_RANK, sizeof *s->lengths)};
    for (size_t i = 0; i < l->carried_count && !builder_failed(b); i++)
        choose_form(b, l, i, &s->parts[i]);
    return run_trial(b, s, TRIAL_FIRST) ? s : NULL;
}

bool loop_ends_by_data(struct builder *b, const struct loop_node *l)
{
    const struct loop_buffers *s = survey(b, l);
    builder_retract_refusal(b);
    if (!s || s->is_by_weights || !s->has_counts)
        return s && s->is_by_weights;
    /* A limit that is not a literal may follow from an earlier count. */
    int64_t limit = INT64_MAX;
    if (!l->limit->varies && (builder_counts(b)->count == 0 || is_literal(l->limit)))
        fold_into(b, l->limit, &limit);
    return limit > MOST_UNROLLED_WITH_COUNTS;
}

static bool changes(const struct part *p, int axis)
{
    return change(p, axis, TRIAL_FIRST) != 0 || change(p, axis, TRIAL_SECOND) != 0;
}

/* Tries the body with the sizes that about this many turns would give. */
static bool reaches(struct builder *b, struct loop_buffers *s, int64_t turns)
{
    for (struct part *p = s->parts; p < parts_end(s); p++) {
        struct shape *longest = &p->before[TRIAL_LONGEST];
        *longest = p->before[TRIAL_FIRST];
        for (int axis = 0; axis < longest->rank; axis++) {
            const int64_t step = s->is_steady ? max_i64(change(p, axis, TRIAL_SECOND), 1) : 1;
            longest->dims[axis] += changes(p, axis) ? turns * min_i64(step, INT32_MAX) : 0;
        }
    }
    return run_trial(b, s, TRIAL_LONGEST);
}

/* A body may have a limit of its own, such as the length of a table of positions. */
static bool find_reach(struct builder *b, struct loop_buffers *s)
{
    int64_t reached = 0, failed = min_i64(s->guess, INT32_MAX);
    if (reaches(b, s, failed))
        return true;
    while (builder_retract_refusal(b) && failed - reached > 1) {
        const int64_t middle = (reached + failed) / 2;
        *(reaches(b, s, middle) ? &reached : &failed) = middle;
    }
    return reaches(b, s, reached);
}

/* After a count, which of two axes is the shorter could differ between its sizes. */
static bool changes_alike(struct builder *b, const struct part *p, int axis,
                          const struct length *length)
{
    bool alike =
        builder_counts(b)->count == 0 || p->before[TRIAL_FIRST].dims[axis] == first_size(length);
    for (enum trial trial = 0; trial < TRIALS; trial++)
        alike &= change(p, axis, trial) == change(length->part, length->axis, trial);
    return alike;
}

static void share_lengths(struct builder *b, struct loop_buffers *s)
{
    for (struct part *p = s->parts; p < parts_end(s); p++) {
        for (int axis = 0; axis < p->before[TRIAL_FIRST].rank; axis++) {
            if (!changes(p, axis))
                continue;
            struct length *length = s->lengths;
            while (length < s->lengths + s->length_count && !changes_alike(b, p, axis, length))
                length++;
            s->length_count += !length->part;
            if (!length->part || p->before[TRIAL_FIRST].dims[axis] < first_size(length))
                *length = (struct length){p, axis};
            p->lengths[axis] = length;
        }
    }
}

/* The body need not accept sizes below the first, if it only grows from there. */
static void set_bounds(struct builder *b, const struct loop_buffers *s, struct length *length)
{
    const struct part *p = length->part;
    bool only_grows = s->is_steady;
    for (enum trial trial = 0; trial < TRIALS; trial++)
        only_grows &= change(p, length->axis, trial) > 0;
    length->most = p->before[TRIAL_LONGEST].dims[length->axis];
    if (only_grows)
        length->least = max_i64(min_i64(first_size(length), length->most - LEAST_BOUND), 0);
    length->room = max_i64(length->most, LEAST_BOUND) +
                   (s->is_steady ? max_i64(change(p, length->axis, TRIAL_LONGEST), 0) : 0);
    counts_note(b, SHAPE(length->most, length->room));
}

/* ---- Buffers. The loop carries one for each part that is not kept, and then the lengths. ---- */

static struct value *to_buffer(struct builder *b, const struct part *p, struct value *x)
{
    for (int axis = 0; axis < x->shape.rank; axis++) {
        if (!p->lengths[axis])
            continue;
        const int64_t room = p->lengths[axis]->room + excess(p, axis);
        x = ir_slice(b, ir_pad(b, x, axis, 0, room, NULL), axis, 0, room, 1);
    }
    return x;
}

/* Cuts the buffers to the lengths' sizes. Returns a tensor, or NULL, for each part. */
static struct value **from_buffers(struct builder *b, const struct loop_buffers *s,
                                   struct value *const *buffers)
{
    struct value **tensors = builder_alloc(b, s->loop->carried_count, sizeof *tensors);
    for (size_t i = 0; tensors && i < s->loop->carried_count; i++) {
        const struct part *p = &s->parts[i];
        tensors[i] = p->form == FORM_KEPT ? NULL : *buffers++;
        for (int axis = 0; axis < MAX_RANK; axis++) {
            if (p->lengths[axis])
                tensors[i] =
                    slice_front(b, tensors[i], axis, p->lengths[axis]->size + excess(p, axis));
        }
    }
    return tensors;
}

/* Makes a count of a scalar, which is clamped to the range from the length's least to `most`. */
static void set_size(struct builder *b, struct length *length, struct value *size, int64_t most)
{
    struct value *least = int64_of(b, length->least);
    size = subtract(b, clamp(b, size, least, int64_of(b, most)), least);
    length->size =
        length->least + ir_trim(b, ir_iota(b, most - length->least), 0, size)->shape.dims[0];
}

bool loop_buffers_begin(struct builder *b, const struct loop_node *l, struct loop_node *buffered)
{
    if (builder_is_symbolic(b))
        builder_fail(b, GPUD_UNSUPPORTED, "the sizes of what it carries depend on data");
    struct loop_buffers *s = builder_failed(b) ? NULL : survey(b, l);
    if (!s)
        return false;
    for (struct part *p = s->parts; p < parts_end(s); p++) {
        p->before[TRIAL_FIRST] = p->start ? p->start->shape : SCALAR_SHAPE;
        p->before[TRIAL_SECOND] = p->after[TRIAL_FIRST];
    }
    if (!run_trial(b, s, TRIAL_SECOND) || !find_reach(b, s))
        return false;
    share_lengths(b, s);
    for (size_t i = 0; i < s->length_count; i++)
        set_bounds(b, s, &s->lengths[i]);

    const size_t most = FIRST_CARRIED + l->carried_count + s->length_count + l->stacked_count;
    struct value **initial = builder_alloc(b, 4 * most, sizeof *initial);
    if (!initial)
        return false;
    size_t count = 0;
    for (const struct part *p = s->parts; p < parts_end(s); p++) {
        if (p->form != FORM_KEPT)
            initial[count++] = to_buffer(b, p, p->start);
    }
    for (size_t i = 0; i < s->length_count; i++)
        initial[count++] = int64_of(b, first_size(&s->lengths[i]));
    *buffered = *l;
    buffered->buffers = s;
    buffered->carried_count = count;
    buffered->initial = initial;
    buffered->inputs = initial + most;
    buffered->outputs = initial + 2 * most;
    buffered->results = initial + 3 * most;
    return !builder_failed(b);
}

/* Writes the next buffers and lengths. Returns whether the axes changed as the trials suggested,
 * and clears `*fits` if one has outgrown its buffer. */
static struct value *store(struct builder *b, const struct loop_buffers *s,
                           struct value *const *tensors, struct value **next, struct value **fits)
{
    struct value *agrees = ir_int(b, GPUD_BOOL, 1);
    for (size_t i = 0; i < s->loop->carried_count; i++) {
        const struct part *p = &s->parts[i];
        if (p->form != FORM_KEPT)
            *next++ = to_buffer(b, p, tensors[i]);
        for (int axis = 0; axis < MAX_RANK; axis++) {
            const struct length *length = p->lengths[axis];
            if (!length)
                continue;
            struct value *size =
                int64_of(b, tensors[length->part - s->parts]->shape.dims[length->axis]);
            struct value *expected = add(b, size, int64_of(b, excess(p, axis)));
            agrees = both(b, agrees,
                          map2(b, MAP_EQ, int64_of(b, tensors[i]->shape.dims[axis]), expected));
        }
    }
    for (const struct length *length = s->lengths; length < s->lengths + s->length_count;
         length++) {
        struct value *size =
            int64_of(b, tensors[length->part - s->parts]->shape.dims[length->axis]);
        agrees = both(b, agrees, map2(b, MAP_LE, int64_of(b, length->least), size));
        *fits = both(b, *fits, map2(b, MAP_LE, size, int64_of(b, length->room)));
        *next++ = size;
    }
    return agrees;
}

void loop_buffers_call(struct builder *b, const struct loop_node *buffered, struct value *taken)
{
    const struct loop_buffers *s = buffered->buffers;
    const struct loop_node *l = s->loop;
    struct value *const *carried = buffered->inputs + FIRST_CARRIED;
    struct value *fits = ir_int(b, GPUD_BOOL, 1);
    for (size_t i = 0; i < s->length_count; i++) {
        struct length *length = &s->lengths[i];
        struct value *size = carried[buffered->carried_count - s->length_count + i];
        struct value *most = int64_of(b, length->most);
        fits = both(b, fits, map2(b, MAP_LE, size, most));
        /* A turn that does not count has the bound, at which the body is known to work. */
        set_size(b, length, ir_where(b, taken, size, most), length->most);
    }
    struct value **tensors = from_buffers(b, s, carried);
    if (builder_failed(b))
        return;
    l->inputs[IN_TRIPS] = buffered->inputs[IN_TRIPS];
    l->inputs[IN_CONDITION] = buffered->inputs[IN_CONDITION];
    call_with_tensors(b, s, both(b, taken, fits), tensors);
    if (builder_failed(b))
        return;

    struct value *agrees = store(b, s, tensors, buffered->outputs + 1, &fits);
    struct node in_turn = *l->node;
    in_turn.taken = taken;
    struct value *again = checked(b, &in_turn, require_tensor(b, l->outputs[0]), fits, CHECK_BOUND,
                                  "a value that the loop carries is too large for the plan");
    in_turn.taken = both(b, taken, fits);
    buffered->outputs[0] = checked(b, &in_turn, again, agrees, CHECK_VALID,
                                   "the values that it carries stop changing size together");
    for (size_t i = 0; i < l->stacked_count; i++)
        buffered->outputs[1 + buffered->carried_count + i] = l->outputs[1 + l->carried_count + i];
}

void loop_buffers_end(struct builder *b, const struct loop_node *buffered)
{
    const struct loop_buffers *s = buffered->buffers;
    const struct loop_node *l = s->loop;
    for (size_t i = 0; i < s->length_count; i++)
        set_size(b, &s->lengths[i],
                 buffered->results[buffered->carried_count - s->length_count + i],
                 s->lengths[i].room);
    struct value **tensors = from_buffers(b, s, buffered->results);
    for (size_t i = 0; i < l->carried_count && !builder_failed(b); i++) {
        const enum form form = s->parts[i].form;
        l->results[i] = form == FORM_KEPT ? l->initial[i] : tensors[i];
        if (form == FORM_LIST) {
            l->results[i] = container_unstack(b, tensors[i]);
        } else if (form == FORM_JOINED && as_container(l->initial[i])) {
            struct container *whole = container_create(b, CONTAINER_SEQUENCE, 1);
            if (whole)
                whole->items[0] = tensors[i];
            l->results[i] = container_handle(b, whole);
        }
    }
    for (size_t i = 0; i < l->stacked_count; i++)
        l->results[l->carried_count + i] = buffered->results[buffered->carried_count + i];
}
