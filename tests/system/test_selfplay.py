"""The connect-four example, at a tiny scale."""

import csv
import os
import subprocess
import sys

import numpy as np
import pytest

from harness import find_program, make_model, node, tensor
from harness.programs import PATIENCE_S, ROOT, find_library

SAMPLE = np.dtype([("planes", "f4", (2, 6, 7)), ("policy", "f4", 7), ("values", "f4", 2)])


def favouring(column):
    """Weights with which the search all but ignores the other columns."""
    bias = np.full(7, -8, np.float32)
    bias[column] = 0
    return {"w": np.zeros((84, 7), np.float32), "b": bias, "v": np.zeros((84, 1), np.float32)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    nodes = [
        node("Flatten", "planes", "flat"),
        node("Gemm", "flat w b", "policy"),
        node("MatMul", "flat v", "value"),
    ]
    outputs = [tensor("policy", ["n", 7]), tensor("value", ["n", 1])]
    model = make_model(nodes, [tensor("planes", ["n", 2, 6, 7])], outputs, favouring(0))
    return start_module_daemon({"net": model})


def start_players(daemon, *words):
    program = find_program("gpud").parents[1] / "examples" / "connect4"
    env = {**os.environ, "GPUD_SERVER": str(daemon.socket)}
    return subprocess.Popen([program, *map(str, words)], env=env, stdout=subprocess.PIPE)


def test_players_write_legal_games_and_follow_new_weights(daemon):
    with start_players(daemon, "play", "net", 8, 16) as players:

        def read(count):
            return np.frombuffer(players.stdout.read(count * SAMPLE.itemsize), SAMPLE)

        samples = read(500)
        stones = samples["planes"].sum((1, 2, 3))
        follows = stones[1:] > 0
        assert (np.diff(stones)[follows] == 1).all()
        assert (samples["values"][1:, 1] == -samples["values"][:-1, 1])[follows].all()
        np.testing.assert_allclose(samples["policy"].sum(1), 1, atol=1e-6)
        assert (samples["policy"] * samples["planes"][:, :, -1].sum(1)).max() == 0
        assert samples["policy"][stones == 0].mean(0).argmax() == 0

        daemon.client.load("net", favouring(5))
        samples = read(2000)[-500:]
        assert samples["policy"][samples["planes"].sum((1, 2, 3)) == 0].mean(0).argmax() == 5
        players.terminate()


def test_random_playouts_beat_a_network_that_knows_nothing(daemon):
    version = daemon.client.load("net", favouring(0))
    with start_players(daemon, "match", "net", 8, 32, version, 60) as players:
        wins, draws, losses = map(int, players.communicate(timeout=PATIENCE_S)[0].split())
    assert (wins + draws + losses, players.returncode) == (60, 0)
    assert losses > wins


def test_one_command_trains_and_reports(tmp_path):
    pytest.importorskip("torch")
    build = find_library().parents[1]
    if not (build / "python/gpud").exists():
        pytest.skip("the Python package was not built")
    command = [sys.executable, ROOT / "client/examples/selfplay/trainer.py", "--build", build]
    command += ["--device=cpu", "--seconds=2", "--games=4", "--threads=8", "--simulations=8"]
    command += ["--channels=4", "--batch=32", "--target=101"]
    env = {**os.environ, "PYTHONPATH": str(build / "python")}
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=PATIENCE_S)
    with (tmp_path / "learning-curve.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    assert int(first["version"]) == 1 < int(last["version"])
    assert 0 < float(last["cached_pct"]) < 100
    assert f"final match: version {last['version']} won" in output
