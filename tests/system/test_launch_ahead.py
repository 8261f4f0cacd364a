"""On a GPU, a lone caller's batches are launched before its calls, and no answer shows it."""

import numpy as np
import pytest

from harness import (
    assert_outputs_close,
    has_gpu,
    make_model,
    node,
    normal,
    reference,
    refusal,
    tensor,
)
from harness.state import infer_seeded

CALLS, CASES, WIDTH, WORDS = 80, 7, 64, 10
AHEAD = "gpud_batches_ahead_total"


def with_words(nodes, width, **weights):
    """The nodes lead from the sum `s` of x and a word's row to y."""
    start = [node("Gather", "table word", "meaning"), node("Add", "meaning x", "s")]
    inputs = [tensor("word", ["n"], np.int64), tensor("x", ["n", width])]
    weights["table"] = normal(0, WORDS, width)
    return make_model([*start, *nodes], inputs, [tensor("y", None)], weights)


def dense(width, seed=1):
    nodes = [node("MatMul", "s v", "p"), node("Tanh", "p", "h"), node("MatMul", "h w", "y")]
    v, w = normal(seed, WIDTH, width, scale=0.1), normal(seed, width, WIDTH, scale=0.1)
    return with_words(nodes, WIDTH, v=v, w=w)


def convolution():
    nodes = [node("Reshape", "s shape", "image"), node("Conv", "image k", "y", pads=[1] * 4)]
    return with_words(nodes, 2048, shape=np.array([-1, 8, 16, 16]), k=normal(1, 8, 8, 3, 3))


MODELS = {
    "elementwise": with_words([node("Tanh", "s", "y")], 2048),
    "moved": with_words([node("Tanh", "s", "y")], 40000),
    "chain": dense(64),
    "cluster": dense(1024),
    "graph": convolution(),
}
SAMPLER = with_words([node("RandomUniformLike", "s", "y")], WIDTH)


def start(start_module_daemon, switches):
    if not has_gpu():
        pytest.skip("no NVIDIA GPU")
    models, env = {**MODELS, "sampler": SAMPLER}, {"GPUD_CUDA_TEST": f"tuned,{switches}"}
    return start_module_daemon(models, device="cuda", http=True, env=env)


@pytest.fixture(scope="module", params=["cuda"])
def daemon(start_module_daemon):
    return start(start_module_daemon, "gate-wait=400")


@pytest.fixture(scope="module", params=["cuda"])
def hasty_daemon(start_module_daemon):
    return start(start_module_daemon, "gate-wait=400,gate-misses")


def cases_of(model, rows=1):
    width = model.graph.input[1].type.tensor_type.shape.dim[1].dim_value
    calls = [{"word": np.full(rows, i), "x": normal(i, rows, width)} for i in range(CASES)]
    return list(zip(calls, map(reference(model), calls), strict=True))


def call_in_turn(model, cases):
    answers = [model.infer(cases[i % CASES][0]) for i in range(CALLS)]
    for i, answer in enumerate(answers):
        assert_outputs_close(answer, cases[i % CASES][1], 1e-4)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", MODELS)
def test_each_call_gets_its_own_answer(daemon, name, rows):
    before = daemon.metric(AHEAD)
    call_in_turn(daemon.model(name), cases_of(MODELS[name], rows))
    assert daemon.metric(AHEAD) > before


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_that_gives_up_is_run_again(hasty_daemon, name):
    call_in_turn(hasty_daemon.model(name), cases_of(MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_a_withdrawn_batch_writes_nothing(daemon, name):
    model, (inputs, expected) = daemon.model(name), cases_of(MODELS[name])[0]
    places = {"y": daemon.client.buffer(expected["y"].shape)}
    before = daemon.metric(AHEAD)
    for _ in range(CALLS):
        model.infer(inputs, places)
    places["y"][...] = 7
    call_in_turn(model, cases_of(MODELS[name], 2))
    assert daemon.metric(AHEAD) > before and (places["y"] == 7).all()


@pytest.mark.parametrize("name", MODELS)
def test_buffers_may_take_turns(daemon, name):
    model, cases = daemon.model(name), cases_of(MODELS[name])
    buffers = [daemon.client.buffer(inputs["x"].shape) for inputs, _ in cases]
    for buffer, (inputs, _) in zip(buffers, cases, strict=True):
        buffer[...], inputs["x"] = inputs["x"], buffer
    before = daemon.metric(AHEAD)
    call_in_turn(model, cases)
    assert daemon.metric(AHEAD) > before


@pytest.mark.parametrize("name", MODELS)
def test_a_fault_fails_its_own_call(daemon, name):
    model, cases = daemon.model(name), cases_of(MODELS[name])
    call_in_turn(model, cases)
    assert refusal(model.infer, cases[0][0] | {"word": np.array([WORDS])}).status == "invalid"
    call_in_turn(model, cases)


def test_draws_differ_unless_they_are_seeded(daemon):
    model, inputs = daemon.model("sampler"), {"word": np.array([0]), "x": normal(0, 1, WIDTH)}
    assert len({model.infer(inputs)["y"].tobytes() for _ in range(CALLS)}) == CALLS
    seeded = [infer_seeded(model, inputs, i % CASES)["y"].tobytes() for i in range(CALLS)]
    assert seeded[CASES:] == seeded[:-CASES] and len(set(seeded)) == CASES


def test_new_weights_serve_the_next_call(daemon):
    for seed in range(3):
        daemon.client.load("learner", dense(64, seed))
        call_in_turn(daemon.model("learner"), cases_of(dense(64, seed)))
