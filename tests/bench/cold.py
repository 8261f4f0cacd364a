"""Times first answers with an empty kernel cache: of each file after its load begins, and of new
shapes in an encoder that needs exact plans. gpud must be on PATH.
"""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from common import Record, cold_daemon, make_parser, write_json
from workloads import encoder, text

DYNAMIC_SIZE = 8


def time_load(file: Path, arguments: Any) -> Record:
    with cold_daemon({}, arguments) as gpud:
        start = time.monotonic()
        gpud.client.load("net", file, persist=False)
        loaded_s, model = time.monotonic() - start, gpud.model("net")
        sizes = {
            p.name: [n if n >= 0 else DYNAMIC_SIZE for n in p.shape or ()] for p in model.inputs
        }
        model.infer({port.name: np.zeros(sizes[port.name], port.dtype) for port in model.inputs})
        record = {"loaded_s": loaded_s, "first_answer_s": time.monotonic() - start}
        if arguments.tuned:
            gpud.await_tuning()
            record["tuned_s"] = time.monotonic() - start
    return record


def time_shapes(arguments: Any) -> Record:
    with cold_daemon({}, arguments) as gpud:
        gpud.client.load("net", encoder(masked=False, can_pad=False), persist=False)
        model, waits_ms = gpud.model("net"), []
        for length in np.random.default_rng(0).permutation(np.arange(5, 257))[: arguments.shapes]:
            call, start = text(False, length), time.monotonic()
            model.infer(call)
            waits_ms.append(1000 * (time.monotonic() - start))
        assert gpud.model_report("net")["padding_bytes"] == 0
    first, *later = waits_ms
    return {
        "first_ms": first,
        "median_ms": statistics.median(later),
        "longest_later_ms": max(later),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="ONNX files")
    parser.add_argument("--tuned", action="store_true", help="also wait until each is tuned")
    parser.add_argument("--shapes", type=int, default=20, help="how many new shapes; 0 for none")
    parser.add_argument("--log", type=Path, help="append the daemons' logs here")
    arguments = parser.parse_args()
    results = {}
    for file in [*arguments.files, *([None] if arguments.shapes else [])]:
        name = file.stem if file else "new shapes"
        results[name] = time_load(file, arguments) if file else time_shapes(arguments)
        print(name, *(f"{key} {value:.2f}" for key, value in results[name].items()), flush=True)
    write_json(arguments.json, {"device": arguments.device, "results": results})


if __name__ == "__main__":
    main()
