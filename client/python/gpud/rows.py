"""Calls with one observation, which lack the axis of rows that the model declares."""

from __future__ import annotations

from typing import TypeAlias

from .arrays import Array

Declared: TypeAlias = tuple[int | None, ...] | None


def with_row_axis(array: Array, declared: Declared) -> Array:
    """The array itself, unless it fits the declared shape only with one more axis of size 1."""
    if declared is None or array.ndim + 1 != len(declared):
        return array
    for axis in sorted(range(len(declared)), key=lambda axis: declared[axis] is not None):
        shape = (*array.shape[:axis], 1, *array.shape[axis:])
        if all(size in (None, given) for size, given in zip(declared, shape, strict=True)):
            return array.reshape(shape)
    return array


def without_row_axis(shape: tuple[int, ...], declared: Declared) -> tuple[int, ...]:
    """The shape that such a call's output is given."""
    varying = [axis for axis, size in enumerate(declared or ()) if size is None]
    for axis in varying or [0]:
        if shape[axis : axis + 1] == (1,):
            return shape[:axis] + shape[axis + 1 :]
    return shape
