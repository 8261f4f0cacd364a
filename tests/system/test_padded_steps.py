"""The steps of a GPU's padded plan have no more masks and stores than they need."""

import json

import numpy as np
import onnx
import pytest

from harness import assert_outputs_close, reference
from onnx_text import parse

SIZES = (17, 25, 18, 27, 20, 23, 19, 26)
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def with_weights(text, **shapes):
    model = parse(21, text)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(*shape) / 4, name))
    return model


def attention(values):
    """`values` makes `v` of the dense layer `d`, and `k` of `x`."""
    return with_weights(
        "(float[n, t, 8] u) => (float[n, t, 8] y) <int64[1] zero = {0}, int64[1] one = {1}, "
        "int64[1] last = {-1}> { x = Tanh(u)  p = MatMul(x, w)  d = Add(p, b) "
        f"{values}  keys = Transpose<perm=[0, 2, 1]>(k)  s = MatMul(x, keys)  a = Softmax(s) "
        "[mix] y = MatMul(a, v) }",
        w=(8, 8),
        b=(8,),
    )


def profile(daemon, tmp_path, call):
    np.savez(tmp_path / "call.npz", **call)
    return json.loads(daemon.cli("profile", "net", tmp_path / "call.npz", "--json").stdout)["steps"]


def padded_steps(start_daemon, tmp_path, model, shapes, precision="fp32"):
    """Checks the answers for these shapes, and returns the steps of the last one's padded plan."""
    daemon = start_daemon(
        {"net": model}, device="gpu-plans", precision=precision, env={"GPUD_POISON_PADDING": "1"}
    )
    for shape in shapes:
        call = {"u": floats(*shape)}
        tolerance = 1e-4 if precision == "fp32" else 1e-2
        assert_outputs_close(daemon.model("net").infer(call), reference(model)(call), tolerance)
    assert daemon.model_report("net")["padding_bytes"] > 0
    return profile(daemon, tmp_path, call)


@pytest.mark.parametrize(
    ("values", "is_masked"),
    [
        ("k = Identity(x)  v = Identity(d)", False),
        ("k = Identity(x)  r = Div(p, p)  v = Mul(r, d)", True),
        ("k = Slice(x, zero, last, one)  v = Slice(d, zero, last, one)", True),
    ],
)
def test_values_of_a_zeroed_input_need_no_mask(start_daemon, tmp_path, values, is_masked):
    shapes = [(1, length, 8) for length in SIZES]
    steps = padded_steps(start_daemon, tmp_path, attention(values), shapes)
    masks = [s for s in steps if "mix" in s["nodes"] and "where" in s["operation"]]
    assert bool(masks) == is_masked, steps


NORM_WEIGHTS = {"f": (8, 8, 3, 3), "scale": (8,), "bias": (8,)}
IMAGES = [(1, 8, *sides) for sides in [(64, 64), (96, 96), (66, 90), (90, 70)]]


def test_the_parts_of_a_concatenation_are_masked_where_they_are_made(start_daemon, tmp_path):
    model = with_weights(
        "(float[n, 8, h, w] u) => (float[n, 8, h, w] y) { c = Conv<pads=[1, 1, 1, 1]>(u, f) "
        "a = Tanh(c)  b = Sigmoid(c)  both = Concat<axis=1>(a, b) "
        "[last] y = Conv<pads=[1, 1, 1, 1]>(both, g) }",
        f=(8, 8, 3, 3),
        g=(8, 16, 3, 3),
    )
    steps = padded_steps(start_daemon, tmp_path, model, IMAGES)
    last = [s for s in steps if "last" in s["nodes"]]
    assert last and not any("where" in s["operation"] for s in last), steps


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_padded_norm_reads_its_input_once_for_both_sums(start_daemon, tmp_path, precision):
    model = with_weights(
        "(float[n, 8, h, w] u) => (float[n, 8, h, w] y) <float far = {3}> { "
        "c = Conv<pads=[1, 1, 1, 1]>(u, f)  x = Add(c, far) "
        "y = GroupNormalization<num_groups=2>(x, scale, bias) }",
        **NORM_WEIGHTS,
    )
    steps = padded_steps(start_daemon, tmp_path, model, IMAGES, precision)
    sums = [s for s in steps if "reduce_add" in s["operation"] and "where" in s["operation"]]
    assert len(sums) == 2, steps


def test_a_padded_norm_is_stored_once_and_as_narrow_as_an_exact_one(start_daemon, tmp_path):
    model = with_weights(
        "(float[n, 8, h, w] u) => (float[n, 8, h, w] y) { c = Conv<pads=[1, 1, 1, 1]>(u, f) "
        "g = GroupNormalization<num_groups=2>(c, scale, bias)  a = Relu(g) "
        "d = Conv<pads=[1, 1, 1, 1]>(a, f)  s = Mul(d, a)  y = Conv<pads=[1, 1, 1, 1]>(s, f) }",
        **NORM_WEIGHTS,
    )
    padded = padded_steps(start_daemon, tmp_path, model, IMAGES, "fp16")
    daemon = start_daemon({"net": model}, device="gpu-plans", precision="fp16")
    exact = profile(daemon, tmp_path, {"u": floats(1, 8, 96, 96)})
    written = [[s["bytes"] for s in steps if "relu" in s["operation"]] for steps in (padded, exact)]
    assert 0 < sum(written[0]) < 1.1 * sum(written[1]), written
