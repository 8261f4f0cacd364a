"""x[mask] = f(y[mask]) keeps its rows independent, and its lookalikes keep their answers."""

import numpy as np
import pytest

from harness import assert_outputs_close, normal, reference
from onnx_text import parse

# `each` masks elements, and `rows` masks rows. `ei` and `ri` list their indices.
START = (
    "(float[n, t, 4] x, float[n, t, 4] z) => (float[n, t, 4] y) <float half = {0.5}, "
    "float[4] gains = {1, 2, 3, 4}, int64[1] zero = {0}, int64[1] one = {1}, "
    "int64[1] last = {-1}, int64[1] end = {-9999}, int64[2] inner = {1, 2}> { "
    "each = Less(x, half)  e = NonZero(each)  ei = Transpose(e) "
    "mean = ReduceMean<keepdims=0>(z, inner)  limit = Neg(mean)  rows = Less(limit, mean) "
    "r = NonZero(rows)  ri = Transpose<perm=[1, 0]>(r) "
    "column = Unsqueeze(rows, inner)  shape = Shape(x)  spread = Expand(column, shape) "
    "s = NonZero(spread)  si = Transpose(s) "
)
ADDED = "g = GatherND(x, ei)  u = Add(g, half) "
IN_LOOP = (
    "turns = Constant<value_int=3>()  y = Loop<body = b (int64 i, bool on, float[] h) => "
    "(bool more, float[] next) {{ more = Identity(on)  m = Less(h, half)  o = NonZero(m) "
    "j = Transpose(o)  g = GatherND(h, j)  u = Add(g, half)  next = ScatterND{}(h, j, u) }}>"
    '(turns, "", x)'
)

UPDATES = {
    "elements": ADDED + "y = ScatterND(x, ei, u)",
    "not-finite-elsewhere": "g = GatherND(x, ei)  d = Sub(half, g)  u = Sqrt(d) "
    "y = ScatterND(z, ei, u)",
    "older-exporter": ADDED + "f = Reshape(u, last)  k = Shape<end=1>(ei)  v = Slice(f, zero, k) "
    "y = ScatterND(x, ei, v)",
    "default-exporter": ADDED + "f = Reshape(each, last)  c = Cast<to=7>(f)  k = ReduceSum(c) "
    "v = Expand(u, k)  w = Reshape(v, last)  y = ScatterND(x, ei, w)",
    "rows": "a = GatherND(x, ri)  b = GatherND(z, ri)  c = Mul(a, gains)  u = Max(b, c) "
    "y = ScatterND(x, ri, u)",
    "rows-as-elements": "l = Squeeze(ri, one)  m = Max(l)  k = Shape(m)  v = Expand(l, k) "
    "i = Unsqueeze(v, last)  g = GatherND(z, i)  u = Reshape(g, last)  y = ScatterND(x, si, u)",
    "in-a-loop": IN_LOOP.format(""),
    "twice": ADDED + "w = ScatterND(x, ei, u)  h = GatherND(w, ri)  v = Tanh(h) "
    "y = ScatterND(w, ri, v)",
}
LOOKALIKES = {
    "adds": ADDED + 'y = ScatterND<reduction="add">(x, ei, u)',
    "adds-in-a-loop": IN_LOOP.format('<reduction="add">'),
    "reversed": ADDED + "v = Slice(u, last, end, zero, last)  y = ScatterND(x, ei, v)",
    "another-mask": "p = Transpose<perm=[0, 2, 1]>(each)  q = Reshape(p, shape)  o = NonZero(q) "
    "oi = Transpose(o)  g = GatherND(x, oi)  y = ScatterND(x, ei, g)",
    "a-larger-source": "w = Concat<axis=1>(z, x)  g = GatherND(w, ei)  y = ScatterND(x, ei, g)",
    "a-larger-target": "w = Concat<axis=1>(z, x)  g = GatherND(x, ei)  v = ScatterND(w, ei, g) "
    "k = Shape<start=1, end=2>(x)  y = Slice(v, zero, k, one)",
    "uses-the-count": ADDED + "k = Shape(g)  c = Cast<to=1>(k)  v = Mul(u, c) "
    "y = ScatterND(x, ei, v)",
    "shares-the-selection": ADDED + "t = ReduceSum(g)  w = ScatterND(x, ei, u)  y = Add(w, t)",
    "uses-the-positions": ADDED + "p = Gather(e, one)  q = Squeeze(p, zero)  c = Cast<to=1>(q) "
    "v = Add(u, c)  y = ScatterND(x, ei, v)",
}
MODELS = {name: parse(18, f"{START} {nodes} }}") for name, nodes in (UPDATES | LOOKALIKES).items()}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target):
    return start_module_daemon(MODELS, device=target, env={"GPUD_POISON_PADDING": "1"})


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_what_onnx_runtime_gives(daemon, name):
    for rows, length, offset in [(5, 9, 0), (3, 11, 0), (1, 10, 0), (3, 11, 9), (3, 11, -9)]:
        call = {"x": normal(1, rows, length, 4), "z": normal(2, rows, length, 4)}
        call = {key: value + np.float32(offset) for key, value in call.items()}
        assert_outputs_close(daemon.model(name).infer(call), reference(MODELS[name])(call))
    report = daemon.model_report(name)
    assert (report["batching"] == "rows") == (report["padding_bytes"] > 0) == (name in UPDATES)
