"""The small benchmark networks match ONNX Runtime at every precision and at many sizes.

They are built here, so that the test needs no PyTorch. To test PyTorch's exports in their place,
set GPUD_WORKLOADS to a folder that tests/bench/networks.py has filled.
"""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

from harness import TOLERANCES, Daemon, assert_outputs_close, make_model, node, reference, tensor

ROWS = [1, 7, 64, 1000]


class Layers:
    """Each method adds nodes, with weights drawn as PyTorch draws them, and names its result."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.nodes, self.weights = [], {}

    def weight(self, low, high, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = self.rng.uniform(low, high, shape).astype(np.float32)
        return name

    def op(self, operator, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(node(operator, " ".join(inputs), name, **attributes))
        return name

    def linear(self, x, inputs, outputs, bias=True):
        bound = inputs**-0.5
        if not bias:
            return self.op("MatMul", x, self.weight(-bound, bound, inputs, outputs))
        w, b = self.weight(-bound, bound, outputs, inputs), self.weight(-bound, bound, outputs)
        return self.op("Gemm", x, w, b, transB=1)

    def conv_bn(self, x, inputs, outputs, size):
        bound = (inputs * size * size) ** -0.5
        w = self.weight(-bound, bound, outputs, inputs, size, size)
        y = self.op("Conv", x, w, self.weight(-bound, bound, outputs), pads=[size // 2] * 4)
        ranges = [(0.8, 1.2), (-0.1, 0.1), (-0.2, 0.2), (0.2, 0.6)]  # Scale, bias, mean, variance.
        return self.op("BatchNormalization", y, *(self.weight(*r, outputs) for r in ranges))

    def model(self, row_shape, **outputs):
        self.nodes += [node("Identity", value, name) for name, value in outputs.items()]
        ports = [tensor(name, ["batch", None]) for name in outputs]
        return make_model(self.nodes, [tensor("x", ["batch", *row_shape])], ports, self.weights)


def surrogate(n):
    h = n.op("Tanh", n.linear("x", 32, 128))
    h = n.op("Tanh", n.linear(h, 128, 128))
    return n.model([32], y=n.linear(h, 128, 8))


def dense_tower(n):
    h = n.op("Relu", n.linear("x", 84, 512, bias=False))
    for _ in range(4):
        h = n.op("Relu", n.op("Add", h, n.op("Relu", n.linear(h, 512, 512, bias=False))))
    return n.model([84], policy=n.linear(h, 512, 7), value=n.op("Tanh", n.linear(h, 512, 1)))


def connect4(n):
    h = n.op("Relu", n.conv_bn("x", 3, 128, 3))
    for _ in range(5):
        block = n.conv_bn(n.op("Relu", n.conv_bn(h, 128, 128, 3)), 128, 128, 3)
        h = n.op("Relu", n.op("Add", h, block))
    policy, value = (n.op("Flatten", n.op("Relu", n.conv_bn(h, 128, 32, 1))) for _ in range(2))
    policy = n.op("Softmax", n.linear(policy, 32 * 42, 7), axis=1)
    value = n.op("Tanh", n.linear(n.op("Relu", n.linear(value, 32 * 42, 128)), 128, 1))
    return n.model([3, 6, 7], policy=policy, value=value)


NETWORKS = {
    "surrogate": (surrogate, lambda rng, n: rng.standard_normal((n, 32))),
    "dense-tower": (dense_tower, lambda rng, n: rng.random((n, 84))),
    "connect4": (connect4, lambda rng, n: rng.random((n, 3, 6, 7)).round()),
}


@functools.cache
def network(name):
    exports = os.environ.get("GPUD_WORKLOADS")
    return Path(exports) / f"{name}.onnx" if exports else NETWORKS[name][0](Layers())


@functools.cache
def case(name, rows):
    inputs = {"x": NETWORKS[name][1](np.random.default_rng(rows), rows).astype(np.float32)}
    return inputs, reference(network(name))(inputs)


@pytest.fixture(scope="module", params=list(TOLERANCES))
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(device, precision):
    models = {name: network(name) for name in NETWORKS}
    with Daemon(models, device=device, precision=precision) as started:
        yield started


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_onnx_runtime(daemon, precision, name, rows, tmp_path):
    inputs, expected = case(name, rows)
    np.save(tmp_path / "x.npy", inputs["x"])
    daemon.cli("infer", name, tmp_path / "x.npy", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        assert_outputs_close(outputs, expected, TOLERANCES[precision])
