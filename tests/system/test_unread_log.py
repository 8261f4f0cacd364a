"""A log that nobody reads holds up neither callers nor a stop."""

import contextlib
import os
import re
import select
import socket
import subprocess

import pytest

from harness import Daemon
from harness.frames import HEADER, Connection
from harness.programs import PATIENCE_S
from test_daemon import added, adder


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
