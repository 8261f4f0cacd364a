"""Recurrent state that stays on the daemon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn, Self

from . import _native
from .arrays import Array, from_memory
from .errors import InvalidError
from .model import Model
from .options import microseconds, positive


class State(Model):
    """From `Model.state()`. Call it as the model, without the inputs and outputs that it carries.

    It serves one call at a time, and only a call that succeeds changes it.
    """

    def __init__(
        self, model: Model, carried: Mapping[str, str], rows: int, wait: bool, timeout: float | None
    ) -> None:
        self._origin, self._carried, self._rows = model, dict(carried), positive("rows", rows)
        pairs = tuple(self._carried.items())
        opened = _native.state_open(model._handle(), pairs, rows, wait, microseconds(timeout))
        vars(self).update(vars(model))
        self._state: _native.Handle | None = opened
        self._direct = self._structure = None
        kept = [i for i, port in enumerate(model.inputs) if port.name not in carried.values()]
        self.inputs = tuple(model.inputs[i] for i in kept)
        self.outputs = tuple(port for port in model.outputs if port.name not in carried)
        self._input_names = [port.name for port in self.inputs]
        self._input_codes = [model._input_codes[i] for i in kept]
        self._input_dtypes = [model._input_dtypes[i] for i in kept]
        self._output_codes = {port.name: model._output_codes[port.name] for port in self.outputs}
        self._all_outputs = (None,) * len(self.outputs)

    def reset(self) -> None:
        """Sets the values to zeros, which also makes a state that was lost usable again."""
        _native.state_copy(self._state_handle())

    def read(self) -> dict[str, Array]:
        """The values, by the names of the inputs that they feed."""
        handle = self._state_handle()
        return {n: from_memory(*_native.state_read(handle, n)) for n in self._carried.values()}

    def copy(self) -> State:
        """A new state with the same values, for a branch of a search."""
        made = self._origin.state(self._carried, self._rows)
        _native.state_copy(made._state_handle(), self._state_handle())
        return made

    def close(self) -> None:
        self._state = None
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a state cannot be pickled, since it belongs to its connection")

    def _open(self) -> None:
        """For a newer version's strings. The state keeps its own, shorter lists of ports."""
        self._opened = self._client.model(self.name, self._version or None)._handle()

    def _state_handle(self) -> _native.Handle:
        if (handle := self._state) is None:
            raise InvalidError(f"the state of model '{self.name}' or its client is closed")
        return handle

    def _adapt_all(self, inputs: tuple[Any, ...]) -> tuple[_native.Tensors, bool]:
        """An array's place no longer gives its type, so each says its own."""
        tensors, is_single = super()._adapt_all(inputs)
        pairs = zip(tensors, self._input_codes, strict=True)
        return tuple(t if type(t) is tuple else (None, code, t) for t, code in pairs), is_single
