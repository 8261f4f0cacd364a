"""The Python package, as the build leaves it beside the library."""

import sys

import pytest

from harness.programs import find_python_package

if not find_python_package().is_dir():
    pytest.skip("the Python package is not built; it needs python3-dev", allow_module_level=True)
sys.path.insert(0, str(find_python_package()))

import gpud

__all__ = ["gpud"]
