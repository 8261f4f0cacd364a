"""A release's clients work with today's daemon, and today's clients with a release's daemon."""

import subprocess
import sys
from pathlib import Path

import pytest

from builds import HERE, environment, run
from harness import free_address
from harness.programs import PATIENCE_S
from samples import scaler

TOKEN = "a-token-for-these-tests"

transports = pytest.mark.parametrize("transport", ["lanes", "socket", "tcp"])


@pytest.fixture
def serve(tmp_path, transport):
    """Gives a build's daemon, not yet started, and its address for this transport."""

    def make(build):
        address = free_address()
        (tmp_path / "token").write_text(TOKEN)
        flags = ["--listen", address, "--token-file", tmp_path / "token"]
        daemon = build.daemon({"net": scaler(2)}, flags=[*flags, "--state", tmp_path / "state"])
        return daemon, address if transport == "tcp" else daemon.socket

    return make


@pytest.fixture(scope="module")
def c_client(release, tmp_path_factory):
    """Compiled with the release's header and linked with its library, as a user's program was."""
    program = tmp_path_factory.mktemp("c") / "c_client"
    source = HERE / "c_client.c"
    run("cc", source, f"-I{release.include}", f"-L{release.lib}", "-lgpud", "-o", program)
    return program


@transports
@pytest.mark.parametrize(
    ("library", "server"), [("release", "today"), ("today", "release"), ("today", "today")]
)
def test_a_c_program_works(builds, c_client, files, serve, transport, library, server):
    daemon, address = serve(builds[server])
    command = [c_client, address, transport, files / "triple.onnx"]
    with daemon:
        loaded = run(*command, LD_LIBRARY_PATH=builds[library].lib, GPUD_TOKEN=TOKEN)
    assert Path(loaded.strip()).parent == builds[library].lib


@transports
@pytest.mark.parametrize(
    ("package", "servers"),
    [("release", ["today"]), ("today", ["release"]), ("release", ["release", "today"])],
    ids=["release-today", "today-release", "across-an-upgrade"],
)
def test_a_python_script_works(builds, files, serve, transport, package, servers):
    daemon, address = serve(builds[servers[0]])
    command = [sys.executable, HERE / "python_client.py", address, transport, files / "triple.onnx"]
    env = environment(PYTHONPATH=builds[package].python, GPUD_TOKEN=TOKEN)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with daemon, subprocess.Popen(command, env=env, text=True, **pipes) as script:
        try:
            imported = script.stdout.readline()
            for successor in servers[1:]:
                daemon.stop()
                daemon.program = builds[successor].gpud
                daemon.start()
            errors = script.communicate(timeout=PATIENCE_S)[1]
        finally:
            script.kill()
    assert script.returncode == 0, errors
    assert Path(imported.strip()).is_relative_to(builds[package].python)
