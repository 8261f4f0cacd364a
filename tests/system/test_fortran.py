"""The Fortran module, and the program on its page of the manual."""

import os
import shutil
import subprocess

import onnx
import pytest

from harness import make_model, node, tensor
from harness.programs import PATIENCE_S, ROOT, find_library
from test_docs import DIGITS, blocks

pytestmark = pytest.mark.skipif(not shutil.which("gfortran"), reason="no gfortran on PATH")

SOURCES = ROOT / "client/fortran"
FLAGS = ["-std=f2018", "-Wall", "-Werror", "-fopenmp", "-fcheck=all"]
ROWS = ["n", 4]


@pytest.fixture(scope="module")
def run(start_module_daemon, tmp_path_factory):
    pair = make_model(
        [node("Add", "a b", "sum"), node("Sub", "a b", "difference")],
        [tensor("a", ROWS), tensor("b", ROWS)],
        [tensor("sum", ROWS), tensor("difference", ROWS)],
    )
    daemon = start_module_daemon({"pair": pair, "digits": DIGITS / "digits.onnx"})
    folder, library = tmp_path_factory.mktemp("fortran"), find_library().parent
    modules = [SOURCES / "gpud_c.f90", SOURCES / "gpud.f90"]
    subprocess.run(["gfortran", *FLAGS, "-c", *modules], cwd=folder, check=True)

    def build_and_run(source, *arguments):
        linked = ["gpud_c.o", "gpud.o", f"-L{library}", f"-Wl,-rpath,{library}", "-lgpud"]
        subprocess.run(["gfortran", *FLAGS, source, *linked], cwd=folder, check=True)
        env = os.environ | {"GPUD_SERVER": str(daemon.socket)}
        command = [folder / "a.out", *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)

    return build_and_run


def test_calls_and_their_failures(run, tmp_path):
    index = onnx.helper.make_tensor_value_info("i", onnx.TensorProto.INT64, ["n"])
    best = make_model([node("ArgMax", "x", "i", axis=1, keepdims=0)], [tensor("x", ROWS)], [index])
    onnx.save(best, tmp_path / "best.onnx")
    done = run(SOURCES / "test.f90", tmp_path / "best.onnx")
    assert done.stdout == "passed\n", done.stderr
    assert done.returncode != 0
    assert "gpud: the model" in done.stderr


def test_the_manuals_program_reads_a_one(run, tmp_path):
    (tmp_path / "first.f90").write_text(blocks("fortran.md", "fortran")[0])
    done = run(tmp_path / "first.f90")
    assert done.stdout.split() == ["1"] * 3, done.stderr
