"""Measures how load time and host memory grow with a model's nodes and weights.

A time runs from starting gpud to its first answer, and is the best of three. Memory is the
daemon's peak resident size. The first line, one small layer, shows what is not the model's.
It exits with 1 if a model ten times as large costs over twenty times as much of either.
The models need 1.1 GB in the temporary folder. gpud must be on PATH.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from common import Record, make_parser, print_table, write_json
from harness import Arrays, Daemon, assert_outputs_close, make_model, node, reference, tensor

# Layers and their width. Each layer has four nodes, and 10 MB of weights at a width of 1,581.
MODELS = {
    "4 nodes": (1, 16),
    "1,000 nodes": (250, 16),
    "10,000 nodes": (2500, 16),
    "100 MB": (10, 1581),
    "1 GB": (100, 1581),
}
ATTEMPTS = 3
TENFOLD = {"1,000 nodes": "10,000 nodes", "100 MB": "1 GB"}
MAX_GROWTH = 20


def write_tower(path: Path, layers: int, width: int) -> None:
    """Residual layers, which add so little that the values stay in range at any depth."""
    random = np.random.default_rng(0)
    nodes, weights = [], {"gain": np.array(1 / layers, np.float32)}
    for i in range(layers):
        weights[f"w{i}"] = random.standard_normal((width, width), np.float32) / width**0.5
        weights[f"b{i}"] = random.standard_normal(width, np.float32)
        nodes += [
            node("Gemm", f"x{i} w{i} b{i}", f"sum{i}", transB=1),
            node("Tanh", f"sum{i}", f"bent{i}"),
            node("Mul", f"bent{i} gain", f"change{i}"),
            node("Add", f"x{i} change{i}", f"x{i + 1}"),
        ]
    ports = [[tensor(f"x{i}", ["rows", width])] for i in (0, layers)]
    onnx.save(make_model(nodes, ports[0], ports[1], weights), path)


def load(path: Path, device: str, inputs: Arrays, expected: Arrays) -> Record:
    start = time.perf_counter()
    with Daemon({"tower": path}, device=device) as daemon:
        outputs = daemon.model("tower").infer(inputs)
        seconds = time.perf_counter() - start
        assert_outputs_close(outputs, expected)
        return {
            "seconds": seconds,
            "peak_mb": daemon.memory_bytes("VmHWM") / 1e6,
            "serving_mb": daemon.memory_bytes() / 1e6,
        }


def measure(layers: int, width: int, device: str) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tower.onnx"
        write_tower(path, layers, width)
        inputs = {"x0": np.ones((1, width), np.float32)}
        expected = reference(path)(inputs)
        attempts = [load(path, device, inputs, expected) for _ in range(ATTEMPTS)]
    return min(attempts, key=lambda attempt: attempt["seconds"])


def main() -> int:
    arguments = make_parser(__doc__).parse_args()
    results = {name: measure(*size, arguments.device) for name, size in MODELS.items()}
    write_json(arguments.json, {"device": arguments.device, "results": results})
    rows = [
        [name, f"{r['seconds']:.2f}", f"{r['peak_mb']:,.0f}", f"{r['serving_mb']:,.0f}"]
        for name, r in results.items()
    ]
    print_table([["model", "seconds", "peak MB", "serving MB"], *rows])
    return any(
        results[large][cost] > MAX_GROWTH * results[small][cost]
        for small, large in TENFOLD.items()
        for cost in ("seconds", "peak_mb")
    )


if __name__ == "__main__":
    sys.exit(main())
