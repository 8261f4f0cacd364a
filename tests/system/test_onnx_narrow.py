"""Floats of under 16 bits and integers of under 8, compared with ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from harness import GpudError, make_model, node, tensor

FLOATS = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.float4_e2m1fn,
]


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device)


def number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def run(daemon, nodes, x, weights=None):
    model = make_model(nodes, [tensor("x", x.shape, x.dtype)], [tensor("y", None)], {}, 25)
    model.graph.initializer.extend(
        numpy_helper.from_array(w, n) for n, w in (weights or {}).items()
    )
    daemon.client.load("net", model)
    return daemon.model("net").infer({"x": x})["y"]


def assert_same(actual, expected):
    expected = expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.float8_e8m0fnu])
def test_every_code_of_a_weight_is_read(daemon, dtype):
    w = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    nodes = [node("Gather", "w x", "g"), node("Cast", "g", "y", to=onnx.TensorProto.FLOAT)]
    assert_same(run(daemon, nodes, np.arange(len(w)), {"w": w}), w)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_every_float16_is_rounded_as_onnx_specifies(daemon, dtype, saturate):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)
    nodes = [
        node("Cast", "x", "n", to=number(dtype), saturate=saturate),
        node("Cast", "n", "y", to=onnx.TensorProto.FLOAT),
    ]
    assert_same(
        run(daemon, nodes, x), numpy_helper.saturate_cast(x, dtype) if saturate else x.astype(dtype)
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("up", [0.5, 2, 2, 8]), ("down", [0.5, 1, 1, 4]), ("nearest", [0.5, 1, 2, 8])],
)
def test_a_power_of_two_is_chosen_by_the_rounding_mode(daemon, mode, expected):
    nodes = [
        node("Cast", "x", "n", to=onnx.TensorProto.FLOAT8E8M0, round_mode=mode),
        node("Cast", "n", "y", to=onnx.TensorProto.FLOAT),
    ]
    assert run(daemon, nodes, np.array([0.5, 1.25, 1.5, 7], np.float32)).tolist() == expected


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float8_e4m3fn])
def test_activations_are_quantized_to_the_type_of_a_moved_zero_point(daemon, dtype):
    x = np.linspace(-300, 300, 2401, dtype=np.float32)
    nodes = [
        node("Squeeze", "zeros", "zero"),
        node("QuantizeLinear", "x scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    y = run(daemon, nodes, x, {"zeros": np.zeros(1, dtype), "scale": np.array(0.5, np.float32)})
    np.testing.assert_array_equal(y, numpy_helper.saturate_cast(x * 2, dtype).astype(float) / 2)


def test_arithmetic_in_a_narrow_type_is_refused(daemon):
    nodes = [node("Cast", "x", "n", to=onnx.TensorProto.FLOAT8E5M2), node("Exp", "n", "y")]
    with pytest.raises(GpudError, match=r"\(Exp\): the type float8e5m2 is not supported"):
        run(daemon, nodes, np.ones(3, np.float32))
