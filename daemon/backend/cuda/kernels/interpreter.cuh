// interpreter.cuh: the quick tier's fused kernels and attention, which run bytecode.
#pragma once

#include "values.cuh"

// Reads a bytecode's numbers in order.
struct Numbers {
    const int64 *at;

    __device__ __forceinline__ int64 next()
    {
        return *at++;
    }

    __device__ __forceinline__ divisor next_divisor()
    {
        const uint64 packed = next();
        return {uint32(packed), uint32(packed >> 32), uint32(32 - __clz(uint32(packed) - 1))};
    }

    __device__ __forceinline__ uint64 next_sum(uint32 iteration)
    {
        uint64 sum = next();
#pragma unroll 1
        for (int terms = next(); terms > 0; terms--) {
            const uint32 outer = quotient(iteration, next_divisor());
            const uint32 coordinate = modulo(outer, next_divisor());
            sum += coordinate * uint64(next());
        }
        return sum;
    }

    // Returns whether its guards hold.
    __device__ __forceinline__ bool next_access(uint32 iteration, int64 &index)
    {
        bool holds = true;
        index = next_sum(iteration);
#pragma unroll 1
        for (int guards = next(); guards > 0; guards--) {
            const uint64 place = next_sum(iteration);
            holds &= place < uint64(next());
        }
        return holds;
    }
};

struct Interpreter {
    const call_header &call;
    void *const *pointers;
    const bytecode &code;
    uint32 unit;
    Faults check;

    __device__ __forceinline__ Value access(const operation &o, uint32 iteration, Value operand)
    {
        Numbers numbers = {code.numbers + o.numbers};
        int64 index;
        bool inside = numbers.next_access(iteration, index);
        if (o.code == CODE_INDEX || o.code == CODE_GUARD)
            return o.code == CODE_INDEX ? index : inside;
        if (o.code == CODE_RANDOM)
            return bits_as<Value>(draw_uniform(call, unit, numbers.next(), index));
        index += unit * numbers.next();
        if (const int64 turn_stride = numbers.next())
            index += turn_of(call) * turn_stride;
        if (o.code == CODE_STORE) {
            store_value(o.type, pointers[o.detail], index, operand);
            return 0;
        }
        if (o.code == CODE_GATHER) {
            const uint64 size = numbers.next(), stride = numbers.next();
            operand += int64(operand) < 0 ? size : 0;
            check.bad_index = inside && operand >= size ? numbers.next() : check.bad_index;
            inside &= operand < size;
            index += operand * stride;
        }
        const Value x = inside ? load_value(o.type, pointers[o.detail], index) : 0;
        if (o.flags & FLAG_CHECKS_RANGE)
            check.add(bits_as<float>(x));
        return x;
    }

    // All the lanes of a row run it together. Returns the last operation's result.
    __device__ __forceinline__ Value run(uint32 row_start, uint32 lane, float product)
    {
        const uint32 lanes = code.lanes, first_lane = threadIdx.x % 32 - lane;
        Value registers[MAX_REGISTERS], result = 0;
        uint32 iteration = row_start, loop_start = 0, place = 0;
        bool inside = lane == 0;
#pragma unroll 1
        for (uint32 at = 0; at < code.operation_count; at++) {
            const operation &o = code.operations[at];
            if (o.code >= CODE_ROW_START) {
                loop_start = o.code == CODE_ROW_START ? at : loop_start;
                place = o.code == CODE_ROW_START ? lane : place + lanes;
                const bool goes_on = place - lane < code.row_length;
                iteration = row_start + (goes_on ? min(place, code.row_length - 1) : 0);
                inside = goes_on ? place < code.row_length : lane == 0;
                at = goes_on ? loop_start : at;
                continue;
            }
            if (o.flags & FLAG_ONCE_INSIDE && !inside)
                continue;
            const Value x = registers[o.operands[0]];
            if (o.code == CODE_MAP)
                result = apply(o.detail, o.operand_type, x, registers[o.operands[1]]);
            else if (o.code == CODE_LITERAL)
                result = value_of(o.type, code.numbers[o.numbers]);
            else if (o.code <= CODE_STORE)
                result = access(o, iteration, x);
            else if (o.code == CODE_CAST)
                result = with_type(o.operand_type, [&](auto zero) {
                    return cast_value(o.type, bits_as<decltype(zero)>(x));
                });
            else if (o.code == CODE_WHERE)
                result = registers[o.operands[x ? 1 : 2]];
            else if (o.code == CODE_SHUFFLE)
                result = __shfl_xor_sync(~0u >> (32 - lanes) << first_lane, x, o.detail);
            else
                result = bits_as<Value>(product);
            registers[o.result] = result;
        }
        return result;
    }
};

DEVICE void interpret_kernel(const call_header &call, void *const *pointers, const bytecode &code)
{
    FOR_ITEMS(row, uint64(facts_of(call).units) * code.rows, code.lanes)
    {
        Interpreter interpreter = {call, pointers, code, uint32(row / code.rows)};
        interpreter.run(uint32(row % code.rows) * code.row_length, threadIdx.x % code.lanes, 0);
        interpreter.check.report(call, interpreter.unit);
    }
}

template <class T> DEVICE float dot_rows(const void *query, const void *key, int depth)
{
    constexpr int V = 16 / sizeof(T);
    float sum = 0, x[V], y[V];
#pragma unroll 1
    for (int k = 0; k < depth; k += V) {
        load_packet(x, static_cast<const T *>(query) + k, true);
        load_packet(y, static_cast<const T *>(key) + k, true);
        EACH sum = fmaf(x[v], y[v], sum);
    }
    return sum;
}

// A warp takes one query through the keys, 32 at a time, as attention.cuh's tiles do. A lane scores
// one of those keys, and sums every 32nd column of the values.
DEVICE void interpret_attention(const call_header &call, void *const *pointers,
                                const quick_attention &a)
{
    constexpr int COLUMNS = MAX_HEAD_WIDTH / 32;
    const uint32 lane = threadIdx.x % 32, rows = a.heads * a.queries;
    const float lowest = __uint_as_float(0xff800000);
    FOR_ITEMS(item, uint64(facts_of(call).units) * rows, 32)
    {
        const uint32 unit = item / rows, row = item % rows, head = row / a.queries;
        auto row_of = [&](int matrix, uint32 line) {
            const quick_matrix &m = a.matrices[matrix];
            return static_cast<char *>(pointers[matrix]) +
                   (unit * m.unit_stride + head / m.group * m.group_stride +
                    head % m.group * m.batch_stride + line * m.row_stride) *
                       a.type.bytes;
        };
        Interpreter interpreter = {call, pointers, a.score, unit};
        float sums[COLUMNS] = {}, most = lowest, total[1] = {};
#pragma unroll 1
        for (uint32 first = 0; first < a.keys; first += 32) {
            const uint32 own = min(first + lane, a.keys - 1);
            const char *query = row_of(0, row % a.queries), *key = row_of(1, own);
            const float product =
                a.type.kind == VALUE_FLOAT32   ? dot_rows<float>(query, key, a.depth)
                : a.type.kind == VALUE_FLOAT16 ? dot_rows<float16>(query, key, a.depth)
                                               : dot_rows<bfloat16>(query, key, a.depth);
            const float score = bits_as<float>(interpreter.run(row * a.keys + own, 0, product));
            float greatest[1] = {fmaxf(most, score)};
            Team<32>::combine_row(greatest, COMBINER(max));
            const float base = greatest[0] == lowest ? 0 : greatest[0], scale = expf(most - base);
            const float weight = first + lane < a.keys ? expf(score - base) : 0;
            most = greatest[0];
            total[0] = total[0] * scale + weight;
            UNROLL for (int i = 0; i < COLUMNS; i++) sums[i] *= scale;
#pragma unroll 1
            for (uint32 k = first; k < min(first + 32, a.keys); k++) {
                const float share = __shfl_sync(~0u, weight, k - first);
                const char *values = row_of(2, k);
                UNROLL for (int i = 0; i < COLUMNS; i++)
                {
                    if (32 * i + lane >= a.width)
                        break;
                    sums[i] = fmaf(share, bits_as<float>(load_value(a.type, values, 32 * i + lane)),
                                   sums[i]);
                }
            }
        }
        Team<32>::combine_row(total, COMBINER(add));
        const bool is_zeroed = a.zeroes_nan ? !(total[0] > 0) : a.zeroes_masked && total[0] == 0;
        UNROLL for (int i = 0; i < COLUMNS; i++)
        {
            if (32 * i + lane < a.width)
                store_value(a.type, row_of(3, row % a.queries), 32 * i + lane,
                            bits_as<Value>(is_zeroed ? 0 : sums[i] / total[0]));
        }
        interpreter.check.add(total[0]);
        interpreter.check.report(call, unit);
    }
}
