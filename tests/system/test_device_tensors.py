"""Device tensors through the C API, over lanes and over the socket."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from five_failures import await_pool
from harness import GpudError, assert_close, make_model, node, reference, tensor
from harness.device import DeviceCall, DeviceTensor, View

MIB = 2**20
RANDOM = np.random.default_rng(1)
WEIGHTS = {"w": RANDOM.normal(size=(5, 3)).astype(np.float32)}
MODELS = {
    "dense": make_model(
        [node("MatMul", "x w", "h"), node("Tanh", "h", "y")],
        [tensor("x", ["n", 5])],
        [tensor("y", ["n", 3])],
        WEIGHTS,
    ),
    # Its rows are on the middle axis, and one input has none.
    "steps": make_model(
        [node("Mul", "x scale", "y")],
        [tensor("x", [2, "n", 5]), tensor("scale", [5])],
        [tensor("y", [2, "n", 5])],
    ),
    "reshape": make_model(
        [node("Reshape", "x shape", "y")],
        [tensor("x", [6]), tensor("shape", [2], np.int64)],
        [tensor("y", [None, None])],
    ),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(MODELS, device=device, http=True)


@pytest.fixture(params=["lanes", "socket"])
def client(daemon, request):
    with daemon.connect(shared_memory=request.param == "lanes") as connected:
        yield connected


def numbers(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def refusal(status, call, *arguments):
    with pytest.raises(GpudError) as caught:
        call(*arguments)
    assert caught.value.status == status, caught.value
    return caught.value.message


@pytest.mark.parametrize("size", [0, 1, 40_000, 9 * MIB + 3])
def test_bytes_come_back_as_they_went(client, size):
    data, buffer = RANDOM.integers(1, 256, size, np.uint8), client.buffer([size + 9], np.uint8)
    with DeviceTensor(client, size + 7) as held:
        held.upload(data, offset=3)
        assert np.array_equal(held.download(), np.pad(data, (3, 4)))
        held.copy("gpud_device_download", buffer[2:], 0)
        assert np.array_equal(buffer, np.pad(data, (5, 4)))
        held.upload(buffer[5:])
        assert np.array_equal(held.download(), np.pad(data, (0, 7)))


def test_new_memory_never_shows_another_clients_bytes(daemon, client):
    other = daemon.connect()
    for size in (1000, 20 * MIB):
        with DeviceTensor(other, size) as secret:
            secret.upload(np.full(size, 0xA5, np.uint8))
        with DeviceTensor(client, size) as fresh:
            assert not fresh.download().any()


def test_a_copy_stays_inside_its_tensor(client):
    size = 5 * MIB
    with DeviceTensor(client, size) as held:
        for offset, count in [(size, 1), (1, size), (2**64 - 1, 2), (2**63, 0)]:
            assert "do not fit" in refusal("invalid", held.upload, np.ones(count, np.uint8), offset)
            view = View(held.handle, (count,), np.uint8, offset)
            assert "do not fit" in refusal("invalid", held.download, view)
        held.upload(np.ones(1, np.uint8), size - 1)
        assert held.download().sum() == 1


@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("rows", [0, 1, 7, 70_001])
def test_a_call_reads_and_writes_the_device(client, rows, offset):
    x, model = numbers(rows, 5), client.model("dense")
    expected, on_host = np.tanh(x @ WEIGHTS["w"]), np.empty((rows, 3), np.float32)
    with DeviceTensor(client, x.nbytes + 4) as source, DeviceTensor(client, x.nbytes + 8) as sink:
        x_view, y_view = source.upload(x, offset), sink.view((rows, 3), offset)
        for given in (x_view, x):
            sink.upload(np.zeros(sink.size, np.uint8))
            assert DeviceCall(model, {"x": given}, {"y": y_view}).run() == [(rows, 3)]
            assert_close(sink.download(y_view), expected)
            whole = sink.download()
            assert not whole[:offset].any()
            assert not whole[offset + y_view.nbytes :].any()
        DeviceCall(model, {"x": x_view}, {"y": on_host}).run()
        assert_close(on_host, expected)


@pytest.mark.parametrize("rows", [1, 9])
def test_rows_need_not_be_on_the_first_axis(client, rows):
    inputs = {"x": numbers(2, rows, 5), "scale": numbers(5)}
    with DeviceTensor(client, 4096) as held:
        views = {"x": held.upload(inputs["x"]), "scale": held.upload(inputs["scale"], 1024)}
        y = held.view((2, rows, 5), 2048)
        DeviceCall(client.model("steps"), views, {"y": y}).run()
        assert_close(held.download(y), reference(MODELS["steps"])(inputs)["y"])


def test_an_input_that_decides_a_shape_must_be_on_the_host(client):
    x, shape, model = numbers(6), np.array([2, 3]), client.model("reshape")
    with DeviceTensor(client, 4096) as held:
        outputs = {"y": held.view((6,), 2048)}
        assert DeviceCall(model, {"x": held.upload(x), "shape": shape}, outputs).run() == [(2, 3)]
        call = DeviceCall(model, {"x": x, "shape": held.upload(shape)}, outputs)
        assert "in host memory" in refusal("unsupported", call.run)


def test_a_call_stays_inside_its_tensors(client):
    model = client.model("dense")
    with DeviceTensor(client, 256) as held:
        x, y = held.view((4, 5)), held.view((4, 3), 208)
        for source, sink, why in [
            (held.view((4, 5), 177), y, "input 'x': 80 bytes at offset 177 do not fit"),
            (held.view((4, 5), 2**64 - 16), y, "do not fit"),
            (x, held.view((4, 3), 209), "output 'y': 48 bytes at offset 209 do not fit"),
            (x, held.view((11,), 128), "needs 48 bytes, got 44"),
            (x, held.view((4, 3), 64), "overlaps"),
        ]:
            assert why in refusal("invalid", DeviceCall(model, {"x": source}, {"y": sink}).run)
        DeviceCall(model, {"x": x}, {"y": y}).run()


def uses(held):
    y = np.empty((1, 3), np.float32)
    call = DeviceCall(held.client.model("dense"), {"x": held.view((1, 5))}, {"y": y})
    return [held.download, lambda: held.upload(y), call.run, held.free]


def test_a_freed_or_foreign_handle_is_an_error(daemon, client):
    with DeviceTensor(client, 64), DeviceTensor(daemon.connect(), 64) as theirs:
        freed, foreign = DeviceTensor(client, 64), copy.copy(theirs)
        foreign.client = client
        freed.free()
        with DeviceTensor(client, 64) as later:
            assert later.handle > freed.handle
            for use in uses(freed) + uses(foreign):
                assert "has no device tensor" in refusal("invalid", use)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_tensor_from_before_a_restart_is_reported_as_lost(start_daemon, shared_memory):
    daemon = start_daemon({"dense": MODELS["dense"]})
    client = daemon.connect(shared_memory)
    old = DeviceTensor(client, 64)
    old_uses = uses(old)
    daemon.kill()
    refusal("lost", old.download)
    daemon.start()
    with DeviceTensor(client, 64) as new:
        assert new.handle != old.handle
        for use in old_uses:
            refusal("lost", use)
        assert not new.download().any()


def test_the_status_and_the_metrics_say_who_holds_what(daemon):
    with daemon.connect() as client, DeviceTensor(client, 3 * MIB), DeviceTensor(client, MIB):
        client.buffer([2 * MIB], np.uint8)
        status = client.report("status")
        (holder,) = (each for each in status["clients"] if each["tensors"])
        assert (holder["pid"], holder["tensors"]) == (os.getpid(), 2)
        assert (holder["tensor_bytes"], holder["pinned_bytes"]) == (4 * MIB, 2 * MIB)
        assert status["pool"]["tensor_bytes"] == 4 * MIB
        assert daemon.metric("gpud_client_tensor_bytes") == 4 * MIB
        assert daemon.metric("gpud_pool_tensor_bytes") == 4 * MIB
        row = [str(os.getpid()), *holder["name"].split(), "2", "4.0", "MiB", "0", "2.0", "MiB"]
        assert row in [line.split()[1:] for line in daemon.cli("status").stdout.splitlines()]


def test_a_client_is_held_to_its_limits_and_holds_up_no_other(start_daemon, tmp_path):
    settings = tmp_path / "gpud.ini"
    settings.write_text("[device]\nclient-memory-limit = 8M\nclient-pinned-limit = 1M\n")
    daemon = start_daemon(flags=["--config", settings])
    client, data = daemon.connect(), np.ones(6 * MIB, np.uint8)
    assert "limit of 8.0 MiB" in refusal("no_memory", DeviceTensor, client, 8 * MIB + 1)
    assert "limit is 1.0 MiB" in refusal("no_memory", client.buffer, [MIB])
    with ThreadPoolExecutor() as threads:
        with DeviceTensor(client, data.size) as first:
            assert "holds 6.0 MiB" in refusal("busy", DeviceTensor, client, 3 * MIB, 0, False)
            second = threads.submit(DeviceTensor, client, 3 * MIB)
            await_pool(client, lambda now: now["waiting_allocations"] == 1)
            DeviceTensor(daemon.connect(), 8 * MIB, wait=False).free()
            first.upload(data)  # Through the socket, since no scratch region fits.
            assert np.array_equal(first.download(), data)
        second.result().free()


def test_an_allocation_that_timed_out_leaves_no_tensor(start_daemon):
    daemon = start_daemon()
    with daemon.paused():
        refusal("timeout", DeviceTensor, daemon.client, MIB, 0.2)
    with DeviceTensor(daemon.client, 1):
        await_pool(daemon.client, lambda now: now["tensor_bytes"] == 1)
