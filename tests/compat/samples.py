"""The models that these tests serve, and the comparison of two builds' JSON."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from harness import Arrays, make_model, node, tensor

WIDTH = 4


def weights(factor: float) -> Arrays:
    return {"w": np.eye(WIDTH, dtype=np.float32) * factor}


def scaler(factor: float) -> onnx.ModelProto:
    """Computes y = factor * x, so an answer shows which weights made it."""
    x, y = tensor("x", ["n", WIDTH]), tensor("y", ["n", WIDTH])
    return make_model([node("MatMul", "x w", "y")], [x], [y], weights(factor))


def unsupported() -> onnx.ModelProto:
    return make_model([node("Frobnicate", "x", "y")], [tensor("x", [1])], [tensor("y", [1])])


def json_fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The path and the JSON type of every part. All elements of an array share one path."""
    yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, dict):
        for key, member in value.items():
            yield from json_fields(member, f"{path}.{key}")
    elif isinstance(value, list):
        for element in value:
            yield from json_fields(element, f"{path}[]")


def lost_fields(old: Any, new: Any) -> list[str]:
    """The fields of `old` that `new` lacks or gives another type. A null may become any type."""
    kept = set(json_fields(new))
    kept |= {(path, "NoneType") for path, _ in kept}
    return sorted(f"{path} ({kind})" for path, kind in set(json_fields(old)) - kept)
