"""Callers outlive a lost device, a killed daemon and killed neighbours.

gpud-faulty is the daemon with a backend that fails on command. On a GPU, its faults are real.
"""

import contextlib
import http.client
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import survival
from harness import Client, Daemon, free_address, refusal
from harness.programs import PATIENCE_S
from survival import doubler, wait_until

both_transports = pytest.mark.parametrize("shared_memory", [True, False], ids=["lane", "socket"])


def row(value):
    return {"x": np.full((1, 1), value, np.float32)}


def doubled(model, value):
    return model.infer(row(value))["y"].item() == 2 * value


def restarts(daemon):
    with daemon.connect() as client:
        assert doubled(client.model("net"), 1)
        return client.report("status")["restarts"]


@pytest.fixture
def start_faulty(start_daemon, tmp_path):
    def start(batch_timeout_s=30, flags=(), **options):
        config = tmp_path / "gpud.ini"
        config.write_text(f"[device]\nbatch-timeout = {batch_timeout_s}\n")
        flags = ["--config", config, *flags]
        return start_daemon({"net": doubler()}, program="gpud-faulty", flags=flags, **options)

    return start


@contextlib.contextmanager
def busy_callers(client, count=8):
    """Yields a function that returns once each caller has had more answers."""
    model, done, calls = client.model("net"), threading.Event(), [0] * count

    def call(index):
        while not done.is_set():
            assert doubled(model, index * 1000 + calls[index] % 1000)
            calls[index] += 1

    def await_progress():
        before = list(calls)
        assert wait_until(
            lambda: (
                any(caller.done() for caller in callers)
                or all(now > then + 2 for now, then in zip(calls, before, strict=True))
            )
        )

    with ThreadPoolExecutor(count) as pool:
        callers = [pool.submit(call, index) for index in range(count)]
        try:
            await_progress()
            yield await_progress
            await_progress()
        finally:
            done.set()
        for caller in callers:
            caller.result()


@pytest.mark.threaded
@both_transports
def test_a_poisoned_context_costs_callers_only_a_pause(start_faulty, device, shared_memory):
    daemon = start_faulty(device=device)
    with busy_callers(daemon.connect(shared_memory)) as await_progress:
        for count in (1, 2, 3):
            daemon.send_signal(signal.SIGUSR1)
            assert wait_until(lambda count=count: daemon.log().count("ready:") > count)
            await_progress()
    assert restarts(daemon) == 3
    assert daemon.client.report("status")["pid"] == daemon.pid


def test_a_restart_keeps_every_listener_and_no_other_descriptor(start_faulty):
    grpc = pytest.importorskip("grpc")
    daemon = start_faulty(http=True, grpc=True, flags=["--listen", "127.0.0.1:0"])
    address = daemon.log().split()[-1]
    inode, before = daemon.socket.stat().st_ino, survival.holdings(daemon)
    daemon.send_signal(signal.SIGUSR2)
    assert wait_until(lambda: "starting afresh" in daemon.log())
    assert restarts(daemon) == daemon.metric("gpud_restarts_total") == 1
    with Client(address) as client:
        assert doubled(client.model("net"), 5)
    for target in (daemon.grpc, f"unix:{daemon.grpc_socket}"):
        with grpc.insecure_channel(target) as channel:
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            assert check(b"", timeout=PATIENCE_S) == b"\x08\x01"  # SERVING
    assert daemon.socket.stat().st_ino == inode
    assert wait_until(lambda: survival.holdings(daemon) == before, 30), survival.holdings(daemon)
    daemon.stop()
    assert not daemon.socket.exists()
    assert not daemon.grpc_socket.exists()


def test_no_probe_finds_it_ready_between_the_loss_and_the_new_start(start_faulty):
    daemon = start_faulty(http=True)
    daemon.send_signal(signal.SIGUSR2)
    assert wait_until(lambda: "starting afresh" in daemon.log())
    status = None
    while status != 200:
        with (
            contextlib.closing(http.client.HTTPConnection(daemon.http)) as probe,
            contextlib.suppress(ConnectionResetError),
        ):
            probe.request("GET", "/v2/health/ready")
            status = probe.getresponse().status
    assert daemon.log().count("ready:") == 2


@pytest.mark.threaded
@both_transports
@pytest.mark.parametrize("fault", ["POISONS", "STICKS", "REFUSES"])
def test_the_guilty_request_fails_and_its_neighbours_do_not(
    start_faulty, device, shared_memory, fault
):
    daemon = start_faulty(device=device, batch_timeout_s=0.3 if fault == "STICKS" else 30)
    client = daemon.connect(shared_memory)
    model = client.model("net")
    values = [*range(10), getattr(survival, fault), *range(10, 20)]
    assert doubled(model, 1)
    with client.queue() as queue, busy_callers(daemon.connect(shared_memory), 2):
        with daemon.paused():
            tags = [queue.submit(model, row(value)) for value in values]
        ended = dict(queue.collect() for _ in tags)
    guilty = ended.pop(tags[10])
    assert guilty.status == "internal"
    assert "lost twice" in guilty.message
    assert [ended[tag]["y"].item() for tag in sorted(ended)] == [2 * v for v in range(20)]
    assert restarts(daemon) == 2


@both_transports
def test_an_internal_error_is_not_taken_for_a_lost_device(start_faulty, shared_memory):
    daemon = start_faulty()
    client = daemon.connect(shared_memory)
    model, fails = client.model("net"), row(survival.FAILS)
    with client.queue() as queue:
        queue.submit(model, fails)
        errors = [queue.collect()[1], refusal(model.infer, fails)]
    assert [str(error) for error in errors] == [
        "internal: model 'net': a launch fails, as asked"
    ] * 2
    assert daemon.model_report("net")["requests"] == 2
    assert restarts(daemon) == 0


def test_a_blocking_call_that_hangs_the_device_thread_fails_after_two_restarts(start_faulty):
    daemon = start_faulty(batch_timeout_s=0.01)
    error = refusal(daemon.model("net").infer, row(survival.HANGS))
    assert (error.status, restarts(daemon)) == ("internal", 2)
    assert "the device thread is hung" in daemon.log()


def test_a_device_that_is_lost_at_the_start_causes_no_loop():
    daemon = Daemon({"net": doubler()}, program="gpud-faulty", env={"GPUD_FAULTY_AT_START": "1"})
    with pytest.raises(AssertionError, match=r"(?s)status 1.*does not restart"), daemon:
        pass


@pytest.mark.parametrize("in_place", [False, True])
def test_buffers_stay_valid_and_their_call_is_repeated(start_faulty, in_place):
    daemon = start_faulty()
    model, (x, y) = daemon.model("net"), daemon.client.buffer((2, 100, 1))
    y = x if in_place else y
    x[:] = 3
    daemon.send_signal(signal.SIGUSR1)
    daemon.client.report("status")  # The thread that answers has now taken the signal.
    model.infer({"x": x}, {"y": y})
    assert (y == 6).all()
    assert restarts(daemon) == 1


@pytest.mark.threaded
@both_transports
@pytest.mark.parametrize("end", [Daemon.kill, Daemon.stop])
def test_callers_wait_for_the_next_daemon(start_daemon, shared_memory, end):
    daemon = start_daemon({"net": doubler()})
    with busy_callers(daemon.connect(shared_memory)) as await_progress:
        for _ in range(2):
            end(daemon)
            daemon.start()
            await_progress()


@both_transports
def test_submitted_calls_wait_in_the_background_until_their_deadlines(start_daemon, shared_memory):
    daemon = start_daemon({"net": doubler()})
    client = daemon.connect(shared_memory)
    model = client.model("net")
    assert doubled(model, 1)
    with client.queue() as queue, client.queue() as abandoned:
        with daemon.paused():
            queue.submit(model, row(1))
            daemon.kill()
        assert "no daemon answers" in refusal(lambda: model.infer(row(0), timeout_s=0.3)).message
        queue.submit(model, row(2))
        abandoned.submit(model, row(3))
        hasty = queue.submit(model, row(4), timeout_s=0.05)
        tag, error = queue.collect()
        assert (tag, error.status) == (hasty, "unavailable")
        assert not select.select([queue], [], [], 0)[0]
        assert refusal(client.report, "status").status == "unavailable"
        daemon.start()
        assert [answer["y"].item() for answer in queue.collect_all()] == [2, 4]


@pytest.mark.threaded
@pytest.mark.parametrize("transport", ["unix", "tcp"])
@pytest.mark.parametrize("end", [Daemon.kill, Daemon.stop])
def test_calls_spread_over_a_list_and_losing_one_daemon_loses_none(start_daemon, transport, end):
    addresses = [free_address(), free_address()]
    daemons = [start_daemon({"net": doubler()}, flags=["--listen", a]) for a in addresses]
    names = addresses if transport == "tcp" else [daemon.socket for daemon in daemons]
    with Client(f"{names[0]}, {names[1]}") as client, busy_callers(client) as await_progress:
        for daemon in daemons:
            assert wait_until(lambda: all(d.model_report("net")["requests"] > 9 for d in daemons))
            end(daemon)
            await_progress()
            daemon.start()


def test_a_list_needs_only_one_daemon_that_answers(start_daemon):
    live, frozen = start_daemon({"net": doubler()}), start_daemon({"net": doubler()})
    absent = live.folder / "absent.sock"
    with frozen.paused(), Client(f"{absent},{frozen.socket},{live.socket}") as client:
        x = client.buffer((1, 1))
        x[:] = 4
        assert all(client.model("net").infer({"x": x})["y"] == 8 for _ in range(6))
    assert "none of 2 addresses serves" in refusal(Client, f"{absent},{absent}").message
    assert "an empty address" in refusal(Client, f"{live.socket},").message
    assert "over 16 addresses" in refusal(Client, ",".join([str(live.socket)] * 17)).message


def test_a_host_that_is_slow_to_accept_is_waited_for():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as host, ThreadPoolExecutor() as pool:
        host.settimeout(PATIENCE_S)
        with socket.create_connection(host.getsockname()):  # It fills the backlog.
            connecting = pool.submit(Client, f"127.0.0.1:{host.getsockname()[1]}")
            with pytest.raises(TimeoutError):
                connecting.result(0.3)
            host.accept()[0].close()
        with host.accept()[0] as connection:
            assert connection.recv(1)
        assert "connecting to" in refusal(connecting.result).message


def test_a_change_reaches_every_daemon_of_a_list_and_names_those_that_it_missed(start_daemon):
    first, second = start_daemon(), start_daemon()
    absent = first.folder / "absent.sock"

    def factors():
        return [daemon.model("net").infer(row(1))["y"].item() for daemon in (first, second)]

    second.client.load("net", doubler())
    with Client(f"{first.socket},{second.socket},{first.socket}") as client:
        assert client.load("net", doubler()) == 1
        assert client.load("net", {"k": np.float32(3)}) == 2
        assert factors() == [3, 3]
    with Client(f"{absent},{first.socket},{second.socket}") as client:
        error = refusal(client.load, "net", {"k": np.float32(4)})
        assert error.status == "unavailable"
        assert error.message.startswith(f"done on 2 of 3 daemons; {absent}: no daemon answers")
        assert factors() == [4, 4]
    with Client(f"{first.socket},{second.socket}", timeout_s=2) as client:
        with first.paused():
            assert refusal(client.unload, "net").status == "timeout"
        assert second.client.report("models") == {"models": []}


def test_killed_clients_leave_nothing_behind(start_daemon):
    address = free_address()
    daemon = start_daemon({"net": doubler()}, flags=["--listen", address])
    outcome = survival.kill_clients(daemon, [daemon.socket, address], 30)
    assert outcome["after"] == outcome["before"]
