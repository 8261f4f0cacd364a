"""Models that differ only in their weights share kernels and tuning, and never an answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import TOLERANCES, assert_outputs_close, reference
from test_networks import NETWORKS, Layers

# A lower limit leaves a plan fewer kernels to choose from.
MAX_BATCHES = [0, 2, 0, 64, 0, 1]


@pytest.mark.threaded
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("network", ["dense-tower", "connect4"])
def test_twins_that_load_at_once_outlive_the_first(start_daemon, device, network, precision):
    build, draw = NETWORKS[network]
    daemon = start_daemon(device=device, precision=precision)
    x = draw(np.random.default_rng(0), 40).astype(np.float32)
    twins = []
    for seed in range(len(MAX_BATCHES)):
        layers = Layers()
        layers.rng = np.random.default_rng(seed)
        twins.append(build(layers))

    def load(index):
        file = twins[index].SerializeToString()
        daemon.client.load(f"twin{index}", file, max_batch=MAX_BATCHES[index])

    load(0)
    others = range(1, len(twins))
    with ThreadPoolExecutor(len(others)) as threads:
        list(threads.map(load, others))
    daemon.client.unload("twin0")
    for index in others:
        for rows in (1, 40) if device == "cuda" else (3,):
            inputs = {"x": x[:rows]}
            outputs = daemon.model(f"twin{index}").infer(inputs)
            assert_outputs_close(outputs, reference(twins[index])(inputs), TOLERANCES[precision])
