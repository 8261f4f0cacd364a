"""Random graphs give ONNX Runtime's answers: fused and unfused, batched and alone.

GPUD_SEEDS=FIRST:END chooses other graphs. RandomGraph(seed, length) is the start of a graph, which
narrows a failure down.
"""

import os

import numpy as np
import pytest

from harness import reference
from random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("GPUD_SEEDS", "0:100").split(":")))

# For every element, relative to the largest value anywhere in the graph.
TOLERANCES = {"fp32": 2e-5, "fp16": 1e-2}


@pytest.fixture(scope="module")
def graphs():
    return {seed: RandomGraph(seed) for seed in SEEDS}


@pytest.fixture(scope="module", params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, precision, graphs):
    models = {f"fused{seed}": graph.model(fused=True) for seed, graph in graphs.items()}
    models |= {f"unfused{seed}": graph.model(fused=False) for seed, graph in graphs.items()}
    return start_module_daemon(models, device=target, precision=precision)


def assert_agree(actual, expected, precision, title):
    """`expected` has every value of the graph, and `actual` may have fewer."""
    bound = TOLERANCES[precision] * max(1, *(np.abs(value).max() for value in expected.values()))
    assert actual
    for name, value in actual.items():
        assert value.shape == expected[name].shape, f"{title}: {name}"
        assert np.abs(value - expected[name]).max() <= bound, f"{title}: {name}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(daemon, precision, graphs, seed):
    graph, fused = graphs[seed], daemon.model(f"fused{seed}")
    requests = [graph.request(rows) for rows in (3, 1, 3, 3, 1, 3)]
    expected = list(map(reference(graph.model(fused=False)), requests))

    unfused = daemon.model(f"unfused{seed}").infer(requests[0])
    alone = [fused.infer(request) for request in requests]
    with daemon.client.queue() as queue:
        for request in requests:
            queue.submit(fused, request)
        together = queue.collect_all()

    assert_agree(unfused, expected[0], precision, "unfused")
    assert_agree(alone[0], unfused, precision, "fused against unfused")
    for wanted, single, batched in zip(expected, alone, together, strict=True):
        assert_agree(single, wanted, precision, "fused")
        assert_agree(batched, wanted | single, precision, "batched against alone")
