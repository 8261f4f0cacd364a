"""libgpud through ctypes, taking and giving NumPy arrays. Calls release the GIL.

The tests use this, and not the package in client/python, to meet the C API as it is. It converts
and checks nothing, so a wrong type, name or shape reaches the library, and it keeps nothing alive,
so a test decides when a buffer or a client goes. It also needs no compiled module. The package has
tests of its own, which get it from binding.py.
"""

import ctypes as c
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from .programs import PATIENCE_S, find_library

Arrays = dict[str, NDArray[Any]]

MAX_RANK = 8
NO_SHARED_MEMORY = 1
NO_PERSIST = 1
REPRODUCIBLE = 2
OPTIONS_HEAD = (("size", c.c_uint32), ("flags", c.c_uint32), ("timeout_us", c.c_uint64))


class CError(c.Structure):
    _fields_ = (("status", c.c_int), ("message", c.c_char * 1020))


class CPort(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("dtype", c.c_int),
        ("rank", c.c_int32),
        ("shape", c.c_int64 * MAX_RANK),
    )


class CTensor(c.Structure):
    _fields_ = (
        *CPort._fields_,
        ("data", c.c_void_p),
        ("bytes", c.c_size_t),
        ("device", c.c_uint64),
        ("device_offset", c.c_uint64),
    )


class CConnectOptions(c.Structure):
    _fields_ = (*OPTIONS_HEAD, ("token", c.c_char_p))


class CCallOptions(c.Structure):
    _fields_ = (
        *OPTIONS_HEAD,
        ("version", c.c_void_p),
        ("priority", c.c_int32),
        ("reserved", c.c_uint32),
        ("state", c.c_void_p),
        ("seed", c.POINTER(c.c_uint64)),
    )


class CModelOptions(c.Structure):
    _fields_ = (*OPTIONS_HEAD[:2], ("version", c.c_uint64))


class CLoadOptions(c.Structure):
    _fields_ = (
        *OPTIONS_HEAD,
        ("precision", c.c_char_p),
        ("max_batch", c.c_uint64),
        ("batch_delay_us", c.c_uint64),
        ("priority", c.c_int32),
        ("keep_versions", c.c_uint32),
        ("warm_up", c.c_char_p),
        ("result_cache", c.c_uint64),
    )


@functools.cache
def library() -> c.CDLL:
    pointer, size, status = c.c_void_p, c.c_size_t, c.c_int
    call = [pointer, pointer, size, pointer, size, pointer]
    prototypes: dict[str, tuple[Any, list[Any]]] = {
        "status_name": (c.c_char_p, [status]),
        "free": (None, [pointer]),
        "connect": (status, [pointer] * 4),
        "close": (None, [pointer]),
        "report": (status, [pointer] * 4),
        "model_open": (status, [pointer] * 5),
        "model_input": (c.POINTER(CPort), [pointer, size]),
        "model_output": (c.POINTER(CPort), [pointer, size]),
        "load": (status, [pointer, pointer, pointer, size, pointer, pointer, pointer]),
        "load_file": (status, [pointer] * 6),
        "push_weights": (status, [pointer, pointer, pointer, size, pointer, pointer, pointer]),
        "unload": (status, [pointer, pointer, c.c_uint64, pointer]),
        "infer": (status, [*call, pointer]),
        "queue_open": (status, [pointer] * 3),
        "queue_close": (None, [pointer]),
        "queue_fd": (c.c_int, [pointer]),
        "submit": (status, [pointer, *call, pointer, pointer]),
        "collect": (status, [pointer, c.c_uint64, pointer, pointer]),
        "buffer_alloc": (status, [pointer, size, pointer, pointer]),
    }
    loaded = c.CDLL(str(find_library()))
    for name, (result, arguments) in prototypes.items():
        function = getattr(loaded, f"gpud_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


class GpudError(Exception):
    """`status` is a name such as "not_found"."""

    def __init__(self, err: CError) -> None:
        self.status: str = library().gpud_status_name(err.status).decode()
        self.message: str = err.message.decode(errors="replace")
        super().__init__(f"{self.status}: {self.message}")


def checked(name: str, *arguments: object) -> None:
    err = CError()
    if getattr(library(), name)(*arguments, c.byref(err)) != 0:
        raise GpudError(err)


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # -1 on a dynamic axis.


def read_ports(getter: Any, model: c.c_void_p) -> list[Port]:
    ports: list[Port] = []
    while found := getter(model, len(ports)):
        port = found.contents
        shape = tuple(port.shape[: port.rank]) if port.rank >= 0 else None
        ports.append(Port(port.name.decode(), tensor_dtype_to_np_dtype(port.dtype), shape))
    return ports


def refusal(call: Callable[..., object], *arguments: object) -> GpudError:
    """The error of a call that must fail."""
    try:
        call(*arguments)
    except GpudError as error:
        return error
    raise AssertionError("the call succeeded")


class Call:
    """The tensors of one call, and the arrays that they point into."""

    def __init__(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | Arrays, timeout_s: float
    ) -> None:
        self.arrays = {name: np.asarray(value, order="C") for name, value in inputs.items()}
        self.inputs = (CTensor * len(inputs))()
        for tensor, (name, array) in zip(self.inputs, self.arrays.items(), strict=True):
            tensor.name, tensor.dtype = name.encode(), np_dtype_to_tensor_dtype(array.dtype)
            tensor.rank, tensor.shape[: array.ndim] = array.ndim, array.shape
            tensor.data, tensor.bytes = array.ctypes.data, array.nbytes
        self.given = outputs if isinstance(outputs, dict) else {}
        self.outputs = (CTensor * len(outputs))()
        for tensor, name in zip(self.outputs, outputs, strict=True):
            tensor.name = name.encode()
            if name in self.given:
                tensor.data, tensor.bytes = self.given[name].ctypes.data, self.given[name].nbytes
        self.options = CCallOptions(c.sizeof(CCallOptions), 0, int(timeout_s * 1e6))

    def arguments(self) -> tuple[object, ...]:
        options = c.byref(self.options)
        return self.inputs, len(self.inputs), self.outputs, len(self.outputs), options

    def take_results(self) -> Arrays:
        results = {}
        for tensor in self.outputs:
            name = tensor.name.decode()
            array = np.empty(tensor.shape[: tensor.rank], tensor_dtype_to_np_dtype(tensor.dtype))
            c.memmove(array.ctypes.data, tensor.data, array.nbytes)
            if name not in self.given:
                library().gpud_free(tensor.data)
            results[name] = array
        return results


class Model:
    """Valid until its client is closed."""

    def __init__(self, client: "Client", name: str, version: int = 0) -> None:
        self.handle = c.c_void_p()
        options = c.byref(CModelOptions(c.sizeof(CModelOptions), 0, version))
        checked("gpud_model_open", client.handle, name.encode(), options, c.byref(self.handle))
        self.inputs = read_ports(library().gpud_model_input, self.handle)
        self.outputs = read_ports(library().gpud_model_output, self.handle)

    def infer(
        self,
        inputs: Mapping[str, ArrayLike],
        outputs: Sequence[str] | Arrays | None = None,
        timeout_s: float = 0,
    ) -> Arrays:
        """`outputs` names those wanted (by default all), or maps them to arrays to write into."""
        call = self.make_call(inputs, outputs, timeout_s)
        checked("gpud_infer", self.handle, *call.arguments())
        return call.take_results()

    def infer_with_version(self, inputs: Mapping[str, ArrayLike]) -> tuple[Arrays, int]:
        call, version = self.make_call(inputs, None, 0), c.c_uint64()
        call.options.version = c.addressof(version)
        checked("gpud_infer", self.handle, *call.arguments())
        return call.take_results(), version.value

    def make_call(
        self,
        inputs: Mapping[str, ArrayLike],
        outputs: Sequence[str] | Arrays | None,
        timeout_s: float,
    ) -> Call:
        wanted = [port.name for port in self.outputs] if outputs is None else outputs
        return Call(inputs, wanted, timeout_s)


class Queue:
    """Asynchronous calls, from one thread."""

    def __init__(self, client: "Client") -> None:
        self.handle = c.c_void_p()
        self.calls: dict[int, Call] = {}
        self.tags = itertools.count(1)
        checked("gpud_queue_open", client.handle, c.byref(self.handle))

    def fileno(self) -> int:
        return int(library().gpud_queue_fd(self.handle))

    def submit(
        self, model: Model, inputs: Mapping[str, ArrayLike], timeout_s: float = 0, priority: int = 0
    ) -> int:
        """Returns the call's tag."""
        call = model.make_call(inputs, None, timeout_s)
        call.options.priority = priority
        return self.submit_call(model, call)

    def submit_call(self, model: Model, call: Call) -> int:
        tag = next(self.tags)
        checked("gpud_submit", self.handle, model.handle, *call.arguments(), tag)
        self.calls[tag] = call
        return tag

    def collect(self) -> tuple[int, Arrays | GpudError]:
        """Waits for a call to end, and returns its tag with its outputs or its error."""
        tag, err = c.c_void_p(), CError()
        status = library().gpud_collect(self.handle, PATIENCE_S * 10**6, c.byref(tag), c.byref(err))
        if tag.value is None:
            raise GpudError(err) if status else TimeoutError("no call ended")
        call = self.calls.pop(tag.value)
        return tag.value, GpudError(err) if status else call.take_results()

    def collect_all(self) -> list[Arrays]:
        """The outputs of all calls, in the order of submission. Raises the first error."""
        ended = dict(self.collect() for _ in range(len(self.calls)))
        results = []
        for _, result in sorted(ended.items()):
            if isinstance(result, GpudError):
                raise result
            results.append(result)
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        library().gpud_queue_close(self.handle)


def load_options(persist: bool, settings: dict[str, int | str]) -> CLoadOptions:
    flags = (0 if persist else NO_PERSIST) | REPRODUCIBLE * int(settings.pop("reproducible", 0))
    fields = {key: v.encode() if isinstance(v, str) else v for key, v in settings.items()}
    return CLoadOptions(c.sizeof(CLoadOptions), flags, **fields)


class Client:
    def __init__(
        self,
        server: object,
        shared_memory: bool = True,
        timeout_s: float = PATIENCE_S,
        token: str | None = None,
    ) -> None:
        flags = 0 if shared_memory else NO_SHARED_MEMORY
        options = CConnectOptions(c.sizeof(CConnectOptions), flags, int(timeout_s * 1e6))
        options.token = None if token is None else token.encode()
        self.handle = c.c_void_p()
        checked("gpud_connect", str(server).encode(), c.byref(options), c.byref(self.handle))

    def model(self, name: str, version: int = 0) -> Model:
        return Model(self, name, version)

    def load(
        self,
        name: str,
        source: onnx.ModelProto | bytes | Path | Mapping[str, ArrayLike],
        persist: bool = True,
        **settings: int | str,
    ) -> int:
        """Loads a model or a file, or pushes named weights. Returns the new version."""
        options = load_options(persist, settings)
        version = c.c_uint64()
        head, tail = (self.handle, name.encode()), (c.byref(options), c.byref(version))
        if isinstance(source, Path):
            checked("gpud_load_file", *head, bytes(source), *tail)
        elif isinstance(source, Mapping):
            weights = Call(source, [], 0)
            checked("gpud_push_weights", *head, weights.inputs, len(source), *tail)
        else:
            data = source if isinstance(source, bytes) else source.SerializeToString()
            checked("gpud_load", *head, data, len(data), *tail)
        return version.value

    def snapshot(
        self,
        name: str,
        original: str,
        version: int = 0,
        persist: bool = True,
        **settings: int | str,
    ) -> int:
        made, options = c.c_uint64(), c.byref(load_options(persist, settings))
        names = name.encode(), original.encode()
        checked("gpud_snapshot", self.handle, *names, c.c_uint64(version), options, c.byref(made))
        return made.value

    def unload(self, name: str, version: int = 0) -> None:
        checked("gpud_unload", self.handle, name.encode(), version)

    def queue(self) -> Queue:
        return Queue(self)

    def report(self, topic: str) -> Any:
        text = c.c_char_p()
        checked("gpud_report", self.handle, topic.encode(), c.byref(text))
        report = json.loads(text.value or b"")
        library().gpud_free(text)
        return report

    def buffer(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """An array in a library buffer. It must not be touched after the client is closed."""
        size, memory = int(np.prod(shape)) * np.dtype(dtype).itemsize, c.c_void_p()
        checked("gpud_buffer_alloc", self.handle, size, c.byref(memory))
        raw = np.ctypeslib.as_array(c.cast(memory, c.POINTER(c.c_uint8)), (size,))
        return raw.view(dtype).reshape(shape)

    def close(self) -> None:
        library().gpud_close(self.handle)
        self.handle = c.c_void_p()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
