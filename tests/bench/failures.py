"""Replays five failures of programs whose own threads manage a GPU, at full size.

It takes up to 22 GiB of the device. With --scale, every count of repeats is multiplied, and with
--memory-scale every size.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from common import Record, find_model, make_parser, print_table, write_json
from harness import TOLERANCES, Client, Daemon, reference

import five_failures as replay  # isort: skip

GIB = 2**30
DEADLINE_S = 0.2
LATENESS_S = 0.1  # For 64 of Python's threads to get their turns at the interpreter.

# What was seen, and whether the times held.
Verdict = tuple[str, bool]


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--precision", default="fp16", choices=list(TOLERANCES))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--memory-scale", type=float, default=1)
    return parser.parse_args()


def drift(figures: Record, most: float) -> Verdict:
    times = f"{figures['first_us']:.0f} us, then {figures['last_us']:.0f} us"
    return f"{times} ({figures['ratio'] - 1:+.1%})", figures["ratio"] <= 1 + most


class Replays:
    def __init__(self, client: Client, connect4: Path, arguments: argparse.Namespace) -> None:
        self.client, self.connect4, self.arguments = client, connect4, arguments
        self.random = np.random.default_rng(0)

    def count(self, full: int, least: int) -> int:
        return max(int(full * self.arguments.scale), least)

    def size(self, full: int) -> int:
        return int(full * self.arguments.memory_scale)

    def full_pool(self) -> Verdict:
        model, x = self.client.model("dense-tower"), self.random.random((64, 84), np.float32)
        size, rounds = self.size(GIB), self.count(10, 2)
        seen = replay.hang_on_a_full_pool(self.client, model, x, size, rounds, DEADLINE_S)
        ok, late = seen["outcomes"]["ok"], seen["outcomes"]["timeout"]
        text = (
            f"{ok} ok, {late} timed out; longest {seen['longest_s']:.3f} s of "
            f"{DEADLINE_S} s; refused in {1e3 * seen['refusal_s']:.1f} ms"
        )
        return text, seen["longest_s"] <= DEADLINE_S + LATENESS_S

    def thirty_threads(self) -> Verdict:
        count = self.count(100_000, 30)
        seen = replay.out_of_memory_among_threads(self.client, self.size(GIB), count)
        return f"30 in {seen['large_s']:.2f} s; {count:,} in {seen['small_s']:.1f} s", True

    def uploads(self) -> Verdict:
        seen = replay.uploads_slow_down(self.client, self.count(100_000, 20))
        text, held = drift(seen, 0.1)
        return f"{text}; {seen['spare_bytes'] / 2**20:.1f} MiB spare", held

    def passes(self) -> Verdict:
        model, x = self.client.model("dense-tower"), self.random.random((32768, 84), np.float32)
        seen = replay.later_passes_slow_down(self.client, model, x, self.count(10_000, 10))
        text, held = drift(seen, 0.05)
        return f"{text}; no allocation", held

    def convolutions(self) -> Verdict:
        run, model = reference(self.connect4), self.client.model("connect4")
        boards = [{"x": self.random.random((1, 3, 6, 7), np.float32).round()} for _ in range(64)]
        cases, tolerance = [(x, run(x)) for x in boards], TOLERANCES[self.arguments.precision]
        calls = self.count(100, 1)
        seen = replay.convolutions_among_threads(self.client, model, cases, calls, tolerance)
        return f"{seen['calls']:,} calls, all right", True


def attempt(name: str, run: Callable[[], Verdict]) -> list[str]:
    began = time.monotonic()
    try:
        text, held = run()
    except Exception as error:
        traceback.print_exc()
        text, held = repr(error)[:100], False
    row = [name, text, f"{time.monotonic() - began:.1f}", "ok" if held else "FAILED"]
    print(*row, sep=": ", file=sys.stderr, flush=True)
    return row


def main() -> int:
    arguments = parse_arguments()
    models = {name: find_model(name, arguments.work) for name in ("dense-tower", "connect4")}
    options = {"device": arguments.device, "precision": arguments.precision}
    flags = ["--memory-limit", int(22 * GIB * arguments.memory_scale)]
    with Daemon(models, flags=flags, **options) as daemon:
        device = daemon.client.report("status")["device"]["name"]
        replays = Replays(daemon.client, models["connect4"], arguments)
        rows = [
            attempt("uploads", replays.uploads),
            attempt("forward passes", replays.passes),
            attempt("full pool", replays.full_pool),
            attempt("30 threads", replays.thirty_threads),
            attempt("convolutions", replays.convolutions),
        ]
    write_json(arguments.json, {"device": device, "results": rows})
    print(f"{device}, {arguments.precision}")
    print_table([["failure", "seen", "seconds", "verdict"], *rows])
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
