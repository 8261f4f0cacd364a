"""The Open Inference Protocol over gRPC, below Triton's client: with grpcio, and in bare frames."""

import gzip
import re
import socket
import struct
from pathlib import Path

import numpy as np
import pytest

import oip
from harness.programs import PATIENCE_S
from oip import MIB
from survival import wait_until

grpc = pytest.importorskip("grpc")
pb = pytest.importorskip("tritonclient.grpc.service_pb2")

Code = grpc.StatusCode
SERVICE = "/inference.GRPCInferenceService/"
LIMIT = 8 * MIB
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    flags = oip.settings(tmp_path_factory.mktemp("oip"), request_limit=LIMIT)
    return start_module_daemon(oip.models(), http=True, grpc=True, flags=flags)


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.grpc, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened


def request(model, x, datatype="FP32", **fields):
    tensor = {"name": "x", "datatype": datatype, "shape": np.shape(x)}
    raw = [np.asarray(x, oip.DATATYPES[datatype]).tobytes()]
    fields = {"inputs": [tensor], "raw_input_contents": raw} | fields
    return pb.ModelInferRequest(model_name=model, **fields).SerializeToString()


def typed(datatype, field, values):
    tensor = {"name": "x", "datatype": datatype, "shape": [len(values)]}
    inputs = [tensor | {"contents": {f"{field}_contents": values}}]
    return request(datatype, [], inputs=inputs, raw_input_contents=[])


def infer(channel):
    return channel.unary_unary(SERVICE + "ModelInfer", None, pb.ModelInferResponse.FromString)


def stream(channel):
    parse = pb.ModelStreamInferResponse.FromString
    return channel.stream_stream(SERVICE + "ModelStreamInfer", None, parse)


def assert_refused(call, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert (caught.value.code(), words in caught.value.details()) == (code, True), caught.value


def assert_serves(channel):
    assert infer(channel)(request("UINT8", [7], "UINT8")).raw_output_contents == [b"\7"]


def test_health(channel):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    name = SERVICE.strip("/").encode()
    assert check(b"") == check(bytes([10, len(name)]) + name) == b"\x08\x01"
    assert_refused(lambda: check(b"\x0a\x01x"), Code.NOT_FOUND, "service")


@pytest.mark.parametrize("datatype", sorted(oip.DATATYPES.keys() - {"FP16"}))
def test_typed_contents(channel, datatype):
    x = oip.extremes(datatype)
    field = datatype.lower() if x.itemsize == 8 or x.dtype.kind == "f" else None
    message = typed(datatype, field or datatype.lower().rstrip("12368"), x.tolist())
    assert infer(channel)(message).raw_output_contents == [x.tobytes()]


@pytest.mark.parametrize(
    ("message", "code", "words"),
    [
        (b"\xff", Code.INVALID_ARGUMENT, "not a ModelInferRequest"),
        (b"", Code.NOT_FOUND, "model"),
        (b"\x2a\x00" * 100_000, Code.INVALID_ARGUMENT, "too many parts"),
        (request("é% ", [1]), Code.NOT_FOUND, "'é% '"),
        (request("FP32", [1], raw_input_contents=[b"123"]), Code.INVALID_ARGUMENT, "got 3"),
        (request("FP32", [1], raw_input_contents=[b"1234"] * 2), Code.INVALID_ARGUMENT, "have 2"),
        (request("FP32", [1], parameters={"timeout": {}}), Code.INVALID_ARGUMENT, "'timeout'"),
        (typed("INT8", "int", [128]), Code.INVALID_ARGUMENT, "expected INT8, got 128"),
        (typed("INT64", "int", [1]), Code.INVALID_ARGUMENT, "its int64_contents 0"),
        (typed("FP16", "fp32", [1]), Code.INVALID_ARGUMENT, "only in raw_input_contents"),
        (request("wide", [[1]] * 9), Code.RESOURCE_EXHAUSTED, "outputs of 9.0 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_messages_are_refused(channel, message, code, words):
    assert_refused(lambda: infer(channel)(message), code, words)
    assert_serves(channel)


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_the_limit_is_exact(channel, compression):
    def send(size):
        padding = size - len(
            request("FP32", [1], parameters={"p": {"string_param": "x" * 4 * MIB}})
        )
        message = request(
            "FP32", [1], parameters={"p": {"string_param": "x" * (4 * MIB + padding)}}
        )
        assert len(message) == size
        return infer(channel)(message, compression=compression)

    assert_refused(lambda: send(LIMIT + 1), Code.RESOURCE_EXHAUSTED, "over the limit of 8.0 MiB")
    assert send(LIMIT).model_name == "FP32"


def test_a_unary_method_takes_exactly_one_message(channel):
    call = channel.stream_unary(SERVICE + "ServerLive")
    assert_refused(lambda: call(iter([])), Code.INVALID_ARGUMENT, "without a message")
    assert_refused(lambda: call(iter([b"", b""])), Code.INVALID_ARGUMENT, "one message")


def test_a_stream_may_ask_to_end_at_its_first_error(channel):
    messages = [request(model, [[1]] * 200) for model in ("slow", "absent", "slow")]
    replies = stream(channel)(iter(messages), metadata=[("triton_grpc_error", "true")])
    assert next(replies).infer_response.model_name == "slow"
    assert_refused(lambda: next(replies), Code.NOT_FOUND, "absent")


def test_calls_beyond_the_memory_of_a_connection_wait_their_turn(channel):
    sent = [np.full(MIB, i, np.float32) for i in range(30)]
    calls = [infer(channel).future(request("FP32", x)) for x in sent]
    assert all(
        c.result().raw_output_contents == [x.tobytes()] for c, x in zip(calls, sent, strict=True)
    )


def test_cancelling_a_call_stops_its_work(daemon, channel):
    batches = daemon.model_report("slow")["batches"]
    call = infer(channel).future(request("slow", np.ones((MIB, 1))))
    assert wait_until(lambda: daemon.model_report("slow")["batches"] > batches)
    call.cancel()
    assert wait_until(lambda: oip.outcomes(daemon, "slow", "cancelled"))
    assert_serves(channel)


class Link:
    """HTTP/2 by hand. It opens no window beyond the first 64 KiB unless it is told to."""

    def __init__(self, daemon):
        self.socket = oip.dial(daemon.grpc)
        self.reader = self.socket.makefile("rb")
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS)
        self.read_until(SETTINGS)
        self.send(SETTINGS, flags=ACK)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reader.close()
        self.socket.close()

    def send(self, kind, payload=b"", flags=0, stream=0):
        header = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        self.socket.sendall(header + payload)

    def open(self, method, stream=1, **more):
        headers = {":method": "POST", ":scheme": "http", ":path": SERVICE + method}
        headers |= {":authority": "gpud"} | {k.replace("_", "-"): v for k, v in more.items()}
        fields = (f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items())
        self.send(HEADERS, "".join(fields).encode(), END_HEADERS, stream)

    def write(self, data, flags=0, stream=1, step=16384):
        for start in range(0, len(data), step):
            self.send(DATA, data[start : start + step], stream=stream)
        self.send(DATA, flags=flags, stream=stream)

    def frames(self):
        while header := self.reader.read(9):
            yield header[3], header[4], self.reader.read(int.from_bytes(header[:3]))

    def read_until(self, wanted):
        return next(payload for kind, _, payload in self.frames() if kind == wanted)

    def read_data(self):
        """The DATA before the trailers."""
        data = []
        for kind, flags, payload in self.frames():
            if kind == HEADERS and flags & END_STREAM:
                return b"".join(data)
            data += [payload] if kind == DATA else []
        raise AssertionError("the connection was closed")

    def open_windows(self):
        for stream in (0, 1):
            self.send(WINDOW_UPDATE, (1 << 30).to_bytes(4), stream=stream)


def framed(message, compressed=False):
    return struct.pack(">BI", compressed, len(message)) + message


def test_fragments_change_nothing(daemon):
    message = request("UINT8", list(b"payload"), "UINT8")
    with Link(daemon) as link:
        link.open("ModelStreamInfer", grpc_encoding="gzip")
        link.write(framed(message) + framed(gzip.compress(message), True), END_STREAM, step=1)
        assert link.read_data().count(b"payload") == 2


@pytest.mark.parametrize(("first", "second", "winner"), [(0, 1, 1), (3, 2, 1), (1, 2, 0)])
def test_a_lower_number_is_a_higher_priority(daemon, first, second, winner):
    rows = np.ones((2000, 1))
    with Link(daemon) as link:
        with daemon.paused():
            for i, priority in enumerate((first, second)):
                fields = {"id": f"call {i}", "parameters": {"priority": {"uint64_param": priority}}}
                link.open("ModelInfer", 2 * i + 1)
                link.write(framed(request("slow", rows, **fields)), END_STREAM, 2 * i + 1)
        assert f"call {winner}".encode() in link.read_until(DATA)


def test_a_deadline_holds_even_if_the_client_does_not_cancel(daemon):
    with Link(daemon) as link:
        link.open("ModelInfer", grpc_timeout="200m")
        link.write(framed(request("slow", np.ones((MIB // 2, 1)))), END_STREAM)
        # The status is too short for Huffman's code to shorten it, and so is sent as it is.
        assert b"\x014" in link.read_until(HEADERS)
    assert oip.outcomes(daemon, "slow", "timeout") == 1


def test_a_client_that_does_not_read_is_held_back_and_loses_nothing(daemon, channel):
    message, count = request("UINT8", list(b"payload") * 20, "UINT8"), 5000
    before = oip.outcomes(daemon, "UINT8", "ok")
    with Link(daemon) as link:
        link.open("ModelStreamInfer")
        link.write(framed(message) * count, END_STREAM)
        assert wait_until(lambda: oip.outcomes(daemon, "UINT8", "ok") - before >= 1024)
        assert_serves(channel)
        assert oip.outcomes(daemon, "UINT8", "ok") - before < 1500
        link.open_windows()
        assert link.read_data().count(b"payload" * 20) == count


def test_stalled_oversized_and_foreign_clients_hold_up_nobody(daemon, channel):
    with Link(daemon) as link, oip.dial(daemon.grpc), oip.dial(daemon.grpc) as foreign:
        for number in range(1, 1001, 2):
            link.open("ModelInfer", number)
            link.write(struct.pack(">BI", 0, LIMIT) + b"some", stream=number)
        link.open("ModelInfer", 1001)
        link.write(struct.pack(">BI", 0, 0xFFFFFFFF), stream=1001)
        assert link.read_until(RST_STREAM) == bytes(4)
        foreign.sendall(b"GET / HTTP/1.1\r\nHost: gpud\r\n\r\n")
        while foreign.recv(1000):
            pass
        assert_serves(channel)


def test_the_kernel_watches_for_a_host_that_vanishes(daemon):
    def is_kept_alive(own, other):
        row = rf":{own[1]:04X} \w+:{other[1]:04X} 01 \S+ 02:"
        return wait_until(lambda: re.search(row, Path("/proc/net/tcp").read_text()), 5)

    with Link(daemon) as link:
        ours, theirs = link.socket.getsockname(), link.socket.getpeername()
        link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if not is_kept_alive(ours, theirs):
            pytest.skip("this kernel does not show a socket's timer")
        assert is_kept_alive(theirs, ours)


def test_a_stop_finishes_what_has_begun(start_daemon):
    daemon = start_daemon({"UINT8": oip.echo(np.uint8)}, grpc=True)
    with Link(daemon) as link:
        link.open("ModelStreamInfer", 1)
        link.open("ModelInfer", 3)
        link.send(PING, bytes(8))
        link.read_until(PING)
        daemon.process.terminate()
        link.read_until(GOAWAY)
        link.write(framed(request("UINT8", list(b"payload"), "UINT8")), END_STREAM, stream=3)
        assert b"payload" in link.read_data()
        assert daemon.process.wait(PATIENCE_S) == 0
    assert "still open" not in daemon.log()
    assert not daemon.grpc_socket.exists()
    daemon.kill()
