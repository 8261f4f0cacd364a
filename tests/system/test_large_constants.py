"""A large constant that seldom applies leaves the layers after it in fp16, and right if it does."""

import re

import numpy as np
import pytest

from harness import TOLERANCES, assert_outputs_close, normal, plan_steps, reference
from onnx_text import parse

START = (
    "(float[n, 6, 16] x, bool[n, 6, 1] hidden, float[16, 16] w) => (float[] y) "
    "<float zero = {0}, float high = {3.4e38}, float low = {-1e9}, float lowest = {-inf}, "
    "float top = {10}, float bottom = {-10}, int64[1] items = {1}> { "
)
END = " z = MatMul(h, w)  y = Tanh(z) }"

# Each makes `h`, and says whether it fits fp16.
CASES = {
    "no-infinity": ("i = IsInf(x)  h = Where(i, high, x)", True),
    "no-positive-infinity": (
        "d = Cast<to=11>(x)  i = IsInf(d)  p = Greater(x, zero)  c = And(i, p) "
        "h = Where(c, high, x)",
        True,
    ),
    "clamped": ("m = Mul(x, low)  h = Clip(m, bottom, top)", True),
    "masked-pool": ("m = Where(hidden, low, x)  h = ReduceMax(m, items)", True),
    "pool-of-the-visible": (
        "s = Not(hidden)  m = Where(s, x, lowest)  p = ReduceMax(m, items)  h = Relu(p)",
        True,
    ),
    "pool-times-mask": (
        "m = Where(hidden, low, x)  p = ReduceMax(m, items)  s = Not(hidden)  f = Cast<to=1>(s) "
        "a = ReduceMax(f, items)  h = Mul(p, a)",
        True,
    ),
    "added-mask": (
        "f = Cast<to=1>(hidden)  a = Mul(f, low)  m = Add(x, a)  h = ReduceMax(m, items)",
        True,
    ),
    "scattered-maximum": (
        "s = Shape(x)  e = Expand(low, s)  f = Cast<to=7>(hidden)  i = Expand(f, s) "
        'm = ScatterElements<axis=1, reduction="max">(e, i, x)  h = Relu(m)',
        True,
    ),
    "fill-remains": ("h = Where(hidden, low, x)", True),
    "scaled": ("h = Mul(x, low)", False),
    "scaled-and-pooled": ("m = Mul(x, low)  h = ReduceMax(m, items)", False),
    "scaled-and-chosen": ("m = Mul(x, low)  h = Where(hidden, m, x)", False),
    "bounded-above": ("m = Mul(x, low)  h = Min(m, top)", False),
}
MODELS = {name: parse(18, START + nodes + END) for name, (nodes, _) in CASES.items()}


def call(extreme):
    x, hidden = normal(1, 3, 6, 16), np.arange(18).reshape(3, 6, 1) % 4 == 0
    if extreme:
        x[0, 1, 2], hidden[1] = np.inf, True
    return {"x": x, "hidden": hidden, "w": normal(2, 16, 16) / 8}


@pytest.mark.parametrize("name", CASES)
def test_the_next_product_is_narrow_unless_the_constant_is_usual(name):
    steps = plan_steps(MODELS[name], call(False), "fp16")
    operand = re.search(r"\d: matmul.*?reads +\w+ (\w+)", steps, re.DOTALL)
    assert operand[1] == ("float16" if CASES[name][1] else "float32"), steps


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_answers_are_right(start_daemon, target, precision):
    daemon = start_daemon(MODELS, device=target, precision=precision)
    for name, model in MODELS.items():
        for inputs in (call(False), call(True)):
            expected = reference(model)(inputs)
            assert_outputs_close(daemon.model(name).infer(inputs), expected, TOLERANCES[precision])
