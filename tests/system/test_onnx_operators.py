"""Operator forms that ONNX's own cases leave out, against ONNX Runtime, and how each is batched."""

import pytest

from harness import assert_outputs_close, reference
from onnx_text import parse, random_inputs

X = "(float[N,3,4] x) => (float[] y)"

# r is the column 0, 1, ... of x's rows, and k is the row 0, 1, 2.
NUMBERED = (
    "(float[N,3] x) => (float[] y) <int64 zero={0}, int64 one={1}, int64 two={2}, int64 three={3},"
    " int64[1] last={-1}> {s = Shape(x) n = Gather(s, zero) a = Range(zero, n, one)"
    " r = Unsqueeze(a, last) k = Range(zero, three, one) "
)
TUPLES = "e = Expand(r, s) f = Expand(j, s) u = Unsqueeze(e, last) v = Unsqueeze(f, last) "
CHOSEN = "m = Mul(r, three) i = Add(j, m) f = Reshape(x, last) y = Gather(f, i)}"
STRIDED = (
    "m = Mul(r, three) c = Constant<value_ints=[1,0]>() j = Add(m, c) i = Add(j, {shift})"
    " f = Reshape(x, last) y = Gather(f, i)}}"
)

# h has three blocks of n rows each, and m is 2 * n.
BLOCKS = (
    X + "<int64[1] zero={0}, int64[1] one={1}, int64[1] two={2}, int64[1] three={3},"
    " int64[1] end={9223372036854775807}> {n = Shape<end=1>(x) m = Mul(n, two) s = Sin(x)"
    " c = Cos(x) j = Concat<axis=0>(x, s) k = Concat<axis=0>(j, c) h = Softmax(k) "
)

# name: (opset, graph). The rows of these are independent, and gpud must see it.
BY_ROWS = {
    "slice_attributes": (9, X + "{y = Slice<starts=[1,-3], ends=[9,-1], axes=[1,2]>(x)}"),
    "slice_default_axes": (9, X + "{y = Slice<starts=[0,1], ends=[2147483647,2]>(x)}"),
    "slice_from_tensorflow": (9, X + "{y = Slice<starts=[0,1], ends=[1000000000,1000000000]>(x)}"),
    "slice_backwards": (
        10,
        X + "<int64[2] s={-1,9}, int64[2] e={-9223372036854775807,0}, int64[2] a={1,-1},"
        " int64[2] t={-1,-2}> {y = Slice(x, s, e, a, t)}",
    ),
    "slice_to_row_count": (
        15,
        X + "<int64[3] s={0,1,0}> {e = Shape(x) y = Slice(x, s, e)}",
    ),
    "pad_attributes": (10, X + "{y = Pad<pads=[0,1,0,0,2,1], value=1.5>(x)}"),
    "pad_reflect": (10, X + '{y = Pad<pads=[0,2,1,0,1,3], mode="reflect">(x)}'),
    "pad_edge_and_crop": (11, X + '<int64[6] p={0,-1,2,0,2,-1}> {y = Pad<mode="edge">(x, p)}'),
    "pad_wrap": (19, X + '<int64[2] p={3,2}, int64[1] a={-1}> {y = Pad<mode="wrap">(x, p,, a)}'),
    "pad_one_element_and_reverse": (
        18,
        X + "<int64[2] a={1,2}, int64[4] p={0,1,0,2}, int64[1] last={-1}, int64[1] e={-9},"
        " int64[2] s={-1,1}> {m = ReduceMax(x, a) r = Reshape(m, s) z = Pad(r, p)"
        " y = Slice(z, last, e, last, last)}",
    ),
    "pad_by_weight": (11, X + "<int64[6] p={0,1,-1,0,0,2}, float v={7}> {y = Pad(x, p, v)}"),
    "clip_attributes": (7, X + "{t = Clip<min=-0.5>(x) y = Clip<max=0.25>(t)}"),
    "squeeze_attributes": (11, X + "{t = Unsqueeze<axes=[-1,0,2]>(x) y = Squeeze<axes=[0,-1]>(t)}"),
    "split_attributes": (11, X + "{a, b = Split<axis=-1, split=[1,3]>(x) y = Mul(a, b)}"),
    "split_evenly": (7, X + "{a, unused, b = Split<axis=1>(x) y = Sub(a, b)}"),
    "reduce_attributes": (
        11,
        X + "{a = ReduceSum<axes=[1]>(x) b = ReduceLogSumExp<axes=[-1], keepdims=0>(a)"
        " c = ReduceMean<axes=[1,2], keepdims=0>(x) d = ReduceL2<axes=[1], keepdims=0>(b)"
        " y = Add(c, d)}",
    ),
    "reduce_integers": (
        13,
        "(int32[N,7] x) => (int32[] y) {a = ReduceMean<axes=[1]>(x) b = ReduceL1<axes=[1]>(x)"
        " y = Sub(a, b)}",
    ),
    "top_k_attribute": (
        9,
        "(float[N,5,2] x) => (float[] y, int64[] i) {y, i = TopK<k=3, axis=1>(x)}",
    ),
    "top_one_of_ties": (
        11,
        "(int64[N,9] x) => (int64[] y, int64[] i) <int64[1] k={1}> {y, i = TopK(x, k)}",
    ),
    "old_softmax": (11, X + "{y = Softmax(x)}"),
    "old_log_softmax": (9, X + "{y = LogSoftmax<axis=1>(x)}"),
    "old_hardmax": (11, X + "{y = Hardmax<axis=1>(x)}"),
    "old_dropout": (7, X + "{y, mask = Dropout<ratio=0.5>(x)}"),
    "old_scatter": (
        9,
        "(float[N,4] x, int64[N,1] i, float[N,1] u) => (float[] y)"
        " {a = Abs(i) y = Scatter<axis=1>(x, a, u)}",
    ),
    "scatter_corner": (
        18,
        "(float[N,3,4] x, int32[N,2,6] i, float[N,2,6] u) => (float[] y)"
        ' {y = ScatterElements<axis=2, reduction="add">(x, i, u)}',
    ),
    "gather_corner": (
        13,
        "(float[N,3,4] x, int32[N,5,2] i) => (float[] y) {y = GatherElements<axis=1>(x, i)}",
    ),
    "embedding": (
        13,
        "(int64[N,5] i) => (float[] y) <float[3,2] w={1,2,3,4,5,6}> {y = Gather(w, i)}",
    ),
    "gather_one": (13, X + "<int64 i={-2}> {y = Gather<axis=1>(x, i)}"),
    "gather_nd_by_row": (
        13,
        "(float[N,3,4,2] x, int64[N,5,2] i) => (float[] y) {y = GatherND<batch_dims=1>(x, i)}",
    ),
    "gather_from_own_row": (
        13,
        NUMBERED + "j = Sub(two, k) " + TUPLES + "i = Concat<axis=-1>(u, v) y = GatherND(x, i)}",
    ),
    "scatter_to_own_row": (
        13,
        NUMBERED
        + "j = Sub(two, k) "
        + TUPLES
        + "i = Concat<axis=-1>(u, v) y = ScatterND(x, i, x)}",
    ),
    "flat_gather_from_own_row": (
        13,
        NUMBERED + "m = Mul(r, three) i = Add(k, m) f = Flatten<axis=2>(x) y = Gather(f, i)}",
    ),
    "flat_gather_at_the_greatest": (13, NUMBERED + "j = ArgMax<axis=1>(x) " + CHOSEN),
    "flat_gather_at_the_top": (
        13,
        NUMBERED + "c = Constant<value_ints=[2]>() t, j = TopK(x, c) " + CHOSEN,
    ),
    "gather_from_own_row_in_int32": (
        13,
        "(float[N,3] x) => (float[] y) <int32 zero={0}, int32 one={1}, int64[1] last={-1}>"
        " {s = Shape(x) c = Cast<to=6>(s) n = Gather(c, zero) a = Range(zero, n, one)"
        " r = Unsqueeze(a, last) m = ArgMin<axis=1>(x) j = Cast<to=6>(m) t = Concat<axis=1>(r, j)"
        " i = Cast<to=7>(t) y = GatherND(x, i)}",
    ),
    "blocks_joined": (18, BLOCKS + "y = Identity(h)}"),
    "blocks_sliced": (18, BLOCKS + "a = Slice(h, zero, m) b = Slice(h, n, end) y = Sub(a, b)}"),
    "last_block": (18, BLOCKS + "a = Neg(n) b = Slice(h, a, end) y = Sub(b, x)}"),
    "blocks_split": (18, BLOCKS + "a, b, d = Split<num_outputs=3>(h) y = Sub(d, b)}"),
    "blocks_split_by_sizes": (18, BLOCKS + "l = Concat<axis=0>(n, m) a, y = Split(h, l)}"),
    "blocks_chunked": (
        18,
        BLOCKS + "l = Shape<end=1>(h) a = Add(l, two) d = Div(a, three) y = Slice(h, d, m)}",
    ),
    "as_strided": (13, NUMBERED + STRIDED.format(shift="one")),
    "one_hot": (
        11,
        "(int64[N,2] i) => (float[] y) <int64 d={2}, float[2] v={-1,3}>"
        " {y = OneHot<axis=1>(i, d, v)}",
    ),
    "reverse_sequence": (
        10,
        "(float[3,N,2] x, int64[N] n) => (float[] y) <int64 one={1}>"
        " {a = Abs(n) l = Add(a, one) y = ReverseSequence(x, l)}",
    ),
    "cumulative_sum": (14, X + "<int32 a={1}> {y = CumSum<exclusive=1, reverse=1>(x, a)}"),
    "shape_arithmetic": (
        13,
        X + "<int64[1] zero={0}, int64[1] three={3}, int64[1] rest={-1}>"
        " {s = Shape(x) n = Gather(s, zero) m = Mul(n, three) t = Concat<axis=0>(m, rest)"
        " lines = Reshape(x, t) p = Softmax(lines) y = Reshape(p, s)}",
    ),
    "shape_with_one_size_replaced": (
        13,
        X + "<int64[1] one={1}, float w={2}> {s = Shape(x) t = ScatterElements(s, one, one)"
        " e = Expand(w, t) y = Concat<axis=1>(x, e)}",
    ),
    "class_token": (
        15,
        X + "<float[1,1,4] w={1,2,3,4}, int64[2] ones={1,1}>"
        " {n = Shape<end=1>(x) s = Concat<axis=0>(n, ones) a = Expand(w, s) b = Tile(w, s)"
        " y = Concat<axis=1>(a, x, b)}",
    ),
    "constant_of_shape": (
        9,
        X + "{s = Shape(x) c = ConstantOfShape<value=float[1]{2}>(s) y = Div(x, c)}",
    ),
    "depth_to_space": (
        11,
        '(float[N,8,2,3] x) => (float[] y) {t = DepthToSpace<blocksize=2, mode="CRD">(x)'
        " y = SpaceToDepth<blocksize=2>(t)}",
    ),
    "gemm_scaled": (
        9,
        "(float[2,N] x) => (float[] y) <float[3,2] w={1,2,3,4,5,6}, float[1] c={2}>"
        " {y = Gemm<alpha=0.5, beta=-2.0, transA=1, transB=1>(x, w, c)}",
    ),
    "matmul_vectors": (
        9,
        X + "<float[3] v={1,2,3}, float[4] w={4,3,2,1}> {t = MatMul(v, x) y = MatMul(t, w)}",
    ),
    "einsum_attention": (
        12,
        "(float[N,2,3,4] q, float[N,5,1,4] k) => (float[] y)"
        ' {y = Einsum<equation="bhqd, bkhd -> bkqh">(q, k)}',
    ),
    "einsum_three": (
        12,
        "(float[N,3] a, float[N,3,4,2] w, float[N,4] c) => (float[] y)"
        ' {y = Einsum<equation="...i,...ijk,...j">(a, w, c)}',
    ),
    "einsum_diagonal": (
        12,
        '(float[N,3,2,3] x) => (float[] y) {y = Einsum<equation="biji->bj">(x)}',
    ),
    "spectrogram": (
        17,
        "(float[N,20] x) => (float[] y) <int64 step={3}, int64 n={8}>"
        " {w = HannWindow(n) y = STFT(x, step, w, n)}",
    ),
    "padded_transform": (17, "(float[N,5,3,2] x) => (float[] y) <int64 n={8}> {y = DFT(x, n)}"),
    "integer_matmul": (
        10,
        "(uint8[N,3] x) => (int32[] y)"
        " <uint8[3,2] w={1,200,3,4,255,6}, uint8 z={7}, uint8[2] v={1,9}>"
        " {y = MatMulInteger(x, w, z, v)}",
    ),
    "quantize_by_channel": (
        13,
        X + "<float[3] s={0.01,0.5,0.02}, int8[3] z={-100,0,3}>"
        " {q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)}",
    ),
    "large_integers": (
        13,
        "(int64[N,6] x) => (int64[] y) <int64 big={1152921504606846977}, int64 m={-1000003}>"
        " {t = Mul(x, big) y = Mod(t, m)}",
    ),
    "tile_rows": (13, X + "<int64[3] r={2,1,1}> {y = Tile(x, r)}"),
    "empty_tensors": (
        13,
        "(float[N,0] x, float[0,2] w) => (float[] y) {p = MatMul(x, w) y = Concat<axis=1>(x, p)}",
    ),
    "if_on_shape": (
        15,
        X + "<int64[1] four={4}> {w = Shape<start=2>(x) c = Equal(w, four)"
        " y = If<then_branch = a () => (float[] r) {r = Neg(x)},"
        " else_branch = b () => (float[] r) {r = Reshape(x, four)}>(c)}",
    ),
    "function": (
        17,
        X + "{t = local.leak<slope=0.5>(x) y = local.leak(t)}"
        ' <domain: "local", opset_import: ["": 17]> leak<slope>(a) => (b)'
        " {b = LeakyRelu<alpha: float = @slope>(a)}",
    ),
    "one_element_made_of_constants": (
        13,
        X + "{a = Constant<value_float=2.0>() b = Constant<value_floats=[3.0]>() c = Sub(a, b)"
        " y = Mul(x, c)}",
    ),
}

# These mix their rows or count them, so a request must stay whole.
BY_REQUESTS = {
    "first_rows": (9, X + "{y = Slice<starts=[0], ends=[2]>(x)}"),
    "first_million_rows": (9, X + "{y = Slice<starts=[0], ends=[2000000]>(x)}"),
    "last_row": (13, X + "<int64 i={-1}> {y = Gather(x, i)}"),
    "pad_rows": (10, X + '{y = Pad<pads=[1,0,0,0,0,0], mode="edge">(x)}'),
    "squeeze_all": (11, X + "{y = Squeeze(x)}"),
    "mean_of_rows": (11, X + "{m = ReduceMean<axes=[0]>(x) y = Sub(x, m)}"),
    "softmax_of_all": (11, X + "{y = Softmax<axis=0>(x)}"),
    "divide_by_size": (13, X + "{n = Size(x) f = Cast<to=1>(n) y = Div(x, f)}"),
    "size_of_more_rows": (
        13,
        "(float[N,3] x) => (float[] y) <float[1,3] w={1,2,3}>"
        " {c = Concat<axis=0>(x, w) n = Size(c) f = Cast<to=1>(n) y = Div(x, f)}",
    ),
    "size_of_paired_rows": (
        15,
        "(float[N,3] x) => (float[] y) {t = Transpose(x) p = MatMul(x, t) a = Size(p)"
        " n = Shape<end=1>(x) e = Equal(a, n) f = Cast<to=1>(e) y = Add(x, f)}",
    ),
    "size_of_longer_cache": (
        23,
        "(float[1,1,1,4] q, float[1,1,N,4] p) => (float[] y)"
        " {o, k, v = Attention(q, q, q,, p, p) n = Size(k) f = Cast<to=1>(n) y = Mul(p, f)}",
    ),
    "more_empty_rows": (
        13,
        "(float[N,0] x, float[1,0] w) => (float[] y) {y = Concat<axis=0>(x, w)}",
    ),
    "flat_gather_at_the_greatest_less_one": (
        13,
        NUMBERED + "g = ArgMax<axis=1>(x) j = Sub(g, one) " + CHOSEN,
    ),
    "flat_gather_at_the_greatest_across_rows": (
        13,
        NUMBERED + "j = ArgMax<axis=1>(x) " + CHOSEN.replace("three", "two"),
    ),
    "block_from_second_row": (18, BLOCKS + "y = Slice(h, one, m)}"),
    "blocks_halved": (18, BLOCKS + "y, a = Split<num_outputs=2>(h)}"),
    "chunk_of_a_block_and_a_half": (
        18,
        BLOCKS + "l = Shape<end=1>(h) a = Add(l, one) d = Div(a, two) y = Slice(h, zero, d)}",
    ),
    "block_of_repeated_rows": (
        18,
        BLOCKS + "r = Concat<axis=1>(x, s) l = Shape(j) p = Reshape(r, l) y = Slice(p, zero, n)}",
    ),
    "blocks_beside_repeated_rows": (
        18,
        BLOCKS + "r = Concat<axis=1>(x, s) l = Shape(j) p = Reshape(r, l) y = Add(p, j)}",
    ),
    "row_numbers": (13, NUMBERED + "f = Cast<to=1>(r) y = Add(x, f)}"),
    "gather_from_earlier_row": (
        13,
        NUMBERED + "j = Sub(two, k) " + TUPLES + "p = Sub(u, one) i = Concat<axis=-1>(p, v)"
        " y = GatherND(x, i)}",
    ),
    "flat_gather_across_rows": (
        13,
        NUMBERED + "m = Mul(r, two) i = Add(k, m) f = Flatten<axis=2>(x) y = Gather(f, i)}",
    ),
    "flat_gather_before_own_row": (
        13,
        NUMBERED + "m = Mul(r, three) j = Neg(k) i = Add(j, m) f = Flatten<axis=2>(x)"
        " y = Gather(f, i)}",
    ),
    "as_strided_before_own_row": (13, NUMBERED + STRIDED.format(shift="last")),
    "triangle": (14, "(float[N,4] x) => (float[] y) {y = Trilu<upper=0>(x)}"),
    "table_by_row": (
        15,
        "(float[N,1] x) => (float[] y) <float[6,1] w={1,2,3,4,5,6}, int64[1] s={0}>"
        " {n = Shape<end=1>(x) t = Slice(w, s, n) y = Add(x, t)}",
    ),
    "dynamic_quantize": (
        11,
        "(float[N,4] x) => (uint8[] y, float[] s, uint8[] z) {y, s, z = DynamicQuantizeLinear(x)}",
    ),
    "scatter_nd": (
        18,
        "(float[3,3,2] x, int64[N,2,2] i, float[N,2,2] u) => (float[] y)"
        ' {y = ScatterND<reduction="add">(x, i, u)}',
    ),
    "if_on_data": (
        13,
        X + "<float zero={0}> {s = ReduceSum<keepdims=0>(x) c = Less(s, zero)"
        " y = If<then_branch = a () => (float[] r) {r = Exp(x)},"
        " else_branch = b () => (float[] r) <float w={3}> {r = Mul(x, w)}>(c)}",
    ),
}

MODELS = {name: parse(*case) for name, case in (BY_ROWS | BY_REQUESTS).items()}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(MODELS, device=device)


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(daemon, name):
    expected = reference(MODELS[name])
    for rows in (2, 1, 5):
        inputs = random_inputs(MODELS[name], rows)
        assert_outputs_close(daemon.model(name).infer(inputs), expected(inputs), 1e-5)
    assert daemon.model_report(name)["batching"] == ("rows" if name in BY_ROWS else "requests")
