/* model_start.c: gives a new version its plans, before the device thread sees it. */
#include <string.h>

#include "device/plans/runner.h"
#include "device/state.h"

/* The capacities that are tried for a first padded plan. Images start at the second. */
static const int64_t first_capacities[] = {256, 128, 64};

/* The most that a load is likely to have spent before it gets here, on reading, sending and parsing
 * its file, for each byte of a plan's weights. */
#define ARRIVAL_NS_PER_BYTE 10

/* A plan to make, as a call that compiles to it. */
struct wanted_plan {
    const struct argument *call;
    bool needs_range, pads, is_resident, is_provisional, is_guess;
};

/* The plans of the version before. */
struct inheritance {
    const struct served_model *from;
    bool zeroes_padding;
    size_t count;
    struct wanted_plan plans[MAX_PLANS];
    struct digest digests[MAX_PLANS];
    struct region memory;
    bool out_of_memory;
};

struct start {
    struct served_model *model;
    struct served_model *spare_weights;
    struct inheritance inheritance;
    struct compile_watch watch;
    uint64_t patience_ns; /* Until when it waits for tuned plans. */
    struct plan *guess;   /* NULL, or a trial with made-up sizes and no key. */
};

static struct argument *call_of(const struct runner *runner, struct region *memory)
{
    const struct plan *plan = runner->plan;
    struct argument *call = region_alloc(memory, plan_input_count(plan) + 1, sizeof *call);
    for (size_t i = 0; call && i < plan_input_count(plan); i++) {
        const struct plan_port *port = &plan->inputs[i];
        call[i] = (struct argument){
            port->dtype, runner->use.call_shapes ? runner->use.call_shapes[i] : port->shape};
        call[i].data = port->key ? region_copy(memory, port->key, port->unit_bytes) : NULL;
        if (port->key && !call[i].data)
            return NULL;
    }
    return call;
}

/* Thread: the device thread, whose list this is. */
static void note_plans(void *argument)
{
    struct inheritance *h = argument;
    h->zeroes_padding = h->from->zeroes_padding;
    LIST_EACH (link, &h->from->runners) {
        const struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        if (h->count == MAX_PLANS)
            return;
        if (runner->tuning.is_quick && runner->tuning.state == TUNING_IDLE && !runner->tuning.calls)
            continue;
        struct plan_needs needs = model_plan_needs(h->from, runner->plan);
        needs.zeroed_padding = h->zeroes_padding && !needs.range;
        if (!model_plan_is_for(h->from, runner->plan, needs))
            continue;
        h->digests[h->count] = runner->digest;
        h->plans[h->count] = (struct wanted_plan){call_of(runner, &h->memory), needs.range,
                                                  plan_is_padded(runner->plan),
                                                  .is_provisional = runner->use.is_provisional};
        h->out_of_memory |= !h->plans[h->count++].call;
    }
}

/* Returns a runner of the spare that does what the plan does, now the model's; or NULL. */
static struct runner *take_from_spare(struct start *s, const struct plan *plan,
                                      struct digest digest)
{
    if (!s->spare_weights)
        return NULL;
    LIST_EACH (link, &s->spare_weights->runners) {
        struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        if (digest_equal(runner->digest, digest) && !runner->tuning.is_quick &&
            runner_hand_over(runner, s->model, plan))
            return runner;
    }
    return NULL;
}

/* A template names the weights of its own version, and what was bound to another proves nothing. */
static void hand_over_template(struct runner *runner, struct plan *plan,
                               const struct argument *call)
{
    struct size_template *before = runner->plan->size_template;
    runner->plan->size_template = plan->size_template;
    plan->size_template = before;
    bindings_free(runner);
    for (size_t i = 0; call && runner->use.call_shapes && i < plan_input_count(plan); i++)
        runner->use.call_shapes[i] = call[i].shape;
}

static uint64_t patience_for(const struct start *s, const struct plan *plan)
{
    uint64_t arrival_ns = 0;
    for (size_t i = 0; s->patience_ns != NEVER && i < plan->weight_count; i++)
        arrival_ns += plan->weights[i].bytes * ARRIVAL_NS_PER_BYTE;
    return s->patience_ns - min_size(arrival_ns, s->patience_ns);
}

/* Takes the plan, even on failure. */
static gpud_status add_plan(struct start *s, struct plan *plan, struct wanted_plan wanted,
                            gpud_error *err)
{
    struct served_model *model = s->model;
    struct digest digest = plan_digest(plan);
    bool inherited = false;
    for (size_t i = 0; i < s->inheritance.count; i++)
        inherited |= digest_equal(s->inheritance.digests[i], digest);
    model->has_same_plans |= inherited;

    const uint64_t start_ns = clock_now_ns();
    gpud_status status;
    struct runner *runner = take_from_spare(s, plan, digest);
    if (runner) {
        status = runner_upload(runner, plan, err);
        hand_over_template(runner, plan, wanted.call);
        plan_free(plan);
        if (status != GPUD_OK)
            model_free_runner(runner);
        model->reused_plans += status == GPUD_OK;
    } else {
        /* The spare is of another network, and its memory may be needed. */
        if (s->spare_weights && !model->has_same_plans) {
            model_clear(s->spare_weights);
            s->spare_weights = NULL;
        }
        const struct patience patience = {wanted.is_guess ? 0 : patience_for(s, plan),
                                          .is_unwanted = wanted.is_guess};
        status = model_new_runner(model, plan, wanted.call, patience, &runner, err);
    }
    model->stats->compile_ns += clock_now_ns() - start_ns;
    if (status != GPUD_OK)
        return status;
    runner->use.is_resident = wanted.is_resident;
    runner->use.is_provisional = wanted.is_provisional;
    runner->use.used_ns = clock_now_ns();
    model_add_runner(model, runner);
    return GPUD_OK;
}

/* Such a plan may fail for its made-up size alone, as when constant indices lie beyond it. */
static bool has_made_up_size(const struct plan *plan)
{
    bool has_dynamic_axis = false;
    for (size_t i = 0; i < plan_input_count(plan); i++)
        has_dynamic_axis |= !port_is_fixed(&plan->signature->inputs[i]);
    return has_dynamic_axis && plan->batching == BATCH_REQUESTS;
}

static gpud_status add_trial(struct start *s, gpud_error *err)
{
    struct served_model *model = s->model;
    struct plan *plan = NULL;
    bool guessed = false;
    struct target target = model_target(model, model_usual_needs(model));
    const uint64_t start_ns = clock_now_ns();
    s->watch.deadline_ns = start_ns + model->device->plans.compile_timeout_ns;
    target.watch = &s->watch;
    gpud_status status = compile_trial(model->source, &target, &plan, &guessed, err);
    model->stats->compiles += plan && !guessed;
    model->stats->compile_ns += clock_now_ns() - start_ns;
    if (status != GPUD_OK || !plan)
        return status;
    model_fit_plan(model, plan);
    if (!guessed) {
        const bool may_be_invalid = has_made_up_size(plan);
        status = add_plan(s, plan, (struct wanted_plan){.is_resident = true}, err);
        return status == GPUD_INVALID && may_be_invalid ? GPUD_OK : status;
    }
    bool has_key = false;
    for (size_t i = 0; i < plan_input_count(plan); i++)
        has_key |= plan->inputs[i].key != NULL;
    if (has_key)
        plan_free(plan);
    else
        s->guess = plan;
    return GPUD_OK;
}

/* A plan with a key serves only calls that have the data to compare with it. */
static bool serves(const struct plan *plan, const struct argument *call, struct fit fit)
{
    for (size_t i = 0; i < plan_input_count(plan); i++) {
        if (plan->inputs[i].key && !call[i].data)
            return false;
    }
    return !plan_is_padded(plan) && plan_match(plan, call, &fit);
}

static gpud_status add_call(struct start *s, struct wanted_plan wanted, gpud_error *err)
{
    const struct argument *call = wanted.call;
    struct served_model *model = s->model;
    struct fit fit;
    gpud_status status = signature_check(&model->source->signature, call, &fit, err);
    if (status != GPUD_OK || model->plan_count == MAX_PLANS)
        return status;
    const struct plan_needs needs =
        wanted.needs_range ? (struct plan_needs){.range = true} : model_usual_needs(model);
    LIST_EACH (link, &model->runners) {
        const struct plan *known = CONTAINER_OF(link, struct runner, in_model)->plan;
        if (!wanted.pads && model_plan_is_for(model, known, needs) && serves(known, call, fit))
            return GPUD_OK;
    }
    struct plan *plan;
    const uint64_t start_ns = clock_now_ns();
    status = compile_counted(model, call, needs, wanted.pads, &s->watch, &plan, err);
    model->stats->compile_ns += clock_now_ns() - start_ns;
    return status == GPUD_OK ? add_plan(s, plan, wanted, err) : status;
}

/* The new version need not take the calls that the old one did. It fails only if there is no room
 * for any plan at all. */
static gpud_status add_inherited(struct start *s, gpud_error *err)
{
    for (size_t i = 0; i < s->inheritance.count; i++) {
        struct wanted_plan wanted = s->inheritance.plans[i];
        wanted.needs_range &= s->model->target.precision == PRECISION_FP16;
        if (add_call(s, wanted, err) == GPUD_NO_MEMORY)
            return s->model->plan_count > 0 ? GPUD_OK : GPUD_NO_MEMORY;
    }
    return GPUD_OK;
}

/* Gives each dynamic axis `size`, but for the rows and a first axis among others. Returns the most
 * axes that one input got it on. */
static int invent_call(const struct start *s, int64_t size, struct argument *call)
{
    const struct signature *signature = &s->model->source->signature;
    int most = 0;
    for (size_t i = 0; i < signature->input_count; i++) {
        struct shape shape = signature->inputs[i].shape;
        int count = 0;
        for (int axis = shape.rank - 1; axis >= 0; axis--) {
            if (shape.dims[axis] >= 0)
                continue;
            const bool is_batch = axis == s->guess->inputs[i].row_axis || (axis == 0 && count > 0);
            shape.dims[axis] = is_batch ? 1 : size;
            count += !is_batch;
        }
        call[i] = (struct argument){signature->inputs[i].dtype, shape};
        most = (int)max_i64(most, count);
    }
    return most;
}

/* On a GPU, a model's first plan takes long, with all its weights to convert and upload. So a model
 * whose sizes only calls can tell starts with a roomy padded plan. If it can have none, the
 * trial's plan does that work, on the quick tier. */
static void add_roomy_plan(struct start *s)
{
    const struct served_model *model = s->model;
    if (!s->guess || model->plan_count > 0 || model->target.reproducible ||
        model->device->backend->launch_blocks)
        return;
    struct argument *call =
        region_alloc(&s->inheritance.memory, model->source->signature.input_count, sizeof *call);
    gpud_error ignored;
    for (size_t i = 0; call && i < ARRAY_LEN(first_capacities) && model->plan_count == 0; i++) {
        if (invent_call(s, first_capacities[i], call) <= (int)i + 1)
            add_call(s, (struct wanted_plan){call, .pads = true}, &ignored);
    }
    if (model->plan_count == 0 && tuning_is_needed(model->device, s->guess)) {
        add_plan(s, s->guess, (struct wanted_plan){.is_guess = true}, &ignored);
        s->guess = NULL;
    }
}

/* A version that takes the calls of the one before must not slow them down, and that one serves
 * meanwhile. */
static uint64_t first_patience_ns(const struct start *s, const struct model_origin *origin)
{
    bool waits = origin->call_count > 0;
    for (size_t i = 0; i < s->inheritance.count && !waits; i++) {
        struct fit fit;
        waits = signature_check(&s->model->source->signature, s->inheritance.plans[i].call, &fit,
                                NULL) == GPUD_OK;
    }
    return waits ? NEVER : clock_now_ns() + LOAD_PATIENCE_NS;
}

static gpud_status add_plans(struct start *s, const struct model_origin *origin, gpud_error *err)
{
    size_t input_count = s->model->source->signature.input_count;
    s->inheritance.from = origin->previous;
    if (origin->previous && origin->previous->source->signature.input_count == input_count)
        device_call(s->model->device, note_plans, &s->inheritance);
    if (s->inheritance.out_of_memory)
        return error_no_memory(err);

    s->model->zeroes_padding =
        s->inheritance.zeroes_padding && s->model->target.precision == PRECISION_FP16;
    s->patience_ns = first_patience_ns(s, origin);
    gpud_status status = add_trial(s, err);
    for (size_t i = 0; status == GPUD_OK && i < origin->call_count; i++) {
        status = add_call(
            s, (struct wanted_plan){origin->calls + i * input_count, .is_resident = true}, err);
        if (status != GPUD_OK)
            error_prefix(err, "warm-up call %zu", i + 1);
    }
    if (status == GPUD_OK)
        status = add_inherited(s, err);
    if (status == GPUD_OK)
        add_roomy_plan(s);
    return status;
}

gpud_status model_start(struct served_model *model, const struct model_origin *origin,
                        gpud_error *err)
{
    model->holds = 1;
    list_init(&model->runners);
    list_init(&model->waiting);
    list_init(&model->failures);
    struct start s = {model, origin->spare_weights};
    if (s.spare_weights)
        plan_cache_leave(s.spare_weights);
    gpud_status status = origin->is_lazy ? GPUD_OK : add_plans(&s, origin, err);
    region_free(&s.inheritance.memory);
    plan_free(s.guess);
    if (s.spare_weights)
        model_clear(s.spare_weights);
    if (status == GPUD_OK) {
        plan_cache_enter(model);
        plan_cache_trim(model);
    }
    return status;
}
