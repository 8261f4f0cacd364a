"""Measures how load time and host memory grow with a model's nodes and with its weights.

It needs build/bin on PATH. It exits with 1 if a model ten times as large costs over twenty times
as much of either.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

from harness import Daemon, make_model, node, tensor

MAX_GROWTH = 20

# The name, the number of layers and their width. A layer has five nodes.
PAIRS = (
    (("1,000 nodes", 200, 16), ("10,000 nodes", 2000, 16)),
    (("100 MB of weights", 4, 2500), ("1 GB of weights", 40, 2500)),
)


def network(layers: int, width: int) -> onnx.ModelProto:
    nodes = []
    for i in range(layers):
        nodes += [
            node("MatMul", f"x{i} w{i}", f"product{i}"),
            node("Tanh", f"product{i}", f"change{i}"),
            node("Shape", f"x{i}", f"shape{i}"),
            node("Add", f"x{i} change{i}", f"sum{i}"),
            node("Reshape", f"sum{i} shape{i}", f"x{i + 1}"),
        ]
    weights = {f"w{i}": np.full((width, width), i / width, np.float32) for i in range(layers)}
    ends = [[tensor(f"x{i}", ["batch", width])] for i in (0, layers)]
    return make_model(nodes, ends[0], ends[1], weights)


def measure(name: str, layers: int, width: int) -> tuple[float, float]:
    """Returns the seconds until the first answer, and the peak of resident memory in MB."""
    daemon = Daemon({"net": network(layers, width)})
    start = time.monotonic()
    with daemon:
        daemon.model("net").infer({"x0": np.zeros((1, width), np.float32)})
        seconds = time.monotonic() - start
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    peak, now = (int(kib) * 1024 / 1e6 for kib in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
    print(f"{name:18} {seconds:6.2f} s   peak {peak:5.0f} MB   afterwards {now:5.0f} MB")
    return seconds, peak


def main() -> None:
    growth = []
    for small, large in PAIRS:
        before = measure(*small)
        growth += list(np.divide(measure(*large), before))
    sys.exit(bool(max(growth) > MAX_GROWTH))


if __name__ == "__main__":
    main()
