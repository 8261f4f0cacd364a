"""Finds and starts the programs that a wheel holds. The `gpud` and `gpud-cli` commands are here."""

import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from .errors import NotFoundError

_BUNDLED = Path(__file__).parent / "bin"


def find(name: str) -> str:
    """The wheel's own program or, if only the client is installed, the one on PATH."""
    path = shutil.which(name, path=_BUNDLED if _BUNDLED.is_dir() else None)
    if path is None:
        raise NotFoundError(
            f"{name} is neither in this package nor on PATH; install the wheel that has the "
            "daemon, or connect() to one that runs"
        )
    return path


def environment() -> dict[str, str]:
    """Ours, with the libraries of NVIDIA's wheels first, so that gpud uses what PyTorch does."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else None
    folders = [str(folder) for root in roots or () for folder in sorted(Path(root).glob("*/lib"))]
    if not folders:
        return dict(os.environ)
    search = filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {"LD_LIBRARY_PATH": ":".join(search)}


def _become(name: str) -> NoReturn:
    # Python ignores these signals, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(_BUNDLED / name, [name, *sys.argv[1:]], environment())


def run_daemon() -> NoReturn:
    _become("gpud")


def run_cli() -> NoReturn:
    _become("gpud-cli")
