"""Connections that are idle or stalled hold up no other caller."""

import contextlib
import http.client
import os
import select

import numpy as np
import pytest

import oip
from harness import GpudError, make_model, node, tensor
from harness.frames import Connection, field, frame, infer
from harness.programs import PATIENCE_S
from survival import wait_until
from test_oip_grpc import END_STREAM, GOAWAY, PING, Link, framed

BUSY, TIMEOUT, ALLOC_TENSOR = 5, 6, 10
TOKEN = "a-token-for-these-tests"
FILE_LIMIT = 200  # A listener keeps a quarter of this many connections.


@pytest.fixture
def start(start_daemon, tmp_path, monkeypatch):
    """Starts a daemon that asks for a token, and has few descriptors."""
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "token").chmod(0o600)
    wrapper = f"prlimit --nofile={FILE_LIMIT} {os.environ.get('GPUD_WRAPPER', '')}"
    monkeypatch.setenv("GPUD_WRAPPER", wrapper)

    def start_with(token=True, **keys):
        flags = oip.settings(tmp_path, **keys, **({"token_file": "token"} if token else {}))
        ports = [tensor("x", ["n", 1024])], [tensor("y", ["n", 1024])]
        net = make_model([node("Neg", "x", "y")], *ports)
        return start_daemon({"net": net}, http=True, grpc=True, flags=flags)

    return start_with


def read_until_closed(link):
    """Raises TimeoutError if the daemon leaves it open."""
    with contextlib.suppress(ConnectionResetError):
        while link.recv(2**16):
            pass


def ask(link, path="/v2/models/net/ready"):
    link.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
    with link.getresponse() as response:
        response.read()
        return response.status


def show_token(link):
    link.open("ServerMetadata", authorization=f"Bearer {TOKEN}")
    link.write(framed(b""), END_STREAM)
    assert b"gpud" in link.read_data()


@pytest.mark.parametrize("token", [False, True], ids=["open", "with a token"])
@pytest.mark.parametrize("sent", [b"", b"GET /v2/hea"], ids=["silent", "half a request"])
def test_idle_connections_give_way_to_a_health_check(start, token, sent):
    daemon = start(token, stall_timeout=10 * PATIENCE_S)
    with contextlib.ExitStack() as stack:
        idle = []
        for _ in range(2 * FILE_LIMIT):
            idle.append(stack.enter_context(oip.dial(daemon.http)))
            idle[-1].sendall(sent)
        assert oip.fetch(daemon.http, "/v2/health/ready").status == 200
        read_until_closed(idle[0])
        for _ in range(FILE_LIMIT):
            stack.enter_context(Link(daemon))
        show_token(stack.enter_context(Link(daemon)))
        assert daemon.connect().report("status")["connections"] == 2


def test_a_connection_at_work_is_not_closed_for_new_ones(start):
    daemon = start(token=False)
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(oip.dial(daemon.http))
        link.sendall(b"POST /v2/repository/index HTTP/1.1\r\nHost: h\r\n")
        link.sendall(b"Content-Length: 2\r\nExpect: 100-continue\r\n\r\n")
        assert b" 100 " in link.recv(100)
        for _ in range(FILE_LIMIT):
            stack.enter_context(oip.dial(daemon.http))
        assert oip.fetch(daemon.http, "/v2/health/ready").status == 200
        link.sendall(b"{}")
        assert b" 200 " in link.recv(100)


def test_only_connections_that_never_show_the_token_time_out(start):
    daemon = start(stall_timeout=2)
    with (
        contextlib.closing(http.client.HTTPConnection(daemon.http, timeout=PATIENCE_S)) as known,
        Link(daemon) as known_grpc,
    ):
        show_token(known_grpc)
        with Link(daemon) as anonymous_grpc, oip.dial(daemon.http) as trickling:

            def is_dropped():
                assert ask(known) == 200
                try:
                    trickling.sendall(b"G")
                except OSError:
                    return True
                return False

            assert wait_until(is_dropped)
            anonymous_grpc.read_until(GOAWAY)
        known_grpc.send(PING, b"12345678")
        assert known_grpc.read_until(PING) == b"12345678"


def test_stalled_payloads_time_out_and_give_their_memory_back(start):
    daemon = start(stall_timeout=1, payload_limit="16M")
    model, x = daemon.connect(shared_memory=False).model("net"), np.ones((1024, 1024), np.float32)

    def has_room_for_8_mib():
        with contextlib.suppress(GpudError):
            return (model.infer({"x": np.vstack([x, x])})["y"] == -1).all()
        return False

    with Connection(daemon) as deaf, Connection(daemon) as stalled, Connection(daemon) as idle:
        for connection in (deaf, stalled, idle):
            connection.greet()
        deaf.sendall(infer(np.vstack([x, x])))
        assert select.select([deaf], [], [], PATIENCE_S)[0]
        stalled.sendall(infer(x)[:-1])
        reply, _ = stalled.reply()
        assert (reply[2], reply[3]) == (TIMEOUT, b"the rest of a frame did not come for 1 s")
        assert stalled.has_ended()
        assert wait_until(has_room_for_8_mib)
        assert "8.0 MiB of outputs were not read for 1 s" in daemon.log()
        assert idle.ask(infer(x[:1]))[1] == (-x[:1]).tobytes()


def test_a_client_with_device_tensors_loses_only_its_stalled_payload(start):
    daemon = start(stall_timeout=1)
    with Connection(daemon) as owner, Connection(daemon) as later:
        for connection in (owner, later):
            connection.greet()
        owner.ask(frame(ALLOC_TENSOR, field(1, 4096)))
        call = infer(np.ones((1, 1024), np.float32))
        owner.sendall(call[:-1])
        later.sendall(call[:-1])
        assert later.reply()[0][2] == TIMEOUT
        assert owner.ask(call[-1:])[0][2] == BUSY
        assert daemon.client.report("status")["pool"]["tensor_bytes"] == 4096
