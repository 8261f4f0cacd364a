#include "backend/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/profile.h"
#include "backend/cpu/steps.h"
#include "common/clock.h"
#include "common/splitmix.h"
#include "common/thread.h"

#define BATCH_FLOPS 2e9
#define FLOAT16_EXPONENT 0x7c00

/* No pool limits cpu_run_program(), and a file of a few bytes can ask it for any amount. */
#define MAX_RUN_BYTES (4 * GIB)

struct executable {
    const struct plan *plan;
    char *arena;
    void *weights[];
};

/* ---- Programs ---- */

char *batch_address(const struct batch_memory *memory, int buffer, int64_t unit)
{
    if (buffer == NO_BUFFER || memory->buffers[buffer].count == 0)
        return NULL;
    const struct buffer *b = &memory->buffers[buffer];
    const size_t skipped = (size_t)unit * buffer_bytes(b);
    switch (b->storage) {
    case STORAGE_INPUT:
        return (char *)memory->launch->inputs[b->index] + skipped;
    case STORAGE_OUTPUT:
        return (char *)memory->launch->outputs[b->index] + skipped;
    case STORAGE_ARENA:
        return memory->arena + b->offset * (size_t)memory->launch->units + skipped;
    default:
        return memory->weights[b->index];
    }
}

static size_t scratch_bytes(const struct step *step, const struct buffer *buffers, int64_t units)
{
    switch (step->kind) {
    case STEP_KERNEL:
        return kernel_scratch_bytes(&step->kernel, units);
    case STEP_MATMUL:
        return matmul_scratch_bytes(&step->matmul, buffers);
    case STEP_CONV:
        return conv_scratch_bytes(&step->conv, buffers);
    case STEP_SORT:
        return sort_scratch_bytes(&step->lines);
    default:
        return 0;
    }
}

/* The program's arena, and after it the scratch of its most demanding step. Never 0. */
static size_t working_bytes(const struct program *program, int64_t units)
{
    size_t scratch = 1;
    for (size_t i = 0; i < program->step_count; i++)
        scratch = max_size(scratch, scratch_bytes(&program->steps[i], program->buffers, units));
    return program->arena_bytes * (size_t)units + align_up(scratch, ARENA_ALIGNMENT);
}

static void run_steps(const struct step *steps, size_t count, const struct batch_memory *memory);

static bool any_is_active(const struct loop *loop, const struct batch_memory *memory)
{
    const char *active = batch_address(memory, loop->active, 0);
    for (int64_t unit = 0; active && unit < memory->launch->units; unit++) {
        if (active[unit])
            return true;
    }
    return !active;
}

static void fail_active_units(const struct loop *loop, const struct batch_memory *memory)
{
    const char *active = batch_address(memory, loop->active, 0);
    for (int64_t unit = 0; unit < memory->launch->units; unit++) {
        if (active[unit] && !memory->launch->faults[unit])
            memory->launch->faults[unit] = memory->loop_fault;
    }
}

static void run_loop(const struct step *step, struct batch_memory memory)
{
    const struct loop *loop = &step->loop;
    const uint64_t deadline_ns = loop->active == NO_BUFFER ? 0 : memory.launch->deadline_ns;
    for (memory.turn = 0; memory.turn < loop->trips && any_is_active(loop, &memory);
         memory.turn++) {
        if (memory.turn > 0 && deadline_ns && clock_now_ns() > deadline_ns) {
            fail_active_units(loop, &memory);
            return;
        }
        run_steps(step + 1, step->body_count, &memory);
    }
}

/* A kernel checks what it loads by itself. */
static void check_operands(const struct step *step, const struct batch_memory *memory)
{
    int reads[MAX_STEP_READS];
    for (int i = step_reads(step, reads); i-- > 0;) {
        const struct buffer *buffer = &memory->buffers[reads[i]];
        if (buffer->dtype != GPUD_FLOAT16 || buffer->storage != STORAGE_ARENA)
            continue;
        for (int64_t unit = 0; unit < memory->launch->units; unit++) {
            const uint16_t *bits = (const uint16_t *)batch_address(memory, reads[i], unit);
            bool overflows = false;
            for (int64_t j = 0; j < buffer->count; j++)
                overflows |= (bits[j] & FLOAT16_EXPONENT) == FLOAT16_EXPONENT;
            if (overflows)
                memory->launch->faults[unit] = memory->overflow_fault;
        }
    }
}

void run_step(const struct step *step, const struct batch_memory *memory)
{
    if (memory->overflow_fault && step->kind != STEP_KERNEL)
        check_operands(step, memory);
    switch (step->kind) {
    case STEP_KERNEL:
        run_kernel(&step->kernel, memory);
        break;
    case STEP_MATMUL:
        run_matmul(&step->matmul, memory);
        break;
    case STEP_CONV:
        run_conv(&step->conv, memory);
        break;
    case STEP_SCATTER:
        run_scatter(&step->scatter, memory);
        break;
    case STEP_SORT:
        run_sort(&step->lines, memory);
        break;
    case STEP_SCAN:
        run_scan(&step->lines, memory);
        break;
    case STEP_LOOP:
        run_loop(step, *memory);
        break;
    case STEP_REGION:
        run_steps(step + 1, step->body_count, memory);
        break;
    }
}

static void run_steps(const struct step *steps, size_t count, const struct batch_memory *memory)
{
    for (const struct step *step = steps; step < steps + count; step = step_after(step))
        run_step(step, memory);
}

/* Copies a port between its units' own addresses and the dense array that the steps use. */
static void move_units(const struct buffer *port, const struct launch *launch)
{
    bool is_input = port->storage == STORAGE_INPUT;
    void *const *const *tables = is_input ? launch->unit_inputs : launch->unit_outputs;
    char *dense = (is_input ? launch->inputs : launch->outputs)[port->index];
    size_t bytes = buffer_bytes(port);
    for (int64_t unit = 0; tables && tables[port->index] && bytes && unit < launch->units;
         unit++, dense += bytes) {
        void *own = tables[port->index][unit];
        if (own && is_input)
            memcpy(dense, own, bytes);
        else if (own && !(launch->faults && launch->faults[unit]))
            memcpy(own, dense, bytes);
    }
}

static void move_ports(const struct program *program, const struct launch *launch,
                       enum storage storage)
{
    for (size_t i = 0; i < program->buffer_count; i++) {
        if (program->buffers[i].storage == storage)
            move_units(&program->buffers[i], launch);
    }
}

struct batch_memory batch_memory_of(const struct program *program, void *const *weights,
                                    const struct launch *launch, void *arena)
{
    return (struct batch_memory){
        .buffers = program->buffers,
        .launch = launch,
        .weights = weights,
        .arena = arena,
        .scratch = (char *)arena + program->arena_bytes * (size_t)launch->units,
        .overflow_fault = program->overflow_fault,
        .loop_fault = program->loop_fault,
    };
}

static void run_program(const struct program *program, void *const *weights,
                        const struct launch *launch, void *arena)
{
    const struct batch_memory memory = batch_memory_of(program, weights, launch, arena);
    if (launch->unit_inputs)
        move_ports(program, launch, STORAGE_INPUT);
    run_steps(program->steps, program->step_count, &memory);
    if (launch->unit_outputs)
        move_ports(program, launch, STORAGE_OUTPUT);
}

gpud_status cpu_run_program(const struct program *program, void *const *weights,
                            const struct launch *launch, gpud_error *err)
{
    const size_t bytes = working_bytes(program, launch->units);
    if (bytes > MAX_RUN_BYTES)
        return error_set(err, GPUD_UNSUPPORTED, "computing a constant takes %s; the limit is %s",
                         bytes_label(bytes).chars, bytes_label(MAX_RUN_BYTES).chars);
    void *arena = NULL;
    if (posix_memalign(&arena, ARENA_ALIGNMENT, bytes) != 0)
        return error_set(err, GPUD_NO_MEMORY, "out of host memory: %zu bytes are needed", bytes);
    gemm_init();
    run_program(program, weights, launch, arena);
    free(arena);
    return GPUD_OK;
}

/* ---- The backend ---- */

/* Slabs are mapped, since malloc would keep them from the system once they are freed. Each has its
 * size in front. */
static gpud_status cpu_allocate(struct backend *self, size_t bytes, void **memory, gpud_error *err)
{
    size_t mapped_bytes = bytes + ARENA_ALIGNMENT;
    char *mapped =
        mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return error_set(err, GPUD_NO_MEMORY, "out of host memory: %zu bytes are needed", bytes);
    memcpy(mapped, &mapped_bytes, sizeof mapped_bytes);
    *memory = mapped + ARENA_ALIGNMENT;
    return GPUD_OK;
}

static void cpu_release(struct backend *self, void *memory)
{
    if (!memory)
        return;
    size_t *mapped = (size_t *)((char *)memory - ARENA_ALIGNMENT);
    munmap(mapped, *mapped);
}

static gpud_status cpu_pin(struct backend *self, void *host, size_t bytes, void **address,
                           gpud_error *err)
{
    *address = host;
    return GPUD_OK;
}

static void cpu_unpin(struct backend *self, void *host)
{
}

static gpud_status cpu_copy(struct backend *self, void *to, const void *from, size_t bytes,
                            gpud_error *err)
{
    memcpy(to, from, bytes);
    return GPUD_OK;
}

static gpud_status cpu_zero(struct backend *self, void *memory, size_t bytes, gpud_error *err)
{
    memset(memory, 0, bytes);
    return GPUD_OK;
}

static size_t cpu_arena_bytes(const struct backend *self, const struct plan *plan)
{
    return working_bytes(&plan->program, plan->max_units);
}

static gpud_status cpu_prepare(struct backend *self, const struct plan *plan,
                               const struct binding *binding, struct executable **out,
                               gpud_error *err)
{
    struct executable *executable =
        malloc(sizeof *executable + plan->weight_count * sizeof(void *));
    if (!executable)
        return error_no_memory(err);
    executable->plan = plan;
    executable->arena = binding->arenas[0];
    for (size_t i = 0; i < plan->weight_count; i++)
        executable->weights[i] = binding->weights[i];
    *out = executable;
    return GPUD_OK;
}

static void cpu_destroy(struct backend *self, struct executable *executable)
{
    free(executable);
}

/* Moves the ports' addresses and tables on to a later unit. */
static void aim_at_unit(const struct plan_port *ports, size_t count, int64_t unit,
                        void *const *addresses, void *const *const *tables, void **out,
                        void *const **out_tables)
{
    for (size_t i = 0; i < count; i++) {
        out[i] = (char *)addresses[i] + (size_t)unit * ports[i].unit_bytes;
        out_tables[i] = tables && tables[i] ? tables[i] + unit : NULL;
    }
}

static void *const *weights_of(const struct executable *executable, const struct launch *launch,
                               int64_t unit)
{
    return executable->plan->is_mixed
               ? launch->unit_weights + (size_t)unit * executable->plan->weight_count
               : executable->weights;
}

/* How many units from `first` on have the same weights. BLAS orders its sums by the size of the
 * whole product, so in a reproducible plan each unit gets products of its own. */
static int64_t run_length(const struct executable *executable, const struct launch *launch,
                          int64_t first)
{
    int64_t end = first + 1;
    while (end < launch->units && !executable->plan->reproducible &&
           memcmp((const void *)weights_of(executable, launch, first),
                  (const void *)weights_of(executable, launch, end),
                  executable->plan->weight_count * sizeof(void *)) == 0)
        end++;
    return end - first;
}

static void run_in_parts(const struct executable *executable, const struct launch *launch)
{
    const struct plan *plan = executable->plan;
    void *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    void *const *unit_inputs[MAX_PORTS], *const *unit_outputs[MAX_PORTS];
    struct launch part = *launch;
    for (int64_t unit = 0; unit < launch->units; unit += part.units) {
        aim_at_unit(plan->inputs, plan->signature->input_count, unit, launch->inputs,
                    launch->unit_inputs, inputs, unit_inputs);
        aim_at_unit(plan->outputs, plan->signature->output_count, unit, launch->outputs,
                    launch->unit_outputs, outputs, unit_outputs);
        part.units = run_length(executable, launch, unit);
        part.inputs = inputs;
        part.outputs = outputs;
        part.unit_inputs = unit_inputs;
        part.unit_outputs = unit_outputs;
        part.faults = launch->faults ? launch->faults + unit : NULL;
        part.seed = splitmix(launch->seed) + (uint64_t)unit;
        part.unit_seeds = launch->unit_seeds ? launch->unit_seeds + unit : NULL;
        run_program(&plan->program, weights_of(executable, launch, unit), &part, executable->arena);
    }
}

static gpud_status cpu_profile(struct backend *self, struct executable *executable, int64_t units,
                               const struct binding *binding, const struct profile_sink *sink,
                               gpud_error *err)
{
    const struct plan *plan = executable->plan;
    return profile_plan(plan, executable->weights, plan->reproducible ? 1 : units, binding->scratch,
                        sink, err);
}

static gpud_status cpu_launch(struct backend *self, struct executable *executable, int stream,
                              const struct launch *launch, gpud_error *err)
{
    if (executable->plan->reproducible || executable->plan->is_mixed)
        run_in_parts(executable, launch);
    else
        run_program(&executable->plan->program, executable->weights, launch, executable->arena);
    return GPUD_OK;
}

static gpud_status cpu_poll(struct backend *self, int stream, bool *done, gpud_error *err)
{
    *done = true;
    return GPUD_OK;
}

static void cpu_read_device(struct backend *self, struct device_readings *readings)
{
    *readings = (struct device_readings){-1, -1, -1, -1, -1};
}

static void cpu_close(struct backend *self)
{
    free(self);
}

static const struct backend_ops cpu_ops = {
    .allocate = cpu_allocate,
    .release = cpu_release,
    .pin = cpu_pin,
    .unpin = cpu_unpin,
    .upload = cpu_copy,
    .download = cpu_copy,
    .zero = cpu_zero,
    .arena_bytes = cpu_arena_bytes,
    .prepare = cpu_prepare,
    .destroy = cpu_destroy,
    .profile = cpu_profile,
    .launch = cpu_launch,
    .poll = cpu_poll,
    .read_device = cpu_read_device,
    .close = cpu_close,
};

/* Leaves `name` alone where the kernel does not tell, as on most ARM machines. */
static void read_processor_name(char *name, size_t capacity)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    char line[256], found[128];
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "model name : %127[^\n]", found) == 1) {
            (void)snprintf(name, capacity, "%s", found);
            break;
        }
    }
    (void)fclose(file);
}

gpud_status cpu_backend_open(enum precision precision, struct backend **out, gpud_error *err)
{
    struct backend *self = malloc(sizeof *self);
    if (!self)
        return error_no_memory(err);
    *self = (struct backend){
        .ops = &cpu_ops,
        .kind = "cpu",
        .name = "CPU",
        .streams = 1,
        .launch_blocks = true,
        .memory_bytes = host_memory_bytes(),
        .target = {.precision = precision, .batch_flops = BATCH_FLOPS, .reads_host = true},
    };
    read_processor_name(self->name, sizeof self->name);
    gemm_init();
    *out = self;
    return GPUD_OK;
}
