"""Replays five ways in which programs fail when their own threads manage a GPU.

test_five_failures.py runs these small, and tests/bench/failures.py at full size. Each raises if an
outcome or a counter is wrong, and returns what it measured. None judges a time.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness import Arrays, Client, GpudError, Model, assert_outputs_close
from harness.device import DeviceCall, DeviceTensor
from harness.programs import PATIENCE_S

T = TypeVar("T")
Figures = dict[str, Any]

SLAB_BYTES = 32 * 2**20
ALIGNMENT = 256


def pool(client: Client) -> Figures:
    return dict(client.report("status")["pool"])


def await_pool(client: Client, holds: Callable[[Figures], bool]) -> Figures:
    deadline = time.monotonic() + PATIENCE_S
    while not holds(seen := pool(client)):
        assert time.monotonic() < deadline, seen
    return seen


def on_threads(count: int, work: Callable[[int], T]) -> list[T]:
    start = threading.Barrier(count)

    def begin(index: int) -> T:
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(begin, range(count)))


@contextlib.contextmanager
def room_for(client: Client, count: int, size: int) -> Iterator[None]:
    """Fills the pool but for `count` tensors, and afterwards checks that all came back."""
    before = pool(client)
    assert before["tensor_bytes"] == 0
    room = count * -(-size // ALIGNMENT) * ALIGNMENT
    with DeviceTensor(client, before["tensor_limit_bytes"] - room):
        yield
    after = await_pool(client, lambda now: now["tensor_bytes"] == 0)
    assert after["waiting_allocations"] == 0


def tenths(seconds: list[float]) -> Figures:
    """The medians of the first and the last tenth."""
    count = len(seconds) // 10
    first, last = (1e6 * float(np.median(part)) for part in (seconds[:count], seconds[-count:]))
    return {"first_us": first, "last_us": last, "ratio": last / first}


def hang_on_a_full_pool(
    client: Client, model: Model, x: NDArray[Any], size: int, rounds: int, timeout_s: float
) -> Figures:
    """64 threads each hold one tensor while they ask for a second, where none fit and then 16."""
    expected = model.infer({"x": x})

    def work(count: int) -> list[tuple[str, float]]:
        log = []

        def timed(call: Callable[[], T]) -> T:
            began, status = time.monotonic(), "ok"
            try:
                return call()
            except GpudError as error:
                status = error.status
                raise
            finally:
                log.append((status, time.monotonic() - began))

        def allocate(stack: contextlib.ExitStack) -> DeviceTensor:
            held = timed(lambda: DeviceTensor(client, size, timeout_s))
            stack.callback(timed, held.free)
            return held

        for _ in range(count):
            with contextlib.suppress(GpudError), contextlib.ExitStack() as stack:
                outputs = {name: np.empty_like(y) for name, y in expected.items()}
                timed(DeviceCall(model, {"x": allocate(stack).upload(x)}, outputs).run)
                assert_outputs_close(outputs, expected, 5e-3)
                allocate(stack)
        return log

    with room_for(client, 0, size):
        calls = [call for log in on_threads(64, lambda _: work(1)) for call in log]
        assert [status for status, _ in calls] == 64 * ["timeout"]
        assert_outputs_close(model.infer({"x": x}), expected, 5e-3)
    with room_for(client, 16, size):
        calls += [call for log in on_threads(64, lambda _: work(rounds)) for call in log]
        began = time.monotonic()
        try:
            DeviceTensor(client, pool(client)["limit_bytes"]).free()
            raise AssertionError("a tensor took the whole pool")
        except GpudError as error:
            refusal, refusal_s = error, time.monotonic() - began
    assert refusal.status == "no_memory", refusal
    assert "can never fit in" in refusal.message
    outcomes = collections.Counter(status for status, _ in calls)
    assert set(outcomes) <= {"ok", "timeout"}, outcomes
    longest_s = max(seconds for _, seconds in calls)
    return {"outcomes": outcomes, "longest_s": longest_s, "refusal_s": refusal_s}


def out_of_memory_among_threads(client: Client, size: int, small_count: int) -> Figures:
    """30 threads want a tensor where 14 fit, and another thread frees each. Then many small."""
    began = time.monotonic()
    with room_for(client, 14, size), ThreadPoolExecutor(31) as threads:
        taken = [threads.submit(DeviceTensor, client, size) for _ in range(30)]
        full = await_pool(client, lambda now: now["waiting_allocations"] == 16)
        assert full["reserved_bytes"] <= full["limit_bytes"]
        frees = [threads.submit(lambda each=each: each.result().free()) for each in taken]
        for free in frees:
            free.result()
        assert pool(client)["device_allocations"] == full["device_allocations"]
        try:
            taken[0].result().free()
            raise AssertionError("a tensor was freed twice")
        except GpudError as error:
            assert error.status == "invalid", error

    def take_and_drop(index: int) -> None:
        for _ in range(index, small_count, 30):
            DeviceTensor(client, 400_000).free()

    between = time.monotonic()
    with room_for(client, 14, 400_000):
        on_threads(30, take_and_drop)
    return {"large_s": between - began, "small_s": time.monotonic() - between}


def uploads_slow_down(client: Client, count: int) -> Figures:
    """Each upload of 2 MB goes to a new tensor, while 11 MB is live."""
    data = client.buffer([2_000_000], np.uint8)
    data[:] = 7
    before, seconds, most_spare = pool(client), [], 0
    live = collections.deque(DeviceTensor(client, data.nbytes) for _ in range(5))
    with DeviceTensor(client, 1_000_000):
        warm = pool(client)
        for index in range(count):
            began = time.perf_counter()
            live.popleft().free()
            live.append(DeviceTensor(client, data.nbytes))
            live[-1].upload(data)
            seconds.append(time.perf_counter() - began)
            if index % (count // 20) == 0:
                now = pool(client)
                assert now["tensor_bytes"] == 11_000_000
                spare = now["reserved_bytes"] - before["reserved_bytes"] - now["tensor_bytes"]
                most_spare = max(most_spare, spare)
    for held in live:
        assert np.array_equal(held.download(), data)
        held.free()
    assert most_spare <= SLAB_BYTES
    assert pool(client)["device_allocations"] == warm["device_allocations"]
    return tenths(seconds) | {"spare_bytes": most_spare}


def later_passes_slow_down(client: Client, model: Model, x: NDArray[Any], count: int) -> Figures:
    """The input and the outputs stay on the device."""
    expected, seconds = model.infer({"x": x}), []
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(DeviceTensor(client, x.nbytes))
        sinks = {
            n: stack.enter_context(DeviceTensor(client, y.nbytes)) for n, y in expected.items()
        }
        views = {name: sink.view(expected[name].shape) for name, sink in sinks.items()}
        call = DeviceCall(model, {"x": source.upload(x)}, views)
        before = pool(client)
        for _ in range(count):
            began = time.perf_counter()
            call.run()
            seconds.append(time.perf_counter() - began)
        after = pool(client)
        assert_outputs_close({n: sinks[n].download(v) for n, v in views.items()}, expected, 5e-3)
    assert after["device_allocations"] == before["device_allocations"]
    assert after["used_bytes"] == before["used_bytes"]
    return tenths(seconds)


def convolutions_among_threads(
    client: Client, model: Model, cases: list[tuple[Arrays, Arrays]], calls: int, tolerance: float
) -> Figures:
    """128 threads send the cases' inputs, with room left for one small tensor."""

    def work(index: int) -> list[tuple[int, Arrays]]:
        numbers = [(index + call) % len(cases) for call in range(calls)]
        return [(number, model.infer(cases[number][0])) for number in numbers]

    def joined(outputs: list[Arrays]) -> Arrays:
        return {name: np.concatenate([each[name] for each in outputs]) for name in outputs[0]}

    with room_for(client, 1, 4096):
        answers = [answer for log in on_threads(128, work) for answer in log]
    expected = joined([cases[number][1] for number, _ in answers])
    assert_outputs_close(joined([outputs for _, outputs in answers]), expected, tolerance)
    return {"calls": len(answers)}
