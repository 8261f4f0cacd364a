"""`gpud-cli profile` times each step of a served model, and does not disturb it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import assert_close, free_address, make_model, node, run_cli, tensor

RANDOM = np.random.default_rng(0)
W, TABLE = (RANDOM.standard_normal(s).astype(np.float32) for s in [(64, 32), (10_000, 32)])
X, Y = tensor("x", ["n", 64]), tensor("y", ["n", 32])
DENSE = make_model([node("MatMul", "x w", "y", name="dense\x1b")], [X], [Y], {"w": W})
LOOK_UP = make_model(
    [node("Gather", "table i", "y")], [tensor("i", ["n"], np.int64)], [Y], {"table": TABLE}
)
GRU = make_model(
    [node("GRU", "x w r", "y", hidden_size=8)],
    [tensor("x", [200, "n", 4])],
    [tensor("y", [200, 1, "n", 8])],
    {"w": W.ravel()[:96].reshape(1, 24, 4), "r": W.ravel()[:192].reshape(1, 24, 8)},
)


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({"dense": DENSE, "look-up": LOOK_UP, "gru": GRU}, device=device)


def profile(daemon, *words):
    return json.loads(daemon.cli("profile", *words, "--json").stdout)


def test_the_steps_add_up_to_the_batch(daemon, device):
    report = profile(daemon, "dense", "--rows", 64)
    steps, total = report["steps"], report["total"]
    assert (report["model"], report["units"], report["batching"]) == ("dense", 64, "rows")
    assert report["timed_units"] >= 64
    assert all(step["us"] > 0 and step["kernel"] for step in steps)
    assert sum(step["time_share"] for step in steps) == pytest.approx(1)
    assert sum(step["us"] for step in steps) == pytest.approx(total["us"])
    (product,) = (step for step in steps if "matmul" in step["operation"])
    assert "dense\x1b" in product["nodes"]
    assert product["flops"] >= 2 * report["timed_units"] * W.size
    assert product["bytes"] == W.nbytes + report["timed_units"] * (64 + 32) * 4
    assert (product["bandwidth_share"] is None) == (device == "cpu")


def test_the_text_has_each_step_and_the_total(daemon):
    text = daemon.cli("profile", "dense").stdout
    for part in ("dense, version 1: a batch of", "matmul 1x32x64", "dense?", "total"):
        assert part in text
    assert "\x1b" not in text


def test_a_gather_is_charged_only_for_the_rows_that_it_reads(daemon):
    assert 0 < profile(daemon, "look-up", "--rows", 4)["total"]["bytes"] < TABLE.nbytes / 10


def test_every_turn_of_a_loop_counts(daemon, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((200, 1, 4), np.float32))
    assert profile(daemon, "gru", tmp_path / "x.npy")["total"]["flops"] >= 200 * 2 * 24 * (4 + 8)


def test_a_call_beyond_the_largest_batch_is_timed_at_that_batch(daemon):
    daemon.client.load("small", DENSE, max_batch=8)
    report = profile(daemon, "small", "--rows", 100)
    assert (report["units"], report["timed_units"]) == (100, 8)


def test_refusals_have_their_exit_codes(daemon, tmp_path):
    np.save(path := tmp_path / "i.npy", np.array([len(TABLE)]))
    cases = {2: ["dense", path, "--rows", 2], 3: ["look-up", path], 4: ["absent"]}
    for code, words in cases.items():
        assert daemon.cli("profile", *words, check=False).returncode == code, words


@pytest.mark.threaded
def test_callers_and_new_versions_go_on_meanwhile(daemon):
    daemon.client.load("busy", DENSE, keep_versions=1)
    model, x = daemon.model("busy"), RANDOM.standard_normal((256, 64)).astype(np.float32)
    with ThreadPoolExecutor(1) as pool:
        reports = [pool.submit(profile, daemon, "busy", "--rows", 256) for _ in range(5)]
        while not reports[-1].done():
            assert_close(model.infer({"x": x})["y"], x @ W)
            daemon.client.load("busy", {"w": W}, keep_versions=1)
    assert all(report.result()["steps"] for report in reports)
    daemon.client.unload("busy")


def test_it_needs_the_right_to_load(start_daemon, tmp_path):
    (tmp_path / "token").write_text("0123456789abcdef" * 2)
    (tmp_path / "token").chmod(0o600)
    address = free_address()
    start_daemon(
        {"dense": DENSE},
        flags=["--listen", address, "--open-access", "infer", "--token-file", tmp_path / "token"],
    )
    assert run_cli("--server", address, "profile", "dense", check=False).returncode == 9
