"""Large calls from ordinary memory, which run while the library is still copying them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import make_model, node, refusal, tensor

WIDTH = 30_011


def adder(shape):
    nodes = [node("Gather", "table i", "e"), node("Add", "a b", "s"), node("Add", "s e", "y")]
    inputs = [tensor("a", shape), tensor("b", shape), tensor("i", ["n"], np.int64)]
    return make_model(nodes, inputs, [tensor("y", shape)], {"table": np.float32([[0], [1]])})


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    started = start_module_daemon({"interleaved": adder([2, "n", WIDTH])}, device=device)
    started.client.load("rows", adder(["n", WIDTH]), max_batch=5)
    return started


def inputs_of(seed, *shape):
    a, b = np.random.default_rng(seed).random((2, *shape, WIDTH), np.float32)
    return {"a": a, "b": b, "i": np.zeros(shape[-1], np.int64)}


def test_a_call_may_have_more_large_inputs_than_one_launch_moves(daemon):
    names = [f"x{i}" for i in range(19)]
    ports = [tensor(name, [70_001]) for name in names], [tensor("y", [19 * 70_001])]
    model = make_model([node("Concat", " ".join(names), "y", axis=0)], *ports)
    daemon.client.load("joiner", model)
    parts = np.random.default_rng(0).random((19, 70_001), np.float32)
    joined = daemon.model("joiner").infer(dict(zip(names, parts, strict=True)))["y"]
    assert np.array_equal(joined, parts.ravel())


@pytest.mark.threaded
@pytest.mark.parametrize(("name", "shape"), [("rows", (67,)), ("interleaved", (2, 23))])
def test_no_row_runs_before_it_is_copied(daemon, name, shape):
    model = daemon.model(name)

    def check(seed):
        inputs = inputs_of(seed, *shape)
        assert np.array_equal(model.infer(inputs)["y"], inputs["a"] + inputs["b"])

    for seed in range(4):
        check(seed)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(4, 10)))


def test_one_that_fails_or_is_submitted_ends_like_any_other(daemon):
    model, inputs = daemon.model("rows"), inputs_of(0, 67)
    assert "out of range" in refusal(model.infer, inputs | {"i": inputs["i"] + 5}).message
    assert "expected int64" in refusal(model.infer, inputs | {"i": np.zeros(67, "f")}).message
    with daemon.client.queue() as queue:
        queue.submit(model, inputs)
        assert np.array_equal(queue.collect_all()[0]["y"], inputs["a"] + inputs["b"])


@pytest.mark.threaded
@pytest.mark.parametrize("cache_bytes", [0, 2**23])
def test_large_rows_of_many_calls_are_copied_to_their_own_places(daemon, cache_bytes):
    """Helpers share these copies. With a cache, a third of the rows are left out."""
    name, width = f"medium{cache_bytes}", 5000
    daemon.client.load(name, adder(["n", width]), result_cache=cache_bytes)
    model, random = daemon.model(name), np.random.default_rng(0)
    with daemon.client.queue() as queue:
        for round_number in range(4):
            rows = random.random((16, 2, 1, width), np.float32)[random.permutation(24) % 16]
            # The first round asks the daemon for shared memory.
            with daemon.paused() if round_number else contextlib.nullcontext():
                for a, b in rows:
                    queue.submit(model, {"a": a, "b": b, "i": np.zeros(1, np.int64)})
            assert np.array_equal([answer["y"] for answer in queue.collect_all()], rows.sum(1))
