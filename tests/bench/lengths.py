"""Times 32 blocking callers that send calls of many sizes, from an empty kernel cache.

They are compared with callers that all send one size: the longest for the encoders, as if they had
padded their texts, and the mean for the others. That size is timed again as the model's `warm-up`.
Each rate is taken once tuning has ended. The networks have random weights, and are built here
without PyTorch; NAME=FILE.onnx sends NAME's calls to that file instead.
gpud and gpud-mixed-callers must be on PATH.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from common import Record, make_parser, print_table, shapes_of, write_json
from harness import Arrays, Daemon, find_program, make_model, tensor

RANDOM = np.random.default_rng(0)
OUTPUT_BYTES = 1 << 20
TICK_S = 0.5
SIZES = ("many", "one", "warm-up")
COUNTERS = ("units", "batches", "padding_bytes", "input_bytes")


def floats(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: Arrays = {}

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a weight."""
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"w{len(self.weights)}")
            if not isinstance(each, str):
                self.weights[names[-1]] = np.asarray(each)
        name = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self(
            "Add", self("MatMul", x, floats(inputs, outputs) / inputs**0.5), floats(outputs)
        )

    def norm(self, x: str, width: int) -> str:
        return self("LayerNormalization", x, np.ones(width, np.float32), floats(width) / 10)

    def model(self, output: str, *inputs: onnx.ValueInfoProto) -> onnx.ModelProto:
        return make_model(self.nodes, inputs, [tensor(output, None)], self.weights, 21)


def encoder(masked: bool, can_pad: bool = True) -> onnx.ModelProto:
    g = Graph()
    places = g("Slice", floats(512, 384), [0], g("Shape", "ids", start=1))
    x = g.norm(g("Add", g("Gather", floats(30522, 384), "ids"), places), 384)
    shown = g("Unsqueeze", g("Cast", "mask", to=onnx.TensorProto.BOOL), [1, 2]) if masked else ""
    for _ in range(6):
        q, k, v = (
            g("Transpose", g("Reshape", g.dense(x, 384, 384), [0, 0, 12, 32]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g("Mul", g("MatMul", q, k), np.float32(32**-0.5))
        scores = g("Where", shown, scores, np.float32(-1e4)) if masked else scores
        mixed = g("Transpose", g("MatMul", g("Softmax", scores), v), perm=[0, 2, 1, 3])
        x = g.norm(g("Add", x, g.dense(g("Reshape", mixed, [0, 0, 384]), 384, 384)), 384)
        x = g.norm(g("Add", x, g.dense(g("Gelu", g.dense(x, 384, 1536)), 1536, 384)), 384)
    if not can_pad:
        # A filter that is as long as the text rules padding out.
        line = g("Unsqueeze", g("Cast", "ids", to=onnx.TensorProto.FLOAT), [1])
        zeros = g("ConstantOfShape", g("Concat", [1, 1], g("Shape", "ids", start=1), axis=0))
        x = g("Add", x, g("Conv", line, zeros))
    inputs = [tensor(name, ["rows", "tokens"], np.int64) for name in ("ids", "mask")[: 1 + masked]]
    return g.model(g("ReduceMean", x, [1], keepdims=0), *inputs)


def mesh_graph() -> onnx.ModelProto:
    g = Graph()

    def mlp(*parts: str) -> str:
        hidden = g("Relu", g.dense(g("Concat", *parts, axis=1), 128 * len(parts), 128))
        return g.norm(g.dense(hidden, 128, 128), 128)

    n = g("Relu", g.norm(g.dense("nodes", 12, 128), 128))
    e = g("Relu", g.norm(g.dense("edges", 3, 128), 128))
    ends = g("Expand", g("Unsqueeze", "receivers", [1]), g("Shape", e))
    for _ in range(6):
        e = g("Add", e, mlp(e, g("Gather", n, "senders"), g("Gather", n, "receivers")))
        sums = g("ScatterElements", g("ConstantOfShape", g("Shape", n)), ends, e, reduction="add")
        n = g("Add", n, mlp(n, sums))
    indices = [tensor(name, ["e"], np.int64) for name in ("senders", "receivers")]
    features = tensor("nodes", ["n", 12]), tensor("edges", ["e", 3])
    return g.model(g.dense(n, 128, 3), *features, *indices)


def unet() -> onnx.ModelProto:
    g = Graph()

    def block(x: str, inputs: int, outputs: int) -> str:
        for width in (inputs, outputs):
            x = g("Conv", x, floats(outputs, width, 3, 3) / width, floats(outputs), pads=[1] * 4)
            x = g("GroupNormalization", x, floats(outputs), floats(outputs), num_groups=8)
            x = g("Mul", x, g("Sigmoid", x))
        return x

    skips = [block("x", 4, 32)]
    for width in (32, 64, 128):
        pooled = g("MaxPool", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(block(pooled, width, 2 * width))
    x = skips.pop()
    for width in (128, 64, 32):
        x = g("ConvTranspose", x, floats(2 * width, width, 2, 2) / width, strides=[2, 2])
        x = block(g("Concat", x, skips.pop(), axis=1), 2 * width, width)
    return g.model(g("Conv", x, floats(4, 32, 1, 1)), tensor("x", ["rows", 4, "height", "width"]))


def text(masked: bool, length: int) -> Arrays:
    ids = {"ids": RANDOM.integers(0, 30522, (1, length))}
    return ids | {"mask": np.ones((1, length), np.int64)} if masked else ids


def mesh(nodes: int) -> Arrays:
    senders, receivers = RANDOM.integers(0, nodes, (2, 6 * nodes))
    features = {"nodes": floats(nodes, 12), "edges": floats(6 * nodes, 3)}
    return features | {"senders": senders, "receivers": receivers}


# A model, its calls of many sizes, and its call of one.
Workload = tuple[onnx.ModelProto, list[Arrays], Arrays]


def texts(masked: bool) -> Workload:
    lengths = np.clip(RANDOM.lognormal(np.log(45), 0.8, 1000), 5, 256).astype(int)
    return encoder(masked), [text(masked, length) for length in lengths], text(masked, 256)


def meshes() -> Workload:
    return mesh_graph(), [mesh(nodes) for nodes in RANDOM.integers(20, 2001, 200)], mesh(1010)


def images() -> Workload:
    calls = [{"x": floats(1, 4, *sides)} for sides in 8 * RANDOM.integers(8, 25, (200, 2))]
    return unet(), calls, {"x": floats(1, 4, 128, 128)}


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "encoder": lambda: texts(masked=False),
    "masked-encoder": lambda: texts(masked=True),
    "mesh-graph": meshes,
    "unet": images,
}


@contextlib.contextmanager
def cold_daemon(models: dict[str, onnx.ModelProto | Path], arguments: Any) -> Iterator[Daemon]:
    """It has both tiers, and an empty kernel cache."""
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


def take_mark(gpud: Daemon, callers: subprocess.Popen[bytes], after_s: float) -> Record:
    """The model's report, with the callers' figures."""
    assert callers.stdin
    assert callers.stdout
    time.sleep(after_s)
    callers.stdin.write(b"\n")
    mark: Record = gpud.model_report("net") | json.loads(callers.stdout.readline())
    return mark


def rate(first: Record, last: Record) -> float:
    return float(1e9 * (last["calls"] - first["calls"]) / (last["ns"] - first["ns"]))


def follow(
    gpud: Daemon, callers: subprocess.Popen[bytes], least_s: float, warm_s: float
) -> list[Record]:
    """Prints the callers' progress, until nothing is compiled or tuned any more."""
    marks = [take_mark(gpud, callers, 0)]
    while marks[-1]["ns"] < warm_s * 1e9:
        marks.append(take_mark(gpud, callers, TICK_S))
        before, now = marks[-2:]
        print(
            f"{now['ns'] / 1e9:4.1f} s: {rate(before, now):7,.0f} calls/s, "
            f"longest {now['longest_ns'] / 1e6:4.0f} ms, "
            f"{now['compiles']} compiles, {now['tuning_plans']} being tuned",
            file=sys.stderr,
            flush=True,
        )
        is_tuned = not now["tuning_plans"] and 0 < before["compiles"] == now["compiles"]
        if is_tuned and now["ns"] >= least_s * 1e9:
            break
    return marks


def measure(model: Path, calls: list[Arrays], warms_up: bool, arguments: Any) -> Record:
    names = [each.name for each in onnx.load(model, load_external_data=False).graph.input]
    calls = [dict(zip(names, call.values(), strict=True)) for call in calls]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{i}.npz" for i in range(len(calls))]
        for file, call in zip(files, calls, strict=True):
            np.savez(file, allow_pickle=False, **call)
        with cold_daemon({} if warms_up else {"net": model}, arguments) as gpud:
            if warms_up:
                gpud.client.load("net", model, persist=False, warm_up=shapes_of(calls[0]))
            words = [find_program("gpud-mixed-callers"), gpud.socket, "net", OUTPUT_BYTES, *files]
            with subprocess.Popen(
                list(map(str, words)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            ) as callers:
                marks = follow(
                    gpud, callers, arguments.after if len(calls) > 1 else 0, arguments.warm
                )
                first, last = marks[-1], take_mark(gpud, callers, arguments.seconds)
    added = {key: last[key] - first[key] for key in COUNTERS}
    return {
        "calls_per_second": rate(first, last),
        "after_s": first["ns"] / 1e9,
        "longest_ms": max(mark["longest_ns"] for mark in [*marks, last]) / 1e6,
        "compiles": last["compiles"],
        "mean_batch": added["units"] / max(added["batches"], 1),
        "padding_percent": 100 * added["padding_bytes"] / max(added["input_bytes"], 1),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "networks", nargs="*", default=["masked-encoder"], help=", ".join(WORKLOADS)
    )
    parser.add_argument("--warm", type=float, default=30, help="the most seconds for tuning")
    parser.add_argument("--after", type=float, default=0, help="the least, for many sizes")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES, help="time only these")
    parser.add_argument("--log", type=Path, help="append the daemons' logs here")
    arguments = parser.parse_args()
    results = {}
    for name, _, file in (word.partition("=") for word in arguments.networks):
        model, mixed, single = WORKLOADS[name]()
        with tempfile.NamedTemporaryFile(suffix=".onnx") as built:
            onnx.save(model, built.name)
            for sizes in arguments.only:
                calls = mixed if sizes == "many" else [single]
                record = measure(Path(file or built.name), calls, sizes == "warm-up", arguments)
                print(f"{name}, {sizes}: {record}", file=sys.stderr, flush=True)
                results[f"{name}, {sizes}"] = record
    write_json(arguments.json, {"device": arguments.device, "results": results})
    rows = [[name, *(f"{value:,.1f}" for value in r.values())] for name, r in results.items()]
    heads = ["sizes", "calls/s", "after s", "longest ms", "compiles", "batch", "padding %"]
    print_table([heads, *rows])


if __name__ == "__main__":
    main()
