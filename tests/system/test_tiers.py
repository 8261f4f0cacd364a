"""On a GPU, a new plan answers on the quick tier, and the tuned one then takes over."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from harness import assert_outputs_close, make_model, node, reference, tensor

pytestmark = pytest.mark.skipif(not harness.has_gpu(), reason="no NVIDIA GPU")

RANDOM = np.random.default_rng(0)


def own_filter():
    """It needs an exact plan for each length of `w`."""
    nodes = [node("Conv", "x w", "c"), node("MatMul", "m c", "p"), node("Tanh", "p", "y")]
    inputs = [tensor("x", [1, 8, 64]), tensor("w", [8, 8, "taps"])]
    weights = {"m": RANDOM.standard_normal((16, 8), np.float32) / 16}
    return make_model(nodes, inputs, [tensor("y", None)], weights)


def call(taps):
    shapes = {"x": (1, 8, 64), "w": (8, 8, taps)}
    return {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def start(start_daemon, tmp_path):
    flags = ["--cache", tmp_path, "--log-level", "debug"]
    options = {"device": "cuda", "http": True, "env": {"GPUD_CUDA_TEST": ""}}
    return lambda models: start_daemon(models, flags=flags, **options)


def quick_plans(daemon):
    return daemon.log().count("a quick plan took")


def test_cuda_answers_rightly_before_during_and_after_tuning(start):
    model = own_filter()
    daemon = start({"net": model})
    served, before = daemon.model("net"), quick_plans(daemon)

    def call_until_tuned(inputs):
        expected = reference(model)(inputs)
        assert_outputs_close(served.infer(inputs), expected, 1e-4)
        while daemon.metric("gpud_tuning_plans") > 0:
            assert_outputs_close(served.infer(inputs), expected, 1e-4)
        assert_outputs_close(served.infer(inputs), expected, 1e-4)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call_until_tuned, [call(taps) for taps in (11, 13, 19)]))
    assert quick_plans(daemon) == before + 3
    assert daemon.log().count("a plan was tuned") == 3


def test_cuda_skips_the_quick_tier_for_what_was_tuned_before(start):
    model = own_filter()
    first = start({"net": model})
    first.model("net").infer(call(11))
    first.await_tuning()
    second = start({"net": model})
    before = quick_plans(second)
    second.model("net").infer(call(11))
    assert quick_plans(second) == before


@pytest.mark.parametrize("settings", [{"reproducible": 1}, {"warm_up": "x=1x8x64 w=8x8x11"}])
def test_cuda_waits_for_the_tuned_plan_when_asked(start, settings):
    daemon = start({})
    daemon.client.load("net", own_filter(), persist=False, **settings)
    daemon.model("net").infer(call(11))
    assert quick_plans(daemon) == 0
