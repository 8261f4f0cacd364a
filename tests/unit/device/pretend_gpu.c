#include "pretend_gpu.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"

#define DEVICE_BIT ((uintptr_t)1 << 60)
#define WEIGHTS 16
#define POISONED_BYTES (256 * KIB)

struct pretend_gpu gpu = {.allocations_left = -1};

struct program_on_gpu {
    struct executable *on_cpu;
    const struct signature *signature;
    bool is_quick;
    size_t weight_count;
};

static struct backend *cpu;

static struct {
    struct executable *executable;
    struct launch launch;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    void *const *unit_inputs[MAX_PORTS], *const *unit_outputs[MAX_PORTS];
    bool has_missed;
} streams[MAX_STREAMS];

/* The batch that was launched ahead. */
static struct {
    struct executable *executable;
    int stream;
    struct launch launch;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
} gate;

static bool allocation_fails(void)
{
    gpu.allocations++;
    return gpu.allocations_left-- == 0;
}

/* The linker sends the host's allocations here. NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_malloc(size_t bytes), *__wrap_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes), *__wrap_calloc(size_t count, size_t bytes);
void *__real_realloc(void *old, size_t bytes), *__wrap_realloc(void *old, size_t bytes);

void *__wrap_malloc(size_t bytes)
{
    return allocation_fails() ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    return allocation_fails() ? NULL : __real_calloc(count, bytes);
}

void *__wrap_realloc(void *old, size_t bytes)
{
    return allocation_fails() ? NULL : __real_realloc(old, bytes);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void *other_side(void *address)
{
    return (void *)((uintptr_t)address ^ DEVICE_BIT);
}

static gpud_status allocate(struct backend *self, size_t bytes, void **memory, gpud_error *err)
{
    if (allocation_fails() || cpu->ops->allocate(cpu, bytes, memory, err) != GPUD_OK)
        return error_no_memory(err);
    memset(*memory, POISON, min_size(bytes, POISONED_BYTES));
    *memory = other_side(*memory);
    return GPUD_OK;
}

static void release(struct backend *self, void *memory)
{
    cpu->ops->release(cpu, other_side(memory));
}

static gpud_status copy(void *to, const void *from, size_t bytes, gpud_error *err)
{
    gpu.copies++;
    while (gpu.hold_copies)
        sched_yield();
    if (gpu.lost)
        return error_set(err, GPUD_UNAVAILABLE, "the pretend GPU is lost, as asked");
    if (allocation_fails())
        return error_no_memory(err);
    return from ? cpu->ops->upload(cpu, to, from, bytes, err) : cpu->ops->zero(cpu, to, bytes, err);
}

static gpud_status upload(struct backend *self, void *memory, const void *host, size_t bytes,
                          gpud_error *err)
{
    return copy(other_side(memory), host, bytes, err);
}

static gpud_status download(struct backend *self, void *host, const void *memory, size_t bytes,
                            gpud_error *err)
{
    return copy(host, other_side((void *)memory), bytes, err);
}

static gpud_status zero(struct backend *self, void *memory, size_t bytes, gpud_error *err)
{
    return copy(other_side(memory), NULL, bytes, err);
}

static gpud_status pin(struct backend *self, void *host, size_t bytes, void **address,
                       gpud_error *err)
{
    if (allocation_fails())
        return error_no_memory(err);
    *address = other_side(host);
    gpu.pins++;
    return GPUD_OK;
}

static void unpin(struct backend *self, void *host)
{
    gpu.pins--;
}

static gpud_status make_executable(const struct plan *plan, const struct binding *binding,
                                   bool is_quick, struct executable **out, gpud_error *err)
{
    struct program_on_gpu *program = malloc(sizeof *program);
    if (!program)
        return error_no_memory(err);
    program->signature = plan->signature;
    program->is_quick = is_quick;
    program->weight_count = plan->weight_count;
    void *weights[WEIGHTS];
    if (plan->weight_count > WEIGHTS)
        abort();
    for (size_t i = 0; i < plan->weight_count; i++)
        weights[i] = other_side(binding->weights[i]);
    struct binding on_host = {weights, {other_side(binding->arenas[0])}};
    gpud_status status = cpu->ops->prepare(cpu, plan, &on_host, &program->on_cpu, err);
    if (status == GPUD_OK)
        *out = (struct executable *)program;
    else
        free(program);
    return status;
}

static void make_trial(const struct device_call *device)
{
    device->hold_batches(device->self, true);
    const long launches = gpu.launches;
    gpu.trials++;
    while (gpu.hold_trials)
        sched_yield();
    gpu.disturbed_trials += gpu.running_batches > 0 || gpu.launches != launches;
    device->hold_batches(device->self, false);
}

static gpud_status prepare(struct backend *self, const struct plan *plan,
                           const struct binding *binding, struct executable **out, gpud_error *err)
{
    gpu.prepares++;
    while (gpu.hold_prepares) {
        if (gpu.has_tiers && compile_watch_check(binding->watch, err) != GPUD_OK)
            return err->status;
        if (gpu.makes_trials)
            make_trial(&binding->on_device);
        sched_yield();
    }
    return make_executable(plan, binding, false, out, err);
}

static bool is_slow_to_prepare(struct backend *self, const struct plan *plan)
{
    return gpu.has_tiers;
}

static gpud_status prepare_quick(struct backend *self, const struct plan *plan,
                                 const struct binding *binding, struct executable **out,
                                 gpud_error *err)
{
    gpud_status status = gpu.declines_quick ? error_set(err, GPUD_UNSUPPORTED, "not that one")
                                            : make_executable(plan, binding, true, out, err);
    gpu.quick_executables += status == GPUD_OK;
    return status;
}

static void destroy(struct backend *self, struct executable *executable)
{
    gpu.quick_executables -= ((struct program_on_gpu *)executable)->is_quick;
    cpu->ops->destroy(cpu, ((struct program_on_gpu *)executable)->on_cpu);
    free(executable);
}

static void *checked_address(void *address)
{
    if ((uintptr_t)address % LAUNCH_ALIGNMENT != 0)
        abort();
    return other_side(address);
}

/* Rewrites the tables where they lie, since they last only for this batch. */
static void *const *const *translate_tables(void *const *const *tables, size_t count, int64_t units,
                                            void *const **out)
{
    for (size_t i = 0; tables && i < count; i++) {
        void **table = (void **)(out[i] = tables[i]);
        for (int64_t unit = 0; table && unit < units; unit++)
            table[unit] = table[unit] ? other_side(table[unit]) : NULL;
    }
    return tables ? out : NULL;
}

static gpud_status launch(struct backend *self, struct executable *executable, int index,
                          const struct launch *work, gpud_error *err)
{
    const struct program_on_gpu *program = (struct program_on_gpu *)executable;
    if (streams[index].executable || (gate.executable && gate.stream == index))
        abort();
    for (size_t i = 0; i < program->signature->input_count; i++)
        streams[index].inputs[i] = checked_address(work->inputs[i]);
    for (size_t i = 0; i < program->signature->output_count; i++)
        streams[index].outputs[i] = checked_address(work->outputs[i]);
    streams[index].executable = program->on_cpu;
    streams[index].launch = (struct launch){work->units, streams[index].inputs,
                                            streams[index].outputs, checked_address(work->faults)};
    streams[index].launch.unit_inputs =
        translate_tables(work->unit_inputs, program->signature->input_count, work->units,
                         streams[index].unit_inputs);
    streams[index].launch.unit_outputs =
        translate_tables(work->unit_outputs, program->signature->output_count, work->units,
                         streams[index].unit_outputs);
    void *const *weights;
    if (work->unit_weights)
        translate_tables(&work->unit_weights, 1, work->units * (int64_t)program->weight_count,
                         &weights);
    streams[index].launch.unit_weights = work->unit_weights;
    gpu.last_units = work->units;
    gpu.last_stream = index;
    gpu.last_input = streams[index].inputs[0];
    gpu.last_output = streams[index].outputs[0];
    gpu.quick_launches += program->is_quick;
    gpu.running_batches++;
    gpu.launches++;
    return GPUD_OK;
}

static bool launch_ahead(struct backend *self, struct executable *executable, int index,
                         const struct launch *work)
{
    const struct signature *signature = ((struct program_on_gpu *)executable)->signature;
    if (gate.executable)
        abort();
    gate.executable = executable;
    gate.stream = index;
    gate.launch = (struct launch){work->units, gate.inputs, gate.outputs, work->faults};
    memcpy(gate.inputs, work->inputs, signature->input_count * sizeof(void *));
    memcpy(gate.outputs, work->outputs, signature->output_count * sizeof(void *));
    gpu.launches_ahead++;
    return true;
}

static void decide_gate(struct backend *self, int index, bool opens)
{
    struct executable *executable = gate.executable;
    if (!executable || gate.stream != index || streams[index].executable)
        abort();
    gate.executable = NULL;
    gpu.withdrawals += !opens;
    streams[index].has_missed = gpu.misses_gates;
    if (opens && !streams[index].has_missed)
        launch(self, executable, index, &gate.launch, NULL);
}

static bool missed_gate(struct backend *self, int index)
{
    return streams[index].has_missed;
}

static gpud_status poll_stream(struct backend *self, int index, bool *done, gpud_error *err)
{
    struct executable *executable = streams[index].executable;
    *done = !gpu.hold_batches;
    if (gpu.lost) {
        streams[index].executable = NULL;
        return error_set(err, GPUD_INTERNAL, "the pretend GPU is lost, as asked");
    }
    if (!*done) {
        sched_yield();
        return GPUD_OK;
    }
    if (!executable)
        return GPUD_OK;
    streams[index].executable = NULL;
    gpu.running_batches--;
    if (gpu.is_failing)
        gpu.lost = true;
    return cpu->ops->launch(cpu, executable, 0, &streams[index].launch, err);
}

static void close_gpu(struct backend *self)
{
    cpu->ops->close(cpu);
    gate.executable = NULL;
    for (size_t i = 0; i < MAX_STREAMS; i++)
        streams[i].executable = NULL;
}

gpud_status pretend_gpu_open(const struct backend_options *options, struct backend **out,
                             gpud_error *err)
{
    static struct backend_ops ops;
    static struct backend backend;
    gpud_status status = cpu_backend_open(options->precision, &cpu, err);
    if (status != GPUD_OK)
        return status;
    ops = *cpu->ops;
    ops.allocate = allocate;
    ops.release = release;
    ops.upload = upload;
    ops.download = download;
    ops.zero = zero;
    ops.pin = pin;
    ops.unpin = unpin;
    ops.prepare = prepare;
    ops.is_slow_to_prepare = is_slow_to_prepare;
    ops.prepare_quick = prepare_quick;
    ops.destroy = destroy;
    ops.launch = launch;
    ops.launch_ahead = launch_ahead;
    ops.decide_gate = decide_gate;
    ops.missed_gate = missed_gate;
    ops.poll = poll_stream;
    ops.close = close_gpu;
    backend = *cpu;
    backend.ops = &ops;
    backend.streams = MAX_STREAMS;
    backend.launch_blocks = false;
    *out = &backend;
    return GPUD_OK;
}
