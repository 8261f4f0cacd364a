// quick_steps.cuh: the quick tier's products, scatters, sorts and scans. They are the plain
// kernels, with their types and sizes as data, and one product for tensor cores.
#pragma once

#include "mma.cuh"
#include "plain.cuh"
#include "plain_product.cuh"
#include "values.cuh"

template <class Plain, class T>
DEVICE auto sum_of(const quick_product &q, const T *left, const T *right, uint32 unit, uint32 row,
                   int column)
{
    return q.is_conv ? Plain::convolve(q.numbers, left, right, unit, row, column)
                     : Plain::multiply(q.numbers, left, right, unit, row, column);
}

// `row` counts through all the units.
template <class T>
DEVICE void finish_sum(const call_header &call, void *const *pointers, const quick_product &q,
                       uint32 row, int column, Wide<T> sum)
{
    const product_numbers &p = q.numbers;
    const int64 at = int64(row) * p.columns * p.groups + column;
    sum += bits_as<Wide<T>>(pointers[2] ? load_value(q.type, pointers[2], column) : 0);
    sum += bits_as<Wide<T>>(pointers[3] ? load_value(q.type, pointers[3], at) : 0);
    if (is_same<T, float16> && call.overflow_fault && !isfinite(sum))
        report_fault(call, quotient(row, p.unit_rows), call.overflow_fault);
    store_value(q.type, pointers[4], at, bits_as<Value>(p.relu ? op_relu(sum) : sum));
}

// A block takes 32 rows of 8 columns at a time. T is the operands' type.
template <class T>
DEVICE void run_product(const call_header &call, void *const *pointers, const quick_product &q)
{
    const product_numbers &p = q.numbers;
    const uint64 rows = uint64(facts_of(call).units) * p.unit_rows.value;
    const int columns = p.columns * p.groups;
    const T *left = static_cast<T *>(pointers[0]), *right = static_cast<T *>(pointers[1]);
    FOR_ITEMS(tile, (rows + 31) / 32 * p.column_tiles.value, BLOCK_THREADS)
    {
        uint32 at = tile;
        const int column = peel(at, p.column_tiles) * 8 + threadIdx.x % 8;
        at = at * 32 + threadIdx.x / 8;
        if (at >= rows || column >= columns)
            continue;
        uint32 unit = at;
        const uint32 row = peel(unit, p.unit_rows);
        const Wide<T> sum =
            q.has_packets
                ? sum_of<PlainProduct<T, T, 16 / sizeof(T)>>(q, left, right, unit, row, column)
                : sum_of<PlainProduct<T, T, 1>>(q, left, right, unit, row, column);
        finish_sum<T>(call, pointers, q, at, column, sum);
    }
}

// The 16 bytes from k on of a row of the left operand, which for a convolution is a window.
template <class T>
DEVICE uint4 left_packet(const quick_product &q, const T *left, uint32 unit, int k)
{
    const product_numbers &p = q.numbers;
    uint32 row = peel(unit, p.unit_rows), tap = k;
    bool inside = k < p.depth;
    left += int64(unit) * p.left_strides[0];
    if (!q.is_conv)
        return load_or_zero<uint4>(left + int64(row) * p.left_strides[2] + k, inside);
    left += peel(tap, p.channels);
    int64 pixel = 0, span = 1;
    UNROLL for (int a = 2; a >= 0; a--)
    {
        const conv_axis &axis = p.axes[a];
        const int64 at = int64(peel(row, axis.out)) * axis.stride - axis.pad +
                         int64(peel(tap, axis.filter)) * axis.dilation;
        inside &= at >= 0 && at < axis.in;
        pixel += at * span;
        span *= axis.in;
    }
    return load_or_zero<uint4>(left + (row * span + pixel) * p.pitch, inside);
}

// For half types in whole packets, with one right operand for all rows. A warp takes
// QUICK_TILE_ROWS x QUICK_TILE_COLUMNS results at a time, straight from global memory.
template <class T>
DEVICE void run_tiles(const call_header &call, void *const *pointers, const quick_product &q)
{
    constexpr int N = QUICK_TILE_COLUMNS / 8;
    const product_numbers &p = q.numbers;
    const uint32 rows = facts_of(call).units * p.unit_rows.value;
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const T *left = static_cast<T *>(pointers[0]), *right = static_cast<T *>(pointers[1]);
    FOR_ITEMS(tile, uint64(rows + QUICK_TILE_ROWS - 1) / QUICK_TILE_ROWS * p.column_tiles.value, 32)
    {
        uint32 row = tile;
        const int first_column = peel(row, p.column_tiles) * QUICK_TILE_COLUMNS;
        row = row * QUICK_TILE_ROWS + group;
        float sums[4 * N] = {};
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < p.depth; first += 32) {
            const int k = first + 8 * member;
            const uint4 upper = left_packet(q, left, min(row, rows - 1), k),
                        lower = left_packet(q, left, min(row + 8, rows - 1), k);
            UNROLL for (int j = 0; j < N; j++)
            {
                const int64 column = min(first_column + 8 * j + group, p.columns - 1);
                if constexpr (is_same<T, float16> || ARCH >= 80)
                    mma<T>(
                        sums + 4 * j, upper, lower,
                        load_or_zero<uint4>(right + column * p.right_strides[3] + k, k < p.depth));
            }
        }
        // Only this copy is indexed at run time, so the sums stay in registers.
        float results[4 * N];
        UNROLL for (int i = 0; i < 4 * N; i++) results[i] = sums[i];
#pragma unroll 1
        for (int i = 0; i < 4 * N; i++) {
            const uint32 own_row = row + i / 2 % 2 * 8;
            const int column = first_column + i / 4 * 8 + 2 * member + i % 2;
            if (own_row < rows && column < p.columns)
                finish_sum<T>(call, pointers, q, own_row, column, results[i]);
        }
    }
}

DEVICE void scatter_value(const quick_scatter &s, void *out, int64 at, Value update)
{
    auto replace = [&](auto *element) {
        update_atomically(element, 0, [&](auto old, auto) {
            return decltype(old)(
                bits_of(s.type, combine(s.op, s.type, value_of(s.type, old), update)));
        });
    };
    if (s.op == MAP_none)
        store_value(s.type, out, at, update);
    else if (s.op == MAP_add && s.type.kind == VALUE_FLOAT32 && s.in_order == 1)
        atomicAdd(static_cast<float *>(out) + at, bits_as<float>(update));
    else if (s.type.bytes == 1)
        replace(static_cast<uint8 *>(out) + at);
    else if (s.type.bytes == 2)
        replace(static_cast<uint16 *>(out) + at);
    else if (s.type.bytes == 4)
        replace(static_cast<uint32 *>(out) + at);
    else
        replace(static_cast<uint64 *>(out) + at);
}

DEVICE void run_scatter(const call_header &call, void *const *pointers, const quick_scatter &s)
{
    const uint64 each = s.outer * (s.count / s.in_order) * s.inner;
    FOR_ITEMS(item, facts_of(call).units * each, 1)
    {
        const uint32 unit = item / each, own = item % each, inner = own % uint32(s.inner);
        const uint32 first = own / uint32(s.inner) * s.in_order;
#pragma unroll 1
        for (uint32 line = first; line < first + s.in_order; line++) {
            const quick_matrix &m = s.indices;
            const uint32 outer = line / uint32(s.count);
            int64 index = static_cast<const int64 *>(
                pointers[0])[unit * m.unit_stride + outer * m.batch_stride +
                             line % uint32(s.count) * m.row_stride + inner * m.column_stride];
            if (resolve_index(call, unit, s.fault, index, s.size))
                scatter_value(s, pointers[2],
                              unit * s.out_unit_stride + (outer * s.size + index) * s.inner + inner,
                              load_value(s.update_type, pointers[1],
                                         unit * s.update_unit_stride + line * s.inner + inner));
        }
    }
}

// A block sorts a line, and a thread scans one.
DEVICE void run_lines(const call_header &call, void *const *pointers, const quick_lines &l)
{
    FOR_ITEMS(line, facts_of(call).units * l.lines, l.is_sort ? BLOCK_THREADS : 1)
    {
        const int64 unit = line / l.lines, start = line % l.lines * l.length;
        const int64 out = unit * l.out_unit_stride + start;
        auto element = [&](int64 i) {
            return load_value(l.type, pointers[0], unit * l.in_unit_stride + start + i);
        };
        auto is_before = [&](int64 i, int64 j) {
            const Value x = element(l.descending ? j : i), y = element(l.descending ? i : j);
            return with_type(l.type, [&](auto zero) {
                return sorts_before(bits_as<decltype(zero)>(x), bits_as<decltype(zero)>(y), i < j);
            });
        };
        if (l.is_sort) {
            sort_line(static_cast<int64 *>(pointers[1]) + out, l.length, is_before);
            continue;
        }
        // Sums of 32 are added up apart, so that a long line rounds no worse than in plain.cuh.
        Value carried = 0, recent = 0;
#pragma unroll 1
        for (int64 i = 0; i < l.length; i++) {
            recent = combine(MAP_add, l.type, i % 32 ? recent : 0, element(i));
            const Value sum = combine(MAP_add, l.type, carried, recent);
            store_value(l.type, pointers[1], out + i, sum);
            carried = i % 32 == 31 ? sum : carried;
        }
    }
}
