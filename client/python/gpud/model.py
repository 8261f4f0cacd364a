"""A model, and the calls of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from .arrays import DTYPES, NAMES, convert, from_memory
from .errors import InvalidError
from .memory import DeviceTensor
from .options import Priority, microseconds, priority_number

if TYPE_CHECKING:
    from .client import Client

Wanted: TypeAlias = Sequence[str] | Mapping[str, Any] | None


class Port(NamedTuple):
    """An input or output as the model declares it. None stands for what may vary."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


class Outputs(dict[str, Any]):
    """A call's outputs by name. `version` is the version of the model that made them."""

    __slots__ = ("version",)
    version: int


def _port(name: str, code: int, shape: tuple[int, ...] | None) -> Port:
    return Port(name, NAMES[code], shape and tuple(None if size < 0 else size for size in shape))


class Model:
    """From `Client.model()`. Any number of threads and tasks may call it at once."""

    def __init__(self, client: Client, name: str, version: int) -> None:
        self._opened, inputs, outputs = _native.model_open(client._handle(), name, version)
        self._client = client
        self._input_codes = [code for _, code, _ in inputs]
        self._input_dtypes = [DTYPES.get(code) for code in self._input_codes]
        self._output_codes = {name: code for name, code, _ in outputs}
        self._all_outputs = (None,) * len(outputs)
        self.name = name
        self.inputs = tuple(_port(*port) for port in inputs)
        self.outputs = tuple(_port(*port) for port in outputs)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Returns the output as an array, or a tuple of them if there are several."""
        tensors = self._gather(inputs, named)
        results = _native.infer(self._handle(), tensors, self._all_outputs, 0, 0)[0]
        if len(results) == 1:
            return from_memory(*results[0])
        return tuple([from_memory(*result) for result in results])

    async def call_async(self, /, *inputs: Any, **named: Any) -> Any:
        """Calls the model without blocking the loop. Leave the inputs unchanged until it ends."""
        request = (self._handle(), self._gather(inputs, named), self._all_outputs, 0, 0)
        results, _ = await self._client._queue().call(request)
        arrays = tuple(from_memory(*result) for result in results)
        return arrays[0] if len(arrays) == 1 else arrays

    def infer(
        self,
        inputs: Mapping[str, Any],
        outputs: Wanted = None,
        *,
        timeout: float | None = None,
        priority: Priority = "normal",
    ) -> Outputs:
        """A call with everything by name.

        `outputs` names the ones to return. As a mapping, it also gives each a place: an array, a
        device tensor, or None for a new array.
        """
        places = self._places(outputs)
        request = self._request(inputs, places, timeout, priority)
        return _deliver(places, _native.infer(*request))

    async def infer_async(
        self,
        inputs: Mapping[str, Any],
        outputs: Wanted = None,
        *,
        timeout: float | None = None,
        priority: Priority = "normal",
    ) -> Outputs:
        """`infer()` without blocking the loop. Cancelling the task cancels the call."""
        places = self._places(outputs)
        request = self._request(inputs, places, timeout, priority)
        return _deliver(places, await self._client._queue().call(request))

    def close(self) -> None:
        self._opened = None

    def __repr__(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            return ", ".join(f"{port.name}: {port.dtype} {port.shape}" for port in ports)

        return f"<gpud.Model {self.name}({listed(self.inputs)}) -> {listed(self.outputs)}>"

    def _handle(self) -> _native.Handle:
        if (opened := self._opened) is None:
            raise InvalidError(f"model '{self.name}' or its client is closed")
        return opened

    def _gather(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> _native.Tensors:
        if named or len(inputs) != len(self.inputs):
            inputs = self._arrange(inputs, named)
        for value, dtype in zip(inputs, self._input_dtypes):  # noqa: B905 (strict takes 0.2 us)
            if not (
                type(value) is np.ndarray and value.dtype is dtype and value.flags.c_contiguous
            ):
                return tuple([self._adapt(index, value) for index, value in enumerate(inputs)])
        return inputs

    def _arrange(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = [port.name for port in self.inputs[len(inputs) :]]
        if len(inputs) > len(self.inputs) or named.keys() != set(rest):
            expected = [port.name for port in self.inputs]
            got = f"{len(inputs)} by position and {list(named)} by name"
            raise InvalidError(f"model '{self.name}': expected the inputs {expected}, got {got}")
        return (*inputs, *[named[name] for name in rest])

    def _adapt(self, index: int, value: Any) -> object:
        if isinstance(value, DeviceTensor):
            return (None, value._code, value._place(output=False))
        title = f"model '{self.name}': input '{self.inputs[index].name}'"
        return convert(value, self._input_codes[index], title)

    def _places(self, outputs: Wanted) -> Mapping[str, Any]:
        if isinstance(outputs, Mapping):
            return outputs
        if isinstance(outputs, str):
            return {outputs: None}
        return dict.fromkeys(self._output_codes if outputs is None else outputs)

    def _describe_output(self, name: str, place: Any) -> object:
        code = self._output_codes.get(name)
        if place is None or code is None:
            return (name, 0, None)
        is_place = isinstance(place, (np.ndarray, DeviceTensor))
        if not (is_place and code in DTYPES and place.dtype == DTYPES[code]):
            raise InvalidError(
                f"model '{self.name}': output '{name}' needs an array or a device tensor of "
                f"{NAMES[code]}, got {getattr(place, 'dtype', type(place).__name__)}"
            )
        return (name, 0, place._place(output=True) if isinstance(place, DeviceTensor) else place)

    def _request(
        self,
        inputs: Mapping[str, Any],
        places: Mapping[str, Any],
        timeout: float | None,
        priority: Priority,
    ) -> _native.Request:
        if not isinstance(inputs, Mapping):
            raise TypeError(f"expected inputs by name, got {type(inputs).__name__}")
        return (
            self._handle(),
            self._gather((), inputs),
            tuple([self._describe_output(name, place) for name, place in places.items()]),
            microseconds(timeout),
            priority_number(priority),
        )


def _deliver(places: Mapping[str, Any], answer: _native.Answer) -> Outputs:
    outputs = Outputs()
    results, outputs.version = answer
    for (name, place), (code, shape, memory) in zip(places.items(), results, strict=True):
        if isinstance(place, DeviceTensor):
            place.shape = shape
            outputs[name] = place
        else:
            outputs[name] = from_memory(code, shape, memory if place is None else place)
    return outputs
