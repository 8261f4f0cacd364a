"""States and seeds."""

import ctypes as c
from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from .device import NO_WAIT, options
from .library import Arrays, Call, Model, checked, library


class State:
    """`carried` maps each output to the input that it feeds. Leaving a `with` block closes it."""

    def __init__(
        self, model: Model, carried: Mapping[str, str], rows: int = 1, wait: bool = True
    ) -> None:
        self.model, self.carried, self.handle = model, carried, c.c_void_p()
        names = c.c_char_p * len(carried)
        outputs = names(*(name.encode() for name in carried))
        inputs = names(*(name.encode() for name in carried.values()))
        sizes = c.c_size_t(len(carried)), c.c_size_t(rows)
        rest = options(0, 0 if wait else NO_WAIT), c.byref(self.handle)
        checked("gpud_state_open", model.handle, outputs, inputs, *sizes, *rest)

    def make_call(self, inputs: Mapping[str, ArrayLike], timeout_s: float = 0) -> Call:
        wanted = [port.name for port in self.model.outputs if port.name not in self.carried]
        call = Call(inputs, wanted, timeout_s)
        call.options.state = self.handle
        return call

    def step(self, inputs: Mapping[str, ArrayLike], timeout_s: float = 0) -> Arrays:
        call = self.make_call(inputs, timeout_s)
        checked("gpud_infer", self.model.handle, *call.arguments())
        return call.take_results()

    def read(self, name: str) -> NDArray[Any]:
        call = Call({}, [name], 0)
        checked("gpud_state_read", self.handle, call.outputs)
        return call.take_results()[name]

    def reset(self) -> None:
        checked("gpud_state_reset", self.handle)

    def copy_from(self, other: "State") -> None:
        checked("gpud_state_copy", self.handle, other.handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        library().gpud_state_close(self.handle)


def seeded_call(model: Model, inputs: Mapping[str, ArrayLike], seed: int) -> Call:
    call = model.make_call(inputs, None, 0)
    call.options.seed = c.pointer(c.c_uint64(seed))
    return call


def infer_seeded(model: Model, inputs: Mapping[str, ArrayLike], seed: int) -> Arrays:
    call = seeded_call(model, inputs, seed)
    checked("gpud_infer", model.handle, *call.arguments())
    return call.take_results()
