"""Tokens, and listeners beyond loopback. Other users' credentials are in tests/unit/access."""

import numpy as np
import pytest

from harness import Client, free_address, refusal
from test_daemon import added, adder, failed_start

TOKEN = "a-token-for-these-tests"


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "token"
    path.write_text(f"{TOKEN}\r\n")
    path.chmod(0o600)
    return path


def test_tcp_needs_the_token_and_the_socket_does_not(start_daemon, token_file, monkeypatch):
    monkeypatch.delenv("GPUD_TOKEN", raising=False)
    address = free_address()
    daemon = start_daemon(
        {"net": adder(1)}, flags=["--listen", address, "--token-file", token_file]
    )
    assert added(daemon.client, "net") == 1
    absent, wrong = refusal(Client, address), refusal(lambda: Client(address, token=TOKEN[:-1]))
    assert (absent.status, wrong.status) == ("denied", "denied")
    assert "set GPUD_TOKEN" in absent.message
    assert "the token is wrong" in wrong.message

    monkeypatch.setenv("GPUD_TOKEN", "an option beats this")
    with Client(address, token=TOKEN) as client:
        assert added(client, "net") == 1
    monkeypatch.setenv("GPUD_TOKEN", TOKEN)
    with Client(address) as client:
        assert added(client, "net") == 1
    assert TOKEN not in daemon.log()


def test_loading_and_unloading_take_more_than_inferring(start_daemon, token_file):
    address = free_address()
    flags = ["--listen", address, "--token-file", token_file, "--open-access", "infer"]
    daemon = start_daemon({"net": adder(1)}, flags=flags)
    with Client(address, token="") as stranger, Client(address, token=TOKEN) as administrator:
        for error in (
            refusal(stranger.load, "net", adder(2)),
            refusal(stranger.load, "net", {"k": np.float32(2)}),
            refusal(stranger.unload, "net"),
        ):
            assert error.status == "denied"
            assert "may load or unload" in error.message
        assert added(stranger, "net") == 1
        administrator.load("net", adder(2))
        assert added(stranger, "net") == 2
        daemon.client.unload("net")
        assert refusal(stranger.model, "net").status == "not_found"


@pytest.mark.parametrize("flag", ["--listen", "--http", "--grpc"])
@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_a_listener_beyond_loopback_stops_the_start(tmp_path, flag, address):
    log = failed_start("--socket", tmp_path / "s", flag, address)
    assert f"will not listen on {address}" in log
    assert "--token-file" in log
    assert "--open-access" in log


@pytest.mark.parametrize("text", [None, "", "short", "two words of some length", "x" * 513])
def test_a_poor_token_file_stops_the_start(tmp_path, text):
    if text is not None:
        (tmp_path / "token").write_text(text)
    log = failed_start("--socket", tmp_path / "s", "--token-file", tmp_path / "token")
    assert ("No such file" if text is None else "16 to 512") in log
