"""Times the native protocol, HTTP and gRPC on one daemon, with one row a call.

HTTP and gRPC are driven by perf_analyzer, and the native paths by gpud-callers. Those two and gpud
must be on PATH. With --triton, perf_analyzer also drives NVIDIA's Triton server, on the CPU.

    protocols.py surrogate connect4 --callers 1 16
    protocols.py surrogate --device cpu --precision fp32 --callers 1 --triton SITE_PACKAGES
"""

import argparse
import contextlib
import csv
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import grpc
import numpy as np

from common import (
    Record,
    find_model,
    make_parser,
    print_table,
    run_callers,
    write_cases,
    write_json,
)
from harness import TOLERANCES, Daemon, assert_close, find_program, free_address, reference
from harness.compare import ROW_FACTOR
from harness.frames import field, varint
from oip import DATATYPES, answers, fetch, running
from survival import wait_until

Measure = Callable[[int], Record]
NAME = "model"
RAW_OUTPUT_CONTENTS = 6


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="+", help="as for throughput.py")
    add("--callers", nargs="+", type=int, default=[1, 16], help="calls in flight (default: 1 16)")
    add("--precision", default="fp16", choices=list(TOLERANCES))
    add("--seconds", type=float, default=1.5, help="for each row of the table (default: 1.5)")
    add("--triton", type=Path, help="the folder that nvidia-pytriton is installed in")
    return parser.parse_args()


def raw_outputs(response: bytes) -> Iterator[bytes]:
    """Every field of a ModelInferResponse has a one-byte tag and a length."""
    while response:
        end = next(i for i in range(1, len(response)) if response[i] < 128) + 1
        length = sum((byte & 127) << 7 * i for i, byte in enumerate(response[1:end]))
        if response[0] >> 3 == RAW_OUTPUT_CONTENTS:
            yield response[end : end + length]
        response = response[end + length :]


def check_answers(daemon: Daemon, path: Path, precision: str) -> None:
    """The timed calls do not look at them."""
    with np.load(daemon.folder / "inputs.npz") as cases:
        inputs = {name: cases[name][0, ...] for name in cases}
    names = {np.dtype(dtype): name for name, dtype in DATATYPES.items()}
    tensors, message = [], field(1, NAME.encode())
    for name, x in inputs.items():
        datatype, shape = names[x.dtype], b"".join(map(varint, x.shape))
        tensors.append({"name": name, "datatype": datatype, "shape": x.shape, "data": x.tolist()})
        tensor = field(1, name.encode()) + field(2, datatype.encode()) + field(3, shape)
        message += field(5, tensor) + field(7, x.tobytes())

    by_http = fetch(daemon.http, f"/v2/models/{NAME}/infer", {"inputs": tensors}).json()["outputs"]
    with grpc.insecure_channel(daemon.grpc) as channel:
        by_grpc = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message)
    expected, by_library = reference(path)(inputs), daemon.model(NAME).infer(inputs)
    for output, raw in zip(by_http, raw_outputs(by_grpc), strict=True):
        y = expected[output["name"]]
        from_json, from_bytes = np.array(output["data"], y.dtype), np.frombuffer(raw, y.dtype)
        for got in (by_library[output["name"]], from_json, from_bytes):
            assert_close(got.reshape(y.shape), y, ROW_FACTOR * TOLERANCES[precision])


def native(daemon: Daemon, seconds: float, callers: int, *options: object) -> Record:
    inputs = daemon.folder / "inputs.npz"
    record = run_callers(daemon, NAME, inputs, "--threads", callers, "--seconds", seconds, *options)
    latency = record["latency_us"]
    return {"rate": record["calls_per_second"], "median": latency["median"], "p99": latency["p99"]}


def analyze(daemon: Daemon, seconds: float, options: list[object], callers: int) -> Record:
    """It reports the last three windows of time, and is told to take any as stable."""
    report = daemon.folder / "report.csv"
    words = [find_program("perf_analyzer"), "-m", NAME, "-f", report, *options]
    words += ["--concurrency-range", callers, "--max-threads", callers]
    words += ["--measurement-interval", round(seconds * 1000 / 3.6), "--stability-percentage", 999]
    words += ["--warmup-request-count", 200]
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=120
    )
    if done.returncode != 0:
        raise RuntimeError(done.stdout[-300:] + done.stderr[-300:])
    (row,) = csv.DictReader(report.read_text().splitlines())
    columns = {"rate": "Inferences/Second", "median": "p50 latency", "p99": "p99 latency"}
    return {key: float(row[column]) for key, column in columns.items()}


@contextlib.contextmanager
def triton(site: Path, daemon: Daemon, path: Path) -> Iterator[dict[str, str]]:
    """Gives its addresses. The wheel has only the Python backend, which here calls ONNX Runtime."""
    home, model = site / "pytriton" / "tritonserver", daemon.folder / "triton" / NAME
    (model / "1").mkdir(parents=True)
    (model / "1" / "model.onnx").symlink_to(path.resolve())
    (model / "1" / "model.py").symlink_to(Path(__file__).resolve().with_name("triton_model.py"))
    backend = daemon.folder / "backends" / "python"
    backend.mkdir(parents=True)
    stubs = home / "python_backend_stubs" / f"{sys.version_info.major}.{sys.version_info.minor}"
    for file in (*stubs.iterdir(), *(home / "backends" / "python").iterdir()):
        (backend / file.name).symlink_to(file.resolve())

    config = fetch(daemon.http, f"/v2/models/{NAME}/config").json()
    lines = ['backend: "python"', f"max_batch_size: {config['max_batch_size']}"]
    lines += ["instance_group { kind: KIND_CPU }"]
    for side in ("input", "output"):
        for port in config[side]:
            fields = f'name: "{port["name"]}" data_type: {port["data_type"]} dims: {port["dims"]}'
            lines.append(f"{side} {{ {fields} }}")
    (model / "config.pbtxt").write_text("\n".join(lines))

    addresses = {"http": free_address(), "grpc": free_address()}
    words = ["env", f"GPUD_MODULE_PATH={':'.join(sys.path)}"]
    words += [f"{home}/bin/tritonserver", f"--model-repository={model.parent}"]
    words += [f"--backend-directory={backend.parent}", "--allow-metrics=false"]
    for protocol, address in addresses.items():
        host, port = address.split(":")
        words += [f"--{protocol}-address={host}", f"--{protocol}-port={port}"]
    with running(*words, log=daemon.folder / "triton.log"):
        if not wait_until(lambda: answers(addresses["http"], "/v2/health/ready"), 30):
            raise RuntimeError("Triton did not start")
        yield addresses


def list_paths(
    daemon: Daemon, tcp: str, seconds: float, peer: dict[str, str]
) -> dict[str, Measure]:
    def analyzer(protocol: str, address: object, *options: object) -> Measure:
        return partial(analyze, daemon, seconds, ["-i", protocol, "-u", address, *options])

    as_json = ["--input-tensor-format", "json", "--output-tensor-format", "json"]
    paths: dict[str, Measure] = {
        "native, shared memory": partial(native, daemon, seconds),
        "native, TCP": lambda callers: native(daemon, seconds, callers, "--server", tcp),
        "HTTP": analyzer("http", daemon.http, "--sync"),
        "HTTP, JSON": analyzer("http", daemon.http, "--sync", *as_json),
        "gRPC": analyzer("grpc", daemon.grpc, "--sync"),
        "gRPC, Unix socket": analyzer("grpc", f"unix:{daemon.grpc_socket}", "--sync"),
        "gRPC, stream": analyzer("grpc", daemon.grpc, "--streaming", "--async"),
    }
    if peer:
        paths["Triton, HTTP"] = analyzer("http", peer["http"], "--sync")
        paths["Triton, gRPC"] = analyzer("grpc", peer["grpc"], "--sync")
    return paths


def measure_model(word: str, arguments: argparse.Namespace) -> Iterator[Record]:
    path = find_model(word, arguments.work)
    tcp = free_address()
    options = {
        "device": arguments.device,
        "precision": arguments.precision,
        "flags": ["--listen", tcp],
    }
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon({NAME: path}, http=True, grpc=True, **options))
        device = daemon.client.report("status")["device"]["name"]
        write_cases(daemon.model(NAME), path, 16, daemon.folder)
        check_answers(daemon, path, arguments.precision)
        peer = (
            stack.enter_context(triton(arguments.triton, daemon, path)) if arguments.triton else {}
        )
        for callers in arguments.callers:
            for name, measure in list_paths(daemon, tcp, arguments.seconds, peer).items():
                record = {
                    "model": Path(word).name,
                    "device": device,
                    "path": name,
                    "callers": callers,
                }
                try:
                    yield record | measure(callers)
                except (RuntimeError, OSError, subprocess.TimeoutExpired) as error:
                    yield record | {"error": str(error)}


def main() -> int:
    arguments = parse_arguments()
    records: list[Record] = []
    for word in arguments.models:
        try:
            for record in measure_model(word, arguments):
                records += [record]
        except (AssertionError, RuntimeError, grpc.RpcError) as error:
            records += [{"model": word, "error": repr(error)}]
    write_json(arguments.json, {"results": records})

    failures = [record for record in records if "error" in record]
    for record in failures:
        print("FAILED:", record, file=sys.stderr)
    rows = [
        [
            f"{r['model']}: {r['path']}",
            *(f"{r[k]:,.0f}" for k in ("callers", "rate", "median", "p99")),
        ]
        for r in records
        if "error" not in r
    ]
    print(f"On {records[0].get('device')}, {arguments.precision}")
    print_table([["path", "callers", "calls/s", "median us", "p99 us"], *rows])
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
