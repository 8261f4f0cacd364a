"""Times 32 blocking callers that send calls of many sizes, from an empty kernel cache.

They are compared with callers that all send one size: the longest for the encoders, as if they had
padded their texts, and the mean for the others. That size is timed again as the model's `warm-up`.
Each rate is taken once tuning has ended. The networks are those of workloads.py; NAME=FILE.onnx
sends NAME's calls to that file instead. The answers are not checked.
gpud and gpud-mixed-callers must be on PATH.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from common import Record, cold_daemon, make_parser, print_table, shapes_of, write_json
from harness import Arrays, Daemon, find_program
from workloads import WORKLOADS

OUTPUT_BYTES = 1 << 20
TICK_S = 0.5
SIZES = ("many", "one", "warm-up")
COUNTERS = ("units", "batches", "padding_bytes", "input_bytes")


def take_mark(gpud: Daemon, callers: subprocess.Popen[bytes], after_s: float) -> Record:
    """The model's report, with the callers' figures."""
    assert callers.stdin
    assert callers.stdout
    time.sleep(after_s)
    callers.stdin.write(b"\n")
    mark: Record = gpud.model_report("net") | json.loads(callers.stdout.readline())
    return mark


def rate(first: Record, last: Record) -> float:
    return float(1e9 * (last["calls"] - first["calls"]) / (last["ns"] - first["ns"]))


def follow(
    gpud: Daemon, callers: subprocess.Popen[bytes], least_s: float, warm_s: float
) -> list[Record]:
    """Prints the callers' progress, for `least_s` and until nothing is compiled or tuned any more.

    After `warm_s` it no longer waits for the tuning, and says so.
    """
    marks = [take_mark(gpud, callers, 0)]
    while True:
        marks.append(take_mark(gpud, callers, TICK_S))
        before, now = marks[-2:]
        print(
            f"{now['ns'] / 1e9:4.1f} s: {rate(before, now):7,.0f} calls/s, "
            f"longest {now['longest_ns'] / 1e6:4.0f} ms, "
            f"{now['compiles']} compiles, {now['tuning_plans']} being tuned",
            file=sys.stderr,
            flush=True,
        )
        is_tuned = not now["tuning_plans"] and 0 < before["compiles"] == now["compiles"]
        if now["ns"] >= 1e9 * (least_s if is_tuned else max(least_s, warm_s)):
            if not is_tuned:
                print("NOT TUNED YET: raise --warm", file=sys.stderr, flush=True)
            return marks


def measure(model: Path, calls: list[Arrays], warms_up: bool, arguments: Any) -> Record:
    names = [each.name for each in onnx.load(model, load_external_data=False).graph.input]
    calls = [dict(zip(names, call.values(), strict=True)) for call in calls]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{i}.npz" for i in range(len(calls))]
        for file, call in zip(files, calls, strict=True):
            np.savez(file, allow_pickle=False, **call)
        with cold_daemon({} if warms_up else {"net": model}, arguments) as gpud:
            if warms_up:
                gpud.client.load("net", model, persist=False, warm_up=shapes_of(calls[0]))
            words = [find_program("gpud-mixed-callers"), gpud.socket, "net", OUTPUT_BYTES, *files]
            with subprocess.Popen(
                list(map(str, words)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            ) as callers:
                marks = follow(
                    gpud, callers, arguments.after if len(calls) > 1 else 0, arguments.warm
                )
                first, last = marks[-1], take_mark(gpud, callers, arguments.seconds)
    added = {key: last[key] - first[key] for key in COUNTERS}
    return {
        "calls_per_second": rate(first, last),
        "after_s": first["ns"] / 1e9,
        "longest_ms": max(mark["longest_ns"] for mark in [*marks, last]) / 1e6,
        "compiles": last["compiles"],
        "mean_batch": added["units"] / max(added["batches"], 1),
        "padding_percent": 100 * added["padding_bytes"] / max(added["input_bytes"], 1),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "networks", nargs="*", default=["masked-encoder"], help=", ".join(WORKLOADS)
    )
    parser.add_argument("--warm", type=float, default=30, help="the most seconds for tuning")
    parser.add_argument("--after", type=float, default=0, help="the least, for many sizes")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES, help="time only these")
    parser.add_argument("--log", type=Path, help="append the daemons' logs here")
    arguments = parser.parse_args()
    results = {}
    for name, _, file in (word.partition("=") for word in arguments.networks):
        model, mixed, single = WORKLOADS[name]()
        with tempfile.NamedTemporaryFile(suffix=".onnx") as built:
            onnx.save(model, built.name)
            for sizes in arguments.only:
                calls = mixed if sizes == "many" else [single]
                record = measure(Path(file or built.name), calls, sizes == "warm-up", arguments)
                print(f"{name}, {sizes}: {record}", file=sys.stderr, flush=True)
                results[f"{name}, {sizes}"] = record
    write_json(arguments.json, {"device": arguments.device, "results": results})
    rows = [[name, *(f"{value:,.1f}" for value in r.values())] for name, r in results.items()]
    heads = ["sizes", "calls/s", "after s", "longest ms", "compiles", "batch", "padding %"]
    print_table([heads, *rows])


if __name__ == "__main__":
    main()
