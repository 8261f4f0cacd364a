"""A daemon that ends badly fails its test, which is also how sanitizers are heard."""

import signal

import pytest

from harness import Daemon


def test_a_daemon_that_died_is_reported():
    with pytest.raises(AssertionError, match="before SIGTERM"), Daemon() as daemon:
        daemon.send_signal(signal.SIGKILL)
        daemon.process.wait()


def test_a_wrapper_gives_the_exit_status(monkeypatch):
    monkeypatch.setenv("GPUD_WRAPPER", """sh -c '"$@" && exit 9' wrapper""")
    with pytest.raises(AssertionError, match="status 9 after SIGTERM"), Daemon():
        pass


def test_a_failure_to_start_shows_the_log():
    with pytest.raises(AssertionError, match="--no-such-flag"), Daemon(flags=["--no-such-flag"]):
        pass
