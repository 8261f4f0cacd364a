"""Pushes a PyTorch module. It needs torch, onnx and onnxscript.

An exporter folds batch norm into convolutions, and merges tensors that happen to be equal, as a new
network's are. After either, the module's weights no longer fit the graph. So the export is made
with its optimiser off and from a copy whose weights all differ, and is then tried with others.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import InvalidError, NotFoundError, UnsupportedError
from ..model import Model
from ..options import Settings
from .blame import FIXED_SIZE
from .check import SizeError, check
from .example import Example
from .export import Export
from .twins import unwrap

if TYPE_CHECKING:
    from ..client import Client


def _checked_export(
    client: Client, module: Any, example: Example, dynamic_shapes: Any, served: Model | None
) -> Export:
    """An axis that nobody asked to vary is fixed if the export is wrong for its other sizes."""
    fixed: set[tuple[int, int]] = set()
    reason = FIXED_SIZE
    while True:
        export = Export(module, example, dynamic_shapes, served, fixed)
        try:
            check(client, export, module)
            break
        except SizeError as error:
            wrong = {(index, axis) for index, axes in enumerate(error.axes) for axis in axes}
            if dynamic_shapes is not None or wrong <= fixed:
                raise UnsupportedError(str(error)) from None
            fixed, reason = fixed | wrong, str(error)
    if export.fixed_rows:
        warnings.warn(
            f"the model takes no other number of rows, with {', '.join(export.fixed_rows)}: "
            f"{reason}. To accept that, pass dynamic_shapes={{}}",
            stacklevel=4,
        )
    return export


def export_for(
    client: Client,
    name: str,
    module: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> Export:
    """The export that this client last pushed under `name` if it still fits, or a checked one."""
    module = unwrap(module)
    example = Example.given(module, args, kwargs or {}) if args or kwargs else None
    export = client._exports.get(name)
    if export and export.fits(module, example, dynamic_shapes):
        return export

    served = None
    with contextlib.suppress(NotFoundError, UnsupportedError, InvalidError):
        served = client.model(name)
    if example is None and export and export.module() is module:
        example = export.given
    elif example is None and served:
        example = Example.made_up(module, served)
    elif example is None:
        raise InvalidError(f"model '{name}' is not served yet, so push() needs example inputs")
    return _checked_export(client, module, example, dynamic_shapes, served)


def push(client: Client, name: str, export: Export, settings: Settings) -> int:
    if client._exports.get(name) is export:
        # The daemon refuses if it has lost the model, or now has another graph under that name.
        with contextlib.suppress(NotFoundError, InvalidError):
            return client.push_weights(name, export.weights(export.module()), **settings)
    version = client.load(name, export.file(export.module()), **settings)
    client._exports[name] = export
    return version
