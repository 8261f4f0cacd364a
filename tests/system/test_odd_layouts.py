"""Transposes and slices are right where a line is no whole number of a GPU's packets."""

import pytest

from harness import assert_outputs_close, make_model, node, normal, reference, tensor

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}

# Few rows are read and written in host memory, and many on the device.
ROWS = (1, 3, 70)

# Each follows a convolution whose result is `c`.
ENDINGS = {
    "planes": [node("Identity", "c", "y")],
    "softmax": [node("Reshape", "c lines", "flat"), node("Softmax", "flat", "y")],
    "scan": [node("Reshape", "c lines", "flat"), node("CumSum", "flat last", "y")],
}


@pytest.fixture(scope="module", params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision):
    return start_module_daemon(
        device=target, precision=precision, env={"GPUD_CUDA_TEST": "units=3"}
    )


def check(daemon, precision, nodes, shape, weights):
    model = make_model(nodes, [tensor("x", ["rows", *shape])], [tensor("y", None)], weights)
    daemon.client.load("net", model, persist=False, max_batch=128)
    for rows in ROWS:
        call = {"x": normal(rows, rows, *shape)}
        answer = daemon.model("net").infer(call)
        assert_outputs_close(answer, reference(model)(call), TOLERANCES[precision])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("shape", [(22, 19, 19), (40, 6, 7), (17, 10, 10), (64, 1, 3)], ids=str)
def test_a_board_goes_in_and_out_channels_first(daemon, precision, shape, ending):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), *ENDINGS[ending]]
    weights = {"w": normal(0, shape[0], shape[0], 3, 3) / 16, "lines": [0, 0, -1], "last": -1}
    check(daemon, precision, nodes, shape, weights)


@pytest.mark.parametrize("width", [6, 20, 27, 36])
def test_the_second_half_of_a_layer_feeds_another(daemon, precision, width):
    nodes = [
        node("MatMul", "x w", "h"),
        node("Split", "h", "first second", axis=2),
        node("MatMul", "second v", "g"),
        node("Mul", "first g", "y"),
    ]
    weights = {"w": normal(0, 8, 2 * width), "v": normal(1, width, width)}
    check(daemon, precision, nodes, (300, 8), weights)
