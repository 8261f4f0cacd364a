"""Each test replays a failure that people met when their own threads managed a GPU."""

import numpy as np
import pytest

import five_failures as replay
from harness import make_model, node, reference, tensor

MIB = 2**20
RANDOM = np.random.default_rng(2)


def numbers(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


MODELS = {
    "dense": make_model(
        [node("MatMul", "x w", "h"), node("Relu", "h", "y")],
        [tensor("x", ["n", 8])],
        [tensor("y", ["n", 4])],
        {"w": numbers(8, 4)},
    ),
    "board": make_model(
        [node("Conv", "x w", "h", pads=[1] * 4), node("Conv", "h v", "y")],
        [tensor("x", ["n", 3, 6, 7])],
        [tensor("y", ["n", 2, 4, 5])],
        {"w": numbers(8, 3, 3, 3), "v": numbers(2, 8, 3, 3)},
    ),
}


@pytest.fixture(scope="module")
def client(start_module_daemon, device, tmp_path_factory):
    # A GPU's libraries need working memory.
    limit, reserve = ("256M", "32M") if device == "cpu" else ("2G", "512M")
    settings = tmp_path_factory.mktemp("settings") / "gpud.ini"
    settings.write_text(f"[device]\nmemory-limit = {limit}\nplan-reserve = {reserve}\n")
    return start_module_daemon(MODELS, device=device, flags=["--config", settings]).client


@pytest.mark.threaded
def test_nothing_hangs_on_the_allocator_once_the_card_is_full(client):
    replay.hang_on_a_full_pool(client, client.model("dense"), numbers(4, 8), 65536, 3, 0.1)


@pytest.mark.threaded
def test_threads_do_not_run_out_of_memory_that_others_could_free(client, device):
    over_half_a_slab = (9 if device == "cpu" else 17) * MIB
    replay.out_of_memory_among_threads(client, over_half_a_slab, 1000)


def test_uploads_do_not_slow_down_or_fill_the_card(client):
    replay.uploads_slow_down(client, 200)


def test_later_forward_passes_allocate_nothing(client):
    replay.later_passes_slow_down(client, client.model("dense"), numbers(32768, 8), 50)


@pytest.mark.threaded
def test_convolution_does_not_fail_among_many_threads(client):
    run, inputs = reference(MODELS["board"]), [{"x": numbers(1, 3, 6, 7)} for _ in range(16)]
    cases = [(each, run(each)) for each in inputs]
    replay.convolutions_among_threads(client, client.model("board"), cases, 4, 1e-4)
