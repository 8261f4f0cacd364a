"""The result cache: by row, by version, by user, and never for a sample."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import (
    Client,
    assert_outputs_close,
    free_address,
    make_model,
    node,
    reference,
    refusal,
    tensor,
)

MIB = 2**20
RANDOM = np.random.default_rng(0)


def network(scale=1.0, width=6):
    """An index outside its table fails the call."""
    nodes = [node("Gather", "table i", "e"), node("Mul", "x k", "y"), node("Add", "y e", "z")]
    weights = {"k": np.float32(scale), "table": np.arange(4, dtype="f")[:, None]}
    inputs = [tensor("x", ["n", width]), tensor("i", ["n"], np.int64)]
    return make_model(nodes, inputs, [tensor(name, ["n", width]) for name in "yz"], weights)


def positions(*numbers, width=6):
    x = np.ones((len(numbers), width), "f")
    x[:, -1] = numbers
    return {"x": x, "i": np.int64(numbers) % 4}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device, http=True)


class Cached:
    def __init__(self, daemon, name, model, **settings):
        daemon.client.load(name, model, result_cache=MIB, **settings)
        self.daemon, self.name, self.model = daemon, name, daemon.model(name)
        self.expect = reference(model)

    def check(self, inputs, model=None):
        assert_outputs_close((model or self.model).infer(inputs), self.expect(inputs))

    def counts(self):
        """The rows that were not computed, and those that were."""
        report = self.daemon.model_report(self.name)
        return report["cache_hits"], report["units"]


def test_each_row_is_computed_once(daemon):
    net = Cached(daemon, "rows", network(), max_batch=8)
    net.check(positions(1, 2, 1, 1, 3))
    assert net.counts() == (2, 3)
    net.check(positions(3, 2))
    assert (net.counts(), daemon.model_report("rows")["batches"]) == ((4, 3), 1)
    assert list(net.model.infer(positions(2), ["z"])) == ["z"]
    net.check(positions(1) | {"i": np.int64([0])})
    assert net.counts() == (5, 4)
    seen, total = {1, 2, 3}, 9
    for _ in range(60):
        numbers = RANDOM.integers(0, 200, RANDOM.integers(1, 9))
        net.check(positions(*numbers))
        seen, total = seen | set(numbers), total + len(numbers)
    net.check(positions(*sorted(seen)))
    assert net.counts() == (total - 1, len(seen) + 1)
    assert daemon.metric("gpud_result_cache_hits_total") == total - 1
    assert daemon.metric("gpud_result_cache_misses_total") == len(seen) + 1


def test_equal_rows_that_wait_together_are_computed_once_and_a_failure_is_not_kept(daemon):
    net = Cached(daemon, "together", network())
    net.check(positions(1))
    bad = positions(7) | {"i": np.int64([9])}
    calls = [positions(1, 5), bad, positions(5), positions(6), bad, positions(6, 1), positions(8)]
    outcomes = daemon.call_together([(net.model, net.model.make_call(x, None, 0)) for x in calls])
    for outcome, inputs in zip(outcomes, calls, strict=True):
        if inputs is bad:
            assert outcome.status == "invalid"
        else:
            assert_outputs_close(outcome, net.expect(inputs))
    assert net.counts() == (5, 5)
    assert refusal(net.model.infer, bad).status == "invalid"


@pytest.mark.parametrize("width", [6, 140, 17_000])
def test_the_library_hashes_rows_as_the_daemon_does(daemon, width):
    """The library hashes only after a first answer. Two rows of 140 almost fill a slot."""
    net = Cached(daemon, f"hashed{width}", network(width=width))
    over_socket = daemon.connect(shared_memory=False).model(net.name)
    net.check(positions(1, width=width))
    net.check(positions(2, 3, width=width))
    net.check(positions(3, 4, width=width), over_socket)
    net.check(positions(4, 1, 2, width=width))
    assert net.counts() == (4, 4)


def check_exactly(net, inputs):
    assert np.array_equal(net.model.infer(inputs)["z"], inputs["x"] + inputs["i"][:, None])


@pytest.mark.threaded
@pytest.mark.parametrize(("kinds", "shared_memory"), [(12, True), (12, False), (100, True)])
def test_many_callers_of_large_rows_get_right_answers(daemon, kinds, shared_memory):
    """Helpers compare such rows, and hash those from a socket. The cache holds 28 of them."""
    net = Cached(daemon, f"large{kinds}{shared_memory}", network(width=3000))
    net.model = daemon.connect(shared_memory=shared_memory).model(net.name)
    draws = [RANDOM.integers(0, kinds, RANDOM.integers(1, 5)) for _ in range(400)]
    bad = positions(7, width=3000) | {"i": np.int64([9])}

    def call(numbers):
        check_exactly(net, positions(*numbers, width=3000))
        if numbers[0] == 0:
            assert refusal(net.model.infer, bad).status == "invalid"

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, draws))
    rows, (hits, _) = sum(map(len, draws)), net.counts()
    assert hits > (0.8 * rows if kinds == 12 else 0)


def test_a_caller_that_rewrites_its_input_meanwhile_misleads_no_other(daemon):
    net, width = Cached(daemon, "rewritten", network(width=3000)), 3000
    x = daemon.client.buffer((1, width))
    with daemon.client.queue() as queue:
        for number in range(0, 400, 4):
            for _ in range(4):
                queue.submit(net.model, {"x": x, "i": np.int64([0])})
                x[:] = positions(number, width=width)["x"]
                x[0, -1] += 4
            queue.collect_all()
            check_exactly(net, positions(number, number + 4, width=width))


def test_top_shows_the_share_of_hits(daemon):
    net = Cached(daemon, "watched", network())
    net.check(positions(1))
    with ThreadPoolExecutor() as pool:
        top = pool.submit(daemon.cli, "top", "--json", "--seconds", "0.5")
        while not top.done():
            net.check(positions(1))
    shown = next(m for m in json.loads(top.result().stdout)["models"] if m["name"] == "watched")
    assert shown["cache_hit_percent"] == 100
    assert "cached %" in daemon.cli("top", "--seconds", "0.01").stdout


def test_no_answer_comes_from_an_older_version(daemon):
    net = Cached(daemon, "versions", network())
    for scale in (2, 3, 4):
        net.check(positions(1))
        daemon.client.load(
            "versions", {"k": np.float32(scale), "table": np.float32([[0], [1], [2], [3]])}
        )
        net.expect = reference(network(scale))
        net.check(positions(1))
    assert net.counts() == (2, 4)


def test_a_full_cache_drops_its_oldest_rows(daemon):
    net = Cached(daemon, "full", network(width=5000))
    for first in range(0, 200, 25):
        net.check(positions(*range(first, first + 25), first, width=5000))
    hits, _ = net.counts()
    net.check(positions(199, 0, width=5000))
    assert net.counts()[0] == hits + 1
    huge = Cached(daemon, "huge", network(width=100_000))
    huge.check(positions(1, 1, width=100_000))
    assert huge.counts() == (0, 2)


def test_a_sampled_output_is_drawn_afresh(daemon):
    nodes = [
        node("RandomUniformLike", "x", "r"),
        node("MatMul", "r w", "draw"),
        node("MatMul", "x w", "y"),
    ]
    outputs = [tensor("draw", ["n", 6]), tensor("y", ["n", 6])]
    model = make_model(nodes, [tensor("x", ["n", 6])], outputs, {"w": np.eye(6, dtype="f")})
    net, x = Cached(daemon, "sampler", model), {"x": np.ones((2, 6), "f")}
    assert all((net.model.infer(x, ["y"])["y"] == 1).all() for _ in range(2))
    draws = [net.model.infer(x)["draw"] for _ in range(3)]
    assert len(np.unique(draws)) == 3 * 2 * 6


def test_it_is_off_unless_set_and_survives_a_restart(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text(
        "[model configured]\nresult-cache = 2M\nreproducible = yes\n"
    )
    address = free_address()
    flags = ["--config", tmp_path / "gpud.ini", "--state", tmp_path / "state", "--listen", address]
    daemon = start_daemon({"configured": network(), "plain": network()}, flags=flags)
    daemon.client.load("loaded", network(), result_cache=MIB)
    assert (
        refusal(lambda: daemon.client.load("tiny", network(), result_cache=9)).status == "invalid"
    )
    daemon.restart()
    with Client(address) as same_user:
        for name, hits in {"configured": 1, "plain": 0, "loaded": 1}.items():
            daemon.model(name).infer(positions(1))
            same_user.model(name).infer(positions(1))
            assert daemon.model_report(name)["cache_hits"] == hits
    assert [daemon.model_report(name)["reproducible"] for name in ("configured", "plain")] == [
        True,
        False,
    ]
