"""ONNX's own test cases, as onnx 1.21.0 ships them.

Later releases leave the files out. `python onnx_cases.py cases.tar.xz` packs them for a machine
with such a release, where GPUD_ONNX_CASES names the archive.
"""

import os
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from onnx_strings import coded

RELEASE = "1.21.0"
SUITES = ("node", "pytorch-converted", "pytorch-operator")
INSTALLED = Path(onnx.__file__).parent / "backend" / "test" / "data"

# The tolerances of ONNX's runner, which no case of these suites overrides.
RTOL, BFLOAT16_RTOL, ATOL = 1e-3, 2**-6, 1e-7

SERVED_AS = {
    ("float8", "float4"): "float32",
    ("int4", "int2"): "int8",
    ("uint4", "uint2"): "uint8",
}

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def suite(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return f"{self.suite}.{self.folder.name.removeprefix('test_')}"

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def samples(self) -> bool:
        """Its stored outputs are one draw of NumPy's generator."""
        return "bernoulli" in self.name

    @property
    def has_inexact_data(self) -> bool:
        """Its stored result has 1.9e-7 where 0 is right, which is beyond ATOL."""
        return "dft_inverse" in self.name

    def check(self, infer: Callable[[Arrays], Arrays]) -> None:
        graph = onnx.load(self.model).graph
        weights = {weight.name for weight in graph.initializer}
        inputs = [port.name for port in graph.input if port.name not in weights]
        data_sets = sorted(self.folder.glob("test_data_set_*"))
        assert data_sets
        for folder in data_sets:
            actual = infer(read_tensors(folder, "input", inputs))
            expected = read_tensors(folder, "output", [port.name for port in graph.output])
            if self.has_inexact_data:
                expected = exact_inverse_dft(read_tensors(folder, "input", inputs)["x"])
            for name, wanted in expected.items():
                self.compare(actual[name], wanted)

    def compare(self, actual: NDArray[Any], expected: NDArray[Any]) -> None:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
            f"got {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
        )
        if self.samples:
            assert np.isin(actual, (0, 1)).all()
        elif expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = BFLOAT16_RTOL if expected.dtype.name == "bfloat16" else RTOL
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, ATOL)


def exact_inverse_dft(x: NDArray[Any]) -> Arrays:
    y = np.fft.ifft(x[..., 0].astype(float) + 1j * x[..., 1], axis=1)
    return {"y": np.stack([y.real, y.imag], -1).astype(x.dtype)}


def as_served(tensor: onnx.TensorProto) -> NDArray[Any]:
    """A type that gpud serves in a wider one is widened, which changes no value."""
    array = numpy_helper.to_array(tensor)
    for prefixes, dtype in SERVED_AS.items():
        if array.dtype.name.startswith(prefixes):
            return array.astype(dtype)
    return array


def read_tensors(folder: Path, kind: str, names: list[str]) -> Arrays:
    paths = {name: folder / f"{kind}_{i}.pb" for i, name in enumerate(names)}
    return coded({name: as_served(onnx.load_tensor(path)) for name, path in paths.items()})


def find_cases(scratch: Path) -> list[Case]:
    """Empty if there are none to be had. An archive is unpacked into `scratch`."""
    if archive := os.environ.get("GPUD_ONNX_CASES"):
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(scratch)
    elif onnx.__version__ != RELEASE:
        return []
    root = scratch if archive else INSTALLED
    return [Case(folder) for suite in SUITES for folder in sorted((root / suite).glob("test_*"))]


def pack(archive: str) -> None:
    if onnx.__version__ != RELEASE:
        sys.exit(f"packing needs onnx {RELEASE}, not {onnx.__version__}")
    with tarfile.open(archive, "w:xz") as tar:
        for suite in SUITES:
            tar.add(INSTALLED / suite, suite)


if __name__ == "__main__":
    pack(sys.argv[1])
