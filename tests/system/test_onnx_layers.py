"""Convolutions, pools, normalisations, recurrent layers, resizing and attention, in forms that
ONNX's own cases leave out. They match ONNX Runtime, and their rows are batched."""

import itertools

import numpy as np
import pytest
from onnx import helper

from harness import GpudError, assert_outputs_close, make_model, reference, tensor
from onnx_text import random_inputs

RANDOM = np.random.default_rng(0)


def w(*shape):
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def layer(operator, opset, *operands, outputs="y", **attributes):
    """An operand is an input's shape, an input's (shape, type), a weight, or None. An output named
    i is int64."""
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    named = list(zip(names, operands, strict=True))
    inputs = [tensor(n, x) for n, x in named if isinstance(x, list)]
    inputs += [tensor(n, *x) for n, x in named if isinstance(x, tuple)]
    dtype = operands[0][1] if isinstance(operands[0], tuple) else np.float32
    return make_model(
        [helper.make_node(operator, names, outputs.split(), **attributes)],
        inputs,
        [tensor(name, None, np.int64 if name == "i" else dtype) for name in outputs.split()],
        {n: x for n, x in named if isinstance(x, np.ndarray)},
        opset,
    )


def recurrent(operator, opset, directions=1, *, full=False, **attributes):
    """With `full`, it has sequence lengths, initial states and peepholes."""
    width, is_lstm = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator], operator == "LSTM"
    operands = [[4, "N", 2], w(directions, width, 2), w(directions, width, 3)]
    operands += [w(directions, 2 * width)]
    if full:
        state = [directions, "N", 3]
        operands += [(["N"], np.int32), state, *([state, w(directions, 9)] if is_lstm else [])]
    if directions == 2:
        attributes["direction"] = "bidirectional"
    outputs = "y h c" if is_lstm else "y h"
    return layer(operator, opset, *operands, outputs=outputs, hidden_size=3, **attributes)


def statistics(*shape):
    return w(*shape), w(*shape), w(*shape), 1 + abs(w(*shape))


LINE, IMAGE, VOLUME = ["N", 4, 11], ["N", 4, 7, 10], ["N", 2, 5, 6, 7]
UNEVEN = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1]}
WIDE = {"kernel_shape": [8, 7], "strides": [2, 1], "pads": [3, 2, 1, 4]}
SIZES = np.array([5, 17])

MODELS = {
    "conv_uneven": layer(
        "Conv", 7, IMAGE, w(6, 2, 3, 2), w(6), group=2, dilations=[2, 3], **UNEVEN
    ),
    "conv_same_lower": layer(
        "Conv", 8, IMAGE, w(3, 4, 4, 2), auto_pad="SAME_LOWER", strides=[2, 1]
    ),
    "conv_same_sparse": layer("Conv", 11, LINE, w(3, 4, 1), auto_pad="SAME_UPPER", strides=[4]),
    "conv_valid": layer("Conv", 11, VOLUME, w(4, 1, 2, 3, 1), auto_pad="VALID", group=2),
    "conv_padding_only": layer("Conv", 11, LINE, w(4, 1, 2), w(4), pads=[5, 3], group=4),
    "transposed_uneven": layer(
        "ConvTranspose", 9, IMAGE, w(4, 3, 3, 2), w(6), group=2, output_padding=[1, 2], **UNEVEN
    ),
    "transposed_dilated": layer(
        "ConvTranspose", 11, VOLUME, w(2, 3, 2, 3, 2), dilations=[2, 2, 3], strides=[1, 2, 2]
    ),
    "transposed_same": layer(
        "ConvTranspose", 11, IMAGE, w(4, 1, 3, 4), auto_pad="SAME_LOWER", strides=[2, 3], group=4
    ),
    "transposed_to_shape": layer(
        "ConvTranspose", 11, LINE, w(4, 2, 5), strides=[2], output_shape=[22]
    ),
    "quantized_by_channel": layer(
        "QLinearConv",
        10,
        (IMAGE, np.uint8),
        floats(0.5),
        np.array(1, np.uint8),
        RANDOM.integers(-100, 100, (3, 4, 3, 2), np.int8),
        floats(0.25, 0.125, 0.5),
        np.zeros(3, np.int8),
        floats(0.5),
        np.array(100, np.uint8),
        np.array([5, -70, 9], np.int32),
        **UNEVEN,
    ),
    "max_pool_ceil": layer("MaxPool", 12, IMAGE, ceil_mode=1, dilations=[2, 1], **UNEVEN),
    "max_pool_short": layer("MaxPool", 12, LINE, ceil_mode=1, kernel_shape=[12], strides=[3]),
    "max_pool_bytes": layer("MaxPool", 12, (IMAGE, np.int8), **UNEVEN),
    "max_pool_same": layer("MaxPool", 7, IMAGE, kernel_shape=[2, 4], auto_pad="SAME_LOWER"),
    "average_pool_ceil": layer("AveragePool", 10, IMAGE, ceil_mode=1, **UNEVEN),
    "average_pool_padding": layer(
        "AveragePool", 19, IMAGE, ceil_mode=1, count_include_pad=1, dilations=[1, 2], **UNEVEN
    ),
    "max_pool_by_axes": layer("MaxPool", 12, IMAGE, ceil_mode=1, dilations=[1, 2], **WIDE),
    "average_pool_by_axes": layer("AveragePool", 19, IMAGE, ceil_mode=1, **WIDE),
    "max_pool_by_three_axes": layer("MaxPool", 12, VOLUME, kernel_shape=[3, 3, 3], pads=[1] * 6),
    "lp_pool": layer("LpPool", 11, IMAGE, p=3, **UNEVEN),
    "global_lp_pool": layer("GlobalLpPool", 7, VOLUME, p=1),
    "batch_norm_by_element": layer("BatchNormalization", 7, LINE, *statistics(4, 11), spatial=0),
    "batch_norm_of_vectors": layer("BatchNormalization", 9, ["N", 5], *statistics(5)),
    "instance_norm": layer("InstanceNormalization", 7, VOLUME, w(2), w(2)),
    "group_norm": layer("GroupNormalization", 21, IMAGE, w(4), w(4), num_groups=2),
    "layer_norm": layer(
        "LayerNormalization", 17, IMAGE, w(7, 10), axis=2, outputs="y mean inverse"
    ),
    "lrn": layer("LRN", 7, IMAGE, size=3, alpha=0.5, beta=0.6, bias=2.0),
    "lp_norm": layer("LpNormalization", 7, IMAGE, axis=1, p=1),
    "rnn_both": recurrent("RNN", 7, 2, full=True, activations=["Relu", "Softsign"]),
    "gru_reverse": recurrent("GRU", 7, full=True, direction="reverse"),
    "gru_resets_last": recurrent("GRU", 14, 2, full=True, linear_before_reset=1),
    "gru_clipped": recurrent("GRU", 14, clip=0.4),
    "lstm_both": recurrent("LSTM", 7, 2, full=True),
    "lstm_clipped": recurrent("LSTM", 14, full=True, clip=0.4),
    "lstm_coupled": recurrent("LSTM", 14, input_forget=1),
    "lstm_activations": recurrent(
        "LSTM",
        14,
        2,
        activations=["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Affine"],
        activation_alpha=[0.3, 0.1, 1.5, 0.7],
        activation_beta=[0.4, 0.6, 0.2],
    ),
    "upsample_attribute": layer("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    "upsample_linear": layer("Upsample", 9, IMAGE, floats(1, 1, 2.5, 3), mode="linear"),
    "resize_10_nearest": layer("Resize", 10, IMAGE, floats(1, 1, 0.6, 0.7)),
    "resize_10_linear": layer("Resize", 10, IMAGE, floats(1, 1, 0.6, 1.7), mode="linear"),
    "resize_antialias": layer(
        "Resize", 18, IMAGE, None, None, SIZES // 2, axes=[2, 3], mode="cubic", antialias=1
    ),
    **{
        f"resize_{mode}_{mapping}": layer(
            "Resize",
            11,
            IMAGE,
            floats(),
            floats(1, 1, 0.8, 2.25),
            mode=mode,
            nearest_mode="floor",
            coordinate_transformation_mode=mapping,
        )
        for mode, mapping in itertools.product(
            ["nearest", "linear", "cubic"],
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"],
        )
    },
    **{
        f"grid_{mode}_{padding}_{aligned}": layer(
            "GridSample",
            16,
            IMAGE,
            ["N", 3, 5, 2],
            mode=mode,
            padding_mode=padding,
            align_corners=aligned,
        )
        for mode, padding, aligned in itertools.product(
            ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [0, 1]
        )
    },
    "attention_grouped": layer(
        "Attention", 23, ["N", 3, 8], ["N", 3, 4], ["N", 3, 6], q_num_heads=4, kv_num_heads=2
    ),
    "attention_causal_capped": layer(
        "Attention", 23, *[["N", 2, 5, 4]] * 3, is_causal=1, softcap=1.5
    ),
    "rotary": layer(
        "RotaryEmbedding",
        23,
        ["N", 2, 3, 6],
        w(5, 2),
        w(5, 2),
        (["N", 3], np.int64),
        rotary_embedding_dim=4,
        interleaved=1,
    ),
}

# Its indices count from the first row, so rows are not independent.
INDICES = layer("MaxPool", 12, IMAGE, outputs="y i", storage_order=1, **UNEVEN)

# These follow later corrections to ONNX, and are checked against NumPy.
HEADS = ["N", 2, 5, 4]
BAND = np.tri(5, k=1, dtype=bool) & ~np.tri(5, k=-3, dtype=bool)
QUERIES = np.array([[True], [True], [False], [True], [True]])
MASKED = {
    "window": layer("Attention", 25, HEADS, HEADS, HEADS, left_window_size=2, right_window_size=1),
    "blind": layer("Attention", 23, HEADS, HEADS, HEADS, np.tri(5, k=-1, dtype=bool)),
    "capped": layer("Attention", 23, HEADS, HEADS, HEADS, np.float32(-3e38) * ~BAND, softcap=2.0),
    "by_query": layer("Attention", 23, HEADS, HEADS, HEADS, QUERIES),
    "short": layer("Attention", 24, HEADS, HEADS, HEADS, QUERIES),
    "last": layer(
        "Attention", 24, HEADS, HEADS, HEADS, None, None, None, np.array([4]), is_causal=1
    ),
}

HUGE = 2**62

# What the message says: the model.
REFUSED = {
    "'strides' has the value 0": layer("Conv", 11, LINE, w(3, 4, 1), strides=[0]),
    "'pads' has 3 values; expected 2": layer("Conv", 11, LINE, w(3, 4, 1), pads=[1, 1, 1]),
    "'dilations' has the value": layer("Conv", 11, LINE, w(3, 4, 3), dilations=[HUGE]),
    "does not match the filters": layer("Conv", 11, LINE, w(3, 4, 1), kernel_shape=[2]),
    "in 0 groups": layer("Conv", 11, LINE, w(3, 4, 1), group=0),
    "the bias has the shape [2]": layer("Conv", 11, LINE, w(3, 4, 1), w(2)),
    "4 spatial axes": layer("MaxPool", 11, ["N", 1, 2, 2, 2, 2], kernel_shape=[1] * 4),
    "does not fit a length of 11": layer("MaxPool", 11, LINE, kernel_shape=[12]),
    "would have the size -89": layer("ConvTranspose", 11, LINE, w(4, 1, 1), pads=[50, 50]),
    "4 channels do not make 3": layer("GroupNormalization", 21, LINE, w(4), w(4), num_groups=3),
    "the activation 'Swish'": recurrent("RNN", 14, activations=["Swish"]),
    "it has 1 activations; expected 3": recurrent("LSTM", 14, activations=["Tanh"]),
    "100000 steps": layer("RNN", 14, [100_000, 1, 1], w(1, 1, 1), w(1, 1, 1)),
    "by nan": layer("Resize", 13, LINE, None, floats(1, 1, np.nan)),
    "it has 2 scales; expected 3": layer("Resize", 13, LINE, None, floats(1, 1)),
    "from 11 to -1": layer("Resize", 18, LINE, None, None, np.array([-1]), axes=[2]),
    "'q_num_heads' is 0": layer("Attention", 23, LINE, LINE, LINE),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target):
    refused = {f"refused{i}": model for i, model in enumerate(REFUSED.values())}
    return start_module_daemon(MODELS | MASKED | refused | {"indices": INDICES}, device=target)


def check(daemon, name, model):
    expected = reference(model)
    for rows in (1, 9):
        # The integers are lengths and positions.
        inputs = {
            key: abs(x) if x.dtype in (np.int32, np.int64) else x
            for key, x in random_inputs(model, rows).items()
        }
        assert_outputs_close(daemon.model(name).infer(inputs), expected(inputs), 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime_row_by_row(daemon, name):
    check(daemon, name, MODELS[name])
    assert daemon.model_report(name)["batching"] == "rows"


def test_max_pool_indices_count_through_the_whole_request(daemon):
    check(daemon, "indices", INDICES)


@pytest.mark.parametrize(
    ("name", "seen", "cap"),
    [
        ("window", BAND, 0),
        ("capped", BAND, 2),
        ("blind", np.tri(5, k=-1), 0),
        ("by_query", QUERIES, 0),
        ("short", QUERIES & (np.arange(5) == 0), 0),
        ("last", np.tri(5, k=-1), 0),
    ],
)
def test_attention_gives_hidden_keys_no_weight(daemon, name, seen, cap):
    inputs = random_inputs(MASKED[name], 1)
    q, k, v = inputs.values()
    scores = q @ k.swapaxes(2, 3) / 2
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
    expected = weights / np.maximum(weights.sum(axis=3, keepdims=True), 1e-30) @ v
    assert_outputs_close(daemon.model(name).infer(inputs), {"y": expected}, 1e-5)


@pytest.mark.parametrize(("number", "message"), list(enumerate(REFUSED)))
def test_a_bad_layer_is_refused_with_its_numbers(daemon, number, message):
    with pytest.raises(GpudError) as caught:
        daemon.model(f"refused{number}").infer(random_inputs(REFUSED[message], 1))
    assert message in caught.value.message
