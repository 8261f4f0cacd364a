"""Fixtures. Starting a daemon on a GPU takes seconds, so prefer one for a whole module."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

import harness
from harness import Daemon


def available_device(request: pytest.FixtureRequest) -> str:
    if request.param == "cuda" and not harness.has_gpu():
        pytest.skip("no NVIDIA GPU")
    return str(request.param)


device = pytest.fixture(available_device, name="device", scope="module", params=["cpu", "cuda"])

# For tests of the compiler. The second runs a GPU's plans on the CPU.
target = pytest.fixture(
    available_device, name="target", scope="module", params=["cpu", "gpu-plans", "cuda"]
)


def daemon_starter() -> Iterator[Callable[..., Daemon]]:
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Daemon(*arguments, **options))


# Each takes Daemon's arguments and returns a ready daemon. When the test or the module ends, the
# daemon gets SIGTERM, and a crash or an unclean exit is reported as an error.
start_daemon = pytest.fixture(daemon_starter, name="start_daemon")
start_module_daemon = pytest.fixture(daemon_starter, name="start_module_daemon", scope="module")


@pytest.fixture(scope="session")
def shared_models() -> Path:
    folder = harness.shared_models()
    if folder is None:
        pytest.skip("no third-party models; set GPUD_SHARED")
    return folder
