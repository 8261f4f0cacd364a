"""A size that is made from the number of rows is never mistaken for a constant.

The proof that rows are independent never meets a tensor of which only the shape is used. So each
case makes a tensor `t`, whose size depends on the rows, and the model adds its shape to `x`.
"""

import numpy as np
import pytest

from harness import GpudError, assert_outputs_close, reference
from onnx_text import parse, random_inputs

MODEL = """(float[N,4] x) => (float[] y)
<int64[1] zero={0}, int64[1] one={1}, int64[1] two={2}, int64[1] five={5}, int64[1] last={-1},
 int64[1] far={2000000}, int64 start={0}, int64 step={2}, int64[4] before={1,0,0,0},
 int64[2] pairs={-1,2}, int64[2] three={3,4}, float[2] wider={1.5,1}, float[2] hot={0,1},
 float[1,4,1] w={1,2,3,4}, float[4,1,1] v={1,2,3,4}>
{
    s = Shape(x)  n = Slice(s, zero, one)  rows = Squeeze(n)
    xt = Transpose(x)  line = Unsqueeze(xt, zero)  signal = Unsqueeze(xt, two)
    CASE
    sizes = Shape(t)  floats = Cast<to=1>(sizes)  sum = ReduceSum(floats)  y = Add(x, sum)
}"""

TENSORS = {
    "all_but_one": "t = Slice(x, one, far, zero)",
    "first_five": "t = Slice(x, zero, five, zero)",
    "up_to_far": "t = Slice(x, zero, far, zero)",
    "last_row": "t = Slice(x, last, far, zero)",
    "every_other": "t = Slice(x, zero, far, zero, two)",
    "n_columns": "t = Slice(x, zero, n, one)",
    "half": "u, t = Split<num_outputs=2>(x)",
    "squeezed": "t = Squeeze(x)",
    "tiled_n_times": "r = Concat<axis=0>(n, one)  t = Tile(x, r)",
    "padded": "t = Pad(x, before)",
    "padded_by_n": "p = Concat<axis=0>(zero, n, zero, zero)  t = Pad(x, p)",
    "resized": "t = Resize(x,, wider)",
    "cropped": "t = CenterCropPad(x, three)",
    "pairs": "t = Reshape(x, pairs)",
    "range": "t = Range(start, rows, step)",
    "pooled": "t = MaxPool<kernel_shape=[1], strides=[2]>(line)",
    "convolved": "t = Conv<pads=[2,2]>(line, w)",
    "spread": "t = ConvTranspose<strides=[2]>(line, v)",
    "spectrum": "t = DFT<onesided=1>(signal)",
    "top_n": "t, i = TopK<axis=0>(x, n)",
    "one_hot": "t = OneHot(one, n, hot)",
    "all_pairs": "p = MatMul(x, xt)  t = Reshape(p, last)",
}
SIZES = ["Add(n, one)", "Div(n, two)", "Div(five, n)", "Mul(n, n)", "Pow(n, two)", "Mod(n, two)"]
SIZES += ["Min(n, five)", "Max(n, five)", "BitwiseAnd(n, five)", "ReduceSum(s)", "ArgMax(s)"]
CASES = TENSORS | {size: f"e = {size}  t = ConstantOfShape(e)" for size in SIZES}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon()


@pytest.mark.parametrize("name", CASES)
def test_a_size_follows_the_rows(daemon, name):
    model = parse(19, MODEL.replace("CASE", CASES[name]))
    daemon.client.load("net", model)
    expected, sizes = reference(model), set()
    for rows in (2, 3, 4, 7) if name == "half" else (1, 2, 3, 4, 7):
        inputs = random_inputs(model, rows)
        outputs = daemon.model("net").infer(inputs)
        assert_outputs_close(outputs, expected(inputs))
        sizes.add(np.rint(outputs["y"] - inputs["x"]).max())
    assert len(sizes) > 1 or name in ("last_row", "cropped")


# name: (graph, the rows that it takes)
PICKY = {
    "reshaped": ("(float[N,2,3] x) => (float[] y) <int64[2] s={26,9}> {y = Reshape(x, s)}", 39),
    "top_300": ("(float[N] x) => (float[] y) <int64[1] k={300}> {y, i = TopK(x, k)}", 350),
    "waveform": (
        "(float[N] x) => (float[] y) <int64[2] a={0,1}>"
        " {u = Unsqueeze(x, a) y = MaxPool<kernel_shape=[400], strides=[160]>(u)}",
        16000,
    ),
    "steps_after_the_first": (
        "(float[N,1,1] x) => (float[] y) <int64[1] a={1}, int64[1] z={99}, float[1,1,1] w={0.5}>"
        " {u = Slice(x, a, z) y = RNN<hidden_size=1>(u, w, w)}",
        5,
    ),
    "constant_indices": (
        "(float[N,2] x) => (float[] y) <int64[2] i={3,0}, int64[4] p={0,1,0,1}>"
        ' {s = Softmax<axis=0>(x) g = Gather(s, i) y = Pad<mode="edge">(g, p)}',
        5,
    ),
}


@pytest.mark.parametrize("name", PICKY)
def test_a_model_that_takes_only_some_rows_is_valid(daemon, name):
    model = parse(19, PICKY[name][0])
    daemon.client.load(name, model)
    inputs = random_inputs(model, PICKY[name][1])
    assert_outputs_close(daemon.model(name).infer(inputs), reference(model)(inputs))


@pytest.mark.parametrize(
    "graph",
    [
        "(float[N,3] x) => (float[] y) <float[2,1] w={1,2}> {y = MatMul(x, w)}",
        "(float[N,T] x) => (float[] y) <int64 i={1}> {y = Add(x, i)}",
        "(float[N,1,1,1,1,1] x) => (float[] y) {y = MaxPool<kernel_shape=[1,1,1,1]>(x)}",
        '(float[N] x, int64[1] s) => (float[] y) {e = Expand(x, s) y = Pad<mode="odd">(e, s)}',
    ],
)
def test_a_model_whose_every_call_would_fail_does_not_load(daemon, graph):
    with pytest.raises(GpudError, match="node 'y'"):
        daemon.client.load("broken", parse(19, graph))
