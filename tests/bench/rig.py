"""Prepares report.py's daemons and peers in parallel: exports, compiles and first calls."""

import argparse
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peer_process
from cases import Cases
from common import Record, attempt, in_own_process, write_cases
from floors import copied_bytes, flops_per_row
from harness import Daemon
from peer_process import PeerProcess
from peers import PEERS

# These take so long to compile that each size has a process of its own.
LARGE_NETWORKS = ("resnet50", "minilm")
CALLER_CASES = 1024


def export_network(all_cases: list[Cases]) -> Record:
    """Returns what each size asks of the card."""
    all_cases[0].model()
    for cases in all_cases:
        cases.write()
    flops = flops_per_row(all_cases[0])
    return {str(c): {"flops": flops * c.rows, "bytes": copied_bytes(c)} for c in all_cases}


def side_by_side(jobs: Mapping[str, Callable[[], Record | None]]) -> dict[str, Record]:
    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        return dict(zip(jobs, pool.map(attempt, jobs, jobs.values()), strict=True))


def process_name(cases: Cases, peer: str) -> str:
    if not PEERS[peer].compiled:
        return peer
    return f"{peer} {cases if cases.network in LARGE_NETWORKS else cases.network}"


class Rig:
    """Warm daemons and peers, which stay idle until they are timed."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.started = time.monotonic()
        self.daemons: dict[str, Daemon] = {}  # By precision.
        self.processes: dict[str, PeerProcess] = {}
        self.exports: dict[str, Record] = {}  # By network.
        self.unready: dict[tuple[Cases, str], Record] = {}
        self.tuning = threading.Lock()  # Held while cuDNN's algorithms are chosen by timing.

    def announce(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", file=sys.stderr, flush=True)

    def prepare(
        self,
        own: Mapping[str, Iterable[Cases]],
        peers: Mapping[str, Iterable[Cases]],
        others: list[Cases],
    ) -> None:
        """`own` is by precision and `peers` by name. `others` are only exported."""
        shares: dict[tuple[str, str], list[Cases]] = {}
        for peer, all_cases in peers.items():
            for cases in all_cases:
                shares.setdefault((process_name(cases, peer), peer), []).append(cases)
        self.processes = {name: PeerProcess() for name, _ in shares}
        jobs = {n: partial(self.prepare_peer, n, peer, c) for (n, peer), c in shares.items()}
        side_by_side({"gpud": partial(self.prepare_gpud, own, others), **jobs})

    def prepare_peer(self, name: str, peer: str, all_cases: list[Cases]) -> None:
        call = self.processes[name].call
        built = {
            cases: attempt(
                f"building {cases} {peer}", partial(call, peer_process.build, cases, peer)
            )
            for cases in all_cases
        }
        for cases, record in built.items():
            if "failure" not in record:
                with self.tuning if record["convolves"] else contextlib.nullcontext():
                    job = partial(call, peer_process.capture, cases, peer)
                    record = attempt(f"capturing {cases} {peer}", job)
            if "failure" in record:
                self.unready[cases, peer] = record
        self.announce(f"{name} is ready")

    def prepare_gpud(self, own: Mapping[str, Iterable[Cases]], others: list[Cases]) -> None:
        networks: dict[str, list[Cases]] = {}
        for cases in dict.fromkeys(itertools.chain(*own.values(), others)):
            networks.setdefault(cases.network, []).append(cases)
        self.exports = side_by_side(
            {n: partial(in_own_process, partial(export_network, c)) for n, c in networks.items()}
        )
        self.announce("the networks are exported")
        with self.tuning:
            side_by_side({f"gpud-{p}": partial(self.warm_daemon, p, c) for p, c in own.items()})
        self.announce("gpud is ready")

    def make_daemon(self, precision: str, all_cases: Iterable[Cases]) -> Daemon:
        return Daemon(
            {cases.network: cases.model() for cases in all_cases},
            device=self.arguments.device,
            precision=precision,
            http=True,
            flags=["--cache", self.arguments.work / "kernels"],
        )

    def warm_daemon(self, precision: str, all_cases: Iterable[Cases]) -> None:
        exported = [cases for cases in all_cases if "failure" not in self.exports[cases.network]]
        daemon = self.daemons[precision] = self.make_daemon(precision, exported)
        daemon.start()

        def call(cases: Cases) -> None:
            daemon.model(cases.network).infer(cases.first())

        jobs = {f"warming {cases} {precision}": partial(call, cases) for cases in exported}
        if precision == "fp16" and "callers" in self.arguments.parts and "connect4" in self.exports:
            jobs["cases for many callers"] = partial(self.write_caller_cases, daemon)
        side_by_side(jobs)

    def write_caller_cases(self, daemon: Daemon) -> None:
        work = self.arguments.work
        write_cases(daemon.model("connect4"), work / "connect4.onnx", CALLER_CASES, work)

    def time_peer(self, cases: Cases, peer: str) -> Record:
        call = self.processes[process_name(cases, peer)].call
        least = self.arguments.calls, self.arguments.seconds
        return self.unready.get((cases, peer)) or dict(
            call(peer_process.measure, cases, peer, *least)
        )

    def close(self) -> Record:
        """The record of each daemon's and each process's end."""
        ends = {f"stopping gpud-{p}": daemon.__exit__ for p, daemon in self.daemons.items()}
        return side_by_side(ends | {f"stopping {n}": p.close for n, p in self.processes.items()})
