"""States, seeds, snapshots and the result cache, from Python."""

import asyncio

import numpy as np
import pytest

from binding import gpud
from harness import assert_close
from onnx_text import parse
from test_carried_state import CARRIED, OnHost, recurrent, tokens
from test_seeds import SAMPLER, rows


@pytest.fixture
def client(start_daemon):
    with gpud.connect(start_daemon({"net": recurrent(), "sampler": SAMPLER}).socket) as connected:
        yield connected


def test_a_state_is_called_like_its_model(client):
    host = OnHost()
    with client.model("net").state(CARRIED) as state:
        assert_close(state([3]), host.step(tokens(3)))
        assert_close(state.infer(tokens(4))["y"], host.step(tokens(4)))
        branch = state.copy()
        with pytest.raises(gpud.InvalidError, match="out of range"):
            branch([99])
        state.reset()
        assert state.read()["count"] == 0
        assert_close(asyncio.run(branch.call_async(token=[5])), host.step(tokens(5)))
        assert_close(branch.read()["h"], host.values["h"])
        branch.close()
    assert client.status()["pool"]["tensor_bytes"] == 0
    with pytest.raises(gpud.InvalidError, match="closed"):
        state([1])


def test_a_state_converts_an_input_that_comes_after_a_carried_one(client):
    counter = """(float[n] total, int32[n] step) => (float[n] next, float[n] y) {
        added = Cast<to = 1>(step) next = Add(total, added) y = Identity(next) }"""
    client.load("counter", parse(18, counter).SerializeToString())
    with client.model("counter").state({"next": "total"}) as state:
        steps = [np.array([2], np.float32), np.array([3], np.int32)]
        assert [state(step).tolist() for step in steps] == [[2], [5]]


def test_a_state_gives_the_strings_of_a_newer_version(client):
    def load(word):
        speaker = f"""(float[n] h, int64[n] x) => (float[n] next, string[n] y) {{
            next = Neg(h)
            y = ai.onnx.ml.CategoryMapper<cats_int64s = [1], cats_strings = ["{word}"]>(x) }}"""
        client.load("speaker", parse(18, speaker).SerializeToString())

    load("old")
    with client.model("speaker").state({"next": "h"}) as state:
        load("new")
        assert state([1]).tolist() == ["new"]


def test_the_same_seed_gives_the_same_draws(client):
    draws = [client.model("sampler").infer(rows(2), seed=seed)["y"] for seed in (0, 1, 0)]
    assert np.array_equal(draws[0], draws[2])
    assert not np.array_equal(draws[0], draws[1])


def test_a_snapshot_with_a_cache(client):
    assert client.snapshot("past", "net", result_cache=2**20, reproducible=True) == 1
    inputs = OnHost().values | tokens(1)
    for _ in range(2):
        assert_close(client.model("past").infer(inputs)["y"], OnHost().step(tokens(1)))
    report = next(model for model in client.models() if model["name"] == "past")
    assert (report["cache_hits"], report["reproducible"]) == (1, True)
