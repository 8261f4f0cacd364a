"""Times one blocking caller of gpud beside PyTorch in the caller's own process.

Each time is the median of warm calls with rotating inputs, from host float32 to host float32.
The outputs are checked against float64. gpud and gpud-callers must be on PATH.

    latency.py --json results.json
    latency.py --networks connect4 surrogate:1 --precisions fp16 --peers graph-fp16
    latency.py --device cpu --networks surrogate --peers none
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from cases import Cases
from common import (
    Record,
    attempt,
    in_own_process,
    load_arrays,
    make_parser,
    print_table,
    run_callers,
    write_json,
)
from harness import TOLERANCES, Daemon
from networks import NETWORKS
from peers import PEERS, time_peer, warm_compile_cache

# For each network and size, a record for each contestant, such as "gpud-fp16" or "compiled".
Results = dict[Cases, dict[str, Record]]


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", default=list(NETWORKS), metavar="NAME[:ROWS,...]")
    add("--precisions", nargs="+", default=["fp32", "tf32", "fp16"], choices=list(TOLERANCES))
    add("--peers", nargs="+", choices=[*PEERS, "none"], help="default: all, or none on the CPU")
    add("--calls", type=int, default=1000, help="the least timed calls (default: 1000)")
    add("--seconds", type=float, default=0.5, help="the least time for them (default: 0.5)")
    add("--no-malloc", action="store_true", help="time gpud only from library buffers")
    arguments = parser.parse_args()
    chosen = arguments.peers or ([] if arguments.device == "cpu" else PEERS)
    arguments.peers = [peer for peer in PEERS if peer in chosen]
    arguments.cases = []
    for name, _, rows in (word.partition(":") for word in arguments.networks):
        if name not in NETWORKS:
            parser.error(f"no network is named {name}; choose from {', '.join(NETWORKS)}")
        sizes = map(int, rows.split(",")) if rows else NETWORKS[name].rows
        arguments.cases += [Cases(arguments.work, name, size) for size in sizes]
    return arguments


def prepare_network(all_cases: list[Cases]) -> None:
    all_cases[0].model()
    for cases in all_cases:
        cases.write()


def by_network(results: Results) -> dict[str, list[Cases]]:
    return {one.network: [c for c in results if c.network == one.network] for one in results}


def prepare(results: Results, peers: list[str]) -> None:
    """Does the slow work that is not timed, side by side."""
    jobs = {
        f"exporting {name}": partial(prepare_network, all_cases)
        for name, all_cases in by_network(results).items()
        if not all(cases.path("expected").exists() for cases in all_cases)
    }
    if "compiled" in peers:
        jobs |= {f"compiling {cases}": partial(warm_compile_cache, cases) for cases in results}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for title, job in jobs.items():
            pool.submit(attempt, title, partial(in_own_process, job))


def time_gpud(
    daemon: Daemon, cases: Cases, precision: str, buffers: bool, calls: int, seconds: float
) -> Record:
    if daemon.process.poll() is not None:
        daemon.start()
    outputs = daemon.folder / "outputs.npz"
    options = ["--calls", calls, "--seconds", seconds, "--outputs", outputs]
    options += ["--buffers"] if buffers else []
    try:
        report = run_callers(daemon, cases.network, cases.path("inputs"), *options)
    except RuntimeError as error:
        if daemon.process.poll() is None:
            raise
        raise RuntimeError(f"gpud died with {daemon.process.poll()}:\n{daemon.log()}") from error
    latency = report["latency_us"]
    record = {"calls": report["calls"], "median_us": latency["median"], "p99_us": latency["p99"]}
    return record | cases.check(load_arrays(outputs), precision)


def time_precision(results: Results, precision: str, arguments: argparse.Namespace) -> Record:
    models = {name: arguments.work / f"{name}.onnx" for name in by_network(results)}
    contestants = {f"gpud-{precision}": True}
    if not arguments.no_malloc:
        contestants[f"gpud-{precision}-malloc"] = False
    with Daemon(models, device=arguments.device, precision=precision) as daemon:
        device = daemon.client.report("status")["device"]
        for cases, records in results.items():
            for name, buffers in contestants.items():
                least = arguments.calls, arguments.seconds
                job = partial(time_gpud, daemon, cases, precision, buffers, *least)
                records[name] = attempt(f"{cases} {name}", job)
    return {"device": device["name"]}


def time_peers(all_cases: list[Cases], arguments: argparse.Namespace) -> Record:
    job = partial(time_peer, calls=arguments.calls, seconds=arguments.seconds)
    records = [
        {peer: attempt(f"{cases} {peer}", partial(job, cases, peer)) for peer in arguments.peers}
        for cases in all_cases
    ]
    return {"records": records}


def rivals(precision: str, peers: list[str]) -> list[str]:
    """The peers that gpud meets at a precision. With 16 bits it also meets the best of all."""
    if precision in ("fp32", "tf32"):
        return [peer for peer in peers if PEERS[peer].precision == precision]
    same = [peer for peer in peers if PEERS[peer].precision == "fp16"]
    return same if same == peers else [*same, "best"]


def add_ratios(records: dict[str, Record], precisions: list[str]) -> None:
    """A ratio is a peer's time over gpud's. A wrong answer from gpud earns none."""
    times = {p: records[p]["median_us"] for p in PEERS if "median_us" in records.get(p, {})}
    if times:
        best = min(times, key=times.__getitem__)
        records["best"], times["best"] = {"peer": best, "median_us": times[best]}, times[best]
    for own in (records.get(f"gpud-{precision}", {}) for precision in precisions):
        if "median_us" in own and "failure" not in own:
            own["ratios"] = {peer: time / own["median_us"] for peer, time in times.items()}


def cell(record: Record, key: str, form: str) -> str:
    mark = "!" if "failure" in record else ""
    return (format(record[key], form) if key in record else "-") + mark


def print_results(results: Results, precision: str, peers: list[str]) -> None:
    others = rivals(precision, peers)
    header = [precision, "rows", "gpud", "p99", "malloc", "error", *others]
    table = [header + [f"x {peer}" for peer in others]]
    for cases, records in results.items():
        own = records.get(f"gpud-{precision}", {})
        row = [cases.network, f"{cases.rows:,}", cell(own, "median_us", ",.1f")]
        row += [cell(own, "p99_us", ",.1f")]
        row += [cell(records.get(f"gpud-{precision}-malloc", {}), "median_us", ",.1f")]
        row += [cell(own, "error", ".0e")]
        row += [cell(records.get(peer, {}), "median_us", ",.1f") for peer in others]
        table.append(row + [cell(own.get("ratios", {}), peer, ".2f") for peer in others])
    print()
    print_table(table)


def main() -> int:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(arguments.work.resolve() / "inductor"))
    multiprocessing.set_forkserver_preload(["torch"])
    results: Results = {cases: {} for cases in arguments.cases}
    prepare(results, arguments.peers)

    runs = [
        attempt(f"gpud-{precision}", partial(time_precision, results, precision, arguments))
        for precision in arguments.precisions
    ]
    for name, all_cases in by_network(results).items() if arguments.peers else ():
        job = partial(in_own_process, partial(time_peers, all_cases, arguments))
        runs.append(attempt(f"peers of {name}", job))
        for cases, records in zip(all_cases, runs[-1].get("records", []), strict=False):
            results[cases] |= records
    for records in results.values():
        add_ratios(records, arguments.precisions)

    device = next((run["device"] for run in runs if "device" in run), arguments.device)
    rows = [{"network": c.network, "rows": c.rows, **records} for c, records in results.items()]
    write_json(arguments.json, {"device": device, "torch": torch.__version__, "results": rows})
    print(f"\n{device}, PyTorch {torch.__version__}. Medians in microseconds; ! marks a failure.")
    for precision in arguments.precisions:
        print_results(results, precision, arguments.peers)
    everything = runs + [record for records in results.values() for record in records.values()]
    return any("failure" in record for record in everything)


if __name__ == "__main__":
    sys.exit(main())
