"""Device tensors, and calls that use them."""

import ctypes as c
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx.helper import np_dtype_to_tensor_dtype

from .library import OPTIONS_HEAD, Arrays, Call, Client, Model, checked

NO_WAIT = 1


class CDeviceOptions(c.Structure):
    _fields_ = OPTIONS_HEAD


def options(timeout_s: float, flags: int = 0) -> Any:
    return c.byref(CDeviceOptions(c.sizeof(CDeviceOptions), flags, int(timeout_s * 1e6)))


@dataclass(frozen=True)
class View:
    """A typed part of a device tensor."""

    handle: int
    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class DeviceTensor:
    """Leaving a `with` block frees it."""

    def __init__(self, client: Client, size: int, timeout_s: float = 0, wait: bool = True) -> None:
        self.client, self.size, made = client, size, c.c_uint64()
        chosen = options(timeout_s, 0 if wait else NO_WAIT)
        checked("gpud_device_alloc", client.handle, c.c_size_t(size), chosen, c.byref(made))
        self.handle = made.value

    def copy(self, function: str, array: NDArray[Any], offset: int) -> None:
        place = c.c_uint64(self.handle), c.c_size_t(offset)
        data = c.c_void_p(array.ctypes.data), c.c_size_t(array.nbytes)
        checked(function, self.client.handle, *place, *data, None)

    def upload(self, array: NDArray[Any], offset: int = 0) -> View:
        self.copy("gpud_device_upload", np.asarray(array, order="C"), offset)
        return View(self.handle, array.shape, array.dtype, offset)

    def download(self, view: View | None = None) -> NDArray[Any]:
        """By default, all of its bytes."""
        view = view or View(self.handle, (self.size,), np.uint8)
        array = np.empty(view.shape, view.dtype)
        self.copy("gpud_device_download", array, view.offset)
        return array

    def view(self, shape: tuple[int, ...], offset: int = 0) -> View:
        return View(self.handle, shape, np.float32, offset)

    def free(self) -> None:
        checked("gpud_device_free", self.client.handle, c.c_uint64(self.handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


class DeviceCall:
    """A call whose inputs and outputs are arrays or views. It may be run many times."""

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, NDArray[Any] | View],
        outputs: Mapping[str, NDArray[Any] | View],
        timeout_s: float = 0,
    ) -> None:
        def on_host(tensors: Mapping[str, NDArray[Any] | View]) -> Arrays:
            return {name: np.empty(0) if isinstance(t, View) else t for name, t in tensors.items()}

        self.model, self.call = model, Call(on_host(inputs), on_host(outputs), timeout_s)
        described = [*self.call.inputs, *self.call.outputs]
        for tensor, view in zip(described, [*inputs.values(), *outputs.values()], strict=True):
            if isinstance(view, View):
                tensor.dtype = np_dtype_to_tensor_dtype(np.dtype(view.dtype))
                tensor.rank, tensor.shape[: len(view.shape)] = len(view.shape), view.shape
                tensor.data, tensor.bytes = None, view.nbytes
                tensor.device, tensor.device_offset = view.handle, view.offset

    def run(self) -> list[tuple[int, ...]]:
        """Returns the shapes of the outputs."""
        checked("gpud_infer", self.model.handle, *self.call.arguments())
        return [tuple(tensor.shape[: tensor.rank]) for tensor in self.call.outputs]
