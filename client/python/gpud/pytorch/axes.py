"""Which axes of a module's inputs vary: those that the caller names, or else the rows."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ..errors import InvalidError
from ..model import Model
from ..structure import parts_of
from .example import Example, output_tensors, tensor_paths
from .sampling import run_pinned

# For each input, the axis that holds its rows, or nothing.
Rows: TypeAlias = tuple[tuple[int, ...], ...]

# For each input, what torch.export is told of its varying axes.
Axes: TypeAlias = tuple[dict[int, Any], ...]

MOST_GUESSES = 200


def row_count(example: Example, rows: Rows) -> int:
    pairs = zip(example.tensors, rows, strict=True)
    return int(next(tensor.shape[axis] for tensor, axes in pairs for axis in axes))


def _guesses(example: Example) -> Iterator[Rows]:
    """Axes of one size. Those that cover more inputs come first, and then the earlier axes."""
    shapes = [tensor.shape for tensor in example.tensors]
    by_size = [
        [[(axis,) for axis, n in enumerate(shape) if n == size] for shape in shapes]
        for size in dict.fromkeys(n for shape in shapes for n in shape if n > 0)
    ]
    for covered in range(len(shapes), 0, -1):
        for options in by_size:
            able = [index for index, axes in enumerate(options) if axes]
            for chosen in itertools.combinations(able, covered):
                yield from itertools.product(
                    *(axes if index in chosen else [()] for index, axes in enumerate(options))
                )


def _are_independent(module: Any, example: Example, rows: Rows) -> bool:
    """Does one more row in front leave the answers for the others alone? Raises on a refusal."""
    longer = example.resized(rows, row_count(example, rows) + 1).jittered()
    pairs = zip(longer.tensors, rows, strict=True)
    rest = [t.narrow(axes[0], 1, t.shape[axes[0]] - 1) if axes else t for t, axes in pairs]
    wholes = output_tensors(run_pinned(module, longer))
    parts = output_tensors(run_pinned(module, example.replaced(rest)))
    if all(whole.shape == part.shape for whole, part in zip(wholes, parts, strict=True)):
        return False
    for whole, part in zip(wholes, parts, strict=True):
        # A squeeze() may have taken the axis of a single row.
        last = tuple(slice(-size, None) for size in (1,) * (whole.ndim - part.ndim) + part.shape)
        ours, theirs = whole[last].double().flatten(), part.double().flatten()
        if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-5, equal_nan=True):
            return False
    return True


def find_rows(module: Any, example: Example) -> Rows | None:
    """Tries the module with one more row on each likely axis. None if it takes no other size."""
    accepted = None
    for rows in itertools.islice(_guesses(example), MOST_GUESSES):
        with contextlib.suppress(Exception):
            if _are_independent(module, example, rows):
                return rows
            accepted = accepted or rows
    return accepted


def automatic_axes(
    example: Example, rows: Rows | None, served: Model | None, fixed: set[tuple[int, int]]
) -> Axes:
    """The rows, the served model's varying axes, and each first axis, if the module allows."""
    tensors = example.tensors
    ports = served.inputs if served and len(served.inputs) == len(tensors) else None
    axes = []
    for index, tensor in enumerate(tensors):
        declared = ports[index].shape if ports else None
        if declared is None or len(declared) != tensor.ndim:
            declared = (None,)[: tensor.ndim]
        wanted = [a for a, size in enumerate(declared) if size is None and tensor.shape[a] > 1]
        wanted += rows[index] if rows else ()
        axes.append({axis: torch.export.Dim.AUTO for axis in wanted if (index, axis) not in fixed})
    return tuple(axes)


def _entry(shapes: Any, container: Any, key: Any) -> Any:
    """The part of dynamic_shapes that is for `container[key]`."""
    keys = list(container)
    if shapes is None:
        return None
    if isinstance(shapes, Mapping) and shapes.keys() <= set(keys):
        return shapes.get(key)
    if isinstance(shapes, tuple | list) and len(shapes) <= len(keys):
        return dict(zip(keys, shapes, strict=False)).get(key)
    raise InvalidError(f"dynamic_shapes: expected an entry for each of {keys}, got {shapes!r}")


def named_axes(example: Example, dynamic_shapes: Any) -> Axes:
    """`dynamic_shapes` is as torch.onnx.export() takes it, but may leave inputs out."""
    axes = []
    for path, name in zip(tensor_paths(example.arguments), example.names, strict=True):
        shapes = dynamic_shapes
        value: Any = example.arguments
        for key in path:
            _, parts = parts_of(value) or (None, {})
            shapes, value = _entry(shapes, parts, key), parts[key]
        entry = dict(enumerate(shapes)) if isinstance(shapes, tuple | list) else shapes or {}
        valid = set(range(-value.ndim, value.ndim))
        if not isinstance(entry, Mapping) or not entry.keys() <= valid:
            raise InvalidError(
                f"dynamic_shapes: input '{name}' has {value.ndim} axes; expected such as "
                f"{{0: 'batch'}}, got {shapes!r}"
            )
        fixed = (None, torch.export.Dim.STATIC)
        varying = {a: d for a, d in entry.items() if not isinstance(d, int) and d not in fixed}
        axes.append({axis % value.ndim: dim for axis, dim in varying.items()})
    return tuple(axes)
