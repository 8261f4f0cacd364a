"""The native protocol, spoken by hand: what a client in another language, or a broken one, sees."""

import contextlib
import os
import resource
import select

import numpy as np
import pytest

from harness import frames, make_model, node, tensor
from harness.frames import (
    ADD_REGION,
    HEADER,
    HELLO,
    OPEN_LANE,
    OPEN_MODEL,
    REMOVE_REGION,
    REPORT,
    Connection,
    field,
    fields,
    frame,
)
from survival import STICKS, doubler, wait_until

INVALID, NOT_FOUND, UNSUPPORTED = 1, 2, 3
X = np.array([[1, -2, 3, -4]], np.float32)
NET = make_model([node("Neg", "x", "y")], [tensor("x", ["n", 4])], [tensor("y", ["n", 4])])


def infer(x=X, **options):
    return frames.infer(x, **options)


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
        (0, frame(REPORT, field(1, f"a{'é' * 40}".encode())), NOT_FOUND, "éé?'".encode()),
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


def test_closing_is_noticed_while_a_connection_holds_too_much_to_be_read(start_daemon):
    daemon = start_daemon({"net": doubler()}, program="gpud-faulty")
    with Connection(daemon) as connection:
        connection.greet()
        handle = fields(connection.ask(frame(OPEN_MODEL, field(1, b"net")))[0][5])[1]
        connection.sendall(infer(np.full((2**24, 1), STICKS, np.float32), model=handle))
        assert wait_until(lambda: daemon.model_report("net")["batches"])
    assert wait_until(lambda: daemon.client.report("status")["connections"] == 1)
    daemon.kill()


def test_a_daemon_out_of_descriptors_turns_clients_away_and_recovers(start_daemon):
    daemon = start_daemon({"net": NET})
    assert_serves(daemon)
    pid = daemon.client.report("status")["pid"]
    baseline = len(os.listdir(f"/proc/{pid}/fd"))
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (baseline + 8, limits[1]))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(Connection(daemon)) for _ in range(32)]
        assert b"its limit of %d open files" % (baseline + 8) in connections[-1].reply()[0][3]
        assert connections[-1].has_ended()
        assert_serves(daemon)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert wait_until(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= baseline)
    assert daemon.connect().report("status")["connections"] == 2
