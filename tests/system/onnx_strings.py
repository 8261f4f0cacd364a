"""The codes that strings travel as, computed apart from gpud."""

import numpy as np

from harness import Arrays


def code(text: str | bytes) -> int:
    value = 0xCBF29CE484222325
    for byte in text.encode() if isinstance(text, str) else text:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return (value ^ value >> 52) % 2**52


def coded(arrays: Arrays) -> Arrays:
    """The same arrays, with codes in place of strings."""
    codes = np.vectorize(code, [np.int64])
    return {name: codes(x) if x.dtype.kind in "OUS" else x for name, x in arrays.items()}
