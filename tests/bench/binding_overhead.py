"""Times a tiny call on the CPU backend from C and from Python, to show what the package adds.

PATH=build/bin:$PATH PYTHONPATH=build/python python3 tests/bench/binding_overhead.py
"""

import json
import statistics

import numpy as np

import gpud
from common import median_us
from harness import Daemon, make_model, node, tensor

ROUNDS, CALLS = 7, 5_000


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
                times[name].append(median_us([call], CALLS))
    for name, rounds in times.items():
        print(f"{name}: {statistics.median(rounds):.1f} us")


if __name__ == "__main__":
    main()
