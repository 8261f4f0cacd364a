"""Starting and stopping, the model directory, and limits."""

import os
import re
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import survival
from harness import Client, GpudError, find_program, has_gpu, make_model, node, refusal, tensor
from harness.programs import PATIENCE_S

X = np.ones((1, 4), np.float32)


def adder(amount, name="y"):
    ports = [tensor("x", ["n", 4])], [tensor(name, ["n", 4])]
    return make_model([node("Add", "x k", name)], *ports, {"k": np.float32(amount)})


def added(client, name):
    return client.model(name).infer({"x": X})["y"][0, 0] - 1


def failed_start(*flags):
    command = [find_program("gpud"), "--device", "cpu", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 1, done.stderr
    assert "Sanitizer" not in done.stderr
    return done.stderr


def test_the_directory_gives_each_name_its_newest_version(start_daemon):
    daemon = start_daemon()
    files = {"flat.onnx": 1, "folder/model.onnx": 2, "kept/9/model.onnx": 3, "kept.onnx": 4}
    files |= {"kept/10/model.onnx": 5, "kept/11/other.onnx": 6, "kept/new/model.onnx": 7}
    files |= {".hidden.onnx": 8, "notes.txt": 9, "empty/other.onnx": 10, "é.1.onnx": 11}
    files |= {os.fsdecode(b"\xff.onnx"): 12}
    for path, amount in files.items():
        (daemon.models / path).parent.mkdir(parents=True, exist_ok=True)
        (daemon.models / path).write_bytes(adder(amount).SerializeToString())
    daemon.restart()

    listed = daemon.client.report("models")["models"]
    found = [(m["name"], m["version"], added(daemon.client, m["name"])) for m in listed]
    assert found == [("flat", 1, 1), ("folder", 1, 2), ("kept", 10, 5), ("é.1", 1, 11)]
    for warning in ("has the same name", "holds neither model.onnx", "must be UTF-8"):
        assert warning in daemon.log()


def test_a_bad_model_keeps_its_error_and_stops_no_other(start_daemon):
    odd = make_model([node("Conjure", "x", "y")], [tensor("x", [1])], [tensor("y", [1])])
    weights = {"w": np.ones((4, 2**18), np.float32)}
    ports = [tensor("x", ["n", 4])], [tensor("y", ["n", 2**18])]
    heavy = make_model([node("MatMul", "x w", "y")], *ports, weights)
    models = {"good": adder(1), "odd": odd, "heavy": heavy}
    daemon = start_daemon(models, flags=["--memory-limit", "3M"])
    (daemon.models / "torn.onnx").write_bytes(adder(1).SerializeToString()[:30])
    (daemon.models / "gone.onnx").symlink_to("nowhere")
    os.mkfifo(daemon.models / "fifo.onnx")
    daemon.restart()

    for name in ("odd", "heavy", "torn", "gone", "fifo"):
        error, listed = refusal(daemon.model, name), daemon.model_report(name)
        assert (listed["state"], listed["status"]) == ("failed", error.status)
        assert error.message == f"model '{name}' failed to load: {listed['error']}"
        assert error.message in daemon.log()
    assert refusal(daemon.model, "odd").status == "unsupported"
    assert re.search("need 4.0 MiB.*limit is 3.0 MiB", refusal(daemon.model, "heavy").message)
    assert added(daemon.client, "good") == 1
    assert daemon.client.report("status")["models"] == {"ready": 1, "failed": 5}


def test_an_unknown_name_gets_the_nearest_or_the_list(start_daemon):
    daemon = start_daemon({"ranker": adder(1), "policy": adder(2)})
    assert "did you mean 'ranker'?" in refusal(daemon.model, "rankr").message
    error = refusal(daemon.model, "z" * 100_000)
    assert error.status == "not_found"
    assert error.message.endswith("the daemon has 'policy', 'ranker'")


def test_a_section_for_a_model_that_is_not_there_is_pointed_out(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text("[model ranker]\n[model rankr]\n")
    daemon = start_daemon({"ranker": adder(1)}, flags=["--config", tmp_path / "gpud.ini"])
    (line,) = (line for line in daemon.log().splitlines() if "has no effect" in line)
    assert "[model rankr]" in line
    assert "did you mean 'ranker'?" in line


def test_a_restart_may_change_weights_but_not_ports(start_daemon):
    daemon = start_daemon({"same": adder(1), "changed": adder(1)})
    same, changed = daemon.model("same"), daemon.model("changed")
    daemon.add_model("same", adder(2))
    daemon.add_model("changed", adder(1, "z"))
    daemon.restart()
    assert same.infer({"x": X})["y"][0, 0] == 3
    assert "open it again" in refusal(changed.infer, {"x": X}).message


def test_a_call_with_more_tensors_than_a_slot_holds(start_daemon):
    names = [str(i) for i in range(40)]
    nodes = [node("Neg", f"x{name}", f"y{name}") for name in names]
    inputs, outputs = ([tensor(side + name, ["n", 4]) for name in names] for side in "xy")
    daemon = start_daemon({"wide": make_model(nodes, inputs, outputs)})
    got = daemon.model("wide").infer({f"x{name}": X * int(name) for name in names})
    assert [got[f"y{name}"][0, 0] for name in names] == [-int(name) for name in names]


def test_a_stale_socket_is_replaced_and_a_live_one_is_not(start_daemon):
    daemon = start_daemon({"net": adder(1)})
    daemon.kill()
    assert daemon.socket.is_socket()
    daemon.start()
    assert "another daemon is already listening" in failed_start("--socket", daemon.socket)
    assert added(daemon.connect(), "net") == 1
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660

    precious = daemon.models / "net.onnx"
    assert "is not a socket" in failed_start("--socket", precious)
    assert precious.is_file()
    other = daemon.folder / "other.sock"
    assert "model directory" in failed_start("--socket", other, "--models", daemon.folder / "no")
    assert not other.exists()


def test_tcp_is_off_unless_asked_for(start_daemon):
    def tcp_sockets(daemon):
        pid = daemon.client.report("status")["pid"]
        own = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
        tables = [path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*")]
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        return sum(f"socket:[{row[9]}]" in own for row in rows)

    assert tcp_sockets(start_daemon()) == 0
    daemon = start_daemon({"net": adder(1)}, flags=["--listen", "localhost:0"])
    assert tcp_sockets(daemon) == 1
    address = re.search(r"ready: 1 model on cpu .* and (\S+)", daemon.log())[1]
    with Client(address) as client:
        assert added(client, "net") == 1
    taken = failed_start("--socket", daemon.folder / "other.sock", "--listen", address)
    assert f"cannot listen on {address}" in taken


def test_a_client_finds_the_users_daemon_by_itself(start_daemon, monkeypatch):
    daemon = start_daemon({"net": adder(1)})
    monkeypatch.delenv("GPUD_SERVER", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(daemon.folder))
    with Client("") as client:
        assert client.report("status")["pid"] == daemon.client.report("status")["pid"]
    monkeypatch.setenv("GPUD_SERVER", str(daemon.folder / "none.sock"))
    assert "none.sock (from GPUD_SERVER)" in refusal(Client, "").message


def test_a_server_that_never_answers_costs_only_the_timeout(start_daemon):
    path = start_daemon().folder / "mute.sock"
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(path))
        mute.listen()
        assert refusal(Client, path, True, 0.05).status == "timeout"


def slow_model():
    nodes = [node("MatMul", f"h{i} w", f"h{i + 1}") for i in range(8)]
    ports = [tensor("h0", ["n", 256])], [tensor("h8", ["n", 256])]
    return make_model(nodes, *ports, {"w": np.eye(256, dtype=np.float32)})


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_requests_finish(start_daemon, shared_memory, number):
    daemon = start_daemon({"slow": slow_model()})
    client, x = daemon.connect(shared_memory), np.ones((20_000, 256), np.float32)
    model = client.model("slow")
    model.infer({"h0": x[:1]})
    with client.queue() as queue:
        queue.submit(model, {"h0": x})
        assert survival.wait_until(lambda: daemon.model_report("slow")["batches"] >= 2)
        daemon.process.send_signal(number)
        assert np.array_equal(queue.collect_all()[0]["h8"], x)
    assert daemon.process.wait(PATIENCE_S) == 0
    daemon.kill()
    assert not daemon.socket.exists()


def test_a_stop_abandons_a_batch_that_never_ends(start_daemon):
    daemon = start_daemon({"net": survival.doubler()}, program="gpud-faulty")
    with daemon.client.queue() as queue:
        queue.submit(daemon.model("net"), {"x": np.float32([[survival.STICKS]])})
        assert survival.wait_until(lambda: daemon.model_report("net")["batches"] == 1)
        daemon.send_signal(signal.SIGTERM)
        assert daemon.process.wait(PATIENCE_S) == 0
    daemon.kill()
    assert "is abandoned" in daemon.log()
    assert not daemon.socket.exists()


def test_a_wrong_configuration_exits_with_2(tmp_path):
    (tmp_path / "gpud.ini").write_text("[server]\nconnection-limit = 0\n")
    command = [find_program("gpud"), "--config", tmp_path / "gpud.ini"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 2
    assert "gpud.ini:2: connection-limit: '0' is not a whole number" in done.stderr


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_a_missing_gpu_stops_cuda_and_is_announced_by_auto(start_daemon, tmp_path):
    assert "error" in failed_start("--socket", tmp_path / "s", "--device", "cuda")
    assert not (tmp_path / "s").exists()
    daemon = start_daemon({"net": adder(1)}, device="auto")
    assert "RUNNING ON THE CPU" in daemon.log()
    assert added(daemon.client, "net") == 1


def test_overload_is_refused_and_then_passes(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text("[server]\nqueue-limit = 4\n")
    daemon = start_daemon({"net": adder(1)}, flags=["--config", tmp_path / "gpud.ini"])
    model, pid = daemon.model("net"), daemon.client.report("status")["pid"]
    model.infer({"x": X})
    with daemon.client.queue() as queue:
        os.kill(pid, signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED)
        for _ in range(10):
            queue.submit(model, {"x": X})
        os.kill(pid, signal.SIGCONT)
        results = [queue.collect()[1] for _ in range(10)]
    assert [r.status for r in results if isinstance(r, GpudError)] == ["busy"] * 6
    assert added(daemon.client, "net") == 1
    listed = daemon.model_report("net")
    assert (listed["requests"], listed["failed_requests"]) == (12, 6)


def test_an_idle_daemon_sleeps(start_daemon):
    daemon = start_daemon({"net": adder(1)})
    for _ in range(10):
        assert added(daemon.connect(), "net") == 1
    tasks = Path(f"/proc/{daemon.client.report('status')['pid']}/task")
    ours = [task for task in tasks.iterdir() if (task / "comm").read_text() == "gpud-device\n"]

    def sample():
        lines = (ours[0] / "status").read_text().splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    deadline, before = time.monotonic() + PATIENCE_S, None
    while (now := sample()) != before or "sleeping" not in now[0]:
        assert time.monotonic() < deadline
        before = now
        time.sleep(0.3)
