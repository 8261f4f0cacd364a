"""Loops, sequences, and shapes that depend on data."""

import numpy as np
import pytest

from harness import GpudError, assert_outputs_close, reference
from onnx_text import parse, random_inputs

X = "(float[N,70] x) => (float[] y) "
CONSTANTS = (
    "<int64 zero={0}, int64 one={1}, int64 three={3}, int64[1] first={0}, int64[1] second={1},"
    " int64[1] two={2}, int64[1] last={-1}, bool go={1}, float half={0.5}, float far={90},"
    " int64 seventy={70}, int64[2] lead={0,1}, int64[2] ones={1,1}, float[0] nothing={},"
    " float[3] triple={1,1,3}> "
)
BODY = "body = g (int64 i, bool on, float[] h)"
COUNT = (
    "p = Greater(x, half) q = Cast<to=7>(p) n = ReduceSum<keepdims=0>(q) m = Unsqueeze(n, first) "
)
FLAT = COUNT + "f = Reshape(x, last) "
FOUND = FLAT + "k = Reshape(p, last) v = Compress(f, k) "
LINE = "w = Unsqueeze(v, lead) "

# In each of 70 turns, `v` has the elements of a column that are over a half.
COLUMNS = (
    "Loop<body = g (int64 i, bool on, float[] h) => (bool more, float[] r{}) {{more = Identity(on)"
    " c = Gather<axis=1>(x, i) p = Greater(c, half) v = Compress(c, p) {}}}>(seventy, go, {})"
)

# Each is compared with ONNX Runtime. Those in BY_ROWS must also be batched by rows.
BY_ROWS = {
    "split_to_sequence": "s = SplitToSequence<axis=1>(x, three) a = SequenceAt(s, one)"
    " t = SequenceErase(s, zero) u = SequenceInsert(t, a) y = ConcatFromSequence<axis=1>(u)",
    "sequence_map": "s = SequenceConstruct(x, x) t = SequenceMap<body = g (float[] a)"
    " => (float[] r) {r = Tanh(a)}>(s) y = ConcatFromSequence<axis=2, new_axis=1>(t)",
    "optional": "o = Optional(x) c = OptionalHasElement(o) v = OptionalGetElement(o)"
    " y = Where(c, v, half)",
    "for": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on)"
    " c = Gather<axis=1>(x, i) d = Unsqueeze(c, second) s = Add(h, d) r = Tanh(s)}>(three, go, x)",
    "counted_while": "a, k, y = Loop<body = g (int64 i, bool on, float[] h, int64 t) =>"
    " (bool more, float[] r, int64 u, float[] kept) {u = Add(t, one) more = Less(u, three)"
    ' r = Tanh(h) kept = Identity(r)}>("", go, x, zero)',
    "moving_window": f"a, y = Loop<{BODY} => (bool more, float[] r, float[] w)"
    " {more = Identity(on) r = Identity(h)"
    " s = Unsqueeze(i, first) e = Add(s, two) w = Slice(x, s, e, second)}>"
    "(three, go, x)",
    "growing": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on) t = Tanh(h)"
    " r = Concat<axis=1>(h, t)}>(three, go, x)",
    "appending": "e = SequenceEmpty() a, s = Loop<body = g (int64 i, bool on, float[] h,"
    " seq(float) l) => (bool more, float[] r, seq(float) k) {more = Identity(on) r = Sin(h)"
    " k = SequenceInsert(l, r)}>(three, go, x, e) y = ConcatFromSequence<axis=1>(s)",
    "joining": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on) t = Cast<to=1>(i)"
    " u = Add(x, t) r = Concat<axis=1>(h, u)}>(three, go, x)",
    "over_uneven_parts": "p = SplitToSequence<axis=1>(x, three) n = SequenceLength(p)"
    " e = SequenceEmpty() s = Loop<body = g (int64 i, bool on, seq(float) l) => (bool more,"
    " seq(float) k) {more = Identity(on) a = SequenceAt(p, i) r = Softmax(a)"
    " k = SequenceInsert(l, r)}>(n, go, e) y = ConcatFromSequence<axis=1>(s)",
    "nested": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on)"
    " r = Loop<body = k (int64 j, bool up, float[] v) => (bool again, float[] w)"
    " {again = Identity(up) w = Cos(v)}>(i, go, h)}>(three, go, x)",
    "carried_and_never_read": "s = CumSum(x, one) t = Sin(s)"
    f" a = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on) r = Cos(x)}}>(three, go, t)"
    " y = Concat<axis=1>(x, a)",
    "no_trips": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on) r = Sin(h)}}>"
    "(zero, go, x)",
    "scan": "z = ReduceSum<keepdims=0>(x, second) a, y = Scan<num_scan_inputs=1,"
    " scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1], body = g"
    " (float[] h, float[] c) => (float[] r, float[] o) {r = Add(h, c) o = Neg(r)}>(z, x)",
}
FROM_DATA = {
    "nonzero": "p = Greater(x, half) i = NonZero(p) y = Cast<to=1>(i)",
    "nothing_found": "p = Greater(x, far) i = NonZero(p) t = Transpose(i) y = GatherND(x, t)",
    "masked_assignment": "p = Greater(x, half) i = NonZero(p) t = Transpose(i) v = GatherND(x, t)"
    " r = Sqrt(v) y = ScatterND(x, t, r)",
    "masked_softmax": FLAT + "k = Reshape(p, last) v = Compress(f, k) y = Softmax(v)",
    "selected_twice": FLAT + "k = Reshape(p, last) v = Compress(f, k) s = Sin(v)"
    " g = Greater(s, half) w = Compress(v, g) y = Slice(w, first, two)",
    "unique": "r = Round(x) u, i, back, c = Unique<sorted=0>(r) a = Gather(c, back)"
    " b = Cast<to=1>(a) y = Concat<axis=0>(u, b)",
    "unique_columns": "r = Sign(x) y = Unique<axis=1>(r)",
    "range": COUNT + "r = Range(one, n, three) y = Cast<to=1>(r)",
    "slice": FLAT + "y = Slice(f, m, last)",
    "slice_backwards": FLAT + "y = Slice(f, m, first, first, last)",
    "prefix_and_range": FLAT + "a = Slice(f, first, m) r = Range(zero, n, one) c = Cast<to=1>(r)"
    " y = Mul(a, c)",
    "expand": COUNT + "s = Concat<axis=0>(m, two) y = Expand(half, s)",
    "top_k": FLAT + "y, i = TopK(f, m)",
    "beyond_the_first_bound": COUNT + "t = Mul(n, n) u = Mul(t, three) r = Range(zero, u, one)"
    " y = Cast<to=1>(r)",
    "while": f"a, y = Loop<{BODY} => (bool more, float[] r, float[] o) {{r = Add(h, h)"
    ' o = ReduceMax<keepdims=0>(r) more = Less(o, far)}>("", go, x)',
    "mean_of_nothing": FLAT + "k = Greater(f, far) v = Compress(f, k) y = ReduceMean(v)",
    "strided": FOUND + LINE + "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(w)",
    "assigned_prefix": FLAT + "i = NonZero(p) t = Transpose(i) s = Shape<end=1>(t)"
    " u = Slice(f, first, s) y = ScatterND(x, t, u)",
    "expanded_to_the_sum": FOUND + "y = Expand(v, m)",
    "padded": FLAT + "s = Concat<axis=0>(m, last) y = Pad(f, s, half)",
    "padded_with_edges": FLAT + 's = Concat<axis=0>(two, m) y = Pad<mode="edge">(f, s)',
    "branches_of_two_shapes": "s = ReduceSum<keepdims=0>(x) c = Greater(s, half) y = If<then_branch"
    " = t () => (float[] r) {r = Slice(x, first, two, last)}, else_branch = e () => (float[] r)"
    " {r = Concat<axis=0>(x, x)}>(c)",
    "resized_by_a_scale": FOUND + LINE + 'y = Resize<mode="linear">(w, "", triple)',
    "resized_to_a_size": FOUND + LINE + 's = Concat<axis=0>(ones, two) y = Resize(w, "", "", s)',
    "resized_to_a_count": COUNT + "w = Unsqueeze(x, first) h = Shape<end=2>(w)"
    ' s = Concat<axis=0>(h, m) y = Resize<mode="linear", coordinate_transformation_mode='
    '"align_corners">(w, "", "", s)',
    "selected_in_each_turn": "a, y = "
    + COLUMNS.format(", float[] o", "o = ReduceMean(v) r = Add(h, o)", "x"),
    "filled_up_in_each_turn": "a = Slice(x, first, first, second) b = Transpose(a) y = "
    + COLUMNS.format(
        "",
        "n = Shape(v) s = Shape(c) d = Sub(s, n) e = Concat<axis=0>(first, d) u = Pad(v, e)"
        " w = Unsqueeze(u, first) r = Concat<axis=0>(h, w)",
        "b",
    ),
    "branching_in_each_turn": "a, y = "
    + COLUMNS.format(
        ", float[] o",
        "r = Identity(h) n = Size(v) e = Equal(n, zero) o = If<then_branch = t () => (float[] z)"
        " {z = Identity(far)}, else_branch = u () => (float[] z) {z = Gather(v, zero)}>(e)",
        "x",
    ),
    "stacked_alike": "a, y = "
    + COLUMNS.format(
        ", float[] o",
        "r = Identity(h) q = Not(p) w = Compress(c, q) o = Concat<axis=0>(v, w)",
        "x",
    ),
    "selected_until_done": f"y = Loop<{BODY} => (bool more, float[] r) {{p = Greater(h, half)"
    " k = Reshape(p, last) f = Reshape(h, last) v = Compress(f, k) s = ReduceMean(v) r = Add(h, s)"
    ' more = Less(s, far)}>("", go, x)',
    "joined_ragged": f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on)"
    " c = Gather<axis=1>(x, i) p = Less(c, half) v = Compress(c, p) r = Concat<axis=0>(h, v)}>"
    "(three, go, nothing)",
    "thinned_in_each_turn": FLAT
    + f"y = Loop<{BODY} => (bool more, float[] r) {{more = Identity(on)"
    " a = ReduceMean(h) k = Greater(h, a) r = Compress(h, k)}>(three, go, f)",
    "replaced_by_an_input": f"s = Sin(x) a = Loop<{BODY} => (bool more, float[] r)"
    " {more = Identity(on) r = Identity(x)}>(three, go, s) y = CumSum(a, zero)",
    "crop_from_data": "w = Unsqueeze(x, lead) c = ReduceMean<keepdims=0>(x, first)"
    " a = Slice(c, first, two) e = Gather(a, second) b = Gather(a, first) t = Sigmoid(e)"
    " z = Constant<value_floats=[0.0,0.0,0.0]>() o = Constant<value_floats=[1.0,1.0,1.0]>()"
    " r = Concat<axis=0>(z, b, o, t) l = Shape<end=3>(w) n = Constant<value_ints=[9]>()"
    ' s = Concat<axis=0>(l, n) y = Resize<mode="linear", extrapolation_value=7.0,'
    ' coordinate_transformation_mode="tf_crop_and_resize">(w, r, "", s)',
    "computed_position": "s = SplitToSequence<axis=1>(x) a = Reshape(x, last)"
    " b = ArgMax<keepdims=0>(a) c = Mod(b, three) y = SequenceAt(s, c)",
}
GRAPHS = {name: X + CONSTANTS + "{" + nodes + "}" for name, nodes in (BY_ROWS | FROM_DATA).items()}

# The shortcut for no boxes is torchvision's.
DETECTOR = """(float[40,4] corners, float[40] scores, int64 trips) => (float[] boxes, float[] trace)
<float least={1}, float overlap={0.3}, int64[1] most={99}, int64 zero={0}, int64 two={2},
 int64[1] first={0}, int64[2] lead={0,1}, bool go={1}, int64[0] nothing={}>
{
    good = Greater(scores, least)  b = Compress<axis=0>(corners, good)  s = Compress(scores, good)
    n = Size(b)  none = Equal(n, zero)
    kept = If<then_branch = t () => (int64[] r) {r = Identity(nothing)},
              else_branch = e () => (int64[] r) {
                  c = Unsqueeze(b, first)  d = Unsqueeze(s, lead)
                  k = NonMaxSuppression(c, d, most, overlap)  r = Gather<axis=1>(k, two)}>(none)
    boxes = Gather(b, kept)
    last, trace = Loop<body = g (int64 i, bool on, float[40] h)
        => (bool more, float[40] r, float[40] o)
        {more = Identity(on)  r = Sin(h)  o = Identity(r)}>(trips, go, scores)
}"""
GRAPHS |= {
    "detector": DETECTOR,
    "ragged": X
    + CONSTANTS
    + "{a, y = "
    + COLUMNS.format(", float[] o", "r = Identity(h) o = Identity(v)", "x")
    + "}",
    "first_of_each": X
    + CONSTANTS
    + "{a, y = "
    + COLUMNS.format(", float[] o", "r = Identity(h) o = Gather(v, zero)", "x")
    + "}",
    "doubling": "(float[1] x) => (float[1] y) <bool go={1}, float far={90}>"
    f" {{y = Loop<{BODY} => (bool more, float[] r)"
    ' {r = Add(h, h) more = Less(r, far)}>("", go, x)}',
    "mask": "(float[N,T] x, int64[N] lengths) => (float[] y) <int64 zero={0}, int64 one={1},"
    " int64[1] second={1}> {n = ReduceMax<keepdims=0>(lengths) r = Range(zero, n, one)"
    " l = Unsqueeze(lengths, second) m = Less(r, l) f = Cast<to=1>(m) y = Mul(x, f)}",
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({n: parse(18, graph) for n, graph in GRAPHS.items()}, device=device)


@pytest.mark.parametrize("name", BY_ROWS | FROM_DATA)
def test_a_graph_gives_what_onnx_runtime_gives(daemon, name):
    model = parse(18, GRAPHS[name])
    for rows in (1, 3):
        inputs = random_inputs(model, rows)
        assert_outputs_close(daemon.model(name).infer(inputs), reference(model)(inputs))
    if name in BY_ROWS:
        assert daemon.model_report(name)["batching"] == "rows"


@pytest.mark.parametrize("shares_memory", [True, False])
def test_calls_whose_detections_and_trips_differ_share_a_batch(daemon, shares_memory):
    random = np.random.default_rng(0)
    calls = [
        {
            "corners": random.normal(size=(40, 4)).astype(np.float32),
            "scores": (random.random(40) + (np.arange(40) < caller)).astype(np.float32),
            "trips": np.array(caller + 1),
        }
        for caller in range(16)
    ]
    expected = [reference(parse(18, DETECTOR))(inputs) for inputs in calls]
    assert {0, 1, 2} < {len(outputs["boxes"]) for outputs in expected}
    if shares_memory:
        daemon.infer_together("detector", calls)
        before = daemon.model_report("detector")["batches"]
        model = daemon.model("detector")
        answers = daemon.call_together([(model, model.make_call(x, None, 0)) for x in calls])
        assert daemon.model_report("detector")["batches"] - before < len(calls) / 2
    else:
        answers = map(daemon.connect(shared_memory=False).model("detector").infer, calls)
    for answer, wanted in zip(answers, expected, strict=True):
        assert_outputs_close(answer, wanted)


def test_a_loop_that_never_ends_fails_only_its_own_call(daemon):
    model, one = daemon.model("doubling"), np.ones(1, np.float32)
    assert model.infer({"x": one})["y"] == 128
    with pytest.raises(GpudError) as failure:
        model.infer({"x": 0 * one}, timeout_s=0.2)
    assert failure.value.status == "timeout"
    assert model.infer({"x": 3 * one})["y"] == 96
    assert daemon.model_report("doubling")["state"] == "ready"


# A window starts at the peak of x, and each turn moves it on by one. Only its shape is used.
MEASURE = "a = Add(peak, {}) e = Add(a, two) w = Slice(x, a, e) {} = Shape(w)"
THREE_TURNS = (
    "Loop<body = g (int64 {0}, bool on{0}, int64[1] h{0}) => (bool more{0}, int64[1] r{0})"
    " {{more{0} = Identity(on{0}) {1} r{0} = Add(h{0}, s{0})}}>({2}, go, first)"
)
IN_TURNS = THREE_TURNS.format("i", MEASURE.format("i", "si"), "three")
IN_INNER_TURNS = THREE_TURNS.format("k", "ik = Add(i, k) " + MEASURE.format("ik", "sk"), "three")
MEASURED_WINDOWS = {
    "plain": (MEASURE.format("zero", "y"), 68),
    "in_a_branch": (
        "c = Greater(peak, one) y = If<then_branch = t () => (int64[1] s) {"
        + MEASURE.format("one", "s")
        + "}, else_branch = f () => (int64[1] u) {u = Identity(first)}>(c)",
        67,
    ),
    "in_a_loop": ("y = " + IN_TURNS, 66),
    "in_nested_loops": ("y = " + THREE_TURNS.format("i", "si = " + IN_INNER_TURNS, "three"), 64),
    "in_a_loop_that_data_ends": (
        "n = Min(peak, three) m = Squeeze(n) y = "
        + THREE_TURNS.format("i", MEASURE.format("i", "si"), "m"),
        66,
    ),
    "in_a_loop_that_is_only_measured": (
        "z = Loop<body = g (int64 i, bool on) => (bool more, float[] w) {more = Identity(on)"
        " a = Add(peak, i) e = Add(a, two) w = Slice(x, a, e)}>(three, go) y = Shape<start=1>(z)",
        66,
    ),
    "in_a_scan": (
        "at = Range(zero, three, one) y = Scan<num_scan_inputs=1, body = g (int64[1] h, int64 i) =>"
        " (int64[1] r) {" + MEASURE.format("i", "s") + " r = Add(h, s)}>(first, at)",
        66,
    ),
}


@pytest.mark.parametrize("case", MEASURED_WINDOWS)
def test_a_window_of_which_only_the_shape_is_used_is_checked(daemon, case):
    nodes, last_peak = MEASURED_WINDOWS[case]
    proto = parse(18, f"(float[70] x) => (int64[1] y) {CONSTANTS} {{peak = ArgMax(x) {nodes}}}")
    daemon.client.load("window", proto)
    peaks = np.eye(70, dtype=np.float32)
    for peak in (0, last_peak):
        inputs = {"x": peaks[peak]}
        assert_outputs_close(daemon.model("window").infer(inputs), reference(proto)(inputs))
    with pytest.raises(GpudError, match="must lie within its axis"):
        daemon.model("window").infer({"x": peaks[last_peak + 1]})


def test_a_computed_width_must_fit_the_input(daemon):
    inputs = {"x": np.ones((40, 6), np.float32), "lengths": np.arange(40) % 7}
    expected = reference(parse(18, GRAPHS["mask"]))(inputs)
    assert_outputs_close(daemon.model("mask").infer(inputs), expected)
    with pytest.raises(GpudError, match="does not fit the inputs' shapes"):
        daemon.model("mask").infer(inputs | {"lengths": np.arange(40) % 5})


@pytest.mark.parametrize(
    ("name", "message"),
    [("ragged", "results of different shapes"), ("first_of_each", "it gave no elements")],
)
def test_one_turn_that_the_plan_is_not_right_for_fails_the_call(daemon, name, message):
    x = np.tile(np.array([[3], [0], [2]], np.float32), 70)
    expected = reference(parse(18, GRAPHS[name]))({"x": x})
    assert_outputs_close(daemon.model(name).infer({"x": x}), expected)
    x[:, 31] = 0
    with pytest.raises(GpudError, match=message):
        daemon.model(name).infer({"x": x})
