"""Times many blocking callers that each send one row a call, and checks every answer.

Answers are compared with ONNX Runtime's. gpud and gpud-callers must be on PATH.

    throughput.py connect4 --callers 1x128 32x4 1x1024
    throughput.py path/to/model.onnx --callers 4x32 --seconds 30
"""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from common import (
    Record,
    find_model,
    make_parser,
    print_table,
    run_callers,
    write_cases,
    write_json,
)
from harness import TOLERANCES, Daemon
from harness.compare import ROW_FACTOR

ALLOCATIONS = "gpud_device_allocations_total"
NAME = "model"


def parse_callers(word: str) -> tuple[int, int]:
    processes, threads = word.split("x")
    return int(processes), int(threads)


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", help="an .onnx file, a folder with model.onnx, or a name from networks.py")
    add("--callers", nargs="+", type=parse_callers, default=[(4, 32)], metavar="PROCESSESxTHREADS")
    add("--precision", default="fp16", choices=list(TOLERANCES))
    add("--seconds", type=float, default=3, help="for each set of callers (default: 3)")
    add("--warm", type=float, default=0.5, help="seconds of warm-up (default: 0.5)")
    add("--cases", type=int, default=1024, help="different inputs (default: 1024)")
    add("--buffers", action="store_true", help="use library buffers, not malloc memory")
    return parser.parse_args()


@dataclass(frozen=True)
class Load:
    processes: int
    threads: int
    seconds: float
    warm_seconds: float
    least_calls: int = 1  # Of all the threads together.
    buffers: bool = False


def measure(daemon: Daemon, name: str, cases: Path, load: Load) -> Record:
    """`cases` is the folder that write_cases() has filled."""
    processes, threads = load.processes, load.threads
    tolerance = TOLERANCES[daemon.model_report(name)["precision"]]

    def run(seconds: float, calls: int) -> Record:
        return run_callers(
            *(daemon, name, cases / "inputs.npz"),
            *("--processes", processes, "--threads", threads, "--seconds", seconds),
            *("--calls", math.ceil(calls / (processes * threads))),
            *("--expected", cases / "expected.npz", "--row-tolerance", ROW_FACTOR * tolerance),
            *(["--buffers"] if load.buffers else []),
        )

    warm_up = run(load.warm_seconds, 1)
    allocations, before = daemon.metric(ALLOCATIONS), daemon.model_report(name)
    record, after = run(load.seconds, load.least_calls), daemon.model_report(name)
    return record | {
        "processes": processes,
        "threads": threads,
        "checked": warm_up["checked"] + record["checked"],
        "wrong": warm_up["wrong"] + record["wrong"],
        "mean_batch": (after["units"] - before["units"]) / (after["batches"] - before["batches"]),
        "allocations_when_warm": int(allocations),
        "allocations_at_end": int(daemon.metric(ALLOCATIONS)),
    }


def print_results(records: list[Record]) -> None:
    header = ["callers", "calls/s", "median us", "p99 us", "mean batch", "checked", "wrong"]
    rows = [
        [
            f"{r['processes']} x {r['threads']}",
            f"{r['calls_per_second']:,.0f}",
            f"{r['latency_us']['median']:,.1f}",
            f"{r['latency_us']['p99']:,.1f}",
            f"{r['mean_batch']:.1f}",
            f"{r['checked']:,}",
            f"{r['wrong']:,}",
            f"{r['allocations_when_warm']} -> {r['allocations_at_end']}",
        ]
        for r in records
    ]
    print_table([[*header, "device allocations"], *rows])


def main() -> int:
    arguments = parse_arguments()
    path = find_model(arguments.model, arguments.work)
    records, failed = [], False
    options = {"device": arguments.device, "precision": arguments.precision}
    with Daemon({NAME: path}, http=True, **options) as daemon:
        device = daemon.client.report("status")["device"]["name"]
        write_cases(daemon.model(NAME), path, arguments.cases, daemon.folder)
        for processes, threads in arguments.callers:
            load = Load(processes, threads, arguments.seconds, arguments.warm, 1, arguments.buffers)
            try:
                records.append(measure(daemon, NAME, daemon.folder, load))
            except RuntimeError as error:
                print(f"{processes} x {threads}: FAILED: {str(error)[:600]}", file=sys.stderr)
                failed = True
        write_json(arguments.json, {"device": device, "results": records})
        print(f"{arguments.model} on {device}, {arguments.precision}")
        print_results(records)
    grew = any(r["allocations_at_end"] != r["allocations_when_warm"] for r in records)
    return failed or grew or any(r["wrong"] for r in records)


if __name__ == "__main__":
    sys.exit(main())
