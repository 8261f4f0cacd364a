"""What states, leagues, the result cache, reproducible models and ordinary arrays cost or gain.

Each line is a ratio of two rates of 128 callers from C, whose sampled answers must agree.

PATH=build/bin:$PATH python3 tests/bench/search.py
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

from harness import Daemon, assert_close, find_program, make_model, node, tensor

RANDOM = np.random.default_rng(0)
OPPONENTS = 64


def stack(
    x: list[int], width: int, layers: int, carries: bool = False, stride: int = 1
) -> onnx.ModelProto:
    """Dense layers, or convolutions of an image `x`. The first may add the carried last one."""
    image = x[1:]
    nodes, weights, last = [], {}, "x"
    for i in range(layers):
        shape = (width, width if i else x[0], *[3] * len(image))
        weights[f"w{i}"] = RANDOM.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        strides = [1 if i else stride] * 2
        attributes = {"pads": [1] * 4, "strides": strides} if image else {"transB": 1}
        nodes.append(node("Conv" if image else "Gemm", f"{last} w{i}", f"p{i}", **attributes))
        if carries and i == 0:
            nodes.append(node("Add", "p0 h", "sum"))
        last = "h_next" if i == layers - 1 else f"a{i}"
        nodes.append(node("Tanh", "sum" if carries and i == 0 else f"p{i}", last))
    nodes += [node("Flatten", last, "flat"), node("ReduceMax", "flat", "y", axes=[1])]
    inputs, outputs = [tensor("x", ["n", *x])], [tensor("y", ["n", 1])]
    if carries:
        inputs.append(tensor("h", ["n", width, *image]))
        outputs.append(tensor("h_next", ["n", width, *image]))
    return make_model(nodes, inputs, outputs, weights)


def median_ms(work: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def measure(daemon: Daemon, seconds: float, small: bool) -> None:
    client = daemon.client

    def compare(title: str, base: list[str], other: list[str]) -> None:
        runs = []
        for mode, *models in (base, other):
            words = [find_program("gpud-search-callers"), daemon.socket, mode, seconds, *models]
            runs.append(json.loads(subprocess.check_output([str(word) for word in words])))
        assert_close(runs[1]["answers"], runs[0]["answers"], 5e-3, title)
        before, after = (run["rate"] for run in runs)
        print(f"{title}: {before} -> {after} calls/s, {after / max(before, 1):.2f} times")

    client.load("recurrent", stack([64], 512, 2, carries=True))
    compare("state of 2 KB", ["host", "recurrent"], ["state", "recurrent"])
    client.load("dynamics", stack([1, 4, 4] if small else [1, 16, 16], 128, 3, carries=True))
    compare("state of a dynamics network", ["host", "dynamics"], ["state", "dynamics"])

    names = [f"past{i}" for i in range(OPPONENTS)]
    left = list(names)
    snapshot_ms = median_ms(lambda: client.snapshot(left.pop(), "recurrent"), OPPONENTS)
    print(f"a snapshot: {snapshot_ms:.2f} ms")
    inputs = {"x": np.zeros((1, 64), np.float32), "h": np.zeros((1, 512), np.float32)}
    left = list(names)
    first_ms = median_ms(lambda: client.model(left.pop()).infer(inputs), OPPONENTS)
    print(f"its first call: {first_ms:.2f} ms")
    compare(f"{OPPONENTS} opponents", ["host", "recurrent"], ["host", *names])

    board = stack([17, 19, 19], *((8, 2) if small else (192, 12)))
    client.load("board", board)
    for mode, share in (("host", "none"), ("repeats", "half")):
        client.load("cached", board, result_cache=2**28)
        compare(f"cache, {share} repeated", [mode, "board"], [mode, "cached"])
    client.load("exact", board, reproducible=True)
    compare("reproducible", ["host", "board"], ["host", "exact"])

    client.load("images", stack([3, 224, 224], *((8, 1) if small else (128, 8)), stride=4))
    model, buffer = client.model("images"), client.buffer((64, 3, 224, 224))
    array = np.ones_like(buffer)
    buffer[:] = array
    assert_close(model.infer({"x": array})["y"], model.infer({"x": buffer})["y"], 5e-3)
    buffer_ms = median_ms(lambda: model.infer({"x": buffer}), 21)
    array_ms = median_ms(lambda: model.infer({"x": array}), 21)
    print(f"38 MB: {buffer_ms:.2f} ms from a buffer, {array_ms:.2f} ms from an ordinary array")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="on the CPU, the networks are smaller")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each measurement")
    options = parser.parse_args()
    small = options.device == "cpu"
    with Daemon(device=options.device, precision="fp32" if small else "fp16") as daemon:
        measure(daemon, options.seconds, small)


if __name__ == "__main__":
    main()
