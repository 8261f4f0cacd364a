"""What the tests of the Open Inference Protocol share: models, and HTTP spoken by hand."""

import contextlib
import http.client
import json
import socket
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from harness import Daemon, make_model, node, tensor
from harness.programs import PATIENCE_S

MIB = 1 << 20
ODD_NAME = 'a "b" 100% é\\'
DATATYPES = {
    "BOOL": np.bool_,
    "UINT8": np.uint8,
    "UINT16": np.uint16,
    "UINT32": np.uint32,
    "UINT64": np.uint64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FP16": np.float16,
    "FP32": np.float32,
    "FP64": np.float64,
}


def extremes(datatype: str) -> Any:
    dtype: Any = DATATYPES[datatype]
    if datatype == "BOOL":
        return np.array([True, False])
    if not datatype.startswith("FP"):
        return np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max], dtype)
    info = np.finfo(dtype)
    return np.array([info.min, -0.0, 0.1, 1 + info.eps, info.tiny, info.max, np.inf, np.nan], dtype)


def echo(dtype: Any) -> onnx.ModelProto:
    return make_model(
        [node("Identity", "x", "y")], [tensor("x", ["n"], dtype)], [tensor("y", ["n"], dtype)]
    )


def models() -> dict[str, onnx.ModelProto]:
    """`slow` takes about 8 MFLOP a row, and `wide` makes 1 MiB of each."""
    pair = make_model(
        [node("Add", "a b", "sum"), node("Sub", "a b", "difference")],
        [tensor("a", ["n", 3]), tensor("b", ["n", 3])],
        [tensor("sum", ["n", 3]), tensor("difference", ["n", 3])],
    )
    layers = [node("MatMul", f"h{i} w", f"h{i + 1}") for i in range(16)]
    slow = make_model(
        [node("Add", "x zeros", "h0"), *layers, node("ReduceMax", "h16", "y", axes=[1])],
        [tensor("x", ["n", 1])],
        [tensor("y", ["n", 1])],
        {"zeros": np.zeros(512, np.float32), "w": np.eye(512, dtype=np.float32)},
    )
    wide = make_model(
        [node("Add", "x zeros", "y")],
        [tensor("x", ["n", 1])],
        [tensor("y", ["n", MIB // 4])],
        {"zeros": np.zeros(MIB // 4, np.float32)},
    )
    broken = make_model([node("Frobnicate", "x", "y")], [tensor("x", [1])], [tensor("y", [1])])
    named = {"pair": pair, "slow": slow, "wide": wide, "broken": broken, ODD_NAME: echo(np.float32)}
    return named | {datatype: echo(dtype) for datatype, dtype in DATATYPES.items()}


def settings(folder: Path, **keys: object) -> list[object]:
    """Flags for the [server] keys that have none."""
    lines = [f"{key.replace('_', '-')} = {value}" for key, value in keys.items()]
    (folder / "gpud.ini").write_text("\n".join(["[server]", *lines, ""]))
    return ["--config", folder / "gpud.ini"]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body)


def fetch(
    address: str | None, path: str, body: Any = None, headers: Mapping[str, object] | None = None
) -> Reply:
    """A POST if there is a body. A dict is sent as JSON, and an iterator in chunks."""
    assert address is not None
    data = json.dumps(body) if isinstance(body, dict) else body
    texts = {name: str(value) for name, value in (headers or {}).items()}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE_S)) as link:
        link.request("GET" if body is None else "POST", path, data, texts)
        response = link.getresponse()
        return Reply(response.status, response.headers, response.read())


def json_request(data: Any, datatype: str = "FP32", **members: object) -> dict[str, Any]:
    """For the models whose one input is x."""
    shape = list(np.shape(data))
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data} | members]}


def assert_serves(daemon: Daemon) -> None:
    reply = fetch(daemon.http, "/v2/models/FP32/infer", json_request([1.5]))
    assert reply.json()["outputs"][0]["data"] == [1.5]


def dial(address: str | None) -> socket.socket:
    assert address is not None
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), PATIENCE_S)


def outcomes(daemon: Daemon, model: str, outcome: str) -> int:
    start = f'gpud_requests_total{{model="{model}",outcome="{outcome}"}} '
    lines = fetch(daemon.http, "/metrics").body.decode().splitlines()
    return next(int(line.removeprefix(start)) for line in lines if line.startswith(start))


@contextlib.contextmanager
def running(*command: object, log: Path) -> Iterator[None]:
    """Another server, for the length of a block. Its log is printed if the block fails."""
    with log.open("wb") as file:
        process = subprocess.Popen([str(word) for word in command], stdout=file, stderr=file)
    try:
        yield
    except BaseException:
        print(log.read_text(errors="replace"))
        raise
    finally:
        process.terminate()
        process.wait()


def answers(address: str, path: str) -> bool:
    try:
        return fetch(address, path).status == 200
    except OSError:
        return False
