"""Times gpud against PyTorch on many kinds of network, in one run on one card."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import peer_process
from cases import CASE_COUNT, Cases
from common import (
    Record,
    attempt,
    in_own_process,
    load_arrays,
    make_parser,
    print_table,
    save_arrays,
    shapes_of,
    write_json,
)
from harness import Arrays, Daemon
from harness.programs import find_python_package
from networks import NETWORKS
from peer_process import PeerProcess
from peers import time_warm
from rig import side_by_side
from variations import VARIATIONS
from zoo import ZOO

GROUPS = {
    "zoo": list(ZOO),
    "first": ["surrogate", "dense-tower", "connect4", "resnet50", "minilm"],
    "variations": list(VARIATIONS),
}
PEERS_AT = {"fp16": ("graph-fp16", "compiled"), "tf32": ("graph-tf32",), "fp32": ("graph-fp32",)}
STARTED = time.monotonic()


def announce(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", file=sys.stderr, flush=True)


def write_cases(sizes: Sequence[Cases]) -> None:
    for cases in sizes:
        cases.write()
    torch.cuda.empty_cache()


class Torch:
    """One network's process, which computes its expected outputs and runs its peers."""

    def __init__(self, sizes: Sequence[Cases], peers: Sequence[str]) -> None:
        self.sizes, self.peers = sizes, peers
        self.process = PeerProcess()
        self.built: dict[tuple[Cases, str], Record] = {}

    def prepare(self) -> None:
        self.process.call(write_cases, self.sizes)
        for peer in self.peers:
            for cases in self.sizes:
                job = partial(self.build, cases, peer)
                self.built[cases, peer] = attempt(f"building {cases} {peer}", job)
        announce(f"PyTorch is ready for {self.sizes[0].network}")

    def build(self, cases: Cases, peer: str) -> Record:
        """cuDNN's algorithms are chosen by timing, so a network that has some is captured later."""
        record: Record = self.process.call(peer_process.build, cases, peer)
        if not record["convolves"]:
            self.process.call(peer_process.capture, cases, peer)
        return record

    def measure(self, cases: Cases, peer: str, calls: int, seconds: float) -> Record:
        built = self.built.get((cases, peer), {"failure": "there are no expected outputs"})
        if "failure" in built:
            return built
        if built["convolves"]:
            self.process.call(peer_process.capture, cases, peer)
        return dict(self.process.call(peer_process.measure, cases, peer, calls, seconds))


class Gpud:
    """One daemon for all the networks. It is started again if one of them makes it crash."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        sys.path.insert(0, str(find_python_package()))
        import gpud

        self.precision = arguments.precision
        flags = ["--cache", arguments.work / "kernels"]
        self.daemon = Daemon(device=arguments.device, precision=self.precision, flags=flags)
        self.connect = partial(gpud.connect, self.daemon.socket, timeout=arguments.timeout, wait=10)
        self.daemon.start()
        self.closing = threading.Event()
        self.crashes = 0
        self.supervisor = threading.Thread(target=self.supervise)
        self.supervisor.start()

    def supervise(self) -> None:
        while not self.closing.wait(0.5):
            if (status := self.daemon.process.poll()) is not None:
                announce(f"gpud ended with status {status}")
                self.crashes += 1
                self.daemon.start()

    def open(self, client: Any, cases: Cases) -> Any:
        """Loads the network for its sizes, unless the daemon has it. A restart loses them all."""
        if all(model["name"] != cases.network for model in client.models()):
            sizes = [replace(cases, rows=rows) for rows in NETWORKS[cases.network].rows]
            calls = [shapes_of(each.first()) for each in sizes]
            client.load(cases.network, cases.model(), warm_up=", ".join(calls))
        return client.model(cases.network)

    def warm(self, sizes: Sequence[Cases]) -> Record:
        start = time.monotonic()
        with self.connect() as client:
            for cases in sizes:
                self.open(client, cases).infer(cases.first())
        seconds = time.monotonic() - start
        announce(f"gpud loaded {sizes[0].network} in {seconds:.1f} s")
        return {"seconds": seconds}

    def measure(self, cases: Cases, pageable: bool, calls: int, seconds: float) -> Record:
        stacked = load_arrays(cases.path("inputs"))
        inputs = [{name: x[case] for name, x in stacked.items()} for case in range(CASE_COUNT)]
        with self.connect() as client:

            def in_buffers(arrays: Arrays) -> Arrays:
                buffers = {
                    name: client.buffer(x.shape, x.dtype).array for name, x in arrays.items()
                }
                for name, x in arrays.items():
                    buffers[name][...] = x
                return buffers

            model, places = self.open(client, cases), None
            if not pageable:
                places = in_buffers(model.infer(inputs[0]))
                inputs = [in_buffers(each) for each in inputs]
            replays = [partial(model.infer, each, places) for each in inputs]
            record = time_warm(replays, calls, seconds, synchronize=lambda: None)
            answers = [{name: y.copy() for name, y in replay().items()} for replay in replays]
        outputs = {name: np.stack([answer[name] for answer in answers]) for name in answers[0]}
        return record | cases.check(outputs, self.precision)

    def profile(self, cases: Cases, file: Path) -> Record:
        inputs = cases.path("first")
        save_arrays(inputs, cases.first())
        steps = self.daemon.cli("profile", cases.network, inputs).stdout
        with file.open("a") as profiles:
            profiles.write(f"== {cases}\n{steps}")
        return {}

    def close(self) -> None:
        self.closing.set()
        self.supervisor.join()
        log = self.daemon.log()
        self.daemon.__exit__()
        if self.crashes:
            raise RuntimeError(f"gpud crashed {self.crashes} times:\n{log}")


def best_peer(row: Record) -> tuple[str, Record] | None:
    """There is none unless every peer has a time, since the missing one may be the fastest."""
    peers: dict[str, Record] = row["peers"]
    if not peers or any("median_us" not in record for record in peers.values()):
        return None
    return min(peers.items(), key=lambda item: item[1]["median_us"])


def speed_up(row: Record) -> float | None:
    if (best := best_peer(row)) is None or "median_us" not in row["gpud"]:
        return None
    return float(best[1]["median_us"] / row["gpud"]["median_us"])


def failures_of(row: Record) -> list[str]:
    """gpud may miss the tolerance by as much as its best peer does."""
    best = best_peer(row)
    allowed = best[1].get("error", 0) if best and "failure" in best[1] else 0
    own = {name: row[name] for name in ("gpud", "pageable") if name in row}
    failed = {n: r for n, r in own.items() if "failure" in r and r.get("error", np.inf) > allowed}
    failed |= {n: r for n, r in row["peers"].items() if "failure" in r and "error" not in r}
    return [f"{title(row)} {name}: {record['failure']}" for name, record in failed.items()]


def title(row: Record) -> str:
    return f"{row['network']} x {row['rows']}"


def summarise(rows: Sequence[Record]) -> Record:
    """For each group of networks, over the rows that have a speed-up."""
    summary = {}
    for group, networks in {**GROUPS, "other": set(NETWORKS).difference(*GROUPS.values())}.items():
        members = [row for row in rows if row["network"] in networks]
        if ratios := {title(row): ratio for row in members if (ratio := speed_up(row))}:
            summary[group] = {
                "rows": len(members),
                "compared": len(ratios),
                "geometric_mean": statistics.geometric_mean(ratios.values()),
                "worst_row": min(ratios, key=ratios.__getitem__),
                "worst": min(ratios.values()),
            }
    return summary


def print_results(rows: Sequence[Record], pageable: bool) -> None:
    def cell(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    def mean_of(network: str) -> float | None:
        ratios = [speed_up(row) for row in rows if row["network"] == network]
        return statistics.geometric_mean(filter(None, ratios)) if all(ratios) else None

    peers = list(dict.fromkeys(peer for row in rows for peer in row["peers"]))
    own = ["gpud", "pageable"] if pageable else ["gpud"]
    times = [f"{name} us" for name in (*peers, *own)]
    table = [["Network", "Rows", *times, "Speed-up", "Network's", "gpud's error", "Peer's error"]]
    for row in rows:
        records = [row["peers"].get(peer, {}) for peer in peers] + [row[name] for name in own]
        best = best_peer(row)
        table.append(
            [
                row["network"],
                f"{row['rows']:,}",
                *(cell(record.get("median_us"), ",.1f") for record in records),
                cell(speed_up(row), ".2f"),
                cell(mean_of(row["network"]), ".2f"),
                cell(row["gpud"].get("error"), ".1e"),
                cell(best[1].get("error") if best else None, ".1e"),
            ]
        )
    print_table(table)
    for group, figures in summarise(rows).items():
        print(
            "\n{}: the geometric mean is {geometric_mean:.2f} over {compared} of {rows} rows. "
            "The worst is {worst_row}, at {worst:.2f}.".format(group, **figures)
        )


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add(
        "--networks",
        nargs="+",
        default=["zoo"],
        choices=[*GROUPS, *NETWORKS],
        metavar="NAME",
        help="networks or groups of them (default: zoo): %(choices)s",
    )
    add("--precision", choices=PEERS_AT, default="fp16")
    add("--no-peers", action="store_true", help="time only gpud")
    add("--peers-from", type=Path, metavar="JSON", help="take the peers' times from an earlier run")
    add("--pageable", action="store_true", help="also time gpud from ordinary NumPy arrays")
    add("--profiles", type=Path, metavar="FILE", help="append the time of each row's steps here")
    add("--seconds", type=float, default=0.15, help="for each contestant and row, at least")
    add("--calls", type=int, default=8, help="for each contestant and row, at least")
    add("--loads", type=int, default=4, help="how many networks gpud loads at once")
    add("--timeout", type=float, default=90, help="seconds for one of gpud's loads or calls")
    return parser.parse_args()


def earlier_peers(arguments: argparse.Namespace, device: Record) -> dict[str, Record]:
    if arguments.peers_from is None:
        return {}
    earlier = json.loads(arguments.peers_from.read_text())
    if earlier["precision"] != arguments.precision:
        sys.exit(f"{arguments.peers_from} was measured at {earlier['precision']}")
    if earlier["device"]["name"] != device["name"]:
        sys.exit(f"{arguments.peers_from} was measured on {earlier['device']['name']}")
    return {title(row): row["peers"] for row in earlier["rows"]}


def survey(arguments: argparse.Namespace, gpud: Gpud, torches: dict[str, Torch]) -> list[Record]:
    device = gpud.daemon.client.report("status")["device"]
    earlier = earlier_peers(arguments, device)
    jobs: dict[str, Callable[[], Any]] = {}
    for name, each in torches.items():
        jobs[f"preparing {name}"] = each.prepare
        jobs[f"exporting {name}"] = partial(export_apart, each.sizes[0])
    side_by_side(jobs)

    announce("loading gpud's models")
    with ThreadPoolExecutor(arguments.loads) as pool:
        loads = {
            name: pool.submit(attempt, f"loading {name}", partial(gpud.warm, each.sizes))
            for name, each in torches.items()
        }

    announce("timing")
    rows: list[Record] = []
    report = {
        "device": device,
        "torch": torch.__version__,
        "precision": arguments.precision,
        "loads": {name: load.result() for name, load in loads.items()},
        "rows": rows,
    }

    def measure(into: Record, name: str, job: Callable[..., Record]) -> None:
        timed = partial(job, arguments.calls, arguments.seconds)
        into[name] = attempt(f"{title(rows[-1])} {name}", timed)
        write_json(arguments.json, report | {"summary": summarise(rows)})

    for name, each in torches.items():
        for cases in each.sizes:
            row: Record = {"network": name, "rows": cases.rows, "gpud": {}}
            row["peers"] = earlier.get(title(row), {})
            rows.append(row)
            for peer in each.peers:
                measure(row["peers"], peer, partial(each.measure, cases, peer))
            measure(row, "gpud", partial(gpud.measure, cases, False))
            if arguments.pageable:
                measure(row, "pageable", partial(gpud.measure, cases, True))
            if arguments.profiles:
                attempt(f"profiling {cases}", partial(gpud.profile, cases, arguments.profiles))
    return rows


def export_apart(cases: Cases) -> None:
    in_own_process(cases.model)


def main() -> int:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    # Every network has processes of its own, so each gets a small share of the cores.
    os.environ["OMP_NUM_THREADS"] = "2"
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(arguments.work / "inductor"))
    multiprocessing.set_forkserver_preload(["torch"])

    alone = arguments.no_peers or arguments.peers_from or arguments.device == "cpu"
    peers = () if alone else PEERS_AT[arguments.precision]
    torches = {
        name: Torch([Cases(arguments.work, name, rows) for rows in NETWORKS[name].rows], peers)
        for word in arguments.networks
        for name in GROUPS.get(word, [word])
    }
    gpud = Gpud(arguments)
    try:
        rows = survey(arguments, gpud, torches)
        print_results(rows, arguments.pageable)
        sys.stdout.flush()
    finally:
        stops = {f"stopping {name}": each.process.close for name, each in torches.items()}
        ends = side_by_side({"stopping gpud": gpud.close, **stops})
    failures = [failure for row in rows for failure in failures_of(row)]
    failures += [f"{name}: {end['failure']}" for name, end in ends.items() if "failure" in end]
    for failure in failures:
        print(f"FAILED: {failure[-600:]}")
    announce("done")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
