"""What one client does to its memory and its calls harms no other."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from harness import GpudError, assert_close, make_model, node, reference, tensor
from harness.device import DeviceCall, DeviceTensor
from harness.library import checked

RANDOM = np.random.default_rng(3)
SECRET = np.uint32(0x7FC5A5A5).view(np.float32)  # A NaN, which spreads wherever it is read.


def numbers(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


# Odd widths, which a GPU pads, and an output that is mostly padding itself.
NET = make_model(
    [node("MatMul", "x w", "h"), node("MatMul", "h v", "g"), node("Pad", "g pads", "y")],
    [tensor("x", ["n", 5])],
    [tensor("y", ["n", 13])],
    {"w": numbers(5, 7), "v": numbers(7, 3), "pads": [0, 4, 0, 6]},
)
SLOW = make_model(
    [
        node("MatMul", "x w", "h"),
        node("Tanh", "h", "t"),
        node("MatMul", "t v", "g"),
        node("ReduceMax", "g", "y", axes=[1]),
    ],
    [tensor("x", ["n", 1])],
    [tensor("y", ["n", 1])],
    {"w": numbers(1, 1024), "v": numbers(1024, 1024)},
)


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({"net": NET}, device=device)


@pytest.fixture(scope="module")
def expect_right(daemon):
    run = reference(NET)

    def check(x, y=None):
        y = daemon.model("net").infer({"x": x})["y"] if y is None else y
        assert_close(y, run({"x": x})["y"])

    return check


def shared_memory():
    """Every lane, scratch region and buffer that this process has mapped."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/memfd:gpud-" in line:
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            yield ctypes.string_at(start, end - start)


@pytest.mark.parametrize("rows", [1, 3, 100])
def test_no_client_sees_anothers_bytes(daemon, expect_right, rows):
    with daemon.connect(shared_memory=False) as other:
        secrets = np.full((50_000, 5), SECRET)
        assert np.isnan(other.model("net").infer({"x": secrets})["y"]).any()
        with DeviceTensor(other, secrets.nbytes) as held:
            held.upload(secrets)
    x = numbers(rows, 5)
    for shares in (True, False):
        with daemon.connect(shares) as client, DeviceTensor(client, 2**20) as held:
            model, room = client.model("net"), client.buffer([rows + 64, 13])
            expect_right(x, model.infer({"x": x})["y"])
            expect_right(x, model.infer({"x": x}, {"y": room})["y"])
            assert not room[rows:].any()
            DeviceCall(model, {"x": x}, {"y": held.view((2**18,))}).run()
            expect_right(x, held.download(held.view((rows, 13))))
            assert not held.download()[rows * 13 * 4 :].any()
            assert not any(SECRET.tobytes() in memory for memory in shared_memory())


def test_a_buffer_cannot_shrink_and_a_hole_in_it_harms_no_other_client(daemon, expect_right):
    with daemon.connect() as client:
        x = client.buffer([2**16, 5])
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        memfd = max(int(link.name) for link in links if "gpud-buffer" in os.readlink(link))
        with pytest.raises(PermissionError):
            os.ftruncate(memfd, 0)
        with client.queue() as queue, mmap.mmap(memfd, 0) as view:
            queue.submit(client.model("net"), {"x": x})
            view.madvise(mmap.MADV_REMOVE)
            expect_right(numbers(2, 5))
            queue.collect_all()
    expect_right(numbers(2, 5))


def test_memory_that_is_freed_under_a_call_outlives_the_call(daemon, expect_right):
    x = numbers(100_000, 5)
    with daemon.connect() as client, client.queue() as queue:
        model = client.model("net")
        model.infer({"x": x})  # Now the library knows the room, and reads no input a second time.
        for _ in range(5):
            buffer = client.buffer(x.shape)
            buffer[:] = x
            queue.submit(model, {"x": buffer})
            checked("gpud_buffer_free", client.handle, ctypes.c_void_p(buffer.ctypes.data))
            # The free may overtake the call, which then names no region.
            _, result = queue.collect()
            if isinstance(result, GpudError):
                assert "has no region" in result.message
            else:
                expect_right(x, result["y"])


@pytest.mark.parametrize("shares", [True, False], ids=["lanes", "socket"])
def test_a_cancelled_call_stops_and_is_collected_once(start_daemon, shares):
    daemon, rows = start_daemon({"slow": SLOW}), 500_000
    client = daemon.connect(shares)
    model = client.model("slow")
    with client.queue() as queue:
        long = queue.submit(model, {"x": numbers(rows, 1)})
        short = queue.submit(model, {"x": numbers(1, 1)})
        checked("gpud_cancel", queue.handle, ctypes.c_void_p(long))
        ended = dict(queue.collect() for _ in range(2))
        assert ended[long].status == "cancelled"
        assert ended[short]["y"].shape == (1, 1)
        with pytest.raises(GpudError, match="not_found"):
            checked("gpud_cancel", queue.handle, ctypes.c_void_p(long))
    assert daemon.model_report("slow")["units"] < rows


@pytest.mark.parametrize("shares", [True, False], ids=["lanes", "socket"])
def test_a_call_of_high_priority_overtakes_those_that_wait(start_daemon, shares):
    daemon = start_daemon({"slow": SLOW})
    client = daemon.connect(shares)
    model = client.model("slow")
    batch = numbers(daemon.model_report("slow")["max_batch"], 1)
    with client.queue() as queue:
        for _ in range(4):  # A first round asks the daemon for the shared memory.
            queue.submit(model, {"x": batch})
        queue.collect_all()
        with daemon.paused():
            tags = [queue.submit(model, {"x": batch}, priority=int(i == 3)) for i in range(4)]
        assert [queue.collect()[0] for _ in tags][-1] != tags[-1]
        with pytest.raises(GpudError, match="priority from -1 to 1, got 2"):
            queue.submit(model, {"x": batch}, priority=2)
