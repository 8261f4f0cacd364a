#include "device/plans/runner.h"

#include <search.h>
#include <stdlib.h>

#include "device/memory/blocks.h"
#include "device/scheduling/cached_rows.h"

struct weight {
    struct digest id; /* First, so that a pointer to an id can be searched for. */
    struct served_model *owner;
    struct pool_block *block; /* NULL if the model's source lends it. */
    size_t users;
    bool uploaded; /* Only the loader that is making a runner of the model looks at it. */
};

/* What the device thread lends for a runner. */
struct loan {
    struct runner *runner;
    bool is_tuned; /* Then it needs no scratch memory. */
    struct pool_block *scratch;
    gpud_status status;
    gpud_error *err;
};

/* A weight is missing from the tree if inserting it failed, and another with the same id may be
 * there. So the pointers are compared. */
static void leave_owner(struct weight *weight)
{
    struct served_model *owner = weight->owner;
    struct weight *const *found = tfind(weight, &owner->weights, digest_compare);
    if (found && *found == weight)
        tdelete(weight, &owner->weights, digest_compare);
    if (weight->block)
        owner->weight_bytes -= weight->block->bytes;
}

static void drop_weight(struct weight *weight)
{
    if (!weight || --weight->users > 0)
        return;
    leave_owner(weight);
    pool_free(&weight->owner->device->pool, weight->block);
    free(weight);
}

static bool is_lent(const struct served_model *model, const struct plan_weight *wanted)
{
    for (size_t i = 0; model->target.reads_host && i < model->source->lent_count; i++) {
        if (model->source->lent[i] == wanted->origin)
            return true;
    }
    return false;
}

/* Even on failure, `*out` is NULL or must be dropped. */
static gpud_status take_weight(struct served_model *model, const struct plan_weight *wanted,
                               struct weight **out, gpud_error *err)
{
    struct weight *const *found = tfind(&wanted->id, &model->weights, digest_compare);
    if (found) {
        *out = *found;
        (*out)->users++;
        return GPUD_OK;
    }
    struct weight *weight = *out = malloc(sizeof *weight);
    if (!weight)
        return error_no_memory(err);
    *weight = (struct weight){.id = wanted->id, .owner = model, .users = 1};
    if (!tsearch(weight, &model->weights, digest_compare))
        return error_no_memory(err);
    weight->uploaded = is_lent(model, wanted);
    if (weight->uploaded)
        return GPUD_OK;
    gpud_status status = pool_alloc(&model->device->pool, wanted->bytes, &weight->block, err);
    if (status == GPUD_OK)
        model->weight_bytes += weight->block->bytes;
    return status;
}

static gpud_status lend_weights(struct runner *runner, gpud_error *err)
{
    const struct plan *plan = runner->plan;
    for (size_t i = 0; i < plan->weight_count; i++) {
        if (runner->weights[i])
            continue;
        gpud_status status =
            take_weight(runner->model, &plan->weights[i], &runner->weights[i], err);
        if (status != GPUD_OK) {
            drop_weight(runner->weights[i]);
            runner->weights[i] = NULL;
            error_prefix(err, "the weights need %s", bytes_label(runner->weight_bytes).chars);
            return status;
        }
        const struct pool_block *block = runner->weights[i]->block;
        runner->weight_addresses[i] = block ? block->memory : (void *)plan->weights[i].origin;
    }
    return GPUD_OK;
}

/* After a failure it may be called again, and then keeps the weights that it had got. */
static void lend(void *argument)
{
    struct loan *loan = argument;
    struct runner *runner = loan->runner;
    struct device *device = runner->model->device;
    blocks_drop_arenas(device, runner->arena_block);
    pool_free(&device->pool, loan->scratch);
    runner->arena_block = NULL;
    loan->scratch = NULL;
    loan->status = lend_weights(runner, loan->err);
    if (loan->status != GPUD_OK)
        return;
    size_t bytes = device->backend->ops->arena_bytes(device->backend, runner->plan);
    loan->status = blocks_take_arenas(device, bytes, &runner->arena_block, loan->err);
    if (loan->status == GPUD_OK && !loan->is_tuned)
        loan->status =
            pool_alloc(&device->pool, backend_scratch_bytes(device->backend, runner->plan),
                       &loan->scratch, loan->err);
    if (loan->status != GPUD_OK)
        error_prefix(loan->err, "activations need %d times %s, or less with a lower max-batch",
                     device->backend->streams + 1, bytes_label(bytes).chars);
}

static void return_scratch(void *argument)
{
    struct loan *loan = argument;
    pool_free(&loan->runner->model->device->pool, loan->scratch);
}

static void return_loan(void *argument)
{
    struct runner *runner = argument;
    for (size_t i = 0; runner->weights && i < runner->plan->weight_count; i++)
        drop_weight(runner->weights[i]);
    blocks_drop_arenas(runner->model->device, runner->arena_block);
}

static gpud_status upload_piece(void *context, size_t offset, const void *data, size_t bytes,
                                gpud_error *err)
{
    const struct weight *weight = context;
    struct backend *backend = weight->owner->device->backend;
    return backend->ops->upload(backend, (char *)weight->block->memory + offset, data, bytes, err);
}

gpud_status runner_upload(struct runner *runner, const struct plan *plan, gpud_error *err)
{
    gpud_status status = GPUD_OK;
    for (size_t i = 0; status == GPUD_OK && i < plan->weight_count; i++) {
        struct weight *weight = runner->weights[i];
        if (!weight->uploaded)
            status = plan_stream_weight(plan, i, upload_piece, weight, err);
        weight->uploaded = status == GPUD_OK;
    }
    return status;
}

static void init_queues(struct runner *runner)
{
    plan_queues_init(&runner->queues, runner->plan->max_units, runner->model->usage);
    plan_queues_delay(&runner->queues, runner->model->batch_delay_ns);
    plan_queues_group(&runner->queues, plan_group_queues(runner));
}

static bool hand_over_weight(struct weight *weight, struct served_model *model, struct digest id)
{
    if (!weight->block)
        return false;
    if (weight->owner == model)
        return digest_equal(weight->id, id);
    leave_owner(weight);
    weight->id = id;
    weight->owner = model;
    weight->uploaded = false;
    model->weight_bytes += weight->block->bytes;
    /* If this fails, later plans do not share it. */
    tsearch(weight, &model->weights, digest_compare);
    return true;
}

bool runner_hand_over(struct runner *runner, struct served_model *model, const struct plan *plan)
{
    for (size_t i = 0; i < plan->weight_count; i++) {
        if (!hand_over_weight(runner->weights[i], model, plan->weights[i].id))
            return false;
    }
    list_remove(&runner->in_model);
    runner->model = model;
    runner->plan->signature = plan->signature;
    init_queues(runner);
    return true;
}

/* Returns where the ports end. A sum too large for memory stays too large, and does not wrap. */
static size_t lay_out_ports(struct runner *runner, const struct plan_port *ports, size_t count,
                            size_t *offsets, size_t offset)
{
    const size_t too_large = SIZE_MAX / 4 / MAX_PORTS;
    size_t units = (size_t)runner->plan->max_units;
    for (size_t i = 0; i < count; i++) {
        size_t unit_bytes = min_size(ports[i].unit_bytes, too_large / units);
        offsets[i] = offset;
        offset += align_up(unit_bytes * units, ARENA_ALIGNMENT);
        runner->unit_bytes += unit_bytes;
    }
    return offset;
}

static gpud_status take_staging(struct runner *runner, gpud_error *err)
{
    const struct plan *plan = runner->plan;
    size_t inputs = plan->signature->input_count, outputs = plan->signature->output_count;
    free(runner->input_offsets);
    runner->unit_bytes = 0;
    runner->input_offsets = malloc((inputs + outputs + 1) * sizeof(size_t));
    if (!runner->input_offsets)
        return error_no_memory(err);
    runner->output_offsets = runner->input_offsets + inputs;
    size_t offset = lay_out_ports(runner, plan->inputs, inputs, runner->input_offsets, 0);
    runner->faults_offset =
        lay_out_ports(runner, plan->outputs, outputs, runner->output_offsets, offset);
    size_t units = (size_t)plan->max_units;
    runner->seeds_offset =
        runner->faults_offset + align_up(units * sizeof(uint32_t), ARENA_ALIGNMENT);
    runner->tables_offset = runner->seeds_offset + units * sizeof(uint64_t);
    runner->unit_weights_offset =
        runner->tables_offset + (inputs + outputs) * units * sizeof(void *);
    size_t bytes = runner->unit_weights_offset +
                   (size_t)runner_mixed_units(runner) * plan->weight_count * sizeof(void *);
    gpud_status status =
        blocks_take_staging(runner->model->device, bytes, &runner->staging_block, err);
    if (status == GPUD_OK)
        runner->staging = runner->staging_block->staging;
    return status;
}

/* Evicting is no use to a plan that would not fit in an empty pool. */
static bool could_fit(const struct runner *runner)
{
    const struct device *device = runner->model->device;
    double bytes = (double)device->backend->ops->arena_bytes(device->backend, runner->plan) *
                   (device->backend->streams + 1);
    return bytes + (double)runner->weight_bytes <= (double)device->stats->pool_limit_bytes &&
           runner->unit_bytes <= device->pinned_limit_bytes / (size_t)device->backend->streams;
}

static gpud_status build(struct runner *runner, struct patience patience, gpud_error *err)
{
    struct device *device = runner->model->device;
    runner->weights = calloc(runner->plan->weight_count + 1, sizeof *runner->weights);
    runner->weight_addresses = calloc(runner->plan->weight_count + 1, sizeof(void *));
    if (!runner->weights || !runner->weight_addresses)
        return error_no_memory(err);

    /* Opponents that come back side by side would evict all the others for their scratch memory. */
    struct loan loan = {
        runner, device->backend->ops->prepare_quick && !tuning_is_needed(device, runner->plan),
        .err = err};
    gpud_status status;
    do {
        device_call(device, lend, &loan);
        status = loan.status == GPUD_OK ? take_staging(runner, err) : loan.status;
    } while (status == GPUD_NO_MEMORY && could_fit(runner) &&
             (plan_cache_evict(runner->model) || tunings_await_memory(device)));
    if (status == GPUD_OK)
        status = runner_upload(runner, runner->plan, err);
    plan_drop_graph(runner->plan);
    if (status == GPUD_OK)
        return tuning_prepare(runner, loan.scratch, patience, err);
    device_call(device, return_scratch, &loan);
    return status;
}

gpud_status runner_new(struct served_model *model, struct plan *plan, struct patience patience,
                       struct runner **out, gpud_error *err)
{
    struct runner *runner = calloc(1, sizeof *runner);
    if (!runner) {
        plan_free(plan);
        return error_no_memory(err);
    }
    runner->model = model;
    runner->plan = plan;
    runner->digest = plan_digest(plan);
    for (size_t i = 0; i < plan->weight_count; i++)
        runner->weight_bytes += plan->weights[i].bytes;
    init_queues(runner);
    gpud_status status = find_sampled_outputs(plan, runner->is_sampled, err);
    if (status == GPUD_OK)
        status = build(runner, patience, err);
    if (status == GPUD_OK)
        status = plan_group_join(runner, err);
    if (status == GPUD_OK)
        *out = runner;
    else
        runner_free(runner);
    return status;
}

size_t runner_peak_bytes(const struct runner *runner)
{
    const struct backend *backend = runner->model->device->backend;
    return runner->weight_bytes + backend_scratch_bytes(backend, runner->plan) +
           backend->ops->arena_bytes(backend, runner->plan) * (size_t)backend->streams;
}

struct pool_range runner_slab(const struct runner *runner)
{
    for (size_t i = 0; i < runner->plan->weight_count; i++) {
        if (runner->weights[i]->block)
            return pool_slab_of(runner->weights[i]->block);
    }
    return (struct pool_range){0};
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    struct device *device = runner->model->device;
    tuning_stop(runner);
    plan_group_leave(runner);
    if (runner->executable)
        device->backend->ops->destroy(device->backend, runner->executable);
    device_call(device, return_loan, runner);
    blocks_drop_staging(device, runner->staging_block);
    plan_free(runner->plan);
    free(runner->input_offsets);
    free(runner->weight_addresses);
    free(runner->weights);
    free(runner);
}
