"""Times a caller of one row beside another process that streams large requests to the same model.

It exits with 1 if the small caller's p99 is then over --p99-us.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from common import Record, make_parser, print_table, run_callers, save_arrays, write_json
from harness import TOLERANCES, Daemon
from throughput import find_model

NAME = "model"
HEAD_START_S = 0.5  # The streamer runs this much longer at either end.


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="dense-tower", help="as for throughput.py")
    add("--precision", default="fp16", choices=list(TOLERANCES))
    add("--rows", type=int, default=32768, help="of each large request (default: 32768)")
    add("--seconds", type=float, default=2, help="for each timing (default: 2)")
    add("--p99-us", type=float, default=500, help="(default: 500)")
    return parser.parse_args()


def measure(daemon: Daemon, arguments: argparse.Namespace) -> dict[str, Record]:
    def run(rows: int, warm_s: float, seconds: float) -> Record:
        inputs = daemon.folder / f"{rows}.npz"
        return run_callers(
            daemon, NAME, inputs, "--buffers", "--warm", warm_s, "--seconds", seconds
        )

    for rows in (1, arguments.rows):
        ports = daemon.model(NAME).inputs
        inputs = {p.name: np.ones([1, rows, *(p.shape or ())[1:]], p.dtype) for p in ports}
        save_arrays(daemon.folder / f"{rows}.npz", inputs)
    records = {
        "one row, alone": run(1, 0.2, arguments.seconds),
        "streamer, alone": run(arguments.rows, 0.2, arguments.seconds),
    }
    with ThreadPoolExecutor() as threads:
        streamer = threads.submit(run, arguments.rows, 0.2, arguments.seconds + 2 * HEAD_START_S)
        records["one row, together"] = run(1, 0.2 + HEAD_START_S, arguments.seconds)
        records["streamer, together"] = streamer.result()
    return records


def main() -> int:
    arguments = parse_arguments()
    path = find_model(arguments.model, arguments.work)
    with Daemon({NAME: path}, device=arguments.device, precision=arguments.precision) as daemon:
        device = daemon.client.report("status")["device"]["name"]
        records = measure(daemon, arguments)
    write_json(arguments.json, {"device": device, "results": records})
    print(f"{arguments.model} on {device}, {arguments.precision}")
    rows = [
        [name, *(f"{record['latency_us'][key]:,.1f}" for key in ("median", "p99"))]
        for name, record in records.items()
    ]
    print_table([["caller", "median us", "p99 us"], *rows])
    return bool(records["one row, together"]["latency_us"]["p99"] > arguments.p99_us)


if __name__ == "__main__":
    sys.exit(main())
