"""A seeded call draws the same in any batch, and a reproducible model gives the same bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import make_model, node, tensor
from harness.state import infer_seeded, seeded_call

RANDOM = np.random.default_rng(0)
SAMPLER = make_model(
    [node("RandomUniformLike", "x", "noise"), node("Add", "x noise", "y")],
    [tensor("x", ["n", 8])],
    [tensor("y", ["n", 8])],
)


def rows(count):
    return {"x": np.zeros((count, 8), np.float32)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon({"net": SAMPLER}, device=device)


def test_draws_depend_only_on_the_seed_and_the_row(daemon):
    model = daemon.model("net")
    alone = [infer_seeded(model, rows(3), seed)["y"] for seed in range(4)]
    assert len(np.unique(alone)) == 4 * 3 * 8
    with daemon.client.queue() as queue:
        with daemon.paused():
            for seed in range(4):
                queue.submit(model, rows(1))
                queue.submit_call(model, seeded_call(model, rows(3), seed))
        answers = [answer["y"] for answer in queue.collect_all()]
    assert np.array_equal(answers[1::2], alone)
    assert len(np.unique(answers[::2])) == 4 * 8
    daemon.client.load("split", SAMPLER, max_batch=2)
    split = daemon.connect(shared_memory=False).model("split")
    assert np.array_equal(infer_seeded(split, rows(3), 0)["y"], alone[0])


@pytest.mark.threaded
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_runs_with_different_numbers_of_threads_give_the_same_bits(daemon, precision):
    nodes = [
        node("Conv", "x k", "a0", pads=[1] * 4),
        node("Conv", "a0 t0", "p1", pads=[1] * 4),
        node("Relu", "p1", "a1"),
        node("Conv", "a1 t1", "p2", pads=[1] * 4),
        node("Relu", "p2", "a2"),
        node("Flatten", "a2", "f"),
        node("MatMul", "f w", "h"),
        node("RandomNormalLike", "h", "noise"),
        node("Add", "h noise", "y"),
    ]
    weights = {"k": RANDOM.normal(size=(64, 8, 3, 3)), "w": RANDOM.normal(size=(64 * 42, 33))}
    weights |= {f"t{i}": RANDOM.normal(size=(64, 64, 3, 3)) / 24 for i in range(2)}
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    net = make_model(nodes, [tensor("x", ["n", 8, 6, 7])], [tensor("y", ["n", 33])], weights)
    daemon.client.load("exact", net, reproducible=True, precision=precision)
    model, xs = daemon.model("exact"), RANDOM.normal(size=(96, 1, 8, 6, 7)).astype(np.float32)

    def run(threads):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda i: infer_seeded(model, {"x": xs[i]}, i)["y"], range(96)))

    assert np.array_equal(run(1), run(16))
    first = infer_seeded(model, {"x": xs[:, 0]}, 0)["y"][:1]
    assert np.array_equal(first, infer_seeded(model, {"x": xs[0]}, 0)["y"])
