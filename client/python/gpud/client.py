"""A connection to a daemon."""

from __future__ import annotations

import functools
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from numpy.typing import DTypeLike

from . import _native
from .arrays import as_array, code_of
from .errors import Error, InvalidError
from .memory import Buffer, DeviceTensor
from .model import Model
from .options import Settings, microseconds, pack_settings, positive
from .queues import LoopQueue, Queues

if TYPE_CHECKING:
    from .pytorch import Export

P = ParamSpec("P")
T = TypeVar("T")


def connect(
    server: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    shared_memory: bool = True,
) -> Client:
    """Connects to a socket's path or to HOST:PORT.

    Without `server` it tries $GPUD_SERVER, or else your own daemon and then the system's.
    `timeout`, 60 seconds by default, is for connecting and for each call that sets none.
    """
    address = None if server is None else os.fspath(server)
    client = Client(_native.connect(address, microseconds(timeout), token, shared_memory))
    listed = address or os.environ.get("GPUD_SERVER", "")
    if "," in listed and not os.path.exists(listed):
        client._daemons = dict.fromkeys(part.strip() for part in listed.split(","))
        client._connect_to = functools.partial(connect, timeout=timeout, token=token)
    return client


def _on_every_daemon(
    change: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[Client, P], T]:
    """The library would change only the first daemon of a list, and calls go to all of them."""

    @functools.wraps(change)
    def change_each(client: Client, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if not client._daemons:
            return change(client, *arguments, **keywords)
        client._handle()
        results, failures = [], []
        for address, daemon in list(client._daemons.items()):
            try:
                client._daemons[address] = alone = daemon or client._connect_to(address)
                results.append(change(alone, *arguments, **keywords))
            except Error as error:
                error.add_note(f"That was at {address}. The other daemons were tried too.")
                failures.append(error)
        if failures:
            raise failures[0]
        return results[0]

    return change_each


class Client:
    """From `connect()`. Threads may share it, and a forked child may go on using it."""

    def __init__(self, handle: _native.Handle) -> None:
        self._opened = handle
        self._owned: dict[int, weakref.ref[Model | Buffer | DeviceTensor]] = {}
        self._queues = Queues()
        self._exports: dict[str, Export] = {}
        self._daemons: dict[str, Client | None] = {}  # Of a list, by address.
        self._connect_to: Callable[[str], Client] = connect

    def model(self, name: str, version: int | None = None) -> Model:
        """Without `version`, each call goes to the version that is newest at the time."""
        model = Model(self, name, positive("version", version))
        self._adopt(model)
        return model

    def status(self) -> dict[str, Any]:
        """What `gpud-cli status --json` prints."""
        return dict(json.loads(_native.report(self._handle(), "status")))

    def models(self) -> list[dict[str, Any]]:
        """The list that `gpud-cli models --json` prints."""
        return list(json.loads(_native.report(self._handle(), "models"))["models"])

    @_on_every_daemon
    def load(
        self, name: str, onnx: str | os.PathLike[str] | bytes, **settings: Unpack[Settings]
    ) -> int:
        """Makes an ONNX file, or its bytes, a model's newest version, and returns that version."""
        self._exports.pop(name, None)
        if isinstance(onnx, str | os.PathLike):
            path = os.fsencode(onnx)
            return _native.load_file(self._handle(), name, path, pack_settings(settings))
        return _native.load_bytes(self._handle(), name, onnx, pack_settings(settings))

    @_on_every_daemon
    def push_weights(
        self, name: str, weights: Mapping[str, Any], **settings: Unpack[Settings]
    ) -> int:
        """Makes a new version with these values for the ONNX initializers, and returns it."""
        arrays = {key: as_array(value) for key, value in weights.items()}
        tensors = tuple((key, code_of(array.dtype), array) for key, array in arrays.items())
        return _native.push_weights(self._handle(), name, tensors, pack_settings(settings))

    @_on_every_daemon
    def push(self, name: str, module: Any, *example: Any, **settings: Unpack[Settings]) -> int:
        """Serves a PyTorch module as it is now, in evaluation mode, and returns the new version.

        The first push of a module exports it, with the `example` inputs, and checks the export.
        Later ones send only its weights. No example is needed if the model is served already.
        """
        from . import pytorch

        return pytorch.push(self, name, module, example, settings)

    @_on_every_daemon
    def unload(self, name: str, version: int | None = None) -> None:
        """Drops one version, or all of them."""
        self._exports.pop(name, None)
        _native.unload(self._handle(), name, positive("version", version))

    def buffer(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Buffer:
        buffer = Buffer(self._handle(), shape, dtype)
        self._adopt(buffer)
        return buffer

    def device_tensor(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> DeviceTensor:
        """Zeros on the device. While there is no room it waits its turn, or raises BusyError."""
        tensor = DeviceTensor(self._handle(), shape, dtype, wait, microseconds(timeout))
        self._adopt(tensor)
        return tensor

    def to_device(self, values: Any, *, timeout: float | None = None) -> DeviceTensor:
        """A device tensor with the type, shape and values of an array."""
        array = as_array(values)
        tensor = self.device_tensor(array.shape, array.dtype, timeout=timeout)
        try:
            tensor.upload(array)
        except BaseException:
            tensor.close()
            raise
        return tensor

    def close(self) -> None:
        """Also closes its models, buffers and device tensors. Blocking calls end first."""
        self._opened = None
        self._queues.close()
        self._daemons = {}
        for reference in self._owned.copy().values():
            if (thing := reference()) is not None:
                thing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _handle(self) -> _native.Handle:
        if (opened := self._opened) is None:
            raise InvalidError("the client is closed")
        return opened

    def _queue(self) -> LoopQueue:
        return self._queues.current(self._handle())

    # Not a WeakSet, which cannot be copied while another thread adds to it.
    def _adopt(self, thing: Model | Buffer | DeviceTensor) -> None:
        owned, key = self._owned, id(thing)
        owned[key] = weakref.ref(thing, lambda _: owned.pop(key, None))
