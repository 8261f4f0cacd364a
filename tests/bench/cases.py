"""The inputs that are sent in turn to a network, and the outputs that they should give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import Record, load_arrays, save_arrays
from harness import TOLERANCES, Arrays, assert_close, reference, relative_error, shared_models
from networks import NETWORKS, as_tuple, build, export

CASE_COUNT = 4


@dataclass(frozen=True)
class TrainedModel:
    """A third party's ONNX file. PyTorch cannot run it, so ONNX Runtime gives its outputs."""

    input: str
    row_shape: tuple[int, ...]
    rows: tuple[int, ...]


TRAINED = {
    "rl-mjp-go1": TrainedModel("obs", (48,), (1,)),
    "az-connect4-zero": TrainedModel("board", (2, 6, 7), (1, 64, 1024)),
}


def stack(names: Sequence[str], cases: Sequence[Sequence[Tensor]]) -> Arrays:
    """From each case's tensors to each tensor's cases."""
    stacked = [torch.stack(tensor).cpu().numpy() for tensor in zip(*cases, strict=True)]
    return dict(zip(names, stacked, strict=True))


@dataclass(frozen=True)
class Cases:
    """One network at one size. Each array has an axis over the cases in front."""

    folder: Path
    network: str
    rows: int

    def __str__(self) -> str:
        return f"{self.network} x {self.rows}"

    def path(self, kind: str) -> Path:
        return self.folder / f"{self.network}.{self.rows}.{kind}.npz"

    def model(self) -> Path:
        """The ONNX file. It is exported if it is not there."""
        if self.network not in TRAINED:
            return export(self.network, self.folder)
        if (shared := shared_models()) is None:
            raise FileNotFoundError(f"set GPUD_SHARED to a folder with models/{self.network}")
        return shared / self.network / "model.onnx"

    def first(self) -> Arrays:
        return {name: each[0] for name, each in load_arrays(self.path("inputs")).items()}

    def write(self) -> None:
        """Does nothing if the files are there."""
        if self.path("expected").exists():
            return
        inputs, expected = self.run_onnxruntime() if self.network in TRAINED else self.run_float64()
        save_arrays(self.path("inputs"), inputs)
        save_arrays(self.path("expected"), expected)

    def run_onnxruntime(self) -> tuple[Arrays, Arrays]:
        model, run = TRAINED[self.network], reference(self.model())
        random = np.random.default_rng(0).random((CASE_COUNT, self.rows, *model.row_shape))
        inputs = (random < 0.3).astype(np.float32)
        answers = [run({model.input: x}) for x in inputs]
        return {model.input: inputs}, {n: np.stack([a[n] for a in answers]) for n in answers[0]}

    def run_float64(self) -> tuple[Arrays, Arrays]:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network, exact = NETWORKS[self.network], build(self.network).to(device).double()
        torch.manual_seed(1)
        inputs = [as_tuple(network.draw(self.rows)) for _ in range(CASE_COUNT)]

        def widen(x: Tensor) -> Tensor:
            return x.to(device, torch.double if x.is_floating_point() else x.dtype)

        with torch.no_grad():
            answers = [as_tuple(exact(*map(widen, each))) for each in inputs]
        return stack(network.inputs, inputs), stack(network.outputs, answers)

    def check(self, outputs: Arrays, precision: str) -> Record:
        """The largest error relative to the norm, and the reason if an output is wrong."""
        record: Record = {}
        errors = []
        for name, expected in load_arrays(self.path("expected")).items():
            actual, wanted = np.concatenate(outputs[name]), np.concatenate(expected)
            try:
                assert_close(actual, wanted, TOLERANCES[precision], name)
            except AssertionError as error:
                record.setdefault("failure", str(error))
            same_shape = actual.shape == wanted.shape
            errors.append(relative_error(actual, wanted) if same_shape else np.nan)
        return record | ({"error": max(errors)} if np.isfinite(errors).all() else {})
