"""A private daemon, which lasts as long as its client."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from . import _native, programs
from .client import Client, Connection
from .errors import DeadlineError, InvalidError, UnavailableError
from .options import microseconds

File: TypeAlias = str | os.PathLike[str]

_EXIT_USAGE = 2
_RETRY_SECONDS = 0.005

# A socket's path has at most 107 bytes, and a cluster's $TMPDIR can be longer than that allows.
_LONGEST_TEMPORARY_FOLDER = 80

# Here that is the usual start, since models are loaded or pushed afterwards.
_NO_MODELS = "gpud: warning: there are no models"

# What systemd tells this process would otherwise be taken up by the daemon.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "STATE_DIRECTORY", "WATCHDOG_USEC")


class Daemon:
    """The process, from its start until it has been stopped."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        program, base = programs.find("gpud"), tempfile.gettempdir()
        is_usable = len(os.fsencode(base)) <= _LONGEST_TEMPORARY_FOLDER and "," not in base
        folder = tempfile.mkdtemp(prefix="gpud-", dir=base if is_usable else "/tmp")
        defaults = {"socket": f"{folder}/gpud.sock"}
        if not settings.get("config"):
            # With a state directory, pushed models outlast the daemon's restart after a GPU fault.
            defaults |= {"log_level": "warning", "state": f"{folder}/state"}
        chosen = {
            key: value for key, value in {**defaults, **settings}.items() if value is not None
        }
        self.socket = os.path.abspath(chosen.get("socket", defaults["socket"]))
        chosen["socket"] = self.socket
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in chosen.items()]

        self._owner = os.getpid()
        keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
        environment = programs.environment()
        # In a session of its own, Ctrl-C and a notebook's interrupt do not reach it.
        self._keeper = subprocess.Popen(
            [*keeper, str(self._owner), folder, program, *flags],
            env={key: value for key, value in environment.items() if key not in _SYSTEMD_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            bufsize=0,  # So that the reader holds no lock when this process forks or ends.
            start_new_session=True,
        )
        self._last_lines = collections.deque[str](maxlen=10)
        self._log_reader = threading.Thread(target=self._forward_log, name="gpud log", daemon=True)
        self._log_reader.start()

    def _forward_log(self) -> None:
        """Through sys.stderr, which is what a notebook shows."""
        assert self._keeper.stderr
        with self._keeper.stderr as log:
            for line in log:
                text = line.decode(errors="replace")
                if text.startswith(_NO_MODELS):
                    continue
                self._last_lines.append(text.strip().removeprefix("gpud: ").removeprefix("error: "))
                with contextlib.suppress(Exception):  # It may be closed, or None.
                    sys.stderr.write(text)

    def connect(self, connection: Connection) -> _native.Handle:
        """Waits for as long as the daemon takes to start."""
        while self._log_reader.is_alive():
            with contextlib.suppress(UnavailableError, DeadlineError):
                handle = _native.connect(*connection)
                if self._is_own(Client(handle, connection).status()["pid"]):
                    return handle
            self._log_reader.join(_RETRY_SECONDS)
        code = self._keeper.wait()
        reason = "; ".join(self._last_lines) or f"it exited with {code}"
        kind = InvalidError if code == _EXIT_USAGE else UnavailableError
        raise kind(f"the daemon did not start: {reason}")

    def _is_own(self, pid: int) -> bool:
        """Another daemon may be answering at a socket that the caller chose."""
        with contextlib.suppress(OSError):
            return os.getsid(pid) == self._keeper.pid
        return False

    def wait(self) -> None:
        self._log_reader.join()

    def stop(self) -> None:
        """A forked child leaves its parent's daemon alone."""
        if os.getpid() == self._owner:
            self._keeper.terminate()
            self._keeper.wait()
            self.wait()


class Server(Client):
    """From `serve()`: a client whose `close()` also ends the daemon. `address` is its socket."""

    _running: list[Server] = []  # noqa: RUF012 (oldest first; $GPUD_SERVER names the last)
    _earlier_address: str | None = None
    _lock = threading.Lock()

    def __init__(self, daemon: Daemon, connection: Connection) -> None:
        super().__init__(daemon.connect(connection), connection)
        self.address = daemon.socket
        self._daemon = daemon
        with self._lock:
            if not self._running:
                Server._earlier_address = os.environ.get("GPUD_SERVER")
            self._running.append(self)
            os.environ["GPUD_SERVER"] = self.address
        atexit.register(self.close)

    def close(self) -> None:
        try:
            super().close()
        finally:
            atexit.unregister(self.close)
            self._withdraw()
            self._daemon.stop()

    def _withdraw(self) -> None:
        with self._lock:
            if self not in self._running:
                return
            self._running.remove(self)
            if os.environ.get("GPUD_SERVER") != self.address:
                return
            if address := self._running[-1].address if self._running else self._earlier_address:
                os.environ["GPUD_SERVER"] = address
            else:
                del os.environ["GPUD_SERVER"]


def serve(
    models: File | Mapping[str, File | bytes] | None = None,
    *,
    timeout: float | None = None,
    **settings: Any,
) -> Server:
    """Starts a private daemon, waits until it is ready, and returns a client of it.

    `models` is a model directory, an ONNX file, or a mapping from names to files or their bytes.
    `settings` are the daemon's flags, such as device="cuda:1" or memory_limit="8G".

    The daemon ends at `close()`, at the end of a `with` block, or with this process. Until then
    $GPUD_SERVER names it, so that `connect()` finds it here and in child processes.
    """
    if isinstance(models, str | os.PathLike):
        path = Path(models)
        if path.is_file() or (path.suffix == ".onnx" and not path.is_dir()):
            models = {path.stem: path}
        else:
            models, settings["models"] = None, path
    timeout_us = microseconds(timeout)
    with contextlib.ExitStack() as on_failure:
        daemon = Daemon(settings)
        on_failure.callback(daemon.stop)
        server = on_failure.enter_context(
            Server(daemon, Connection(daemon.socket, timeout_us, None, True))
        )
        for name, onnx in (models or {}).items():
            server.load(name, onnx)
        on_failure.pop_all()
    return server
