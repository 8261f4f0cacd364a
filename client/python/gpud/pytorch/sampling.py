"""Modules that sample: exporting them, and making both them and their graphs repeatable.

To compare a module with its graph, every random draw on both sides is pinned to the same value.
The graph that is served keeps its random operators.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import UnsupportedError
from .draws import DRAWS
from .example import Example
from .graphs import graphs_in

# Neither is 0 or the middle of its range, at which a wrong scale would not show.
UNIFORM, NORMAL = 0.37, 0.61


class Substitutes(torch.overrides.TorchFunctionMode):
    """Runs other functions in place of some of PyTorch's."""

    def __init__(self, table: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
        super().__init__()
        self._table = table

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._table.get(function, function)(*args, **(kwargs or {}))


class _Passed:
    """The result of a check. PyTorch tests its truth or, in newer releases, asserts its cpu()."""

    def cpu(self) -> Any:
        return torch.tensor(True)


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """torch.distributions checks its arguments' values in Python, which no graph can do."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        # This is for a distribution that is made with validate_args=True.
        with Substitutes({torch._is_all_true: lambda _: _Passed()}):
            yield
    finally:
        distribution.set_default_validate_args(before)


def _most_likely(chances: Any, num_samples: int, replacement: bool = False) -> Any:
    if num_samples > 1 and not replacement:
        raise UnsupportedError(
            "ONNX cannot sample without replacement; take the topk() of logits plus Gumbel noise"
        )
    return chances.argmax(-1, keepdim=True)


def _integer(given: dict[str, Any]) -> int:
    low = given.get("low", 0)
    return int(low + UNIFORM * (given["high"] - low))


# What each of PyTorch's operators gives for the pinned draws, from its arguments by name.
_PINNED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "rand": lambda _: UNIFORM,
    "randn": lambda _: NORMAL,
    "randint": _integer,
    "uniform": lambda a: a.get("from", 0) + UNIFORM * (a.get("to", 1) - a.get("from", 0)),
    "normal": lambda a: a.get("mean", 0) + NORMAL * a.get("std", 1),
    "bernoulli": lambda a: a.get("p", a["self"]) > UNIFORM,
    "exponential": lambda a: -math.log(UNIFORM) / a.get("lambd", 1),
    "multinomial": lambda a: _most_likely(a["self"], a["num_samples"], a.get("replacement", False)),
}


class _PinnedDraws(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        pinned = _PINNED.get(operator.overloadpacket.__name__.removesuffix("_like").rstrip("_"))
        if pinned is None:
            return operator(*args, **kwargs)
        names = [argument.name for argument in operator._schema.arguments]
        value = pinned(dict(zip(names, args, strict=False), **kwargs))
        result = operator(*args, **kwargs)
        return result.copy_(value) if torch.is_tensor(value) else result.fill_(value)


def run_pinned(module: Any, example: Example) -> Any:
    """Leaves PyTorch's generator as it was, so that a push does not change a seeded run."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        without_validation(),
        Substitutes(DRAWS),
        _PinnedDraws(),
    ):
        return example.call(module)


def _pinned_nodes(node: Any) -> list[Any]:
    """Nodes that give the pinned value, with the shape and the type of `node`'s result."""
    given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    result, make = node.output[0], onnx.helper.make_node
    draw, value, typed, shape = (f"{result}/{part}" for part in ("draw", "value", "typed", "shape"))
    if node.op_type == "Multinomial":
        steps = [make("ArgMax", [node.input[0]], [value], axis=-1)]
    elif node.op_type == "Bernoulli":
        steps = [
            make("Constant", [], [f"{value}0"], value_float=UNIFORM),
            make("CastLike", [f"{value}0", node.input[0]], [f"{value}1"]),
            make("Less", [f"{value}1", node.input[0]], [value]),
        ]
    elif node.op_type.startswith("RandomUniform"):
        low, high = given.get("low", 0.0), given.get("high", 1.0)
        steps = [make("Constant", [], [value], value_float=low + UNIFORM * (high - low))]
    elif node.op_type.startswith("RandomNormal"):
        number = given.get("mean", 0.0) + NORMAL * given.get("scale", 1.0)
        steps = [make("Constant", [], [value], value_float=number)]
    else:
        return [node]
    node.output[0] = draw
    return [
        node,
        *steps,
        make("CastLike", [value, draw], [typed]),
        make("Shape", [draw], [shape]),
        make("Expand", [typed, shape], [result]),
    ]


def pin_draws(model: Any) -> None:
    for graph in reversed(list(graphs_in(model.graph))):
        pinned = onnx.GraphProto(node=[new for node in graph.node for new in _pinned_nodes(node)])
        graph.ClearField("node")
        graph.node.extend(pinned.node)
