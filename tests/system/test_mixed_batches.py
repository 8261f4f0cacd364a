"""Models and versions that differ only in their weights share batches, but never answers."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import (
    TOLERANCES,
    GpudError,
    assert_outputs_close,
    make_model,
    node,
    normal,
    reference,
    tensor,
)
from harness.state import State, infer_seeded, seeded_call
from survival import wait_until

PLAYERS, WIDTH, WORDS = 6, 64, 10
NUMBERS = itertools.count()  # A name's counters outlast its model.


def policy(seed):
    """Small layers around a state, with a gather that can fail and a sampled output."""
    shapes = {"table": (WORDS, WIDTH), "w": (WIDTH, WIDTH), "b": (WIDTH,), "head": (WIDTH, 7)}
    weights = {name: normal(seed, *shape, scale=0.2) for name, shape in shapes.items()}
    nodes = [
        node("Gather", "table word", "meaning"),
        node("Add", "meaning h", "sum"),
        node("Gemm", "sum w b", "product"),
        node("Tanh", "product", "h_next"),
        node("MatMul", "h_next head", "y"),
        node("RandomUniformLike", "y", "noise"),
    ]
    inputs = [tensor("word", ["n"], np.int64), tensor("h", ["n", WIDTH])]
    outputs = [tensor("y", ["n", 7]), tensor("h_next", ["n", WIDTH]), tensor("noise", ["n", 7])]
    return make_model(nodes, inputs, outputs, weights)


def board(seed):
    """A residual tower, and a depthwise convolution."""
    shapes = [(64, 3, 3, 3), (64, 64, 3, 3), (64, 64, 3, 3), (64, 1, 3, 3)]
    weights = {f"w{i}": normal(9 * seed + i, *shape, scale=0.1) for i, shape in enumerate(shapes)}
    weights["head"] = normal(seed, 64 * 9, 5, scale=0.1)
    nodes = [
        node("Conv", "x w0", "p0", pads=[1] * 4),
        node("Relu", "p0", "a0"),
        node("Conv", "a0 w1", "p1", pads=[1] * 4),
        node("Relu", "p1", "a1"),
        node("Conv", "a1 w2", "p2", pads=[1] * 4),
        node("Add", "p2 a0", "sum"),
        node("Relu", "sum", "a2"),
        node("Conv", "a2 w3", "p3", pads=[1] * 4, group=64),
        node("Flatten", "p3", "flat"),
        node("MatMul", "flat head", "y"),
    ]
    return make_model(nodes, [tensor("x", ["n", 3, 3, 3])], [tensor("y", ["n", 5])], weights)


def attention(seed):
    weights = {f"w{name}": normal(9 * seed + ord(name), 32, 32, scale=0.15) for name in "qkv"}
    nodes = [node("MatMul", f"x w{name}", name) for name in "qkv"]
    nodes += [
        node("Transpose", "k", "keys", perm=[0, 2, 1]),
        node("MatMul", "q keys", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares v", "y"),
    ]
    return make_model(nodes, [tensor("x", ["n", 20, 32])], [tensor("y", ["n", 20, 32])], weights)


def recurrent(seed):
    weights = {name: normal(9 * seed + ord(name), 1, 96, 32, scale=0.2) for name in "wr"}
    nodes = [node("GRU", "x w r", "all y", hidden_size=32)]
    return make_model(nodes, [tensor("x", [12, "n", 32])], [tensor("y", [1, "n", 32])], weights)


class League:
    """Models of one network with different weights. Only the even ones get `settings`."""

    def __init__(self, daemon, network, **settings):
        self.daemon, self.client = daemon, daemon.client
        self.names = [f"player{next(NUMBERS)}" for _ in range(PLAYERS)]
        self.exact = [reference(network(i)) for i in range(PLAYERS)]
        for i, name in enumerate(self.names):
            own = {key: value for key, value in settings.items() if i % 2 == 0}
            self.client.load(name, network(i), max_batch=32, **own)
        self.models = [self.client.model(name) for name in self.names]
        # A client cannot get more shared memory while the daemon is paused.
        with self.client.queue() as queue:
            for model in self.models * 6:
                queue.submit(model, self.inputs(1000, rows=2))
            queue.collect_all()

    def inputs(self, seed, rows=1):
        return {
            port.name: normal(seed, *(rows if size < 0 else size for size in port.shape))
            if port.dtype == np.float32
            else (seed + np.arange(rows)) % WORDS
            for port in self.models[0].inputs
        }

    def total(self, key):
        reports = self.client.report("models")["models"]
        return sum(report[key] for report in reports if report["name"] in self.names)

    def play(self, inputs, outputs=None):
        """The players take the inputs in turn."""
        models = [self.models[i % len(self.models)] for i in range(len(inputs))]
        return self.daemon.call_together(
            [(m, m.make_call(x, outputs, 0)) for m, x in zip(models, inputs, strict=True)]
        )

    def until_mixed(self, play):
        """Returns what `play` gave when every model had a part in a mixed batch."""
        results = []

        def mixes():
            before = self.total("mixed_batches")
            results.append(play())
            return self.total("mixed_batches") >= before + len(self.models) - 1

        assert wait_until(mixes), self.daemon.log()
        return results[-1]

    def check(self, inputs, answers):
        for i, (x, answer) in enumerate(zip(inputs, answers, strict=True)):
            expected = {"y": self.exact[i % len(self.exact)](x)["y"]}
            assert_outputs_close({"y": answer["y"]}, expected, TOLERANCES["fp16"])


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device, precision="fp16", http=True)


@pytest.fixture
def start_league(daemon):
    yield functools.partial(League, daemon)
    for report in daemon.client.report("models")["models"]:
        daemon.client.unload(report["name"])
    assert "cannot share batches" not in daemon.log()
    assert "wrong results" not in daemon.log()


@pytest.mark.parametrize("network", [policy, board, attention, recurrent])
def test_each_call_gets_its_own_models_answer(start_league, network):
    league = start_league(network)
    for count in (PLAYERS, 2 * PLAYERS + 1, 5 * PLAYERS):
        inputs = [league.inputs(i, rows=1 + i % 5 // 3) for i in range(count)]
        league.check(inputs, league.until_mixed(functools.partial(league.play, inputs)))


def test_each_model_counts_its_own_share(start_league, daemon):
    league = start_league(policy)
    inputs = [league.inputs(i, rows=1 + i) for i in range(PLAYERS)]
    league.until_mixed(lambda: league.play(inputs))
    before = [daemon.model_report(name) for name in league.names]
    league.play(inputs)
    for i, name in enumerate(league.names):
        now = daemon.model_report(name)
        assert [now[key] - before[i][key] for key in ("batches", "units")] == [1, 1 + i]
    assert daemon.metric("gpud_mixed_batches_total") >= league.total("mixed_batches")


def test_a_fault_and_an_overflow_touch_only_their_own_calls(start_league, daemon):
    league = start_league(policy)
    inputs = [league.inputs(i) for i in range(2 * PLAYERS)]
    league.until_mixed(lambda: league.play(inputs))
    inputs[3]["h"][0, 0] = 1e6
    answers = league.play([*inputs, {**inputs[0], "word": np.array([WORDS])}])
    assert isinstance(failure := answers.pop(), GpudError) and failure.status == "invalid"
    league.check(inputs, answers)
    assert daemon.metric("gpud_fp16_overflows_total") == 1


def test_a_seed_decides_the_draws_and_calls_without_one_all_differ(start_league):
    league = start_league(policy)
    x = league.inputs(0, rows=2)
    answers = league.until_mixed(lambda: league.play([x] * PLAYERS))
    assert len({row.tobytes() for answer in answers for row in answer["noise"]}) == 2 * PLAYERS
    players = list(enumerate(league.models))
    answers = league.until_mixed(
        lambda: league.daemon.call_together(
            [(model, seeded_call(model, x, i)) for i, model in players]
        )
    )
    for i, model in players:
        assert np.array_equal(answers[i]["noise"], infer_seeded(model, x, i)["noise"])


def test_states_are_carried(start_league):
    league = start_league(policy)
    states = [State(model, {"h_next": "h"}) for model in league.models]
    inputs = [{"word": np.array([i]), "h": np.zeros((1, WIDTH), "f")} for i in range(PLAYERS)]

    def two_steps():
        for state in states:
            state.reset()
        for _ in range(2):
            words = zip(states, inputs, strict=True)
            last = league.daemon.call_together(
                [(s.model, s.make_call({"word": x["word"]})) for s, x in words]
            )
        return last

    league.until_mixed(lambda: league.play(inputs))
    answers = league.until_mixed(two_steps)
    pairs = zip(league.exact, inputs, strict=True)
    league.check([{**x, "h": exact(x)["h_next"]} for exact, x in pairs], answers)


def test_each_model_keeps_its_own_result_cache_or_none(start_league, daemon):
    league = start_league(policy, result_cache=2**20)
    league.until_mixed(lambda: league.play([league.inputs(0)] * PLAYERS))
    inputs = [league.inputs(1)] * (2 * PLAYERS) + [league.inputs(2)] * PLAYERS
    for expected_hits in (1, 4):
        league.check(inputs, league.play(inputs, ["y"]))
        hits = [daemon.model_report(name)["cache_hits"] for name in league.names]
        assert hits == [expected_hits, 0] * (PLAYERS // 2)


def test_a_reproducible_model_runs_apart(start_league, daemon):
    league = start_league(policy, reproducible=True)
    inputs = [league.inputs(i) for i in range(PLAYERS)]
    assert wait_until(lambda: league.play(inputs) and league.total("mixed_batches"))
    assert not any(daemon.model_report(name)["mixed_batches"] for name in league.names[::2])


def test_the_others_go_on_mixing_whichever_model_is_unloaded(start_league, daemon):
    league = start_league(policy)
    while len(league.models) > 1:
        inputs = [league.inputs(i) for i in range(len(league.models))]
        league.check(inputs, league.until_mixed(functools.partial(league.play, inputs)))
        daemon.client.unload(league.names.pop())
        del league.models[-1], league.exact[-1]


@pytest.mark.threaded
def test_every_answer_is_its_versions_while_weights_change(start_league, daemon):
    league = start_league(policy)
    x = league.inputs(0)
    league.until_mixed(lambda: league.play([x] * PLAYERS))
    expected, rounds = [exact(x)["y"] for exact in league.exact], 4

    def call(i):
        version = 0
        while version <= rounds:
            answer, version = league.models[i % PLAYERS].infer_with_version(x)
            own = {"y": expected[(i + version - 1) % PLAYERS]}
            assert_outputs_close({"y": answer["y"]}, own, TOLERANCES["fp16"])

    with ThreadPoolExecutor(2 * PLAYERS) as pool:
        callers = [pool.submit(call, i) for i in range(2 * PLAYERS)]
        for step in range(1, rounds + 1):
            for i, name in enumerate(league.names):
                daemon.client.load(name, policy((i + step) % PLAYERS), max_batch=32)
        for caller in callers:
            caller.result()
