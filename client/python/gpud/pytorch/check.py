"""Compares an export, as the daemon runs it, with its module."""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import Array, as_array
from ..errors import Error, InvalidError, UnsupportedError
from ..model import Model
from . import graphs
from .blame import FIXED_SIZE
from .example import Example, output_tensors
from .export import Export
from .sampling import pin_draws, run_pinned
from .twins import shaken_twin_of, twin_of

if TYPE_CHECKING:
    from ..client import Client

# The norm of the difference over the norm of the module's output.
TOLERANCE = 1e-3

# No size beyond this is tried, even if the exporter saw the module treat it differently.
LARGEST_TRIAL = 4096


class SizeError(UnsupportedError):
    """The export is right for the example, but not for another size on these axes of each input."""

    def __init__(self, reason: str, axes: list[list[int]]) -> None:
        super().__init__(reason)
        self.axes = axes


def _other_sizes(export: Export) -> Iterator[tuple[list[list[int]], int]]:
    """Each group of axes that the graph says may vary, with each size to try there."""
    symbols = [[axis.dim_param for axis in graphs.axes_of(port)] for port in export.graph.input]
    shapes = [tensor.shape for tensor in export.example.tensors]
    sizes = {
        symbol: size
        for names, shape in zip(symbols, shapes, strict=True)
        for symbol, size in zip(names, shape, strict=True)
        if symbol and size
    }
    for symbol, size in sizes.items():
        axes = [[axis for axis, name in enumerate(names) if name == symbol] for names in symbols]
        others = (1, size + 3) if symbol == "rows" else (size + 1, 2 * size)
        for other in {*others, *(n for n in export.sizes_past_guards if n <= LARGEST_TRIAL)}:
            yield axes, other


def _compare(name: str, ours: Array, theirs: Array, is_single: bool) -> str | None:
    """An infinity, as in masked logits, must be met by the same."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    # A module's squeeze() also takes the axis of a single row, which the graph keeps.
    is_squeezed = is_single and ours.squeeze().shape == theirs.squeeze().shape
    if ours.shape != theirs.shape and not is_squeezed:
        return f"output '{name}' has the shape {ours.shape}, and the module's has {theirs.shape}"
    ours, finite = ours.reshape(theirs.shape), np.isfinite(theirs)
    error, norm = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
    same_rest = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    if error <= TOLERANCE * norm + 1e-6 and same_rest:
        return None
    return f"output '{name}' is {error:.3g} away from the module's, whose norm is {norm:.3g}"


def _fault(model: Model, example: Example, expected: Any, is_single: bool = False) -> str | None:
    tensors = example.tensors
    got = model.infer({port.name: t for port, t in zip(model.inputs, tensors, strict=True)})
    pairs = zip(got.items(), output_tensors(expected), strict=True)
    faults = (_compare(name, ours, as_array(theirs), is_single) for (name, ours), theirs in pairs)
    return next((f"the export's {fault}" for fault in faults if fault), None)


def _fault_at_size(model: Model, twin: Any, resized: Example, size: int) -> str | None:
    for trial in (resized.jittered(), resized):
        try:
            expected = run_pinned(twin, trial)
        except Exception:  # The module itself does not take it.
            continue
        try:
            return _fault(model, trial, expected, is_single=size == 1)
        except InvalidError as error:
            return str(error)
    return None


def _reworded(message: str, name: str, export: Export) -> str:
    """A message of the daemon's, with the user's line for the node that it names."""
    lines = filter(None, map(export.lines.get, re.findall(r"'(\w+)'", message)))
    origin = next((f", from the code{line}" for line in lines), "")
    return message.replace(f"model '{name}'", "the export") + origin


def _check_as(name: str, client: Client, export: Export, module: Any) -> None:
    pinned = export.onnx(module)
    pin_draws(pinned)
    example, fault = export.example, None
    try:
        client.load(name, pinned.SerializeToString(), persist=False, precision="fp32")
        model = client.model(name)
        for twin in (twin_of(module), shaken_twin_of(module, seed=2)):
            client.push_weights(name, export.weights(twin), persist=False)
            fault = fault or _fault(model, example, run_pinned(twin, example))
    except (InvalidError, UnsupportedError) as error:
        message = _reworded(str(error), name, export)
        raise type(error)(f"{message}; write that step with other operators") from None
    if fault:
        raise UnsupportedError(
            f"{fault}; the module may keep weights outside its parameters and buffers, change as "
            "it runs, or draw random numbers from outside PyTorch. Mend that, or export it "
            "yourself and load() the file"
        )
    for axes, size in _other_sizes(export):
        resized = example.resized(axes, size)
        if fault := _fault_at_size(model, twin, resized, size):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in resized.tensors)
            raise SizeError(
                f"with inputs of {shapes}, {_reworded(fault, name, export)}; {FIXED_SIZE}", axes
            )


def check(client: Client, export: Export, module: Any) -> None:
    """Runs it under a name of its own, so that no caller gets a wrong answer meanwhile."""
    name = f"push-check-{uuid.uuid4().hex}"
    try:
        _check_as(name, client, export, module)
    finally:
        with contextlib.suppress(Error):
            client.unload(name)
