"""Finds the programs, the library, the GPU and the third-party models."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

ROOT = Path(__file__).resolve().parents[3]

# Only a hang lasts this long, even under a sanitizer on a busy machine.
PATIENCE_S = 300


def find_program(name: str) -> Path:
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"{name} is not on PATH; build it and add build/bin to PATH")
    return Path(path).resolve()


def find_library() -> Path:
    named = os.environ.get("GPUD_LIBRARY")
    return Path(named) if named else find_program("gpud").parents[1] / "lib" / "libgpud.so"


def has_gpu() -> bool:
    """Is NVIDIA's driver here, on Linux or under WSL?"""
    return Path("/dev/nvidiactl").exists() or Path("/usr/lib/wsl/lib/libcuda.so").exists()


def shared_models() -> Path | None:
    """The folder of third-party models, which are not part of the repository."""
    folder = Path(os.environ.get("GPUD_SHARED") or ROOT.parent / "shared") / "models"
    return folder.resolve() if folder.is_dir() else None


def run_cli(
    *arguments: object, stdin: bytes = b"", check: bool = True
) -> subprocess.CompletedProcess[str]:
    """Runs gpud-cli. With `check`, it must succeed. It may never crash."""
    command = [str(word) for word in (find_program("gpud-cli"), *arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, timeout=PATIENCE_S, check=False
    )
    out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    crashed = done.returncode < 0 or "Sanitizer" in err or "runtime error:" in err
    if crashed or (check and done.returncode != 0):
        raise AssertionError(f"{' '.join(command)} exited with {done.returncode}:\n{err}")
    return subprocess.CompletedProcess(command, done.returncode, out, err)


def plan_steps(model: ModelProto, call: Mapping[str, NDArray[Any]], precision: str) -> str:
    """What `gpud-cli inspect --plan` prints of a GPU's steps for this call."""
    with tempfile.TemporaryDirectory() as folder:
        path, inputs = Path(folder, "model.onnx"), Path(folder, "inputs.npz")
        path.write_bytes(model.SerializeToString())
        np.savez(inputs, allow_pickle=False, **call)
        done = run_cli("inspect", path, inputs, "--plan", "--precision", precision, "--json")
    return "\n".join(json.loads(done.stdout)["plan"]["steps"])


def find_python_package() -> Path:
    """The folder in which the build leaves the package gpud."""
    return find_library().parents[1] / "python"
