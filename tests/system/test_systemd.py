"""The unit files, and the daemon's side of systemd's protocols, with the test as the manager."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness import Client, find_program
from harness.programs import PATIENCE_S, ROOT

UNITS = ROOT / "systemd"
PIXELS = {"pixels": np.zeros((1, 64), np.float32)}

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd")


class Manager:
    """Holds a service's listening sockets, starts it and hears its notifications."""

    def __init__(self, stack):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpud-")))
        self.notifications = self.bind(socket.AF_UNIX, self.folder / "notify", socket.SOCK_DGRAM)
        self.notifications.settimeout(PATIENCE_S)

    def bind(self, family, address, kind=socket.SOCK_STREAM):
        bound = self.stack.enter_context(socket.socket(family, kind))
        bound.bind(str(address) if family == socket.AF_UNIX else address)
        if kind == socket.SOCK_STREAM:
            bound.listen()
        return bound

    def start(self, sockets=(), program="gpud", **env):
        """Only the child knows its LISTEN_PID, so a shell sets it and renumbers the sockets."""
        given = [each.fileno() for each in sockets]
        spare = " ".join(f"{200 + i}<&{fd}" for i, fd in enumerate(given))
        final = " ".join(f"{3 + i}<&{200 + i}-" for i in range(len(given)))
        script = f'LISTEN_PID=$$ LISTEN_FDS={len(given)} exec "$@" {spare} {final}'
        flags = ["--device", "cpu", "--socket", self.folder / "own.sock"]
        flags += ["--models", ROOT / "client" / "examples" / "digits"]
        process = subprocess.Popen(
            ["bash", "-c", script if given else 'exec "$@"', "-", find_program(program), *flags],
            env={**os.environ, "NOTIFY_SOCKET": str(self.folder / "notify"), **env},
            pass_fds=given,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def hear_until(self, wanted):
        heard = []
        while wanted not in heard:
            heard += self.notifications.recv(4096).decode().splitlines()
        return heard

    def stop(self, process):
        process.terminate()
        self.hear_until("STOPPING=1")
        log = process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == 0, log


@pytest.fixture
def manager():
    with contextlib.ExitStack() as stack:
        yield Manager(stack)


def assert_serves(server):
    with Client(server) as client:
        answer = client.model("digits").infer(PIXELS)["probabilities"]
        assert answer.sum() == pytest.approx(1, abs=1e-5)


def test_readiness_follows_loading_and_the_watchdog_is_fed(manager):
    process = manager.start(WATCHDOG_USEC="200000")
    heard = manager.hear_until("READY=1")
    assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in heard)
    assert "WATCHDOG=1" not in heard
    with Client(manager.folder / "own.sock") as client:
        assert client.report("models")["models"][0]["plans"] > 0
    assert_serves(manager.folder / "own.sock")

    # More than can have been waiting in the socket, so these go on while the device is idle.
    for _ in range(20):
        manager.hear_until("WATCHDOG=1")
    manager.stop(process)


def test_inherited_sockets_are_served_and_outlive_the_daemon(manager):
    local = manager.bind(socket.AF_UNIX, manager.folder / "given.sock")
    tcp = manager.bind(socket.AF_INET, ("127.0.0.1", 0))
    for _ in range(2):
        process = manager.start([local, tcp])
        assert_serves(local.getsockname())
        assert_serves(f"127.0.0.1:{tcp.getsockname()[1]}")
        assert not (manager.folder / "own.sock").exists()
        manager.stop(process)


def test_a_lost_device_ends_readiness_and_keeps_the_inherited_sockets(manager):
    local = manager.bind(socket.AF_UNIX, manager.folder / "given.sock")
    process = manager.start([local], "gpud-faulty")
    manager.hear_until("READY=1")
    process.send_signal(signal.SIGUSR2)
    manager.hear_until("RELOADING=1")
    manager.hear_until("READY=1")
    assert_serves(local.getsockname())
    assert not (manager.folder / "own.sock").exists()
    manager.stop(process)
    assert (manager.folder / "given.sock").exists()


@pytest.mark.parametrize(("journal", "start"), [("log", "<3>"), ("", "gpud: error: ")])
def test_a_line_has_a_priority_only_if_it_goes_to_the_journal(tmp_path, journal, start):
    with (tmp_path / "log").open("w") as log:
        named = (tmp_path / journal).stat()
        env = os.environ | {"JOURNAL_STREAM": f"{named.st_dev}:{named.st_ino}"}
        subprocess.run([find_program("gpud"), "--wrong"], env=env, stderr=log, timeout=PATIENCE_S)
    assert (tmp_path / "log").read_text().startswith(f"{start}unknown flag")


def test_a_datagram_socket_stops_the_start(manager):
    process = manager.start([manager.bind(socket.AF_UNIX, manager.folder / "d", socket.SOCK_DGRAM)])
    assert "not a listening stream socket" in process.communicate(timeout=PATIENCE_S)[1]
    assert process.returncode == 1
    assert "READY=1" not in manager.hear_until("STOPPING=1")


def systemd(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@needs_systemd
@pytest.mark.parametrize(("name", "instance"), [("gpud", ""), ("gpud@", "1")])
def test_the_units_verify(tmp_path, name, instance):
    service = (UNITS / f"{name}.service").read_text()
    built = service.replace("ExecStart=/usr/bin/gpud ", f'ExecStart="{find_program("gpud")}" ')
    (tmp_path / f"{name}.service").write_text(built)
    shutil.copy(UNITS / f"{name}.socket", tmp_path)
    units = [tmp_path / f"{name}{instance}.{kind}" for kind in ("service", "socket")]
    report = systemd("systemd-analyze", "verify", *units)
    # It also complains about the machine's own units.
    assert [line for line in report.splitlines() if re.search("gpud[.@]", line)] == []


def test_the_template_differs_from_the_service_only_by_its_instance():
    plain, template = (
        (UNITS / f"{name}.service").read_text().splitlines() for name in ("gpud", "gpud@")
    )
    by_instance = {line.partition("=")[0] for line in template if "%i" in line}
    assert all(line in template or line.partition("=")[0] in by_instance for line in plain)


@needs_systemd
def test_the_service_is_hardened():
    report = systemd("systemd-analyze", "security", "--offline=true", UNITS / "gpud.service")
    assert float(re.search(r"exposure level for gpud.service: ([\d.]+)", report)[1]) <= 3.0


@needs_systemd
def test_sysusers_makes_the_services_user(tmp_path):
    (tmp_path / "etc").mkdir()
    report = systemd("systemd-sysusers", "--dry-run", f"--root={tmp_path}", UNITS / "gpud.sysusers")
    assert re.search(r"Creating user '?gpud", report)
