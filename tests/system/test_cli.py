"""gpud-cli's commands, messages and exit codes."""

import json

import numpy as np
import pytest

from harness import make_model, node, run_cli, tensor

X, Y = tensor("x", ["batch", 2]), tensor("y", ["batch", 2])
MODELS = {
    "double": make_model([node("Add", "x x", "y")], [X], [Y]),
    "fixed": make_model([node("Neg", "x", "y")], [tensor("x", [2])], [tensor("y", [2])]),
    "odd": make_model([node("Frobnicate", "x", "y")], [X], [Y]),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MODELS)


def test_infer_prints_a_table(daemon):
    done = daemon.cli("infer", "double", "-", stdin=b"1,2\n-3.25,40\n")
    assert done.stdout == "y: float32 [2, 2]\n     2     4\n  -6.5    80\n"


def test_infer_abridges_only_the_text(daemon):
    x = np.arange(2000).reshape(-1, 2)
    rows = json.dumps(x.tolist()).encode()
    lines = daemon.cli("infer", "double", "-", stdin=rows).stdout.splitlines()
    assert [line.split() for line in lines[3:6]] == [["8", "10"], ["..."], ["3988", "3990"]]
    assert "--json" in lines[-1]
    assert json.loads(daemon.cli("--json", "infer", "double", "-", stdin=rows).stdout) == {
        "model": "double",
        "version": 1,
        "outputs": {"y": {"dtype": "float32", "shape": [1000, 2], "data": (2 * x).tolist()}},
    }


def test_models_shows_ports_and_failures(daemon):
    text = daemon.cli("models").stdout
    for part in ("double, version 1: ready", "x: float32 [batch, 2]", "by rows", "Frobnicate"):
        assert part in text
    models = json.loads(daemon.cli("models", "--json").stdout)["models"]
    assert [model["name"] for model in models] == list(MODELS)


def test_status_finds_the_daemon_by_the_environment(daemon, monkeypatch):
    monkeypatch.setenv("GPUD_SERVER", str(daemon.socket))
    assert "2 ready, 1 failed" in run_cli("status").stdout
    assert json.loads(run_cli("status", "--json").stdout)["device"]["kind"] == "cpu"


@pytest.mark.threaded
@pytest.mark.parametrize("name", ["double", "fixed"])
def test_bench_reports_the_calls_that_it_made(daemon, name):
    before = daemon.model_report(name)
    done = daemon.cli("bench", name, "--threads=4", "--rows", 3, "--seconds", 0.1, "--json")
    report, after = json.loads(done.stdout), daemon.model_report(name)
    requests = after["requests"] - before["requests"]
    assert 4 <= report["calls"] < requests
    assert after["units"] - before["units"] == 3 * requests
    assert report["calls_per_second"] == pytest.approx(report["calls"] / report["seconds"])
    latency = report["latency_us"]
    assert 0 < latency["median"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert 3 <= report["mean_batch"] <= 12


def test_bench_takes_files(daemon):
    done = daemon.cli("bench", "double", "-", "--seconds", 0.01, stdin=b"1,2\n3,4\n")
    assert "mean batch   2.0" in done.stdout


@pytest.mark.parametrize("command", ["infer", "models", "status", "bench", "inspect"])
def test_every_command_has_help_with_examples(command):
    assert f"\n  {command} " in run_cli("--help").stdout
    assert run_cli("help", command).stdout == run_cli(command, "-h").stdout
    assert f"Examples:\n  gpud-cli {command}" in run_cli("help", command).stdout


@pytest.mark.parametrize(
    ("words", "code", "status", "message"),
    [
        ("modles", 2, "usage", "did you mean 'models'?"),
        ("bench double --thread 2", 2, "usage", "did you mean '--threads'?"),
        ("bench double --rows 1.5", 2, "usage", "--rows takes a whole number from 1"),
        ("bench double --seconds nan", 2, "usage", "not 'nan'"),
        ("bench double --seconds", 2, "usage", "--seconds needs a value"),
        ("status --rows 2", 2, "usage", "status has no option --rows"),
        ("status now", 2, "usage", "takes no arguments"),
        ("infer", 2, "usage", "infer needs MODEL"),
        ("infer double z=-", 3, "invalid", "no input is named 'z'; the model takes 'x'"),
        ("infer double -", 3, "invalid", "2], got float32 [1, 3]"),
        ("bench double -", 3, "invalid", "2], got float32 [1, 3]"),
        ("infer duoble -", 4, "not_found", "'double'"),
        ("infer double missing.npy", 4, "not_found", "missing.npy: No such file"),
        ("infer odd -", 5, "unsupported", "Frobnicate"),
    ],
)
def test_a_mistake_gets_its_exit_code_and_a_message(daemon, words, code, status, message):
    done = daemon.cli("--json", *words.split(), stdin=b"1,2,3", check=False)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["status"]) == (code, status)
    assert message in error["message"]
    assert done.stderr == f"gpud-cli: {error['message']}\n"


def test_a_failure_to_save_is_a_failure(daemon, tmp_path):
    path = tmp_path / "missing" / "y.npz"
    done = daemon.cli("infer", "double", "-", "-o", path, stdin=b"1,2", check=False)
    assert (done.returncode, done.stdout) == (4, "")
    assert f"cannot write {path}" in done.stderr


def test_with_no_daemon_it_says_where_it_looked_and_what_to_do(daemon):
    nowhere = daemon.folder / "nobody.sock"
    done = run_cli("--server", nowhere, "status", check=False)
    assert done.returncode == 6
    assert str(nowhere) in done.stderr
    assert "gpud --" in done.stderr
