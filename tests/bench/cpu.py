"""Times gpud's CPU backend beside ONNX Runtime, each on one thread.

gpud is called from another process, and ONNX Runtime inside this one. The two take turns, and
each time is the least of three medians. gpud and gpud-callers must be on PATH.

    cpu.py
    cpu.py --networks resnet50 minilm --rows 1
"""

import statistics
import sys
import time
from collections.abc import Callable

from cases import Cases
from common import Record, load_arrays, make_parser, print_table, run_callers, write_json
from harness import Arrays, Daemon, reference
from networks import NETWORKS, export

TURNS = 3
SECONDS = 0.5
LEAST_CALLS = 8


def median_us(run: Callable[[Arrays], Arrays], inputs: Arrays) -> float:
    times: list[float] = []
    while len(times) < LEAST_CALLS or sum(times) < SECONDS:
        case = {name: cases[len(times) % len(cases)] for name, cases in inputs.items()}
        start = time.perf_counter()
        run(case)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def measure(cases: Cases) -> Record:
    path = export(cases.network, cases.folder)
    cases.write()
    peer, inputs = reference(path), cases.path("inputs")
    own_times, peer_times = [], []
    with Daemon({"net": path}, device="cpu", env={"OPENBLAS_NUM_THREADS": "1"}) as daemon:
        outputs = daemon.folder / "outputs.npz"
        options = ["--calls", LEAST_CALLS, "--seconds", SECONDS, "--outputs", outputs]
        for _ in range(TURNS):
            own_times.append(run_callers(daemon, "net", inputs, *options)["latency_us"]["median"])
            peer_times.append(median_us(peer, load_arrays(inputs)))
        check = cases.check(load_arrays(outputs), "fp32")
    return {"gpud_us": min(own_times), "onnxruntime_us": min(peer_times), **check}


def main() -> int:
    parser = make_parser(__doc__)
    networks = ["surrogate", "dense-tower", "connect4"]
    parser.add_argument("--networks", nargs="+", default=networks, choices=list(NETWORKS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64])
    arguments = parser.parse_args()
    chosen = [Cases(arguments.work, n, rows) for n in arguments.networks for rows in arguments.rows]
    results = {str(cases): measure(cases) for cases in chosen}
    write_json(arguments.json, {"results": results})

    table = [["network x rows", "gpud us", "ONNX Runtime us", "ratio", "error"]]
    for name, record in results.items():
        own, peer = record["gpud_us"], record["onnxruntime_us"]
        error = record.get("failure") or f"{record['error']:.0e}"
        table.append([name, f"{own:,.1f}", f"{peer:,.1f}", f"{own / peer:.2f}", error])
    print_table(table)
    return any("failure" in record for record in results.values())


if __name__ == "__main__":
    sys.exit(main())
