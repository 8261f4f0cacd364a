"""Element types, and the conversion of what callers give to the arrays that the library takes."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from .errors import InvalidError

Array: TypeAlias = NDArray[Any]

# NumPy lacks bfloat16, so callers give and get float32, and the library gets the bits.
BFLOAT16 = 16

# Callers give and get str, and the library gets int64 codes.
STRING = 8

# By ONNX's numbers.
NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    STRING: "string",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    BFLOAT16: "bfloat16",
}
DTYPES = {code: np.dtype(name) for code, name in NAMES.items() if code not in (BFLOAT16, STRING)}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def code_of(dtype: np.dtype[Any]) -> int:
    if dtype not in _CODES:
        raise InvalidError(f"expected floats, integers or bool, got {dtype}")
    return _CODES[dtype]


def as_array(value: Any) -> Array:
    """Takes PyTorch's CPU tensors too, and copies only what it must."""
    if hasattr(value, "detach"):
        value = value.detach()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    return np.asarray(value, order="C")


def convert(value: Any, code: int, title: str) -> Array:
    """May round a float, but fails rather than overflow or drop a fraction."""
    if code == STRING:
        return _string_codes(np.asarray(value, object), title)
    if code == BFLOAT16:
        floats = convert(value, _CODES[np.dtype(np.float32)], title)
        bits = _round_to_bfloat16(floats)
        _refuse_loss((bits & 0x7FFF == 0x7F80) & np.isfinite(floats), floats, "bfloat16", title)
        return bits
    given, dtype = as_array(value), DTYPES[code]
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise InvalidError(f"{title}: expected {dtype}, got {given.dtype}")
    with np.errstate(all="ignore"):
        result = given.astype(dtype)
    lost = np.isinf(result) & np.isfinite(given) if dtype.kind == "f" else result != given
    _refuse_loss(lost, given, NAMES[code], title)
    return result


def _string_codes(given: Array, title: str) -> Array:
    for index, text in enumerate(given.flat):
        if not isinstance(text, str | bytes):
            raise InvalidError(f"{title}: expected strings, and element {index} is {text!r}")
    codes = np.fromiter(map(_native.string_code, given.flat), np.int64, given.size)
    return codes.reshape(given.shape)


def _refuse_loss(lost: Array, given: Array, expected: str, title: str) -> None:
    if lost.any():
        index = int(lost.argmax())
        raise InvalidError(
            f"{title}: expected {expected}, got {given.dtype}, and element {index} is "
            f"{given.flat[index]}, which does not convert exactly"
        )


def _round_to_bfloat16(floats: Array) -> Array:
    bits = floats.view(np.uint32).astype(np.uint64)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(floats), 0x7FC0, nearest_even).astype(np.uint16)


def from_memory(code: int, shape: tuple[int, ...], memory: Any) -> Array:
    if code != BFLOAT16:
        return np.ndarray(shape, DTYPES[code], memory)
    bits: Array = np.ndarray(shape, np.uint16, memory).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)
