/* compiler.c: chooses the unit of batching.
 *
 * Axis names only suggest which axes may be the rows. Each suggestion is put to the proof, and if
 * none holds, the unit is the whole request, which is right for any model.
 */
#include <stdlib.h>
#include <string.h>

#include "compiler/lengths/lengths.h"

#define MAX_CANDIDATES 4
#define TRIAL_SIZE 64
#define OTHER_TRIAL_SIZE 509
#define MAX_HINTS 12

/* Each row gets its own copy of an input without rows, which must therefore be small. */
#define MAX_SHARED_BYTES (4 * KIB)

struct attempt {
    const struct source *source;
    const struct target *target;
    struct argument arguments[MAX_PORTS];
    int row_axes[MAX_PORTS];
    gpud_error reason; /* Why the rows are not the unit. */
    bool keyed;
    bool pads;
    gpud_error padding; /* Why the call, though it lowers, cannot have a padded plan. */
    uint64_t invented[MAX_PORTS][MAX_KEY_BYTES / sizeof(uint64_t)]; /* A trial's elements. */
};

static size_t argument_bytes(const struct argument *argument)
{
    return (size_t)shape_count(&argument->shape) * dtype_size(argument->dtype);
}

static bool is_dynamic(const struct port *port, int axis)
{
    return port->any_rank || port->shape.dims[axis] < 0;
}

static bool has_name(const struct port *port, int axis, const char *name)
{
    return !port->any_rank && port->axis_names[axis] && strcmp(port->axis_names[axis], name) == 0;
}

/* Takes as the rows each input's first dynamic axis that has `name`; any name, if NULL. */
static void choose_axes(const struct attempt *a, const char *name, int *row_axes)
{
    for (size_t i = 0; i < a->source->signature.input_count; i++) {
        const struct port *port = &a->source->signature.inputs[i];
        row_axes[i] = -1;
        for (int axis = a->arguments[i].shape.rank; axis-- > 0;) {
            if (is_dynamic(port, axis) && (!name || has_name(port, axis, name)))
                row_axes[i] = axis;
        }
    }
}

/* Why the chosen axes cannot be the rows of this call, or NULL. */
static const char *objection(const struct attempt *a)
{
    int64_t rows = -1;
    size_t row_bytes = 0, shared_bytes = 0;
    for (size_t i = 0; i < a->source->signature.input_count; i++) {
        const struct argument *argument = &a->arguments[i];
        size_t bytes = argument_bytes(argument);
        if (a->row_axes[i] < 0) {
            shared_bytes += bytes;
            continue;
        }
        int64_t size = argument->shape.dims[a->row_axes[i]];
        if (size == 0)
            return "the call has no rows";
        if (rows >= 0 && size != rows)
            return "its inputs differ in their number of rows";
        rows = size;
        row_bytes += bytes / (size_t)rows;
    }
    if (rows < 0)
        return "its shapes are fixed";
    return shared_bytes > max_size(row_bytes, MAX_SHARED_BYTES) ? "a large input has no rows"
                                                                : NULL;
}

/* NULL first, then the names of the first dynamic axes that are declared. */
static size_t list_candidates(const struct signature *signature, const char **names)
{
    size_t count = 1;
    names[0] = NULL;
    for (const struct port *p = signature->inputs; p < signature->inputs + signature->input_count;
         p++) {
        for (int axis = 0; !p->any_rank && axis < p->shape.rank && count < MAX_CANDIDATES; axis++) {
            bool fresh = p->shape.dims[axis] < 0 && p->axis_names[axis];
            for (size_t i = 1; i < count && fresh; i++)
                fresh = !has_name(p, axis, names[i]);
            if (fresh)
                names[count++] = p->axis_names[axis];
        }
    }
    return count;
}

static gpud_status run_passes(struct attempt *a, const int *row_axes, struct plan **out,
                              gpud_error *err)
{
    const struct lowering_request request = {a->source, a->target, a->arguments, row_axes};
    struct lowering lowering;
    gpud_status status = lower_call(&request, &lowering, err);
    a->keyed |= lowering.keyed;
    if (a->pads && (status == GPUD_OK || lengths_has_counts(&lowering))) {
        status = lengths_widen(&request, &lowering, &a->padding);
        err = &a->padding;
    } else if (!a->pads && lengths_has_counts(&lowering)) {
        status = lengths_resolve_counts(&request, &lowering, err);
    }
    if (status == GPUD_OK)
        status = finish_plan(&lowering, a->target, a->reason.message, out, err);
    lowering_free(&lowering);
    return status;
}

static struct plan *try_rows(struct attempt *a)
{
    const char *names[MAX_CANDIDATES];
    int first_choice[MAX_PORTS];
    size_t count = list_candidates(&a->source->signature, names);
    choose_axes(a, NULL, first_choice);
    for (size_t i = 0; i < count; i++) {
        choose_axes(a, names[i], a->row_axes);
        if (i > 0 &&
            memcmp(a->row_axes, first_choice, a->source->signature.input_count * sizeof(int)) == 0)
            continue;
        struct plan *plan = NULL;
        gpud_error *reason = i == 0 ? &a->reason : NULL;
        if (objection(a))
            error_format(reason, GPUD_UNSUPPORTED, "%s", objection(a));
        else if (run_passes(a, a->row_axes, &plan, reason) == GPUD_OK || a->padding.status)
            return plan;
    }
    if (a->reason.status == GPUD_INVALID)
        error_format(&a->reason, GPUD_INVALID, "it does not accept every number of rows");
    return NULL;
}

static gpud_status try_requests(struct attempt *a, struct plan **out, gpud_error *err)
{
    return run_passes(a, NULL, out, err);
}

static struct attempt *begin(const struct source *source, const struct target *target)
{
    struct attempt *a = calloc(1, sizeof *a);
    if (a) {
        a->source = source;
        a->target = target;
    }
    return a;
}

static gpud_status compile_call(const struct source *source, const struct target *target,
                                const struct argument *arguments, bool pads, struct plan **out,
                                gpud_error *err)
{
    struct fit fit;
    gpud_status status = signature_check(&source->signature, arguments, &fit, err);
    if (status != GPUD_OK)
        return status;
    struct attempt *a = begin(source, target);
    if (!a)
        return error_no_memory(err);
    for (size_t i = 0; i < source->signature.input_count; i++) {
        a->arguments[i] = arguments[i];
        if (fit.stacking != STACK_NONE)
            a->arguments[i].shape = source->signature.inputs[i].shape;
        if (argument_bytes(&arguments[i]) > MAX_KEY_BYTES)
            a->arguments[i].data = NULL;
    }
    a->pads = pads;
    *out = try_rows(a);
    if (!*out && !a->padding.status)
        status = try_requests(a, out, err);
    if (a->padding.status)
        status = error_set(err, a->padding.status, "%s", a->padding.message);
    if (*out &&
        ((a->keyed && fit.units > 1) || ((*out)->size_template && fit.stacking != STACK_NONE))) {
        plan_free(*out);
        *out = NULL;
        status = error_set(err, GPUD_UNSUPPORTED,
                           "calls cannot be stacked, because an input's values decide a shape");
    }
    free(a);
    return status;
}

gpud_status compile(const struct source *source, const struct target *target,
                    const struct argument *arguments, struct plan **out, gpud_error *err)
{
    return compile_call(source, target, arguments, false, out, err);
}

gpud_status compile_padded(const struct source *source, const struct target *target,
                           const struct argument *arguments, struct plan **out, gpud_error *err)
{
    return compile_call(source, target, arguments, true, out, err);
}

/* ---- Trials ---- */

/* A made-up call: the size of each input's first dynamic axis, that of the others, and the value
 * of every element of the small inputs. */
struct trial {
    int64_t rows, size, element;
};

/* Sets `*has_other_axes` if an input has several dynamic axes. Returns how many dynamic axes there
 * are that are not an input's first axis. */
static int invent_arguments(struct attempt *a, struct trial trial, bool *has_other_axes)
{
    int later_axes = 0;
    for (size_t i = 0; i < a->source->signature.input_count; i++) {
        const struct port *port = &a->source->signature.inputs[i];
        for (size_t k = 0; k < MAX_KEY_BYTES / dtype_size(port->dtype); k++)
            element_set_int(port->dtype, a->invented[i], k, trial.element);
        a->arguments[i] = (struct argument){port->dtype, port->shape, a->invented[i]};
        for (int axis = 0, seen = 0; axis < port->shape.rank; axis++) {
            if (port->shape.dims[axis] >= 0)
                continue;
            a->arguments[i].shape.dims[axis] = seen ? trial.size : trial.rows;
            *has_other_axes |= seen++ > 0;
            later_axes += axis > 0;
        }
    }
    return later_axes;
}

/* The sizes that an error names, and the element count of each shape in it. */
static size_t sizes_in(const char *message, int64_t sizes[MAX_HINTS])
{
    size_t count = 0;
    int64_t product = 1;
    for (const char *at = message; *at && count < MAX_HINTS;) {
        char *end = (char *)at + 1;
        int64_t size = *at >= '1' && *at <= '9' ? strtoll(at, &end, 10) : *at == ']' ? product : 0;
        if (*at == '[' || *at == ']' || (size && __builtin_mul_overflow(product, size, &product)))
            product = 1;
        for (size_t i = 0; i < count; i++)
            size = sizes[i] == size ? 0 : size;
        if (size > 0 && size <= INT32_MAX)
            sizes[count++] = size;
        at = end;
    }
    return count;
}

static bool accepts_rows(struct attempt *a, int64_t rows, struct plan **out)
{
    invent_arguments(a, (struct trial){rows}, &(bool){false});
    return try_requests(a, out, NULL) == GPUD_OK;
}

/* A model may declare a dynamic batch and yet have one size written into it. That size is usually
 * a quotient of two that the error at one row names. */
static bool find_rows(struct attempt *a, const char *message, struct plan **out)
{
    static const int64_t usual[] = {2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 100, 128, 256};
    for (size_t i = 0; i < ARRAY_LEN(usual); i++) {
        if (accepts_rows(a, usual[i], out))
            return true;
    }
    int64_t sizes[MAX_HINTS + 1] = {1};
    const char *cause = strstr(message, "): ");
    size_t count = 1 + sizes_in(cause ? cause : message, sizes + 1);
    for (size_t i = 0; i < count * count; i++) {
        int64_t whole = sizes[i % count], part = sizes[i / count];
        if (whole > part && whole % part == 0 && accepts_rows(a, whole / part, out))
            return true;
    }
    return false;
}

/* Compiles for a call that is very different from the first trial's. */
static gpud_status try_other_call(struct attempt *a, gpud_error *err)
{
    struct plan *plan = NULL;
    invent_arguments(a, (struct trial){OTHER_TRIAL_SIZE, OTHER_TRIAL_SIZE, 1}, &(bool){false});
    gpud_status status = try_requests(a, &plan, err);
    plan_free(plan);
    return status;
}

static gpud_status run_trial(struct attempt *a, struct plan **out, bool *guessed, gpud_error *err)
{
    int later_axes = invent_arguments(a, (struct trial){1, TRIAL_SIZE}, guessed);
    *out = try_rows(a);
    gpud_status status = *out ? GPUD_OK : try_requests(a, out, err);
    *guessed |= a->keyed || (later_axes > 0 && !(*out && (*out)->batching == BATCH_ROWS));
    if (status == GPUD_OK || status == GPUD_NO_MEMORY)
        return status;
    gpud_error other;
    if (status != GPUD_INVALID && !a->keyed) {
        /* Some sizes are unsupported too, such as a recurrent layer with no steps. */
        if (status != GPUD_UNSUPPORTED || try_other_call(a, &other) != GPUD_OK)
            return status;
        *guessed = true;
        return GPUD_OK;
    }
    /* If both fail in the very same words, every call would. */
    if (try_other_call(a, &other) != GPUD_OK && strcmp(err->message, other.message) == 0)
        return status;

    /* The made-up sizes or values may be what is wrong. If the model broke with a symbolic number
     * of rows too, then a size has to equal another, and the number that does it can be found. */
    if (*guessed || find_rows(a, err->message, out))
        return GPUD_OK;
    *guessed = a->reason.status != GPUD_INVALID;
    return *guessed ? GPUD_OK : status;
}

gpud_status compile_trial(const struct source *source, const struct target *target,
                          struct plan **out, bool *guessed, gpud_error *err)
{
    *out = NULL;
    *guessed = false;
    for (size_t i = 0; i < source->signature.input_count; i++) {
        if (source->signature.inputs[i].any_rank)
            return GPUD_OK;
    }
    struct attempt *a = begin(source, target);
    if (!a)
        return error_no_memory(err);
    gpud_error failure;
    gpud_status status = run_trial(a, out, guessed, &failure);
    if (status != GPUD_OK && err)
        *err = failure;
    free(a);
    return status;
}
