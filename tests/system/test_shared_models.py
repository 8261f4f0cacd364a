"""Trained models from other people, as their exporters wrote them, give the right answers."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import onnx
import pytest

from harness import assert_outputs_close, node, reference

FIXED_BATCH = [
    "aud-dtln",
    "rl-limx-tron1",
    "rl-mjp-go1",
    "rl-ros2-dynamo-extdata",
    "rl-sb3-starship",
    "vis-mnist-cntk",
    "vis-ultraface",
]
SAMPLING = ["rl-unity-gridfood", "rl-unity-volleyball"]
MODELS = sorted(
    [
        *FIXED_BATCH,
        *SAMPLING,
        "aud-silero-op15",
        "az-connect4-zero",
        "hep-acts-duplicate",
        "rl-godot-carparking",
        "sci-qlknn",
        "sci-tglfnn-flux",
        "tab-routee-camry",
        "txt-magika",
        "vis-yunet",
    ]
)
CALLERS = 16

# These are sigmoids far below 1e-4. ONNX Runtime approximates a sigmoid to about 1e-7, which is
# up to 2% of them. So they are held to the usual tolerance against an exact sigmoid, and to
# ONNX Runtime's own accuracy against expected.npz.
TINY_SIGMOIDS = {"vis-yunet": ["obj_8", "obj_16", "obj_32"]}
SIGMOID_ACCURACY = 2e-7


def load(path):
    with np.load(path) as archive:
        return dict(archive)


def exact_reference(folder):
    if folder.name not in TINY_SIGMOIDS:
        return reference(folder / "model.onnx")
    model, nodes = onnx.load(folder / "model.onnx"), []
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((), np.float32), "one"))
    for each in model.graph.node:
        if each.op_type != "Sigmoid":
            nodes.append(each)
            continue
        (x,), (y,) = each.input, each.output
        nodes += [node("Neg", x, f"{y}.n"), node("Exp", f"{y}.n", f"{y}.e")]
        nodes += [node("Add", f"{y}.e one", f"{y}.d"), node("Reciprocal", f"{y}.d", y)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return reference(model)


def different_calls(folder):
    """Inputs and right outputs. Shuffling keeps masks, sample rates and byte values valid."""
    rng, run = np.random.default_rng(0), exact_reference(folder)
    inputs, unsampled = load(folder / "inputs.npz"), load(folder / "expected.npz")
    calls = [
        {name: rng.permutation(x.ravel()).reshape(x.shape) for name, x in inputs.items()}
        for _ in range(CALLERS)
    ]
    return calls, [{n: y for n, y in run(call).items() if n in unsampled} for call in calls]


def distance_between(a, b):
    """The Kolmogorov-Smirnov statistic of two samples."""
    points = np.concatenate([a, b])
    below_a, below_b = (np.searchsorted(np.sort(s), points, side="right") / len(s) for s in (a, b))
    return np.abs(below_a - below_b).max()


@pytest.fixture(scope="module")
def daemon(start_module_daemon, shared_models, device):
    return start_module_daemon({name: shared_models / name for name in MODELS}, device=device)


@pytest.mark.parametrize("name", MODELS)
def test_the_cli_gives_the_expected_outputs(daemon, shared_models, name, tmp_path):
    folder = shared_models / name
    daemon.cli("infer", name, folder / "inputs.npz", "-o", tmp_path / "out.npz")
    outputs, expected = load(tmp_path / "out.npz"), load(folder / "expected.npz")
    for output in TINY_SIGMOIDS.get(name, []):
        np.testing.assert_allclose(outputs[output], expected[output], 1e-4, SIGMOID_ACCURACY)
        expected[output] = exact_reference(folder)(load(folder / "inputs.npz"))[output]
    assert_outputs_close(outputs, expected)


@pytest.mark.parametrize("name", MODELS)
def test_callers_at_once_each_get_their_own_answer(daemon, shared_models, name):
    calls, expected = different_calls(shared_models / name)
    model, everyone = daemon.model(name), Barrier(CALLERS)

    def call(inputs):
        everyone.wait()
        return model.infer(inputs)

    with ThreadPoolExecutor(CALLERS) as pool:
        for outputs, wanted in zip(pool.map(call, calls), expected, strict=True):
            assert_outputs_close(outputs, wanted)


@pytest.mark.parametrize("name", FIXED_BATCH)
def test_a_fixed_batch_does_not_prevent_batching(daemon, shared_models, name):
    calls, expected = different_calls(shared_models / name)
    answers = daemon.infer_together(name, calls)
    for outputs, wanted in zip(answers, expected, strict=True):
        assert_outputs_close(outputs, wanted)


@pytest.mark.parametrize("name", SAMPLING)
def test_sampled_outputs_have_the_right_distribution(daemon, shared_models, name):
    folder, rows, calls = shared_models / name, 250, 8
    inputs = {n: x[1:2].repeat(rows, axis=0) for n, x in load(folder / "inputs.npz").items()}
    inputs["obs_0"] *= 0.05  # On this input, neither policy is over 97% sure of its action.
    model, run = daemon.model(name), reference(folder / "model.onnx")
    ours, theirs = ([infer(inputs) for _ in range(calls)] for infer in (model.infer, run))
    sampled = ours[0].keys() - load(folder / "expected.npz").keys()
    assert sampled

    # Chance exceeds each bound about once in 10^9 times.
    count = rows * calls
    for output in sampled:
        draws = np.stack([y[output] for y in ours])
        assert (draws != draws[:1]).any(), f"{output} is the same in every call"
        assert (draws != draws[:, :1]).any(), f"{output} is the same in every row"
        expected = np.concatenate([y[output] for y in theirs])
        for a, b in zip(np.concatenate(draws).T, expected.T, strict=True):
            assert distance_between(a, b) < np.sqrt(np.log(2 / 1e-9) / count), output
            assert abs(a.mean() - b.mean()) <= 6.1 * np.sqrt((a.var() + b.var()) / count), output


@pytest.fixture(scope="module")
def fp16_daemon(start_module_daemon, shared_models, device):
    models = {name: shared_models / name for name in MODELS}
    return start_module_daemon(models, device=device, precision="fp16")


class TestFp16:
    """A class, so that pytest-xdist's loadscope gives it a worker of its own."""

    @pytest.mark.parametrize("name", MODELS)
    def test_outputs_are_finite(self, fp16_daemon, shared_models, name):
        outputs = fp16_daemon.model(name).infer(load(shared_models / name / "inputs.npz"))
        for output, expected in load(shared_models / name / "expected.npz").items():
            assert outputs[output].shape == expected.shape
            assert outputs[output].dtype == expected.dtype
        assert [output for output, y in outputs.items() if not np.isfinite(y).all()] == []
