"""Pushes a PyTorch module. It needs torch, onnx and onnxscript.

An exporter folds batch norm into convolutions, and merges tensors that happen to be equal, as a new
network's are. After either, the module's weights no longer fit the graph. So the export is made
with its optimiser off and from a copy whose weights all differ, and is then tried with others.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import uuid
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from .arrays import Array, as_array
from .errors import Error, InvalidError, NotFoundError, UnsupportedError
from .model import Model
from .options import Settings

if TYPE_CHECKING:
    from .client import Client

# The norm of the difference over the norm of the module's output.
TOLERANCE = 1e-3


def tensors_of(module: Any) -> dict[str, Any]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def shaken_copy(module: Any, seed: int) -> Any:
    """On the CPU, in evaluation mode, and with each weight moved a little. Variances only grow."""
    twin = copy.deepcopy(module).cpu()
    generator = torch.Generator().manual_seed(seed)
    for tensor in itertools.chain(twin.parameters(), twin.buffers()):
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
            tensor.data += noise * (0.1 * tensor.data.abs() + 0.001)
    return twin.eval()


def made_up_inputs(served: Model) -> tuple[Any, ...]:
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for port in served.inputs:
        if port.shape is None:
            raise InvalidError(f"input '{port.name}' has no shape, so push() needs an example")
        dtype = getattr(torch, port.dtype)
        values = torch.randn([size or 2 for size in port.shape], generator=generator)
        inputs.append((values if dtype.is_floating_point else values > 0).to(dtype))
    return tuple(inputs)


def varying_axes(example: tuple[Any, ...], served: Model | None) -> tuple[dict[int, Any], ...]:
    """Those that vary in the served model, or else each input's first."""
    if served and len(served.inputs) == len(example):
        shapes = [port.shape or () for port in served.inputs]
    else:
        shapes = [(None,)[: value.ndim] for value in example]
    auto = torch.export.Dim.AUTO
    return tuple({i: auto for i, size in enumerate(shape) if size is None} for shape in shapes)


class Export:
    """A module's graph, whose initializers have the names of the module's tensors."""

    def __init__(self, module: Any, example: tuple[Any, ...], served: Model | None) -> None:
        self.module = weakref.ref(module)
        twin = shaken_copy(module, seed=1)
        shapes = torch.export.ShapesCollection()
        for value, axes in zip(example, varying_axes(example, served), strict=True):
            shapes[value] = axes
        with warnings.catch_warnings(action="ignore"):
            self.graph = torch.onnx.export(
                twin,
                example,
                dynamo=True,
                optimize=False,
                verbose=False,
                dynamic_shapes=shapes.dynamic_shapes(twin, example),
                input_names=[port.name for port in served.inputs] if served else None,
                output_names=[port.name for port in served.outputs] if served else None,
            ).model_proto
        own = tensors_of(twin)
        initializers = self.graph.graph.initializer
        self.names = [tensor.name for tensor in initializers if tensor.name in own]
        self.constants = {
            tensor.name: onnx.numpy_helper.to_array(tensor)
            for tensor in initializers
            if tensor.name not in own
        }

    def weights(self, module: Any) -> dict[str, Array]:
        own = tensors_of(module)
        return self.constants | {name: as_array(own[name].cpu()) for name in self.names}

    def file(self, module: Any) -> bytes:
        weights = self.weights(module)
        for tensor in self.graph.graph.initializer:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
        return bytes(self.graph.SerializeToString())

    def check(self, client: Client, module: Any, example: tuple[Any, ...]) -> None:
        """Runs it under a name of its own, so that no caller gets a wrong answer meanwhile."""
        name = f"push-check-{uuid.uuid4().hex}"
        try:
            client.load(name, self.file(module), persist=False, precision="fp32")
            for twin in (copy.deepcopy(module).cpu().eval(), shaken_copy(module, seed=2)):
                client.push_weights(name, self.weights(twin), persist=False)
                got = client.model(name)(*example)
                with torch.no_grad():
                    compare(flatten(got), flatten(twin(*example)))
        finally:
            with contextlib.suppress(Error):
                client.unload(name)


def flatten(outputs: Any) -> list[Array]:
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    if isinstance(outputs, tuple | list):
        return [array for part in outputs for array in flatten(part)]
    return [] if outputs is None else [as_array(outputs).astype(np.float64)]


def compare(got: list[Array], expected: list[Array]) -> None:
    """An infinity, as in masked logits, must be met by the same."""
    if [array.shape for array in got] != [array.shape for array in expected]:
        raise UnsupportedError("the export's outputs do not have the shapes of the module's")
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        finite = np.isfinite(theirs)
        error, norm = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
        same_rest = np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
        if not (error <= TOLERANCE * norm + 1e-6 and same_rest):
            raise UnsupportedError(
                f"output {index} of the export is {error:.3g} away from the module's, whose norm "
                f"is {norm:.3g}; the module may be random, or keep weights outside its parameters "
                "and buffers. Export it yourself, and load() the file"
            )


def push(
    client: Client, name: str, module: Any, example: tuple[Any, ...], settings: Settings
) -> int:
    export = client._exports.get(name)
    if export and export.module() is module:
        # Otherwise the daemon has lost the model, or has been given another of that name.
        with contextlib.suppress(NotFoundError, InvalidError):
            return client.push_weights(name, export.weights(module), **settings)
    else:
        served = None
        with contextlib.suppress(NotFoundError, UnsupportedError, InvalidError):
            served = client.model(name)
        if example:
            example = tuple(torch.as_tensor(value).detach().cpu() for value in example)
        elif served:
            example = made_up_inputs(served)
        else:
            raise InvalidError(f"model '{name}' is not served yet, so push() needs example inputs")
        export = Export(module, example, served)
        export.check(client, module, example)
    version = client.load(name, export.file(module), **settings)
    client._exports[name] = export
    return version
