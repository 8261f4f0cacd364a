"""Decides whether an output is right."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The norm of the error over the norm of the output. tf32 keeps as many bits as fp16, and bf16
# keeps three fewer.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}

# A norm over a large batch hides two swapped rows, so each row is bounded too: by this many
# tolerances, relative to the root-mean-square norm of the rows.
ROW_FACTOR = 10


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    wanted = np.asarray(expected, np.float64)
    error = float(np.linalg.norm(np.asarray(actual, np.float64) - wanted))
    norm = float(np.linalg.norm(wanted))
    return error / norm if norm else (0.0 if error == 0 else np.inf)


def assert_none_differ(
    differ: NDArray[np.bool_], actual: NDArray[Any], expected: NDArray[Any], name: str
) -> None:
    if differ.any():
        at = tuple(int(i) for i in np.argwhere(differ)[0])
        raise AssertionError(
            f"{name}: {differ.sum()} elements differ; {list(at)} is {actual[at]}, "
            f"not {expected[at]}"
        )


def assert_rows_close(
    actual: NDArray[np.float64], expected: NDArray[np.float64], tolerance: float, name: str
) -> None:
    rows = len(expected)
    errors = np.linalg.norm((actual - expected).reshape(rows, -1), axis=1)
    bound = ROW_FACTOR * tolerance * np.linalg.norm(expected) / np.sqrt(rows)
    worst = int(errors.argmax())
    if errors[worst] > bound:
        raise AssertionError(f"{name}: row {worst} is off by {errors[worst]:.3g} > {bound:.3g}")


def assert_close(
    actual: ArrayLike, expected: ArrayLike, tolerance: float = 1e-4, name: str = "output"
) -> None:
    """Shapes and types must be equal, except that a float may be compared with float64.

    Integers, NaNs and infinities must match exactly. The rest is compared by norm and by row.
    """
    got, wanted = np.asarray(actual), np.asarray(expected)
    exact = got.dtype.kind in "biu"
    if got.shape != wanted.shape:
        raise AssertionError(f"{name}: the shape is {got.shape}, not {wanted.shape}")
    if got.dtype != wanted.dtype and (exact or wanted.dtype != np.float64):
        raise AssertionError(f"{name}: the type is {got.dtype}, not {wanted.dtype}")
    if exact or got.size == 0:
        assert_none_differ(got != wanted, got, wanted, name)
        return

    got, wanted = np.atleast_1d(got.astype(np.float64), wanted.astype(np.float64))
    finite = np.isfinite(got) & np.isfinite(wanted)
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    assert_none_differ(~finite & ~same, got, wanted, name)

    got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
    error = relative_error(got, wanted)
    if not error <= tolerance:
        raise AssertionError(f"{name}: the error is {error:.3g} of the norm, over {tolerance:.3g}")
    assert_rows_close(got, wanted, tolerance, name)


def assert_outputs_close(
    actual: Mapping[str, ArrayLike], expected: Mapping[str, ArrayLike], tolerance: float = 1e-4
) -> None:
    """Checks every output that `expected` names."""
    for name, wanted in expected.items():
        if name not in actual:
            raise AssertionError(f"{name}: missing from {list(actual)}")
        assert_close(actual[name], wanted, tolerance, name)
