"""Random graphs with varying axes give, in mixed batches, what ONNX Runtime gives for each call
alone. The padding is filled with NaN. GPUD_SEEDS=FIRST:END chooses other graphs.
"""

import os

import numpy as np
import pytest

from harness import reference
from varying_graphs import VaryingGraph

SEEDS = range(*map(int, os.environ.get("GPUD_SEEDS", "0:60").split(":")))


@pytest.fixture(scope="module")
def graphs():
    return {seed: VaryingGraph(seed) for seed in SEEDS}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, target, graphs):
    models = {f"g{seed}": graph.model() for seed, graph in graphs.items()}
    return start_module_daemon(models, device=target, env={"GPUD_POISON_PADDING": "1"})


def answer_together(daemon, seed, calls):
    with daemon.client.queue() as queue:
        for call in calls:
            queue.submit(daemon.model(f"g{seed}"), call)
        return queue.collect_all()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_with_varying_axes(daemon, graphs, seed):
    calls = graphs[seed].calls
    expected = list(map(reference(graphs[seed].model()), calls))
    for _ in range(2):
        for wanted, got in zip(expected, answer_together(daemon, seed, calls), strict=True):
            for name, value in wanted.items():
                assert got[name].shape == value.shape, name
                assert np.abs(got[name] - value).max() <= 1e-4 * max(1, np.abs(value).max()), name


def test_most_of_the_graphs_were_padded(daemon, graphs):
    for seed, graph in graphs.items():
        answer_together(daemon, seed, graph.calls)
    padded = [daemon.model_report(f"g{seed}")["padding_bytes"] > 0 for seed in graphs]
    # In the rest, only the rows vary or an operation needs exact plans.
    assert sum(padded) >= 0.8 * len(padded), daemon.log()
