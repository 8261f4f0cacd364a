"""What the Python package adds to a call: its median, less that of the same call from C.

PATH=build/bin:$PATH PYTHONPATH=build/python:tests/system python3 tests/bench/binding_overhead.py
"""

import json
import statistics
import time
from collections.abc import Callable

import numpy as np

import gpud
from harness import Daemon, make_model, node, tensor

ROUNDS, CALLS = 7, 5_000


def median_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(CALLS):
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1000


def main() -> None:
    net = make_model([node("Relu", "x", "y")], [tensor("x", ["n", 84])], [tensor("y", ["n", 84])])
    with Daemon({"net": net}) as daemon, gpud.connect(daemon.socket) as client:
        model, x = client.model("net"), np.ones((1, 84), np.float32)
        inputs, outputs = ({name: client.buffer((1, 84)).array} for name in "xy")
        calls = {
            "model(x)": lambda: model(x),
            "infer() with buffers": lambda: model.infer(inputs, outputs),
        }
        times: dict[str, list[float]] = {name: [] for name in ("C", *calls)}
        for _ in range(ROUNDS):
            report = json.loads(daemon.cli("bench", "net", "--seconds", 0.2, "--json").stdout)
            times["C"].append(report["latency_us"]["median"])
            for name, call in calls.items():
                times[name].append(median_us(call))
    for name, rounds in times.items():
        print(f"{name}: {statistics.median(rounds):.1f} us")


if __name__ == "__main__":
    main()
