"""Networks whose sizes vary, with random weights and without PyTorch, and calls of many sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from harness import Arrays, make_model, tensor

RANDOM = np.random.default_rng(0)


def floats(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: Arrays = {}

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a weight."""
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"w{len(self.weights)}")
            if not isinstance(each, str):
                self.weights[names[-1]] = np.asarray(each)
        name = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self(
            "Add", self("MatMul", x, floats(inputs, outputs) / inputs**0.5), floats(outputs)
        )

    def norm(self, x: str, width: int) -> str:
        return self("LayerNormalization", x, np.ones(width, np.float32), floats(width) / 10)

    def model(self, output: str, *inputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        return make_model(self.nodes, inputs, [tensor(output, None)], self.weights, 21)


def encoder(masked: bool, can_pad: bool = True) -> onnx.ModelProto:
    g = Graph()
    places = g("Slice", floats(512, 384), [0], g("Shape", "ids", start=1))
    x = g.norm(g("Add", g("Gather", floats(30522, 384), "ids"), places), 384)
    shown = g("Unsqueeze", g("Cast", "mask", to=onnx.TensorProto.BOOL), [1, 2]) if masked else ""
    for _ in range(6):
        q, k, v = (
            g("Transpose", g("Reshape", g.dense(x, 384, 384), [0, 0, 12, 32]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g("Mul", g("MatMul", q, k), np.float32(32**-0.5))
        scores = g("Where", shown, scores, np.float32(-1e4)) if masked else scores
        mixed = g("Transpose", g("MatMul", g("Softmax", scores), v), perm=[0, 2, 1, 3])
        x = g.norm(g("Add", x, g.dense(g("Reshape", mixed, [0, 0, 384]), 384, 384)), 384)
        x = g.norm(g("Add", x, g.dense(g("Gelu", g.dense(x, 384, 1536)), 1536, 384)), 384)
    if not can_pad:
        # A filter that is as long as the text rules padding out.
        line = g("Unsqueeze", g("Cast", "ids", to=onnx.TensorProto.FLOAT), [1])
        zeros = g("ConstantOfShape", g("Concat", [1, 1], g("Shape", "ids", start=1), axis=0))
        x = g("Add", x, g("Conv", line, zeros))
    inputs = [tensor(name, ["rows", "tokens"], np.int64) for name in ("ids", "mask")[: 1 + masked]]
    return g.model(g("ReduceMean", x, [1], keepdims=0), *inputs)


def mesh_graph() -> onnx.ModelProto:
    g = Graph()

    def mlp(*parts: str) -> str:
        hidden = g("Relu", g.dense(g("Concat", *parts, axis=1), 128 * len(parts), 128))
        return g.norm(g.dense(hidden, 128, 128), 128)

    n = g("Relu", g.norm(g.dense("nodes", 12, 128), 128))
    e = g("Relu", g.norm(g.dense("edges", 3, 128), 128))
    ends = g("Expand", g("Unsqueeze", "receivers", [1]), g("Shape", e))
    for _ in range(6):
        e = g("Add", e, mlp(e, g("Gather", n, "senders"), g("Gather", n, "receivers")))
        sums = g("ScatterElements", g("ConstantOfShape", g("Shape", n)), ends, e, reduction="add")
        n = g("Add", n, mlp(n, sums))
    indices = [tensor(name, ["e"], np.int64) for name in ("senders", "receivers")]
    features = tensor("nodes", ["n", 12]), tensor("edges", ["e", 3])
    return g.model(g.dense(n, 128, 3), *features, *indices)


def unet() -> onnx.ModelProto:
    g = Graph()

    def block(x: str, inputs: int, outputs: int) -> str:
        for width in (inputs, outputs):
            x = g("Conv", x, floats(outputs, width, 3, 3) / width, floats(outputs), pads=[1] * 4)
            x = g("GroupNormalization", x, floats(outputs), floats(outputs), num_groups=8)
            x = g("Mul", x, g("Sigmoid", x))
        return x

    skips = [block("x", 4, 32)]
    for width in (32, 64, 128):
        pooled = g("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(block(pooled, width, 2 * width))
    x = skips.pop()
    for width in (128, 64, 32):
        x = g("ConvTranspose", x, floats(2 * width, width, 2, 2) / width, strides=[2, 2])
        x = block(g("Concat", x, skips.pop(), axis=1), 2 * width, width)
    return g.model(g("Conv", x, floats(4, 32, 1, 1)), tensor("x", ["rows", 4, "height", "width"]))


def text(masked: bool, length: int) -> Arrays:
    ids = {"ids": RANDOM.integers(0, 30522, (1, length))}
    return ids | {"mask": np.ones((1, length), np.int64)} if masked else ids


def mesh(nodes: int) -> Arrays:
    senders, receivers = RANDOM.integers(0, nodes, (2, 6 * nodes))
    features = {"nodes": floats(nodes, 12), "edges": floats(6 * nodes, 3)}
    return features | {"senders": senders, "receivers": receivers}


# A model, its calls of many sizes, and its call of one.
Workload = tuple[onnx.ModelProto, list[Arrays], Arrays]


def texts(masked: bool) -> Workload:
    lengths = np.clip(RANDOM.lognormal(np.log(45), 0.8, 1000), 5, 256).astype(int)
    return encoder(masked), [text(masked, length) for length in lengths], text(masked, 256)


def meshes() -> Workload:
    return mesh_graph(), [mesh(nodes) for nodes in RANDOM.integers(20, 2001, 200)], mesh(1010)


def images() -> Workload:
    calls = [{"x": floats(1, 4, *sides)} for sides in 8 * RANDOM.integers(8, 25, (200, 2))]
    return unet(), calls, {"x": floats(1, 4, 128, 128)}


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "encoder": lambda: texts(masked=False),
    "masked-encoder": lambda: texts(masked=True),
    "mesh-graph": meshes,
    "unet": images,
}
