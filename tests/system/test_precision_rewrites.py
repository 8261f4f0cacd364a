"""The compiler's own rewrites lose nothing that a half type would have kept."""

import numpy as np
import pytest

from harness import TOLERANCES, assert_outputs_close, make_model, node, normal, reference, tensor


def rows_model(nodes, width, out_width, weights):
    return make_model(
        nodes, [tensor("x", ["rows", width])], [tensor("y", ["rows", out_width])], weights
    )


def large_residual():
    """The state is too large for fp16, and the step is small beside it."""
    nodes = [
        node("Tanh", "x", "t"),
        node("MatMul", "t w", "step"),
        node("Add", "x step", "moved"),
        node("Sub", "moved x", "y"),
    ]
    return rows_model(nodes, 16, 16, {"w": normal(1, 16, 16)}), {"x": normal(2, 4, 16, scale=1e5)}


def mask_input():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 2, 1]),
        node("MatMul", "x t", "s"),
        node("Add", "s mask", "z"),
        node("Softmax", "z", "p"),
        node("MatMul", "p x", "y"),
    ]
    inputs = [tensor("x", ["rows", 8, 16]), tensor("mask", ["rows", 8, 8])]
    mask = np.triu(np.full((2, 8, 8), np.finfo(np.float32).min), 1)
    mask[1, 3] = np.finfo(np.float32).min
    model = make_model(nodes, inputs, [tensor("y", ["rows", 8, 16])], {})
    return model, {"x": normal(1, 2, 8, 16, scale=0.5), "mask": mask}


def folded_scale(scale):
    nodes = [node("MatMul", "x w", "h"), node("Mul", "h scale", "y")]
    weights = {"w": normal(1, 16, 8), "scale": np.full(8, scale, np.float32)}
    return rows_model(nodes, 16, 8, weights), {"x": normal(2, 4, 16)}


def rotary_angles():
    nodes = [
        node("Cast", "positions", "p", to=1),
        node("MatMul", "frequencies p", "angles"),
        node("Sin", "angles", "y"),
    ]
    inputs = [tensor("positions", ["rows", 1, 8], np.int64)]
    weights = {"frequencies": np.array([[1], [0.3], [0.01]], np.float32)}
    model = make_model(nodes, inputs, [tensor("y", ["rows", 3, 8])], weights)
    return model, {"positions": np.arange(3001, 3017).reshape(2, 1, 8)}


def shared_operand():
    """The sine needs digits that the product does not."""
    nodes = [
        node("Mul", "x gain", "angle"),
        node("MatMul", "angle w", "h"),
        node("Sin", "angle", "s"),
        node("Add", "h s", "y"),
    ]
    weights = {"gain": np.float32(1000), "w": normal(1, 8, 8, scale=2e-4)}
    return rows_model(nodes, 8, 8, weights), {"x": normal(2, 4, 8)}


def joined_fraction():
    """A sum that is divided by more than its count is too small to join the others in fp16."""
    nodes = [
        node("MatMul", "x w", "h"),
        node("ReduceSum", "h last", "total"),
        node("Div", "total many", "fraction"),
        node("Concat", "h fraction", "joined", axis=1),
        node("Mul", "joined gains", "y"),
    ]
    weights = {"w": normal(1, 8, 8), "last": [1], "many": np.float32(1e9)}
    weights["gains"] = np.float32([1] * 8 + [1e9])
    return rows_model(nodes, 8, 9, weights), {"x": normal(2, 4, 8)}


CASES = {
    "large_residual": large_residual(),
    "mask_input": mask_input(),
    "small_scale": folded_scale(1e-7),
    "large_scale": folded_scale(1e6),
    "shared_operand": shared_operand(),
    "rotary_angles": rotary_angles(),
    "joined_fraction": joined_fraction(),
}


@pytest.fixture(scope="module", params=["fp16", "bf16"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision):
    models = {name: case[0] for name, case in CASES.items()}
    return start_module_daemon(models, device=target, precision=precision)


def assert_right(daemon, name, model, inputs, precision):
    """The outputs are compared in units of their greatest size."""
    expected, got = reference(model)(inputs)["y"], daemon.model(name).infer(inputs)["y"]
    size = abs(expected).max()
    assert_outputs_close({"y": got / size}, {"y": expected / size}, TOLERANCES[precision])


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_the_result(daemon, precision, name):
    assert_right(daemon, name, *CASES[name], precision)


def test_new_weights_decide_anew_whether_a_scale_is_folded(daemon, precision):
    for scale in (2.0, 1e-7, 1e6, 3.0):
        model, inputs = folded_scale(scale)
        daemon.client.load("pushed", model)
        assert_right(daemon, "pushed", model, inputs, precision)


def test_an_infinity_meets_no_padding(start_daemon, target):
    """Widths of 5 and 3 are padded on a GPU, and an infinity times a padding zero would be NaN."""
    nodes = [node("MatMul", "x w", "h"), node("MatMul", "h v", "y")]
    weights = {"w": np.ones((3, 5), np.float32), "v": np.ones((5, 3), np.float32)}
    daemon = start_daemon({"m": rows_model(nodes, 3, 3, weights)}, device=target, precision="bf16")
    y = daemon.model("m").infer({"x": np.float32([[np.inf, 1, 2], [1, 1, 2]])})["y"]
    assert y.tolist() == [[np.inf] * 3, [20] * 3]
