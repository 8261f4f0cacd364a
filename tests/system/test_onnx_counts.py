"""What follows a size from data is right for every such size, the smallest ones too."""

import numpy as np
import pytest

from harness import GpudError, assert_outputs_close, reference
from onnx_text import parse

LENGTH = 80
LONG = 5000
ONE_AMONG_MANY = ["branch_on_one_count", "branch_on_a_remainder"]
CONSTANTS = (
    "<float zero={0}, int64[2] lead={0,1}, float[3] double={1,1,2}, int64[1] last={-1},"
    " int64[1] end={99}, int64[1] start={-99}, int64[1] back={-2}, int64[1] near={-11},"
    " int64[1] k301={301}, int64[2] column={-1,1}, int64[2] pair={1,2}, "
    + ", ".join(f"int64[1] k{i}={{{i}}}" for i in range(9))
    + ">"
)
EITHER = (
    "y = If<then_branch = t () => (float[] r) {{{}}}, else_branch = e () => (float[] r) {{{}}}>"
)
SIN_OR_NEG = EITHER.format("r = Sin(x)", "r = Neg(x)") + "(c)"
AGAIN = "five = Cast<to=1>(k5) q = Greater(x, five) w = Compress(x, q) "


def assignment(step):
    """PyTorch's t[mask] = sin(t[mask]), for the rows whose x is over `step`."""
    return (
        "b# = Cast<to=1>(k#) p# = Greater(x, b#) r# = Compress<axis=0>(t#, p#) h# = Sin(r#)"
        " u# = Reshape(p#, column) q# = Tile(u#, pair) i# = NonZero(q#) j# = Transpose(i#)"
        " s# = Shape(j#) m# = Gather(s#, k0) f# = Reshape(h#, last) g# = Slice(f#, k0, m#)"
        f" t{step + 1} = ScatterND(t#, j#, g#) "
    ).replace("#", str(step))


# `v` has the positive elements of `x`, and `n` is their number.
SERVED = {
    "first": "y = Slice(v, k0, k1)",
    "first_two": "y = Slice(v, k0, k2)",
    "last": "y = Slice(v, last, end)",
    "middle": "y = Slice(v, k1, k3)",
    "every_eighth": "y = Slice(v, k0, end, k0, k8)",
    "last_reversed": "w = Slice(v, k3, end) y = Slice(w, last, start, k0, last)",
    "length_of_the_tail": "w = Slice(v, k1, end) s = Shape(w) y = Cast<to=1>(s)",
    "rest_of_the_input": "y = Slice(x, n, end)",
    "rest_of_a_range": "a = Squeeze(n) b = Squeeze(end) c = Squeeze(k1) r = Range(a, b, c)"
    " y = Cast<to=1>(r)",
    "zeros_before": "d = Sub(end, n) z = ConstantOfShape(d) y = Concat<axis=0>(z, v)",
    "zeros_after": "d = Sub(end, n) z = ConstantOfShape(d) y = Concat<axis=0>(v, z)",
    "padded_to_two": "d = Sub(k2, n) s = Concat<axis=0>(k0, d) y = Pad(v, s)",
    "cut_and_padded": "w = Slice(v, k0, last) s = Shape(w) d = Sub(k1, s)"
    " e = Concat<axis=0>(k0, d) y = Pad(w, e)",
    "padded_in_front": "d = Sub(k1, n) s = Concat<axis=0>(d, k0) y = Pad(v, s)",
    "at_least_one": "m = Max(n, k1) y = ConstantOfShape(m)",
    "at_least_one_pair": "u = Unsqueeze(v, k1) w = Mul(u, v) f = Reshape(w, last) s = Shape(f)"
    " m = Max(s, k1) y = ConstantOfShape(m)",
    "whether_any": "g = Greater(n, k0) f = Cast<to=1>(g) y = Unique(f)",
    "best_two": "k = Min(n, k2) y, i = TopK(v, k)",
    "doubled_and_cut": 'u = Unsqueeze(v, lead) r = Resize(u, "", double) f = Reshape(r, last)'
    " y = Slice(f, k0, k5)",
    "selected_again": "s = Sin(v) q = Greater(s, zero) w = Compress(v, q) y = Slice(w, k1, k3)",
    "stand_in_for_nothing": "c = Equal(n, k0) "
    + EITHER.format("r = Slice(x, k0, k1)", "r = Neg(v)")
    + "(c)",
    "branch_on_many": "c = Greater(n, k5) " + EITHER.format("r = Sin(v)", "r = Neg(v)") + "(c)",
    "cut_if_many": "c = Greater(n, k5) "
    + EITHER.format("r = Slice(v, k0, k5)", "r = Neg(v)")
    + "(c)",
    "a_turn_for_each": "s = Squeeze(n) go = Equal(s, s) y = Loop<body = g (int64 i, bool on,"
    " float[] h) => (bool more, float[] r) {more = Identity(on) e = Gather(v, i) r = Add(h, e)}>"
    "(s, go, x)",
    "branch_on_the_greatest": "m = ReduceMax(v) c = Greater(m, double) d = Gather(c, k2) "
    + EITHER.format("r = Sin(x)", "r = Neg(x)")
    + "(d)",
    "backwards_from_the_front": "w = Slice(v, k5, end) y = Slice(w, k0, near, k0, back)",
    "padded_to_a_multiple": "m = Neg(n) d = Mod(m, k8) s = Concat<axis=0>(k0, d) y = Pad(v, s)",
    "pooled_by_twenty": "w = Concat<axis=0>(v, double) u = Unsqueeze(w, lead)"
    " c = Concat<axis=1>(u, u) y = MaxPool<kernel_shape=[20], strides=[20], pads=[19,0]>(c)",
    "size_of_each_group": "r = Round(v) u, i, b, c = Unique(r) s = Gather(c, b) y = Cast<to=1>(s)",
    "suppressed_in_each_class": "u = Reshape(v, column) t = Tile(u, pair) s = Sin(t)"
    " c = Concat<axis=1>(s, t) b = Unsqueeze(c, k0) d = Transpose<perm=[0,2,1]>(b)"
    " e = Cast<to=1>(k1) k = NonMaxSuppression(b, d, k3, e) y = Cast<to=1>(k)",
    "split_at_the_count": "l = Shape(x) d = Sub(l, n) s = Concat<axis=0>(n, d) a, y = Split(x, s)",
    "split_at_a_sum": "f = Cast<to=7>(p) m = ReduceSum(f) l = Shape(x) d = Sub(l, m)"
    " s = Concat<axis=0>(m, d) q = SplitToSequence(x, s) a = SequenceAt(q, k0)"
    " b = SequenceAt(q, k1) w = Mul(a, v) y = Concat<axis=0>(b, w)",
    "rows_assigned": "u = Reshape(x, column) t = Tile(u, pair) r = Compress<axis=0>(t, p)"
    " q = Greater(t, zero) i = NonZero(q) j = Transpose(i) m = Shape<end=1>(j)"
    " f = Reshape(r, last) g = Slice(f, k0, m) h = Sin(g) y = ScatterND(t, j, h)",
    "rows_assigned_often": "u = Reshape(x, column) t0 = Tile(u, pair) "
    + "".join(map(assignment, range(6)))
    + "y = Identity(t6)",
    "first_of_two_lists": AGAIN + "j = Concat<axis=0>(v, w) y = Slice(j, k0, k3)",
    "branch_on_two_lists": AGAIN
    + "j = Concat<axis=0>(v, w) m = Shape(j) c = Equal(m, k0) "
    + SIN_OR_NEG,
    "selected_by_an_equal_mask": "m = Neg(x) q = Less(m, zero) w = Compress(m, q) y = Mul(v, w)",
}

# name: (graph, the counts at which it is valid)
FITTED = {
    "reshaped": ("s = Concat<axis=0>(k2, k3) y = Reshape(v, s)", [6]),
    "in_three_rows": ("s = Concat<axis=0>(k3, last) y = Reshape(v, s)", range(0, LENGTH, 3)),
    "in_pairs": ("s = Concat<axis=0>(last, k2) w = Reshape(v, s) y = Softmax(w)", range(0, 81, 2)),
    "two_lists_in_pairs": (
        "s = Concat<axis=0>(last, k2) q = Not(p) w = Compress(x, q) a = Reshape(v, s)"
        " b = Reshape(w, s) y = Concat<axis=0>(b, a)",
        range(0, 81, 2),
    ),
    "expanded": ("u = Reshape(v, column) s = Concat<axis=0>(k3, k2) y = Expand(u, s)", [3]),
    "only_measured": ("a = Add(v, double) s = Size(a) f = Cast<to=1>(s) y = Add(x, f)", [3]),
    "multiplied": ("y = MatMul(v, double)", [3]),
    "multiplied_in_batches": (
        "a = Concat<axis=0>(last, k1, k1) u = Reshape(v, a) w = Reshape(double, a)"
        " y = MatMul(u, w)",
        [3],
    ),
    "stacked_with_one": (
        "u = Reshape(v, column) f = Slice(x, k0, k1) w = Reshape(f, column)"
        " y = Concat<axis=1>(u, w)",
        [1],
    ),
    "an_index_for_each_row": (
        "u = Reshape(v, column) i = Cast<to=7>(u) s = Concat<axis=0>(k2, last) t = Reshape(x, s)"
        " y = GatherElements<axis=1>(t, i)",
        [2],
    ),
}
GRAPHS = SERVED | {name: nodes for name, (nodes, _) in FITTED.items()}
GRAPHS |= {
    "sixth": "y = Gather(v, k5)",
    "branch_on_one_count": "c = Equal(n, k301) " + SIN_OR_NEG,
    "branch_on_a_remainder": "m = Mod(n, end) c = Equal(m, k3) " + SIN_OR_NEG,
    "added_to_three": "y = Add(v, double)",
    "odd_branch": "c = Greater(n, k0) w = If<then_branch = t () => (float[] r)"
    " {m = Neg(x) r = Unsqueeze(m, k0)}, else_branch = e () => (float[] r) {r = Sin(x)}>(c)"
    " y = Concat<axis=0>(w, x)",
    "padded_by_a_remainder": "u = Unsqueeze(v, lead) y = AveragePool<kernel_shape=[3], strides=[3],"
    ' auto_pad="SAME_LOWER">(u)',
}


def model(name):
    length = LONG if name in ONE_AMONG_MANY else LENGTH
    nodes = "p = Greater(x, zero) v = Compress(x, p) n = Shape(v) " + GRAPHS[name]
    return parse(18, f"(float[{length}] x) => (float[] y) {CONSTANTS} {{{nodes}}}")


def with_positives(count, length=LENGTH):
    random = np.random.default_rng(count)
    signs = np.where(random.permutation(length) < count, 1, -1)
    return {"x": (signs * random.uniform(1, 9, length)).astype(np.float32)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({name: model(name) for name in GRAPHS}, device=device)


@pytest.mark.parametrize("name", SERVED)
def test_every_count_gives_what_onnx_runtime_gives(daemon, name):
    served, expected = daemon.model(name), reference(model(name))
    for count in range(LENGTH + 1):
        inputs = with_positives(count)
        assert_outputs_close(served.infer(inputs), expected(inputs))


@pytest.mark.parametrize("name", ONE_AMONG_MANY)
def test_a_branch_is_taken_at_one_count_among_many(daemon, name):
    for count in (300, 301, 302, 303):
        inputs = with_positives(count, LONG)
        assert_outputs_close(daemon.model(name).infer(inputs), reference(model(name))(inputs))


def test_an_index_beyond_the_count_fails_the_call(daemon):
    for count in range(6):
        with pytest.raises(GpudError, match="very few elements"):
            daemon.model("sixth").infer(with_positives(count))
    inputs = with_positives(6)
    assert_outputs_close(daemon.model("sixth").infer(inputs), reference(model("sixth"))(inputs))


@pytest.mark.parametrize(
    ("name", "served", "failed", "message"),
    [
        ("added_to_three", 3, 4, "its inputs differ in a size"),
        ("odd_branch", 0, 5, "does not fit the results of the branch"),
    ],
)
def test_a_model_that_works_at_one_count_is_served_there(daemon, name, served, failed, message):
    inputs = with_positives(served)
    assert_outputs_close(daemon.model(name).infer(inputs), reference(model(name))(inputs))
    with pytest.raises(GpudError, match=message):
        daemon.model(name).infer(with_positives(failed))


@pytest.mark.parametrize("name", FITTED)
def test_a_count_that_must_fit_a_shape_is_served_where_it_does(daemon, name):
    served, expected = daemon.model(name), reference(model(name))
    for count in range(LENGTH + 1):
        inputs = with_positives(count)
        if count in FITTED[name][1]:
            assert_outputs_close(served.infer(inputs), expected(inputs))
        else:
            with pytest.raises(GpudError, match="a size that depends on data"):
                served.infer(inputs)


@pytest.mark.parametrize("width", [2, 70])
def test_the_sum_of_a_mask_of_one_row_is_its_count(daemon, width):
    net = parse(
        18,
        f"(float[N,{width}] x) => (float[] y) {CONSTANTS} {{m = ReduceMin<keepdims=0>(x, k1)"
        " p = Greater(m, zero) v = Compress<axis=0>(x, p) f = Cast<to=7>(p) n = ReduceSum(f)"
        " s = Concat<axis=0>(n, k1) y = Expand(v, s)}",
    )
    daemon.client.load("one_row", net)
    for sign in (1, -1):
        inputs = {"x": sign * np.arange(1, width + 1, dtype=np.float32)[None]}
        assert_outputs_close(daemon.model("one_row").infer(inputs), reference(net)(inputs))


def test_padding_that_follows_from_a_remainder_of_a_count_is_refused(daemon):
    with pytest.raises(GpudError, match="an amount of padding"):
        daemon.model("padded_by_a_remainder").infer(with_positives(6))
