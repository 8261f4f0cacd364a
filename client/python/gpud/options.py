"""Options, from Python's forms to the library's."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias, TypedDict

from . import _native
from .errors import InvalidError

Priority: TypeAlias = Literal["low", "normal", "high"]

_PRIORITIES = {"low": -1, "normal": 0, "high": 1}
_LONGEST_US = 2**62


class Settings(TypedDict, total=False):
    """The keywords of a load or a push. Times are in seconds."""

    persist: bool
    timeout: float
    precision: Literal["fp32", "tf32", "fp16", "bf16"]
    max_batch: int
    batch_delay: float
    priority: Priority
    keep_versions: int
    warm_up: str
    result_cache: int  # Bytes.
    reproducible: bool


def microseconds(seconds: float | None) -> int:
    """0, which is the library's default, for None."""
    if seconds is None:
        return 0
    if not seconds >= 0:
        raise InvalidError(f"expected a time in seconds, got {seconds}")
    return max(1, math.ceil(min(seconds * 1e6, _LONGEST_US)))


def priority_number(priority: Priority) -> int:
    if priority not in _PRIORITIES:
        raise InvalidError(f"expected the priority 'low', 'normal' or 'high', got {priority!r}")
    return _PRIORITIES[priority]


def positive(name: str, number: int | None, bits: int = 64) -> int:
    """0, which is the library's default, for None."""
    if number is not None and not 0 < number < 2**bits:
        raise InvalidError(f"expected {name} to be from 1 to {2**bits - 1}, got {number}")
    return int(number or 0)


def pack_settings(settings: Settings) -> _native.Settings:
    known = Settings.__annotations__
    for name in settings.keys() - known:
        raise TypeError(f"no setting is named {name!r}; they are {', '.join(known)}")
    return (
        settings.get("persist", True),
        microseconds(settings.get("timeout")),
        settings.get("precision"),
        positive("max_batch", settings.get("max_batch")),
        microseconds(settings.get("batch_delay") or None),
        priority_number(settings.get("priority", "normal")),
        positive("keep_versions", settings.get("keep_versions"), bits=32),
        settings.get("warm_up"),
        positive("result_cache", settings.get("result_cache") or None),
        settings.get("reproducible", False),
    )
