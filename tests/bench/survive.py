"""Measures what mishaps cost the callers. The programs of build/bin must be on PATH.

    survive.py pause connect4       the pause after a kernel traps, and after kill -9
    survive.py killed               what 1,000 killed clients leave behind

Every answer is checked. The exit status is 1 if a call fails or is wrong, if a pause reaches its
limit, or if anything is left behind.
"""

import argparse
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common import Record, find_model, make_parser, print_table, write_cases, write_json
from harness import TOLERANCES, Daemon, free_address
from harness.compare import ROW_FACTOR
from survival import Load, doubler, kill_clients, wait_until

CASES = 256


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("what", choices=["pause", "killed"])
    add("model", nargs="?", default="connect4", help="as for throughput.py (default: connect4)")
    add("--precision", default="fp16", choices=list(TOLERANCES))
    add("--callers", type=int, default=128, help="threads (default: 128)")
    add("--rounds", type=int, default=3, help="of each mishap (default: 3)")
    add("--limit", type=float, default=3, help="seconds that a pause may take (default: 3)")
    add("--clients", type=int, default=1000, help="to kill (default: 1000)")
    return parser.parse_args()


def trap(daemon: Daemon) -> None:
    daemon.send_signal(signal.SIGUSR1)


def kill_and_start(daemon: Daemon) -> None:
    daemon.kill()
    daemon.start()


def measure_pause(
    daemon: Daemon, mishap: Callable[[Daemon], None], arguments: argparse.Namespace
) -> Record:
    """The callers' time runs out during the pause, and each then finishes its call."""
    starts, before = daemon.log().count("ready:"), daemon.model_report("net")["requests"]
    tolerance = ROW_FACTOR * TOLERANCES[arguments.precision]
    load = Load(daemon.socket, daemon.folder, arguments.callers, 1.5, "--row-tolerance", tolerance)
    wait_until(lambda: daemon.model_report("net")["requests"] > before + arguments.callers, 30)
    time.sleep(0.5)
    mishap(daemon)
    report = load.finish()
    assert daemon.log().count("ready:") == starts + 1, "the daemon did not start anew just once"
    return report


def measure_pauses(arguments: argparse.Namespace) -> bool:
    path: Path = find_model(arguments.model, arguments.work)
    records, passed = [], True
    rows = [["Mishap", "Answers checked", "Longest call, s"]]
    for name, program, mishap in (
        ("a kernel traps", "gpud-faulty", trap),
        ("kill -9 and a new start", "gpud", kill_and_start),
    ):
        daemon = Daemon(
            {"net": path}, device=arguments.device, precision=arguments.precision, program=program
        )
        try:
            with daemon:
                write_cases(daemon.model("net"), path, CASES, daemon.folder)
                try:
                    for _ in range(arguments.rounds):
                        report = measure_pause(daemon, mishap, arguments)
                        pause_s = report["latency_us"]["max"] / 1e6
                        records.append({"mishap": name, **report})
                        rows.append([name, f"{report['checked']:,}", f"{pause_s:.2f}"])
                        passed &= pause_s < arguments.limit
                finally:
                    print(daemon.log(), file=sys.stderr)
        except Exception as error:
            print(f"{name}: {error!r}", file=sys.stderr)
            rows.append([name, "FAILED", ""])
            passed = False
    write_json(arguments.json, {"results": records})
    print_table(rows)
    return passed


def measure_leftovers(arguments: argparse.Namespace) -> bool:
    address = free_address()
    with Daemon({"net": doubler()}, device=arguments.device, flags=["--listen", address]) as daemon:
        outcome = kill_clients(daemon, [daemon.socket, address], arguments.clients)
    before, after = outcome["before"], outcome["after"]
    write_json(arguments.json, outcome)
    print(f"{arguments.clients:,} killed; others got {outcome['answers checked']:,} right answers")
    print_table(
        [["", "Before", "After"], *([k, f"{before[k]:,}", f"{after[k]:,}"] for k in before)]
    )
    return bool(before == after and outcome["answers checked"] > 0)


if __name__ == "__main__":
    given = parse_arguments()
    sys.exit(not (measure_pauses if given.what == "pause" else measure_leftovers)(given))
