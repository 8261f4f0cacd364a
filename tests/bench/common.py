"""What the benchmarks share. Importing it makes `harness` importable."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

sys.path.append(str(Path(__file__).resolve().parents[1] / "system"))

from harness import Arrays, Daemon, Model, find_program, reference

Record = dict[str, Any]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda", help="gpud's device (default: cuda)")
    parser.add_argument("--json", type=Path, help="write the results here too")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "gpud-bench",
        help="exported networks and their cases are kept here, and reused (default: %(default)s)",
    )
    return parser


def attempt(title: str, job: Callable[[], Record | None]) -> Record:
    """Turns a failure into a record, so that the run goes on."""
    try:
        record = job() or {}
    except Exception as error:
        record = {"failure": f"{type(error).__name__}: {error}"}
    if "failure" in record:
        print(f"{title}: FAILED: {record['failure'][-600:]}", file=sys.stderr, flush=True)
    elif "median_us" in record:
        print(f"{title}: {record['median_us']:.1f} us", file=sys.stderr, flush=True)
    return record


def in_own_process(job: Callable[[], Any]) -> Any:
    """Its CUDA context and its crashes end with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(job).result()


@contextlib.contextmanager
def cold_daemon(models: dict[str, onnx.ModelProto | Path], arguments: Any) -> Iterator[Daemon]:
    """It has both tiers, and an empty kernel cache. Its log is appended to `arguments.log`."""
    with tempfile.TemporaryDirectory() as cache:
        flags = ["--cache", cache, "--log-level", "debug"]
        env = {"GPUD_CUDA_TEST": ""}
        with Daemon(
            models, device=arguments.device, precision="fp16", flags=flags, env=env
        ) as gpud:
            yield gpud
            if arguments.log:
                with arguments.log.open("a") as log:
                    log.write(gpud.log())


def run_callers(daemon: Daemon, model: str, inputs: Path, *options: object) -> Record:
    words = (find_program("gpud-callers"), "--server", daemon.socket, model, inputs, *options)
    done = subprocess.run([str(word) for word in words], capture_output=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.decode(errors="replace").strip())
    return dict(json.loads(done.stdout))


def median_us(jobs: Sequence[Callable[[], object]], calls: int, seconds: float = 0) -> float:
    """Calls them in turn, at least so many times and for so long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < end:
        job = jobs[len(times) % len(jobs)]
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def shapes_of(inputs: Arrays) -> str:
    """One call, as the setting `warm-up` describes it."""
    return " ".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items() if x.ndim)


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as archive:
        return dict(archive)


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An interrupted run leaves no half-written file for the next one to reuse."""
    unfinished = path.with_suffix(".part.npz")
    np.savez(unfinished, **arrays)
    unfinished.rename(path)


def find_model(word: str, work: Path) -> Path:
    for path in (Path(word), Path(word) / "model.onnx", work / f"{word}.onnx"):
        if path.is_file():
            return path
    import networks  # Only now is torch needed.

    if word not in networks.NETWORKS:
        sys.exit(f"{word} is neither a file nor one of {', '.join(networks.NETWORKS)}")
    return networks.export(word, work)


def write_cases(model: Model, path: Path, count: int, folder: Path) -> None:
    """Random zeros and ones, which suit boards, tokens and measurements alike."""
    rng, run = np.random.default_rng(0), reference(path)
    inputs = {
        port.name: (rng.random([count, *map(abs, port.shape or ())]) < 0.3).astype(port.dtype)
        for port in model.inputs
    }
    answers = [run({name: x[i, ...] for name, x in inputs.items()}) for i in range(count)]
    save_arrays(folder / "inputs.npz", inputs)
    save_arrays(folder / "expected.npz", {n: np.stack([a[n] for a in answers]) for n in answers[0]})


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """As Markdown, with the first row as the header and the numbers on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for first, *rest in (rows[0], rule, *rows[1:]):
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print("|", " | ".join(cells), "|")


def write_json(path: Path | None, report: Record) -> None:
    if path:
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps({"command": sys.argv, **report}, indent=1) + "\n")
        unfinished.rename(path)
