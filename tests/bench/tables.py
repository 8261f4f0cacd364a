"""The speed targets, and the tables that set report.py's results against them.

A figure that was not measured, or whose outputs were wrong, is None here and earns no verdict.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from common import Record, print_table

# The best peer's time over gpud's in fp16.
SPEED_UPS = {
    ("surrogate", 1): 1.5,
    ("surrogate", 1024): 1.7,
    ("dense-tower", 1): 1.7,
    ("dense-tower", 64): 1.7,
    ("dense-tower", 32768): 1.6,
    ("connect4", 1): 1.5,
    ("connect4", 64): 1.5,
    ("connect4", 1024): 1.3,
    ("resnet50", 1): 1.0,
    ("resnet50", 64): 1.1,
    ("minilm", 1): 1.0,
    ("minilm", 64): 1.0,
}
FURTHER = ("elu-256", "tower-9x9", "rl-mjp-go1", "az-connect4-zero")
MANY_CALLERS = ("1x128", "32x4", "1x1024")
START_SECONDS = {"connect4": 2, "resnet50": 10}
CPU_NETWORKS = ("surrogate", "dense-tower", "connect4")

BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "at least": operator.ge,
    "at most": operator.le,
    "under": operator.lt,
}
Table = list[Record]


def figure(results: Record, *path: str) -> Any:
    found: Any = results
    for key in path:
        if found is None or "failure" in found:
            return None
        found = found.get(key)
    return found


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def verdict(value: float | None, bound: str, target: float) -> str:
    if value is None:
        return "not measured"
    return "met" if BOUNDS[bound](value, target) else "missed"


def flops(results: Record, row: object) -> int:
    return figure(results, "rows", str(row), "work", "flops") or 0


def floor(results: Record, row: str, precision: str) -> Record:
    rates, work = figure(results, "floors", "flops_per_us"), figure(results, "rows", row, "work")
    times = {}
    if rates and work:
        times["round trip"] = results["floors"]["round_trip_us"]
        times["copy"] = work["bytes"] / results["floors"]["copy_bytes_per_us"]
        times["arithmetic"] = work["flops"] / rates[precision]
    cause = max(times, key=times.__getitem__, default="")
    return {"floor us": times.get(cause), "floor is": cause or None}


def compare(results: Record, network: str, rows: int, precision: str) -> Record:
    """A peer counts even if its outputs were off. fp16 has no best peer without `compiled`."""
    name = f"{network} x {rows}"
    records = results.get("rows", {}).get(name, {})
    peers = {n: r["median_us"] for n, r in records.items() if "median_us" in r and "gpud" not in n}
    peer = f"graph-{precision}"
    if precision == "fp16":
        peer = min(peers, key=peers.__getitem__) if "compiled" in peers else ""
    own = figure(records, f"gpud-{precision}", "median_us")
    line = {"Network": network, "Rows": rows, "gpud us": own}
    if precision == "fp16":
        line["from malloc us"] = figure(records, "gpud-fp16-malloc", "median_us")
        line["best peer"] = peer or None
    line |= {"peer us": peers.get(peer), **floor(results, name, precision)}
    line["error"] = figure(records, f"gpud-{precision}", "error")
    return line | {"speed-up": quotient(peers.get(peer), own)}


def main_table(results: Record, precision: str) -> Table:
    table = []
    for (network, rows), speed_up in SPEED_UPS.items():
        line = compare(results, network, rows, precision)
        target = speed_up if precision == "fp16" else 1.0
        result = verdict(line["speed-up"], "at least", target)
        table.append(line | {"target": str(target), "result": result})
    return table


def further_table(results: Record) -> Table:
    sizes = [name.split(" x ") for name in results.get("rows", {})]
    return [compare(results, name, int(rows), "fp16") for name, rows in sizes if name in FURTHER]


def callers_table(results: Record) -> Table:
    def counts(name: str) -> list[int]:
        return [int(count) for count in name.split("x")]

    return [
        {
            "Processes x threads": name.replace("x", " x "),
            "calls a second": figure(results, "callers", name, "calls_per_second"),
            "median us": figure(results, "callers", name, "latency_us", "median"),
            "p99 us": figure(results, "callers", name, "latency_us", "p99"),
            "mean batch": figure(results, "callers", name, "mean_batch"),
        }
        for name in sorted(results.get("callers", {}), key=counts)
    ]


def cpu_table(results: Record) -> Table:
    table = []
    for network in CPU_NETWORKS:
        own, peer = (figure(results, "cpu", network, key) for key in ("gpud_us", "onnxruntime_us"))
        line = {"Network": network, "gpud us": own, "ONNX Runtime us": peer}
        table.append(line | {"ratio": quotient(own, peer)})
    return table


def compiled_rate(results: Record) -> float | None:
    """Rows a second, on ready-made batches of 64."""
    peer = figure(results, "rows", "connect4 x 64", "compiled") or {}
    return quotient(64e6, peer.get("median_us"))


def least_speed_up(table: Table) -> float | None:
    speed_ups = [line["speed-up"] for line in table]
    return None if None in speed_ups else min(speed_ups)


def other_targets(results: Record) -> Table:
    get = partial(figure, results)
    one, spread, many = (get("callers", name, "calls_per_second") for name in MANY_CALLERS)
    p99, median = (get("callers", "1x128", "latency_us", key) for key in ("p99", "median"))
    over_compiled = quotient(one, compiled_rate(results))
    beside = get("neighbour", "p99_us")
    lines = [
        ("128 threads: rate over compiled PyTorch's at 64 rows", over_compiled, "at least", 1.3),
        ("128 threads: p99 over the median", quotient(p99, median), "at most", 3),
        ("32 processes of 4: rate over 128 threads'", quotient(spread, one), "at least", 0.7),
        ("1,024 threads: rate over 128 threads'", quotient(many, one), "at least", 0.9),
        *(
            (f"{p}: the least speed-up", least_speed_up(main_table(results, p)), "at least", 1)
            for p in ("fp32", "tf32")
        ),
        ("One row beside a stream of 32,768: p99, us", beside, "under", 500),
        *(
            (f"Start to first answer, {name}, s", get("start", name, "seconds"), "at most", limit)
            for name, limit in START_SECONDS.items()
        ),
        ("GPU memory, connect4 and 128 callers, MB", get("memory", "megabytes"), "under", 1000),
        ("Idle with 100 clients: % of a core", get("idle", "core_percent"), "under", 1),
        ("Idle with 100 clients: batches", get("idle", "batches"), "at most", 0),
        *(
            (f"CPU, {line['Network']}: time over ONNX Runtime's", line["ratio"], "at most", 1.5)
            for line in cpu_table(results)
        ),
    ]
    return [
        {
            "Measure": title,
            "figure": value,
            "target": f"{bound} {target:,}",
            "result": verdict(value, bound, target),
        }
        for title, value, bound, target in lines
    ]


def floors_table(results: Record) -> Table:
    get = partial(figure, results, "floors")
    lines = {
        "One tiny kernel's graph, launched and awaited, us": get("round_trip_us"),
        "Pinned copy to the device, GB/s": quotient(get("copy_bytes_per_us"), 1e3),
    }
    for precision in ("fp16", "tf32", "fp32"):
        lines[f"{precision} product, TFLOP/s"] = quotient(get("flops_per_us", precision), 1e6)
    return [{"Floor": title, "figure": value} for title, value in lines.items()]


def make(results: Record) -> dict[str, Table]:
    return {
        "One caller, fp16": main_table(results, "fp16"),
        "Other targets": other_targets(results),
        "One caller, tf32": main_table(results, "tf32"),
        "One caller, fp32": main_table(results, "fp32"),
        "Further networks, fp16": further_table(results),
        "Many callers of connect4, one row a call": callers_table(results),
        "CPU backend, one thread, 64 rows": cpu_table(results),
        "Floors": floors_table(results),
    }


def cell(column: str, value: object) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if column == "error":
        return f"{value:.0e}"
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def failures(record: Record, path: str = "") -> list[str]:
    if "failure" in record:
        return [f"{path.strip()}: {' '.join(record['failure'].split())[:200]}"]
    inner = ((key, value) for key, value in record.items() if isinstance(value, dict))
    return [line for key, value in inner for line in failures(value, f"{path} {key}")]


def show(results: Record, made: dict[str, Table]) -> None:
    card, cores = (figure(results, "card", key) for key in ("name", "cores"))
    print(f"\n{card}, {cores} cores, PyTorch {results.get('torch')}.")
    for title, table in made.items():
        if table:
            print(f"\n### {title}\n")
            print_table([list(table[0]), *([cell(*c) for c in line.items()] for line in table)])
    if failed := failures(results):
        print("\n### Failures\n", *(f"- {line}" for line in failed), sep="\n")
