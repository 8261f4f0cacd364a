"""Runs ONNX models on a GPU that the gpud daemon owns.

with gpud.serve("net.onnx") as client:
    y = client.model("net")(x)
"""

from . import _native
from .client import Client, connect
from .errors import (
    BusyError,
    CancelledError,
    DeadlineError,
    DeniedError,
    Error,
    InternalError,
    InvalidError,
    LostError,
    NoMemoryError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
)
from .memory import Buffer, DeviceTensor
from .model import Model, Outputs, Port
from .options import Priority, Settings
from .serving import Server, serve
from .state import State

__version__ = _native.release

__all__ = [
    "Buffer",
    "BusyError",
    "CancelledError",
    "Client",
    "DeadlineError",
    "DeniedError",
    "DeviceTensor",
    "Error",
    "InternalError",
    "InvalidError",
    "LostError",
    "Model",
    "NoMemoryError",
    "NotFoundError",
    "Outputs",
    "Port",
    "Priority",
    "Server",
    "Settings",
    "State",
    "UnavailableError",
    "UnsupportedError",
    "connect",
    "serve",
]
