"""The comparison that the other tests rely on catches what it must."""

import numpy as np
import pytest

from harness import assert_close, assert_outputs_close, relative_error

ROWS = np.random.default_rng(0).standard_normal((1000, 7)).astype(np.float32)


def changed(array, at, value):
    copy = array.copy()
    copy[at] = value
    return copy


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        pytest.param(ROWS * np.float32(1 + 5e-5), ROWS, id="rounding"),
        pytest.param(ROWS, ROWS.astype(np.float64), id="float64 reference"),
        pytest.param(changed(ROWS, 3, np.nan), changed(ROWS, 3, np.nan), id="expected NaN"),
        pytest.param(np.float32(np.inf), np.float32(np.inf), id="infinite scalar"),
        pytest.param(np.zeros((2, 2)), np.zeros((2, 2)), id="zeros"),
        pytest.param(np.zeros((0, 2)), np.zeros((0, 2)), id="empty"),
    ],
)
def test_right_outputs_pass(actual, expected):
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        pytest.param(changed(ROWS, (5, 2), np.nan), ROWS, r"\[5, 2\] is nan", id="NaN"),
        pytest.param(ROWS, changed(ROWS, (5, 2), np.nan), "not nan", id="missing NaN"),
        pytest.param(np.float32(-np.inf), np.float32(np.inf), "-inf", id="wrong infinity"),
        pytest.param(changed(ROWS, [1, 2], ROWS[[2, 1]]), ROWS, "of the norm", id="swapped rows"),
        pytest.param(ROWS * np.float32(1 + 2e-4), ROWS, "of the norm", id="scale"),
        pytest.param(np.full(2, 1e-9), np.zeros(2), "of the norm", id="not zero"),
        pytest.param(np.array([2**60 + 1]), np.array([2**60]), "differ", id="integer"),
        pytest.param(ROWS[:1], ROWS[0], "shape", id="shape"),
        pytest.param(ROWS.astype(np.float64), ROWS, "type", id="type"),
    ],
)
def test_wrong_outputs_fail(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_swapped_rows_fail_where_the_norm_hides_them():
    expected = np.tile(ROWS, (400, 1))
    swapped = changed(expected, [1, 2], expected[[2, 1]])
    assert relative_error(swapped, expected) < 5e-3
    with pytest.raises(AssertionError, match=r"row [12] "):
        assert_close(swapped, expected, 5e-3)


def test_a_missing_output_fails():
    with pytest.raises(AssertionError, match="value: missing"):
        assert_outputs_close({"policy": ROWS}, {"policy": ROWS, "value": ROWS})
