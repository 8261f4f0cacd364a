"""Copies of a module, so that exporting and checking never touch the one that is training."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import InvalidError, UnsupportedError


def unwrap(module: Any) -> Any:
    """The module inside torch.compile() or DistributedDataParallel."""
    if not isinstance(module, torch.nn.Module):
        raise InvalidError(
            f"expected a torch.nn.Module, got {type(module).__name__}; for an algorithm of "
            "Stable-Baselines3, push its .policy"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "PyTorch's exporter does not take TorchScript; push the module that it was made from, "
            "or export with torch.onnx.export(dynamo=False) and load() the file"
        )
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrap(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else unwrap(compiled)


def tensors_of(module: Any) -> dict[str, Any]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=False)))


def host_copy(tensor: Any) -> Any:
    """On the CPU and outside autograd. bfloat16, which NumPy lacks, becomes float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


class _CopyToHost(torch.overrides.TorchFunctionMode):
    """Lets deepcopy() take a tensor that has a history, as one kept from a forward pass has."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return host_copy(args[0])
        return function(*args, **(kwargs or {}))


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, torch.optim.Optimizer):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # Such as a lock, an open file or an environment.
        while len(memo) > known:
            memo.popitem()
        return value


def twin_of(module: Any) -> Any:
    """On the CPU and in evaluation mode. An attribute that cannot be copied is shared."""
    parts = list(module.modules())
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    memo[id(memo)] = []  # Where deepcopy() keeps its originals alive.
    for parameter in module.parameters():
        memo[id(parameter)] = torch.nn.Parameter(host_copy(parameter), parameter.requires_grad)
    with _CopyToHost():
        for part in parts:
            attributes = {key: _copy_or_share(value, memo) for key, value in vars(part).items()}
            vars(memo[id(part)]).update(attributes, _compiled_call_impl=None)
    twin = memo[id(module)]
    twin.eval()
    return twin


def shaken_twin_of(module: Any, seed: int) -> Any:
    """With each finite weight moved a little. Variances only grow."""
    twin = twin_of(module)
    generator = torch.Generator().manual_seed(seed)
    for tensor in itertools.chain(twin.parameters(), twin.buffers()):
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
            moved = tensor.data + noise * (0.1 * tensor.data.abs() + 0.001)
            tensor.data.copy_(torch.where(moved.isfinite(), moved, tensor.data))
    twin.eval()  # Again, for a module that derives something from its weights there.
    return twin
