"""Random draws that ONNX lacks, written with uniform and normal ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

# Each try is accepted with a chance of over 95%, so all fail less than once in 10^10 draws.
GAMMA_TRIES = 8


def _open_uniform(like: Any) -> Any:
    """Never 0, whose logarithm is infinite."""
    return torch.rand_like(like).clamp_min(torch.finfo(like.dtype).eps / 4)


def _log_gamma_draw(concentration: Any) -> Any:
    """Marsaglia and Tsang's method. A draw for a small concentration would underflow as it is."""
    is_small = concentration < 1
    d = torch.where(is_small, concentration + 1, concentration)[..., None] - 1 / 3
    tries = d.expand(*concentration.shape, GAMMA_TRIES)
    x = torch.randn_like(tries)
    v = (1 + x / (9 * d).sqrt()).clamp_min(torch.finfo(d.dtype).eps) ** 3
    is_accepted = _open_uniform(tries).log() < x * x / 2 + d * (1 - v + v.log())
    first = is_accepted.to(d.dtype).argmax(-1, keepdim=True)
    draw = (d * v.gather(-1, first)).squeeze(-1).log()
    return draw + torch.where(is_small, _open_uniform(concentration).log() / concentration, 0)


def _gamma(concentration: Any, generator: Any = None) -> Any:
    return _log_gamma_draw(concentration).exp().clamp_min(torch.finfo(concentration.dtype).tiny)


def _dirichlet(concentration: Any, generator: Any = None) -> Any:
    limits = torch.finfo(concentration.dtype)
    return _log_gamma_draw(concentration).softmax(-1).clamp(limits.tiny, 1 - limits.eps)


def _uniform_(tensor: Any, *ends: float, **named: Any) -> Any:
    named = dict(zip(("from", "to"), ends, strict=False), **named)
    low, high = named.get("from", 0), named.get("to", 1)
    return tensor.copy_(low + (high - low) * torch.rand_like(tensor))


def _cauchy_(tensor: Any, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Any:
    return tensor.copy_(median + sigma * (math.pi * (_open_uniform(tensor) - 0.5)).tan())


DRAWS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._standard_gamma: _gamma,
    torch._sample_dirichlet: _dirichlet,
    torch.Tensor.uniform_: _uniform_,
    torch.Tensor.cauchy_: _cauchy_,
}
