"""Calls of different sizes share plans and batches, and their padding never shows."""

import json
import re

import numpy as np
import onnx
import pytest

from harness import GpudError, assert_outputs_close, reference, run_cli
from onnx_text import parse

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def graph_call(nodes):
    ends = RANDOM.integers(-nodes, nodes, (2, nodes + nodes % 4))
    return {"x": floats(nodes, 2), "from": ends[0], "to": ends[1, :, None].repeat(2, 1)}


def ids(count):
    return {"ids": RANDOM.integers(-3, 3, (2, count))}


# A graph, and the call for a size.
CASES = {
    "mean": (
        "(float[n, t, 4] x) => (float[n, t, 4] y) <int64[1] a = {1}> "
        "{ m = ReduceMean(x, a)  y = Sub(x, m) }",
        lambda size: {"x": floats(1 + size % 3, size, 4)},
    ),
    "shape": (
        "(float[1, t] x) => (int64[2] s, float[1, 1] y, int64[1, 1] at) "
        "{ s = Shape(x)  y = ReduceMax(x)  at = ArgMin<axis=1>(x) }",
        lambda size: {"x": floats(1, size) - 9},
    ),
    "messages": (
        "(float[n, 2] x, int64[e] from, int64[e, 2] to) => (float[n, 2] y) "
        '{ m = Gather(x, from)  y = ScatterElements<reduction="add">(x, to, m) }',
        graph_call,
    ),
    "permutation": (
        "(float[1, t] x, int64[1, t] to) => (float[1, t] y) "
        "{ y = ScatterElements<axis=1>(x, to, x) }",
        lambda size: {"x": floats(1, size), "to": RANDOM.permutation(size)[None]},
    ),
    "embedding": (
        "(int64[n, t] ids) => (float[n, t] y) <float[3] table = {1, 2, 4}> "
        "{ y = Gather(table, ids) }",
        ids,
    ),
    "positions-end-at-27": (
        f"(float[n, t] x) => (float[n, t] y) <float[27] table = {{{str(list(range(27)))[1:-1]}}}, "
        "int64[1] zero = {0}> { t = Shape<start=1>(x)  p = Slice(table, zero, t)  y = Add(x, p) }",
        lambda size: {"x": floats(2, size)},
    ),
    "cache-of-keys": (
        "(float[n, past] old, float[n, 1] new, float[n, all] mask) => (float[n, all] y) "
        "{ both = Concat<axis=1>(old, new)  s = Add(both, mask)  y = Softmax(s) }",
        lambda size: {"old": floats(2, size), "new": floats(2, 1), "mask": floats(2, size + 1)},
    ),
    "rows-times-length": (
        "(float[n, t, 4] x) => (float[k, 4] y) { y = Flatten<axis=2>(x) }",
        lambda size: {"x": floats(3, size, 4)},
    ),
    "rows-that-helpers-pad": (
        "(float[n, 3, t, 700] x) => (float[n, 3, t, 700] y) { y = Softmax<axis=2>(x) }",
        lambda size: {"x": floats(1 + size % 2, 3, size, 700)},
    ),
    "loop-as-keras-writes-it": (
        "(float[t, n, 2] x) => (float[t, n, 2] y) <int64 zero = {0}, int64 one = {1},"
        " bool go = {1}> { s = Shape(x)  t = Gather(s, zero)  first = Gather(x, zero)"
        "  k, last, y = Loop<body = g (int64 i, bool on, int64 at, float[] h) =>"
        " (bool more, int64 next, float[] r, float[] o) { c = Gather(x, at)  a = Add(h, c)"
        '  r = Tanh(a)  o = Identity(r)  next = Add(at, one)  more = Less(next, t) }>("", go, zero,'
        " first) }",
        lambda size: {"x": floats(size, 2, 2)},
    ),
    "time-first": (
        "(float[t, n, 2] x) => (float[t, n, 2] y) { y = Softmax<axis=0>(x) }",
        lambda size: {"x": floats(size, 2, 2)},
    ),
}
SIZES = (17, 25, 18, 27, 20, 23, 19, 26)

MODELS = {name: parse(18, text) for name, (text, _) in CASES.items()}
MODELS["fresh"] = MODELS["frequent"] = MODELS["mean"]
MODELS["own-filter"] = parse(
    18, "(float[1, 1, 40] x, float[1, 1, k] w) => (float[1, 1, t] y) { [smooth] y = Conv(x, w) }"
)


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(MODELS, device=device, http=True, env={"GPUD_POISON_PADDING": "1"})


def assert_right(daemon, name, calls):
    run = reference(MODELS[name])
    for call in calls:
        assert_outputs_close(daemon.model(name).infer(call), run(call))


@pytest.mark.parametrize("name", CASES)
def test_calls_of_different_sizes_share_a_batch(daemon, name):
    calls, run = [CASES[name][1](size) for size in SIZES], reference(MODELS[name])
    for call, answer in zip(calls, daemon.infer_together(name, calls), strict=True):
        assert_outputs_close(answer, run(call))
    assert daemon.model_report(name)["padding_bytes"] > 0


def test_many_sizes_need_few_compiles(daemon):
    sizes = RANDOM.permutation(np.arange(1, 257))
    assert_right(daemon, "fresh", [{"x": floats(1, size, 4)} for size in sizes])
    assert daemon.model_report("fresh")["compiles"] <= 12
    assert daemon.metric("gpud_compiles_total") >= daemon.model_report("fresh")["compiles"]
    assert daemon.metric("gpud_compile_seconds_total") > 0
    assert 0 < daemon.metric("gpud_padding_bytes_total") < daemon.metric("gpud_input_bytes_total")


def test_only_a_busy_model_gets_a_closer_plan(start_daemon):
    net = parse(17, "(float[1, t, 512] x) => (float[1, 1, 512] y) { y = ReduceMax<axes=[1]>(x) }")
    daemon = start_daemon({"net": net})
    model, rows = daemon.model("net"), np.ones((1, 128, 512), np.float32)

    def padded_to(lengths):
        before = daemon.model_report("net")["input_bytes"]
        for length in lengths:
            model.infer({"x": rows[:, :length]})
        daemon.await_tuning()
        return (daemon.model_report("net")["input_bytes"] - before) / len(lengths) / (512 * 4)

    padded_to([128, 127])
    assert [padded_to(range(70, 90)) for _ in range(2)] == [128, 128]
    padded_to([*range(70, 90)] * 220)
    assert padded_to(range(70, 90)) == 96


@pytest.mark.parametrize(
    ("target", "width", "longer", "capacity"),
    [
        ("gpu-plans", 2048, 64, 64),
        ("gpu-plans", 2048, 96, 32),
        ("gpu-plans", 32768, 64, 32),
        ("cpu", 2048, 64, 32),
    ],
)
def test_a_call_joins_a_longer_batch_if_that_is_cheap(
    start_daemon, target, width, longer, capacity
):
    net = parse(17, "(float[1, t, 4] x) => (float[] y) { h = MatMul(x, w)  y = ReduceMax(h) }")
    net.graph.initializer.append(onnx.numpy_helper.from_array(floats(4, width), "w"))
    daemon = start_daemon({"net": net}, device=target, env={"GPUD_POISON_PADDING": "1"})
    model = daemon.model("net")
    full, long, short = ({"x": floats(1, t, 4)} for t in (longer, longer - 1, 20))
    for call in (full, long, short, short):
        model.infer(call)
    daemon.await_tuning()

    def padded_together(*calls):
        before = daemon.model_report("net")["input_bytes"]
        answers = daemon.call_together([(model, model.make_call(call, None, 0)) for call in calls])
        for answer, call in zip(answers, calls, strict=True):
            assert_outputs_close(answer, reference(net)(call))
        return (daemon.model_report("net")["input_bytes"] - before) / (4 * 4)

    assert padded_together(short) == 32
    # The daemon sees calls in the order of their slots, which is theirs in one of two rounds.
    assert max(padded_together(long, short) for _ in range(2)) == longer + capacity


def test_the_largest_of_the_waiting_calls_is_compiled_for_first(start_daemon):
    steps = " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(2000))
    model = parse(18, f"(float[n, t] v0) => (float[n, t] v2000) {{ {steps} }}")
    daemon = start_daemon({"net": model}, flags=["--log-level", "debug"])
    served = daemon.model("net")
    served.infer({"v0": floats(1, 3)})
    with daemon.client.queue() as queue:
        with daemon.paused():
            for size in (7, 12, 20, 40, 70, 100, 200):
                queue.submit(served, {"v0": floats(1, size)})
        queue.collect_all()
    assert "256" in re.findall(r"a padded plan for \[1, (\d+)\]", daemon.log())[:2]


def test_an_index_is_checked_against_the_true_size(daemon):
    assert_right(daemon, "messages", map(graph_call, (28, 29)))
    for name in ("from", "to"):
        for index in (21, -22):
            call = graph_call(21)
            call[name][-1] = index
            with pytest.raises(GpudError, match=r"an index is out of range$"):
                daemon.model("messages").infer(call)


def test_a_bad_index_names_its_gather_when_a_product_moves_before_that(start_daemon, device):
    model = parse(
        18,
        "(float[n, 2] x, int64[e] from) => (float[e, 2] y) <float[2, 2] w = {1, 2, 3, 4}> "
        "{ m = Gather(x, from)  y = MatMul(m, w) }",
    )
    served = start_daemon({"net": model}, device=device).model("net")
    for nodes in (5, 14, 13):
        with pytest.raises(GpudError, match=r"\(Gather\): an index is out of range"):
            served.infer({"x": floats(nodes, 2), "from": np.full(9 * nodes, nodes)})


def test_a_size_that_the_model_refuses_is_refused_within_the_capacity(daemon):
    make = CASES["cache-of-keys"][1]
    assert_right(daemon, "cache-of-keys", map(make, (20, 21)))
    with pytest.raises(GpudError, match="do not broadcast"):
        daemon.model("cache-of-keys").infer(make(20) | {"mask": floats(2, 20)})


def test_a_shape_that_keeps_coming_gets_an_exact_plan(daemon):
    assert_right(daemon, "frequent", [{"x": floats(1, size, 4)} for size in (9, 30, 21)])
    for _ in range(2000):
        before = daemon.model_report("frequent")["padding_bytes"]
        assert_right(daemon, "frequent", [{"x": floats(1, 21, 4)}] * 10)
        if daemon.model_report("frequent")["padding_bytes"] == before:
            return
    pytest.fail("the shape is still padded")


def test_a_model_that_cannot_be_padded_gets_exact_plans_and_a_reason(daemon):
    calls = [{"x": floats(1, 1, 40), "w": floats(1, 1, size)} for size in (5, 6, 7)]
    assert_right(daemon, "own-filter", calls)
    assert daemon.model_report("own-filter")["padding_bytes"] == 0

    def inspect(name):
        return json.loads(run_cli("inspect", daemon.models / f"{name}.onnx", "--json").stdout)

    assert inspect("own-filter")["lengths"] == "exact"
    assert "'smooth' (Conv)" in inspect("own-filter")["lengths_reason"]
    assert inspect("mean")["lengths"] == inspect("messages")["lengths"] == "padded"


def test_the_padding_of_a_pool_does_not_overflow_fp16(start_daemon, device):
    model = parse(
        18,
        "(float[n, 2, t] x) => (float[n, u, u] y) { p = MaxPool<kernel_shape=[3], pads=[1, 1]>(x) "
        "d = Sub(p, p)  e = Add(d, p)  q = Transpose<perm=[0, 2, 1]>(e)  y = MatMul(q, e) }",
    )
    daemon = start_daemon({"net": model}, device=device, precision="fp16", http=True)
    for size in SIZES:
        call = {"x": floats(1, 2, size)}
        assert_outputs_close(daemon.model("net").infer(call), reference(model)(call), 5e-3)
    assert daemon.metric("gpud_padding_bytes_total") > 0
    assert daemon.metric("gpud_fp16_overflows_total") == 0


def test_a_pool_by_axes_keeps_its_padded_plans_in_fp16(start_daemon, target):
    model = parse(
        18,
        "(float[n, 1, h, w] x) => (float[n, 1, h, w] y) <float[1, 1, 1, 1] f = {0.5}> { "
        "c = Conv(x, f)  p = MaxPool<kernel_shape=[5, 5], pads=[2, 2, 2, 2]>(c)  d = Conv(p, f) "
        "y = AveragePool<kernel_shape=[7, 7], pads=[3, 3, 3, 3]>(d) }",
    )
    daemon = start_daemon({"net": model}, device=target, precision="fp16", http=True)
    for height, width in [(9, 12), (13, 10), (10, 15), (16, 9), (11, 11)]:
        call = {"x": floats(1, 1, height, width) - 3}
        assert_outputs_close(daemon.model("net").infer(call), reference(model)(call), 5e-3)
    assert daemon.metric("gpud_padding_bytes_total") > 0
    assert daemon.metric("gpud_fp16_overflows_total") == 0


def test_a_padded_variance_keeps_its_precision_beside_a_large_mean(start_daemon, target):
    model = parse(
        18,
        "(float[n, h, w, 2] x) => (float[n, 1, 1, 2] y) <int64[2] axes = {1, 2}> { "
        "m = ReduceMean(x, axes)  d = Sub(x, m)  s = Mul(d, d)  y = ReduceMean(s, axes) }",
    )
    daemon = start_daemon({"net": model}, device=target, env={"GPUD_POISON_PADDING": "1"})
    for sides in [(96, 96), (90, 95), (66, 65), (80, 50)]:
        x = floats(1, *sides, 2) + 1000
        expected = x.astype(np.float64).var((1, 2), keepdims=True)
        assert_outputs_close(daemon.model("net").infer({"x": x}), {"y": expected})
    assert daemon.model_report("net")["padding_bytes"] > 0


def test_new_weights_keep_the_padded_plans(daemon):
    for table in ("1, 2, 4", "5, 6, 7", "9, 8, 3", "0, 1, 5"):
        model = parse(18, CASES["embedding"][0].replace("1, 2, 4", table))
        daemon.client.load("swapped", model)
        for call in map(ids, SIZES):
            assert_outputs_close(daemon.model("swapped").infer(call), reference(model)(call))
    report = daemon.model_report("swapped")
    assert report["reused_plans"] == report["plans"] > 0
