/* registers.h: arrays of elements in the form in which the CPU computes with them.
 *
 * Half types are held as float, and integers and bool as 64 bits, extended by their sign or by
 * zeros. So each operation needs four loops, not thirteen. Thread: any.
 */
#pragma once

#include "common/dtype.h"
#include "ir/ops.h"

/* Compiles a function for each of several instruction sets; the dynamic loader picks one. That
 * happens before ThreadSanitizer is ready. */
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

#define MAX_REGISTER_BYTES 8

static inline bool register_is_float32(gpud_dtype dtype)
{
    return dtype == GPUD_FLOAT32 || dtype_is_half(dtype);
}

static inline int64_t register_element_bytes(gpud_dtype dtype)
{
    return register_is_float32(dtype) ? 4 : 8;
}

/* Is an array of this type in memory already an array of registers? */
static inline bool register_is_native(gpud_dtype dtype)
{
    return dtype == GPUD_FLOAT32 || dtype == GPUD_FLOAT64 || dtype == GPUD_INT64 ||
           dtype == GPUD_UINT64;
}

/* The elements at index + r * repeat_stride + i * stride, with r < repeats and i < count. Their
 * registers are dense, and i is the faster. */
struct block {
    int64_t index;
    int64_t count, stride;
    int64_t repeats, repeat_stride;
};

static inline struct block dense_block(int64_t index, int64_t count)
{
    return (struct block){.index = index, .count = count, .stride = 1, .repeats = 1};
}

void registers_load(gpud_dtype dtype, const void *memory, struct block block, void *registers);
void registers_store(gpud_dtype dtype, void *memory, struct block block, const void *registers);

/* The registers of `count` elements from `index` on: the memory itself, or a copy in `spare`. */
const void *registers_view(gpud_dtype dtype, const void *memory, int64_t index, int64_t count,
                           void *spare);

/* registers[i] = memory[indices[i]], or zero where the index is negative. */
void registers_gather(gpud_dtype dtype, const void *memory, const int64_t *indices, int64_t count,
                      void *registers);

/* Repeats each of `count` registers `times` times. */
void registers_spread(gpud_dtype dtype, const void *registers, int64_t count, int64_t times,
                      void *out);

/* Brings 64-bit results into the range of an integer type or bool. */
void registers_wrap(gpud_dtype dtype, int64_t *registers, int64_t count);

void registers_cast(gpud_dtype from, const void *registers, int64_t count, gpud_dtype to,
                    void *out);

/* Any operation but MAP_CAST. `dtype` is that of the last operand. `out` may be an operand. */
void registers_map(enum map_op op, gpud_dtype dtype, const void *const operands[3], int64_t count,
                   void *out);

/* The type in which reductions combine elements. Float sums stay accurate, however long. */
static inline gpud_dtype total_dtype(gpud_dtype dtype)
{
    return register_is_float32(dtype) ? GPUD_FLOAT64 : dtype;
}

/* Combines each of `rows` runs of `length` registers into one element of total_dtype(). */
void registers_reduce(enum map_op op, gpud_dtype dtype, const void *registers, int64_t rows,
                      int64_t length, void *totals);
