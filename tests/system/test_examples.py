"""The first program and the demo, against the model that is in the repository."""

import os
import re
import subprocess

import numpy as np
import pytest

from harness import find_program, reference
from harness.programs import PATIENCE_S, ROOT, find_library

EXAMPLES = ROOT / "client" / "examples"
DIGITS = EXAMPLES / "digits"


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({"digits": DIGITS / "digits.onnx"}, device=device)


def run(*command, server):
    env = {**os.environ, "GPUD_SERVER": str(server)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)


def run_demo(daemon, images=DIGITS / "images.csv", labels=DIGITS / "labels.csv"):
    program = find_program("gpud").parents[1] / "examples" / "digits"
    return run(program, images, labels, server=daemon.socket)


def expected_probabilities(images):
    pixels = np.reshape(images, (-1, 64)).astype(np.float32)
    return reference(DIGITS / "digits.onnx")({"pixels": pixels})["probabilities"]


@pytest.mark.parametrize("compiler", ["cc -std=c99", "c++ -std=c++11 -xc++"])
def test_the_first_program_is_short_and_needs_only_the_library(daemon, tmp_path, compiler):
    source, program, folder = EXAMPLES / "first.c", tmp_path / "first", find_library().parent
    assert len(source.read_text().splitlines()) <= 20
    flags = [f"-I{ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lgpud"]
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    subprocess.run([*compiler.split(), *warnings, source, *flags, "-o", program], check=True)

    stroke = np.zeros((8, 8))
    stroke[:, 3:5] = 16
    done = run(program, server=daemon.socket)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"P(it is a 1) = {expected_probabilities(stroke)[0, 1]:.3f}\n"

    done = run(program, server=daemon.folder / "absent.sock")
    assert done.returncode == 1
    assert "absent.sock" in done.stderr


@pytest.mark.threaded
def test_the_demo_is_as_accurate_as_onnx_runtime(daemon, device):
    images = np.loadtxt(DIGITS / "images.csv", delimiter=",")
    accuracy = np.mean(
        expected_probabilities(images).argmax(1) == np.loadtxt(DIGITS / "labels.csv")
    )
    assert accuracy > 0.95

    before = daemon.client.report("status")
    done = run_demo(daemon)
    assert done.returncode == 0, done.stderr
    after = daemon.client.report("status")
    assert f"in {after['requests'] - before['requests']} calls" in done.stdout
    assert re.search(rf"accuracy +{accuracy:.2%}\n", done.stdout)
    assert re.search(rf"mean batch +{after['units'] / after['batches']:.1f}\n", done.stdout)
    assert re.search(rf"device +{device} ", done.stdout)


def test_the_demo_refuses_the_wrong_files(daemon):
    done = run_demo(daemon, labels=DIGITS / "images.csv")
    assert done.returncode == 1
    assert "images.csv:1: expected" in done.stderr
