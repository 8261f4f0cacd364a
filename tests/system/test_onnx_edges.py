"""Wrong graphs and indices, extreme values, branches, sampling and map outputs."""

import numpy as np
import pytest

from harness import GpudError
from onnx_text import parse

X = "(float[2,3] x) => (float[] y)"
LEAST, GREATEST = -(2**63), 2**63 - 1

# name: (graph, part of the message)
WRONG = {
    "reshape": (X + "<int64[2] s={4,-1}> {y = Reshape(x, s)}", "(Reshape): cannot reshape [2, 3]"),
    "two_unknown_sizes": (X + "<int64[2] s={-1,-1}> {y = Reshape(x, s)}", "cannot reshape"),
    "huge_expand": (
        X + f"<int64[4] s={{{GREATEST},4,1,1}}> {{y = Expand(x, s)}}",
        "is too large",
    ),
    "huge_tile": (X + f"<int64[2] r={{{GREATEST},1}}> {{y = Tile(x, r)}}", "is too large"),
    "huge_pad": (X + f"<int64[4] p={{0,{GREATEST},0,1}}> {{y = Pad(x, p)}}", "cannot pad"),
    "negative_shape": (X + "<int64[1] s={-2}> {y = ConstantOfShape(s)}", "negative size -2"),
    "axis": (X + "{y = Softmax<axis=2>(x)}", "there is no axis 2 among 2 axes"),
    "repeated_axis": (X + "<int64[2] a={1,-1}> {y = ReduceSum(x, a)}", "axis -1 is named twice"),
    "permutation": (X + "{y = Transpose<perm=[0,0]>(x)}", "not a permutation"),
    "zero_step": (X + "<int64[1] z={0}, int64[1] e={1}> {y = Slice(x, z, e, z, z)}", "a step is 0"),
    "split": (X + "<int64[2] s={1,1}> {y, z = Split<axis=1>(x, s)}", "add up to 2; expected 3"),
    "top_k": (X + "<int64[1] k={4}> {y, i = TopK(x, k)}", "k is 4; axis 1 has 3 elements"),
    "literal_index": (X + "<int64 i={2}> {y = Gather(x, i)}", "index 2 is outside axis 0"),
    "float_index": (X + "{y = Gather(x, x)}", "indices are float32; expected int32 or int64"),
    "equation": (X + '{y = Einsum<equation="ij->ik">(x)}', "'ij->ik' is malformed"),
    "mixed_types": (X + "<int64 i={2}> {y = Add(x, i)}", "both float32 and int64"),
    "endless_range": (X + "<float a={1}, float z={0}> {y = Range(z, a, z)}", "the step is 0"),
}

UNSUPPORTED = {
    "option_from_data": (
        "(float[99,2] x) => (float[] y) {s = ArgMax(x) a = Squeeze(s) y = Unsqueeze(x, a)}",
        "(Unsqueeze): a shape or an option depends on data",
    ),
    "huge_constant": (
        "(float[1] x) => (float[] y) <int64[1] n={2000000000}, int64 a={0}>"
        " {c = ConstantOfShape(n) s = CumSum(c, a) m = ReduceMax(s) y = Add(x, m)}",
        "computing a constant takes",
    ),
    "branch_ranks": (
        "(float[1] x) => (float[] y) {c = IsNaN(x) y = If<then_branch = a () => (float[] r)"
        " {r = Squeeze(x)}, else_branch = b () => (float[] r) {r = Neg(x)}>(c)}",
        "(If): the condition depends on computed data",
    ),
}

GRAPHS = {
    "gather_nd": "(float[2,3] x, int64[N,2] i) => (float[] y) {y = GatherND(x, i)}",
    "scatter_nd": "(float[2,3] x, int64[N,2] i, float[N] u) => (float[] y)"
    " {y = ScatterND(x, i, u)}",
    "sample_in_loops": "(float[N,1] x) => (float[] y) <int64 n={8}, bool go={1}>"
    " {y = Loop<body = g (int64 i, bool on) => (bool more, float[] o) {more = Identity(on)"
    " t = Constant<value = float[4] {0,0,0,0}>() o = Scan<num_scan_inputs=1, body = k (float[] e)"
    " => (float[] r) {r = RandomUniformLike(x)}>(t)}>(n, go)}",
    "guarded": "(float[1] f) => (float[] y) <float[3] w={5,6,7}, float n={3}>"
    " {c = Less(f, n) y = If<then_branch = a () => (float[] r)"
    " {i = Cast<to=7>(f) r = Gather(w, i)},"
    " else_branch = b () => (float[] r) {r = Neg(f)}>(c)}",
    "switch": "(float[N] x, bool twice) => (float[] y) {y = If<then_branch = a () => (float[] r)"
    " {r = Concat<axis=0>(x, x)}, else_branch = b () => (float[] r) {r = Neg(x)}>(twice)}",
    "slice": "(float[5] x, int64[1] s, int64[1] e, int64[1] t) => (float[] y)"
    " {y = Slice(x, s, e,, t)}",
    "window": "(float[5] x, int64[1] s) => (float[] y) <int64[2] k={0,1}>"
    " {i = Add(s, k) y = Gather(x, i)}",
    "extremes": "(float[N,3] x) => (int64[] best, float[] total, float[] soft)"
    " {best = ArgMax<axis=1>(x)"
    " total = ReduceLogSumExp<axes=[1]>(x) soft = Softplus(x)}",
    "zip_map": "(float[N,2] x) => (seq(map(int64, float)) y)"
    " {y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(x)}",
    "sample": "(float[N,3] x) => (float[] normal, float[] uniform, float[] coin, int32[] pick)"
    " {normal = RandomNormalLike<mean=1.0, scale=2.0, seed=1.0>(x)"
    " uniform = RandomUniformLike<low=-1.0, high=3.0>(x) coin = Bernoulli(x) l = Log(x)"
    " pick = Multinomial<sample_size=2>(l)}",
    "sample_fixed": "(float[1,1] x) => (float[] y) {r = RandomNormal<shape=[1,1]>() y = Add(x, r)}",
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    graphs = GRAPHS | {name: graph for name, (graph, _) in (WRONG | UNSUPPORTED).items()}
    return start_module_daemon({n: parse(17, graph) for n, graph in graphs.items()}, device=device)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("name", WRONG | UNSUPPORTED)
def test_a_graph_that_cannot_run_fails_at_load(daemon, name):
    report = daemon.model_report(name)
    assert report["status"] == ("invalid" if name in WRONG else "unsupported")
    assert (WRONG | UNSUPPORTED)[name][1] in report["error"]


@pytest.mark.parametrize("index", [(0, 3), (1, -4), (-3, 5), (2, -3), (LEAST, 0), (1, GREATEST)])
def test_each_component_of_an_index_is_bounded(daemon, index):
    x = floats([0, 1, 2], [3, 4, 5])
    for name, more in (("gather_nd", {}), ("scatter_nd", {"u": floats(9)})):
        with pytest.raises(GpudError, match="an index is out of range"):
            daemon.model(name).infer({"x": x, "i": [index], **more})
    assert daemon.model("gather_nd").infer({"x": x, "i": [(-1, -2)]})["y"] == [4]


def test_only_the_branch_taken_can_fault(daemon):
    model = daemon.model("guarded")
    assert model.infer({"f": floats(1)})["y"] == [6]
    assert model.infer({"f": floats(50)})["y"] == [-50]
    with pytest.raises(GpudError, match="an index is out of range"):
        model.infer({"f": floats(-50)})


def test_a_small_input_chooses_between_shapes(daemon):
    for twice, expected in ((True, [1, 2, 1, 2]), (False, [-1, -2]), (True, [1, 2, 1, 2])):
        outputs = daemon.model("switch").infer({"x": floats(1, 2), "twice": twice})
        assert outputs["y"].tolist() == expected


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(LEAST, GREATEST, GREATEST), (GREATEST, LEAST, LEAST), (GREATEST, LEAST, -2), (3, 1, 1)],
)
def test_slices_take_extreme_bounds(daemon, start, end, step):
    x = floats(1, 2, 3, 4, 5)
    outputs = daemon.model("slice").infer({"x": x, "s": [start], "e": [end], "t": [step]})
    assert outputs["y"].tolist() == x.tolist()[start:end:step]


def test_a_gathered_window_needs_no_plan_for_each_offset(daemon):
    """Calls share a batch only if they share a plan."""
    calls = [{"x": floats(1, 2, 3, 4, 5), "s": np.array([start])} for start in range(4)]
    answers = daemon.infer_together("window", calls)
    assert [answer["y"].tolist() for answer in answers] == [[1, 2], [2, 3], [3, 4], [4, 5]]


def test_formulas_hold_at_extreme_values(daemon):
    x = floats([1, np.nan, np.nan], [-np.inf] * 3, [0, np.inf, np.inf], [-200, 1e30, 200])
    outputs = daemon.model("extremes").infer({"x": x})
    assert outputs["best"].ravel().tolist() == [1, 0, 1, 1]
    np.testing.assert_array_equal(outputs["total"].ravel(), floats(np.nan, -np.inf, np.inf, 1e30))
    np.testing.assert_array_equal(outputs["soft"][3], floats(0, 1e30, 200))


def test_a_zip_map_is_served_as_its_probabilities(daemon):
    x = floats([0.25, 0.75])
    np.testing.assert_array_equal(daemon.model("zip_map").infer({"x": x})["y"], x)


def test_samples_follow_their_distributions(daemon):
    """Each bound is over six standard errors."""
    chances = floats(0.25, 0, 0.75)
    outputs = daemon.model("sample").infer({"x": np.tile(chances, (40_000, 1))})
    normal, uniform, pick = outputs["normal"], outputs["uniform"], outputs["pick"]
    np.testing.assert_allclose([normal.mean(), normal.std()], [1, 2], atol=0.05)
    assert np.mean(abs(normal - 1) < 2) == pytest.approx(0.6827, abs=0.01)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.05)
    np.testing.assert_allclose(outputs["coin"].mean(axis=0), chances, atol=0.02)
    np.testing.assert_allclose(np.bincount(pick.ravel()) / pick.size, chances, atol=0.02)
    assert 1 not in pick
    assert not outputs["coin"][:, 1].any()

    columns = np.hstack([normal, uniform, pick, np.roll(normal, 1, axis=0)])
    np.testing.assert_allclose(np.corrcoef(columns.T), np.eye(columns.shape[1]), atol=0.04)


def test_every_turn_of_a_loop_draws_anew(daemon):
    """Each bound is over six standard errors."""
    y = daemon.model("sample_in_loops").infer({"x": np.zeros((10_000, 1), np.float32)})["y"]
    turns = y.reshape(32, -1)
    assert 0 < y.min() < y.max() < 1
    np.testing.assert_allclose(np.quantile(y, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.006)
    np.testing.assert_allclose(np.corrcoef(turns), np.eye(32), atol=0.07)


def test_every_stacked_unit_and_every_call_draws_anew(daemon):
    model, x = daemon.model("sample_fixed"), np.zeros((100, 1), np.float32)
    draws = np.concatenate([model.infer({"x": x})["y"] for _ in range(2)])
    assert len(np.unique(draws)) > 190
