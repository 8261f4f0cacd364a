// finish.cuh: runs an epilogue on the sums of rows that lie anywhere in the result.
#pragma once

#include "instructions.cuh"

// A thread has two rows of each of M tiles, and of those the columns that column_for_weight_row()
// gives it from `first_column` on. `sums` is laid out as mma.sync and wgmma both leave it.
template <class T, int M, int SUMS, class Epilogue>
DEVICE void finish_rows(const call_header &call, const product_numbers &p, const Epilogue &epilogue,
                        int group, int first_column, const int (&rows)[2 * M],
                        const bool (&inside)[2 * M], const float (&sums)[M][SUMS])
{
    constexpr int V = Epilogue::V;
    Faults checks[2 * M];
    UNROLL for (int j = 0; j < SUMS / (2 * V); j++)
    {
        const int own = first_column + (j * 4 + threadIdx.x % 4) * V,
                  column = group * p.columns + min(own, p.columns - V);
        typename Epilogue::Operands operands[2 * M];
        UNROLL for (int i = 0; i < 2 * M; i++) operands[i] = epilogue.fetch(rows[i], column);
        UNROLL for (int i = 0; i < 2 * M; i++)
        {
            float x[V];
            EACH x[v] = sums[i / 2][j * 2 * V + v / 2 * 4 + i % 2 * 2 + v % 2];
            // An operand that is not finite spoils its whole row.
            if (is_same<T, float16> && j == 0)
                checks[i].add(x[0]);
            epilogue.finish(rows[i], column, inside[i] && own < p.columns, operands[i], x,
                            checks[i]);
        }
    }
    UNROLL for (int i = 0; i < 2 * M; i++)
    {
        if (inside[i])
            checks[i].report(call, quotient(rows[i], p.unit_rows));
    }
}
