"""Changing the model directory under a running daemon."""

import json
import os
import shutil
import signal

import onnx
import pytest

from harness import refusal
from survival import wait_until
from versions import ask, callers, network, weights


def write(daemon, path, mark):
    (daemon.models / path).parent.mkdir(parents=True, exist_ok=True)
    (daemon.models / path).write_bytes(network(mark).SerializeToString())


def listed(daemon):
    return {model["name"]: model for model in daemon.client.report("models")["models"]}


def await_versions(daemon, name, versions, poke=True):
    if poke:
        daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: listed(daemon).get(name, {}).get("versions") == versions)


@pytest.mark.threaded
def test_files_are_noticed_and_a_broken_one_leaves_the_old_version_serving(start_daemon):
    daemon = start_daemon({"net": network(1), "old": network(1)})
    with callers([daemon.model("net")], rows=[1]) as seen:
        (daemon.models / "net.onnx").write_bytes(network(2).SerializeToString()[:200])
        (daemon.models / "old.onnx").unlink()
        write(daemon, "new/model.onnx", 7)
        await_versions(daemon, "new", [1], poke=False)
        await_versions(daemon, "old", None, poke=False)
        assert wait_until(lambda: "error" in listed(daemon)["net"])
        assert listed(daemon)["net"]["state"] == "ready"
        assert "model 'net' failed to load: not valid ONNX" in daemon.log()

        write(daemon, "net.onnx", 3)
        assert wait_until(lambda: (2, 3) in seen)
    assert seen == {(1, 1), (2, 3)}
    assert "error" not in listed(daemon)["net"]


def test_new_external_data_is_a_new_version(start_daemon, tmp_path):
    daemon = start_daemon()
    for mark, folder in ((1, daemon.models), (2, tmp_path)):
        options = {"location": "net.onnx.data", "size_threshold": 0}
        onnx.save(network(mark), folder / "net.onnx", save_as_external_data=True, **options)
    await_versions(daemon, "net", [1])
    shutil.copy(tmp_path / "net.onnx.data", daemon.models)
    await_versions(daemon, "net", [1, 2], poke=False)
    assert ask(daemon.model("net")) == (2, 2)
    daemon.client.load("net", weights(3))
    assert ask(daemon.model("net")) == (3, 3)


def test_a_file_with_the_same_content_changes_nothing(start_daemon):
    daemon = start_daemon({"net": network(1), "unloaded": network(1)})
    daemon.client.load("net", weights(2))
    daemon.client.unload("unloaded")
    for name in ("net", "unloaded"):
        os.utime(daemon.models / f"{name}.onnx")
    write(daemon, "witness.onnx", 1)
    await_versions(daemon, "witness", [1])
    write(daemon, "witness.onnx", 2)
    await_versions(daemon, "witness", [1, 2])
    assert ask(daemon.model("net")) == (2, 2)
    assert refusal(daemon.model, "unloaded").status == "not_found"


def test_folders_give_their_numbers_and_removing_one_goes_back(start_daemon):
    daemon = start_daemon()
    for number in (3, 5, 8):
        write(daemon, f"net/{number}/model.onnx", number)
    daemon.restart()
    model = daemon.model("net")
    assert [ask(model), ask(daemon.client.model("net", 5))] == [(8, 8), (5, 5)]
    write(daemon, "net/20/model.onnx", 20)
    await_versions(daemon, "net", [8, 20])
    shutil.rmtree(daemon.models / "net/20")
    await_versions(daemon, "net", [5, 8])
    assert ask(model) == (8, 8)

    write(daemon, "net/20/model.onnx", 30)
    await_versions(daemon, "net", [8, 20])
    assert ask(model) == (20, 30)
    for number in (8, 20):
        shutil.rmtree(daemon.models / f"net/{number}")
    await_versions(daemon, "net", [3, 5])
    assert ask(model) == (5, 5)


@pytest.mark.threaded
def test_a_folder_keeps_its_number_when_it_is_overwritten(start_daemon, tmp_path):
    daemon = start_daemon(flags=["--state", tmp_path])
    write(daemon, "net/1/model.onnx", 1)
    await_versions(daemon, "net", [1])
    with callers([daemon.client.model("net", 1)], rows=[1, 300]) as seen:
        assert wait_until(lambda: (1, 1) in seen)
        write(daemon, "net/1/model.onnx", 7)
        daemon.send_signal(signal.SIGHUP)
        assert wait_until(lambda: (1, 7) in seen)
    assert seen == {(1, 1), (1, 7)}
    write(daemon, "net/2/model.onnx/model.onnx", 2)
    await_versions(daemon, "net", [1, 2])
    for _ in range(2):
        assert [ask(daemon.client.model("net", version)) for version in (1, 2)] == [(1, 7), (2, 2)]
        daemon.restart()


def test_a_new_folder_takes_its_number_from_clients_versions(start_daemon, tmp_path):
    daemon = start_daemon(flags=["--state", tmp_path])
    write(daemon, "net/1/model.onnx", 1)
    await_versions(daemon, "net", [1])
    assert [daemon.client.load("net", weights(mark)) for mark in (8, 9)] == [2, 3]
    daemon.restart()
    assert ask(daemon.model("net")) == (3, 9)
    write(daemon, "net/2/model.onnx", 2)
    daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: ask(daemon.model("net")) == (2, 2))
    assert "version 3, which a client sent, makes way" in daemon.log()
    daemon.restart()
    assert ask(daemon.model("net")) == (2, 2)
    assert daemon.client.load("net", weights(4)) == 4


def test_a_record_that_renumbered_a_folder_opens(start_daemon, tmp_path):
    daemon = start_daemon(flags=["--state", tmp_path])
    write(daemon, "net/1/model.onnx", 1)
    daemon.restart()
    daemon.client.load("net", weights(2))
    daemon.stop()
    path = tmp_path / "versions/net/record.json"
    record = json.loads(path.read_text())
    record["last_version"] = record["files"][0]["version"] = 3
    path.write_text(json.dumps(record))
    daemon.start()
    assert ask(daemon.model("net")) == (1, 1)


def test_a_directory_that_cannot_be_read_unloads_nothing(start_daemon):
    daemon = start_daemon({"net": network(1)})
    daemon.models.rename(daemon.folder / "elsewhere")
    daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: "the models stay as they are" in daemon.log())
    assert ask(daemon.model("net")) == (1, 1)
