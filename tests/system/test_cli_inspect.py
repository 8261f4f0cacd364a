"""`gpud-cli inspect` explains a file with no daemon."""

import json

import numpy as np
import pytest

from harness import make_model, node, run_cli, tensor

X, Y = tensor("x", ["batch", 64]), tensor("y", ["batch", 64])
W = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
DENSE = make_model([node("MatMul", "x w", "y")], [X], [Y], {"w": W})


@pytest.fixture
def inspect(tmp_path):
    def run(model, *words, code=0, stdin=b""):
        """The text and the JSON."""
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        text, report = (
            run_cli("inspect", path, *words, *form, stdin=stdin, check=False)
            for form in ([], ["--json"])
        )
        assert (text.returncode, report.returncode) == (code, code), text.stderr
        return text.stdout, json.loads(report.stdout)

    return run


def test_it_describes_ports_parameters_and_memory(inspect):
    text, report = inspect(DENSE)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 64]}]
    assert (report["parameters"], report["memory"]["weight_bytes"]) == (W.size, W.nbytes)
    assert (report["batching"], report["unsupported"]) == ("rows", [])
    for part in ("y: float32 [batch, 64]", "4096 (16.0 KiB)", "by rows", "for each row"):
        assert part in text


def test_it_says_why_rows_cannot_be_batched(inspect):
    nodes = [node("ReduceMean", "x", "mean", axes=[0], name="centre"), node("Sub", "x mean", "y")]
    text, report = inspect(make_model(nodes, [X], [Y]))
    assert report["batching"] == "requests"
    assert f"by whole requests: {report['batching_reason']}" in text


def test_it_lists_every_unsupported_node(inspect):
    nodes = [node(f"Odd{i}", f"t{i}" if i else "x", f"t{i + 1}", name=f"n{i}") for i in range(40)]
    text, report = inspect(make_model([*nodes, node("Relu", "t40", "y")], [X], [Y]), code=5)
    assert report["error"]["status"] == "unsupported"
    assert len(report["unsupported"]) == 40
    for i, line in enumerate(report["unsupported"]):
        assert f"Odd{i}" in line and f"n{i}" in line and line in text


def test_it_groups_refusals_by_operator_and_suggests_remedies(inspect):
    nodes = [node("StringSplit", f"t{i}" if i else "x", f"t{i + 1}") for i in range(30)]
    text, report = inspect(make_model([*nodes, node("Odd", "t30", "y")], [X], [Y]), code=5)
    groups = [(group["operator"], group["count"]) for group in report["refusals"]]
    assert groups == [("StringSplit", 30), ("Odd", 1)]
    assert text.count("(StringSplit)") == 1
    for part in ("in 29 more", "process the text in the caller", "define it as a function"):
        assert part in text


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("fp32", 0, 0), ("fp16", 1e-4, 1e-3), ("bf16", 1e-3, 8e-3)]
)
def test_it_measures_the_error_of_a_precision(inspect, precision, low, high):
    text, report = inspect(DENSE, "--precision", precision)
    (error,) = report["accuracy"]["outputs"]
    assert low <= error["relative_error"] <= high
    assert f"{precision} against fp32, on random inputs" in text


def test_it_shows_an_overflow_on_given_inputs(inspect):
    text, report = inspect(DENSE, "--precision=fp16", "-", stdin=json.dumps([1e6] * 64).encode())
    assert report["accuracy"]["inputs"] == "given"
    assert report["accuracy"]["outputs"][0]["relative_error"] is None
    assert "an infinity or a NaN" in text


def test_it_refuses_what_it_cannot_use(inspect):
    assert inspect(b"\xff not a model", code=3)[1]["error"]["status"] == "invalid"
    assert "'fp8'" in inspect(DENSE, "--precision", "fp8", code=2)[1]["error"]["message"]
    assert "[1, 2]" in inspect(DENSE, "-", stdin=b"1,2", code=3)[1]["error"]["message"]


def test_a_byte_that_is_not_utf8_spares_the_letters_beside_it(tmp_path):
    path = tmp_path / "réseau-\udcff.onnx"
    path.write_bytes(DENSE.SerializeToString())
    report = json.loads(run_cli("inspect", path, "--json").stdout)
    assert report["file"] == str(tmp_path / "réseau-?.onnx")
