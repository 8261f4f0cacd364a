"""A module's example arguments, and calls of the module with other tensors in their places."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import InvalidError, UnsupportedError
from ..model import Model
from ..structure import Layout, layout_of, leaves_of, map_leaves, nest, parts_of, with_parts
from .twins import host_copy


def _is_numbers(value: Any) -> bool:
    """A number, or lists of them. A bool alone is a switch, such as deterministic=True."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, bool) or _is_numbers(item) for item in value)
    return isinstance(value, int | float) and not isinstance(value, bool)


def _with_tensors(value: Any, float_dtype: Any) -> Any:
    if torch.is_tensor(value):
        return host_copy(value).contiguous()
    if isinstance(value, np.ndarray | np.generic) or _is_numbers(value):
        tensor = torch.from_numpy(np.array(value, order="C"))
        return tensor.to(float_dtype) if tensor.dtype == torch.float64 else tensor
    if found := parts_of(value):
        return with_parts(value, {k: _with_tensors(v, float_dtype) for k, v in found[1].items()})
    return value


def _positional_names(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidError(f"the example does not fit forward{signature}: {error}") from None
    names = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(len(args))]
        else:
            names.append(parameter.name)
    return names[: len(args)]


def numbering() -> Callable[[Any], int | None]:
    """For layout_of(): numbers the tensors in order."""
    numbers = itertools.count()
    return lambda leaf: next(numbers) if torch.is_tensor(leaf) else None


def tensor_paths(value: Any) -> list[tuple[Any, ...]]:
    return [path for path, leaf in leaves_of(value) if torch.is_tensor(leaf)]


def output_tensors(outputs: Any) -> tuple[Any, ...]:
    leaves = [leaf for _, leaf in leaves_of(outputs) if leaf is not None]
    for leaf in leaves:
        if not torch.is_tensor(leaf):
            raise UnsupportedError(
                f"forward() returns a {type(leaf).__name__}, and gpud can return only tensors, "
                "alone or in tuples and dictionaries; push a module that returns, say, a "
                "distribution's sample or its logits"
            )
    return tuple(leaves)


@dataclasses.dataclass(frozen=True)
class Example:
    """Arguments by name. Their tensors become the model's inputs, and the rest is fixed."""

    arguments: dict[str, Any]
    positional_count: int

    @classmethod
    def given(cls, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
        # NumPy's floats are float64 whatever the module's are.
        floats = (host_copy(p.new_empty(0)) for p in module.parameters() if p.is_floating_point())
        dtype = next(floats, torch.empty(0)).dtype
        named = dict(zip(_positional_names(module, args, kwargs), args, strict=True), **kwargs)
        return cls(_with_tensors(named, dtype), len(args))

    @classmethod
    def made_up(cls, module: Any, served: Model) -> Example:
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for port in served.inputs:
            if port.shape is None:
                raise InvalidError(f"input '{port.name}' has no shape, so push() needs an example")
            dtype = getattr(torch, port.dtype)
            values = torch.randn([size or 2 for size in port.shape], generator=generator)
            tensors.append((values if dtype.is_floating_point else values > 0).to(dtype))
        if not served._structure:
            return cls.given(module, tensors, {})
        named = {name: nest(layout, tensors) for name, layout in served._structure.inputs.items()}
        if named.keys() <= inspect.signature(module.forward).parameters.keys():
            return cls.given(module, (), named)
        return cls.given(module, list(named.values()), {})

    @property
    def tensors(self) -> list[Any]:
        return [leaf for _, leaf in leaves_of(self.arguments) if torch.is_tensor(leaf)]

    @property
    def names(self) -> list[str]:
        return [".".join(map(str, path)) for path in tensor_paths(self.arguments)]

    def layouts(self) -> dict[str, Layout]:
        """Of the arguments that hold a tensor."""
        number = numbering()
        return {k: layout_of(v, number) for k, v in self.arguments.items() if tensor_paths(v)}

    def outline(self) -> list[tuple[Any, ...]]:
        """All but the tensors' values and sizes, and but for objects that are made anew."""
        return [
            (path, leaf.dtype, leaf.ndim)
            if torch.is_tensor(leaf)
            else (path, leaf if isinstance(leaf, bool | str) else type(leaf))
            for path, leaf in leaves_of(self.arguments)
        ]

    def replaced(self, tensors: Sequence[Any]) -> Example:
        others = iter(tensors)
        arguments = map_leaves(lambda v: next(others) if torch.is_tensor(v) else v, self.arguments)
        return Example(arguments, self.positional_count)

    def call(self, module: Any) -> Any:
        # The module may write to its inputs.
        items = list(self.replaced([tensor.clone() for tensor in self.tensors]).arguments.items())
        args, kwargs = items[: self.positional_count], items[self.positional_count :]
        return module(*[value for _, value in args], **dict(kwargs))

    def resized(self, axes: Sequence[Sequence[int]], size: int) -> Example:
        """With `size` on these axes of each tensor. Values repeat, so indices stay valid."""
        tensors = []
        for tensor, chosen in zip(self.tensors, axes, strict=True):
            for axis in chosen:
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            tensors.append(tensor)
        return self.replaced(tensors)

    def jittered(self) -> Example:
        """With its floats moved a little, since an example is often all zeros."""
        generator = torch.Generator().manual_seed(3)
        return self.replaced(
            [
                t + 0.25 * torch.rand(t.shape, generator=generator, dtype=t.dtype)
                if t.is_floating_point()
                else t
                for t in self.tensors
            ]
        )
