"""A Loop whose turns each reduce their own segment runs them all at once, as in EmbeddingBag."""

import numpy as np
import pytest

from harness import assert_outputs_close, normal, plan_steps, reference, refusal
from onnx_text import parse

START = (
    "(float[9, 12] table, int64[k] ids, float[k] gains, int64[n] given) => (float[] y) "
    "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {999999}, "
    "int64 none = {0}, int64 single = {1}, int64 four = {4}, bool yes = {1}, "
    "float[1, 12] nothing = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}> { "
    "total = Shape(ids)  size = Size(ids)  all = Gather(table, ids) "
)
OFFSETS = {
    "given": "offsets = Concat<axis=0>(given, total) ",
    "with-the-last": "offsets = Identity(given) ",
    "even": "r = Range(none, size, four)  offsets = Concat<axis=0>(r, total) ",
}
COUNT = "ends = Slice(offsets, one, end)  bags = Size(ends) "


def stacked(nodes, edges="ends"):
    """The older exporter's form. The nodes make `out` of the edges `a` and `b`."""
    return (
        "y = Loop<body = g (int64 i, bool on) => (bool more, float[] out) { more = Identity(yes) "
        f"s = Gather(offsets, i)  e = Gather({edges}, i)  a = Unsqueeze(s, zero) "
        f"b = Unsqueeze(e, zero)  {nodes} }}>(bags, yes) }}"
    )


def listed(nodes):
    """The default exporter's form. The nodes make `full`, for a segment that is not empty."""
    return (
        "empty = SequenceEmpty()  starts = Less(none, bags)  last = Sub(bags, single) "
        "turns, list = Loop<body = g (int64 unused, bool on, int64 i, seq(float[]) before) => "
        "(bool more, int64 next, seq(float[]) after) { "
        "j = Reshape(i, one)  l = Add(j, one)  m = Add(j, two)  a = Slice(offsets, j, l) "
        "b = Slice(offsets, l, m)  same = Equal(a, b) "
        "out = If<then_branch = t () => (float[] z) { z = Identity(nothing) }, "
        f"else_branch = e () => (float[] full) {{ {nodes} }}>(same) "
        "after = SequenceInsert(before, out)  next = Add(i, single)  more = Less(next, bags) }>"
        '("", starts, none, empty)  y = ConcatFromSequence<axis=0>(list) }'
    )


ROWS = "part = Slice(ids, a, b)  rows = Gather(table, part) "
IF_LAST = (
    "is_last = Equal(i, last)  rows = If<then_branch = t () => (float[] p) "
    "{ p = Slice(all, a, total) }, else_branch = e () => (float[] q) { q = Slice(all, a, b) }>"
    "(is_last)  full = ReduceMax(rows, zero)"
)
BAGS = {
    "sum": stacked(ROWS + "out = ReduceSum<keepdims=0>(rows, zero)"),
    "mean": stacked(ROWS + "out = ReduceMean(rows, zero)"),
    "weighted": stacked(
        ROWS + "w = Slice(gains, a, b)  c = Unsqueeze(w, one)  p = Mul(rows, c) "
        "out = ReduceSum<keepdims=0>(p, zero)"
    ),
    "listed-minimum": listed("rows = Slice(all, a, b)  full = ReduceMin(rows, zero)"),
    "listed-mean": listed(
        "rows = Slice(all, a, b)  s = ReduceSum(rows, zero)  d = Sub(b, a)  f = Cast<to=1>(d) "
        "full = Div(s, f)"
    ),
    "to-the-end-at-last": listed(IF_LAST),
}
LOOKALIKES = {
    "to-the-end": stacked("rows = Slice(all, a, total)  out = ReduceSum(rows, zero)"),
    "overlapping": "later = Add(ends, two) "
    + stacked("rows = Slice(all, a, b)  out = ReduceSum(rows, zero)", "later"),
    "every-other": stacked("rows = Slice(all, a, b, zero, two)  out = ReduceSum(rows, zero)"),
    "centred": stacked(
        ROWS + "m = ReduceMean(rows, zero)  d = Sub(rows, m)  p = Mul(d, d) "
        "out = ReduceSum(p, zero)"
    ),
    "columns": stacked("c = Slice(table, a, b, one)  out = ReduceSum(c, one)"),
}
MODELS = {
    f"{name}.{kind}": parse(18, START + offsets + COUNT + loop)
    for name, loop in (BAGS | LOOKALIKES).items()
    for kind, offsets in OFFSETS.items()
    if name in BAGS or kind == "given"
}
ENDS_AT_LAST = "to-the-end-at-last.with-the-last"


def call(size, given):
    ids = np.random.default_rng(size).integers(-9, 9, size)
    return {
        "table": normal(1, 9, 12),
        "ids": ids,
        "gains": normal(2, size),
        "given": np.array(given),
    }


CALLS = [
    call(12, [0, 3, 3, 7]),
    call(20, [2, 5, 6, 6, 18]),
    call(19, [0, 1, -9, 17]),
    call(4, [0, 4]),
    call(9, [1, 2, 2, 9]),
    call(600, np.arange(0, 580, 7)),
]


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target):
    return start_module_daemon(MODELS, device=target, env={"GPUD_POISON_PADDING": "1"})


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_has_no_loop_and_even_segments_need_no_scatter(name):
    steps = plan_steps(MODELS[name], CALLS[0], "fp32")
    assert (": loop" in steps) == (name.split(".")[0] in LOOKALIKES), steps
    assert not (name.endswith("even") and "scatter" in steps), steps


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_what_onnx_runtime_gives(daemon, name):
    model = daemon.model(name)
    for inputs in CALLS:
        if name == ENDS_AT_LAST and inputs["given"][-1] != len(inputs["ids"]):
            assert "the last offset must be" in str(refusal(model.infer, inputs))
        else:
            assert_outputs_close(model.infer(inputs), reference(MODELS[name])(inputs))


def test_an_index_fails_the_call_only_within_a_segment(daemon):
    name = "sum.with-the-last"
    model, inputs = daemon.model(name), call(12, [2, 5, 10])
    expected = reference(MODELS[name])(inputs)
    inputs["ids"][[1, 10]] = 99
    assert_outputs_close(model.infer(inputs), expected)
    inputs["ids"][9] = 99
    assert "out of range" in str(refusal(model.infer, inputs))


def test_offsets_that_decrease_are_refused(daemon):
    error = refusal(daemon.model("sum.given").infer, call(12, [0, 7, 3]))
    assert "offsets of its segments must not decrease" in str(error)
