"""A module's ONNX graph, whose initializers have the names of the module's tensors."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

from ..arrays import Array, as_array
from ..errors import Error, InvalidError, UnsupportedError
from ..model import Model
from ..structure import METADATA_KEY, Structure, layout_of
from . import blame, graphs
from .axes import Axes, Rows, automatic_axes, find_rows, named_axes, row_count
from .draws import DRAWS
from .example import Example, numbering, output_tensors, tensor_paths
from .functions import FUNCTIONS
from .sampling import Substitutes, run_pinned, without_validation
from .twins import shaken_twin_of, tensors_of

# The graph gets an unused initializer with this name and its own digest. Each push of weights names
# it, and the daemon refuses a push that names an initializer which the newest version lacks. So
# weights never reach a graph that they were not checked for, whoever else loads under that name.
IDENTITY_PREFIX = "gpud.graph."


class _Flat(torch.nn.Module):
    """The module as the exporter sees it, with flat tuples of tensors going in and out."""

    def __init__(self, module: Any, example: Example) -> None:
        super().__init__()
        self.module = module
        self.example = example

    def forward(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        with without_validation(), Substitutes(DRAWS | FUNCTIONS):
            return output_tensors(self.example.replaced(tensors).call(self.module))


def _first_run(twin: Any, example: Example) -> Any:
    try:
        return run_pinned(twin, example)
    except Error as error:
        raise type(error)(f"{error}{blame.line_of(error)}") from None
    except Exception as error:
        raise InvalidError(
            f"the module fails on the example{blame.line_of(error)}: {blame.summary_of(error)}; "
            "give one that it takes on the CPU, as a batch"
        ) from error


def _as_batch(
    twin: Any, example: Example, fixed: set[tuple[int, int]]
) -> tuple[Example, Rows | None]:
    """An example that has at least two rows, since an exporter takes a size of 1 as fixed."""
    batch = example.replaced([tensor[None] for tensor in example.tensors])
    for candidate in (example, batch):
        if rows := find_rows(twin, candidate):
            if not any((index, axis) in fixed for index, axes in enumerate(rows) for axis in axes):
                return candidate.resized(rows, max(row_count(candidate, rows), 2)), rows
            return candidate, rows
    return example, None


@contextlib.contextmanager
def _any_steps() -> Iterator[None]:
    """PyTorch unrolls a recurrent layer to find its shapes, which fixes the number of steps."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError):  # Older releases have no way around that.
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def _trace(twin: Any, example: Example, axes: Axes, module: Any) -> Any:
    flat = _Flat(twin, example)
    flat.training = False
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            _any_steps(),
        ):
            program = torch.onnx.export(
                flat,
                (tuple(example.tensors),),
                dynamo=True,
                optimize=False,
                verbose=False,
                dynamic_shapes=(axes,) if any(axes) else None,
            )
    except Exception as error:
        raise UnsupportedError(blame.explain(error)) from error

    originals = {tensor.data_ptr(): name for name, tensor in tensors_of(module).items()}
    for constant in program.exported_program.constants.values():
        if torch.is_tensor(constant) and constant.numel() and constant.data_ptr() in originals:
            raise UnsupportedError(
                f"the module reaches '{originals[constant.data_ptr()]}' through a closure or a "
                "global, so later pushes would miss it; reach it through self"
            )
    return program


def _sizes_past_guards(program: Any, axes: Axes) -> set[int]:
    """The exporter notes a branch on a size as a range, and ONNX has no place for that."""
    ranges = program.exported_program.range_constraints.values()
    lowest = {int(r.lower) for r in ranges if r.lower.is_Integer and r.lower > 2}
    highest = {int(r.upper) for r in ranges if r.upper.is_Integer}
    # Limits that the caller stated are the caller's to keep.
    dims = [dim for entry in axes for dim in entry.values()]
    stated = {getattr(dim, end, None) for dim in dims for end in ("min", "max")}
    return {n - 1 for n in lowest if n not in stated} | {n + 1 for n in highest if n not in stated}


def _output_names(graph: Any, outputs: Any, inputs: list[str]) -> list[str]:
    """A tensor in a dictionary is named by its keys. The exporter names those of a plain tuple."""
    names: list[str] = []
    for port, path in zip(graph.output, tensor_paths(outputs), strict=True):
        name = port.name if _is_flat(outputs) else ".".join(map(str, path))
        while name[:1].isdigit() or not name or name in inputs or name in names:
            name = f"output.{name}"
        names.append(name)
    return names


def _is_flat(outputs: Any) -> bool:
    """Is it what any model gives, which is one tensor or a tuple of several?"""
    is_tuple = type(outputs) is tuple and len(outputs) > 1 and all(map(torch.is_tensor, outputs))
    return is_tuple or bool(torch.is_tensor(outputs))


def _sizes(module: Any) -> dict[str, tuple[Any, Any]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors_of(module).items()}


class Export:
    def __init__(
        self,
        module: Any,
        given: Example,
        dynamic_shapes: Any,
        served: Model | None,
        fixed: set[tuple[int, int]],
    ) -> None:
        """`fixed` has the inputs and axes that may not vary, for when `dynamic_shapes` is None."""
        self.module = weakref.ref(module)
        self.given = given
        self._dynamic_shapes = repr(dynamic_shapes)
        self._sizes = _sizes(module)

        twin = shaken_twin_of(module, seed=1)
        if dynamic_shapes is None:
            self.example, rows = _as_batch(twin, given, fixed)
            axes = automatic_axes(self.example, rows, served, fixed)
        else:
            self.example, rows, axes = given, None, named_axes(given, dynamic_shapes)
        outputs = _first_run(twin, self.example)
        if not output_tensors(outputs):
            raise InvalidError("forward() returns no tensor")
        program = _trace(twin, self.example, axes, module)
        self.sizes_past_guards = _sizes_past_guards(program, axes)
        self._model = program.model_proto
        self.graph = self._model.graph
        self.lines = {
            node.name: blame.line_in(note.value)
            for node in self.graph.node
            for note in node.metadata_props
            if note.key.endswith("stack_trace")
        }
        graphs.strip_notes(self._model)
        for port, tensor in zip(self.graph.output, output_tensors(outputs), strict=True):
            graphs.trim_rank(port, tensor.ndim)
        self._settle_axes(axes, rows)
        self._separate_weights(self._name_ports(outputs, served))
        self._add_identity()

    def fits(self, module: Any, example: Example | None, dynamic_shapes: Any) -> bool:
        if self.module() is not module or _sizes(module) != self._sizes:
            return False
        if dynamic_shapes is not None and repr(dynamic_shapes) != self._dynamic_shapes:
            return False
        return example is None or (
            example.outline() == self.given.outline() and self._takes_sizes_of(example)
        )

    def weights(self, module: Any) -> dict[str, Array]:
        own = tensors_of(module)
        return self._constants | {k: as_array(own[v].cpu()) for k, v in self._names.items()}

    def onnx(self, module: Any) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for name, array in self.weights(module).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model

    def file(self, module: Any) -> bytes:
        return bytes(self.onnx(module).SerializeToString())

    def _takes_sizes_of(self, example: Example) -> bool:
        """Does it differ from the first example only on axes that vary?"""
        for port, new, old in zip(
            self.graph.input, example.tensors, self.given.tensors, strict=True
        ):
            axes = list(graphs.axes_of(port))
            axes = axes[len(axes) - old.ndim :]  # One observation lacks the first.
            sizes = zip(axes, new.shape, old.shape, strict=True)
            if any(now != before and not axis.dim_param for axis, now, before in sizes):
                return False
        return True

    def _settle_axes(self, axes: Axes, rows: Rows | None) -> None:
        """Gives the rows one name in all inputs, and notes those that came out fixed."""
        symbols, fixed = set(), []
        for index, (port, name) in enumerate(
            zip(self.graph.input, self.example.names, strict=True)
        ):
            required = [a for a, dim in axes[index].items() if dim != torch.export.Dim.AUTO]
            for axis in rows[index] if rows else required:
                size = graphs.axes_of(port)[axis]
                if size.dim_param:
                    symbols.add(size.dim_param)
                else:
                    fixed.append(f"axis {axis} of '{name}' at {size.dim_value}")
        if fixed and not rows:
            raise UnsupportedError(f"the export fixed {', '.join(fixed)}; {blame.FIXED_SIZE}")
        self.fixed_rows = fixed
        if rows:
            graphs.name_axes(self.graph, symbols, "rows")

    def _name_ports(self, outputs: Any, served: Model | None) -> dict[str, str]:
        """Returns the module's name for each of the graph's weights."""
        layouts, inputs = self.example.layouts(), self.example.names
        positional = list(self.example.arguments)[: self.example.positional_count]
        # Callers that pass plain tensors in order get plain arrays in order, as from any model.
        is_flat = list(layouts) == positional[: len(inputs)] and all(
            isinstance(layout, int) for layout in layouts.values()
        )
        structure = Structure(layouts, layout_of(outputs, numbering()), is_flat)
        names = inputs, _output_names(self.graph, outputs, inputs)
        # Callers that have the served model open can go on only if its names stay.
        if served and served._structure in (None, structure):
            taken = [port.name for port in served.inputs], [port.name for port in served.outputs]
            if list(map(len, taken)) == list(map(len, names)):
                names = taken

        graphs.rename(self.graph, {f"module.{name}": name for name in self._sizes})
        moved = graphs.name_ports(self.graph, *names)
        if not (is_flat and _is_flat(outputs)):
            self._model.metadata_props.add(key=METADATA_KEY, value=structure.to_json())
        return {moved.get(name, name): name for name in self._sizes}

    def _separate_weights(self, own: dict[str, str]) -> None:
        initializers = self.graph.initializer
        self._names = {t.name: own[t.name] for t in initializers if t.name in own}
        self._constants = {
            t.name: onnx.numpy_helper.to_array(t) for t in initializers if t.name not in own
        }
        self.graph.ClearField("initializer")

    def _add_identity(self) -> None:
        digest = hashlib.sha256(self._model.SerializeToString(deterministic=True))
        # It is an integer, so that push_weights() with the module's own tensors may leave it out.
        self._constants[IDENTITY_PREFIX + digest.hexdigest()[:32]] = np.zeros(1, np.int64)
