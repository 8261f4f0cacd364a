"""The Fortran module, and the program on its page of the manual."""

import os
import re
import shutil
import subprocess
from collections import Counter

import onnx
import pytest

from harness import find_program, make_model, node, tensor
from harness.programs import PATIENCE_S, ROOT, find_library
from test_docs import DIGITS, blocks

pytestmark = pytest.mark.skipif(not shutil.which("gfortran"), reason="no gfortran on PATH")

SOURCES = ROOT / "client/fortran"
FLAGS = ["-std=f2018", "-Wall", "-Werror", "-fopenmp", "-fcheck=all"]
ROWS = ["n", 4]


@pytest.fixture(scope="module")
def compile_source(tmp_path_factory):
    folder, library = tmp_path_factory.mktemp("fortran"), find_library().parent
    modules = [SOURCES / "gpud_c.f90", SOURCES / "gpud.f90"]
    subprocess.run(["gfortran", *FLAGS, "-c", *modules], cwd=folder, check=True)

    def build(source):
        linked = ["gpud_c.o", "gpud.o", f"-L{library}", f"-Wl,-rpath,{library}", "-lgpud"]
        subprocess.run(["gfortran", *FLAGS, source, *linked], cwd=folder, check=True)
        return folder / "a.out"

    return build


@pytest.fixture(scope="module")
def run(start_module_daemon, compile_source):
    pair = make_model(
        [node("Add", "a b", "sum"), node("Sub", "a b", "difference")],
        [tensor("a", ROWS), tensor("b", ROWS)],
        [tensor("sum", ROWS), tensor("difference", ROWS)],
    )
    daemon = start_module_daemon({"pair": pair, "digits": DIGITS / "digits.onnx"})

    def build_and_run(source, *arguments):
        env = os.environ | {"GPUD_SERVER": str(daemon.socket)}
        command = [compile_source(source), *arguments]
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


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def test_the_slurm_script_gives_each_gpu_a_daemon_that_ends_with_the_job(compile_source, tmp_path):
    """The test stands in for srun, files for MPI_Barrier, and the CPU for the two GPUs."""
    source = blocks("fortran.md", "fortran")[0]
    assert "gpud_connect(client)" in source
    (tmp_path / "first.f90").write_text(source.replace("(client)", "(client, wait=120.0)", 1))
    (tmp_path / "models").mkdir()
    shutil.copy(DIGITS / "digits.onnx", tmp_path / "models")
    write_script(tmp_path / "rank.sh", blocks("fortran.md", "console")[-1])
    write_script(
        tmp_path / "gpud",
        f'#!/bin/bash\necho "$@" >> started\nexec {find_program("gpud")} "${{@/cuda:?/cpu}}"\n',
    )
    write_script(
        tmp_path / "simulation",
        f'#!/bin/bash\n{compile_source(tmp_path / "first.f90")}\necho "$GPUD_SERVER" >> done\n'
        "until (($(wc -l < done) == 5)); do sleep 0.02; done\n",
    )
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_GPUS_ON_NODE": "2"}
    env = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen("./rank.sh", env=env | {"SLURM_LOCALID": str(rank)}, **options)
        for rank in range(5)
    ]
    # A daemon holds its rank's output open until it ends.
    for rank in ranks:
        assert rank.communicate(timeout=PATIENCE_S)[0].split() == ["1"] * 3
        assert rank.returncode == 0
    started = (tmp_path / "started").read_text()
    assert sorted(re.findall(r"cuda:\d", started)) == ["cuda:0", "cuda:1"]
    sockets = Counter((tmp_path / "done").read_text().split())
    assert sorted(sockets.values()) == [2, 3]
    assert not any(map(os.path.exists, sockets))
