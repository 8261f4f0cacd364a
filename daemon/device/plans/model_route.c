/* model_route.c: chooses the plan for each request, and which plans are worth compiling.
 *
 * While a model has had one shape, that gets an exact plan. Once it is called with others, they
 * share padded plans, and only a shape that keeps coming gets an exact one again. A tuned plan
 * serves before any that is still on the quick tier.
 */
#include "device/plans/runner.h"
#include "device/state.h"

/* A shape keeps coming if it has this many calls within one window of the model's. */
#define WINDOW_CALLS 512
#define FREQUENT_CALLS 64

/* A unit is cheap if a batch may hold this many. A launch then costs more than its padding. */
#define CHEAP_UNITS 200
#define CHEAP_ARENA_BYTES (256 * KIB)

/* A tighter plan is compiled once a call is less than this share of the one that serves it. */
#define LEAST_FILL 0.5

/* After this many calls, any plan that is this much smaller is worth compiling, up to a count. */
#define BUSY_CALLS 4096
#define CLOSE_FILL 0.8
#define MAX_CLOSE_PLANS 10

/* To share a batch, a call may take on this much padding for each kernel that the batch launches,
 * where moving a byte counts as FLOPS_PER_BYTE. Its inputs may grow by at most MAX_JOIN_GROWTH. */
#define SPARE_FLOPS_PER_LAUNCH 7e7
#define FLOPS_PER_BYTE 100
#define MAX_JOIN_GROWTH 2

/* After this many padded plans have refused a shape, it gets an exact one. */
#define MAX_REFUSALS 2

/* Device tensors reach a padded plan through the host, which is worth it only for small ones. */
#define MAX_PADDED_DEVICE_BYTES (4 * MIB)

struct choice_of_plan {
    struct runner *exact, *padded;
    struct shape_binding *binding; /* NULL if the shape is new to `padded`. */
    struct fit exact_fit, fit;
    int refusals;
    bool awaits_tuning; /* A plan that would suit the call better is still on the quick tier. */
};

/* Sums over padding are ordered by the capacity, so a model that must be reproducible has none. */
static bool may_pad(const struct request *request)
{
    size_t bytes = 0;
    for (size_t i = 0; i < request->device_operand_count; i++) {
        const struct device_operand *operand = &request->device_operands[i];
        bytes += min_size(operand->is_output ? request->outputs_by_port[operand->port]->max_bytes
                                             : request->inputs[operand->port].bytes,
                          MAX_PADDED_DEVICE_BYTES + 1);
    }
    return bytes <= MAX_PADDED_DEVICE_BYTES && !request->model->target.reproducible &&
           !request->is_seeded;
}

static bool is_cheap(const struct runner *runner, struct fit fit)
{
    const struct plan *plan = runner->plan;
    return plan->unit_flops * (double)fit.units * CHEAP_UNITS <=
               runner->model->target.batch_flops &&
           plan->program.arena_bytes + runner->unit_bytes <= CHEAP_ARENA_BYTES / (size_t)fit.units;
}

/* The largest of the cheap plans, so that short calls gather there; or else the smallest. */
static bool is_better(const struct runner *runner, const struct runner *other, struct fit fit)
{
    if (runner->unit_bytes == other->unit_bytes)
        return runner->use.serial < other->use.serial;
    return (runner->unit_bytes > other->unit_bytes) ==
           (is_cheap(runner, fit) && is_cheap(other, fit));
}

static bool has_room(const struct runner *runner, const struct request *request, struct fit *fit)
{
    *fit = (struct fit){request->fit.units, request->fit.stacking};
    return model_plan_is_for(runner->model, runner->plan, request->needs) &&
           plan_match(runner->plan, request->arguments, fit);
}

static struct choice_of_plan choose_among(const struct request *request, bool only_tuned)
{
    struct choice_of_plan choice = {0};
    LIST_EACH (link, &request->model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        struct fit fit;
        if ((only_tuned && runner->tuning.is_quick) || !has_room(runner, request, &fit))
            continue;
        if (!plan_is_padded(runner->plan)) {
            if (!runner->use.is_provisional)
                return (struct choice_of_plan){runner, .exact_fit = fit};
            choice.exact = runner;
            choice.exact_fit = fit;
        } else if (may_pad(request)) {
            struct shape_binding *binding = binding_find(runner, request->arguments);
            if (binding && binding->state == BINDING_REFUSED) {
                choice.refusals++;
            } else if (!choice.padded || is_better(runner, choice.padded, fit)) {
                choice.padded = runner;
                choice.binding = binding;
                choice.fit = fit;
            }
        }
    }
    return choice;
}

static struct choice_of_plan choose_plan(const struct request *request)
{
    const struct choice_of_plan best = choose_among(request, false);
    const struct runner *first = best.padded ? best.padded : best.exact;
    if (!first || !first->tuning.is_quick)
        return best;
    struct choice_of_plan tuned = choose_among(request, true);
    tuned.awaits_tuning = true;
    return tuned.exact || tuned.padded ? tuned : best;
}

static bool differs_in_shape(const struct plan *plan, const struct argument *call)
{
    for (size_t i = 0; i < plan_input_count(plan); i++) {
        struct shape shape = call[i].shape;
        if (plan->inputs[i].row_axis >= 0)
            shape.dims[plan->inputs[i].row_axis] = 1;
        if (!shape_equal(&shape, &plan->inputs[i].shape))
            return true;
    }
    return false;
}

bool model_wants_padding(const struct request *request, bool *is_first_shape)
{
    const struct served_model *model = request->model;
    bool has_others = model->has_many_shapes;
    LIST_EACH (link, &model->runners) {
        const struct plan *plan = CONTAINER_OF(link, struct runner, in_model)->plan;
        has_others |= plan_is_padded(plan) || differs_in_shape(plan, request->arguments);
    }
    *is_first_shape = !has_others;
    return has_others && request->fit.stacking == STACK_NONE && may_pad(request) &&
           choose_plan(request).refusals < MAX_REFUSALS;
}

/* The bytes of a unit's inputs in the plan that would be compiled for these sizes. */
static double tightest_bytes(const struct plan *plan, const struct plan_sizes *sizes)
{
    double total = 0;
    for (size_t i = 0; i < plan_input_count(plan); i++) {
        const struct shape *shape = &sizes->inputs[i].shape;
        double bytes = (double)dtype_size(plan->inputs[i].dtype);
        for (int axis = 0; axis < shape->rank; axis++)
            bytes *= (double)(plan->inputs[i].padded_axes >> axis & 1
                                  ? lengths_capacity(shape->dims[axis])
                                  : shape->dims[axis]);
        total += bytes;
    }
    return total;
}

static bool is_too_roomy(const struct served_model *model, const struct plan *plan,
                         const struct plan_sizes *sizes)
{
    const double bytes = (double)plan_input_bytes(plan), tightest = tightest_bytes(plan, sizes);
    if (model->calls >= BUSY_CALLS && model->plan_count < MAX_CLOSE_PLANS)
        return tightest <= CLOSE_FILL * bytes;
    return (double)sizes->input_bytes < LEAST_FILL * bytes &&
           tightest <= bytes * (1 + LEAST_FILL) / 2;
}

static void ask_for_better_plans(const struct request *request, struct choice_of_plan choice)
{
    struct shape_binding *binding = choice.binding;
    const uint64_t window = request->model->calls / WINDOW_CALLS;
    binding->calls = binding->window == window ? binding->calls + 1 : 1;
    if (binding->window != window)
        binding->has_asked_for_exact = false;
    binding->window = window;
    const bool is_only_shape = binding->calls > request->model->calls;
    const bool is_frequent = binding->calls >= (is_only_shape ? 2 : FREQUENT_CALLS);
    if (is_frequent && choice.exact)
        choice.exact->use.is_provisional = false;
    else if (is_frequent && !binding->has_asked_for_exact)
        binding->has_asked_for_exact = compile_ahead(request, false);
    if (binding->has_tightest_plan || is_only_shape)
        return;

    if (!is_too_roomy(request->model, choice.padded->plan, binding->sizes))
        binding->has_tightest_plan = request->model->calls >= BUSY_CALLS;
    else if (!is_cheap(choice.padded, choice.fit))
        binding->has_tightest_plan = compile_ahead(request, true);
}

static double unit_work(const struct runner *runner)
{
    return runner->plan->unit_flops + FLOPS_PER_BYTE * runner->plan->unit_traffic;
}

static bool has_calls_waiting(struct runner *runner, const struct request *request)
{
    return plan_queue(&runner->queues, request_priority(request), false)->waiting_units > 0;
}

/* A call that would start a batch of its own joins one that is forming for a slightly larger plan.
 * Only a shape that has come before is worth proving against that plan too. */
static void join_forming_batch(const struct request *request, struct choice_of_plan *choice)
{
    const struct runner *own = choice->padded;
    if (!request->model->target.tensor_cores || has_calls_waiting(choice->padded, request))
        return;
    const bool is_repeated = choice->binding->calls > 1;
    double most_work = unit_work(own) + SPARE_FLOPS_PER_LAUNCH * (double)own->plan->launches /
                                            (double)choice->fit.units;
    LIST_EACH (link, &request->model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        struct fit fit;
        if (!has_calls_waiting(runner, request) || runner->tuning.is_quick ||
            !plan_is_padded(runner->plan) || unit_work(runner) >= most_work ||
            plan_input_bytes(runner->plan) > MAX_JOIN_GROWTH * plan_input_bytes(own->plan) ||
            !has_room(runner, request, &fit))
            continue;
        struct shape_binding *binding = binding_find(runner, request->arguments);
        if (!binding && is_repeated)
            binding_start(runner, request);
        if (binding && binding->state == BINDING_PROVED) {
            *choice = (struct choice_of_plan){.padded = runner, binding, .fit = fit};
            most_work = unit_work(runner);
        }
    }
}

/* Tuning any plan that has room for the call would take it off the quick tier. */
static void ask_for_tunings(const struct request *request)
{
    LIST_EACH (link, &request->model->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        if (runner->tuning.is_quick && has_room(runner, request, &(struct fit){0}) &&
            (!plan_is_padded(runner->plan) || may_pad(request)))
            tuning_note_call(runner);
    }
}

static void enqueue(struct request *request, struct runner *runner, struct fit fit)
{
    struct served_model *model = request->model;
    if (&runner->in_model != model->runners.next)
        list_move_to_end(model->runners.next, &runner->in_model);
    runner->use.used_ns = model->device->now_ns;
    model->calls++;
    if (runner->tuning.is_quick)
        ask_for_tunings(request);
    request->fit = fit;
    const uint64_t units = (uint64_t)fit.units, bytes = plan_input_bytes(runner->plan);
    counter_add(&model->stats->input_bytes, units * bytes);
    if (fit.sizes)
        counter_add(&model->stats->padding_bytes, units * (bytes - fit.sizes->input_bytes));
    request_enqueue(request, runner);
}

static void wait_for_plan(struct request *request, bool for_compile)
{
    request->awaits_compile = for_compile;
    list_append(&request->model->waiting, &request->in_model);
}

void model_route(struct request *request)
{
    struct served_model *model = request->model;
    struct choice_of_plan choice = choose_plan(request);
    const bool is_bound =
        choice.padded && choice.binding && choice.binding->state == BINDING_PROVED;
    request->awaits_compile = false;
    if (choice.padded && !choice.binding && !binding_start(choice.padded, request))
        choice.padded = NULL;
    if (is_bound) {
        if (!choice.awaits_tuning)
            ask_for_better_plans(request, choice);
        join_forming_batch(request, &choice);
        choice.fit.sizes = choice.binding->sizes;
        enqueue(request, choice.padded, choice.fit);
    } else if (choice.exact) {
        if (choice.exact->use.is_provisional && ++choice.exact->use.calls >= FREQUENT_CALLS)
            choice.exact->use.is_provisional = false;
        enqueue(request, choice.exact, choice.exact_fit);
    } else if (choice.padded) {
        wait_for_plan(request, false);
    } else if (compile_failure(request)) {
        request_fail(request, compile_failure(request));
    } else {
        wait_for_plan(request, true);
        if (!model->compile)
            compiles_dispatch(model->device);
    }
}
