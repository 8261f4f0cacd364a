"""gpud.serve(), and the processes that use its daemon."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from binding import gpud
from harness.programs import PATIENCE_S, ROOT, find_python_package
from survival import wait_until

DIGITS = ROOT / "client/examples/digits"
IMAGES = np.loadtxt(DIGITS / "images.csv", delimiter=",")[:20]
LABELS = np.loadtxt(DIGITS / "labels.csv")[:20]
ENV = {"PYTHONPATH": str(find_python_package())}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_reads_digits(probabilities):
    assert np.mean(np.argmax(probabilities, -1) == LABELS) >= 0.9


def test_the_daemon_lasts_for_the_block(device, monkeypatch):
    monkeypatch.setenv("GPUD_SERVER", "earlier.sock")
    with gpud.serve(DIGITS, device=device, memory_limit="256M") as client:
        assert_reads_digits(client.model("digits")(IMAGES))
        status = gpud.connect().status()
        assert status["device"]["kind"] == device
    assert not is_running(status["pid"])
    assert not Path(client.address).parent.exists()
    assert os.environ["GPUD_SERVER"] == "earlier.sock"


def test_two_daemons_are_apart_and_outlive_the_thread_that_started_them(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.delenv("GPUD_SERVER", raising=False)
    (long := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(gpud.serve, DIGITS / "digits.onnx", device="cpu").result()
    with first, gpud.serve({"mine": (DIGITS / "digits.onnx").read_bytes()}, device="cpu") as second:
        assert [[m["name"] for m in c.models()] for c in (first, second)] == [["digits"], ["mine"]]
        first.close()
        assert_reads_digits(gpud.connect().model("mine")(IMAGES))
    assert "GPUD_SERVER" not in os.environ
    assert capsys.readouterr().err == ""


def test_any_key_of_the_configuration_is_a_setting():
    with gpud.serve(device="cpu", client_memory_limit="2M", strict_readiness=True) as client:
        client.device_tensor(2**18).close()
        with pytest.raises(gpud.NoMemoryError):
            client.device_tensor(2**20)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"precision": "fp12"}, gpud.InvalidError, "fp12"),
        ({"devise": "cpu"}, gpud.InvalidError, "nearest is --device"),
        ({"models": "/absent/models"}, gpud.Error, "did not start.*/absent/models"),
        ({"device": "cuda:99"}, gpud.UnavailableError, "did not start: .*(CUDA|NVIDIA|GPU)"),
        ({"models": {"net": b"junk"}, "device": "cpu"}, gpud.InvalidError, "'net'"),
    ],
)
def test_a_failed_start_raises_the_daemons_message(arguments, kind, message):
    before = os.environ.get("GPUD_SERVER")
    with pytest.raises(kind, match=message):
        gpud.serve(**arguments)
    assert os.environ.get("GPUD_SERVER") == before


def test_connect_waits_for_a_start_and_a_socket_in_use_is_refused(tmp_path):
    socket = tmp_path / "s"
    with pytest.raises(gpud.UnavailableError):
        gpud.connect(socket, wait=0.05)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(gpud.connect, socket, wait=PATIENCE_S)
        with gpud.serve(device="cpu", socket=socket) as client:
            assert waiting.result().status()["pid"] == client.status()["pid"]
            with pytest.raises(gpud.UnavailableError, match="did not start"):
                gpud.serve(device="cpu", socket=socket)
            assert client.models() == []


def test_children_find_the_daemon_and_do_not_end_it(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    with gpud.serve(DIGITS, device="cpu") as client:
        child = multiprocessing.get_context("fork").Process(target=client.close)
        child.start()
        child.join(PATIENCE_S)
        assert child.exitcode == 0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert_reads_digits(pool.map(client.model("digits"), IMAGES))
            assert pool.apply(gpud.connect).status()["pid"] == client.status()["pid"]


def test_the_daemon_survives_ctrl_c_and_ends_after_its_parent_is_killed():
    script = """if True:
        import gpud, time
        client = gpud.serve(device="cpu")
        try:
            print(client.address, flush=True)
            time.sleep(600)
        except KeyboardInterrupt:
            print(client.status()["pid"], flush=True)
            time.sleep(600)"""
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            f"import signal; signal.signal(2, signal.default_int_handler)\n{script}",
        ],
        env=os.environ | ENV,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            folder = Path(parent.stdout.readline()).parent
            os.killpg(parent.pid, signal.SIGINT)
            pid = int(parent.stdout.readline())
            assert is_running(pid)
        finally:
            parent.kill()
    assert wait_until(lambda: not is_running(pid) and not folder.exists())
