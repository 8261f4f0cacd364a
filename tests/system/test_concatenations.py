"""A concatenation may lie within a longer one, whatever reads it."""

import re

import pytest

from harness import (
    TOLERANCES,
    assert_outputs_close,
    make_model,
    node,
    normal,
    plan_steps,
    reference,
    tensor,
)

LAYERS = 5

# How the next concatenation is made of the last one, the earlier parts and the new part.
FORMS = {
    "list": lambda joined, parts, new: [*parts, new],
    "append": lambda joined, parts, new: [joined, new],
    "prepend": lambda joined, parts, new: [new, joined],
}

# What turns the concatenation `{0}` into the operand `{1}`.
READERS = {
    "map": [("Tanh", "{0}", "{1}")],
    "norm": [("LpNormalization", "{0}", "{1}")],
    "product": [("Identity", "{0}", "{1}")],
    "both": [("Tanh", "{0}", "t{1}"), ("Sub", "{0} t{1}", "{1}")],
}


def dense_block(form, reader, board, growth):
    """Its layers are convolutions on a board, and dense layers without one."""
    first = (
        node("AveragePool", "stem", "p0", kernel_shape=[2, 2], strides=[2, 2])
        if board
        else node("Relu", "stem", "p0")
    )
    operator, options = ("Conv", {"pads": [1] * 4}) if board else ("Gemm", {"transB": 1})
    taps = [3, 3] if board else []
    nodes, joined, parts = [node(operator, "x w0", "stem", **options), first], "p0", ["p0"]
    weights = {"w0": normal(0, 16, 8, *taps) / 4}
    for i in range(1, LAYERS + 1):
        for name, inputs, output in READERS[reader]:
            axis = {"axis": 1} if name == "LpNormalization" else {}
            words = (joined, f"a{i}")
            nodes.append(node(name, inputs.format(*words), output.format(*words), **axis))
        nodes.append(node(operator, f"a{i} w{i}", f"p{i}", **options))
        weights[f"w{i}"] = normal(i, growth, 16 + (i - 1) * growth, *taps) / 16
        nodes.append(node("Concat", " ".join(FORMS[form](joined, parts, f"p{i}")), f"c{i}", axis=1))
        joined, parts = f"c{i}", [*parts, f"p{i}"]
    nodes += [node("Sigmoid", joined, "y"), node("Identity", "c2", "early")]
    shape = ["rows", 8, *(2 * side for side in board)]
    outputs = [tensor("y", None), tensor("early", None)]
    return make_model(nodes, [tensor("x", shape)], outputs, weights), shape[1:]


@pytest.mark.parametrize("form", FORMS)
def test_each_part_is_written_once_and_stays_narrow(form):
    model, shape = dense_block(form, "map", (6, 7), 8)
    steps = plan_steps(model, {"x": normal(0, 1, *shape)}, "fp16")
    whole = re.search(rf"b\d+ float16 \[1, (1, )?6, 7, {16 + 8 * LAYERS}\]", steps)
    assert whole, steps
    stores = re.findall(r"writes (.*?)(?=\n *\d+:|$)", steps, re.DOTALL)
    assert sum(store.count(whole[0]) for store in stores) == 1 + LAYERS, steps
    assert not re.search(
        r"kernel \d+\n.*\n.*writes.*float16 \[1, (1, )?6, 7, (24|32|40|48)\]", steps
    )


@pytest.fixture(scope="module", params=["fp32", "fp16"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision):
    return start_module_daemon(device=target, precision=precision)


@pytest.mark.parametrize(
    ("form", "reader", "board", "growth"),
    [
        ("list", "map", (6, 7), 8),
        ("list", "map", (), 16),
        ("list", "product", (5, 5), 12),
        ("list", "norm", (), 5),
        ("append", "norm", (3, 3), 12),
        ("append", "both", (), 8),
        ("append", "product", (), 8),
        ("prepend", "map", (9, 9), 5),
        ("prepend", "both", (), 16),
    ],
    ids=str,
)
def test_a_dense_block_is_right(daemon, precision, form, reader, board, growth):
    model, shape = dense_block(form, reader, board, growth)
    daemon.client.load("net", model, persist=False, max_batch=64)
    for rows in (1, 37):
        call = {"x": normal(rows, rows, *shape)}
        answer = daemon.model("net").infer(call)
        assert_outputs_close(answer, reference(model)(call), TOLERANCES[precision])
