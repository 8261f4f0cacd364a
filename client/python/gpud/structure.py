"""How a model's inputs and outputs nest, as those of a pushed module may.

The daemon knows only flat lists of tensors. The ONNX file's metadata says how they nest, as the
JSON object {"inputs": {argument: layout}, "outputs": layout}. If it also has "flat", a call gives
its arrays as one flat tuple. A layout is one of:

- a number, which is the position of an input or an output;
- null, for what is not a tensor;
- {"kind": "dict", "tuple", "list" or "namedtuple", "keys": [key], "items": [layout]}.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from .errors import InvalidError

METADATA_KEY = "gpud.structure"

Layout: TypeAlias = int | dict[str, Any] | None


def parts_of(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of a container and its items by key, or None for anything else."""
    if type(value) is dict:
        return "dict", value
    if type(value) is tuple:
        return "tuple", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "namedtuple", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return None


def with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    """A container like the first, with other items."""
    if isinstance(container, Mapping):
        return parts
    if isinstance(container, tuple | list) and not hasattr(container, "_fields"):
        return type(container)(parts.values())
    return type(container)(**parts)


def leaves_of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """All that is not a container, in order, each with the keys that lead to it."""
    if (found := parts_of(value)) is None:
        yield path, value
        return
    for key, item in found[1].items():
        yield from leaves_of(item, (*path, key))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if (found := parts_of(value)) is None:
        return function(value)
    return with_parts(value, {key: map_leaves(function, item) for key, item in found[1].items()})


def layout_of(value: Any, number: Callable[[Any], int | None]) -> Layout:
    """`number` is given the leaves in order."""
    if (found := parts_of(value)) is None:
        return number(value)
    kind, parts = found
    keys = [key if isinstance(key, int) else str(key) for key in parts]
    return {"kind": kind, "keys": keys, "items": [layout_of(v, number) for v in parts.values()]}


def _positions(layout: Layout) -> list[int]:
    """Raises if the layout is malformed."""
    if layout is None or isinstance(layout, int):
        return [] if layout is None else [layout]
    if layout["kind"] not in _MAKERS or len(set(layout["keys"])) != len(layout["items"]):
        raise ValueError(layout)
    return [position for item in layout["items"] for position in _positions(item)]


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    """A named tuple that pickles, though its class has no name in any module."""
    base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": lambda self: (_record, (fields, tuple(self)))}
    return type("Record", (base,), members)


def _record(keys: Sequence[str], items: Sequence[Any]) -> Any:
    return _record_type(tuple(keys))(*items)


_MAKERS: dict[str, Callable[[Sequence[Any], list[Any]], Any]] = {
    "dict": lambda keys, items: dict(zip(keys, items, strict=True)),
    "tuple": lambda _, items: tuple(items),
    "list": lambda _, items: items,
    "namedtuple": _record,
}


def nest(layout: Layout, flat: Sequence[Any]) -> Any:
    if layout is None or isinstance(layout, int):
        return None if layout is None else flat[layout]
    items = [flat[item] if type(item) is int else nest(item, flat) for item in layout["items"]]
    return _MAKERS[layout["kind"]](layout["keys"], items)


def _unnest(layout: Layout, value: Any, flat: list[Any], path: tuple[Any, ...]) -> None:
    if layout is None:
        return
    if isinstance(layout, int):
        flat[layout] = value
        return
    keys, by_key = layout["keys"], layout["kind"] == "dict"
    kind, parts = parts_of(value) or (None, {})
    if kind not in (None, "dict") and not by_key and len(parts) == len(keys):
        parts = dict(zip(keys, parts.values(), strict=True))
    elif kind != "dict" or parts.keys() != set(keys):
        expected = f"a dictionary of {keys}" if by_key else f"a tuple of {len(keys)}"
        got = f" of {list(parts) if kind == 'dict' else len(parts)}" if kind else ""
        name = ".".join(map(str, path))
        raise InvalidError(f"input '{name}': expected {expected}, got {type(value).__name__}{got}")
    for key, item in zip(keys, layout["items"], strict=True):
        _unnest(item, parts[key], flat, (*path, key))


class FlatResults(tuple[Any, ...]):
    """A call's arrays in order. The module's own keys and fields reach them too."""

    nested: Any

    def __getitem__(self, key: Any) -> Any:
        return self.nested[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self.nested if isinstance(key, str) else super().__contains__(key)

    def __getattr__(self, name: str) -> Any:
        if name == "nested" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.nested, name)


@dataclasses.dataclass(frozen=True)
class Structure:
    inputs: dict[str, Layout]
    outputs: Layout
    flat_results: bool = False

    @classmethod
    def parse(cls, text: bytes, input_count: int, output_count: int) -> Structure:
        try:
            fields = json.loads(text)
            structure = cls(dict(fields["inputs"]), fields["outputs"], "flat" in fields)
            inputs = [p for layout in structure.inputs.values() for p in _positions(layout)]
            found = sorted(inputs), sorted(_positions(structure.outputs))
            if found == (list(range(input_count)), list(range(output_count))):
                return structure
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise InvalidError(f"its metadata '{METADATA_KEY}' does not fit its inputs and outputs")

    def to_json(self) -> str:
        flat = {"flat": True} if self.flat_results else {}
        return json.dumps({"inputs": self.inputs, "outputs": self.outputs, **flat})

    def results(self, arrays: Sequence[Any]) -> Any:
        if not self.flat_results:
            return nest(self.outputs, arrays)
        if len(arrays) == 1:
            return arrays[0]
        results = FlatResults(arrays)
        results.nested = nest(self.outputs, arrays)
        return results

    def flatten(self, arguments: Sequence[Any], count: int) -> tuple[Any, ...]:
        """The `count` tensors of a call, from its arguments in the order of `inputs`."""
        flat: list[Any] = [None] * count
        for (name, layout), value in zip(self.inputs.items(), arguments, strict=True):
            _unnest(layout, value, flat, (name,))
        return tuple(flat)
