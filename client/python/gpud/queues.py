"""Calls that an asyncio loop waits for, on the descriptor of one of the library's queues."""

from __future__ import annotations

import asyncio
import contextlib
import weakref

from . import _native
from .errors import CancelledError, InvalidError


class LoopQueue:
    """Used only on its loop's thread."""

    def __init__(self, client: _native.Handle) -> None:
        self._handle, self._descriptor = _native.queue_open(client)
        self._running: set[asyncio.Future[_native.Answer]] = set()

    async def call(self, request: _native.Request) -> _native.Answer:
        if self._handle is None:
            raise InvalidError("the client is closed")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_native.Answer] = loop.create_future()
        _native.submit(self._handle, future, request)
        if not self._running:
            loop.add_reader(self._descriptor, self._collect, loop)
        self._running.add(future)
        try:
            return await future
        except asyncio.CancelledError:
            if self._handle is not None:
                _native.cancel(self._handle, future)
            raise
        finally:
            # Its exception refers to this frame, and such a cycle would keep the connection open.
            del future

    def _collect(self, loop: asyncio.AbstractEventLoop) -> None:
        while ended := _native.collect(self._handle):
            future, outcome = ended
            self._running.discard(future)  # Ctrl-C may have come between its start and its entry.
            if future.done():
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        if not self._running:
            loop.remove_reader(self._descriptor)

    def close(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.remove_reader(self._descriptor)
        self._handle = None
        while self._running:
            future = self._running.pop()
            if not future.done():
                future.set_exception(CancelledError("the client was closed"))


class Queues:
    """A client's queues: one for each loop that has made a call."""

    def __init__(self) -> None:
        self._by_loop = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopQueue]()

    def current(self, client: _native.Handle) -> LoopQueue:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._by_loop[loop] = LoopQueue(client)
        return self._by_loop[loop]

    def close(self) -> None:
        for loop, queue in list(self._by_loop.items()):
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(queue.close, loop)
        self._by_loop.clear()
