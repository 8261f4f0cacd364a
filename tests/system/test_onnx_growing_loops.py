"""Loops that end by data, and carry values whose shapes change from turn to turn."""

import numpy as np
import pytest

from harness import GpudError, assert_outputs_close, reference
from onnx_text import parse

TABLE = 20
CONSTANTS = (
    "<int64 back={-1}, int64[1] k0={0}, int64[1] k1={1},"
    " int64[1] last={-1}, int64[1] end={9999}, int64[1] window={-6}, float zero={0}, float one={1},"
    " bool go={1}, float[0,2] no_rows={},"
    f" float[{TABLE},1] table={{{','.join(map(str, range(TABLE)))}}}>"
)


def loop(carried, body, starts, results="y", kept=""):
    """`carried` are the types of a, b, ..., whose next values are A, B, ... It makes `turns` turns,
    which only data can tell. Within it, `t` is the turn's number and `row` a [1, 2] made from it.
    """
    inputs = ", ".join(f"{kind} {name}" for kind, name in zip(carried, "abc", strict=False))
    outputs = ", ".join(f"{kind} {name}" for kind, name in zip(carried, "ABC", strict=False))
    return (
        f"any = Less(zero, turns) {results} = Loop<body = g (int64 i, bool on, {inputs}) =>"
        f" (bool more, {outputs}{kept}) {{t = Cast<to=1>(i) u = Add(t, one) more = Less(u, turns)"
        f' head = Slice(x, k0, k1) row = Add(head, t) {body}}}>("", any, {starts}) '
    )


TENSOR, LIST = "float[]", "seq(float)"
GROW = "m = ReduceMean(a, k0) n = Add(m, row) A = Concat<axis=0>(a, n) "
SELECTED = "f = Gather<axis=1>(x, back) pos = Greater(f, zero) v = Compress<axis=0>(x, pos) "
SOMETIMES = (
    "s = Sin(t) c = Greater(s, zero) A = If<then_branch = p () => ({0} r) {{r = {1}}},"
    " else_branch = q () => ({0} r) {{r = Identity(a)}}>(c)"
)
SERVED = {
    "reads_what_it_has_made": loop([TENSOR], GROW, "x"),
    "starts_empty": loop(
        [TENSOR],
        "s = ReduceSum(a, k0) m = Div(s, u) n = Add(m, row) A = Concat<axis=0>(a, n)",
        "no_rows",
    ),
    "empty_and_not_an_output": loop(
        [TENSOR] * 2,
        "A = Concat<axis=0>(a, row) m = ReduceMean(A, k0) B = Add(b, m)",
        "no_rows, x",
        "cache, y",
    ),
    "two_of_one_length": "v = Slice(x, k1, end) "
    + loop(
        [TENSOR] * 2,
        "B = Concat<axis=0>(b, row) p = Mul(a, B) m = ReduceMax(p, k0) n = Div(m, u)"
        " A = Concat<axis=0>(a, n)",
        "x, v",
        "y, other",
    ),
    "window_beside_a_history": loop(
        [TENSOR] * 2,
        "j = Concat<axis=0>(b, row) B = Slice(j, window, end) m = ReduceMean(B, k0)"
        " A = Concat<axis=0>(a, m)",
        "x, x",
        "y, other",
    ),
    "stacks_too": loop([TENSOR], GROW + "o = Identity(n)", "x", "other, y", ", float[1,2] o"),
    "appends_sometimes": loop([TENSOR], SOMETIMES.format(TENSOR, "Concat<axis=0>(a, row)"), "x"),
    "shrinks": loop([TENSOR], "s = Slice(a, k1, end) A = Add(s, t)", "x"),
    "after_a_count": SELECTED + loop([TENSOR], GROW, "v"),
    "swapped_after_a_count": SELECTED
    + loop([TENSOR] * 2, "A = Concat<axis=0>(b, row) B = Concat<axis=0>(a, row)", "v, x", "d, e")
    + "y = Concat<axis=0>(d, e)",
    "list_with_a_start": "l = SequenceConstruct(x) "
    + loop([LIST], "p = SequenceAt(a, back) n = Sin(p) A = SequenceInsert(a, n)", "l", "all")
    + "y = ConcatFromSequence<axis=0, new_axis=1>(all)",
    "list_appended_sometimes": "l = SequenceConstruct(x) "
    + loop([LIST], "n = Add(x, t) " + SOMETIMES.format(LIST, "SequenceInsert(a, n)"), "l", "all")
    + "y = ConcatFromSequence<axis=1>(all)",
    "ragged_list": "l = SequenceEmpty() "
    + loop(
        [LIST],
        "p = Add(x, t) s = Sin(p) f = Reshape(s, last) c = Greater(f, zero) v = Compress(f, c)"
        " A = SequenceInsert(a, v)",
        "l",
        "all",
    )
    + "y = ConcatFromSequence<axis=0>(all)",
}
GRAPHS = SERVED | {
    "positions": loop(
        [TENSOR],
        "l = Shape<end=1>(a) p = Slice(table, k0, l) e = Add(a, p) m = ReduceMean(e, k0)"
        " A = Concat<axis=0>(a, m)",
        "x",
    )
}


def model(name):
    return parse(18, f"(float[3,2] x, float turns) => (float[] y) {CONSTANTS} {{{GRAPHS[name]}}}")


def call(turns):
    x = np.random.default_rng(turns).normal(size=(3, 2)).astype(np.float32)
    return {"x": x, "turns": np.array(turns, np.float32)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target):
    return start_module_daemon({name: model(name) for name in GRAPHS}, device=target)


@pytest.mark.parametrize("name", SERVED)
def test_any_number_of_turns_gives_what_onnx_runtime_gives(daemon, name):
    served, expected = daemon.model(name), reference(model(name))
    fewest = 1 if name == "ragged_list" else 0  # An empty sequence cannot be concatenated.
    for turns in [*range(fewest, 12), 63, 64, 65, 66, 150]:
        assert_outputs_close(served.infer(call(turns)), expected(call(turns)))


def test_calls_of_different_turns_share_a_batch(daemon):
    calls = [call(turns) for turns in (0, 9, 1, 30, 2)]
    expected = reference(model("two_of_one_length"))
    for inputs, answer in zip(
        calls, daemon.infer_together("two_of_one_length", calls), strict=True
    ):
        assert_outputs_close(answer, expected(inputs))


def test_a_loop_may_use_all_of_a_table_of_positions_and_no_more(daemon):
    served, most = daemon.model("positions"), TABLE - 2
    for turns in (1, most):
        assert_outputs_close(served.infer(call(turns)), reference(model("positions"))(call(turns)))
    with pytest.raises(GpudError, match="too large for the plan"):
        served.infer(call(most + 1))
