"""What the benchmarks share. Importing it makes `harness` importable."""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "system"))

from harness import Arrays, Daemon, find_program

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


def run_callers(daemon: Daemon, model: str, inputs: Path, *options: object) -> Record:
    words = (find_program("gpud-callers"), "--server", daemon.socket, model, inputs, *options)
    done = subprocess.run([str(word) for word in words], capture_output=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.decode(errors="replace").strip())
    return dict(json.loads(done.stdout))


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as archive:
        return dict(archive)


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An interrupted run leaves no half-written file for the next one to reuse."""
    unfinished = path.with_suffix(".part.npz")
    np.savez(unfinished, **arrays)
    unfinished.rename(path)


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
