"""Load, and the mishaps that it must survive. The tests and tests/bench/survive.py share it."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from harness import Client, Daemon, find_program, make_model, node, tensor
from harness.programs import PATIENCE_S
from harness.state import State

Record = dict[str, Any]

# The inputs on which gpud-faulty fails; see tests/faults/faulty_backend.c.
POISONS, STICKS, HANGS, REFUSES, FAILS = range(666001, 666006)


def doubler() -> onnx.ModelProto:
    ports = [tensor("x", ["n", 1])], [tensor("y", ["n", 1])]
    return make_model([node("Mul", "x k", "y")], *ports, {"k": np.float32(2)})


def write_doubler_cases(folder: Path) -> None:
    x = np.arange(1, 257, dtype=np.float32).reshape(-1, 1, 1)
    np.savez(folder / "inputs.npz", x=x)
    np.savez(folder / "expected.npz", y=2 * x)


def wait_until(condition: Callable[[], object], patience_s: float = PATIENCE_S) -> bool:
    deadline = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


class Load:
    """Threads that call the model "net" with the cases in `folder`, and check every answer.

    They stop once each has made `calls` and `seconds` have passed.
    """

    def __init__(
        self, server: object, folder: Path, threads: int, seconds: float, *options: object
    ) -> None:
        words = [find_program("gpud-callers"), "--server", server, "net", folder / "inputs.npz"]
        words += ["--expected", folder / "expected.npz", "--threads", threads, "--seconds", seconds]
        self.process = subprocess.Popen(
            [str(word) for word in (*words, *options)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self) -> Record:
        """Raises if any call failed or was wrong."""
        out, err = self.process.communicate(timeout=PATIENCE_S)
        assert self.process.returncode == 0, err
        report = dict(json.loads(out))
        assert report["checked"] > 0 and report["wrong"] == 0, report
        return report


def holdings(daemon: Daemon) -> Record:
    status = daemon.client.report("status")
    maps = Path(f"/proc/{daemon.pid}/maps").read_text()
    return {
        "connections": status["connections"],
        "pool bytes": status["pool"]["used_bytes"],
        "pinned bytes": status["pinned_bytes"],
        "descriptors": len(os.listdir(f"/proc/{daemon.pid}/fd")),
        "shared mappings": maps.count("/memfd:"),
    }


def kill_one_client(server: object, rows: int, delay_s: float) -> None:
    """The delay starts when the client starts its first thread, which is to connect."""
    words = [find_program("gpud-cli"), "--server", server, "bench", "net", "--rows", rows]
    words += ["--threads", 3, "--seconds", 60]
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.DEVNULL) as victim:
        tasks = f"/proc/{victim.pid}/task"
        wait_until(lambda: victim.poll() is not None or len(os.listdir(tasks)) > 1)
        time.sleep(delay_s)
        victim.kill()
        assert victim.wait() == -signal.SIGKILL


def kill_one_actor(daemon: Daemon, server: object, rows: int, delay_s: float) -> None:
    """The same for a client that steps a state, and makes and calls cached snapshots."""

    def act() -> None:
        client = Client(server)
        model = client.model("past")
        state, x = State(model, {"y": "x"}, rows), {"x": np.ones((rows, 1), np.float32)}
        started.set()
        while True:
            state.step(x)
            model.infer(x)
            if server == daemon.socket:  # Only there may it change models.
                client.snapshot("latest", "net", persist=False, result_cache=2**20)
                client.model("latest").infer(x)

    fork = multiprocessing.get_context("fork")
    started, victim = fork.Event(), fork.Process(target=act, daemon=True)
    victim.start()
    assert started.wait(PATIENCE_S), daemon.log()
    time.sleep(delay_s)
    victim.kill()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL


def kill_clients(daemon: Daemon, servers: Sequence[object], count: int) -> Record:
    """Kills `count` clients of doubler() at random moments, while others go on calling it."""
    write_doubler_cases(daemon.folder)
    rng = random.Random(count)
    victims = [
        (rng.choice(servers), rng.choice([1, 100, 20_000, 500_000]), rng.random() ** 2 * 0.1)
        for _ in range(count)
    ]
    daemon.client.snapshot("past", "net", persist=False, result_cache=2**20)
    for name in ("net", "past"):
        daemon.model(name).infer({"x": np.ones((1, 1), np.float32)})
    before, checked = holdings(daemon), 0
    daemon.client.snapshot("latest", "net", persist=False)
    # These fork, so they go before any thread is started.
    for victim in victims[: count // 5]:
        kill_one_actor(daemon, *victim)
    with ThreadPoolExecutor(4) as pool:
        kills = [pool.submit(kill_one_client, *victim) for victim in victims[count // 5 :]]
        while not all(kill.done() for kill in kills):
            loads = [Load(server, daemon.folder, 2, 0.5) for server in servers]
            checked += sum(load.finish()["checked"] for load in loads)
        for kill in kills:
            kill.result()
    daemon.client.unload("latest")
    wait_until(lambda: holdings(daemon) == before, 30)
    return {"before": before, "after": holdings(daemon), "answers checked": checked}
