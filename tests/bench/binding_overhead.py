"""What the Python package adds to a call: its median, less that of the same call from C.

PATH=build/bin:$PATH PYTHONPATH=build/python:tests/system python3 tests/bench/binding_overhead.py
"""

import json
import statistics
import time

import numpy as np

import gpud
from harness import Daemon, make_model, node, tensor

ROUNDS, CALLS = 7, 20_000


def python_median_us(model: gpud.Model) -> float:
    x, times = np.ones((1, 84), np.float32), []
    for _ in range(CALLS):
        start = time.perf_counter_ns()
        model(x)
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1000


def main() -> None:
    net = make_model([node("Relu", "x", "y")], [tensor("x", ["n", 84])], [tensor("y", ["n", 84])])
    with Daemon({"net": net}) as daemon, gpud.connect(daemon.socket) as client:
        from_c, from_python = [], []
        for _ in range(ROUNDS):
            report = json.loads(daemon.cli("bench", "net", "--seconds", 0.2, "--json").stdout)
            from_c.append(report["latency_us"]["median"])
            from_python.append(python_median_us(client.model("net")))
    c_us, python_us = statistics.median(from_c), statistics.median(from_python)
    print(f"C {c_us:.1f} us, Python {python_us:.1f} us, difference {python_us - c_us:.1f} us")


if __name__ == "__main__":
    main()
