"""Large weights in external data, which the CPU backend reads where the model holds them."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from harness import assert_outputs_close, make_model, node, normal, reference, tensor
from test_model_directory import await_versions

WIDTH, LAYERS = 1024, 16
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYERS


def save(folder, seed, layers=LAYERS):
    """Half of the layers have their weights transposed, as PyTorch's have."""
    random = np.random.default_rng(seed)
    nodes, weights = [], {}
    for i in range(layers):
        weights[f"w{i}"] = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        nodes += [
            node("Gemm", f"x{i} w{i}", f"s{i}", transB=i % 2),
            node("Tanh", f"s{i}", f"x{i + 1}"),
        ]
    ports = [[tensor(f"x{i}", ["rows", WIDTH])] for i in (0, layers)]
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(make_model(nodes, *ports, weights), path, save_as_external_data=True, location="data")
    return path


def test_loading_takes_well_under_twice_the_weights(start_daemon, tmp_path):
    path, inputs = save(tmp_path / "net", 0), {"x0": normal(0, 2, WIDTH)}
    empty = start_daemon(device="cpu")
    if re.search("lib[at]san", Path(f"/proc/{empty.process.pid}/maps").read_text()):
        pytest.skip("a sanitizer has memory of its own")
    daemon = start_daemon({"net": path}, device="cpu")
    assert_outputs_close(daemon.model("net").infer(inputs), reference(path)(inputs))
    peak_bytes = daemon.memory_bytes("VmHWM") - empty.memory_bytes("VmHWM")
    assert WEIGHT_BYTES < peak_bytes < 1.5 * WEIGHT_BYTES


def test_each_version_answers_with_its_own_weights(start_daemon, device, tmp_path):
    daemon, inputs = start_daemon(device=device), {"x0": normal(0, 2, WIDTH)}
    (daemon.models / "net").mkdir()
    for version in range(1, 5):
        folder = save(tmp_path / str(version), version, layers=2).parent
        expected = reference(folder / "model.onnx")(inputs)
        folder.rename(daemon.models / "net" / folder.name)
        await_versions(daemon, "net", list(range(max(version - 1, 1), version + 1)))
        assert_outputs_close(daemon.model("net").infer(inputs), expected)
