"""However an attention is transposed, a GPU's plan has it as one region, with the same answers."""

import re

import pytest

from harness import assert_outputs_close, normal, plan_steps, reference
from onnx_text import parse

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}

# q, k and v are [n, heads, depth, tokens], and qt, kt and vt have their last axes swapped.
FORMS = {
    "usual": "s = MatMul(qt, k)  w = Softmax(s)  y = MatMul(w, vt)",
    "values-first": "s = MatMul(qt, k)  w = Softmax(s)  wt = SWAP(w)  y = MatMul(v, wt)",
    "keys-first": "s = MatMul(kt, q)  w = Softmax<axis=2>(s)  wt = SWAP(w)  y = MatMul(wt, vt)",
    "both-first": "s = MatMul(kt, q)  w = Softmax<axis=2>(s)  y = MatMul(v, w)",
    "swapped-scores": "s = MatMul(kt, q)  st = SWAP(s)  w = Softmax(st)  y = MatMul(w, vt)",
    "einsum": 's = Einsum<equation="nhdk,nhdq->nqkh">(k, q)  w = Softmax<axis=2>(s) '
    'y = Einsum<equation="nhdk,nqkh->nqhd">(v, w)',
    "shifted-twice": "s = MatMul(qt, k)  m = ReduceMax(s, last)  z = Sub(s, m)  w = Softmax(z) "
    "y = MatMul(w, vt)",
    "nan-to-num": "s = MatMul(qt, k)  m = ReduceMax(q, second)  mt = SWAP(m)  h = Less(mt, most) "
    "z = Where(h, low, s)  p = Softmax(z)  a = IsNaN(p)  o = Where(a, zero, p)  i = IsInf(o) "
    "g = Greater(o, zero)  e = And(i, g)  w = Where(e, high, o)  y = MatMul(w, vt)",
}
LOOKALIKES = {
    "softmax-over-queries": "s = MatMul(qt, k)  w = Softmax<axis=2>(s)  y = MatMul(w, vt)",
    "values-first-over-queries": "s = MatMul(qt, k)  w = Softmax(s)  y = MatMul(v, w)",
    "shifted-by-columns": "s = MatMul(qt, k)  m = ReduceMax(s, second)  z = Sub(s, m) "
    "w = Softmax(z)  y = MatMul(w, vt)",
    "both-ways": "s = MatMul(qt, k)  a = Softmax(s)  b = Softmax<axis=2>(s)  c = MatMul(a, vt) "
    "d = MatMul(v, b)  dt = SWAP(d)  y = Add(c, dt)",
}


def build(nodes):
    text = (
        "(float[n, 2, 16, t] x) => (float[] y) <int64[1] last = {-1}, int64[1] second = {2}, "
        "float zero = {0}, float most = {0.9}, float low = {-inf}, float high = {3e38}> "
        "{ q = Tanh(x)  k = Sin(x)  v = Cos(x)  qt = SWAP(q)  kt = SWAP(k)  vt = SWAP(v) "
        f"{nodes} }}"
    )
    return parse(18, text.replace("SWAP", "Transpose<perm=[0, 1, 3, 2]>"))


@pytest.mark.parametrize("name", FORMS)
def test_it_is_one_region(name):
    steps = plan_steps(build(FORMS[name]), {"x": normal(0, 1, 2, 16, 70)}, "fp16")
    assert re.findall(r"^\d+: (attention|matmul)", steps, re.MULTILINE) == ["attention"], steps


@pytest.fixture(scope="module", params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision):
    return start_module_daemon(device=target, precision=precision, env={"GPUD_POISON_PADDING": "1"})


@pytest.mark.parametrize("name", FORMS | LOOKALIKES)
def test_exact_and_padded_plans_are_right(daemon, precision, name):
    net = build((FORMS | LOOKALIKES)[name])
    daemon.client.load(name, net, persist=False)
    for tokens in (16, 70, 67, 1):
        call = {"x": normal(tokens, 2, 2, 16, tokens)}
        answer = daemon.model(name).infer(call)
        assert_outputs_close(answer, reference(net)(call), TOLERANCES[precision])
    assert daemon.model_report(name)["padding_bytes"] > 0
