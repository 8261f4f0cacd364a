"""A log that nobody reads, and connections that do nothing, hold up neither callers nor a stop."""

import contextlib
import http.client
import os
import re
import select
import socket
import subprocess

import numpy as np
import pytest

import oip
from harness import Daemon, GpudError, make_model, node, tensor
from harness.frames import HEADER, Connection, field, frame, infer
from harness.programs import PATIENCE_S
from survival import wait_until
from test_daemon import added, adder
from test_oip_grpc import END_STREAM, GOAWAY, PING, Link, framed

BUSY, TIMEOUT, ALLOC_TENSOR = 5, 6, 10
TOKEN = "a-token-for-these-tests"
FILE_LIMIT = 200  # A listener keeps a quarter of this many connections.


# ---- The log ----


@pytest.fixture(params=["pipe", "socket", "terminal"])
def unread_log(request):
    """A daemon, and the other end of its standard error."""
    ours, theirs = {
        "pipe": os.pipe,
        "socket": lambda: [end.detach() for end in socket.socketpair()],
        "terminal": os.openpty,
    }[request.param]()
    daemon = Daemon({"net": adder(1)}, http=True)
    daemon.process = subprocess.Popen([daemon.program, *map(str, daemon.flags)], stderr=theirs)
    daemon.running, daemon.pid = True, daemon.process.pid
    daemon.log_path.touch()
    os.close(theirs)
    with open(ours, "rb", 0) as log, contextlib.ExitStack() as stack:
        stack.push(daemon)
        daemon.client = daemon.await_readiness()
        yield daemon, log


def overflow_the_log(daemon):
    """Each malformed frame is worth a warning."""
    while daemon.client.report("status")["dropped_log_lines"] == 0:
        for _ in range(200):
            with Connection(daemon) as connection:
                connection.ask(HEADER.pack(2**30, 0, 0))


def test_a_log_that_nobody_reads_stops_neither_a_load_nor_the_exit(unread_log):
    daemon, _ = unread_log
    overflow_the_log(daemon)
    daemon.client.load("net", adder(2))
    assert added(daemon.client, "net") == 2
    assert daemon.metric("gpud_log_dropped_lines_total") > 0
    daemon.stop()


def test_a_log_that_is_read_again_has_whole_lines_and_says_how_many_it_lost(unread_log):
    daemon, log = unread_log
    overflow_the_log(daemon)
    text = ""
    while not (lost := re.search(r"(\d+) log lines were dropped", text[-200:])):
        assert select.select([log], [], [], PATIENCE_S)[0]
        text += log.read(2**16).decode()
    assert int(lost[1]) == daemon.client.report("status")["dropped_log_lines"]
    assert all(line.rfind("gpud: ") == 0 for line in text.splitlines())


def test_the_last_line_before_an_exit_reaches_a_pipe(tmp_path):
    command = ["gpud", "--device", "cpu", "--socket", tmp_path / "absent" / "deeper" / "s"]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=False)
    assert (done.returncode, b"gpud: error: " in done.stderr) == (1, True)


# ---- Connections ----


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


def has_ended(link):
    with contextlib.suppress(ConnectionResetError):
        while link.recv(2**16):
            pass
    return True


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
        assert has_ended(idle[0])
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
