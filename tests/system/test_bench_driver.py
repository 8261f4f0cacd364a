"""The benchmarks' driver can be believed when it says that no answer was wrong."""

import json
import subprocess

import numpy as np
import pytest

from harness import find_program, make_model, node, tensor

CASES = np.random.default_rng(0).standard_normal((4, 1, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    ports = [tensor("x", ["n", 8])], [tensor("y", ["n", 8])]
    return start_module_daemon({"negate": make_model([node("Neg", "x", "y")], *ports)})


def drive(daemon, folder, inputs, *options):
    np.savez(folder / "in.npz", x=inputs)
    words = [find_program("gpud-callers"), "--server", daemon.socket, "negate", folder / "in.npz"]
    words += ["--warm", 0.001, "--seconds", 0.001, "--calls", 20, *options]
    return json.loads(subprocess.check_output([str(word) for word in words]))


@pytest.mark.parametrize(
    ("inputs", "wrong_share"),
    [
        pytest.param(CASES, 0, id="right"),
        pytest.param(CASES[[1, 0, 2, 3]], 0.5, id="two swapped"),
        pytest.param(CASES * np.nan, 1, id="NaN"),
    ],
)
def test_it_counts_wrong_answers(daemon, tmp_path, inputs, wrong_share):
    np.savez(tmp_path / "expected.npz", y=-CASES)
    options = ["--processes", 2, "--threads", 3, "--expected", tmp_path / "expected.npz"]
    report = drive(daemon, tmp_path, inputs, *options)
    assert report["checked"] > report["calls"] >= 2 * 3 * 20
    assert report["wrong"] / report["checked"] == pytest.approx(wrong_share, rel=0.1)


@pytest.mark.parametrize("memory", [[], ["--buffers"]], ids=["malloc", "buffers"])
def test_it_saves_the_answer_to_each_case(daemon, tmp_path, memory):
    drive(daemon, tmp_path, CASES, "--outputs", tmp_path / "out.npz", *memory)
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], -CASES)
