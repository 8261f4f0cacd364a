"""`gpud-cli inspect --plan` and `--after` show the compiler's work."""

import json
import re

import numpy as np
import pytest

from harness import make_model, node, run_cli, tensor

X, Y = tensor("x", ["batch", 64]), tensor("y", ["batch", 30])
W = {"w": np.random.default_rng(0).standard_normal((64, 30)).astype(np.float32)}
DENSE = make_model([node("MatMul", "x w", "h", name="dense"), node("Tanh", "h", "y")], [X], [Y], W)


@pytest.fixture
def explain(tmp_path):
    def run(model, *words, code=0):
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        done = run_cli("inspect", path, *words, check=False)
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr

    return run


def test_the_plan_has_steps_with_nodes_and_buffers(explain):
    text, report = (explain(DENSE, "--plan", "--device", "cpu", *j) for j in ([], ["--json"]))
    assert report["target"] == {"device": "cpu", "precision": "fp32"}
    assert all(line in text for line in report["plan"]["steps"])
    for part in ("matmul 1x30x64", "dense", "tanh", "float32 [1, 30] in output 0", "in weight 0"):
        assert part in text


def test_the_default_is_a_gpu_whose_products_are_padded(explain):
    report = explain(DENSE, "--plan", "--precision", "fp16", "--json")
    steps = "\n".join(report["plan"]["steps"])
    assert report["target"] == {"device": "cuda", "precision": "fp16"}
    assert "matmul 1x32x64" in steps and "float16" in steps
    assert "accuracy" not in report


def test_the_graph_is_that_of_the_pass_named(explain):
    def graph(name):
        report = explain(DENSE, "--after", name, "--precision", "fp16", "--json")
        return "\n".join(report["graph"]["values"])

    assert "matmul" in graph("lower") and "float16" not in graph("lower")
    assert "float16" in graph("precision")


def test_only_the_attempt_that_made_the_plan_is_shown(explain, tmp_path):
    """The attempt to batch it by rows fails."""
    nodes = [node("ReduceMean", "x", "mean", axes=[0]), node("Sub", "x mean", "y")]
    model = make_model(nodes, [X], [tensor("y", ["batch", 64])])
    np.save(tmp_path / "x.npy", np.ones((5, 64), np.float32))
    values = explain(model, tmp_path / "x.npy", "--after", "lower", "--json")["graph"]["values"]
    assert [line for line in values if "= input" in line] == ["%0 = input : float32 [5, 64]"]


def test_it_says_why_a_region_was_declined(explain):
    nodes = [
        node("Transpose", "x", "k", perm=[0, 2, 1]),
        node("MatMul", "x k", "s", name="scores"),
        node("Softmax", "s", "p", axis=-1),
        node("MatMul", "p x", "y"),
    ]
    ports = [[tensor(name, ["batch", 32, 2048])] for name in "xy"]
    text = explain(make_model(nodes, *ports), "--plan", "--precision", "fp16")
    assert "declined: no attention for" in text


def test_the_zeros_of_a_scatter_lie_beside_an_earlier_kernel(explain):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Softmax", "p", "nodes"),
        node("Transpose", "nodes", "turned"),
        node("MatMul", "nodes turned", "messages"),
        node("Shape", "messages", "shape"),
        node("ConstantOfShape", "shape", "zeros"),
        node("ScatterElements", "zeros ends messages", "y", reduction="add"),
    ]
    inputs = [tensor("x", [4000, 64]), tensor("ends", [4000, 4000], np.int64)]
    model = make_model(nodes, inputs, [tensor("y", None)], W, 18)
    steps = "\n".join(explain(model, "--plan", "--json")["plan"]["steps"])
    order = re.findall(r"\d+: (kernel 16000000$|matmul 4000x4000|scatter)", steps, re.MULTILINE)
    assert order[order.index("scatter") - 2 :][:2] == ["kernel 16000000", "matmul 4000x4000"]


@pytest.mark.parametrize(("result", "units"), [("sum", 32), ("doubled", 8)])
def test_copies_bound_a_batch_less_if_they_may_be_a_state(explain, result, units):
    nodes = [node("Add", "x h", "sum"), node("Concat", "sum sum", "doubled", axis=1)]
    inputs = [tensor("x", ["n", 1]), tensor("h", ["n", 32768])]
    model = make_model(nodes, inputs, [tensor(result, None)])
    assert explain(model, "--plan", "--json")["plan"]["max_batch"] == units


def test_a_reason_calls_the_number_of_rows_n(explain, tmp_path):
    """The exporter has built the example's length into a shape."""
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Mul", "rows two", "heads"),
        node("Concat", "heads rest", "shape", axis=0),
        node("Reshape", "x shape", "y"),
    ]
    sizes = {"two": np.array([2]), "rest": np.array([21, 4])}
    model = make_model(nodes, [tensor("x", ["n", "t", 8])], [tensor("y", None)], sizes)
    np.save(tmp_path / "x.npy", np.ones((2, 21, 8), np.float32))
    text = explain(model, tmp_path / "x.npy")
    assert re.search(r"cannot reshape \[N, \d+, 8\] to \[2N, 21, 4\]", text), text


def test_mistakes_are_explained(explain):
    assert "expected one of lower, batch" in explain(DENSE, "--after", "nothing", code=3)
    assert "--device needs" in explain(DENSE, "--device", "cpu", code=2)


def test_a_name_cannot_forge_a_line(explain):
    model = make_model([node("MatMul", "x w", "y", name="a\nb\x1b[2J")], [X], [Y], W)
    text = explain(model, "--plan", "--after", "lower")
    assert text.count("a?b?[2J") >= 2 and "\x1b" not in text and "\nb" not in text
