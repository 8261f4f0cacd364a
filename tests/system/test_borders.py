"""Padding, crops and masks that the compiler folds into a product keep ONNX Runtime's answers."""

import numpy as np
import pytest

from harness import assert_outputs_close, make_model, node, normal, reference, tensor

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
TOKENS = 70


@pytest.fixture(scope="module", params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision):
    return start_module_daemon(device=target, precision=precision)


def check(daemon, precision, name, model, inputs):
    daemon.client.load(name, model, persist=False, max_batch=2)
    answer = daemon.model(name).infer(inputs)
    assert_outputs_close(answer, reference(model)(inputs), TOLERANCES[precision])


def padded_convolution(seed):
    """Zeros, a convolution with any groups and geometry, and a crop, over one to three axes."""
    random = np.random.default_rng(seed)
    axes, channels = 1 + seed % 3, random.choice([2, 4, 8, 12, 16, 48])
    groups = random.choice([1, 1, 2, channels // 2, channels])
    sizes = random.integers(5, 30 // axes, axes)
    taps, strides, dilations = random.integers(1, [[4], [4], [3]], (3, axes))
    zeros, pads = random.integers(0, 3, (2, 2, axes))
    kept = (sizes + zeros.sum(0) + pads.sum(0) - (taps - 1) * dilations - 1) // strides + 1
    starts = random.integers(0, np.minimum(kept, 3))
    weights = {
        "zeros": np.pad(zeros, ((0, 0), (2, 0))).ravel(),
        "w": normal(seed, groups * random.choice([1, 2, 8]), channels // groups, *taps),
        "starts": starts,
        "ends": np.maximum(starts + 1, kept - random.integers(0, 3, axes)),
        "axes": np.arange(2, 2 + axes),
    }
    geometry = {"strides": strides, "dilations": dilations, "pads": pads.ravel(), "group": groups}
    nodes = [
        node("Pad", "x zeros", "padded"),
        node("Conv", "padded w", "whole", **{k: v.tolist() for k, v in geometry.items()}),
        node("Slice", "whole starts ends axes", "y"),
    ]
    shape = [int(channels), *sizes.tolist()]
    model = make_model(nodes, [tensor("x", ["rows", *shape])], [tensor("y", None)], weights)
    return model, {"x": normal(seed + 1, 2, *shape)}


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_between_zeros_and_a_crop(daemon, precision, seed):
    check(daemon, precision, f"conv{seed}", *padded_convolution(seed))


def test_an_infinity_stays_in_its_group(daemon, precision):
    weights = {"w": np.abs(normal(0, 16, 4, 3))}
    nodes = [node("Conv", "x w", "y", group=4)]
    model = make_model(nodes, [tensor("x", ["rows", 16, 9])], [tensor("y", None)], weights)
    x = normal(1, 2, 16, 9)
    x[0, 5, 4] = np.inf
    check(daemon, precision, "groups", model, {"x": x})


def masked_attention(shown):
    nodes = [
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x keys", "products"),
        node("Where", "shown products hidden", "scores"),
        node("Softmax", "scores", "shares"),
        node("Tanh", "x", "values"),
        node("MatMul", "shares values", "y"),
    ]
    weights = {"shown": shown, "hidden": np.float32(-np.inf)}
    return make_model(nodes, [tensor("x", ["rows", TOKENS, 16])], [tensor("y", None)], weights)


def test_new_weights_may_change_a_mask(daemon, precision):
    ahead = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
    almost_causal = ahead <= 0
    almost_causal[3, 68] = True
    for shown in (ahead <= 0, ahead >= 0, abs(ahead) < 5, ahead != 0, almost_causal, ahead <= 0):
        inputs = {"x": normal(0, 2, TOKENS, 16, scale=0.3)}
        check(daemon, precision, "attention", masked_attention(shown), inputs)
