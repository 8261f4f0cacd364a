"""What MultivariateNormal needs and ONNX lacks, in a step for each row of a small matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

LARGEST_SIDE = 128


def _cholesky(matrix: Any, *, upper: bool = False) -> Any:
    columns, index = [], torch.arange(matrix.shape[-1])
    for j in range(matrix.shape[-1]):
        column = matrix[..., j] / matrix[..., j, j, None].sqrt()
        columns.append(torch.where(index >= j, column, 0))
        matrix = matrix - columns[j][..., :, None] * columns[j][..., None, :]
    return torch.stack(columns, -2 if upper else -1)


def _solve_lower(lower: Any, rest: Any) -> Any:
    rows = []
    for i in range(lower.shape[-1]):
        rows.append(rest[..., i, :] / lower[..., i, i, None])
        rest = rest - lower[..., :, i, None] * rows[i][..., None, :]
    return torch.stack(rows, -2)


class SmallMatrices(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.linalg.cholesky and args[0].shape[-1] <= LARGEST_SIDE:
            return _cholesky(*args, **kwargs)
        is_solve = function is torch.linalg.solve_triangular and kwargs == {"upper": False}
        if is_solve and args[0].shape[-1] <= LARGEST_SIDE:
            return _solve_lower(*args)
        return function(*args, **kwargs)
