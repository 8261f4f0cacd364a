"""Snapshots, and more models than the device holds."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import GpudError, make_model, node, refusal, tensor
from harness.device import DeviceTensor
from harness.state import State

WIDTH = 256
X = {"x": np.ones((1, WIDTH), np.float32)}


def weights(number):
    return {"w": np.eye(WIDTH, dtype=np.float32) * number}


def player(number):
    ports = [tensor("x", ["n", WIDTH])], [tensor("y", ["n", WIDTH])]
    return make_model([node("MatMul", "x w", "y")], *ports, weights(number))


def number_of(model):
    (number,) = set(model.infer(X)["y"].flat)
    return number


def test_a_snapshot_keeps_its_weights_and_settings_without_its_original(start_daemon, tmp_path):
    daemon = start_daemon(flags=["--state", tmp_path])
    client = daemon.client
    client.load("learner", player(1), max_batch=7)
    client.load("learner", weights(2))
    assert client.snapshot("first", "learner", version=1) == 1
    assert client.snapshot("best", "learner", warm_up=f"x=1x{WIDTH}") == 1
    assert [daemon.model_report(name)["plans"] for name in ("first", "best")] == [0, 1]
    client.load("learner", weights(3))
    assert number_of(daemon.model("best")) == 2
    assert client.snapshot("best", "learner") == 2
    assert refusal(client.snapshot, "lost", "learner", 1).status == "not_found"
    assert refusal(client.snapshot, "lost", "nobody").status == "not_found"
    assert refusal(client.snapshot, "../lost", "learner").status == "invalid"
    client.unload("learner")
    for _ in range(2):
        assert [number_of(daemon.model(name)) for name in ("first", "best")] == [1, 3]
        assert daemon.model_report("first")["max_batch"] == 7
        daemon.restart()


@pytest.mark.threaded
def test_five_times_as_many_opponents_play_as_fit(start_daemon, device):
    """Each has 256 KiB of weights. A GPU needs more room for its streams."""
    count, limit = (200, "10M") if device == "cpu" else (750, "200M")
    daemon = start_daemon(device=device, flags=["--memory-limit", limit])
    client = daemon.client
    client.load("learner", player(0), persist=False, max_batch=16)
    for number in range(1, count + 1):
        if number % 2:
            client.load("learner", weights(number), persist=False)
            client.snapshot(f"past{number}", "learner", persist=False)
        else:
            client.load(f"past{number}", player(number), persist=False, max_batch=16)
    opponents = {number: client.model(f"past{number}") for number in range(1, count + 1)}
    numbers = np.random.default_rng(0).integers(1, count + 1, 600).tolist()
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(lambda number: number_of(opponents[number]), numbers)) == numbers
    assert sum(model["evictions"] for model in client.report("models")["models"]) > 0


def test_idle_opponents_make_room_for_tensors_and_can_still_come_back(start_daemon, device):
    count, limit = (60, 10 * 2**20) if device == "cpu" else (400, 200 * 2**20)
    daemon = start_daemon(device=device, flags=["--memory-limit", limit])
    client = daemon.client
    client.load("learner", player(3), persist=False, max_batch=16)
    opponents = []
    for number in range(count):
        client.snapshot(f"past{number}", "learner", persist=False)
        opponents.append(client.model(f"past{number}"))
        assert number_of(opponents[-1]) == 3

    def plans():
        return sum(model["plans"] for model in client.report("models")["models"])

    before = plans()
    assert refusal(DeviceTensor, client, limit).status == "no_memory"
    assert plans() == before
    with State(opponents[0], {"y": "x"}) as state:
        state.step(X)
        assert set(state.read("x").flat) == {3}
    room = client.report("status")["pool"]["tensor_limit_bytes"]
    with DeviceTensor(client, room + 2**20):
        assert before // 8 < plans() < before
    # These take all that they are given.
    with contextlib.suppress(GpudError):
        while True:
            DeviceTensor(client, 2**18, timeout_s=0.2)
    assert [number_of(model) for model in opponents[:10]] == [3] * 10
