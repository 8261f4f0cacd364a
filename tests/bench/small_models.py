"""Times one call of each third-party model from Python, beside ONNX Runtime on one CPU core.

Both get ordinary NumPy arrays by name. The models are those in $GPUD_SHARED/models.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnxruntime

from common import load_arrays, median_us, print_table, shapes_of
from harness import Arrays, Daemon, shared_models
from harness.programs import find_python_package

LEAST_CALLS = 10


def time_onnxruntime(model: Path, inputs: Arrays, seconds: float) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return median_us([lambda: session.run(None, inputs)], LEAST_CALLS, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contestant and model")
    arguments = parser.parse_args()
    if (root := shared_models()) is None:
        sys.exit("set GPUD_SHARED to a folder with models/NAME/model.onnx and inputs.npz")
    sys.path.insert(0, str(find_python_package()))
    import gpud

    folders = [path.parent for path in sorted(root.glob("*/inputs.npz"))]
    table, losses = [["Model", "Rows", "ONNX Runtime us", "gpud us", "Speed-up"]], 0
    with Daemon(device=arguments.device) as daemon, gpud.connect(daemon.socket) as client:

        def load(folder: Path) -> Arrays:
            inputs = load_arrays(folder / "inputs.npz")
            client.load(
                folder.name, folder / "model.onnx", persist=False, warm_up=shapes_of(inputs)
            )
            client.model(folder.name).infer(inputs)
            return inputs

        with ThreadPoolExecutor(4) as pool:
            calls = list(pool.map(load, folders))
        for folder, inputs in zip(folders, calls, strict=True):
            call = partial(client.model(folder.name).infer, inputs)
            own = median_us([call], LEAST_CALLS, arguments.seconds)
            peer = time_onnxruntime(folder / "model.onnx", inputs, arguments.seconds)
            rows = str(len(next(iter(inputs.values()))))
            table.append([folder.name, rows, f"{peer:,.1f}", f"{own:,.1f}", f"{peer / own:.2f}"])
            losses += own > peer
    print_table(table)
    print(f"\ngpud is slower on {losses} of {len(folders)}.")


if __name__ == "__main__":
    main()
