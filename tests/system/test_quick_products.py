"""The quick tier's products on tensor cores are right at the edges of their tiles."""

import pytest

import harness
from harness import assert_outputs_close, make_model, node, normal, reference, tensor

pytestmark = pytest.mark.skipif(not harness.has_gpu(), reason="no NVIDIA GPU")

# The operator, the shapes of a row and of the weight, and the attributes.
CASES = {
    "dense": ("MatMul", (5, 40), (40, 72), {}),
    "one-row": ("MatMul", (200,), (200, 3), {}),
    "line": ("Conv", (8, 21), (40, 8, 5), {"pads": [2, 1], "dilations": [2]}),
    "image": ("Conv", (24, 9, 11), (16, 24, 3, 2), {"pads": [1, 0, 1, 1], "strides": [2, 1]}),
    "volume": ("Conv", (8, 4, 5, 6), (8, 8, 3, 3, 3), {"pads": [1] * 6}),
    "groups": ("Conv", (16, 7, 7), (16, 8, 3, 3), {"group": 2}),
}


def model_of(name):
    operator, row, weight, attributes = CASES[name]
    bias = weight[1:] if operator == "MatMul" else (weight[0],) + (1,) * (len(row) - 1)
    nodes = [
        node(operator, "x w", "p", **attributes),
        node("Add", "p b", "s"),
        node("Relu", "s", "y"),
    ]
    weights = {"w": normal(1, *weight), "b": normal(2, *bias, scale=4)}
    return make_model(nodes, [tensor("x", ["rows", *row])], [tensor("y", None)], weights)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 2e-2)])
def test_cuda_quick_products(start_daemon, precision, tolerance):
    models = {name: model_of(name) for name in CASES}
    daemon = start_daemon(
        models, device="cuda", precision=precision, env={"GPUD_CUDA_TEST": "quick"}
    )
    for name, model in models.items():
        for rows in (1, 7):
            call = {"x": normal(3, rows, *CASES[name][1])}
            assert_outputs_close(daemon.model(name).infer(call), reference(model)(call), tolerance)
