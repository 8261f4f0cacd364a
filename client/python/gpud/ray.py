"""A daemon on each node of a Ray cluster, or one for each of a node's GPUs.

Ray places and restarts the actors that own the daemons. One more actor, the catalogue, keeps the
newest file of each model for the daemons that start later.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from . import client, serving
from .errors import Error, UnavailableError
from .model import Model
from .options import Settings

__all__ = ["Cluster", "serve"]

_RESTART_PAUSE_SECONDS = 1

# Ray hides the GPUs from an actor that reserves none, and reserving them would shut out a learner.
_SEES_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class _Entry(NamedTuple):
    stamp: str
    file: Any  # A reference to its bytes.
    settings: Settings


class _Daemon(NamedTuple):
    actor: Any
    address: str


def _on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


class _Owner:
    """Serves at `address`, which is a link that leads to the daemon once that has every model."""

    def __init__(self, catalogue: Any, address: str, settings: dict[str, Any]) -> None:
        self._catalogue, self._address = catalogue, Path(address)
        self._stamps: dict[str, str] = {}
        self._is_stopping = False
        self._address.parent.mkdir(mode=0o700, exist_ok=True)
        self._address.unlink(missing_ok=True)
        self._failure = None
        try:
            self._server = serving.serve(**settings)
            self.update()
        except Error as error:
            if ray.get_runtime_context().was_current_actor_reconstructed:
                time.sleep(_RESTART_PAUSE_SECONDS)  # The last daemon's memory may not be free yet.
                os._exit(1)
            self._failure = error  # Raised here, it would reach the caller as a dead actor.
            return
        self._address.symlink_to(self._server.address)
        threading.Thread(target=self._end_with_daemon, daemon=True).start()

    def _end_with_daemon(self) -> None:
        self._server._daemon.wait()
        if not self._is_stopping:
            os._exit(1)

    def _load(self, name: str, entry: _Entry) -> None:
        # After a GPU fault the daemon starts afresh in the same process, which Ray does not see. It
        # then finds the weights only in its state directory.
        file, settings = ray.get(entry.file), entry.settings.copy()
        settings["persist"] = True
        try:
            self._server.load(name, file, **settings)
        except UnavailableError:
            self._server.status()  # If the daemon is gone, this process ends, and Ray calls again.
            self._server.load(name, file, **settings)
        self._stamps[name] = entry.stamp

    def load(self, name: str, entry: _Entry) -> None:
        if self._failure:
            raise self._failure
        self._load(name, entry)

    def update(self) -> None:
        """Brings the daemon in line with the catalogue."""
        if self._failure:
            raise self._failure
        for name, entry in ray.get(self._catalogue.entries.remote()).items():
            if self._stamps.get(name) != entry.stamp:
                self._load(name, entry)

    def stop(self) -> None:
        self._is_stopping = True
        shutil.rmtree(self._address.parent, ignore_errors=True)
        if hasattr(self, "_server"):
            self._server.close()


class _Catalogue:
    """It never waits for an owner, since owners wait for it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._entries: dict[str, _Entry] = {}
        self._daemons: dict[str, list[_Daemon]] = {}

    def daemons_on(self, node: str) -> list[_Daemon]:
        if node not in self._daemons:
            resources = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == node)
            devices = [f"cuda:{index}" for index in range(int(resources.get("GPU", 0)))]
            if "device" in self._settings or not devices:
                devices = [self._settings.get("device", "cpu")]
            self._daemons[node] = [self._start(node, device) for device in devices]
        return self._daemons[node]

    def _start(self, node: str, device: str) -> _Daemon:
        address = f"/tmp/gpud-ray-{uuid.uuid4().hex}/gpud.sock"
        owner = ray.remote(_Owner).options(
            num_cpus=0,
            max_restarts=-1,
            max_task_retries=3,
            scheduling_strategy=_on_node(node),
            runtime_env=None if device == "cpu" else _SEES_ALL_GPUS,
        )
        catalogue = ray.get_runtime_context().current_actor
        return _Daemon(
            owner.remote(catalogue, address, self._settings | {"device": device}), address
        )

    def daemons(self) -> list[_Daemon]:
        """Those of the nodes that are alive, which includes any that joined since the start."""
        return [d for n in ray.nodes() if n["Alive"] for d in self.daemons_on(n["NodeID"])]

    def entries(self) -> dict[str, _Entry]:
        return self._entries

    def keep(self, file: bytes, settings: Settings) -> _Entry:
        """The bytes then last as long as this actor, whatever becomes of their sender."""
        return _Entry(uuid.uuid4().hex, ray.put(file), settings)

    def publish(self, name: str, entry: _Entry) -> None:
        self._entries[name] = entry


def _wait(reference: Any) -> Any:
    """Raises gpud's own errors as they are."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, Error) else error from None


class Cluster:
    """From `serve()`. Pass it to actors and tasks, which then use their own nodes' daemons."""

    def __init__(self, catalogue: Any) -> None:
        self._catalogue = catalogue
        self._client: client.Client | None = None

    def connect(self, *, timeout: float | None = None) -> client.Client:
        """A client of this node's daemons. Its calls wait for one that is restarting."""
        daemons = self._own_daemons()
        for daemon in daemons:
            _wait(daemon.actor.update.remote())
        addresses = ",".join(daemon.address for daemon in daemons)
        return client.connect(addresses, timeout=timeout, wait=True)

    def model(self, name: str) -> Model:
        return self._shared_client().model(name)

    def load(
        self, name: str, onnx: str | os.PathLike[str] | bytes, **settings: Unpack[Settings]
    ) -> None:
        """Returns once every daemon serves this file, which must hold its own weights."""
        file = Path(onnx).read_bytes() if isinstance(onnx, str | os.PathLike) else onnx
        entry = _wait(self._catalogue.keep.remote(file, settings))
        # One daemon tries it first, so that the catalogue never holds a file that is refused.
        _wait(self._own_daemons()[0].actor.load.remote(name, entry))
        _wait(self._catalogue.publish.remote(name, entry))
        self._update_all()

    def push(
        self,
        name: str,
        module: Any,
        *example: Any,
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        **settings: Unpack[Settings],
    ) -> None:
        """As `Client.push()`, to every daemon. Each keeps its plans if only the weights differ."""
        from . import pytorch

        own = self._shared_client()
        export = pytorch.export_for(own, name, module, example, kwargs, dynamic_shapes)
        self.load(name, export.file(export.module()), **settings)
        own._exports[name] = export

    def close(self) -> None:
        """Ends every daemon. They also end with the process that called `serve()`."""
        if self._client:
            self._client.close()
        with contextlib.suppress(ray.exceptions.RayActorError):  # It is closed already.
            stops = [
                daemon.actor.stop.remote() for daemon in _wait(self._catalogue.daemons.remote())
            ]
            ray.wait(stops, num_returns=len(stops))
        ray.kill(self._catalogue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster, (self._catalogue,)

    def _own_daemons(self) -> list[_Daemon]:
        return list(_wait(self._catalogue.daemons_on.remote(_own_node())))

    def _shared_client(self) -> client.Client:
        if self._client is None:
            self._client = self.connect()
        return self._client

    def _update_all(self) -> None:
        daemons = _wait(self._catalogue.daemons.remote())
        for update in [daemon.actor.update.remote() for daemon in daemons]:
            try:
                _wait(update)
            except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
                warnings.warn(
                    f"a daemon is down, and will catch up if it returns: {error}", stacklevel=3
                )


def serve(**settings: Any) -> Cluster:
    """Starts the daemons, each with the settings of `gpud.serve()`, and waits until they are ready.

    A node gets one for each GPU that Ray knows it to have, or else one on the CPU. With `device`,
    each node gets one on that device.
    """
    catalogue = ray.remote(_Catalogue).options(
        num_cpus=0, scheduling_strategy=_on_node(_own_node())
    )
    cluster = Cluster(catalogue.remote(settings))
    try:
        cluster._update_all()
    except BaseException:
        cluster.close()
        raise
    return cluster
