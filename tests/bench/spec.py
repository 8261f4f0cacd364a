"""What a benchmark must know of a network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

Draw = Callable[[int], Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    draw: Draw  # Its inputs, for so many rows.
    outputs: tuple[str, ...]
    rows: tuple[int, ...]  # The sizes that are timed.
    inputs: tuple[str, ...] = ("x",)
    first_axes: Mapping[str, str] = field(default_factory=dict)  # Those that are not "batch".
    opset: int = 17
