/* model_start.c: gives a new version its plans, before the device thread sees it. */
#include <string.h>

#include "device/plans/runner.h"
#include "device/state.h"

/* The plans of the version before, as calls that would compile to them. */
struct inheritance {
    const struct served_model *from;
    size_t count;
    struct argument *calls[MAX_PLANS];
    struct digest digests[MAX_PLANS];
    bool has_more_range[MAX_PLANS];
    struct region memory;
    bool out_of_memory;
};

struct start {
    struct served_model *model;
    struct served_model *spare_weights;
    struct inheritance inheritance;
};

static struct argument *call_of(const struct plan *plan, struct region *memory)
{
    struct argument *call = region_alloc(memory, plan->signature->input_count + 1, sizeof *call);
    for (size_t i = 0; call && i < plan->signature->input_count; i++) {
        const struct plan_port *port = &plan->inputs[i];
        call[i] = (struct argument){port->dtype, port->shape};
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
    LIST_EACH (link, &h->from->runners) {
        const struct runner *runner = CONTAINER_OF(link, struct runner, in_model);
        if (h->count == MAX_PLANS)
            return;
        h->digests[h->count] = runner->digest;
        h->has_more_range[h->count] = model_plan_has_more_range(h->from, runner->plan);
        h->calls[h->count] = call_of(runner->plan, &h->memory);
        h->out_of_memory |= !h->calls[h->count++];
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
        if (digest_equal(runner->digest, digest) && runner_hand_over(runner, s->model, plan))
            return runner;
    }
    return NULL;
}

/* Takes the plan, even on failure. */
static gpud_status add_plan(struct start *s, struct plan *plan, gpud_error *err)
{
    struct served_model *model = s->model;
    struct digest digest = plan_digest(plan);
    bool inherited = false;
    for (size_t i = 0; i < s->inheritance.count; i++)
        inherited |= digest_equal(s->inheritance.digests[i], digest);
    model->has_same_plans |= inherited;

    gpud_status status;
    struct runner *runner = take_from_spare(s, plan, digest);
    if (runner) {
        status = runner_upload(runner, plan, err);
        plan_free(plan);
        if (status != GPUD_OK)
            runner_free(runner);
        model->reused_plans += status == GPUD_OK;
    } else {
        /* The spare is of another network, and its memory may be needed. */
        if (s->spare_weights && !model->has_same_plans) {
            model_clear(s->spare_weights);
            s->spare_weights = NULL;
        }
        status = runner_new(model, plan, &runner, err);
    }
    if (status == GPUD_OK)
        model_add_runner(model, runner);
    return status;
}

static gpud_status add_trial(struct start *s, gpud_error *err)
{
    struct served_model *model = s->model;
    struct plan *plan = NULL;
    bool guessed = false;
    struct target target = model_target(model, false);
    gpud_status status = compile_trial(model->source, &target, &plan, &guessed, err);
    if (status != GPUD_OK || !plan)
        return status;
    model_fit_plan(model, plan);
    if (!guessed)
        return add_plan(s, plan, err);
    plan_free(plan);
    return GPUD_OK;
}

/* A plan with a key serves only calls that have the data to compare with it. */
static bool serves(const struct plan *plan, const struct argument *call, struct fit fit)
{
    for (size_t i = 0; i < plan->signature->input_count; i++) {
        if (plan->inputs[i].key && !call[i].data)
            return false;
    }
    return plan_match(plan, call, &fit);
}

static gpud_status add_call(struct start *s, const struct argument *call, bool needs_range,
                            gpud_error *err)
{
    struct served_model *model = s->model;
    struct fit fit;
    gpud_status status = signature_check(&model->source->signature, call, &fit, err);
    if (status != GPUD_OK || model->plan_count == MAX_PLANS)
        return status;
    LIST_EACH (link, &model->runners) {
        const struct plan *known = CONTAINER_OF(link, struct runner, in_model)->plan;
        if (model_plan_has_more_range(model, known) == needs_range && serves(known, call, fit))
            return GPUD_OK;
    }
    struct plan *plan;
    struct target target = model_target(model, needs_range);
    status = compile(model->source, &target, call, &plan, err);
    if (status != GPUD_OK)
        return status;
    model_fit_plan(model, plan);
    return add_plan(s, plan, err);
}

/* The new version need not take the calls that the old one did. It fails only if there is no room
 * for any plan at all. */
static gpud_status add_inherited(struct start *s, gpud_error *err)
{
    for (size_t i = 0; i < s->inheritance.count; i++) {
        bool needs_range =
            s->inheritance.has_more_range[i] && s->model->target.precision == PRECISION_FP16;
        if (add_call(s, s->inheritance.calls[i], needs_range, err) == GPUD_NO_MEMORY)
            return s->model->plan_count > 0 ? GPUD_OK : GPUD_NO_MEMORY;
    }
    return GPUD_OK;
}

static gpud_status add_plans(struct start *s, const struct model_origin *origin, gpud_error *err)
{
    size_t input_count = s->model->source->signature.input_count;
    s->inheritance.from = origin->previous;
    if (origin->previous && origin->previous->source->signature.input_count == input_count)
        device_call(s->model->device, note_plans, &s->inheritance);
    if (s->inheritance.out_of_memory)
        return error_no_memory(err);

    gpud_status status = add_trial(s, err);
    for (size_t i = 0; status == GPUD_OK && i < origin->call_count; i++) {
        status = add_call(s, origin->calls + i * input_count, false, err);
        if (status != GPUD_OK)
            error_prefix(err, "warm-up call %zu", i + 1);
    }
    return status == GPUD_OK ? add_inherited(s, err) : status;
}

gpud_status model_start(struct served_model *model, const struct model_origin *origin,
                        gpud_error *err)
{
    model->holds = 1;
    list_init(&model->runners);
    list_init(&model->waiting);
    struct start s = {model, origin->spare_weights};
    gpud_status status = add_plans(&s, origin, err);
    region_free(&s.inheritance.memory);
    if (s.spare_weights)
        model_clear(s.spare_weights);
    return status;
}
