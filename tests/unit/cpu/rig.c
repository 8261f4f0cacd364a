#include "rig.h"

#include <math.h>
#include <stdlib.h>

int64_t pick(int64_t low, int64_t high)
{
    static uint64_t state = 1;
    state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return low + (int64_t)(state >> 33) % (high - low + 1);
}

int rig_add(struct rig *rig, enum storage storage, gpud_dtype dtype, int64_t count)
{
    int buffer = rig->buffer_count++;
    size_t total = (size_t)(storage == STORAGE_WEIGHT ? count : count * rig->units);
    rig->buffers[buffer] = (struct buffer){storage, dtype, count, .index = (size_t)buffer};
    rig->data[buffer] = total > 0 ? malloc(total * dtype_size(dtype)) : NULL;
    for (size_t i = 0; i < total; i++)
        element_set_int(dtype, rig->data[buffer], i, pick(-4, 4));
    return buffer;
}

static size_t position(const struct rig *rig, int buffer, int64_t unit, int64_t index)
{
    return (size_t)(unit * buffer_unit_stride(&rig->buffers[buffer]) + index);
}

double rig_get(const struct rig *rig, int buffer, int64_t unit, int64_t index)
{
    return element_get_float(rig->buffers[buffer].dtype, rig->data[buffer],
                             position(rig, buffer, unit, index));
}

void rig_set(struct rig *rig, int buffer, int64_t unit, int64_t index, double value)
{
    element_set_float(rig->buffers[buffer].dtype, rig->data[buffer],
                      position(rig, buffer, unit, index), value);
}

void rig_expect(const struct rig *rig, int buffer, int64_t unit, int64_t index, double expected)
{
    gpud_dtype dtype = rig->buffers[buffer].dtype;
    uint64_t element = 0;
    element_set_float(dtype, &element, 0, expected);
    expected = element_get_float(dtype, &element, 0);
    double found = rig_get(rig, buffer, unit, index);
    if (found != expected && !(isnan(found) && isnan(expected)))
        fail_msg("%s, unit %lld, element %lld: %.17g instead of %.17g", dtype_name(dtype),
                 (long long)unit, (long long)index, found, expected);
}

void rig_run(struct rig *rig, struct step step)
{
    struct program program = {(size_t)rig->buffer_count, 1, rig->buffers, &step};
    struct launch launch = {rig->units,  rig->data, rig->data,
                            rig->faults, rig->seed, .unit_seeds = rig->unit_seeds};
    assert_int_equal(cpu_run_program(&program, rig->data, &launch, NULL), GPUD_OK);
}

void rig_run_rows(struct rig *rig, struct kernel kernel, int out, const struct access *store,
                  bool per_row)
{
    const size_t count = (size_t)kernel.instruction_count;

    struct instruction list[RIG_INSTRUCTIONS];
    assert_true(count < RIG_INSTRUCTIONS);
    for (size_t i = 0; i < count; i++)
        list[i] = kernel.instructions[i];
    list[count] =
        (struct instruction){OP_STORE,      rig->buffers[out].dtype, .operands = {(int)count - 1},
                             .buffer = out, .access = store,         .per_row = per_row};
    kernel.instructions = list;
    kernel.instruction_count++;
    rig_run(rig, (struct step){STEP_KERNEL, .kernel = kernel});
}

void rig_run_kernel(struct rig *rig, const struct instruction *instructions, size_t count, int out)
{
    struct access store = dense_access(rig->buffers[out].count);
    rig_run_rows(rig, (struct kernel){store.sizes[0], 1, (int)count, instructions}, out, &store,
                 false);
}

void rig_free(struct rig *rig)
{
    for (int i = 0; i < rig->buffer_count; i++)
        free(rig->data[i]);
}

struct access dense_access(int64_t count)
{
    return (struct access){.loop_dims = 1, .sizes = {count}, .at.strides = {1}};
}
