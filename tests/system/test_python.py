"""The Python package."""

import asyncio
import contextlib
import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from binding import gpud
from harness import make_model, node, tensor
from harness.programs import PATIENCE_S
from onnx_text import parse
from survival import wait_until

X = np.arange(8, dtype=np.float32).reshape(2, 4)
ROWS = ["n", 4]


def scaler(factor):
    weights = {"k": np.full(4, factor, np.float32)}
    return make_model([node("Mul", "x k", "y")], [tensor("x", ROWS)], [tensor("y", ROWS)], weights)


def identity(dtype):
    ports = [[onnx.helper.make_tensor_value_info(name, dtype, ["n"])] for name in "xy"]
    return make_model([node("Identity", "x", "y")], *ports)


MODELS = {
    "double": scaler(2),
    "pair": make_model(
        [node("Add", "a b", "sum"), node("Sub", "a b", "difference")],
        [tensor("a", ROWS), tensor("b", ROWS)],
        [tensor("sum", ROWS), tensor("difference", ROWS)],
    ),
    "bytes": identity(onnx.TensorProto.UINT8),
    "brain": identity(onnx.TensorProto.BFLOAT16),
    "odd": make_model([node("Frobnicate", "x", "y")], [tensor("x", ROWS)], [tensor("y", ROWS)]),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MODELS, flags=["--memory-limit", "256M"])


@pytest.fixture(params=[True, False], ids=["lanes", "socket"])
def client(daemon, request):
    with gpud.connect(daemon.socket, shared_memory=request.param) as client:
        yield client


def tensor_bytes(daemon):
    return daemon.client.report("status")["pool"]["tensor_bytes"]


def test_one_line_makes_a_call(daemon, monkeypatch):
    monkeypatch.setenv("GPUD_SERVER", str(daemon.socket))
    y = gpud.connect().model("double")(X)
    assert (y.dtype, y.flags.writeable, y.tolist()) == (np.float32, True, (2 * X).tolist())


def test_inputs_and_outputs_go_by_position_or_by_name(client):
    pair = client.model("pair")
    assert pair.inputs == (("a", "float32", (None, 4)), ("b", "float32", (None, 4)))
    for answer in (pair(3 * X, X), pair(3 * X, b=X), pair(b=X, a=3 * X)):
        np.testing.assert_array_equal(answer, (4 * X, 2 * X))
    outputs = pair.infer({"b": X, "a": 3 * X}, ["difference"], priority="high", timeout=PATIENCE_S)
    assert (list(outputs), outputs.version) == (["difference"], 1)
    np.testing.assert_array_equal(outputs["difference"], 2 * X)


def test_numbers_are_converted_from_any_layout(client):
    double = client.model("double")
    forms = [X.tolist(), X.astype(int), X.astype(">f4"), np.asfortranarray(X), X[::-1], X[:0]]
    for x in [*forms, np.broadcast_to(X[0], (3, 4))]:
        np.testing.assert_array_equal(double(x), 2 * np.asarray(x))
    assert client.model("bytes")([0.0, 255.0]).tolist() == [0, 255]
    rounded = client.model("brain")([1 + 2**-8, 1 + 3 * 2**-8, np.nan, -np.inf])
    np.testing.assert_array_equal(rounded, np.float32([1, 1 + 2**-6, np.nan, -np.inf]))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda c: c.model("duoble"), gpud.NotFoundError, "'double'"),
        (lambda c: c.model("double", version=9), LookupError, "9"),
        (lambda c: c.model("double", version=-1), ValueError, "version"),
        (lambda c: c.model("odd"), gpud.UnsupportedError, "Frobnicate"),
        (lambda c: c.model("double")(X[:, :3]), gpud.InvalidError, r"got float32 \[2, 3\]"),
        (lambda c: c.model("double")(np.zeros((1,) * 9)), gpud.InvalidError, "8 axes"),
        (lambda c: c.model("double")([[1e39] * 4]), gpud.InvalidError, "element 0 is 1e"),
        (lambda c: c.model("double")("text"), gpud.InvalidError, "expected float32"),
        (lambda c: c.model("bytes")([1, 256]), gpud.InvalidError, "element 1 is 256"),
        (lambda c: c.model("bytes")([0.5]), gpud.InvalidError, "element 0 is 0.5"),
        (lambda c: c.model("brain")([1, 3.4e38]), gpud.InvalidError, "element 1 is 3"),
        (lambda c: c.model("pair")(X), gpud.InvalidError, r"inputs \['a', 'b'\]"),
        (lambda c: c.model("pair")(X, a=X), gpud.InvalidError, r"inputs \['a', 'b'\]"),
        (lambda c: c.model("double").infer({"x": X}, ["z"]), gpud.InvalidError, "'y'"),
        (lambda c: c.model("double").infer({"x": X}, {"y": X[0]}), gpud.InvalidError, "32"),
        (lambda c: c.model("double").infer({"x": X}, {"y": X > 0}), gpud.InvalidError, "bool"),
        (lambda c: c.model("double").infer({"x": X}, priority=1), gpud.InvalidError, "'high'"),
        (lambda c: c.device_tensor(2**40), gpud.NoMemoryError, "iB"),
        (lambda c: c.buffer((-1, 4)), gpud.InvalidError, "shape"),
        (lambda c: c.load("new", b"junk"), gpud.InvalidError, "new"),
        (lambda c: c.load("new", b"", batch=1), TypeError, "max_batch"),
    ],
)
def test_a_mistake_raises_its_own_exception(client, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(client)
    np.testing.assert_array_equal(client.model("double")(X), 2 * X)


def test_no_daemon_is_a_connection_error(daemon):
    with pytest.raises(ConnectionError, match=r"nobody\.sock"):
        gpud.connect(daemon.folder / "nobody.sock")


def test_a_waiting_call_lets_other_threads_run_and_times_out(daemon, client):
    double = client.model("double")
    double(X)
    with ThreadPoolExecutor(1) as pool:
        with daemon.paused():
            waiting = pool.submit(double, X)
            with pytest.raises(TimeoutError):
                double.infer({"x": X}, timeout=0.1)
            assert not waiting.done()
            client.close()
        np.testing.assert_array_equal(waiting.result(), 2 * X)
    with pytest.raises(gpud.InvalidError, match="closed"):
        double(X)


@pytest.mark.threaded
def test_threads_share_a_model(client):
    double = client.model("double")
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(double, [X + i for i in range(400)]))
    np.testing.assert_array_equal(answers, [2 * (X + i) for i in range(400)])


def interrupt(call, handler=signal.default_int_handler):
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            timer.start()
            call()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
    assert caught.value.__context__ is None


def test_ctrl_c_ends_a_wait(daemon, client):
    double = client.model("double")
    double(X)
    ended = []
    with daemon.paused():
        for call in (lambda: double(X), client.status, lambda: gpud.connect(daemon.socket)):
            interrupt(lambda call=call: ended.append(call()))
    assert not ended
    np.testing.assert_array_equal(double(X), 2 * X)


def test_ctrl_c_is_raised_even_if_the_answer_comes_meanwhile(daemon, client):
    def let_it_answer(*arguments):
        daemon.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        signal.default_int_handler(*arguments)

    double = client.model("double")
    double(X)
    pinned_bytes = client.status()["pinned_bytes"]
    for call in (
        lambda: double(X),
        lambda: client.model("double"),
        lambda: client.device_tensor(8),
        lambda: client.buffer(8),
        client.status,
    ):
        with daemon.paused():
            interrupt(lambda call=call: (call(), time.sleep(PATIENCE_S)), let_it_answer)
    assert tensor_bytes(daemon) == 0
    assert wait_until(lambda: client.status()["pinned_bytes"] <= pinned_bytes)


def test_ctrl_c_takes_an_allocation_out_of_the_queue(daemon, client):
    size = client.status()["pool"]["tensor_limit_bytes"] * 2 // 3
    with client.device_tensor(size, "uint8"):
        with pytest.raises(gpud.BusyError):
            client.device_tensor(size, "uint8", wait=False)
        interrupt(lambda: client.device_tensor(size, "uint8"))
    client.device_tensor(size, "uint8").close()


def test_a_forked_child_goes_on_with_its_parents_model(client):
    double = client.model("double")

    def call_both_ways():
        for y in (double(X), asyncio.run(double.call_async(X))):
            np.testing.assert_array_equal(y, 2 * X)

    call_both_ways()
    child = multiprocessing.get_context("fork").Process(target=call_both_ways)
    child.start()
    child.join(PATIENCE_S)
    assert child.exitcode == 0
    call_both_ways()


def test_a_forked_child_closes_a_client_that_has_its_parents_tensors(client):
    with client.to_device(X) as x:
        child = multiprocessing.get_context("fork").Process(target=client.close)
        child.start()
        child.join(PATIENCE_S)
        assert child.exitcode == 0
        np.testing.assert_array_equal(x.numpy(), X)


def test_tasks_wait_together_and_fail_alone(client):
    double = client.model("double")

    async def main():
        calls = [double.call_async(X + i) for i in range(100)]
        calls += [double.infer_async({"x": X}), double.call_async(X[:, :3])]
        return await asyncio.gather(*calls, return_exceptions=True)

    *answers, named, failure = asyncio.run(main())
    np.testing.assert_array_equal(answers, [2 * (X + i) for i in range(100)])
    np.testing.assert_array_equal(named["y"], 2 * X)
    assert isinstance(failure, gpud.InvalidError)


def test_closing_needs_no_garbage_collector(daemon):
    async def fail(model):
        with contextlib.suppress(gpud.InvalidError):
            await model.call_async(X[:, :3])

    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        with gpud.connect(daemon.socket) as client:
            model = client.model("double")
            asyncio.run(fail(model))
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()


def test_a_task_can_be_cancelled_and_is_told_if_its_client_closes(daemon, client):
    double = client.model("double")

    async def main():
        await double.call_async(X)
        with daemon.paused(), pytest.raises(TimeoutError):
            await asyncio.wait_for(double.call_async(X + 1), 0.05)
        np.testing.assert_array_equal(await double.call_async(X), 2 * X)
        with daemon.paused():
            task = asyncio.create_task(double.call_async(X))
            await asyncio.sleep(0)
            client.close()
            with pytest.raises(gpud.CancelledError):
                await task

    asyncio.run(main())


def test_buffers_are_used_in_place_and_outlast_their_views(client):
    with client.buffer((2, 4)) as x, client.buffer((5, 4)) as room:
        x[:] = X
        y = client.model("double").infer({"x": x}, {"y": room})["y"]
    client.close()
    assert np.shares_memory(y, room)
    np.testing.assert_array_equal(y, 2 * X)


def test_device_tensors_chain_calls_and_go_with_their_block_or_client(daemon, client):
    double = client.model("double")
    with client.to_device(X) as x, client.device_tensor((5, 4)) as y:
        assert double.infer({"x": x}, {"y": y})["y"] is y
        np.testing.assert_array_equal(y.numpy(), 2 * X)
        np.testing.assert_array_equal(double(y), 4 * X)
        assert tensor_bytes(daemon) > 0
    assert tensor_bytes(daemon) == 0
    with pytest.raises(gpud.InvalidError, match="closed"):
        double(x)
    kept = client.to_device(X)
    client.close()
    assert tensor_bytes(daemon) == 0
    kept.close()


def test_models_are_loaded_pushed_and_unloaded(client, tmp_path):
    onnx.save(scaler(3), tmp_path / "net.onnx")
    first = client.load("net", tmp_path / "net.onnx", max_batch=7, keep_versions=3)
    second = client.load("net", scaler(4).SerializeToString(), keep_versions=3)
    third = client.push_weights("net", {"k": np.full(4, 5, np.float32)}, persist=False)
    assert [client.model("net", v)(X)[0, 1] for v in (first, second, third)] == [3, 4, 5]
    assert client.model("net").infer({"x": X}).version == third
    client.unload("net")
    assert "net" not in [model["name"] for model in client.models()]


def test_a_change_reaches_every_daemon_of_a_list(start_daemon):
    first, second = start_daemon(), start_daemon()
    with gpud.connect(f"{first.socket}, {second.socket}") as client:
        client.load("net", scaler(3).SerializeToString())
        client.push_weights("net", {"k": np.full(4, 5, np.float32)})
        assert [d.model("net").infer({"x": X})["y"][0, 1] for d in (first, second)] == [5, 5]
        first.cli("unload", "net")
        with pytest.raises(gpud.NotFoundError, match=str(first.socket)):
            client.unload("net")
        assert second.client.report("models") == {"models": []}


def test_a_single_observation_needs_no_axis_of_rows(client):
    double, pair = client.model("double"), client.model("pair")
    for x in (X[1], X[1].tolist(), X[1].astype(np.float64)):
        assert double(x).tolist() == double.infer({"x": x})["y"].tolist() == (2 * X[1]).tolist()
    assert asyncio.run(double.call_async(X[1])).tolist() == (2 * X[1]).tolist()
    assert [y.tolist() for y in pair(X[1], X[:1])] == [[4, 6, 8, 10], [4] * 4]
    place = np.zeros(4, np.float32)
    assert double.infer({"x": X[1]}, {"y": place})["y"] is place
    assert place.tolist() == (2 * X[1]).tolist()


def test_a_scalar_beside_a_batch_of_one_keeps_the_axis_of_rows(client):
    scaled = parse(18, "(float[n, 4] x, float[1] scale) => (float[n, 4] y) { y = Mul(x, scale) }")
    client.load("scaled", scaled.SerializeToString())
    shapes = [client.model("scaled")(x, 2).shape for x in (X[:2], X[:1], X[0])]
    client.unload("scaled")
    assert shapes == [(2, 4), (1, 4), (4,)]


def test_calls_keep_no_reference_to_their_arrays(client):
    pair, x, place = client.model("pair"), X.copy(), np.empty_like(X)
    before = sys.getrefcount(x), sys.getrefcount(place)
    pair(x, x)
    pair(x, X.tolist())
    pair.infer({"a": x, "b": x}, {"sum": place, "difference": None})
    assert list(pair.infer({"a": x, "b": x}, ["sum"] * 40)) == ["sum"]
    for wanted in ({"sum": place, "other": None}, {"sum": place[:1]}):
        with pytest.raises(gpud.InvalidError):
            pair.infer({"a": x, "b": x}, wanted)
    del wanted
    assert (sys.getrefcount(x), sys.getrefcount(place)) == before


def nested_pair(structure):
    model = onnx.ModelProto.FromString(MODELS["pair"].SerializeToString())
    onnx.helper.set_model_props(model, {"gpud.structure": json.dumps(structure)})
    return model.SerializeToString()


def test_a_file_says_how_its_inputs_and_outputs_nest(client):
    inputs = {"obs": {"kind": "dict", "keys": ["left", "right"], "items": [0, 1]}}
    state = {"kind": "namedtuple", "keys": ["h", "c"], "items": [1, None]}
    outputs = {"kind": "dict", "keys": ["total", "state"], "items": [0, state]}
    client.load("nested", nested_pair({"inputs": inputs, "outputs": outputs}))
    model, obs = client.model("nested"), {"right": X, "left": 3 * X}
    for answer in (model(obs), model(obs=obs), model(3 * X, X), asyncio.run(model.call_async(obs))):
        answer = pickle.loads(pickle.dumps(answer))
        np.testing.assert_array_equal((answer["total"], answer["state"].h), (4 * X, 2 * X))
        assert answer["state"].c is None
    np.testing.assert_array_equal(model.infer({"obs": obs})["sum"], 4 * X)
    for wrong in (X, (X, X), {"left": X}, {**obs, "middle": X}):
        with pytest.raises(gpud.InvalidError, match=r"'obs': expected a dictionary of \['left'"):
            model(wrong)

    for wrong in ([], {"inputs": inputs, "outputs": 0}, {"inputs": inputs, "outputs": "text"}):
        client.load("nested", nested_pair(wrong))
        with pytest.raises(gpud.InvalidError, match="'nested': its metadata"):
            client.model("nested")
    with pytest.raises(gpud.InvalidError, match="64"):
        client.load("nested", nested_pair("x" * 70_000))
    client.unload("nested")


def test_clients_and_models_pickle_and_connect_when_first_used(daemon, client):
    with daemon.paused():
        copy, double = pickle.loads(pickle.dumps((client, client.model("double", version=1))))
    assert double.inputs == client.model("double").inputs
    np.testing.assert_array_equal(double(X), 2 * X)
    assert copy.status()["pid"] == client.status()["pid"]
    copy.close()
    with pytest.raises(gpud.InvalidError, match="closed"):
        double(X)
    np.testing.assert_array_equal(client.model("double")(X), 2 * X)


def test_a_pickle_holds_the_token_only_if_asked(daemon):
    token = "a-word-that-is-secret"
    for asked in (False, True):
        with gpud.connect(daemon.socket, token=token, pickle_token=asked) as client:
            assert (token.encode() in pickle.dumps(client.model("double"))) == asked
