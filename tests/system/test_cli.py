"""gpud-cli's commands, messages and exit codes."""

import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import pytest

from harness import find_program, make_model, node, run_cli, tensor
from harness.programs import ROOT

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
    bars = report["histogram"]
    assert sum(bar["calls"] for bar in bars) == report["calls"]
    assert latency["max"] <= bars[-1]["up_to_us"] < 2 * max(latency["max"], 1)


def test_bench_sweeps_over_threads(daemon):
    words = ("bench", "double", "--threads", "1,3", "--seconds", 0.01)
    runs = json.loads(daemon.cli(*words, "--json").stdout)["runs"]
    assert [run["threads"] for run in runs] == [1, 3]
    lines = daemon.cli(*words).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["threads", "1", "3"]


def test_top_shows_the_work_of_its_interval(daemon):
    double, x = daemon.model("double"), np.ones((3, 2), np.float32)
    daemon.model("fixed").infer({"x": x[0]})
    with ThreadPoolExecutor(1) as pool:
        top = pool.submit(daemon.cli, "top", "--seconds", 0.3, "--json")
        while not top.done():
            double.infer({"x": x})
    busy, idle, failed = json.loads(top.result().stdout)["models"]
    assert min(busy["requests_per_second"], busy["mean_run_us"]) > 0
    assert busy["mean_batch"] == pytest.approx(3, rel=0.1)
    assert (idle["requests_per_second"], idle["mean_batch"], failed["state"]) == (0, None, "failed")


def test_the_wait_for_a_running_batch_counts_as_queue_time(start_daemon):
    """The CPU's batches run on the thread that takes calls in."""
    layers = [node("MatMul", f"t{i} w", f"t{i + 1}") for i in range(20)]
    ports = [tensor("t0", ["n", 512])], [tensor("t20", ["n", 512])]
    slow = make_model(layers, *ports, {"w": np.eye(512, dtype=np.float32)})
    daemon = start_daemon({"slow": slow, "double": MODELS["double"]})
    double, work = daemon.model("double"), {"t0": np.ones((100, 512), np.float32)}
    with ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            running = pool.submit(daemon.model("slow").infer, work)
            while not wait([running], 0.001).done:
                double.infer({"x": np.ones((1, 2), np.float32)})
            running.result()
    assert daemon.model_report("double")["queue_us"] > daemon.model_report("slow")["run_us"] / 100


def watch(daemon, *words, until):
    """What a command writes to a terminal, up to the second time that it writes `until`."""
    ours, theirs = pty.openpty()
    command = [find_program("gpud-cli"), "--server", daemon.socket, *words]
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs) as process,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        seen = b""
        while seen.count(until) < 2:
            seen += screen.read(4096)
        process.terminate()
    return seen


def test_on_a_terminal_top_repeats_and_long_work_shows_progress(daemon):
    assert b"\x1b[H" in watch(daemon, "top", "--seconds", "0.01", until=b"calls/s")
    assert b"\r" in watch(daemon, "bench", "double", until=b"Calling from 1 thread for 3 s: ")


def test_load_and_unload_reach_every_daemon_of_a_list(start_daemon, tmp_path):
    first, second, file = start_daemon(), start_daemon(), tmp_path / "net.onnx"
    file.write_bytes(MODELS["double"].SerializeToString())
    settings = "--precision fp16 --max-batch 7 --batch-delay 0.2ms --priority low --no-persist"
    done = first.cli("load", "net", file, *settings.split(), "--warm-up", "x=5x2")
    assert done.stdout == "net, version 1: ready\n"
    report = first.model_report("net")
    assert (report["precision"], report["max_batch"]) == ("fp16", 7)

    both = f"{first.socket}, {second.socket}"
    done = run_cli("--server", both, "load", "net", file, "--json")
    assert [outcome["version"] for outcome in json.loads(done.stdout)["daemons"]] == [2, 1]
    assert "versions     1, 2\n" in first.cli("models").stdout
    assert first.cli("unload", "net", 1).stdout == "net, version 1: unloaded\n"
    assert first.model_report("net")["versions"] == [2]

    done = run_cli("--server", f"{first.folder}/dead.sock,{both}", "unload", "net", check=False)
    assert done.returncode == 6
    assert f"done on 2 of 3 daemons; {first.folder}/dead.sock: " in done.stderr
    assert first.client.report("models") == second.client.report("models") == {"models": []}


@pytest.mark.parametrize("command", ["infer", "bench"])
def test_a_call_waits_only_as_long_as_it_is_told_to(start_daemon, tmp_path, command):
    daemon, file = start_daemon(), tmp_path / "net.onnx"
    file.write_bytes(MODELS["double"].SerializeToString())
    daemon.cli("load", "net", file, "--batch-delay", "1s")
    done = daemon.cli(command, "net", "-", "--timeout", 0.3, stdin=b"1,2", check=False)
    assert done.returncode == 7


def test_bench_takes_files(daemon):
    done = daemon.cli("bench", "double", "-", "--seconds", 0.01, stdin=b"1,2\n3,4\n")
    assert "mean batch   2.0" in done.stdout


@pytest.mark.parametrize(
    "command", ["infer", "models", "status", "top", "load", "unload", "bench", "profile", "inspect"]
)
def test_every_command_has_help_with_examples(command):
    assert f"\n  {command} " in run_cli("--help").stdout
    assert run_cli("help", command).stdout == run_cli(command, "-h").stdout
    assert f"Examples:\n  gpud-cli {command}" in run_cli("help", command).stdout


@pytest.mark.parametrize(
    ("words", "code", "status", "message"),
    [
        ("modles", 2, "usage", "did you mean 'models'?"),
        ("bench double --thread 2", 2, "usage", "did you mean '--threads'?"),
        ("infer double - -output", 2, "usage", "unknown option '-output'; did you mean '--output'"),
        ("status --json=yes", 2, "usage", "--json takes no value"),
        ("infer double -- --rows", 4, "not_found", "--rows: No such file"),
        ("infer double - -o=y.txt", 3, "invalid", "cannot write y.txt"),
        ("bench double --rows 1.5", 2, "usage", "--rows takes a whole number from 1"),
        ("bench double --seconds nan", 2, "usage", "not 'nan'"),
        ("bench double --seconds", 2, "usage", "--seconds needs a value"),
        ("status --rows 2", 2, "usage", "status has no option --rows"),
        ("status now", 2, "usage", "takes no arguments"),
        ("load net", 2, "usage", "load needs NAME FILE.onnx"),
        ("unload net 1 2", 2, "usage", "'2' is one too many"),
        ("load net f --batch-delay 5", 2, "usage", "such as 200us"),
        ("bench double --threads 1,,4", 2, "usage", "--threads takes a whole number"),
        ("load net f --priority top", 2, "usage", "low, normal or high"),
        ("load net f --precision fp8", 2, "usage", "fp32, tf32, fp16 or bf16, not 'fp8'"),
        ("unload double v1", 2, "usage", "not 'v1'"),
        ("bench double - --rows 2", 2, "usage", "--rows sizes random inputs"),
        ("load net missing.onnx", 4, "not_found", "missing.onnx"),
        ("unload duoble", 4, "not_found", "'double'"),
        ("infer", 2, "usage", "infer needs MODEL"),
        ("infer double z=-", 3, "invalid", "no input is named 'z'; the model takes 'x'"),
        ("infer double -", 3, "invalid", "2], got float32 [1, 3]"),
        ("bench double -", 3, "invalid", "2], got float32 [1, 3]"),
        ("infer duoble -", 4, "not_found", "'double'"),
        ("infer double missing.npy", 4, "not_found", "missing.npy: No such file"),
        ("infer double /dev/null/x.npy", 4, "not_found", "Not a directory"),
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


@pytest.mark.parametrize("name", ["y.npz", "y.npy"])
def test_a_full_disk_leaves_the_earlier_file_whole(daemon, tmp_path, name):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("no user namespaces, so no small file system")
    script = f"""mount -t tmpfs -o size=16k small "$0" && cd "$0" && echo earlier > {name}
        "$@" -o {name}; echo $?; "$@" -o new-{name}; ls -A; cat {name}"""
    command = [find_program("gpud-cli"), "--server", daemon.socket, "infer", "double"]
    (tmp_path / "x.csv").write_text("1,2\n" * 20_000)
    (tmp_path / "small").mkdir()
    words = [*unshare, "sh", "-c", script, tmp_path / "small", *command, tmp_path / "x.csv"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["1", name, "earlier"]
    assert done.stderr.count("No space left on device") == 2


def test_saving_replaces_a_file_whole_and_keeps_its_mode_and_its_links(daemon, tmp_path):
    file, link = tmp_path / "y.npy", tmp_path / "link.npy"
    file.write_text("earlier")
    file.chmod(0o640)
    link.symlink_to(file)
    with file.open() as reader:
        daemon.cli("infer", "double", "-", "-o", link, stdin=b"1,2")
        assert reader.read() == "earlier"
    assert (np.load(file).tolist(), file.stat().st_mode & 0o777) == ([[2, 4]], 0o640)
    assert (link.is_symlink(), len(list(tmp_path.iterdir()))) == (True, 2)
    assert daemon.cli("infer", "double", "-", "-o", "/dev/stdout", stdin=b"1,2").stdout[:2] == "PK"


def test_no_command_prints_the_control_characters_of_a_name_or_a_cell(start_daemon, tmp_path):
    odd = "a\x1b[2J\x9b\a\rz"
    ports = [tensor(f"x{odd}", [odd, 1])], [tensor(f"y{odd}", [odd, 1])]
    models = {}
    for name, operator in ((odd, "Neg"), ("broken", odd)):
        nodes = [onnx.helper.make_node(operator, [f"x{odd}"], [f"y{odd}"], odd)]
        models[name] = make_model(nodes, *ports)
        models[name].producer_name = odd
    daemon = start_daemon(models)
    (tmp_path / "good.csv").write_text("1\n2\n")
    (tmp_path / "bad.csv").write_text("1,2\n3,a\x1b[2J\n")
    for words in (
        ["models"],
        ["top", "--seconds", 0.01],
        ["inspect", daemon.models / f"{odd}.onnx", "--precision", "fp16"],
        ["inspect", daemon.models / "broken.onnx"],
        ["infer", odd, tmp_path / "good.csv"],
        ["infer", odd, tmp_path / "bad.csv"],
        ["bench", odd, "--seconds", 0.01],
        ["unload", odd],
    ):
        for form in ([], ["--json"]):
            done = daemon.cli(*words, *form, check=False)
            printed = done.stdout + done.stderr
            assert ("a\\u001b[2j" if form else "a?[2j") in printed.lower(), words
            assert printed.replace("\n", "").isprintable(), words


def test_with_no_daemon_it_says_where_it_looked_and_what_to_do(daemon):
    nowhere = daemon.folder / "nobody.sock"
    done = run_cli("--server", nowhere, "status", check=False)
    assert done.returncode == 6
    assert str(nowhere) in done.stderr
    assert "gpud --" in done.stderr


def test_load_sets_a_result_cache_and_reproducibility(start_daemon):
    daemon, digits = start_daemon({}), ROOT / "client/examples/digits"
    refusal = daemon.cli("load", "net", digits / "digits.onnx", "--result-cache=8", check=False)
    assert (refusal.returncode, "--result-cache: '8' is less" in refusal.stderr) == (2, True)
    daemon.cli("load", "net", digits / "digits.onnx", "--result-cache", "8M", "--reproducible")
    for _ in range(2):
        daemon.cli("infer", "net", digits / "images.csv")
    report = daemon.model_report("net")
    assert (report["cache_hits"], report["reproducible"]) == (360, True)
