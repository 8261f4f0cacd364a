"""Third parties' detectors and quantised models, and small files that once gave wrong answers."""

import numpy as np
import pytest

import harness
from harness import assert_outputs_close

SHARED = harness.shared_models()
FOLDERS = [
    path.parent
    for kind in (("cases", "more-models") if SHARED else ())
    for path in sorted((SHARED.parent / kind).glob("*/model.onnx"))
]


def setting(folder, name, default):
    return (folder / name).read_text().strip() if (folder / name).exists() else default


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_outputs_are_the_expected_ones(daemon, folder):
    precision = setting(folder, "precision", "fp32")
    tolerance = float(setting(folder, "tolerance", 2e-2 if precision == "fp16" else 1e-4))
    daemon.cli("load", folder.name, folder / "model.onnx", "--precision", precision)
    with np.load(folder / "inputs.npz") as inputs, np.load(folder / "expected.npz") as expected:
        assert_outputs_close(daemon.model(folder.name).infer(dict(inputs)), expected, tolerance)
