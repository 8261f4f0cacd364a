"""The inputs that are sent in turn to a network, and the outputs that they give in float64."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common import Record, load_arrays, save_arrays
from harness import TOLERANCES, Arrays, assert_close, relative_error
from networks import NETWORKS, as_tuple, build

CASE_COUNT = 4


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

    def write(self) -> None:
        """Does nothing if the files are there."""
        if self.path("expected").exists():
            return
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network, exact = NETWORKS[self.network], build(self.network).to(device).double()
        inputs = [network.draw(self.rows) for _ in range(CASE_COUNT)]
        with torch.no_grad():
            wide = [x.double() if x.is_floating_point() else x for x in inputs]
            answers = [as_tuple(exact(x.to(device))) for x in wide]
        stacked = [torch.stack(output).cpu().numpy() for output in zip(*answers, strict=True)]
        save_arrays(self.path("inputs"), {"x": torch.stack(inputs).numpy()})
        save_arrays(self.path("expected"), dict(zip(network.outputs, stacked, strict=True)))

    def check(self, outputs: Arrays, precision: str) -> Record:
        """The largest error relative to the norm, or the reason why an output is wrong."""
        errors = []
        for name, expected in load_arrays(self.path("expected")).items():
            actual, wanted = np.concatenate(outputs[name]), np.concatenate(expected)
            try:
                assert_close(actual, wanted, TOLERANCES[precision], name)
            except AssertionError as error:
                return {"failure": str(error)}
            errors.append(relative_error(actual, wanted))
        return {"error": max(errors)}
