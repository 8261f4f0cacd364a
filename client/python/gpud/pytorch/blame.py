"""Turns a failed export into a message with the user's own line and a remedy."""

from __future__ import annotations

import os
import re
import sysconfig
import traceback
from collections.abc import Iterator

import torch

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = re.compile(r"^<|-packages/(torch|onnx\w*|numpy|sympy)/")
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')

FIXED_SIZE = (
    "len(), int(), a loop or an `if` on a size fixes it, so use tensor.shape as it is, with "
    "operations on whole tensors"
)

# By what PyTorch's message says.
_REMEDIES = (
    (
        r"data-dependent|DataDependent",
        "Python cannot branch or loop on a tensor's value in an export; use torch.where()",
    ),
    (
        r"\.numpy\(\)|data pointer",
        "an export cannot follow values through NumPy; use PyTorch's functions",
    ),
    (
        r"Constraints violated|specializ|user-specified ranges",
        f"it fixes a size that dynamic_shapes says varies; {FIXED_SIZE}",
    ),
    (r"No ONNX function|UnsupportedOperator", "ONNX lacks this operator; write it with others"),
)
_LAST_REMEDY = "change that code, or export the module yourself and load() the file"


def _is_users(path: str) -> bool:
    is_standard = path.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in path
    return not (is_standard or path.startswith(_OURS + os.sep) or _LIBRARIES.search(path))


def line_in(stack: str) -> str:
    """The innermost of the user's frames in a printed stack, or nothing."""
    frames = [frame for frame in _FRAME.findall(stack) if _is_users(frame[0])]
    return " at {}:{} ({})".format(*frames[-1]) if frames else ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def line_of(error: BaseException) -> str:
    """The error was raised in the user's code, or while a node that it made was translated."""
    for cause in reversed(list(_causes(error))):
        stacks = ["".join(traceback.format_tb(cause.__traceback__))]
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                stacks.append(node.stack_trace or "")
        if line := line_in("\n".join(stacks)):
            return line
    return ""


def summary_of(error: BaseException) -> str:
    *_, first = _causes(error)
    return f"{type(first).__name__}: {str(first).strip().partition(chr(10))[0][:300]}"


def explain(error: BaseException) -> str:
    text = "\n".join(f"{type(cause).__name__} {cause}" for cause in _causes(error))
    remedy = next((r for pattern, r in _REMEDIES if re.search(pattern, text)), _LAST_REMEDY)
    return f"the module cannot be exported{line_of(error)}: {remedy} ({summary_of(error)})"
