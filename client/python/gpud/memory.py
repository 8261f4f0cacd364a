"""Buffers, which the GPU reaches where they lie, and tensors that stay on the device."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from .arrays import Array, code_of, convert
from .errors import InvalidError, LostError


def _measure(shape: int | Sequence[int], dtype: np.dtype[Any]) -> tuple[tuple[int, ...], int]:
    """The shape as a tuple, and its bytes."""
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    size = math.prod(sizes) * dtype.itemsize
    if min(sizes, default=0) < 0 or size > sys.maxsize:
        raise InvalidError(f"no tensor can have the shape {sizes}")
    return sizes, size


class Buffer:
    """Zeroed memory that calls use without a copy. A `with` block gives its array.

    The memory goes at `close()` or, if an array still views it then, with the last such array.
    """

    def __init__(self, client: _native.Handle, shape: int | Sequence[int], dtype: DTypeLike):
        dtype = np.dtype(dtype)
        code_of(dtype)
        sizes, size = _measure(shape, dtype)
        memory = _native.buffer_alloc(client, max(size, 1))
        self._array: Array | None = np.ndarray(sizes, dtype, memory)

    @property
    def array(self) -> Array:
        if self._array is None:
            raise InvalidError("the buffer is closed")
        return self._array

    def close(self) -> None:
        self._array = None

    def __enter__(self) -> Array:
        return self.array

    def __exit__(self, *_: object) -> None:
        self.close()


class DeviceTensor:
    """Memory that stays on the device between calls, as an input or as the place of an output.

    It is freed by `close()`, at the end of a `with` block, or with its client.
    """

    def __init__(
        self,
        client: _native.Handle,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        wait: bool,
        timeout_us: int,
    ) -> None:
        self.dtype = np.dtype(dtype)
        self._code = code_of(self.dtype)
        self.shape, self._room = _measure(shape, self.dtype)
        self._number = _native.device_alloc(client, max(self._room, 1), wait, timeout_us)
        self._client = [client]  # Emptied by whichever thread closes it first.

    def _owner(self) -> _native.Handle:
        for client in self._client:
            return client
        raise InvalidError("the device tensor is closed")

    def _place(self, output: bool) -> tuple[int, int, tuple[int, ...]]:
        self._owner()
        size = self._room if output else math.prod(self.shape) * self.dtype.itemsize
        return self._number, size, self.shape

    def upload(self, values: Any) -> None:
        """Copies in an array of this tensor's shape."""
        array = convert(values, self._code, "the device tensor")
        if array.shape != self.shape:
            raise InvalidError(f"the device tensor has the shape {self.shape}, not {array.shape}")
        _native.device_upload(self._owner(), self._number, array)

    def numpy(self) -> Array:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        _native.device_download(self._owner(), self._number, array)
        return array

    def close(self) -> None:
        # It is closed already, is the parent process's, or went with its daemon.
        with contextlib.suppress(IndexError, InvalidError, LostError):
            _native.device_free(self._client.pop(), self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpud.DeviceTensor {self.dtype} {self.shape}>"
