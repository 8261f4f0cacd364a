"""What follows from several sizes from data is right when they are all small at once."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from harness import GpudError, assert_outputs_close, reference
from onnx_text import parse

LENGTH = 70
SHORT = 12

COUNTS = [*range(8), LENGTH]
CONSTANTS = (
    "<float zero={0}, int64[1] end={999}, int64 three={3}, bool go={1}, float[1] one={1},"
    " float far={1000}, float[0] nothing={}, "
    + ", ".join(f"int64[1] k{i}={{{i}}}, int64[1] m{i}={{{-i}}}" for i in range(8))
    + ">"
)

# `u` and `v` have the positive elements of `a` and `b`, and `j` joins them.
SELECT = "p = Greater(a, zero) u = Compress(a, p) q = Greater(b, zero) v = Compress(b, q) "
JOIN = SELECT + "j = Concat<axis=0>(u, v) "
IN_A_LOOP = (
    "y = Loop<body = g (int64 i, bool on, float[1] h) => (bool more, float[1] r) {{"
    " more = Identity(on) f = Cast<to=1>(i) a = Mul(x, h) b = Mul(z, h) {} s = ReduceSum(t)"
    " n = Shape(t) c = Cast<to=1>(n) w = Sum(s, c, f) e = Div(w, far) r = Add(h, e)}}>"
    "(three, go, one)"
)

# name: (nodes that give `t`, the least size of `u` at which they are valid)
SERVED = {
    "first_three": (JOIN + "t = Slice(j, k0, k3)", 0),
    "first_seven_of_three_lists": (JOIN + "l = Concat<axis=0>(j, u) t = Slice(l, k0, k7)", 0),
    "beside_an_element": (JOIN + "l = Slice(j, k0, k3) g = Gather(u, k0) t = Add(l, g)", 1),
    "end_of_the_tail": (JOIN + "l = Slice(j, k1, end) t = Slice(l, m7, end)", 0),
    "every_fourth": (JOIN + "t = Slice(j, k0, end, k0, k4)", 0),
    "best_three": (JOIN + "l = Shape(j) k = Min(l, k3) t, at = TopK(j, k)", 0),
    "end_of_a_tail_twice": (
        JOIN + "d = Concat<axis=0>(u, u) l = Slice(d, k2, end) o = Concat<axis=0>(l, l)"
        " t = Slice(o, m7, end)",
        0,
    ),
}

# These read at a position that follows from the sum of the sizes. Each is valid from some sum on.
INDEXED = {
    "fourth_from_the_end": ("l = Slice(j, m5, end) t = Gather(l, m4)", 4),
    "third_last_of_every_third": ("l = Slice(j, k2, m1, k0, k3) t = Gather(l, m3)", 10),
    "half_of_a_quarter": (
        "m = Shape(j) d = Div(m, k4) l = Slice(j, k0, d) o, t = Split<num_outputs=2>(l)",
        0,
    ),
}

# Calls fail if the lists together are this short, though the model would take some of them.
LIMITED = {
    "joined_to_its_tail": (JOIN + "l = Slice(j, k3, end) t = Concat<axis=0>(l, j)", 4),
    "second_element": (JOIN + "g = Gather(j, k1) t = Add(j, g)", 4),
}


def model(nodes, is_in_loop=False, length=LENGTH):
    flat = f"a = Identity(x) b = Identity(z) {nodes} y = Identity(t)"
    body = IN_A_LOOP.format(nodes) if is_in_loop else flat
    return parse(
        18, f"(float[{length}] x, float[{length}] z) => (float[] y) {CONSTANTS} {{{body}}}"
    )


def with_positives(*counts, length=LENGTH):
    random = np.random.default_rng(counts)
    signs = [np.where(random.permutation(length) < count, 1, -1) for count in counts]
    x, z = (np.array(signs) * random.uniform(1, 9, (2, length))).astype(np.float32)
    return {"x": x, "z": z}


def check_served_from(daemon, net, sizes, least_sum):
    daemon.client.load("net", net)
    # Some releases of ONNX Runtime refuse to split an empty tensor.
    served, peer = daemon.model("net"), ReferenceEvaluator(net)
    for counts in itertools.product(sizes, repeat=2):
        inputs = with_positives(*counts, length=max(sizes))
        if sum(counts) >= least_sum:
            expected = dict(zip(peer.output_names, peer.run(None, inputs), strict=True))
            assert_outputs_close(served.infer(inputs), expected)
        else:
            with pytest.raises(GpudError, match="very few elements"):
                served.infer(inputs)


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({}, device=device)


@pytest.mark.parametrize("name", INDEXED)
def test_a_position_is_right_wherever_it_is_valid(daemon, name):
    nodes, least_sum = INDEXED[name]
    check_served_from(daemon, model(JOIN + nodes, length=SHORT), range(SHORT + 1), least_sum)


@pytest.mark.parametrize("is_in_loop", [False, True], ids=["plain", "in_a_loop"])
@pytest.mark.parametrize("name", SERVED)
def test_all_small_counts_give_what_onnx_runtime_gives(daemon, name, is_in_loop):
    nodes, least = SERVED[name]
    net = model(nodes, is_in_loop)
    daemon.client.load("net", net)
    served, expected = daemon.model("net"), reference(net)
    for counts in itertools.product(COUNTS[least:], COUNTS):
        inputs = with_positives(*counts)
        assert_outputs_close(served.infer(inputs), expected(inputs))


@pytest.mark.parametrize(
    ("name", "is_in_loop"),
    [("joined_to_its_tail", False), ("joined_to_its_tail", True), ("second_element", False)],
)
def test_counts_that_no_formula_fits_fail_the_call(daemon, name, is_in_loop):
    nodes, least_sum = LIMITED[name]
    check_served_from(daemon, model(nodes, is_in_loop), COUNTS, least_sum)


def test_a_quotient_of_a_sum_is_right_between_the_probes(daemon):
    net = model(
        JOIN + "m = Shape(j) d = Div(m, k4) l = Slice(j, k0, d) s = Concat<axis=0>(k0, k1)"
        " o = Unsqueeze(l, s) t = AveragePool<kernel_shape=[2], strides=[4], pads=[1,1]>(o)"
    )
    daemon.client.load("net", net)
    served, expected = daemon.model("net"), reference(net)
    for counts in itertools.product([10, LENGTH], range(10, LENGTH + 1)):
        inputs = with_positives(*counts)
        assert_outputs_close(served.infer(inputs), expected(inputs))


def test_lists_that_a_loop_carries_may_be_short_together(daemon):
    net = parse(
        18,
        f"(float[2] x, float turns) => (float[] y, float[] z) {CONSTANTS} {{y, z = Loop<body = g"
        " (int64 i, bool on, float[] p, float[] q) => (bool more, float[] r, float[] s) {"
        " h = Slice(q, k0, k3) s = Concat<axis=0>(p, h) f = Slice(s, k0, k3)"
        ' r = Concat<axis=0>(p, f) c = Cast<to=1>(i) more = Less(c, turns)}>("", go, x, nothing)}',
    )
    daemon.client.load("net", net)
    for turns in range(4):
        inputs = {"x": np.array([1, 2], np.float32), "turns": np.array(turns, np.float32)}
        assert_outputs_close(daemon.model("net").infer(inputs), reference(net)(inputs))
