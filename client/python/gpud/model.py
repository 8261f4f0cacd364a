"""A model, and the calls of it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from .arrays import BFLOAT16, DTYPES, NAMES, STRING, Array, convert, from_memory
from .errors import InvalidError, UnsupportedError
from .memory import DeviceTensor
from .options import Priority, microseconds, priority_number
from .rows import with_row_axis, without_row_axis
from .structure import Structure

if TYPE_CHECKING:
    from .client import Client
    from .state import State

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
    sizes = None if shape is None else tuple(None if size < 0 else size for size in shape)
    return Port(sys.intern(name), NAMES[code], sizes)


class Model:
    """From `Client.model()`. Any number of threads and tasks may call it at once.

    It pickles. The copy opens the model again when it is first called.
    """

    def __init__(self, client: Client, name: str, version: int) -> None:
        self._client = client
        self._version = version
        self._is_closed = False
        self._opened: _native.Handle | None = None
        self._direct: _native.Handle | None = None
        self.name = name
        self._open()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Returns the output as an array, or a tuple of them if there are several.

        A pushed module takes and gives dictionaries and tuples as the module does.
        """
        if named or self._nests_inputs:
            inputs = self._arrange(inputs, named)
        answer = _native.direct_call(self._direct, inputs)
        if answer is None:
            handle = self._handle()
            tensors, is_single = self._adapt_all(inputs)
            results, _ = _native.infer(
                handle, tensors, self._all_outputs, 0, 0, self._state_handle(), None
            )
            return self._shape_answer(results, is_single)
        if self._structure:
            return self._structure.results(answer if type(answer) is tuple else (answer,))
        return answer

    async def call_async(self, /, *inputs: Any, **named: Any) -> Any:
        """Calls the model without blocking the loop. Leave the inputs unchanged until it ends."""
        tensors, is_single = self._adapt_all(self._arrange(inputs, named))
        request = (self._handle(), tensors, self._all_outputs, 0, 0, self._state_handle(), None)
        results, _ = await self._client._queue().call(request)
        return self._shape_answer(results, is_single)

    def infer(
        self,
        inputs: Mapping[str, Any],
        outputs: Wanted = None,
        *,
        timeout: float | None = None,
        priority: Priority = "normal",
        seed: int | None = None,
    ) -> Outputs:
        """A call with everything by name.

        `outputs` names the ones to return. As a mapping, it also gives each a place: an array, a
        device tensor, or None for a new array. With a `seed`, random draws depend only on it and
        on the row.
        """
        timeout_us = 0 if timeout is None else microseconds(timeout)
        rank = 0 if priority == "normal" else priority_number(priority)
        answer: Outputs | None = _native.direct_infer(
            self._direct if seed is None else None, inputs, outputs, timeout_us, rank
        )
        if answer is not None:
            return answer
        places = self._places(outputs)
        request, is_single = self._request(inputs, places, timeout, priority, seed)
        return self._deliver(places, _native.infer(*request), is_single)

    async def infer_async(
        self,
        inputs: Mapping[str, Any],
        outputs: Wanted = None,
        *,
        timeout: float | None = None,
        priority: Priority = "normal",
        seed: int | None = None,
    ) -> Outputs:
        """`infer()` without blocking the loop. Cancelling the task cancels the call."""
        places = self._places(outputs)
        request, is_single = self._request(inputs, places, timeout, priority, seed)
        return self._deliver(places, await self._client._queue().call(request), is_single)

    def state(
        self,
        carried: Mapping[str, str],
        rows: int = 1,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> State:
        """Zeros on the daemon. `carried` maps outputs to the inputs that they feed next time."""
        from .state import State

        state = State(self, carried, rows, wait, timeout)
        self._client._adopt(state)
        return state

    def close(self) -> None:
        self._is_closed = True
        self._opened = self._direct = None

    def __repr__(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            return ", ".join(f"{port.name}: {port.dtype} {port.shape}" for port in ports)

        return f"<gpud.Model {self.name}({listed(self.inputs)}) -> {listed(self.outputs)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None, "_direct": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        self._client._adopt(self)

    def _open(self) -> None:
        opened, inputs, outputs, text = _native.model_open(
            self._client._handle(), self.name, self._version
        )
        ports = tuple(_port(*port) for port in inputs), tuple(_port(*port) for port in outputs)
        if hasattr(self, "inputs") and _types(*ports) != _types(self.inputs, self.outputs):
            raise InvalidError(
                f"model '{self.name}' has other inputs or outputs than when it was opened; "
                "open it again"
            )
        try:
            self._structure = Structure.parse(text, len(inputs), len(outputs)) if text else None
        except InvalidError as error:
            raise InvalidError(f"model '{self.name}': {error}") from None
        layouts = self._structure.inputs.values() if self._structure else ()
        self._nests_inputs = list(layouts) != list(range(len(layouts)))
        self.inputs: tuple[Port, ...] = ports[0]
        self.outputs: tuple[Port, ...] = ports[1]
        self._input_names = [port.name for port in self.inputs]
        self._input_codes = [code for _, code, _ in inputs]
        self._input_dtypes = [DTYPES.get(code) for code in self._input_codes]
        self._output_codes = {name: code for name, code, _ in outputs}
        self._output_shapes = {port.name: port.shape for port in self.outputs}
        self._all_outputs = (None,) * len(outputs)
        self._direct = self._open_direct(opened, [code for _, code, _ in inputs + outputs])
        self._opened = opened

    def _open_direct(self, opened: _native.Handle, codes: list[int]) -> _native.Handle | None:
        if BFLOAT16 in codes or STRING in codes:
            return None
        ports = self.inputs + self.outputs
        typed = tuple((port.name, DTYPES[code]) for port, code in zip(ports, codes, strict=True))
        has_rows_first = all(port.shape and port.shape[0] is None for port in ports)
        return _native.direct_open(opened, typed, np.ndarray, Outputs, has_rows_first)

    def _handle(self) -> _native.Handle:
        if self._opened is None and not self._is_closed:
            self._open()
        if (opened := self._opened) is None:
            raise InvalidError(f"model '{self.name}' or its client is closed")
        return opened

    def _state_handle(self) -> _native.Handle | None:
        return None

    def _arrange(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """One value for each of the model's inputs. A nested model takes those flat as well."""
        structure, expected = self._structure, self._input_names
        if structure and (arguments := _in_order(list(structure.inputs), inputs, named)):
            try:
                return structure.flatten(arguments, len(expected))
            except InvalidError as error:
                raise InvalidError(f"model '{self.name}': {error}") from None
        if (flat := _in_order(expected, inputs, named)) is not None:
            return flat
        expected = list(structure.inputs) if structure else expected
        got = f"{len(inputs)} by position and {list(named)} by name"
        raise InvalidError(f"model '{self.name}': expected the inputs {expected}, got {got}")

    def _adapt_all(self, inputs: tuple[Any, ...]) -> tuple[_native.Tensors, bool]:
        """The library's form of the inputs, and whether they were a single observation."""
        if len(inputs) != len(self.inputs):
            inputs = self._arrange(inputs, {})
        tensors: list[object] = []
        is_single = False
        for index, value in enumerate(inputs):
            if isinstance(value, DeviceTensor):
                tensors.append((None, value._code, value._place(output=False)))
                continue
            port, dtype = self.inputs[index], self._input_dtypes[index]
            if not (
                type(value) is np.ndarray and value.dtype is dtype and value.flags.c_contiguous
            ):
                title = f"model '{self.name}': input '{port.name}'"
                value = convert(value, self._input_codes[index], title)
            tensors.append(with_row_axis(value, port.shape))
            # A scalar beside a batch, such as a temperature, does not make that one observation.
            is_single |= tensors[-1] is not value and (port.shape != (1,) or len(inputs) == 1)
        return tuple(tensors), is_single

    def _array(self, name: str, result: _native.Result, is_single: bool) -> Array:
        code, shape, memory = result
        if is_single:
            shape = without_row_axis(shape, self._output_shapes[name])
        array = from_memory(code, shape, memory)
        return self._strings(name, array) if self._output_codes[name] == STRING else array

    def _strings(self, name: str, codes: Array) -> Array:
        distinct, places = np.unique(codes.ravel(), return_inverse=True)
        for is_fresh in (False, True):
            if is_fresh:
                self._open()  # A newer version may have other strings.
            found = [_native.model_string(self._handle(), code) for code in distinct.tolist()]
            texts = [text.decode(errors="replace") for text in found if text is not None]
            if len(texts) == len(found):
                return np.array(texts, object)[places].reshape(codes.shape)
        raise UnsupportedError(
            f"model '{self.name}': output '{name}' has a string that the model does not hold"
        )

    def _shape_answer(self, results: list[_native.Result], is_single: bool) -> Any:
        pairs = zip(self._output_codes, results, strict=True)
        arrays = tuple([self._array(name, result, is_single) for name, result in pairs])
        if self._structure:
            return self._structure.results(arrays)
        return arrays[0] if len(arrays) == 1 else arrays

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
        seed: int | None,
    ) -> tuple[_native.Request, bool]:
        if not isinstance(inputs, Mapping):
            raise TypeError(f"expected inputs by name, got {type(inputs).__name__}")
        handle = self._handle()
        tensors, is_single = self._adapt_all(self._arrange((), inputs))
        wanted = tuple([self._describe_output(name, place) for name, place in places.items()])
        request = (
            handle,
            tensors,
            wanted,
            microseconds(timeout),
            priority_number(priority),
            self._state_handle(),
            seed,
        )
        return request, is_single

    def _deliver(
        self, places: Mapping[str, Any], answer: _native.Answer, is_single: bool
    ) -> Outputs:
        outputs = Outputs()
        results, outputs.version = answer
        for (name, place), (code, shape, memory) in zip(places.items(), results, strict=True):
            if isinstance(place, DeviceTensor):
                place.shape = shape
                outputs[name] = place
            else:
                result = (code, shape, memory if place is None else place)
                outputs[name] = self._array(name, result, is_single)
        return outputs


def _types(*sides: tuple[Port, ...]) -> list[list[tuple[str, str]]]:
    return [[(port.name, port.dtype) for port in ports] for ports in sides]


def _in_order(
    names: list[str], inputs: tuple[Any, ...], named: Mapping[str, Any]
) -> tuple[Any, ...] | None:
    """A value for each name, or None if the call has other arguments."""
    if not named:
        return inputs if len(inputs) == len(names) else None
    rest = names[len(inputs) :]
    return (*inputs, *[named[name] for name in rest]) if named.keys() == set(rest) else None
