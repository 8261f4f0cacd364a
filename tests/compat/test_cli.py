"""Today's gpud-cli offers what a release's did, and each of them works with the other's daemon."""

import functools
import json
import re

import pytest

from builds import attempt, run
from harness import free_address
from harness.device import DeviceTensor
from samples import lost_fields, scaler, unsupported

# Command lines and their exit codes. They run in this order on one daemon, each with --json.
SESSION = {
    "infer net {files}/x.csv": 0,
    "infer net x={files}/x.csv --timeout 60 -o {files}/y.npz": 0,
    "infer --output={files}/y.npy -- net {files}/x.csv": 0,
    "infer net {files}/narrow.csv": 3,
    "infer absent {files}/x.csv": 4,
    "load mine {files}/triple.onnx --precision fp16 --max-batch 7 --batch-delay 200us": 0,
    "load mine {files}/triple.onnx --priority low --keep-versions 3 --warm-up x=2x4": 0,
    "--no-persist load mine {files}/triple.onnx": 0,
    "load other {files}/unsupported.onnx": 5,
    "infer mine {files}/x.csv": 0,
    "models": 0,
    "status": 0,
    "top --seconds 0.05": 0,
    "bench net --rows 2 --seconds 0.05": 0,
    "bench net {files}/x.csv --threads 1,2 --seconds 0.05": 0,
    "unload mine 3": 0,
    "unload mine": 0,
    "inspect {files}/triple.onnx": 0,
    "inspect {files}/triple.onnx --precision fp16 {files}/x.csv": 0,
    "inspect {files}/unsupported.onnx": 5,
    "status --no-such-option": 2,
}


def commands(build):
    section = run(build.cli, "--help").partition("Commands:\n")[2].partition("\n\n")[0]
    return {line.split()[0] for line in section.splitlines()}


def options(build, *command):
    text = run(build.cli, *command, "--help")
    forms = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", text, re.M)
    return {name for pair in forms for name in pair if name}


@functools.cache
def session(cli, server, transport, files):
    """The exit code and the JSON of each command line."""
    tcp, results = free_address(), {}
    flags = ["--listen", tcp, "--open-access", "admin"]
    models = {"net": scaler(2), "broken": unsupported()}
    # Reports list only the clients that hold memory.
    with server.daemon(models, flags=flags) as daemon, DeviceTensor(daemon.client, 1024):
        address = tcp if transport == "tcp" else daemon.socket
        for line in SESSION:
            words = [word.format(files=files) for word in line.split()]
            done = attempt(cli.cli, "--server", address, "--json", *words)
            assert done.stdout, f"{line}: {done.stderr}"
            results[line] = done.returncode, json.loads(done.stdout)
    return results


def test_every_command_and_option_is_still_offered(release, today):
    assert "infer" in commands(release) and {"-o", "--json"} <= options(release, "infer")
    assert commands(release) - commands(today) == set()
    for command in [[], *([name] for name in commands(release))]:
        assert options(release, *command) - options(today, *command) == set(), command
        assert run(today.cli, "help", *command)
    assert run(today.cli, "--version").split()[0] == run(release.cli, "--version").split()[0]


@pytest.mark.parametrize("transport", ["unix", "tcp"])
@pytest.mark.parametrize(
    ("cli", "server"), [("release", "today"), ("today", "release"), ("today", "today")]
)
def test_command_lines_keep_their_exit_codes_and_json(builds, files, transport, cli, server):
    promised = session(builds["release"], builds["release"], transport, files)
    found = session(builds[cli], builds[server], transport, files)
    for line, expected_code in SESSION.items():
        (old_code, old), (new_code, new) = promised[line], found[line]
        assert old_code == new_code == expected_code, f"{line}: {new}"
        assert lost_fields(old, new) == [], line
        if line.startswith("infer") and expected_code == 0:
            for name, output in old["outputs"].items():
                assert output.items() <= new["outputs"][name].items(), line
