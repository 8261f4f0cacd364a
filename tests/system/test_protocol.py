"""The native protocol, spoken by hand: what a client in another language, or a broken one, sees."""

import contextlib
import os
import resource
import select
import socket
import struct
import time

import numpy as np
import pytest

from harness import make_model, node, tensor
from harness.programs import PATIENCE_S

HELLO, REPORT, OPEN_MODEL, INFER, OPEN_LANE, ADD_REGION, REMOVE_REGION = range(2, 9)
INVALID, NOT_FOUND, UNSUPPORTED = 1, 2, 3
HEADER = struct.Struct("<IIQ")
X = np.array([[1, -2, 3, -4]], np.float32)
NET = make_model([node("Neg", "x", "y")], [tensor("x", ["n", 4])], [tensor("y", ["n", 4])])


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def read_varint(stream):
    byte = next(stream)
    return byte if byte < 128 else byte & 127 | read_varint(stream) << 7


def fields(message):
    """The last value of each field."""
    found, stream = {}, iter(message)
    with contextlib.suppress(StopIteration):
        while True:
            key, value = read_varint(stream), read_varint(stream)
            found[key >> 3] = bytes([next(stream) for _ in range(value)]) if key & 7 else value
    return found


def frame(command, body=b"", payload=b"", request_id=1):
    message = field(1, request_id) + field(command, body)
    return HEADER.pack(len(message), 0, len(payload)) + message + payload


def infer(x=X, model=1, offset=0, ports=(0,), request_id=1):
    shape = b"".join(varint(2 * size) for size in x.shape)
    body = field(1, model)
    body += field(2, field(1, 1) + field(2, shape) + field(3, offset) + field(4, x.nbytes))
    body += b"".join(field(3, field(1, port) + field(2, x.nbytes)) for port in ports)
    return frame(INFER, body, x.tobytes(), request_id)


class Connection(socket.socket):
    def __init__(self, daemon):
        super().__init__(socket.AF_UNIX)
        self.settimeout(PATIENCE_S)
        self.connect(str(daemon.socket))
        self.stream = self.makefile("rb")

    def __exit__(self, *_):
        self.stream.close()
        self.close()

    def reply(self):
        message_bytes, _, payload_bytes = HEADER.unpack(self.stream.read(HEADER.size))
        return fields(self.stream.read(message_bytes)), self.stream.read(payload_bytes)

    def ask(self, data):
        self.sendall(data)
        return self.reply()

    def greet(self, lane_layout=0):
        return self.ask(frame(HELLO, field(1, 1) + field(2, lane_layout)))[0]

    def has_ended(self):
        with contextlib.suppress(ConnectionResetError):
            return self.stream.read() == b""
        return True


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon({"net": NET})


def assert_serves(daemon):
    assert np.array_equal(daemon.model("net").infer({"x": X})["y"], -X)


def test_a_whole_conversation_may_come_byte_by_byte(daemon):
    with Connection(daemon) as connection:
        opening = frame(HELLO, field(1, 99)) + frame(OPEN_MODEL, field(1, b"net"))
        for byte in opening:
            connection.sendall(bytes([byte]))
        assert fields(connection.reply()[0][4])[1] == 1  # The older of the two protocols.
        handle = fields(connection.reply()[0][5])[1]
        reply, payload = connection.ask(infer(model=handle, request_id=77))
    assert reply[1] == 77
    assert fields(reply[6])[1] == 1
    assert payload == (-X).tobytes()


@pytest.mark.parametrize(
    ("greeted", "data", "message"),
    [
        (False, b"GET / HTTP/1.1\r\nHost: gpud\r\n\r\n", b"over the limit"),
        (False, infer(), b"Hello must come first"),
        (True, frame(HELLO, field(1, 1)), b"only once"),
        (True, HEADER.pack(3, 0, 0) + b"\xff\xff\xff", b"is not a Request"),
        (True, HEADER.pack(0, 0, 2**30 + 1), b"over the limit"),
        (True, HEADER.pack(0, 1, 0), b"descriptors"),
    ],
    ids=["http", "no hello", "second hello", "garbage", "huge", "no descriptor"],
)
def test_a_malformed_frame_closes_only_its_own_connection(daemon, greeted, data, message):
    with Connection(daemon) as connection:
        if greeted:
            connection.greet()
        reply, _ = connection.ask(data)
        assert (reply.get(1, 0), reply[2]) == (0, INVALID)
        assert message in reply[3]
        assert connection.has_ended()
    assert_serves(daemon)


@pytest.mark.parametrize(
    ("lane_layout", "data", "status", "message"),
    [
        (0, frame(99), UNSUPPORTED, b"does not know this command"),
        (0, frame(REPORT, field(1, b"weather")), NOT_FOUND, b"'status' or 'models'"),
        (0, infer(model=2), NOT_FOUND, b"no model has the handle 2"),
        (0, infer(offset=1), INVALID, b"do not fit in a payload of 16"),
        (0, infer(offset=2**64 - 8), INVALID, b"do not fit"),
        (0, infer(X.reshape(*[1] * 8, 4)), INVALID, b"rank from 0 to 8, got 9"),
        (0, infer(ports=[0] * 300), INVALID, b"asked for twice"),
        (0, frame(OPEN_LANE), UNSUPPORTED, b"no shared memory"),
        (1, frame(ADD_REGION, field(1, 4096)), INVALID, b"needs a memfd"),
        (1, frame(REMOVE_REGION, field(1, 8192)), NOT_FOUND, b"no region 8192"),
    ],
    ids=lambda value: None if isinstance(value, int) else "",
)
def test_a_wrong_request_is_refused_and_the_next_is_served(
    daemon, lane_layout, data, status, message
):
    with Connection(daemon) as connection:
        connection.greet(lane_layout)
        reply, _ = connection.ask(data)
        assert reply[2] == status
        assert message in reply[3]
        assert connection.ask(infer())[1] == (-X).tobytes()


def test_damaged_frames_never_stop_the_daemon(daemon):
    random = np.random.default_rng(0)
    whole = infer() + frame(OPEN_MODEL, field(1, b"net")) + frame(OPEN_LANE) + infer()
    for _ in range(300):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(len(whole), size=2)] = random.integers(256, size=2)
        with Connection(daemon) as connection:
            connection.greet(lane_layout=1)
            connection.sendall(damaged.tobytes())
    assert_serves(daemon)


def test_clients_that_stall_or_never_read_delay_nobody(daemon):
    request = infer(np.ones((2**16, 4), np.float32))
    with Connection(daemon) as stalled, Connection(daemon) as deaf:
        stalled.greet()
        stalled.sendall(request[:1000])
        deaf.greet()
        sent = 0
        while select.select([], [deaf], [], 0.5)[1]:
            sent += deaf.send(memoryview(request)[sent % len(request) :])
            assert sent < 200 * 2**20, "the daemon takes requests without bound"
        assert_serves(daemon)
        for _ in range(sent // len(request)):
            assert len(deaf.reply()[1]) == 2**20


def test_a_daemon_out_of_descriptors_turns_clients_away_and_recovers(start_daemon):
    daemon = start_daemon({"net": NET})
    assert_serves(daemon)
    pid = daemon.client.report("status")["pid"]
    baseline = len(os.listdir(f"/proc/{pid}/fd"))
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (baseline + 8, limits[1]))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(Connection(daemon)) for _ in range(32)]
        assert connections[-1].has_ended()
        assert_serves(daemon)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    while len(os.listdir(f"/proc/{pid}/fd")) > baseline:
        time.sleep(0.01)
    assert daemon.connect().report("status")["connections"] == 2
