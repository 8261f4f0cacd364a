"""A gpud of one's own, with a temporary socket, model folder and log."""

import contextlib
import http.client
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import onnx

from .library import Arrays, Call, Client, GpudError, Model
from .programs import PATIENCE_S, find_program, run_cli

LONGEST_PAUSE_S = 5


def free_address() -> str:
    """HOST:PORT on loopback, where nothing listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Daemon:
    """Starts on entering a `with` block. Leaving it raises unless the daemon stops cleanly.

    A model is a ModelProto, an .onnx file, or a folder that holds model.onnx. The device
    "gpu-plans" is the CPU, with the plans that a GPU would get.
    """

    def __init__(
        self,
        models: Mapping[str, onnx.ModelProto | Path] | None = None,
        *,
        device: str = "cpu",
        precision: str = "fp32",
        http: bool = False,
        grpc: bool = False,
        flags: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
        program: str = "gpud",
    ) -> None:
        if device == "gpu-plans":
            device, program = "cpu", "gpud-gpu-plans"
        # Not pytest's tmp_path, which can be too long for a socket's address.
        self.folder = Path(tempfile.mkdtemp(prefix="gpud-"))
        self.socket = self.folder / "gpud.sock"
        self.models = self.folder / "models"
        self.log_path = self.folder / "log"
        self.http = free_address() if http else None
        self.grpc = free_address() if grpc else None
        self.grpc_socket = self.folder / "grpc.sock"
        # A short test or a benchmark would otherwise meet only the quick tier.
        self.env = {"GPUD_CUDA_TEST": "tuned", **os.environ, **(env or {})}
        self.flags = ["--socket", self.socket, "--models", self.models, "--device", device]
        self.flags += ["--precision", precision, *(["--http", self.http] if self.http else [])]
        self.flags += ["--grpc", self.grpc, "--grpc-socket", self.grpc_socket] if self.grpc else []
        self.flags += [str(flag) for flag in flags]
        self.clients: list[Client] = []
        self.program = find_program(program)
        self.running = False
        self.models.mkdir()
        for name, model in (models or {}).items():
            self.add_model(name, model)

    def add_model(self, name: str, model: onnx.ModelProto | Path) -> None:
        if isinstance(model, Path):
            (self.models / (name if model.is_dir() else f"{name}.onnx")).symlink_to(model.resolve())
        else:
            (self.models / f"{name}.onnx").write_bytes(model.SerializeToString())

    def start(self) -> None:
        """Returns once the daemon is ready. `client` is then connected to it."""
        wrapper = shlex.split(os.environ.get("GPUD_WRAPPER", ""))
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*wrapper, self.program, *map(str, self.flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
            )
        self.running, self.pid = True, self.process.pid
        try:
            self.client = self.await_readiness()
            self.pid = self.client.report("status")["pid"]  # Not the wrapper's.
        except BaseException:
            self.kill()
            raise

    def await_readiness(self) -> Client:
        deadline = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return self.connect()
            except GpudError as error:
                if error.status != "unavailable":
                    raise
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.01)
        raise AssertionError(f"gpud did not start (status {self.process.poll()}):\n{self.log()}")

    def stop(self) -> None:
        """Sends SIGTERM, and raises if the daemon had died or does not exit with 0."""
        if not self.running:
            return
        died = self.process.poll() is not None
        try:
            self.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(PATIENCE_S)
        finally:
            self.kill()
        if died or self.process.returncode != 0:
            when = "before" if died else "after"
            status = self.process.returncode
            raise AssertionError(f"gpud ended with status {status} {when} SIGTERM:\n{self.log()}")

    def restart(self) -> None:
        self.stop()
        self.start()

    def kill(self) -> None:
        """Ends the daemon on purpose, so that no exit status is held against it."""
        self.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.running = False

    def send_signal(self, number: signal.Signals) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def connect(self, shared_memory: bool = True) -> Client:
        """Another client, which is closed at the end of the `with` block."""
        self.clients.append(Client(self.socket, shared_memory))
        return self.clients[-1]

    def model(self, name: str) -> Model:
        return self.client.model(name)

    def model_report(self, name: str) -> Any:
        return next(m for m in self.client.report("models")["models"] if m["name"] == name)

    def await_tuning(self) -> None:
        """Returns once no plan is left on the quick tier to be tuned."""
        while any(each.get("tuning_plans") for each in self.client.report("models")["models"]):
            time.sleep(0.01)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The pause also ends by itself, in case the block comes to wait for the daemon."""
        resume = threading.Timer(LONGEST_PAUSE_S, self.send_signal, [signal.SIGCONT])
        self.send_signal(signal.SIGSTOP)
        resume.start()
        try:
            # The signal only asks, and the device thread may take calls until it has stopped.
            while resume.is_alive() and not self.is_stopped():
                time.sleep(0.001)
            yield
        finally:
            resume.cancel()
            self.send_signal(signal.SIGCONT)

    def is_stopped(self) -> bool:
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "stat").read_text().rpartition(")")[2].split()[0] not in "TtZ":
                    return False
        return True

    def call_together(self, calls: Sequence[tuple[Model, Call]]) -> list[Arrays | GpudError]:
        """Submits them all before the daemon sees any, and returns their outcomes in order.

        The models are `client`'s. It must have the shared memory for the calls already, since a
        paused daemon gives none.
        """
        with self.client.queue() as queue:
            with self.paused():
                tags = [queue.submit_call(model, call) for model, call in calls]
            outcomes = dict(queue.collect() for _ in tags)
        return [outcomes[tag] for tag in tags]

    def infer_together(self, name: str, calls: Sequence[Arrays]) -> list[Arrays]:
        """Makes calls that all wait at once, and raises unless some of them shared a batch."""
        model = self.model(name)
        with self.client.queue() as queue:

            def submit_all() -> None:
                for inputs in calls:
                    queue.submit(model, inputs)

            # A first round asks the daemon for the plans and the shared memory.
            submit_all()
            queue.collect_all()
            # A plan for much larger calls may serve them one by one until theirs is compiled.
            deadline = time.monotonic() + PATIENCE_S
            while True:
                before = self.model_report(name)["batches"]
                with self.paused():
                    submit_all()
                answers = queue.collect_all()
                batches = self.model_report(name)["batches"] - before
                if batches < len(calls) or time.monotonic() > deadline:
                    break
        assert 0 < batches < len(calls), f"{len(calls)} requests took {batches} batches"
        return answers

    def cli(
        self, *arguments: object, stdin: bytes = b"", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return run_cli("--server", self.socket, *arguments, stdin=stdin, check=check)

    def memory_bytes(self, field: str = "VmRSS") -> int:
        """Its resident size, or another size from /proc/PID/status."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))

    def metric(self, name: str) -> float:
        """The sum of the samples of one metric. Needs `http=True`."""
        assert self.http is not None
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=PATIENCE_S)) as link:
            link.request("GET", "/metrics")
            lines = link.getresponse().read().decode().splitlines()
        samples = [line for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
        assert samples, f"no metric is named {name}"
        return sum(float(line.rpartition(" ")[2]) for line in samples)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for client in self.clients:
                client.close()
            self.stop()
        finally:
            shutil.rmtree(self.folder)
