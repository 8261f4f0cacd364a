"""A connection to a daemon."""

from __future__ import annotations

import functools
import json
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

from numpy.typing import DTypeLike

from . import _native
from .arrays import as_array, code_of
from .errors import DeadlineError, InvalidError, UnavailableError
from .memory import Buffer, DeviceTensor
from .model import Model
from .options import Settings, microseconds, pack_settings, positive
from .queues import LoopQueue, Queues

if TYPE_CHECKING:
    from .pytorch.export import Export

_RETRY_SECONDS = 0.01


class Connection(NamedTuple):
    """All that it takes to connect again."""

    server: str | None
    timeout_us: int
    token: str | None
    shared_memory: bool


def connect(
    server: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    shared_memory: bool = True,
    wait: float | bool = False,
    pickle_token: bool = False,
) -> Client:
    """Connects to a socket's path or to HOST:PORT, or to several with commas between them.

    Without `server` it tries $GPUD_SERVER, or else your own daemon and then the system's.
    `timeout`, 60 seconds by default, is for connecting and for each call that sets none.
    `wait` is how many seconds to go on trying while no daemon answers; True means the timeout.
    A pickle of the client holds `token` only with `pickle_token`; its copy may use $GPUD_TOKEN.
    """
    address = None if server is None else os.fspath(server)
    connection = Connection(address, microseconds(timeout), token, shared_memory)
    patience = (60 if timeout is None else timeout) if wait is True else wait
    deadline = time.monotonic() + microseconds(patience) / 1e6
    while True:
        try:
            return Client(_native.connect(*connection), connection, pickle_token)
        except (UnavailableError, DeadlineError):
            if not wait or time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def _absolute(server: str) -> str:
    """The same daemons, for a process that has another working directory."""
    addresses = [address.strip() for address in server.split(",")]
    return ",".join(a if ":" in a and "/" not in a else os.path.abspath(a) for a in addresses)


# A pool of processes unpickles a model for each task, and connecting takes longer than a call.
@functools.lru_cache(maxsize=4)
def _connect_copy(connection: Connection) -> _native.Handle:
    return _native.connect(*connection)


class Client:
    """From `connect()`. Threads may share it, and a forked child may go on using it.

    It pickles. The copy connects when it is first used.
    """

    def __init__(
        self, handle: _native.Handle | None, connection: Connection, pickle_token: bool = False
    ) -> None:
        server = connection.server or os.environ.get("GPUD_SERVER")
        self._for_copies = connection._replace(
            server=_absolute(server) if server else None,
            token=connection.token if pickle_token else None,
        )
        self._opened = handle
        self._is_closed = False
        self._owned: dict[int, weakref.ref[Model | Buffer | DeviceTensor]] = {}
        self._queues = Queues()
        self._exports: dict[str, Export] = {}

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

    def load(
        self, name: str, onnx: str | os.PathLike[str] | bytes, **settings: Unpack[Settings]
    ) -> int:
        """Makes an ONNX file, or its bytes, a model's newest version, and returns that version."""
        self._exports.pop(name, None)
        if isinstance(onnx, str | os.PathLike):
            path = os.fsencode(onnx)
            return _native.load_file(self._handle(), name, path, pack_settings(settings))
        return _native.load_bytes(self._handle(), name, onnx, pack_settings(settings))

    def push_weights(
        self, name: str, weights: Mapping[str, Any], **settings: Unpack[Settings]
    ) -> int:
        """Makes a new version with these values for the ONNX initializers, and returns it."""
        arrays = {key: as_array(value) for key, value in weights.items()}
        tensors = tuple((key, code_of(array.dtype), array) for key, array in arrays.items())
        return _native.push_weights(self._handle(), name, tensors, pack_settings(settings))

    def push(
        self,
        name: str,
        module: Any,
        *example: Any,
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        **settings: Unpack[Settings],
    ) -> int:
        """Serves a PyTorch module as it is now, in evaluation mode, and returns the new version.

        The first push of a module exports it, with the `example` arguments and `kwargs`, and checks
        the export. Later ones send only its weights. No example is needed if the model is served
        already. `dynamic_shapes` is as for torch.onnx.export(); without it, the rows vary.
        """
        from . import pytorch

        pack_settings(settings)  # A mistake in these need not wait for the export.
        export = pytorch.export_for(self, name, module, example, kwargs, dynamic_shapes)
        return pytorch.push(self, name, export, settings)

    def snapshot(
        self, name: str, original: str, version: int | None = None, **settings: Unpack[Settings]
    ) -> int:
        """Copies a version of `original`, by default the newest, to `name`. Returns its version."""
        self._exports.pop(name, None)
        source = (original, positive("version", version))
        return _native.snapshot(self._handle(), name, source, pack_settings(settings))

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
        self._is_closed = True
        self._opened = None
        self._queues.close()
        for reference in self._owned.copy().values():
            if (thing := reference()) is not None:
                thing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_closed:
            raise InvalidError("the client is closed")
        return Client, (None, self._for_copies, True)

    def _handle(self) -> _native.Handle:
        if self._opened is None and not self._is_closed:
            self._opened = _connect_copy(self._for_copies)
        if (opened := self._opened) is None:
            raise InvalidError("the client is closed")
        return opened

    def _queue(self) -> LoopQueue:
        return self._queues.current(self._handle())

    # Not a WeakSet, which cannot be copied while another thread adds to it.
    def _adopt(self, thing: Model | Buffer | DeviceTensor) -> None:
        owned, key = self._owned, id(thing)
        owned[key] = weakref.ref(thing, lambda _: owned.pop(key, None))
