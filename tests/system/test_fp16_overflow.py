"""A call that leaves fp16's range is answered from a plan with fp32's."""

import numpy as np
import pytest

from harness import assert_outputs_close, make_model, node, normal, reference, tensor
from harness.device import DeviceCall, DeviceTensor

WARNING = "beyond the range of fp16"


def large_observation():
    nodes = [
        node("MatMul", "x w", "h"),
        node("LayerNormalization", "h gain", "n"),
        node("Tanh", "n", "t"),
        node("MatMul", "t v", "y"),
    ]
    weights = {"w": normal(1, 8, 32), "gain": np.ones(32, np.float32), "v": normal(2, 32, 3)}
    model = make_model(nodes, [tensor("x", ["rows", 8])], [tensor("y", ["rows", 3])], weights)
    return model, {"x": normal(3, 4, 8)}, {"x": normal(4, 4, 8, scale=6e4)}


def feed_forward():
    nodes = [
        node("MatMul", "x w", "h"),
        node("Relu", "h", "r"),
        node("MatMul", "r v", "f"),
        node("Add", "x f", "s"),
        node("LayerNormalization", "s gain", "y"),
    ]
    weights = {
        "w": normal(1, 16, 64, scale=4),
        "v": normal(2, 64, 16, scale=100),
        "gain": np.ones(16, np.float32),
    }
    shape = ["rows", 5, 16]
    model = make_model(nodes, [tensor("x", shape)], [tensor("y", shape)], weights)
    return model, {"x": normal(3, 2, 5, 16, scale=0.1)}, {"x": normal(4, 2, 5, 16, scale=4e3)}


def attention_scores():
    nodes = [
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("MatMul", "q t", "s"),
        node("Mul", "s scale", "z"),
        node("Softmax", "z", "p"),
        node("MatMul", "p v", "y"),
    ]
    inputs = [tensor(name, ["rows", 5, 8 if name == "v" else 64]) for name in "qkv"]
    model = make_model(nodes, inputs, [tensor("y", ["rows", 5, 8])], {"scale": np.float32(0.125)})
    small = {"q": normal(1, 2, 5, 64), "k": normal(2, 2, 5, 64), "v": normal(3, 2, 5, 8)}
    return model, small, {**small, "q": small["q"] * 100, "k": small["q"] * 100}


def incomes():
    """A logistic regression on age and income, with no row close to the boundary."""
    nodes = [node("Gemm", "x w b", "z"), node("Sigmoid", "z", "y")]
    weights = {"w": np.float32([[0.03125], [2**-14]]), "b": np.float32([-9])}
    model = make_model(nodes, [tensor("x", ["rows", 2])], [tensor("y", ["rows", 1])], weights)
    x = np.random.default_rng(0).uniform([20, 1e4], [70, 2e5], (300, 2)).astype(np.float32)
    x = x[abs(x @ weights["w"] - 9)[:, 0] > 0.05]
    return model, {"x": x[x[:, 1] < 6e4][:4].round(-1)}, {"x": x}


CASES = {f.__name__: f() for f in (large_observation, feed_forward, attention_scores, incomes)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    models = {name: case[0] for name, case in CASES.items()}
    return start_module_daemon(models, device=device, precision="fp16", http=True)


def overflows(daemon):
    return daemon.metric("gpud_fp16_overflows_total")


@pytest.mark.parametrize("name", CASES)
def test_an_overflowing_call_is_right_and_its_neighbours_keep_their_plan(daemon, name):
    model, small, large = CASES[name]
    expect, before = reference(model), overflows(daemon)
    assert_outputs_close(daemon.model(name).infer(small), expect(small), 5e-3)
    assert overflows(daemon) == before
    calls = [small, small, large, small, small]
    for call, answer in zip(calls, daemon.infer_together(name, calls), strict=True):
        assert_outputs_close(answer, expect(call), 5e-3)
    # infer_together() makes each call twice. In two cases, a backend may keep the large value in
    # fp32, and then nothing overflows.
    reruns = overflows(daemon) - before
    assert reruns == 2 or (reruns == 0 and name in ("attention_scores", "feed_forward"))
    lines = [line for line in daemon.log().splitlines() if WARNING in line and name in line]
    assert len(lines) == reruns / 2


def test_no_label_flips(daemon):
    model, _, large = CASES["incomes"]
    labels = daemon.connect(shared_memory=False).model("incomes").infer(large)["y"] > 0.5
    assert (labels == (reference(model)(large)["y"] > 0.5)).all()


def test_a_split_call_on_device_tensors_is_run_again_whole_in_each_version(daemon):
    model, small, large = CASES["large_observation"]
    x = np.concatenate([small["x"]] * 3 + [large["x"][:1], small["x"]])
    for version in (1, 2):
        assert daemon.client.load("split", model, max_batch=4) == version
        with DeviceTensor(daemon.client, x.nbytes) as on, DeviceTensor(daemon.client, 256) as out:
            y = out.view((len(x), 3), offset=4)
            DeviceCall(daemon.model("split"), {"x": on.upload(x)}, {"y": y}).run()
            assert_outputs_close({"y": out.download(y)}, reference(model)({"x": x}), 5e-3)
        assert daemon.log().count(f"'split' version {version}: a value is {WARNING}") == 1
