"""Models in ONNX's text syntax, and seeded inputs for them."""

import numpy as np
import onnx
import onnx.parser

from harness import Arrays


def parse(opset: int, text: str) -> onnx.ModelProto:
    """`text` is a graph without its name, and then any functions of the domain "local"."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "ai.onnx.ml": 1]>'
    return onnx.parser.parse_model(f"{header} test {text}")


def random_inputs(model: onnx.ModelProto, rows: int) -> Arrays:
    """Every dynamic axis gets `rows`. Integers are from -2 to 2, or from 0 if unsigned."""
    random = np.random.default_rng(rows)
    inputs = {}
    for port in model.graph.input:
        declared = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        shape = [rows if axis.dim_param else axis.dim_value for axis in declared.shape.dim]
        whole = random.integers(
            -2 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 3, shape
        )
        inputs[port.name] = np.asarray(
            random.normal(size=shape) if dtype.kind == "f" else whole, dtype
        )
    return inputs
