"""The native protocol by hand, with no library."""

import contextlib
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from .daemon import Daemon
from .programs import PATIENCE_S

HELLO, REPORT, OPEN_MODEL, INFER, OPEN_LANE, ADD_REGION, REMOVE_REGION = range(2, 9)
HEADER = struct.Struct("<IIQ")

Fields = dict[int, Any]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def message(*values: int | bytes) -> bytes:
    """Fields that are numbered from 1."""
    return b"".join(field(number, value) for number, value in enumerate(values, 1))


def read_varint(stream: Iterator[int]) -> int:
    byte = next(stream)
    return byte if byte < 128 else byte & 127 | read_varint(stream) << 7


def fields(encoded: bytes) -> Fields:
    """The last value of each field."""
    found: Fields = {}
    stream = iter(encoded)
    with contextlib.suppress(StopIteration):
        while True:
            key, value = read_varint(stream), read_varint(stream)
            found[key >> 3] = bytes([next(stream) for _ in range(value)]) if key & 7 else value
    return found


def frame(command: int, body: bytes = b"", payload: bytes = b"", request_id: int = 1) -> bytes:
    request = field(1, request_id) + field(command, body)
    return HEADER.pack(len(request), 0, len(payload)) + request + payload


def infer(
    x: NDArray[Any],
    model: int = 1,
    offset: int = 0,
    ports: Sequence[int] = (0,),
    request_id: int = 1,
) -> bytes:
    shape = b"".join(varint(2 * size) for size in x.shape)
    body = field(1, model)
    body += field(2, field(1, 1) + field(2, shape) + field(3, offset) + field(4, x.nbytes))
    body += b"".join(field(3, field(1, port) + field(2, x.nbytes)) for port in ports)
    return frame(INFER, body, x.tobytes(), request_id)


class Connection(socket.socket):
    def __init__(self, daemon: Daemon) -> None:
        super().__init__(socket.AF_UNIX)
        self.settimeout(PATIENCE_S)
        self.connect(str(daemon.socket))
        self.stream = self.makefile("rb")

    def __exit__(self, *_: object) -> None:
        self.stream.close()
        self.close()

    def reply(self) -> tuple[Fields, bytes]:
        message_bytes, _, payload_bytes = HEADER.unpack(self.stream.read(HEADER.size))
        return fields(self.stream.read(message_bytes)), self.stream.read(payload_bytes)

    def ask(self, data: bytes) -> tuple[Fields, bytes]:
        self.sendall(data)
        return self.reply()

    def greet(self, lane_layout: int = 0) -> Fields:
        return self.ask(frame(HELLO, field(1, 1) + field(2, lane_layout)))[0]

    def has_ended(self) -> bool:
        with contextlib.suppress(ConnectionResetError):
            return self.stream.read() == b""
        return True
