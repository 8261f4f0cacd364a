"""Times gpud's CPU backend beside ONNX Runtime, each on one thread.

gpud is called from another process, and ONNX Runtime inside this one. The two take turns, and
each time is the median of the turns' medians. gpud and gpud-callers must be on PATH.

    cpu.py
    cpu.py --networks resnet50 minilm --rows 1
"""

import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cases import CASE_COUNT, Cases
from common import (
    Record,
    in_own_process,
    load_arrays,
    make_parser,
    median_us,
    print_table,
    run_callers,
    write_json,
)
from harness import Daemon, reference
from networks import NETWORKS

TURNS = 4


def take_turn(cases: Cases, calls: int, seconds: float) -> Record:
    peer, inputs = reference(cases.model()), cases.path("inputs")
    with Daemon({"net": cases.model()}, device="cpu", env={"OPENBLAS_NUM_THREADS": "1"}) as daemon:
        outputs = daemon.folder / "outputs.npz"
        options = ["--calls", calls, "--seconds", seconds, "--outputs", outputs]
        own_us = run_callers(daemon, "net", inputs, *options)["latency_us"]["median"]
        check = cases.check(load_arrays(outputs), "fp32")
    peer(cases.first())
    stacked = load_arrays(inputs)
    jobs = [partial(peer, {name: x[i] for name, x in stacked.items()}) for i in range(CASE_COUNT)]
    peer_us = median_us(jobs, calls, seconds)
    return {"gpud_us": own_us, "onnxruntime_us": peer_us, **check}


def measure(cases: Cases, calls: int, seconds: float, at_once: int = 1) -> Record:
    """The turns share the calls and the seconds. Each has its own processes."""
    cases.model()
    cases.write()
    turn = partial(take_turn, cases, math.ceil(calls / TURNS), seconds / TURNS)
    with ThreadPoolExecutor(at_once) as pool:
        turns = list(pool.map(in_own_process, [turn] * TURNS))
    worst = max(turns, key=lambda each: math.inf if "failure" in each else each["error"])
    times = ("gpud_us", "onnxruntime_us")
    return dict(worst) | {key: statistics.median(each[key] for each in turns) for key in times}


def main() -> int:
    parser = make_parser(__doc__)
    networks = ["surrogate", "dense-tower", "connect4"]
    parser.add_argument("--networks", nargs="+", default=networks, choices=list(NETWORKS))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64])
    arguments = parser.parse_args()
    chosen = [Cases(arguments.work, n, rows) for n in arguments.networks for rows in arguments.rows]
    results = {str(cases): measure(cases, calls=32, seconds=2) for cases in chosen}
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
