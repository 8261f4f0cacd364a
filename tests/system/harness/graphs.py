"""Builds small ONNX models, and runs them on ONNX Runtime for reference."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from .library import Arrays


def tensor(
    name: str, shape: Sequence[int | str | None] | None, dtype: DTypeLike = np.float32
) -> onnx.ValueInfoProto:
    """An input or output. A string or None in `shape` is a dynamic axis."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def node(operator: str, inputs: str, outputs: str, **attributes: Any) -> onnx.NodeProto:
    """Names are separated by spaces: node("Gemm", "x w b", "y", transB=1)."""
    return helper.make_node(operator, inputs.split(), outputs.split(), **attributes)


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    weights: Mapping[str, ArrayLike] | None = None,
    opset: int = 17,
) -> onnx.ModelProto:
    """Weights keep NumPy's types, so a list of Python floats is float64."""
    initializers = [numpy_helper.from_array(np.asarray(w), n) for n, w in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset)]
    if any(each.domain == "ai.onnx.ml" for each in nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 3))
    return helper.make_model_gen_version(graph, opset_imports=opsets)


def reference(model: onnx.ModelProto | Path) -> Callable[[Arrays], Arrays]:
    """The model as a function, on one thread of ONNX Runtime's CPU provider."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)
