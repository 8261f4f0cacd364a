/* Moves elements between memory and registers, and between types. */
#include "backend/cpu/registers.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* X(type, element in memory, computed, how it loads, how it stores) */
#define LAYOUTS(X)                                                       \
    X(FLOAT16, uint16_t, float, float16_to_float, float16_from_float)    \
    X(BFLOAT16, uint16_t, float, bfloat16_to_float, bfloat16_from_float) \
    X(FLOAT32, float, float, +, +)                                       \
    X(FLOAT64, double, double, +, +)                                     \
    X(INT8, int8_t, int64_t, +, +)                                       \
    X(INT16, int16_t, int64_t, +, +)                                     \
    X(INT32, int32_t, int64_t, +, +)                                     \
    X(INT64, int64_t, int64_t, +, +)                                     \
    X(UINT8, uint8_t, int64_t, +, +)                                     \
    X(UINT16, uint16_t, int64_t, +, +)                                   \
    X(UINT32, uint32_t, int64_t, +, +)                                   \
    X(UINT64, int64_t, int64_t, +, +)                                    \
    X(BOOL, uint8_t, int64_t, !!, !!)

/* NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse,cert-str34-c) */
#define X(NAME, ELEMENT, COMPUTED, LOAD, STORE)                                                   \
    VECTORISED static void load_##NAME(const void *memory, const struct block *block,             \
                                       void *registers)                                           \
    {                                                                                             \
        const int64_t count = block->count, stride = block->stride;                               \
        for (int64_t r = 0; r < block->repeats; r++) {                                            \
            const ELEMENT *restrict from =                                                        \
                (const ELEMENT *)memory + (block->index + r * block->repeat_stride);              \
            COMPUTED *restrict to = (COMPUTED *)registers + r * count;                            \
            if (stride == 1)                                                                      \
                for (int64_t i = 0; i < count; i++)                                               \
                    to[i] = (COMPUTED)LOAD(from[i]);                                              \
            else if (stride == 0)                                                                 \
                for (int64_t i = 0; i < count; i++)                                               \
                    to[i] = (COMPUTED)LOAD(from[0]);                                              \
            else                                                                                  \
                for (int64_t i = 0; i < count; i++)                                               \
                    to[i] = (COMPUTED)LOAD(from[i * stride]);                                     \
        }                                                                                         \
    }                                                                                             \
    VECTORISED static void store_##NAME(void *memory, const struct block *block,                  \
                                        const void *registers)                                    \
    {                                                                                             \
        const int64_t count = block->count, stride = block->stride;                               \
        for (int64_t r = 0; r < block->repeats; r++) {                                            \
            const COMPUTED *restrict from = (const COMPUTED *)registers + r * count;              \
            ELEMENT *restrict to = (ELEMENT *)memory + (block->index + r * block->repeat_stride); \
            if (stride == 1)                                                                      \
                for (int64_t i = 0; i < count; i++)                                               \
                    to[i] = (ELEMENT)STORE(from[i]);                                              \
            else                                                                                  \
                for (int64_t i = 0; i < count; i++)                                               \
                    to[i * stride] = (ELEMENT)STORE(from[i]);                                     \
        }                                                                                         \
    }                                                                                             \
    static void gather_##NAME(const void *memory, const int64_t *at, int64_t count,               \
                              void *registers)                                                    \
    {                                                                                             \
        const ELEMENT *from = memory;                                                             \
        COMPUTED *to = registers;                                                                 \
        for (int64_t i = 0; i < count; i++)                                                       \
            to[i] = at[i] < 0 ? 0 : (COMPUTED)LOAD(from[at[i]]);                                  \
    }
LAYOUTS(X)
#undef X
/* NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse,cert-str34-c) */

static const struct layout {
    void (*load)(const void *memory, const struct block *block, void *registers);
    void (*store)(void *memory, const struct block *block, const void *registers);
    void (*gather)(const void *memory, const int64_t *indices, int64_t count, void *registers);
} layouts[] = {
#define X(NAME, ...) [GPUD_##NAME] = {load_##NAME, store_##NAME, gather_##NAME},
    LAYOUTS(X)
#undef X
};

#ifdef __x86_64__
/* Compilers do not vectorise to this instruction. A line is a multiple of 8 neighbours. */
__attribute__((target("avx,f16c"))) static void
load_lines_of_float16(const uint16_t *memory, const struct block *block, float *to)
{
    for (int64_t r = 0; r < block->repeats; r++) {
        const uint16_t *from = memory + (block->index + r * block->repeat_stride);
        for (int64_t i = 0; i < block->count; i += 8, to += 8)
            _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
    }
}
#endif

void registers_load(gpud_dtype dtype, const void *memory, struct block block, void *registers)
{
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C, which not every compiler can ask about. */
    if (dtype == GPUD_FLOAT16 && block.stride == 1 && block.count % 8 == 0 &&
        __builtin_cpu_supports("avx2")) {
        load_lines_of_float16(memory, &block, registers);
        return;
    }
#endif
    layouts[dtype].load(memory, &block, registers);
}

void registers_store(gpud_dtype dtype, void *memory, struct block block, const void *registers)
{
    layouts[dtype].store(memory, &block, registers);
}

const void *registers_view(gpud_dtype dtype, const void *memory, int64_t index, int64_t count,
                           void *spare)
{
    if (register_is_native(dtype))
        return (const char *)memory + index * register_element_bytes(dtype);
    registers_load(dtype, memory, dense_block(index, count), spare);
    return spare;
}

void registers_gather(gpud_dtype dtype, const void *memory, const int64_t *indices, int64_t count,
                      void *registers)
{
    layouts[dtype].gather(memory, indices, count, registers);
}

void registers_spread(gpud_dtype dtype, const void *registers, int64_t count, int64_t times,
                      void *out)
{
    gpud_dtype held = register_is_float32(dtype) ? GPUD_FLOAT32 : dtype;
    struct block block = {.count = times, .repeats = count, .repeat_stride = 1};
    registers_load(register_is_native(held) ? held : GPUD_INT64, registers, block, out);
}

VECTORISED static void wrap(gpud_dtype dtype, int64_t *registers, int64_t count)
{
    size_t unused = 64 - 8 * dtype_size(dtype);
    if (dtype == GPUD_BOOL)
        for (int64_t i = 0; i < count; i++)
            registers[i] = registers[i] != 0;
    else if (dtype_kind(dtype) == KIND_SIGNED)
        for (int64_t i = 0; i < count; i++)
            registers[i] = (int64_t)((uint64_t)registers[i] << unused) >> unused;
    else
        for (int64_t i = 0; i < count; i++)
            registers[i] &= (int64_t)(UINT64_MAX >> unused);
}

void registers_wrap(gpud_dtype dtype, int64_t *registers, int64_t count)
{
    if (!register_is_native(dtype))
        wrap(dtype, registers, count);
}

VECTORISED static void cast_to_float32(gpud_dtype from, const void *registers, int64_t count,
                                       float *out)
{
    if (register_is_float32(from))
        memcpy(out, registers, (size_t)count * sizeof(float));
    else if (from == GPUD_FLOAT64)
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)((const double *)registers)[i];
    else if (from == GPUD_UINT64)
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)(double)((const uint64_t *)registers)[i];
    else
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)(double)((const int64_t *)registers)[i];
}

VECTORISED static void cast_to_float64(gpud_dtype from, const void *registers, int64_t count,
                                       double *out)
{
    if (register_is_float32(from))
        for (int64_t i = 0; i < count; i++)
            out[i] = ((const float *)registers)[i];
    else if (from == GPUD_FLOAT64)
        memcpy(out, registers, (size_t)count * sizeof(double));
    else if (from == GPUD_UINT64)
        for (int64_t i = 0; i < count; i++)
            out[i] = (double)((const uint64_t *)registers)[i];
    else
        for (int64_t i = 0; i < count; i++)
            out[i] = (double)((const int64_t *)registers)[i];
}

static int64_t float_to_integer(double value, gpud_dtype to)
{
    if (to == GPUD_BOOL)
        return value != 0;
    if (fabs(value) < 0x1p63)
        return (int64_t)value;
    int64_t element = 0;
    element_set_float(to, &element, 0, value);
    return element;
}

/* Vector instructions convert to 32 bits, which is enough for most casts. False if it was not. */
VECTORISED static bool cast_small_floats(const float *floats, int64_t count, int64_t *out)
{
    int large = 0;
    for (int64_t i = 0; i < count; i++)
        large |= !(fabsf(floats[i]) < 0x1p31F);
    for (int64_t i = 0; !large && i < count; i++)
        out[i] = (int32_t)floats[i];
    return !large;
}

VECTORISED static void cast_small_integers(const int64_t *integers, int64_t count, float *out)
{
    for (int64_t i = 0; i < count; i++)
        out[i] = (float)(int32_t)integers[i];
}

static void cast_to_integer(gpud_dtype from, const void *registers, int64_t count, gpud_dtype to,
                            int64_t *out)
{
    if (register_is_float32(from)) {
        const bool is_done = to != GPUD_BOOL && cast_small_floats(registers, count, out);
        for (int64_t i = 0; !is_done && i < count; i++)
            out[i] = float_to_integer(((const float *)registers)[i], to);
    } else if (from == GPUD_FLOAT64) {
        for (int64_t i = 0; i < count; i++)
            out[i] = float_to_integer(((const double *)registers)[i], to);
    } else {
        memcpy(out, registers, (size_t)count * sizeof(int64_t));
    }
    registers_wrap(to, out, count);
}

VECTORISED static void round_to_half(gpud_dtype to, float *floats, int64_t count)
{
    if (to == GPUD_FLOAT16)
        for (int64_t i = 0; i < count; i++)
            floats[i] = float16_to_float(float16_from_float(floats[i]));
    else
        for (int64_t i = 0; i < count; i++)
            floats[i] = bfloat16_to_float(bfloat16_from_float(floats[i]));
}

void registers_cast(gpud_dtype from, const void *registers, int64_t count, gpud_dtype to, void *out)
{
    const bool is_small = !dtype_is_float(from) && (dtype_size(from) < 4 || from == GPUD_INT32);
    if (register_is_float32(to) && is_small)
        cast_small_integers(registers, count, out);
    else if (register_is_float32(to))
        cast_to_float32(from, registers, count, out);
    else if (to == GPUD_FLOAT64)
        cast_to_float64(from, registers, count, out);
    else
        cast_to_integer(from, registers, count, to, out);

    if (dtype_is_half(to))
        round_to_half(to, out, count);
}
