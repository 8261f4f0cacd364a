"""What a restart brings back, and what it must not."""

import itertools
import random
import shutil
import signal
import threading
from pathlib import Path

import pytest

from harness import GpudError, refusal
from survival import wait_until
from test_daemon import failed_start
from versions import ask, network, weights

FORMAT_1 = Path(__file__).parent / "state-format-1"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(start_daemon, state):
    return lambda *models, **options: start_daemon(*models, flags=["--state", state], **options)


def crash(daemon):
    daemon.kill()
    daemon.start()


def files(state):
    return sorted(path.name for path in (state / "versions/net").iterdir())


def test_versions_come_back_with_their_settings_until_they_are_unloaded(start, state):
    daemon = start()
    daemon.client.load("net", network(1), precision="fp16", max_batch=3)
    daemon.client.load("net", weights(2))
    daemon.client.load("net", weights(3))
    assert files(state) == ["2.onnx", "3.onnx", "record.json"]
    newest, pinned = daemon.model("net"), daemon.client.model("net", 2)
    crash(daemon)
    assert [ask(newest), ask(pinned)] == [(3, 3), (2, 2)]
    report = daemon.model_report("net")
    assert (report["precision"], report["max_batch"]) == ("fp16", 3)

    daemon.client.unload("net", 3)
    crash(daemon)
    assert ask(newest) == (2, 2)
    daemon.client.unload("net")
    crash(daemon)
    assert daemon.client.report("models")["models"] == []
    assert files(state) == ["record.json"]
    assert daemon.client.load("net", network(4)) == 4


def test_a_kill_at_any_moment_brings_back_the_last_acknowledged_version(start, state):
    daemon, rng, marks = start(), random.Random(0), itertools.count(2)
    acknowledged = daemon.client.load("net", network(1)), 1
    for _ in range(30):
        killer = threading.Timer(rng.uniform(0, 0.03), daemon.kill)
        killer.start()
        with pytest.raises(GpudError):
            for mark in marks:
                source = weights(mark) if mark % 2 else network(mark)
                acknowledged = daemon.client.load("net", source, timeout_us=10**6), mark
        killer.join()
        daemon.start()
        found = ask(daemon.model("net"))
        assert found in (acknowledged, (acknowledged[0] + 1, mark))
        acknowledged = found
        assert len(files(state)) <= 3


@pytest.mark.parametrize("shared_memory", [True, False], ids=["lane", "socket"])
def test_a_lost_version_is_an_error_and_its_number_is_not_used_again(start, shared_memory):
    daemon = start()
    daemon.client.load("net", network(1))
    for mark in (2, 3, 4):
        lost = daemon.client.load("net", weights(mark), persist=False)
    client = daemon.connect(shared_memory)
    newest, pinned = client.model("net"), client.model("net", lost)
    assert ask(newest) == (4, 4)
    crash(daemon)

    error = refusal(ask, newest)
    assert error.status == "lost" and "lost version 4" in error.message
    assert ask(daemon.model("net")) == (1, 1)
    version = daemon.client.load("net", weights(5), persist=False)
    assert version > lost and ask(newest) == (version, 5)
    assert refusal(ask, pinned).status == "not_found"


def test_a_file_that_takes_a_lost_versions_number_does_not_pass_for_it(start_daemon):
    daemon = start_daemon()
    client = daemon.connect()
    client.load("net", network(1))
    models = client.model("net"), client.model("net", 1)
    assert [ask(model) for model in models] == [(1, 1), (1, 1)]
    daemon.kill()
    daemon.add_model("net", network(2))
    daemon.start()
    assert [refusal(ask, model).status for model in models] == ["lost", "lost"]
    assert ask(daemon.model("net")) == (1, 2)


@pytest.mark.parametrize("has_state", [True, False], ids=["state", "no-state"])
def test_a_lost_device_keeps_the_numbers(start, start_daemon, has_state):
    daemon = (start if has_state else start_daemon)({"net": network(1)}, program="gpud-faulty")
    daemon.add_model("net", network(2))
    daemon.send_signal(signal.SIGHUP)
    model = daemon.model("net")
    assert wait_until(lambda: ask(model) == (2, 2))
    daemon.client.load("net", weights(3))
    assert ask(model) == (3, 3)
    daemon.send_signal(signal.SIGUSR2)
    assert wait_until(lambda: daemon.log().count("ready:") == 2)

    if has_state:
        assert ask(model) == (3, 3)
    else:
        assert refusal(ask, model).status == "lost"
    assert ask(daemon.connect().model("net", 2)) == (2, 2)
    assert daemon.connect().load("net", weights(4)) == 4


def test_the_later_of_a_file_and_a_push_is_the_newest(start):
    daemon = start({"net": network(1)})
    daemon.client.load("net", weights(2))
    daemon.add_model("net", network(1))
    daemon.restart()
    assert ask(daemon.model("net")) == (2, 2)
    daemon.stop()
    daemon.add_model("net", network(3))
    daemon.start()
    daemon.restart()
    assert ask(daemon.model("net")) == (3, 3)
    assert daemon.model_report("net")["versions"] == [2, 3]


@pytest.mark.parametrize(
    ("file", "message"), [("3.onnx", "does not hold what was written"), ("record.json", "damaged")]
)
def test_damage_never_brings_back_older_weights(start, state, file, message):
    daemon = start({"net": network(1), "other": network(1)})
    daemon.client.load("net", weights(2))
    daemon.client.load("net", weights(3))
    daemon.stop()
    path = state / "versions/net" / file
    whole = path.read_bytes()
    path.write_bytes(network(9).SerializeToString())
    daemon.start()
    assert message in refusal(daemon.model, "net").message
    assert ask(daemon.model("other")) == (1, 1)

    path.write_bytes(whole)
    daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: daemon.model_report("net")["versions"] == [2, 3])


@pytest.mark.parametrize("remedy", ["record", "load", "unload"])
@pytest.mark.parametrize("loss", ["missing", "older"])
def test_versions_newer_than_the_record_are_set_aside(start, state, loss, remedy):
    daemon, record = start({"net": network(1)}), state / "versions/net/record.json"
    daemon.client.load("net", weights(2))
    backup = record.read_bytes()
    daemon.client.load("net", weights(3))
    daemon.stop()
    whole, content = record.read_bytes(), record.with_name("3.onnx").read_bytes()
    if loss == "older":
        record.write_bytes(backup)
    else:
        record.unlink()
    aside = record.with_name("3.onnx.unrecorded")
    for _ in range(2):
        daemon.restart()
        assert str(aside) in refusal(daemon.model, "net").message
        assert aside.read_bytes() == content
    assert "3.onnx is set aside" in daemon.log()

    expected = {"record": (3, 3), "load": (4, 3), "unload": (4, 4)}[remedy]
    if remedy == "record":
        record.write_bytes(whole)
        daemon.send_signal(signal.SIGHUP)
        assert wait_until(lambda: daemon.model_report("net").get("versions") == [2, 3])
    elif remedy == "load":
        daemon.cli("load", "net", aside)
    else:
        daemon.client.unload("net")
        daemon.client.load("net", network(4))
    daemon.restart()
    assert ask(daemon.model("net")) == expected
    assert content in [path.read_bytes() for path in record.parent.glob("3.onnx*")]


@pytest.mark.parametrize("unloads_first", [False, True])
def test_a_model_whose_record_is_damaged_can_be_replaced(start, state, unloads_first):
    daemon, record = start(), state / "versions/net/record.json"
    daemon.client.load("net", network(1))
    daemon.stop()
    content = record.with_name("1.onnx").read_bytes()
    record.write_text("{")
    daemon.start()
    if unloads_first:
        daemon.client.unload("net")
    daemon.client.load("net", network(2))
    daemon.restart()
    assert ask(daemon.model("net")) == (2, 2)
    assert record.with_name("record.json.damaged").read_text() == "{"
    assert [path.read_bytes() for path in record.parent.glob("1.onnx*")] == [content]


def test_unloading_frees_space_without_a_write(start, state):
    daemon = start()
    for mark in (1, 2):
        daemon.client.load("net", network(mark))
    (state / "versions/net/unfinished").mkdir()  # No record can be written now.
    daemon.client.unload("net", 2)
    assert [path.stat().st_size for path in state.glob("versions/net/2.*")] == [0]
    crash(daemon)
    assert ask(daemon.model("net")) == (1, 1)
    daemon.client.unload("net")
    crash(daemon)
    assert daemon.client.report("models")["models"] == []


def test_unloaded_names_do_not_pile_up_and_keep_their_numbers(start, state):
    daemon, net = start(), network(1)
    for i in range(100):
        assert daemon.client.load(f"net{i}", net, persist=i % 2 == 0) == 1
        daemon.client.unload(f"net{i}")
    assert len(list(state.glob("versions/*"))) <= 64
    crash(daemon)
    assert [daemon.client.load(name, net) for name in ("net98", "net99", "new")] == [2, 1001, 1]


def test_a_load_that_cannot_be_written_does_not_happen(start, state):
    daemon = start()
    daemon.client.load("net", network(1))
    (state / "versions/net/unfinished").mkdir()
    assert "cannot write" in refusal(daemon.client.load, "net", weights(2)).message
    assert ask(daemon.model("net")) == (1, 1)


def test_a_directory_in_use_or_of_a_later_format_stops_the_start(start, state, tmp_path):
    flags = ["--state", state, "--socket", tmp_path / "s"]
    daemon = start()
    assert "another gpud is using the state directory" in failed_start(*flags)
    daemon.stop()
    (state / "format").write_text("2\n")
    assert "reads only format 1" in failed_start(*flags)


def test_format_1_opens(start, state):
    """The fixture is never to be made again: it stands for what users have on their disks."""
    shutil.copytree(FORMAT_1 / "state", state)
    daemon = start({"net": FORMAT_1 / "net.onnx"})
    assert [ask(daemon.client.model("net", version)) for version in (0, 1)] == [(2, 2), (1, 1)]
    report = daemon.model_report("net")
    assert (report["precision"], report["max_batch"]) == ("fp16", 7)
    assert daemon.client.load("net", weights(4)) == 1003
