"""Padding that ceases to be finite is not taken for an overflow of fp16."""

import numpy as np
import pytest

from harness import assert_outputs_close, normal, reference
from onnx_text import parse

SIZES = (17, 25, 18, 27, 20)
POINTS = "(float[n, t, 8] x) => (float[n, t, 8] y)"


def points(size):
    return {"x": abs(normal(size, 1, size, 8)) + 0.5}


def ring(size):
    nodes = np.arange(size)
    return {"x": normal(size, size, 8), "from": nodes, "to": np.roll(nodes, 1)}


def with_zeros(size):
    return {"x": abs(normal(size, 24, 8)) * (np.arange(24) >= size - 12)[:, None]}


# Each graph makes `f`, which a product then reads.
CASES = {
    "plain": (POINTS, "f = Identity(x)", points),
    "log": (POINTS, "f = Log(x)", points),
    "unit-vectors": (POINTS, "r = ReduceL2(x, last)  f = Div(x, r)", points),
    "large-and-finite": (POINTS, "r = Add(x, tiny)  f = Reciprocal(r)", points),
    "fully-masked-queries": (
        POINTS,
        "k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, k)  shown = Greater(s, tiny) "
        "z = Where(shown, s, lowest)  p = Softmax(z)  f = MatMul(p, x)",
        points,
    ),
    "directions-of-edges": (
        "(float[v, 8] x, int64[e] from, int64[e] to) => (float[e, 8] y)",
        "a = Gather(x, from)  b = Gather(x, to)  d = Sub(a, b)  r = ReduceL2(d, last) "
        "u = Div(d, r)  m = ReduceMean(u)  f = Add(u, m)",
        ring,
    ),
    "size-from-data": (
        "(float[24, 8] x) => (float[k, 8] y)",
        "m = ReduceMax<keepdims=0>(x, last)  kept = Greater(m, tiny) "
        "rows = Compress<axis=0>(x, kept)  f = Log(rows)",
        with_zeros,
    ),
}


def build(name):
    ports, nodes, _ = CASES[name]
    weights = str(normal(0, 64, scale=0.3).tolist())[1:-1]
    return parse(
        18,
        f"{ports} <int64[1] last = {{-1}}, float tiny = {{1e-7}}, float lowest = {{-inf}}, "
        f"float[8, 8] w = {{{weights}}}> {{ {nodes}  p2 = MatMul(f, w)  y = Tanh(p2) }}",
    )


@pytest.fixture
def daemon(start_daemon, target):
    return start_daemon({}, device=target, precision="fp16", http=True)


def check(daemon, net, calls):
    for call in calls:
        assert_outputs_close(daemon.model("net").infer(call), reference(net)(call), 5e-3)


def launched_units(daemon, net, calls):
    before = daemon.model_report("net")["units"]
    check(daemon, net, calls)
    return daemon.model_report("net")["units"] - before


@pytest.mark.parametrize("name", CASES)
def test_calls_run_once_and_in_fp16_in_each_version(daemon, name):
    net, calls = build(name), [CASES[name][2](size) for size in SIZES]
    daemon.client.load("net", net)
    check(daemon, net, calls)
    assert launched_units(daemon, net, calls) == len(calls)
    daemon.client.load("net", net)
    assert launched_units(daemon, net, calls) == len(calls)
    assert daemon.metric("gpud_fp16_overflows_total") == 0
    assert "beyond the range" not in daemon.log()


@pytest.mark.parametrize(("name", "extreme"), [("large-and-finite", 0), ("plain", 1e6)])
def test_a_true_overflow_in_a_padded_plan_runs_again_in_tf32(daemon, name, extreme):
    net, calls = build(name), [points(size) for size in SIZES]
    daemon.client.load("net", net)
    check(daemon, net, calls)
    large = points(19)
    large["x"][0, 3, 0] = extreme
    check(daemon, net, [large])
    assert launched_units(daemon, net, [large]) == 2
    assert launched_units(daemon, net, calls) == len(calls)
    assert daemon.metric("gpud_fp16_overflows_total") == 2
