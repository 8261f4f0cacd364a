#include "device/plans/model.h"

#include <stdlib.h>
#include <string.h>

#include "device/plans/runner.h"
#include "device/state.h"

/* An estimate of the host memory that a backend keeps for one step on one stream. */
#define BACKEND_STEP_BYTES (16 * KIB)

static bool have_rows_first(const struct plan_port *ports, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (ports[i].row_axis != 0)
            return false;
    }
    return true;
}

void model_fit_plan(struct served_model *model, struct plan *plan)
{
    if (model->max_units > 0)
        plan->max_units = min_i64(plan->max_units, model->max_units);
    if (model->summary)
        return;
    const char *reason = plan->batching_reason ? plan->batching_reason : "";
    size_t bytes = strlen(reason) + 1;
    struct batching_summary *summary = malloc(sizeof *summary + bytes);
    if (!summary)
        return;
    summary->batching = plan->batching;
    summary->max_units = plan->max_units;
    summary->rows_first = plan->batching == BATCH_ROWS &&
                          have_rows_first(plan->inputs, plan_input_count(plan)) &&
                          have_rows_first(plan->outputs, plan_output_count(plan));
    memcpy(summary->reason, reason, bytes);
    model->summary = summary;
}

gpud_status model_new_runner(struct served_model *model, struct plan *plan,
                             const struct argument *call, struct patience patience,
                             struct runner **out, gpud_error *err)
{
    const size_t count = plan_is_padded(plan) ? plan_input_count(plan) : 0;
    struct shape *shapes = count ? malloc(count * sizeof *shapes) : NULL;
    if (count && !shapes) {
        plan_free(plan);
        return error_no_memory(err);
    }
    for (size_t i = 0; i < count; i++)
        shapes[i] = call[i].shape;
    gpud_status status = runner_new(model, plan, patience, out, err);
    if (status != GPUD_OK) {
        free(shapes);
        return status;
    }
    (*out)->use.call_shapes = shapes;
    (*out)->use.host_bytes = plan_host_bytes(plan) + plan->program.step_count * BACKEND_STEP_BYTES *
                                                         (size_t)model->device->backend->streams;
    model->device->stats->plan_host_bytes += (*out)->use.host_bytes;
    return GPUD_OK;
}

void model_add_runner(struct served_model *model, struct runner *runner)
{
    runner->use.serial = model->runners_added++;
    list_append(model->runners.next, &runner->in_model);
    model->plan_count++;
    model->peak_bytes = max_size(model->peak_bytes, runner_peak_bytes(runner));
}

void model_free_runner(struct runner *runner)
{
    bindings_free(runner);
    runner->model->device->stats->plan_host_bytes -= runner->use.host_bytes;
    free(runner->use.call_shapes);
    runner_free(runner);
}

/* By now, the device thread has opened every request that found the model by a handle. */
static void drop_first_hold(struct task *task)
{
    struct served_model *model = CONTAINER_OF(task, struct served_model, retire);
    model->is_retired = true;
    tunings_cancel(model->device, model);
    model_drop(model);
}

void model_retire(struct served_model *model, struct task *released)
{
    model->released = released;
    model->retire.run = drop_first_hold;
    device_post(model->device, &model->retire);
}

void model_clear(struct served_model *model)
{
    if (!model->device)
        return;
    plan_cache_leave(model);
    for (struct list *link; (link = list_pop(&model->runners));)
        model_free_runner(CONTAINER_OF(link, struct runner, in_model));
    compile_forget_failures(model);
    free(model->summary);
    *model = (struct served_model){0};
}

void model_route_waiting(struct served_model *model, bool for_compile)
{
    struct list woken;
    list_init(&woken);
    LIST_EACH (link, &model->waiting) {
        if (CONTAINER_OF(link, struct request, in_model)->awaits_compile == for_compile)
            list_move_to_end(&woken, link);
    }
    for (struct list *link; (link = list_pop(&woken));)
        model_route(CONTAINER_OF(link, struct request, in_model));
}
