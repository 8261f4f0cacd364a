"""Joining and splitting requests never changes an answer, and a bad call is told what is wrong."""

import numpy as np
import pytest

from harness import GpudError, assert_outputs_close, make_model, node, reference, tensor

WEIGHTS = {"w": np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)}
LAYER = [node("MatMul", "x w", "h"), node("Tanh", "h", "y")]
MEAN = node("ReduceMean", "x", "mean", axes=[0])
X = tensor("x", ["n", 4])

MODELS = {
    "rows": make_model(LAYER, [X], [tensor("y", ["n", 3])], WEIGHTS),
    "centred": make_model([MEAN, node("Sub", "x mean", "y")], [X], [tensor("y", ["n", 4])]),
    "any-width": make_model(
        [node("Neg", "x", "y")], [tensor("x", ["n", "k"])], [tensor("y", ["n", "k"])]
    ),
    "batch-of-1": make_model(LAYER, [tensor("x", [1, 4])], [tensor("y", [1, 3])], WEIGHTS),
    "no-batch": make_model(LAYER, [tensor("x", [4])], [tensor("y", [3])], WEIGHTS),
    # Merely relabelling its batch axis would make this one take a softmax across callers.
    "flattened": make_model(
        [node("Reshape", "x shape", "flat"), node("Softmax", "flat", "y")],
        [tensor("x", [1, 2, 2])],
        [tensor("y", [1, 4])],
        {"shape": [1, -1]},
    ),
}
FIXED = {"batch-of-1": (1, 4), "no-batch": (4,), "flattened": (1, 2, 2)}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(MODELS, device=device)


def draw(*shapes):
    rng = np.random.default_rng(1)
    return [{"x": rng.standard_normal(shape, np.float32)} for shape in shapes]


def assert_right(name, calls, answers):
    run = reference(MODELS[name])
    for inputs, outputs in zip(calls, answers, strict=True):
        assert_outputs_close(outputs, run(inputs))


def more_rows_than_a_batch(daemon):
    return 2 * daemon.model_report("rows")["max_batch"] + 3


def test_requests_of_different_sizes_are_joined(daemon):
    calls = draw(*((rows, 4) for rows in [1, 5, 2, 1, 7, 3] * 3))
    assert_right("rows", calls, daemon.infer_together("rows", calls))


@pytest.mark.threaded
@pytest.mark.parametrize("sides", [[(100, 130)] * 9, [(100 + i, 130 - 3 * i) for i in range(9)]])
def test_helpers_copy_the_large_rows_of_a_batch_both_ways(start_daemon, device, sides):
    ports = [tensor("x", ["n", 3, "h", "w"])], [tensor("y", ["n", 3, "h", "w"])]
    daemon = start_daemon({"net": make_model([node("Neg", "x", "y")], *ports)}, device=device)
    calls = draw(*((1 + i % 2, 3, *side) for i, side in enumerate(sides)))
    for call, answer in zip(calls, daemon.infer_together("net", calls), strict=True):
        assert np.array_equal(answer["y"], -call["x"])
    assert sides[0] == sides[1] or daemon.model_report("net")["padding_bytes"] > 0


def test_an_output_may_overwrite_its_input_in_a_buffer(daemon):
    """The first batch's results would land on rows that the second reads."""
    rows = more_rows_than_a_batch(daemon)
    (call,) = draw((rows, 4))
    x = daemon.client.buffer((rows, 4))
    x[:] = call["x"]
    y = x.reshape(-1)[rows:].reshape(rows, 3)
    daemon.model("rows").infer({"x": x}, {"y": y})
    assert_right("rows", [call], [{"y": y}])


def test_a_large_request_is_split(daemon):
    calls = draw((more_rows_than_a_batch(daemon), 4))
    batches = daemon.model_report("rows")["batches"]
    assert_right("rows", calls, [daemon.model("rows").infer(calls[0])])
    assert daemon.model_report("rows")["batches"] >= batches + 3


def test_any_number_of_empty_rows_takes_one_batch(daemon):
    answer = daemon.model("any-width").infer({"x": np.empty((2**50, 0), np.float32)}, timeout_s=30)
    assert answer["y"].shape == (2**50, 0)
    assert daemon.model_report("any-width")["batches"] == 1


def test_a_model_that_mixes_rows_is_never_split(daemon):
    rows = more_rows_than_a_batch(daemon)
    (inputs,) = draw((rows, 4))
    inputs["x"] += np.linspace(0, 10, rows)[:, None]  # Each piece would have a mean of its own.
    exact = inputs["x"].astype(np.float64)
    assert_outputs_close(daemon.model("centred").infer(inputs), {"y": exact - exact.mean(0)})
    assert daemon.model_report("centred")["batching"] == "requests"


@pytest.mark.parametrize("sizes", [[5] * 12, [1] * 12, [2, 3] * 6], ids=["5", "1", "2 and 3"])
def test_a_model_that_mixes_rows_never_mixes_requests(daemon, sizes):
    calls = draw(*((rows, 4) for rows in sizes))
    for offset, inputs in enumerate(calls):
        inputs["x"] += offset
    assert_right("centred", calls, daemon.infer_together("centred", calls))


@pytest.mark.parametrize(("name", "shape"), [("rows", (2, 4)), ("centred", (2, 4)), *FIXED.items()])
def test_a_nan_neighbour_harms_nobody(daemon, name, shape):
    calls = draw(*[shape] * 12)
    for inputs in calls[1::2]:
        inputs["x"][...] = np.nan
    answers = daemon.infer_together(name, calls)
    assert_right(name, calls[::2], answers[::2])
    assert all(np.isnan(outputs["y"]).all() for outputs in answers[1::2])


@pytest.mark.parametrize("count", [2, 7, 300])
@pytest.mark.parametrize("name", FIXED)
def test_calls_of_a_fixed_shape_can_be_stacked(daemon, name, count):
    calls, run = draw(*[FIXED[name]] * count), reference(MODELS[name])
    join = np.stack if name == "no-batch" else np.concatenate
    outputs = daemon.model(name).infer({"x": join([inputs["x"] for inputs in calls])})
    assert_outputs_close(outputs, {"y": join([run(inputs)["y"] for inputs in calls])})


@pytest.mark.parametrize("shared_memory", [True, False], ids=["lane", "socket"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        pytest.param({"z": np.ones((2, 4), "f4")}, None, ["'z'", "'x'"], id="input name"),
        pytest.param({"x": np.ones((2, 4), "f4")}, ["z"], ["'z'", "'y'"], id="output name"),
        pytest.param({}, None, ["'x'"], id="no input"),
        pytest.param({"x": np.ones((2, 4), "i8")}, None, ["float32", "int64"], id="type"),
        pytest.param({"x": np.ones((2, 5), "f4")}, None, [", 4]", "[2, 5]"], id="size"),
        pytest.param({"x": np.ones((2, 4, 1), "f4")}, None, [", 4]", "[2, 4, 1]"], id="rank"),
    ],
)
def test_a_bad_call_hears_what_was_expected(daemon, shared_memory, inputs, outputs, words):
    model = daemon.connect(shared_memory).model("rows")
    with pytest.raises(GpudError) as refusal:
        model.infer(inputs, outputs)
    assert refusal.value.status == "invalid"
    assert [word for word in words if word not in refusal.value.message] == []
    calls = draw((2, 4))
    assert_right("rows", calls, [model.infer(calls[0])])
