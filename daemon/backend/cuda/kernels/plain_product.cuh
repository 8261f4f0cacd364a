// plain_product.cuh: products with a thread for each result. They are the reference that all others
// are checked against, and serve where nothing else does.
#pragma once

#include "instructions.cuh"

// `pointers` are the operands, the bias and the addend, which may be null, and the result. T is the
// operands' type and R that of the rest. Both operands can be read V elements at a time along k.
template <class T, class R, int V> struct PlainProduct {
    using Sum = Wide<R>;

    DEVICE void accumulate(Sum &sum, const T *left, int left_stride, const T *right,
                           int right_stride, int count)
    {
        for (int k = 0; k < count; k += V) {
            Sum x[V], y[V];
            load_packet(x, left + int64(k) * left_stride, true);
            load_packet(y, right + int64(k) * right_stride, true);
            EACH sum = fma(x[v], y[v], sum);
        }
    }

    DEVICE Sum multiply(const product_numbers &p, const T *left, const T *right, uint32 unit,
                        uint32 row, int column)
    {
        const int rows = p.unit_rows.value / p.batches, *l = p.left_strides, *r = p.right_strides;
        Sum sum = 0;
        accumulate(
            sum, left + int64(unit) * l[0] + int64(row / rows) * l[1] + int64(row % rows) * l[2],
            l[3], right + int64(unit) * r[0] + int64(row / rows) * r[1] + int64(column) * r[3],
            r[2], p.depth);
        return sum;
    }

    DEVICE Sum convolve(const product_numbers &p, const T *in, const T *filters, uint32 unit,
                        uint32 image, int column)
    {
        int64 start[3];
        for (int a = 2; a >= 0; a--)
            start[a] = int64(peel(image, p.axes[a].out)) * p.axes[a].stride - p.axes[a].pad;
        in += int64(unit) * p.left_strides[0] + column / p.columns * p.channels.value;
        filters += int64(unit) * p.right_strides[0] + int64(column) * p.depth;
        Sum sum = 0;
        for (int k = 0, tap = 0; k < p.depth; k += p.channels.value, tap++) {
            uint32 rest = tap;
            int64 pixel = 0, span = 1;
            bool inside = true;
            for (int a = 2; a >= 0; a--) {
                int64 at = start[a] + int64(peel(rest, p.axes[a].filter)) * p.axes[a].dilation;
                inside &= at >= 0 && at < p.axes[a].in;
                pixel += at * span;
                span *= p.axes[a].in;
            }
            if (inside)
                accumulate(sum, in + (image * span + pixel) * p.pitch, 1, filters + k, 1,
                           p.channels.value);
        }
        return sum;
    }

    // A block has 32 rows of 8 columns.
    template <bool IS_CONV>
    DEVICE void run(const call_header &call, const product_numbers &p, void *const *pointers)
    {
        uint32 row = blockIdx.x;
        const int column = peel(row, p.column_tiles) * 8 + threadIdx.x % 8,
                  columns = p.columns * p.groups;
        row = row * 32 + threadIdx.x / 8;
        const int64 at = int64(row) * columns + column;
        uint32 unit = row;
        row = peel(unit, p.unit_rows);
        begin(call);
        if (unit >= call.facts.units || column >= columns)
            return;
        const T *left = static_cast<T *>(pointers[0]), *right = static_cast<T *>(pointers[1]);
        const R *bias = static_cast<R *>(pointers[2]), *addend = static_cast<R *>(pointers[3]);
        Sum sum = IS_CONV ? convolve(p, left, right, unit, row, column)
                          : multiply(p, left, right, unit, row, column);
        sum = sum + load(bias + column, bias) + load(addend + at, addend);
        if (is_same<T, float16> && call.overflow_fault && !isfinite(sum))
            report_fault(call, unit, call.overflow_fault);
        store(static_cast<R *>(pointers[4]) + at, p.relu ? op_relu(sum) : sum);
    }
};
