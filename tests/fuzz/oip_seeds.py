"""The models that fuzz_oip serves, and its first inputs."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness import make_model, node, tensor
from harness.frames import field, message
from triton_repository import adder, ports, write_model

# The first byte of an input, and what stands between its parts.
OVER_GRPC, GZIPPED, METHOD_UNIT = 1, 2, 4
SEPARATOR = b"\n--\n"
GET = STREAM = 1
GRPC_QUESTIONS = range(2, 6)

# A state of this width stays on the device, and a narrow one on the host.
STATE_WIDTH = 100
X = np.array([[1, -2.5, 3]], np.float32)

Json = dict[str, Any]


def write_models(root: Path) -> None:
    labelled = ports(output='label_filename: "labels"')
    write_model(root / "plain", None, {"1/model.onnx": adder(1, "width")})
    write_model(root / "labelled", labelled, {"1/model.onnx": adder(2), "labels": b"cat\ndog\n"})

    labels = {"keys_strings": ["a", "b"], "values_strings": ["yes", "no"]}
    encoder = node("LabelEncoder", "x", "y", domain="ai.onnx.ml", **labels)
    words = make_model([encoder], [tensor("x", ["n"], object)], [tensor("y", ["n"], object)])
    write_model(root / "words", None, {"1/model.onnx": words})

    nodes = [node("ReduceMax", "wide", "most", axes=[1]), node("Add", "wide most", "wide_next")]
    nodes += [node("Sum", "x narrow most start", "y"), node("Neg", "y", "narrow_next")]
    widths = {"x": 3, "start": 1, "narrow": 3, "wide": STATE_WIDTH}
    inputs = [tensor(name, ["n", width]) for name, width in widths.items()]
    outputs = [tensor("y", ["n", 3])]
    config = (
        'sequence_batching { control_input { name: "start" control { fp32_false_true: [0, 1] } }'
    )
    for name in ("narrow", "wide"):
        outputs += [tensor(f"{name}_next", ["n", widths[name]])]
        kind = f"data_type: TYPE_FP32 dims: {widths[name]}"
        config += f' state {{ input_name: "{name}" output_name: "{name}_next" {kind}'
        config += f" initial_state {{ {kind} zero_data: true }} }}"
    model = make_model(nodes, inputs, outputs)
    write_model(root / "sequence", f"{ports()}{config} }}", {"1/model.onnx": model})


def http_request(path: str, body: bytes, *headers: str) -> bytes:
    return "".join(f"{line}\r\n" for line in (f"{path} HTTP/1.1", *headers)).encode() + b"\0" + body


def json_request(model: str, given: Json, raw: bytes = b"", **rest: Any) -> bytes:
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], **given}
    if raw:
        x["parameters"] = {"binary_data_size": len(raw)}
    text = json.dumps({"inputs": [x], **rest}).encode()
    headers = [f"Inference-Header-Content-Length: {len(text)}"] if raw else []
    return http_request(f"{model}/infer", text + raw, *headers)


def sequence_steps() -> Iterator[Json]:
    for name in (7, "seven"):
        for flags in ({"sequence_start": True}, {}, {"sequence_end": True}):
            yield {"sequence_id": name, **flags}


def http_seeds() -> Iterator[bytes]:
    numbers, words = {"data": X.tolist()}, {"datatype": "BYTES", "shape": [2]}
    for binary in (False, True):
        options = {"binary_data_output": binary, "priority": 1, "timeout": 10**6}
        classes = [{"name": "y", "parameters": {"classification": 2, "binary_data": binary}}]
        yield json_request("plain", numbers, id="a", parameters=options)
        yield json_request("plain/versions/1", {}, X.tobytes(), parameters=options)
        yield json_request("labelled", numbers, outputs=classes)
        yield json_request("words", {**words, "data": ["a", "é"]}, parameters=options)
        yield json_request("words", words, b"\1\0\0\0b\0\0\0\0", parameters=options)
    yield SEPARATOR.join(json_request("sequence", numbers, parameters=p) for p in sequence_steps())
    yield http_request("labelled/infer", X.tobytes(), "Inference-Header-Content-Length: 0")
    zeros = json_request("plain", {"shape": [1, 600], "data": [0] * 600}).partition(b"\0")[2]
    encodings = "Content-Encoding: gzip", "Accept-Encoding: deflate, gzip;q=0.5"
    yield http_request("plain/infer", gzip.compress(zeros, mtime=0), *encodings)


def grpc_parameters(number: int, parameters: Json) -> bytes:
    def value(given: int | str) -> bytes:
        if isinstance(given, str):
            return field(3, given.encode())
        return field(1 if isinstance(given, bool) else 2, given)

    return b"".join(field(number, message(k.encode(), value(v))) for k, v in parameters.items())


def grpc_request(model: bytes, kind: bytes, shape: list[int], contents: bytes = b"") -> bytes:
    x = message(b"x", kind, bytes(shape)) + (field(5, contents) if contents else b"")
    return message(model, b"", b"a") + field(5, x)


def grpc_seeds() -> Iterator[bytes]:
    def raw(model: bytes) -> bytes:
        return grpc_request(model, b"FP32", [1, 3]) + field(7, X.tobytes())

    yield raw(b"plain") + grpc_parameters(4, {"priority": 3, "timeout": 10**6})
    yield raw(b"labelled") + field(6, field(1, b"y") + grpc_parameters(2, {"classification": 2}))
    yield grpc_request(b"plain", b"FP32", [1, 3], field(6, X.tobytes()))
    yield grpc_request(b"plain", b"INT8", [1, 3], field(2, b"\1\2\3"))
    yield grpc_request(b"words", b"BYTES", [2], field(8, b"a") + field(8, b""))
    yield grpc_request(b"words", b"BYTES", [1]) + field(7, b"\1\0\0\0b")
    yield SEPARATOR.join(raw(b"sequence") + grpc_parameters(4, p) for p in sequence_steps())


def oip_seeds() -> Iterator[bytes]:
    yield from (b"\0" + seed for seed in http_seeds())
    for path in ("words", "sequence/config", "plain/versions/1/ready", "labelled/stats"):
        yield bytes([GET * METHOD_UNIT]) + http_request(path, b"")
    for seed in grpc_seeds():
        yield bytes([OVER_GRPC]) + seed
        yield bytes([OVER_GRPC | STREAM * METHOD_UNIT]) + seed
    yield bytes([OVER_GRPC | GZIPPED]) + gzip.compress(next(grpc_seeds()), mtime=0)
    for method in GRPC_QUESTIONS:
        yield bytes([OVER_GRPC | method * METHOD_UNIT]) + message(b"sequence", b"1")
