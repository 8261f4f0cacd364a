"""Builds a random ONNX graph whose input has axes of varying length, and calls for it.

An operation is kept if ONNX Runtime can run it on all the calls. Each is continuous, so rounding
can never change a result by much.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import helper

from harness import Arrays, make_model, reference, tensor
from random_graphs import OPSET, DoesNotFitError, require

CALLS = 10
MAX_ELEMENTS = 100_000
END = 2**40

T = TypeVar("T")


class Value(NamedTuple):
    name: str
    shape: tuple[int | None, ...]  # None where the calls differ.


class VaryingGraph:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: Arrays = {}
        layouts: list[list[int | str]] = [
            ["rows", "a", 6],
            ["rows", 4, "a"],
            ["rows", 2, "a", "b"],
            ["rows", "a", "b"],
            [1, "a", 4],
            ["a", 4],
        ]
        self.layout = self.pick(layouts)
        low = self.pick([3, 9, 17])
        self.calls: list[Arrays] = []
        for _ in range(CALLS):
            sizes = {"rows": self.between(1, 3)} | {s: self.between(low, 2 * low - 2) for s in "ab"}
            shape = [sizes[size] if isinstance(size, str) else size for size in self.layout]
            self.calls.append({"x": self.rng.normal(size=shape).astype(np.float32)})
        self.values = [Value("x", tuple(s if isinstance(s, int) else None for s in self.layout))]
        wanted = self.between(2, 8)
        while len(self.values) <= wanted:
            self.grow()

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def pick(self, choices: Sequence[T]) -> T:
        require(choices)
        return choices[self.between(0, len(choices) - 1)]

    def axis(self, x: Value) -> int:
        """Mostly one that varies, and seldom the first."""
        later = [a for a, size in enumerate(x.shape) if a > 0 and size is None]
        return self.pick([*range(len(x.shape)), *later * 4])

    def constant(self, data: Any, dtype: type = np.int64) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(data, dtype)
        return name

    def weight(self, *shape: int | None) -> str:
        require(None not in shape)
        sizes = [size or 0 for size in shape]
        scale = math.sqrt(sizes[0] / math.prod(sizes))
        return self.constant(self.rng.normal(size=sizes) * scale, np.float32)

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def sizes(self, x: Value, first: int, end: int) -> str:
        return self.apply("Shape", x.name, start=first, end=end)

    def model(self, outputs: Sequence[str] = ()) -> onnx.ModelProto:
        used = {name for node in self.nodes for name in node.input}
        outputs = outputs or [x.name for x in self.values[1:] if x.name not in used]
        weights = {name: data for name, data in self.weights.items() if name in used}
        ports = [tensor(name, None) for name in outputs]
        return make_model(self.nodes, [tensor("x", self.layout)], ports, weights, OPSET)

    def shape_of(self, name: str) -> tuple[int | None, ...]:
        try:
            run = reference(self.model([name]))
            results = [run(call)[name] for call in self.calls]
        except Exception as error:  # ONNX Runtime's errors have no common class.
            raise DoesNotFitError from error
        require(all(0 < y.size <= MAX_ELEMENTS and 0 < y.ndim <= 5 for y in results))
        sizes = zip(*(y.shape for y in results), strict=True)
        return tuple(each[0] if len(set(each)) == 1 else None for each in sizes)

    def grow(self) -> None:
        nodes = len(self.nodes)
        x = self.values[-1] if self.rng.random() < 0.85 else self.pick(self.values)
        try:
            name = self.pick(OPERATIONS)(self, x)
            self.values.append(Value(name, self.shape_of(name)))
        except DoesNotFitError:
            del self.nodes[nodes:]


def elementwise(g: VaryingGraph, x: Value) -> str:
    y = g.apply(g.pick(["Tanh", "Sigmoid", "Relu", "Neg"]), x.name)
    others = [v.name for v in g.values if v.shape == x.shape]
    return g.apply(g.pick(["Add", "Mul", "Max"]), y, g.pick(others))


def transpose(g: VaryingGraph, x: Value) -> str:
    return g.apply("Transpose", x.name, perm=g.rng.permutation(len(x.shape)).tolist())


def merged(g: VaryingGraph, x: Value, first: int, end: int, middle: Sequence[int]) -> str:
    parts = [g.sizes(x, 0, first), g.constant(middle), g.sizes(x, end, len(x.shape))]
    return g.apply("Reshape", x.name, g.apply("Concat", *parts, axis=0))


def reshape(g: VaryingGraph, x: Value) -> str:
    first = g.axis(x)
    return merged(g, x, first, first + g.between(1, 3), g.pick([[-1], [-1], [2, -1], [-1, 2]]))


def flatten_and_restore(g: VaryingGraph, x: Value) -> str:
    first = g.between(0, len(x.shape) - 1)
    flat = along_axis(g, Value(merged(g, x, first, len(x.shape), [-1]), (None,) * (first + 1)))
    return g.apply("Reshape", flat, g.apply("Shape", x.name))


def slice_(g: VaryingGraph, x: Value) -> str:
    ranges = [(1, END, 1), (0, -1, 1), (0, END, 2), (-2, END, 1), (-1, -END, -1), (0, 12, 1)]
    start, end, step = g.pick(ranges)
    return g.apply("Slice", x.name, *(g.constant([n]) for n in (start, end, g.axis(x), step)))


def pad(g: VaryingGraph, x: Value) -> str:
    amounts, fill = g.constant([g.between(0, 2), g.between(0, 2)]), g.constant(0.5, np.float32)
    axis, mode = g.axis(x), g.pick(["constant", "constant", "edge", "reflect"])
    return g.apply("Pad", x.name, amounts, fill, g.constant([axis]), mode=mode)


def concat(g: VaryingGraph, x: Value) -> str:
    others = [v.name for v in g.values if len(v.shape) == len(x.shape)]
    return g.apply("Concat", x.name, g.pick(others), axis=g.axis(x))


def tile(g: VaryingGraph, x: Value) -> str:
    axis = g.axis(x)
    return g.apply("Tile", x.name, g.constant([1 + (a == axis) for a in range(len(x.shape))]))


def reduce(g: VaryingGraph, x: Value) -> str:
    operator = g.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
    y = g.apply(operator, x.name, g.constant(sorted({g.axis(x), g.axis(x)})))
    return g.apply("Sub", x.name, y) if g.between(0, 2) else y


def along_axis(g: VaryingGraph, x: Value) -> str:
    operator = g.pick(["Softmax", "LogSoftmax", "CumSum"])
    if operator == "CumSum":
        return g.apply(operator, x.name, g.constant(g.axis(x)), reverse=g.between(0, 1))
    return g.apply(operator, x.name, axis=g.axis(x))


def top_k(g: VaryingGraph, x: Value) -> str:
    name = g.apply("TopK", x.name, g.constant([2]), axis=g.axis(x), largest=g.between(0, 1))
    g.nodes[-1].output.append(f"{name}_indices")
    return name


def gather(g: VaryingGraph, x: Value) -> str:
    return g.apply("Gather", x.name, g.constant(g.pick([-1, [1, -2, 0]])), axis=g.axis(x))


def add_positions(g: VaryingGraph, x: Value) -> str:
    count = g.apply("Gather", g.apply("Shape", x.name), g.constant(-1))
    at = g.apply("Range", g.constant(0), count, g.constant(1))
    ratio = g.apply("Div", *(g.apply("Cast", v, to=onnx.TensorProto.FLOAT) for v in (at, count)))
    return g.apply("Add", x.name, ratio)


def dense(g: VaryingGraph, x: Value) -> str:
    return g.apply("MatMul", x.name, g.weight(x.shape[-1], g.between(2, 8)))


def attention(g: VaryingGraph, x: Value) -> str:
    rank = len(x.shape)
    require(rank > 1)
    keys = g.apply(
        "Transpose", g.apply("Tanh", x.name), perm=[*range(rank - 2), rank - 1, rank - 2]
    )
    weights = g.apply("Softmax", g.apply("MatMul", g.apply("Sigmoid", x.name), keys))
    return g.apply("MatMul", weights, x.name)


def window(g: VaryingGraph, x: Value) -> dict[str, Any]:
    require(len(x.shape) in (3, 4))
    kernel = [g.between(1, 3) for _ in x.shape[2:]]
    pads = [g.between(0, k - 1) for k in 2 * kernel]
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.pick([1, 1, 2]) for _ in kernel]}


def conv(g: VaryingGraph, x: Value) -> str:
    geometry = window(g, x)
    if g.between(0, 3) == 0:
        filters = g.weight(x.shape[1], 3, *geometry["kernel_shape"])
        return g.apply("ConvTranspose", x.name, filters, g.weight(3), **geometry)
    if g.between(0, 3) == 0:
        del geometry["pads"]
        geometry["auto_pad"] = g.pick(["SAME_UPPER", "SAME_LOWER"])
        geometry["kernel_shape"] = [3] * len(x.shape[2:])
    filters = g.weight(4, x.shape[1], *geometry["kernel_shape"])
    return g.apply("Conv", x.name, filters, g.weight(4), **geometry)


def pool(g: VaryingGraph, x: Value) -> str:
    geometry = window(g, x)
    # ONNX Runtime answers a window that is longer than its input, which ONNX does not define.
    require(all(size is None or size >= 3 for size in x.shape[2:]))
    return g.apply(g.pick(["MaxPool", "AveragePool"]), x.name, **geometry)


def normalize(g: VaryingGraph, x: Value) -> str:
    require(len(x.shape) > 2)
    scale, bias = g.weight(x.shape[1]), g.weight(x.shape[1])
    return g.apply("InstanceNormalization", x.name, scale, bias, epsilon=0.5)


def resize(g: VaryingGraph, x: Value) -> str:
    require(len(x.shape) == 4)
    scales = g.constant([1, 1, 2, g.pick([1, 2])], np.float32)
    return g.apply("Resize", x.name, "", scales, mode=g.pick(["nearest", "linear"]))


def recurrent(g: VaryingGraph, x: Value) -> str:
    require(len(x.shape) == 3)
    operator, gates = g.pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction, count = g.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    steps = g.apply("Transpose", x.name, perm=[1, 0, 2])
    weights = g.weight(count, 3 * gates, x.shape[2]), g.weight(count, 3 * gates, 3)
    name = g.apply(operator, steps, *weights, hidden_size=3, direction=direction)
    g.nodes[-1].output.append(f"{name}_last")
    return g.apply("Transpose", g.apply("Add", name, f"{name}_last"), perm=[2, 0, 1, 3])


OPERATIONS: list[Callable[[VaryingGraph, Value], str]] = [
    *(elementwise, transpose, reshape, flatten_and_restore, slice_, pad, concat, tile, reduce),
    *(along_axis, top_k, gather, add_positions, dense, attention, conv, conv, pool, normalize),
    *(resize, recurrent),
]
