"""Changes models under busy callers of connect4, and checks every answer against its version.

    swaps     new weights once a second, not persisted
    load      resnet50 loads meanwhile, with no kernels in the cache
    churn     many swaps, and many loads and unloads; memory must end where it began
    trainer   PyTorch trains on the same GPU, and then fills it

gpud and gpud-callers must be on PATH.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import numpy as np
import onnx
from onnx import numpy_helper

from common import (
    Record,
    find_model,
    make_parser,
    print_table,
    run_callers,
    save_arrays,
    write_json,
)
from harness import TOLERANCES, Arrays, Daemon, GpudError, make_model, node, reference, tensor
from harness.compare import ROW_FACTOR

NAME = "connect4"
CASES = 64
MIB = 2**20
SLACK_MIB = 8  # For what malloc() and the driver keep. That is 8 KiB a cycle.


def with_random_weights(path: Path, seed: int) -> tuple[bytes, Arrays]:
    """Larger than PyTorch's initial ones, with which all networks give much the same answers."""
    model, rng, weights = onnx.load(path), np.random.default_rng(seed), {}
    for initializer in model.graph.initializer:
        shape = list(initializer.dims)
        scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        weights[initializer.name] = values = rng.normal(0, scale, shape).astype(np.float32)
        initializer.CopyFrom(numpy_helper.from_array(values, initializer.name))
    return bytes(model.SerializeToString()), weights


def product(rows: int, columns: int) -> bytes:
    ports = [tensor("x", ["n", rows])], [tensor("y", ["n", columns])]
    weights = {"w": np.zeros((rows, columns), np.float32)}
    return bytes(make_model([node("MatMul", "x w", "y")], *ports, weights).SerializeToString())


class Bench:
    """Odd and even versions of the model have different weights."""

    def __init__(self, daemon: Daemon, arguments: argparse.Namespace) -> None:
        self.daemon, self.arguments = daemon, arguments
        self.results: Record = {"answers checked": 0, "answers wrong": 0}
        self.tolerance = ROW_FACTOR * TOLERANCES[arguments.precision]
        path = find_model(NAME, arguments.work)
        self.sets = [with_random_weights(path, seed) for seed in (0, 1)]
        self.boards = np.random.default_rng(0).random((CASES, 1, 3, 6, 7), np.float32).round()
        save_arrays(daemon.folder / "inputs.npz", {"x": self.boards})
        even, odd = (self.write_answers(parity) for parity in (0, 1))
        gap = np.linalg.norm(even - odd, axis=-1) / np.linalg.norm(odd, axis=-1)
        assert gap.min() > 2 * self.tolerance, "an answer could match both versions"
        self.version = daemon.client.load(NAME, self.sets[1][0], persist=False)

    def write_answers(self, parity: int) -> np.typing.NDArray[np.float32]:
        answers = reference(onnx.load_from_string(self.sets[parity][0]))({"x": self.boards[:, 0]})
        cases = {name: values[:, None] for name, values in answers.items()}
        save_arrays(self.daemon.folder / f"{parity}.npz", cases)
        return answers["policy"]

    def call(self, seconds: float) -> Record:
        """Raises if a call fails."""
        folder = self.daemon.folder
        record = run_callers(
            *(self.daemon, NAME, folder / "inputs.npz", "--threads", self.arguments.threads),
            *("--expected", folder / "1.npz", "--expected-even", folder / "0.npz"),
            *("--seconds", seconds, "--row-tolerance", self.tolerance),
        )
        self.results["answers checked"] += record["checked"]
        self.results["answers wrong"] += record["wrong"]
        return record

    def swap(self) -> float:
        """Returns the milliseconds from the call until the version is live."""
        file, tensors = self.sets[(self.version + 1) % 2]
        source = file if self.version % 4 < 2 else tensors
        start = time.perf_counter()
        self.version = self.daemon.client.load(NAME, source, persist=False)
        return (time.perf_counter() - start) * 1e3

    def call_while_swapping(self, times_ms: list[float]) -> Record:
        with ThreadPoolExecutor() as pool:
            calling = pool.submit(self.call, self.arguments.seconds)
            time.sleep(0.5)
            while not calling.done():
                times_ms.append(self.swap())
                time.sleep(max(1 - times_ms[-1] / 1e3, 0))
        return calling.result()

    def note_calls(self, label: str, records: list[Record]) -> float:
        rate = float(mean(record["calls_per_second"] for record in records))
        p99, longest = (max(r["latency_us"][key] for r in records) for key in ("p99", "max"))
        self.results[label] = f"{rate:,.0f}/s, p99 {p99:,.0f} us, longest {longest / 1e3:.1f} ms"
        return rate

    def swaps(self) -> None:
        steady, swapping, times_ms = [], [], list[float]()
        for _ in range(2):
            steady.append(self.call(self.arguments.seconds))
            swapping.append(self.call_while_swapping(times_ms))
        before = self.note_calls("calls", steady)
        cost = 1 - self.note_calls("calls, a swap each second", swapping) / before
        self.results["cost of swapping"] = f"{cost:.1%}"
        self.results["swaps under load, ms"] = " ".join(f"{each:.1f}" for each in times_ms)
        reused = self.daemon.model_report(NAME)["reused_plans"]
        assert reused > 0, f"swap {len(times_ms)} reused no plan; the first two never do"

    def load(self) -> None:
        """One more caller covers the moments between two runs of the others."""
        path, model = find_model("resnet50", self.arguments.work), self.daemon.model(NAME)
        client, waits_ms, records = self.daemon.connect(), [0.0], list[Record]()
        model.infer({"x": self.boards[0]})

        def load_later() -> float:
            time.sleep(0.5)
            start = time.perf_counter()
            client.load("resnet50", path, persist=False, timeout_us=300 * 10**6)
            return time.perf_counter() - start

        def keep_calling() -> None:
            while not loading.done():
                records.append(self.call(3))

        with ThreadPoolExecutor() as pool:
            loading = pool.submit(load_later)
            calling = pool.submit(keep_calling)
            while not calling.done():
                start = time.perf_counter()
                model.infer({"x": self.boards[0]})
                waits_ms.append((time.perf_counter() - start) * 1e3)
        calling.result()
        self.results["resnet50 loads in"] = f"{loading.result():.1f} s"
        self.note_calls("calls while it loads", records)
        self.results["longest wait of one more caller"] = f"{max(waits_ms):.1f} ms"
        client.unload("resnet50")

    def memory(self) -> dict[str, float]:
        time.sleep(0.5)  # Dropped versions and empty slabs go back.
        status = self.daemon.client.report("status")
        sizes = {"pool": status["pool"]["used_bytes"], "pinned": status["pinned_bytes"]}
        sizes["host"] = self.daemon.memory_bytes()
        if status["device"]["kind"] == "cuda":
            sizes["device"] = self.daemon.metric("gpud_device_memory_used_bytes")
        return {kind: size / MIB for kind, size in sizes.items()}

    def repeat(self, label: str, change: Callable[[], object]) -> None:
        for _ in range(20):
            change()
        before, start = self.memory(), time.monotonic()
        for _ in range(self.arguments.cycles):
            change()
        seconds, after = time.monotonic() - start, self.memory()
        self.results[f"{self.arguments.cycles} {label} in {seconds:.0f} s, MiB"] = ", ".join(
            f"{kind} {before[kind]:.1f} -> {after[kind]:.1f}" for kind in before
        )
        assert (before["pool"], before["pinned"]) == (after["pool"], after["pinned"])
        assert all(after[kind] - before[kind] <= SLACK_MIB for kind in before)

    def churn(self) -> None:
        small = product(256, 256)

        def load_and_unload() -> None:
            self.daemon.client.load("small", small, persist=False, max_batch=2)
            self.daemon.client.unload("small")

        self.repeat("swaps", self.swap)
        self.repeat("loads and unloads", load_and_unload)

    def trainer(self) -> None:
        command = [sys.executable, str(Path(__file__).with_name("neighbour.py"))]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as neighbour:

            def tell(order: str) -> None:
                print(order, file=neighbour.stdin, flush=True)
                assert neighbour.stdout and neighbour.stdout.readline(), "the trainer has stopped"

            tell("train")
            times_ms: list[float] = []
            self.note_calls("calls beside a trainer", [self.call_while_swapping(times_ms)])
            self.results["longest swap beside a trainer"] = f"{max(times_ms):.1f} ms"
            tell("fill")
            try:
                self.daemon.client.load("large", product(8192, 16384), persist=False)
            except GpudError as error:
                self.results["a load on a full card"] = str(error)
                assert error.status == "no_memory"
            else:
                raise AssertionError("a large model loaded on a full card")
            self.note_calls("calls and swaps on a full card", [self.call_while_swapping([])])


def main() -> int:
    parts = ["swaps", "load", "churn", "trainer"]
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--precision", default="fp16", choices=list(TOLERANCES))
    parser.add_argument("--threads", type=int, default=128, help="callers (default: 128)")
    parser.add_argument("--seconds", type=float, default=4, help="of each run (default: 4)")
    parser.add_argument("--cycles", type=int, default=1000, help="of churn (default: 1000)")
    arguments = parser.parse_args()

    options, failed = {"device": arguments.device, "precision": arguments.precision}, False
    with (
        tempfile.TemporaryDirectory() as cache,
        Daemon(http=True, flags=["--cache", cache], **options) as daemon,
    ):
        device = daemon.client.report("status")["device"]["name"]
        bench = Bench(daemon, arguments)
        for part in arguments.parts:
            try:
                getattr(bench, part)()
            except (AssertionError, GpudError, RuntimeError):
                traceback.print_exc()
                bench.results[part], failed = "FAILED", True
        write_json(arguments.json, {"device": device, "results": bench.results})
        rows = [[label, str(value)] for label, value in bench.results.items()]
        print_table([[f"{device}, {arguments.precision}", "result"], *rows])
    return failed or bench.results["answers wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
