"""Single nodes, compared with ONNX Runtime: com.microsoft's, integer products and rarer ones."""

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import assert_close, assert_outputs_close, make_model, reference, tensor

RANDOM = np.random.default_rng(0)
MS, ML = "com.microsoft", "ai.onnx.ml"


def f(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def u8(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def i8(*shape):
    """Of 7 bits, since ONNX Runtime's sums of uint8 times int8 saturate on some processors."""
    return RANDOM.integers(-64, 64, shape, np.int8)


def scales(*shape):
    return RANDOM.uniform(0.001, 0.004, shape).astype(np.float32)


def ids(limit, *shape):
    return RANDOM.integers(0, limit, shape, np.int32)


def case(operator, *inputs, outputs=1, domain=MS, opset=21, **attributes):
    """The first input is sent, and the rest are weights. None leaves one out."""
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    weights = {n: x for n, x in zip(names[1:], inputs[1:], strict=True) if n}
    model = make_model([node], [tensor("x0", inputs[0].shape, inputs[0].dtype)], [], weights, opset)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    model.opset_import.append(helper.make_opsetid(MS, 1))
    return model, {"x0": inputs[0]}


def standard(operator, *inputs, **options):
    return case(operator, *inputs, domain="", **options)


def grouped(count, past, lengths, *more, is_packed=False, **attributes):
    """Four heads of queries share two of keys. `lengths` include the past."""
    parts = [f(2, count, 128), None, None] if is_packed else [f(2, count, w) for w in (64, 32, 32)]
    cache = [f(2, 2, past, 16) if past else None for _ in range(2)]
    sizes = np.array(lengths, np.int32) - 1, np.array(max(lengths), np.int32)
    return case(
        "GroupQueryAttention",
        *parts,
        *cache,
        *sizes,
        *more,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


def svc(classes, kernel, **more):
    pairs = classes * (classes - 1) // 2
    lists = {"coefficients": f((classes - 1) * 2 * classes), "rho": f(pairs)}
    lists |= {"support_vectors": f(2 * classes * 3)} | {name: f(pairs) for name in more}
    return case(
        "SVMClassifier", f(9, 3), outputs=2, domain=ML, kernel_type=kernel,
        kernel_params=[0.5, 1.0, 2.0], vectors_per_class=[2] * classes,
        classlabels_ints=list(range(5, 5 + classes)), **{k: v.tolist() for k, v in lists.items()},
    )  # fmt: skip


S, Z, OUT = np.float32(0.02), np.uint8(120), (np.float32(0.03), np.uint8(100))
MASK = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], np.int32)
QKV = (f(2, 5, 8), f(8, 24) / 3, f(24))
ROIS = (np.array([[1, 1, 9, 7], [-3, 2, 30, 4], [5, 5, 5, 5]], np.float32), np.array([1, 0, 1]))

# fmt: off
CASES = {
    "fused_conv": case("FusedConv", f(1, 3, 6, 6), f(4, 3, 3, 3), f(4), f(1, 4, 4, 4),
                       activation="Clip", activation_params=[0.0, 2.0]),
    "fused_conv_sigmoid": case("FusedConv", f(1, 3, 6, 6), f(4, 3, 1, 1), activation="HardSigmoid",
                               activation_params=[0.3, 0.4]),
    "fused_gemm": case("FusedGemm", f(3, 5), f(4, 5), f(4), transB=1, activation="LeakyRelu",
                       activation_alpha=0.2),
    "fused_matmul": case("FusedMatMul", f(4, 2, 3), f(2, 5, 4), alpha=0.5, transA=1, transB=1,
                         transBatchA=1),
    "cdist": case("CDist", f(4, 3), f(6, 3), metric="euclidean"),
    "gelu": case("Gelu", f(3, 4)),
    "bias_gelu": case("BiasGelu", f(3, 4), f(4)),
    "fast_gelu": case("FastGelu", f(3, 4), f(4)),
    "quick_gelu": case("QuickGelu", f(3, 4), alpha=1.5),
    "skip_norm": case("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), f(8)),
    "skip_rms": case("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8)),
    "rms": standard("SimplifiedLayerNormalization", f(2, 3, 8), f(8)),
    "embed": case("EmbedLayerNormalization", ids(9, 2, 5), ids(2, 2, 5), f(9, 8), f(7, 8), f(2, 8),
                  f(8), f(8), MASK, outputs=3),
    "attention": case("Attention", *QKV, MASK, num_heads=2),
    "attention_lengths": case("Attention", *QKV, np.array([3, 5], np.int32), None, f(1, 2, 5, 5),
                              num_heads=2, scale=0.3),
    "attention_past": case("Attention", *QKV, None, f(2, 2, 2, 3, 4), outputs=2, num_heads=2,
                           unidirectional=1),
    "multi_head": case("MultiHeadAttention", f(2, 3, 8), f(2, 5, 8), f(2, 5, 8), f(24), MASK,
                       num_heads=2),
    "q_attention": case("QAttention", u8(2, 5, 8), i8(8, 24), f(24), S, scales(24), MASK, Z,
                        np.zeros(24, np.int8), num_heads=2),
    "q_add": case("QLinearAdd", u8(3, 9), S, Z, u8(9), S, Z, *OUT),
    "q_mul": case("QLinearMul", u8(3, 9), S, Z, u8(3, 9), S, Z, *OUT),
    "q_sigmoid": case("QLinearSigmoid", u8(3, 9), S, Z, *OUT),
    "q_leaky": case("QLinearLeakyRelu", u8(3, 9), S, Z, *OUT, alpha=0.1),
    "q_softmax": case("QLinearSoftmax", u8(3, 9), S, Z, np.float32(1 / 256), np.uint8(0), axis=-1),
    "q_pool": case("QLinearAveragePool", u8(1, 6, 6, 3), S, Z, *OUT, kernel_shape=[2, 2],
                   channels_last=1),
    "q_global_pool": case("QLinearGlobalAveragePool", u8(1, 3, 6, 6), S, Z, *OUT, channels_last=0),
    "q_where": case("QLinearWhere", f(3, 9) > 0, u8(3, 9), S, Z, u8(3, 9), S, Z, *OUT),
    "q_gemm": case("QGemm", u8(3, 700), S, Z, i8(4, 700), scales(4), np.zeros(4, np.int8),
                   ids(999, 4), transB=1),
    "q_gemm_out": case("QGemm", u8(3, 9), S, Z, u8(9, 4), scales(), Z, None, *OUT),
    "dynamic_matmul": case("DynamicQuantizeMatMul", f(2, 3, 40), i8(40, 4), scales(4), None, f(4)),
    "integer_to_float": case("MatMulIntegerToFloat", u8(3, 40), i8(40, 4), S, scales(4), Z),
    "dynamic_lstm": case("DynamicQuantizeLSTM", f(4, 2, 3), i8(2, 3, 20), i8(2, 5, 20), f(2, 40),
                         None, None, None, None, scales(2), np.zeros(2, np.int8), scales(2),
                         np.zeros(2, np.int8), outputs=3, hidden_size=5, direction="bidirectional"),
    "four_bits": case("MatMulNBits", f(3, 40), u8(5, 3, 8), scales(15), u8(10), K=40, N=5, bits=4,
                      block_size=16),
    "four_bits_centered": case("MatMulNBits", f(3, 32), u8(5, 1, 16), scales(5), K=32, N=5, bits=4,
                               block_size=32),
    "fp4": case("MatMulBnb4", f(3, 40), u8(100), scales(13), K=40, N=5, quant_type=0,
                block_size=16),
    "nf4": case("MatMulBnb4", f(3, 32), u8(80), scales(5), K=32, N=5, block_size=32, quant_type=1),
    "quantize_wide": case("QuantizeLinear", f(3, 4), scales(4) / 99, np.arange(4, dtype=np.int16)),
    "dequantize_wide": case("DequantizeLinear", ids(9999, 3, 4).astype(np.uint16), S, np.uint16(7)),
    "q_conv_channels_last": case("QLinearConv", u8(2, 7, 6, 4), S, Z, i8(6, 2, 3, 3), scales(6),
                                 np.zeros(6, np.int8), *OUT, group=2, channels_last=1),
    "q_max_pool": case("NhwcMaxPool", u8(2, 7, 6, 4), kernel_shape=[3, 2], strides=[2, 2]),
    "transposed": case("TransposeMatMul", f(2, 4, 3), f(4, 5), transA=1, alpha=0.5),
    "grouped_prompt": grouped(5, 0, [5, 5], f(9, 8), f(9, 8), do_rotary=1, is_packed=True),
    "grouped_padded_prompt": grouped(5, 0, [5, 3]),
    "grouped_step": grouped(1, 6, [7, 4], f(9, 8), f(9, 8), do_rotary=1, rotary_interleaved=1),
    "grouped_window": grouped(1, 6, [7, 7], local_window_size=3, softcap=2.0, scale=0.5),
    "grouped_placed": grouped(1, 6, [7, 7], f(9, 8), f(9, 8), np.array([[2], [8]]), f(2, 4, 1, 7),
                              do_rotary=1),
    "rotary": case("RotaryEmbedding", f(2, 3, 16), np.array([2]), f(9, 4), f(9, 4)),
    "rotary_in_part": case("RotaryEmbedding", f(2, 2, 3, 8), ids(9, 2, 3).astype(int), f(9, 2),
                           f(9, 2), interleaved=1, num_heads=2, rotary_embedding_dim=4),
    "q_conv": standard("QLinearConv", u8(2, 4, 7, 7), S, Z, i8(6, 2, 3, 3), scales(6),
                       np.zeros(6, np.int8), *OUT, ids(999, 6), group=2, strides=[2, 1],
                       pads=[1, 0, 2, 1]),
    "q_matmul_signed": standard("QLinearMatMul", i8(3, 40), S, np.int8(3), i8(40, 4), S, np.int8(0),
                                np.float32(0.02), np.int8(5)),
    "depthwise": standard("ConvInteger", u8(2, 4, 7, 7), u8(4, 1, 3, 3), Z, Z, group=4,
                          dilations=[2, 2]),
    "roi_align": standard("RoiAlign", f(2, 3, 10, 12), *ROIS, output_height=2, output_width=3),
    "roi_max": standard("RoiAlign", f(2, 3, 10, 12), *ROIS, sampling_ratio=2, spatial_scale=0.5,
                        mode="max", coordinate_transformation_mode="output_half_pixel"),
    "roi_pool": standard("MaxRoiPool", f(2, 3, 10, 12),
                         np.array([[1, 1, 3, 17, 12], [0, -9, 5, 2, 5], [0, 30, 0, 40, 9]], "f"),
                         pooled_shape=[2, 3], spatial_scale=0.5),
    "det": standard("Det", f(4, 6, 6)),
    "col2im": standard("Col2Im", f(2, 8, 12), np.array([5, 6]), np.array([2, 2]), strides=[1, 2]),
    "corners_of_odd_lengths": standard("Resize", f(1, 1, 15, 21), None,
                                       np.array([1, 1, 0.5, 0.5], np.float32), mode="linear",
                                       coordinate_transformation_mode="align_corners"),
    "svc_two": svc(2, "RBF"),
    "svc_four": svc(4, "POLY"),
    "svc_two_chances": svc(2, "SIGMOID", prob_a=1, prob_b=1),
    "svc_four_chances": svc(4, "LINEAR", prob_a=1, prob_b=1),
    "svr": case("SVMRegressor", f(9, 3), domain=ML, kernel_type="RBF", n_supports=4, rho=[0.1],
                kernel_params=[0.5, 0.0, 3.0], coefficients=f(4).tolist(),
                support_vectors=f(12).tolist()),
}
# fmt: on
CASES["q_softmax"][0].graph.node[0].attribute.append(helper.make_attribute("opset", 13))


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device)


def run(daemon, model, inputs, types):
    typed = onnx.ModelProto()
    typed.CopyFrom(model)
    for output, dtype in zip(typed.graph.output, types, strict=True):
        output.CopyFrom(tensor(output.name, None, dtype))
    daemon.client.load("net", typed)
    return daemon.model("net").infer(inputs)


@pytest.mark.parametrize("name", CASES)
def test_a_node_gives_what_onnx_runtime_gives(daemon, name):
    model, inputs = CASES[name]
    expected = reference(model)(inputs)
    outputs = run(daemon, model, inputs, [y.dtype for y in expected.values()])
    if expected["y0"].itemsize == 1:
        assert outputs["y0"].shape == expected["y0"].shape
        # A value halfway between two steps may round either way.
        steps = outputs["y0"].astype(int) - expected["y0"]
        assert abs(steps).max() <= 1
        assert np.mean(steps != 0) < 0.2
    else:
        assert_outputs_close(outputs, expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_largest_integer_sums_are_exact(start_daemon, device, precision):
    x, w = np.full((2, 3001), 255, np.uint8), np.full((3001, 3), 255, np.uint8)
    x[1], w[:, 1] = u8(3001), u8(3001)
    daemon = start_daemon(device=device, precision=precision)
    y = run(daemon, *standard("MatMulInteger", x, w), [np.int32])["y0"]
    np.testing.assert_array_equal(y, x.astype(int) @ w.astype(int))


def test_a_convolution_with_channels_last_is_the_plain_one(daemon):
    x, w, bias, options = f(2, 4, 7, 6), f(6, 2, 3, 2), f(6), {"group": 2, "pads": [1, 0, 2, 1]}
    model, inputs = standard("Conv", x, w, bias, **options)
    last = case("NhwcConv", np.moveaxis(x, 1, 3).copy(), np.moveaxis(w, 1, 3), bias, **options)
    y = run(daemon, *last, [np.float32])["y0"]
    assert_close(np.moveaxis(y, 3, 1), reference(model)(inputs)["y0"])


def test_a_product_with_a_gelu_is_its_two_parts(daemon):
    x, w, bias = f(2, 3, 5), f(5, 4), f(4)
    model, inputs = case("FastGelu", x @ w, bias)
    y = run(daemon, *case("GemmFastGelu", x, w, bias), [np.float32])["y0"]
    assert_close(y, reference(model)(inputs)["y0"])


def test_weights_of_four_bits_are_dequantized(daemon):
    numbers, scale = np.arange(-8, 7).reshape(3, 5), scales(3)
    model, inputs = standard("DequantizeLinear", scale, axis=0)
    model.graph.node[0].input.insert(0, "w")
    model.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.INT4, (3, 5), numbers))
    assert_close(run(daemon, model, inputs, [np.float32])["y0"], numbers * scale[:, None])


@pytest.mark.parametrize("length", [7, 4100, 4099])
@pytest.mark.parametrize("inverse", [0, 1])
def test_a_dft_of_any_length_is_numpys(daemon, length, inverse):
    x = f(2, length, 2)
    y = (np.fft.ifft if inverse else np.fft.fft)(x[..., 0].astype(float) + 1j * x[..., 1])
    got = run(daemon, *standard("DFT", x, inverse=inverse), [np.float32])["y0"]
    assert_close(got, np.stack([y.real, y.imag], -1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_bit_cast_keeps_every_bit(daemon, dtype):
    info, integer = np.finfo(dtype), np.dtype(f"i{np.dtype(dtype).itemsize}")
    x = np.array([0, -0.0, 1, -2.7, info.max, info.tiny, info.smallest_subnormal, -np.inf], dtype)
    for given, wanted in ((x, x.view(integer)), (x.view(integer), x)):
        to = helper.np_dtype_to_tensor_dtype(wanted.dtype)
        got = run(daemon, *standard("BitCast", given, to=to, opset=26), [wanted.dtype])["y0"]
        assert got.tobytes() == wanted.tobytes()


def test_a_border_is_sampled_at_infinite_coordinates(daemon):
    x = f(1, 1, 3, 4)
    grid = np.array([[[[np.inf, -np.inf], [-np.inf, 1e30]]]], np.float32)
    y = run(daemon, *standard("GridSample", x, grid, padding_mode="border"), [np.float32])["y0"]
    assert_close(y.ravel(), x[0, 0, [0, 2], [3, 0]])
