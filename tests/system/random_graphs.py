"""Builds a random ONNX graph from a seed.

Every operation is continuous, so rounding can never change a result by much. Shapes are followed
with ROWS as the number of rows, so an axis counts rows if its size is a multiple of that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from harness import Arrays, make_model, tensor

OPSET = 18
ROWS = 10007
MAX_ELEMENTS = 6000  # For each row.
SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)

T = TypeVar("T")


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


class DoesNotFitError(Exception):
    """The operation that was drawn does not suit its operand."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFitError


def counts_rows(size: int) -> bool:
    return size % ROWS == 0


def elements(shape: Sequence[int]) -> int:
    return math.prod(size // ROWS if counts_rows(size) else size for size in shape)


class RandomGraph:
    """`batch` is the inputs' fixed number of rows, or None. With `mixes`, rows may interact."""

    def __init__(self, seed: int, length: int | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self.batch = self.pick([None, None, None, 1, 3])
        self.mixes = self.chance(0.25)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: Arrays = {}
        self.types: dict[str, onnx.TypeProto] = {}
        self.inputs: list[tuple[Value, type]] = []
        self.values = [self.new_input(self.sizes(self.pick([1, 2, 3, 3])), np.float32)]
        # A few operations, drawn often, meet in ways that all of them together rarely do.
        share = self.pick([0.15, 0.3, 1])
        self.operations = [unary, *(each for each in OPERATIONS if self.chance(share))]
        wanted = self.between(2, 14)
        while len(self.values) <= (length or wanted):
            self.grow()

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, choices: Sequence[T]) -> T:
        require(choices)
        return choices[self.between(0, len(choices) - 1)]

    def sizes(self, count: int) -> list[int]:
        sizes = [self.pick(SIZES) for _ in range(count)]
        return sizes if elements(sizes) * 3 <= MAX_ELEMENTS else self.sizes(count)

    def axis(self, x: Value, *, of_rows: bool = False) -> int:
        """With `of_rows`, a graph that mixes rows may get the axis that counts them."""
        allowed = self.mixes and of_rows
        return self.pick([a for a, size in enumerate(x.shape) if allowed or not counts_rows(size)])

    def declare(self, name: str, shape: Sequence[int], dtype: Any) -> Value:
        self.types[name] = tensor(name, shape, dtype).type
        return Value(name, tuple(shape))

    def new_input(self, row_shape: Sequence[int], dtype: type) -> Value:
        value = self.declare(f"x{len(self.inputs)}", [self.batch or ROWS, *row_shape], dtype)
        self.inputs.append((value, dtype))
        return value

    def constant(self, data: Any, dtype: type = np.int64) -> Value:
        name = f"w{len(self.types)}"
        self.weights[name] = np.asarray(data, dtype)
        return self.declare(name, self.weights[name].shape, dtype)

    def weight(self, shape: Sequence[int], fan_in: int = 1) -> Value:
        require(not any(map(counts_rows, shape)) and math.prod(shape) <= 10 * MAX_ELEMENTS)
        return self.constant(self.rng.normal(size=shape) / math.sqrt(fan_in), np.float32)

    def apply(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        name = f"v{len(self.types)}"
        node = helper.make_node(operator, [x.name for x in inputs], [name], name, **attributes)
        known = {x.name: self.weights[x.name] for x in inputs if x.name in self.weights}
        self.types[name] = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(operator, OPSET),
            node,
            self.types,
            {key: numpy_helper.from_array(data) for key, data in known.items()},
        )[name]
        shape = tuple(dim.dim_value for dim in self.types[name].tensor_type.shape.dim)
        require(len(shape) <= 6 and min(shape, default=1) > 0 and elements(shape) <= MAX_ELEMENTS)
        require(sum(map(counts_rows, shape)) <= 1 + self.mixes and math.prod(shape) < ROWS**3)
        require(all(size < ROWS**2 for size in shape))
        self.nodes.append(node)
        return Value(name, shape)

    def grow(self) -> None:
        nodes, inputs = len(self.nodes), len(self.inputs)
        x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
        try:
            self.values.append(self.pick(self.operations)(self, x))
        except DoesNotFitError:
            del self.nodes[nodes:], self.inputs[inputs:]

    def model(self, *, fused: bool) -> onnx.ModelProto:
        """If not `fused`, every value is an output, which makes the compiler store most of them."""
        used = {name for node in self.nodes for name in node.input}
        inputs = [
            tensor(x.name, [self.batch or "rows", *x.shape[1:]], dtype) for x, dtype in self.inputs
        ]
        outputs = [tensor(x.name, None) for x in self.values[1:] if not fused or x.name not in used]
        weights = {name: data for name, data in self.weights.items() if name in used}
        return make_model(self.nodes, inputs, outputs, weights, OPSET)

    def request(self, rows: int) -> Arrays:
        """Integer inputs are indices, valid for any axis of size 2 or more."""
        arrays: Arrays = {}
        for x, dtype in self.inputs:
            shape = (self.batch or rows, *x.shape[1:])
            data = self.rng.normal(size=shape)
            arrays[x.name] = (
                self.rng.integers(-2, 2, shape) if dtype is np.int64 else data
            ).astype(dtype)
        return arrays


def unary(g: RandomGraph, x: Value) -> Value:
    return g.apply(g.pick(["Relu", "Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Elu"]), x)


def broadcasts(x: Value, y: Value) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def partner(g: RandomGraph, x: Value) -> Value:
    """An earlier value, a weight or a new input that broadcasts with x."""
    if g.chance(0.55):
        return g.pick([y for y in g.values if y != x and broadcasts(x, y)])
    shape = [1 if counts_rows(size) or g.chance(0.4) else size for size in x.shape]
    if x.shape[:1] == (g.batch or ROWS,) and g.chance(0.3):
        return g.new_input(shape[1:], np.float32)
    return g.weight(shape[g.between(0, len(shape)) :])


def binary(g: RandomGraph, x: Value) -> Value:
    operands = [x, partner(g, x)][:: g.pick([1, -1])]
    return g.apply(g.pick(["Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *operands)


def where(g: RandomGraph, x: Value) -> Value:
    shape = [1 if counts_rows(size) else size for size in x.shape]
    return g.apply("Where", g.constant(g.rng.random(shape) < 0.5, np.bool_), x, partner(g, x))


def transpose(g: RandomGraph, x: Value) -> Value:
    require(len(x.shape) > 1)
    return g.apply("Transpose", x, perm=g.rng.permutation(len(x.shape)).tolist())


def reshaped(g: RandomGraph, x: Value, shape: Sequence[int]) -> Value:
    require(sum(map(counts_rows, shape)) <= 1)
    return g.apply("Reshape", x, g.constant([-1 if counts_rows(size) else size for size in shape]))


def reshape(g: RandomGraph, x: Value) -> Value:
    """Merges some neighbouring axes, and perhaps splits the result another way."""
    first = g.between(0, len(x.shape))
    end = min(first + g.between(0, 3), len(x.shape))
    size = math.prod(x.shape[first:end])
    factor = g.pick([f for f in range(1, 40) if size % f == 0])
    middle = g.pick([[size], [factor, size // factor], [size // factor, factor]])
    return reshaped(g, x, [*x.shape[:first], *middle, *x.shape[end:]])


def sliced(g: RandomGraph, x: Value, axis: int, start: int, end: int, step: int = 1) -> Value:
    return g.apply("Slice", x, *(g.constant([n]) for n in (start, end, axis, step)))


def slice_(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x, of_rows=True)
    size = x.shape[axis]
    if counts_rows(size) or g.chance(0.1):
        return sliced(g, x, axis, *g.pick([(0, 1, 1), (-1, 2**40, 1), (-1, -(2**40), -1)]))
    low, high = sorted([g.between(0, size - 1), g.between(0, size - 1)])
    step = g.pick([1, 1, 2, 3])
    if g.chance(0.2):
        return sliced(g, x, axis, high, low - 1 - size, -step)
    return sliced(g, x, axis, low, high + 1, step)


def pad(g: RandomGraph, x: Value) -> Value:
    axes = sorted({g.axis(x), g.axis(x)})
    mode = g.pick(["constant", "constant", "constant", "edge", "reflect"])
    most = min(3, *(x.shape[a] - 1 for a in axes)) if mode == "reflect" else 3
    amounts = g.constant([g.between(0, most) for _ in 2 * axes])
    fill = g.constant(g.pick([0, 0, 0.5]), np.float32)
    return g.apply("Pad", x, amounts, fill, g.constant(axes), mode=mode)


def concat(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x, of_rows=True)

    def outline(y: Value) -> list[int]:
        return [counts_rows(size) if a == axis else size for a, size in enumerate(y.shape)]

    others = [y for y in g.values if outline(y) == outline(x)]
    return g.apply("Concat", x, *(g.pick(others) for _ in range(g.between(1, 3))), axis=axis)


def lengthen(g: RandomGraph, x: Value) -> Value:
    """Again and again, joins a part that is made of the earlier ones, as a DenseNet does."""
    axis, parts, nests = g.axis(x), [x], g.chance(0.5)
    for _ in range(g.between(2, 4)):
        y = g.pick([unary, unary, normalize, along_axis])(g, x)
        require(y.shape == x.shape)
        new = sliced(g, y, axis, 0, g.between(1, min(8, x.shape[axis])))
        parts = [x, new][:: g.pick([1, -1])] if nests else [*parts, new]
        x = g.apply("Concat", *parts, axis=axis)
    return x


def rearrange(g: RandomGraph, x: Value) -> Value:
    """Joins views of one value, as a roll or a rotary embedding does."""
    axis = g.axis(x)
    parts = []
    for _ in range(g.between(2, 4)):
        start = g.between(0, x.shape[axis] - 1)
        part = sliced(g, x, axis, start, g.between(start + 1, x.shape[axis]))
        parts.append(g.apply("Neg", part) if g.chance(0.3) else part)
    return g.apply("Concat", *parts, axis=axis)


def repeat(g: RandomGraph, x: Value) -> Value:
    require(x.shape)
    if g.chance(0.5):
        return g.apply("Tile", x, g.constant([g.pick([1, 1, 2]) for _ in x.shape]))
    return g.apply("Expand", x, g.constant([g.between(1, 5) if s == 1 else 1 for s in x.shape]))


def reduce(g: RandomGraph, x: Value) -> Value:
    axes = sorted({g.axis(x, of_rows=True) for _ in range(g.between(1, 2))})
    operator = g.pick(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
    y = g.apply(operator, x, g.constant(axes), keepdims=g.between(0, 1))
    return g.apply("Sub", x, y) if len(x.shape) == len(y.shape) and g.chance(0.4) else y


def along_axis(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x, of_rows=True)
    operator = g.pick(["Softmax", "Softmax", "LogSoftmax", "CumSum"])
    if operator == "CumSum":
        return g.apply(operator, x, g.constant(axis), reverse=g.between(0, 1))
    return g.apply(operator, x, axis=axis)


def normalize(g: RandomGraph, x: Value) -> Value:
    require(len(x.shape) > 1)
    if g.chance(0.5):
        shape = x.shape[-g.between(1, 2) :]
        scale, bias = g.weight(shape), g.weight(shape)
        return g.apply("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=0.5)
    scale, bias, mean = (g.weight(x.shape[1:2]) for _ in range(3))
    variance = g.constant(g.rng.uniform(0.5, 2, x.shape[1]), np.float32)
    return g.apply("BatchNormalization", x, scale, bias, mean, variance)


def gather(g: RandomGraph, x: Value) -> Value:
    axis = g.axis(x)
    size = x.shape[axis]
    if size >= 2 and x.shape[0] == (g.batch or ROWS) and axis > 0 and g.chance(0.4):
        shape = [g.between(1, 4) if a == axis else s for a, s in enumerate(x.shape)]
        require(not any(map(counts_rows, shape[1:])))
        return g.apply("GatherElements", x, g.new_input(shape[1:], np.int64), axis=axis)
    indices = g.rng.integers(-size, size, [g.between(1, 4) for _ in range(g.between(0, 2))])
    return g.apply("Gather", x, g.constant(indices), axis=axis)


def matmul(g: RandomGraph, x: Value) -> Value:
    require(len(x.shape) > 1)
    *leading, m, k = x.shape
    n = g.pick(SIZES)
    batches = [1 if counts_rows(size) or g.chance(0.3) else size for size in leading]
    match g.pick(["dense", "dense", "dense", "left", "batched", "gram"]):
        case "left":
            return g.apply("MatMul", g.weight([n, m], m), x)
        case "batched":
            return g.apply("MatMul", x, g.weight([*batches, k, n], k))
        case "gram":
            require(g.mixes or not counts_rows(k))
            order = [*range(len(leading)), len(leading) + 1, len(leading)]
            return g.apply("MatMul", x, g.apply("Transpose", g.apply("Tanh", x), perm=order))
    return dense(g, x, n)


def dense(g: RandomGraph, x: Value, width: int) -> Value:
    require(len(x.shape) > 1)
    y = g.apply("MatMul", x, g.weight([x.shape[-1], width], x.shape[-1]))
    return g.apply("Add", y, g.weight([width])) if g.chance(0.6) else y


def gate(g: RandomGraph, x: Value) -> Value:
    """Its sides are two products, or two parts of one."""
    width = g.pick([64, 67])
    if g.chance(0.5):
        sides = [dense(g, x, width) for _ in range(2)]
    else:
        whole = dense(g, x, 2 * width)
        sides = [sliced(g, whole, -1, start, start + width) for start in (0, g.pick([1, width]))]
    return g.apply("Mul", sides[0], g.apply("Sigmoid", sides[1]))


def join_summary(g: RandomGraph, x: Value) -> Value:
    """Joins a summary of one axis to each place along it, for a dense layer."""
    axis = g.axis(x)
    summary = dense(g, g.apply("ReduceMax", x, g.constant([axis])), g.pick([32, 37]))
    require(axis < len(x.shape) - 1)
    repeats = [size if a == axis else 1 for a, size in enumerate(x.shape)]
    parts = [x, g.apply(g.pick(["Expand", "Tile"]), summary, g.constant(repeats))]
    return dense(g, g.apply("Concat", *parts[:: g.pick([1, -1])], axis=-1), g.pick(SIZES))


def window(g: RandomGraph, x: Value) -> dict[str, list[int]]:
    require(3 <= len(x.shape) <= 5 and not any(map(counts_rows, x.shape[1:])))
    kernel = [g.between(1, min(3, size)) for size in x.shape[2:]]
    pads = (
        [g.between(0, k - 1) for k in 2 * kernel] if g.chance(0.5) else 2 * [k // 2 for k in kernel]
    )
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.pick([1, 1, 2]) for _ in kernel]}


def conv(g: RandomGraph, x: Value) -> Value:
    geometry = window(g, x)
    channels, kernel = x.shape[1], geometry["kernel_shape"]
    groups = g.pick([1, 1, 1, channels, 2 - channels % 2])
    count = channels if g.chance(0.5) else groups * g.between(1, 5)
    transposed = g.chance(0.15)
    shape = [channels, count // groups] if transposed else [count, channels // groups]
    filters = g.weight([*shape, *kernel], channels // groups * math.prod(kernel))
    bias = [g.weight([count])] if g.chance(0.6) else []
    operator = "ConvTranspose" if transposed else "Conv"
    return g.apply(operator, x, filters, *bias, group=groups, **geometry)


def pool(g: RandomGraph, x: Value) -> Value:
    geometry = window(g, x)
    if g.chance(0.2):
        return g.apply(g.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
    return g.apply(g.pick(["MaxPool", "AveragePool"]), x, **geometry)


def residual(g: RandomGraph, x: Value) -> Value:
    y = g.pick([conv, matmul])(g, x)
    y = g.apply("Add", y, g.pick([other for other in g.values if other.shape == y.shape]))
    return g.apply("Relu", y) if g.chance(0.7) else y


OPERATIONS: list[Callable[[RandomGraph, Value], Value]] = [
    *(binary, reshape, transpose, slice_, pad, reduce, matmul, conv, residual) * 2,
    *(unary, binary, where, concat, repeat, along_axis, normalize, gather, pool),
    *(rearrange, gate, join_summary, lengthen),
]
