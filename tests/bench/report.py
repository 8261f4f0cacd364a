"""Measures gpud against all of its speed targets, and prints the tables as Markdown.

The JSON file is written after every measurement. With --merge, a run adds to what the file holds.
gpud and gpud-callers must be on PATH.

    report.py --json speed.json --plot speed.svg
    report.py --json speed.json --merge --parts fp16 --networks connect4
    report.py --json speed.json --merge --parts none --plot speed.svg
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import cpu
import serving
import tables
import throughput
from cases import TRAINED, Cases
from common import Record, attempt, make_parser, write_json
from floors import measure_floors
from harness import Daemon
from networks import NETWORKS
from peers import PEERS
from plot import draw
from rig import LARGE_NETWORKS, Rig

# In the order in which they run.
PARTS = ("floors", "fp16", "callers", "neighbour", "start", "further", "cpu", "tf32", "fp32")
SIZES = {name: each.rows for name, each in NETWORKS.items()} | {
    name: each.rows for name, each in TRAINED.items()
}
THREADS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--plot", type=Path, help="draw throughput against latency here, as SVG")
    add("--merge", action="store_true", help="keep the JSON file's other results")
    add("--parts", nargs="+", default=PARTS, choices=[*PARTS, "none"])
    add("--networks", nargs="+", default=list(SIZES), choices=list(SIZES))
    add("--max-rows", type=int, default=math.inf, help="leave out the larger sizes")
    add("--threads", nargs="+", type=int, default=THREADS, help="the callers of each plotted point")
    add("--peers", nargs="+", choices=[*PEERS, "none"], help="default: all, or none on the CPU")
    add("--calls", type=int, default=1000, help="the least timed calls (default: 1000)")
    add("--seconds", type=float, default=0.15, help="the least time for them (default: 0.15)")
    add("--limit", type=float, default=math.inf, help="start nothing after so many seconds")
    arguments = parser.parse_args()
    if arguments.merge and not arguments.json:
        parser.error("--merge needs --json")
    arguments.peers = arguments.peers or ([] if arguments.device == "cpu" else list(PEERS))
    arguments.work = arguments.work.resolve()
    return arguments


class Run:
    """Has a method for each part. They put their records into `results`."""

    def __init__(self, arguments: argparse.Namespace, results: Record) -> None:
        self.arguments, self.results = arguments, results
        self.rig = Rig(arguments)
        self.lock = threading.Lock()  # Guards `results` and its file.
        self.timed: set[tuple[Cases, str]] = set()
        self.failed = False

    def cases(self, network: str, rows: int) -> Cases:
        return Cases(self.arguments.work, network, rows)

    def cases_of(self, part: str) -> list[Cases]:
        """Those that a part needs, and the options allow."""
        main = list(tables.SPEED_UPS)
        sizes = {
            "callers": [("connect4", 1), ("connect4", 64)],
            "neighbour": [("dense-tower", 1), ("dense-tower", 32768)],
            "start": [(name, 1) for name in tables.START_SECONDS],
            "further": [(name, rows) for name in tables.FURTHER for rows in SIZES[name]],
            "cpu": [(name, 64) for name in tables.CPU_NETWORKS],
            **dict.fromkeys(("fp16", "tf32", "fp32"), main),
        }.get(part, [])
        return [
            self.cases(name, rows)
            for name, rows in sizes
            if part in self.arguments.parts
            and name in self.arguments.networks
            and rows <= self.arguments.max_rows
        ]

    def peers_of(self, part: str, cases: Cases) -> list[str]:
        """With little arithmetic, the best peer may be one that converts nothing to fp16."""
        if part in ("tf32", "fp32"):
            peers = [f"graph-{part}"]
        elif part in ("fp16", "further") and cases.network not in TRAINED:
            is_light = cases.rows <= 64 and cases.network not in LARGE_NETWORKS
            peers = [name for name, p in PEERS.items() if is_light or p.precision == "fp16"]
        else:
            peers = ["compiled"] if part == "callers" and cases.rows == 64 else []
        return [peer for peer in peers if peer in self.arguments.peers]

    def prepare(self) -> None:
        own: dict[str, dict[Cases, None]] = {}
        peers: dict[str, dict[Cases, None]] = {}
        for part in (part for part in PARTS if part != "cpu"):
            for cases in self.cases_of(part):
                own.setdefault(part if part in ("tf32", "fp32") else "fp16", {})[cases] = None
                for peer in self.peers_of(part, cases):
                    peers.setdefault(peer, {})[cases] = None
        self.rig.prepare(own, peers, self.cases_of("cpu"))
        for export in self.rig.exports.values():
            for name in () if "failure" in export else export:
                self.results.setdefault("rows", {}).setdefault(name, {})["work"] = export[name]
        self.results["torch"] = torch.__version__
        for daemon in self.rig.daemons.values():
            self.record(["card"], partial(describe_device, daemon))

    def record(self, path: list[str], job: Callable[[], Record]) -> None:
        if time.monotonic() - self.rig.started > self.arguments.limit:
            self.failed = True
            self.rig.announce(f"{' '.join(path)}: left out, since the time is up")
            return
        record = attempt(" ".join(path), job)
        with self.lock:
            self.failed |= "failure" in record
            parent = self.results
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = record
            write_json(self.arguments.json, self.results | {"tables": tables.make(self.results)})

    def time_gpud(self, cases: Cases, precision: str, buffers: bool) -> Record:
        least = self.arguments.calls, self.arguments.seconds
        return serving.time_gpud(self.rig.daemons[precision], cases, precision, buffers, *least)

    def time_peers(self, part: str, cases: Cases) -> None:
        for peer in self.peers_of(part, cases):
            if (cases, peer) not in self.timed:
                self.timed.add((cases, peer))
                self.record(["rows", str(cases), peer], partial(self.rig.time_peer, cases, peer))

    def rows(self, part: str) -> None:
        """The slowest come last, so that a run that is cut short loses few rows."""
        precision = "fp16" if part == "further" else part
        for cases in sorted(self.cases_of(part), key=partial(tables.flops, self.results)):
            job = partial(self.time_gpud, cases, precision)
            self.record(["rows", str(cases), f"gpud-{precision}"], partial(job, True))
            self.time_peers(part, cases)
            if precision == "fp16":
                self.record(["rows", str(cases), "gpud-fp16-malloc"], partial(job, False))

    def floors(self) -> None:
        """This changes PyTorch's settings in a peer's process, whose graphs are made by now."""
        if process := next(iter(self.rig.processes.values()), None):
            self.record(["floors"], partial(process.call, measure_floors))

    def time_callers(self, daemon: Daemon, processes: int, threads: int) -> None:
        def job() -> Record:
            record = throughput.measure(daemon, "connect4", self.arguments.work, load)
            wrong = {"failure": f"{record['wrong']} answers were wrong"} if record["wrong"] else {}
            return record | wrong

        name = f"{processes}x{threads}"
        seconds = self.arguments.seconds * (12 if name in tables.MANY_CALLERS else 2)
        load = throughput.Load(processes, threads, seconds, seconds / 4, self.arguments.calls)
        self.record(["callers", name], job)

    def callers(self) -> None:
        """A daemon of their own has only connect4 in its memory."""
        if not (all_cases := self.cases_of("callers")):
            return
        self.time_peers("callers", all_cases[-1])
        on_gpu = self.arguments.device != "cpu"
        cards = attempt("nvidia-smi", serving.cards_memory) if on_gpu else {}
        with self.rig.make_daemon("fp16", all_cases) as daemon:
            for threads in sorted(self.arguments.threads):
                self.time_callers(daemon, 1, threads)
                if threads == 128:
                    if on_gpu:
                        self.record(["memory"], partial(serving.daemon_memory, daemon, cards))
                    self.time_callers(daemon, 32, 4)
            self.record(["idle"], partial(serving.watch_idle, daemon, all_cases[0]))

    def neighbour(self) -> None:
        if len(all_cases := self.cases_of("neighbour")) == 2:
            daemon, calls = self.rig.daemons["fp16"], self.arguments.calls
            small, large = all_cases
            job = partial(serving.time_beside_stream, daemon, small, large, calls)
            self.record(["neighbour"], job)

    def start(self) -> None:
        for cases in self.cases_of("start"):
            daemon = self.rig.make_daemon("fp16", [cases])
            self.record(["start", cases.network], partial(serving.time_start, daemon, cases))
            daemon.__exit__()

    def cpu(self) -> None:
        at_once = min(cpu.TURNS, max(1, len(os.sched_getaffinity(0)) // 4))
        for cases in self.cases_of("cpu"):
            least = self.arguments.calls, cpu.TURNS * self.arguments.seconds
            self.record(["cpu", cases.network], partial(cpu.measure, cases, *least, at_once))

    def run_part(self, part: str) -> None:
        self.rig.announce(part)
        job = getattr(self, part, None) or partial(self.rows, part)
        self.failed |= "failure" in attempt(part, job)

    def run(self) -> None:
        """The CPU backend takes minutes of one core, so it runs beside the GPU's last parts."""
        background = threading.Thread(target=self.run_part, args=["cpu"])
        self.prepare()
        for part in (part for part in PARTS if part in self.arguments.parts):
            if part == "cpu" and self.arguments.device != "cpu":
                background.start()
            else:
                self.run_part(part)
        if background.is_alive():
            background.join()
        self.rig.announce("done")


def describe_device(daemon: Daemon) -> Record:
    status = daemon.client.report("status")
    cores = len(os.sched_getaffinity(0))
    return {"name": status["device"]["name"], "cores": cores, "gpud": status["release"]}


def set_environment(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(work / "inductor"))
    # Some twenty processes prepare at once, and each would start a thread for every core.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3"}
    multiprocessing.set_forkserver_preload(["torch"])


def publish(results: Record, arguments: argparse.Namespace) -> None:
    made = tables.make(results)
    write_json(arguments.json, results | {"tables": made})
    tables.show(results, made)
    sys.stdout.flush()
    if arguments.plot:
        arguments.plot.write_text(draw(results))


def main() -> int:
    arguments = parse_arguments()
    merging = arguments.merge and arguments.json.exists()
    results = json.loads(arguments.json.read_text()) if merging else {}
    run = Run(arguments, results)
    try:
        if arguments.parts != ["none"]:
            set_environment(arguments.work)
            run.run()
        publish(results, arguments)
    finally:
        ends = run.rig.close()
    return run.failed or any("failure" in end for end in ends.values())


if __name__ == "__main__":
    sys.exit(main())
