/* model_bindings.c: the shapes that each padded plan has been proved to serve. */
#include <search.h>
#include <stdlib.h>

#include "device/plans/runner.h"
#include "device/state.h"

/* For each runner. Beyond it, the oldest go, and are proved again if they come back. */
#define MAX_BINDING_BYTES (8 * MIB)

struct bind_job {
    struct task task;
    struct runner *runner;
    struct shape_binding *binding;
    struct plan_sizes *sizes;
    struct argument call[];
};

/* The number of rows is left out, since one binding serves any. */
static struct digest digest_shapes(const struct plan *plan, const struct argument *call)
{
    struct digest d = {0};
    for (size_t i = 0; i < plan_input_count(plan); i++) {
        for (int axis = 0; plan->inputs[i].padded_axes >> axis; axis++) {
            if (plan->inputs[i].padded_axes >> axis & 1)
                digest_add_word(&d, (uint64_t)call[i].shape.dims[axis]);
        }
    }
    return d;
}

struct shape_binding *binding_find(const struct runner *runner, const struct argument *call)
{
    const struct digest shapes = digest_shapes(runner->plan, call);
    struct shape_binding *const *found = tfind(&shapes, &runner->use.bindings, digest_compare);
    return found ? *found : NULL;
}

static void count_bytes(struct runner *runner, size_t bytes)
{
    runner->use.binding_bytes += bytes;
    runner->model->device->stats->plan_host_bytes += bytes;
}

static void remove_binding(struct runner *runner, struct shape_binding *binding)
{
    count_bytes(runner, 0 - sizeof *binding - (binding->sizes ? binding->sizes->bytes : 0));
    tdelete(binding, &runner->use.bindings, digest_compare);
    list_remove(&binding->in_runner);
    free(binding->sizes);
    free(binding);
}

void bindings_free(struct runner *runner)
{
    while (runner->use.bindings)
        remove_binding(runner,
                       CONTAINER_OF(runner->use.by_age.next, struct shape_binding, in_runner));
}

static bool is_in_use(const struct device *device, const struct shape_binding *binding)
{
    LIST_EACH (link, &device->requests) {
        const struct request *request = CONTAINER_OF(link, struct request, in_device);
        if (request->runner && binding->sizes && request->fit.sizes == binding->sizes)
            return true;
    }
    return binding->state == BINDING_PENDING;
}

static struct shape_binding *new_binding(struct runner *runner, const struct argument *call)
{
    if (!runner->use.bindings)
        list_init(&runner->use.by_age);
    LIST_EACH (link, &runner->use.by_age) {
        struct shape_binding *oldest = CONTAINER_OF(link, struct shape_binding, in_runner);
        if (runner->use.binding_bytes <= MAX_BINDING_BYTES)
            break;
        if (!is_in_use(runner->model->device, oldest))
            remove_binding(runner, oldest);
    }
    struct shape_binding *binding = malloc(sizeof *binding);
    if (binding)
        *binding = (struct shape_binding){digest_shapes(runner->plan, call)};
    if (!binding || !tsearch(binding, &runner->use.bindings, digest_compare)) {
        free(binding);
        return NULL;
    }
    list_append(&runner->use.by_age, &binding->in_runner);
    count_bytes(runner, sizeof *binding);
    return binding;
}

static void settle(struct runner *runner, struct shape_binding *binding, struct plan_sizes *sizes)
{
    binding->state = sizes ? BINDING_PROVED : BINDING_REFUSED;
    binding->sizes = sizes;
    count_bytes(runner, sizes ? sizes->bytes : 0);
}

struct shape_binding *binding_add(struct runner *runner, const struct argument *call,
                                  struct plan_sizes *sizes)
{
    struct shape_binding *binding = new_binding(runner, call);
    if (binding)
        settle(runner, binding, sizes);
    else
        free(sizes);
    return binding;
}

static void end_binding(struct task *task)
{
    struct bind_job *job = CONTAINER_OF(task, struct bind_job, task);
    struct served_model *model = job->runner->model;
    settle(job->runner, job->binding, job->sizes);
    job->runner->use.pending_bindings--;
    free(job);
    model_route_waiting(model, false);
    model->device->compiles--;
    model_drop(model);
}

/* A failure of any kind sends the shape to a compile, which will say what is wrong with it. */
static void run_binding(struct task *task)
{
    struct bind_job *job = CONTAINER_OF(task, struct bind_job, task);
    struct served_model *model = job->runner->model;
    struct compile_watch watch = {false, clock_now_ns() + model->device->plans.compile_timeout_ns};
    struct target target = model->target;
    target.watch = &watch;
    plan_bind(job->runner->plan, model->source, &target, job->call, &job->sizes, NULL);
    job->task.run = end_binding;
    device_post(model->device, &job->task);
}

bool binding_start(struct runner *runner, const struct request *request)
{
    const size_t count = plan_input_count(runner->plan);
    struct bind_job *job = malloc(sizeof *job + count * sizeof *job->call);
    struct shape_binding *binding = job ? new_binding(runner, request->arguments) : NULL;
    if (!binding) {
        free(job);
        return false;
    }
    *job = (struct bind_job){{.run = run_binding}, runner, binding};
    for (size_t i = 0; i < count; i++)
        job->call[i] = (struct argument){request->arguments[i].dtype, request->arguments[i].shape};
    runner->use.pending_bindings++;
    runner->model->device->compiles++;
    model_hold(runner->model);
    workers_post(runner->model->device->plans.binders, &job->task);
    return true;
}
