"""Functions that torch.distributions needs and ONNX lacks, written with others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

# A matrix takes a step for each of its rows, so larger ones are left to fail in the export.
LARGEST_SIDE = 128

# Stirling's series is exact to float32's precision for arguments from this on.
STIRLING_START = 6


def _cholesky(matrix: Any, *, upper: bool = False) -> Any:
    if matrix.shape[-1] > LARGEST_SIDE:
        return torch.linalg.cholesky(matrix, upper=upper)
    columns, index = [], torch.arange(matrix.shape[-1])
    for j in range(matrix.shape[-1]):
        column = matrix[..., j] / matrix[..., j, j, None].sqrt()
        columns.append(torch.where(index >= j, column, 0))
        matrix = matrix - columns[j][..., :, None] * columns[j][..., None, :]
    return torch.stack(columns, -2 if upper else -1)


def _solve_triangular(lower: Any, rest: Any, **options: Any) -> Any:
    if options != {"upper": False} or lower.shape[-1] > LARGEST_SIDE:
        return torch.linalg.solve_triangular(lower, rest, **options)
    rows = []
    for i in range(lower.shape[-1]):
        rows.append(rest[..., i, :] / lower[..., i, i, None])
        rest = rest - lower[..., :, i, None] * rows[i][..., None, :]
    return torch.stack(rows, -2)


def _reflected(x: Any) -> tuple[Any, Any]:
    """x as floats, and 1 - x in the places where it is negative."""
    x = x if x.is_floating_point() else x.float()
    return x, torch.where(x < 0, 1 - x, x)


def _lgamma(x: Any) -> Any:
    x, positive = _reflected(x)
    z = positive + STIRLING_START
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + (1 - 1 / (30 * z * z)) / (12 * z)
    value = series - sum((positive + i).log() for i in range(STIRLING_START))
    return torch.where(x < 0, math.log(math.pi) - (math.pi * (x % 1)).sin().log() - value, value)


def _digamma(x: Any) -> Any:
    x, positive = _reflected(x)
    z = positive + STIRLING_START
    series = z.log() - 1 / (2 * z) - (1 - 1 / (10 * z * z)) / (12 * z * z)
    value = series - sum(1 / (positive + i) for i in range(STIRLING_START))
    return torch.where(x < 0, value - math.pi / (math.pi * (x % 1)).tan(), value)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.linalg.cholesky: _cholesky,
    torch.linalg.solve_triangular: _solve_triangular,
    **dict.fromkeys((torch.lgamma, torch.Tensor.lgamma, torch.special.gammaln), _lgamma),
    **dict.fromkeys((torch.digamma, torch.Tensor.digamma, torch.special.digamma), _digamma),
}
