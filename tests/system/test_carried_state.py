"""Recurrent state on the daemon, and calls with device tensors that share batches."""

import contextlib

import numpy as np
import pytest

from five_failures import await_pool
from harness import assert_close, make_model, node, reference, refusal, tensor
from harness.device import DeviceCall, DeviceTensor
from harness.state import State

CARRIED = {"h_next": "h", "count_next": "count"}


def recurrent(seed=0):
    """A token outside its table fails the call."""
    random = np.random.default_rng(seed)
    nodes = [
        node("Gather", "table token", "e"),
        node("MatMul", "h w", "m"),
        node("Add", "m e", "s"),
        node("Tanh", "s", "h_next"),
        node("Add", "count token", "count_next"),
        node("Neg", "h_next", "y"),
    ]
    inputs = [tensor("h", ["n", 5]), tensor("token", ["n"], np.int64)]
    outputs = [tensor("h_next", ["n", 5]), tensor("y", ["n", 5])]
    return make_model(
        nodes,
        [*inputs, tensor("count", ["n"], np.int64)],
        [*outputs, tensor("count_next", ["n"], np.int64)],
        {
            "table": random.normal(size=(9, 5)).astype("f"),
            "w": random.normal(size=(5, 5)).astype("f") / 3,
        },
    )


class OnHost:
    def __init__(self, rows=1):
        self.run, self.rows = reference(recurrent()), rows
        self.reset()

    def reset(self):
        self.values = {"h": np.zeros((self.rows, 5), "f"), "count": np.zeros(self.rows, np.int64)}

    def step(self, inputs):
        answer = self.run(self.values | inputs)
        self.values = {name: answer[output] for output, name in CARRIED.items()}
        return answer["y"]

    def check(self, state):
        for name, value in self.values.items():
            assert_close(state.read(name), value)


def tokens(*values):
    return {"token": np.int64(values)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({"net": recurrent()}, device=device)


@pytest.fixture(params=["lanes", "socket"])
def client(daemon, request):
    with daemon.connect(shared_memory=request.param == "lanes") as connected:
        connected.model("net").infer(OnHost().values | tokens(0))
        yield connected


@pytest.mark.parametrize("rows", [1, 3])
def test_it_equals_the_host_over_many_steps_with_resets(client, rows):
    host, random = OnHost(rows), np.random.default_rng(0)
    with State(client.model("net"), CARRIED, rows) as state:
        host.check(state)
        for step in range(1000 if rows == 1 else 50):
            if step % 37 == 36:
                state.reset()
                host.reset()
            inputs = tokens(*random.integers(0, 9, rows))
            assert_close(state.step(inputs)["y"], host.step(inputs))
        host.check(state)


def test_actors_share_batches_and_one_that_fails_keeps_its_state(daemon):
    model = daemon.model("net")
    with contextlib.ExitStack() as stack:
        actors = [(stack.enter_context(State(model, CARRIED)), OnHost()) for _ in range(8)]
        for i, (state, host) in enumerate(actors):
            state.step(tokens(i))
            host.step(tokens(i))
        for state, host in actors[:2]:
            state.reset()
            host.reset()
        sent = [tokens(99 if i == 4 else 8 - i) for i in range(8)]
        calls = [(model, state.make_call(sent[i])) for i, (state, _) in enumerate(actors)]
        before = daemon.model_report("net")["batches"]
        answers = daemon.call_together(calls)
        assert daemon.model_report("net")["batches"] - before <= 3
        assert answers[4].status == "invalid"
        for i, (state, host) in enumerate(actors):
            if i != 4:
                assert_close(answers[i]["y"], host.step(sent[i]))
            host.check(state)


def test_a_call_that_timed_out_changes_nothing_even_if_it_runs_later(daemon, client):
    host = OnHost()
    with State(client.model("net"), CARRIED) as state:
        assert_close(state.step(tokens(1))["y"], host.step(tokens(1)))
        with daemon.paused():
            assert refusal(state.step, tokens(2), 0.05).status == "timeout"
        assert_close(state.step(tokens(3))["y"], host.step(tokens(3)))
        host.check(state)


def test_it_can_be_copied_and_set(client):
    model, host = client.model("net"), OnHost()
    with State(model, CARRIED) as first, State(model, CARRIED) as second:
        start = {"h": np.ones((1, 5), "f")} | tokens(4)
        assert_close(first.step(start)["y"], host.step(start))
        second.copy_from(first)
        first.step(tokens(1))
        assert_close(second.step(tokens(2))["y"], host.step(tokens(2)))
        first.reset()
        second.copy_from(first)
        OnHost().check(second)
        with State(model, CARRIED, rows=2) as wider:
            assert "differ" in refusal(wider.copy_from, first).message


def test_misuse_is_refused_by_name(client):
    model = client.model("net")
    assert "no output named 'z'" in refusal(State, model, {"z": "h"}).message
    assert "no input named 'z'" in refusal(State, model, {"y": "z"}).message
    assert "cannot feed" in refusal(State, model, {"y": "count"}).message
    assert "twice" in refusal(State, model, {"y": "h", "h_next": "h"}).message
    with State(model, CARRIED) as state, client.queue() as queue:
        assert "carries no input" in refusal(state.read, "token").message
        assert refusal(state.step, {}).status == "invalid"
        queue.submit_call(model, state.make_call(tokens(5)))
        assert "in use" in refusal(state.step, tokens(1)).message
        queue.collect_all()
        assert state.read("count") == 5


def test_new_weights_keep_it_and_a_restart_loses_it(start_daemon):
    daemon, host = start_daemon({"net": recurrent()}), OnHost()
    client = daemon.connect()
    state = State(client.model("net"), CARRIED)
    state.step(tokens(1))
    host.step(tokens(1))
    client.load("net", recurrent(seed=1))
    host.run = reference(recurrent(seed=1))
    assert_close(state.step(tokens(2))["y"], host.step(tokens(2)))
    daemon.restart()
    assert refusal(state.step, tokens(1)).status == "lost"
    assert refusal(state.read, "h").status == "lost"
    state.model = client.model("net")
    state.reset()
    assert_close(state.step(tokens(3))["y"], OnHost().step(tokens(3)))


def test_it_counts_against_the_quota_and_goes_with_its_connection(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text("[device]\nclient-memory-limit = 1M\n")
    daemon = start_daemon({"net": recurrent()}, flags=["--config", tmp_path / "gpud.ini"])
    with daemon.connect() as client:
        State(client.model("net"), CARRIED, rows=10_000)
        assert client.report("status")["pool"]["tensor_bytes"] == 2 * 10_000 * 28
        assert refusal(State, client.model("net"), CARRIED, 10_000, False).status == "busy"
    await_pool(daemon.client, lambda pool: pool["tensor_bytes"] == 0)


def test_a_small_tensor_is_zeros_however_it_is_first_used(client):
    model, host = client.model("net"), OnHost()
    on_host = host.values | tokens(3)
    expected = host.step(tokens(3))

    def reused(size):
        with DeviceTensor(client, size) as dirty:
            dirty.upload(np.full(size, 0x55, np.uint8))
        return DeviceTensor(client, size)

    with reused(20) as read:
        assert not read.download().any()
    with reused(20) as h, reused(20) as whole, reused(40) as half:
        outputs = {"y": whole.view((1, 5)), "h_next": half.view((1, 5))}
        DeviceCall(model, on_host | {"h": h.view((1, 5))}, outputs).run()
        assert_close(whole.download(outputs["y"]), expected)
        assert_close(half.download(half.view((2, 5))), np.concatenate([-expected, 0 * expected]))
    with reused(20) as failed:
        call = DeviceCall(model, on_host | tokens(99), {"y": failed.view((1, 5))})
        assert refusal(call.run).status == "invalid"
        assert 0x55 not in failed.download()
