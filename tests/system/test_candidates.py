"""On a GPU, a candidate for a step serves only once it has matched a plain reference."""

import re

import numpy as np
import pytest

import harness
from harness import assert_outputs_close, make_model, node, reference, tensor

pytestmark = pytest.mark.skipif(not harness.has_gpu(), reason="no NVIDIA GPU")


def product(weight, *tokens):
    depth, width = weight.shape
    ports = [tensor("x", ["rows", *tokens, depth])], [tensor("y", ["rows", *tokens, width])]
    return make_model([node("MatMul", "x w", "y")], *ports, {"w": weight})


def start(start_daemon, model, switches):
    return start_daemon(
        {"m": model},
        device="cuda",
        precision="fp16",
        flags=["--log-level", "debug"],
        env={"GPUD_CUDA_TEST": switches},
    )


def candidates_run(daemon):
    return set(re.findall(r"matmul [^:]*: runs as (\w+)", daemon.log()))


@pytest.mark.parametrize("switches", ["", "force=cublas"])
@pytest.mark.parametrize(("depth", "width"), [(11528, 128), (11521, 128), (57608, 32)])
def test_cuda_drops_no_term_of_a_long_sum(start_daemon, depth, width, switches):
    daemon = start(start_daemon, product(np.ones((depth, width), np.float32)), switches)
    for rows in (1, 3, 16, 64, 200):
        x = np.zeros((rows, depth), np.float32)
        x[:, -8:] = 1
        assert (daemon.model("m").infer({"x": x})["y"] == 8).all()


def check_dense_layer(start_daemon, switches):
    random = np.random.default_rng(0)
    model = product(random.normal(size=(4104, 128)).astype(np.float32) / 64, 3)
    daemon = start(start_daemon, model, switches)
    inputs = {"x": random.normal(size=(37, 3, 4104)).astype(np.float32)}
    assert_outputs_close(daemon.model("m").infer(inputs), reference(model)(inputs), 5e-3)
    return daemon


@pytest.mark.parametrize(
    "candidate", ["mma_16x16", "mma_32x32", "mma_64x32", "mma_64x64", "cublas"]
)
def test_cuda_runs_the_candidate_that_is_forced(start_daemon, candidate):
    candidates = candidates_run(check_dense_layer(start_daemon, f"force={candidate}"))
    assert candidates and all(name.startswith(candidate) for name in candidates)


def test_cuda_rejects_a_candidate_that_drops_eight_terms(start_daemon):
    daemon = check_dense_layer(start_daemon, "plant,force=mma")
    assert re.search(r"mma\w+ gives wrong results, and is not used", daemon.log())
    assert not any(name.startswith("mma") for name in candidates_run(daemon))
