"""The export snippets of docs/models.md give files that gpud serves, by rows, with the framework's
own answers. Each is skipped where its packages are not installed."""

import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from harness import assert_close
from harness.programs import ROOT

MANUAL = (ROOT / "docs/models.md").read_text()
X = np.random.default_rng(0).normal(size=(40, 84)).astype(np.float32)


def snippet(word):
    (block,) = [b for b in re.findall(r"^```python\n(.*?)^```", MANUAL, re.M | re.S) if word in b]
    return block


def quoted(start):
    return re.search(rf"`({re.escape(start)}[^`]*)`", MANUAL)[1]


@pytest.fixture
def serve(start_daemon, tmp_path, monkeypatch):
    """Gives the outputs of the net.onnx that the test has written."""
    monkeypatch.chdir(tmp_path)

    def infer(x):
        daemon = start_daemon({"net": tmp_path / "net.onnx"})
        (port,) = onnx.load("net.onnx", load_external_data=False).graph.input
        outputs = daemon.model("net").infer({port.name: x})
        assert daemon.model_report("net")["batching"] == "rows"
        return list(outputs.values())

    return infer


@pytest.mark.parametrize("exporter", ["dynamo", "older"])
def test_pytorch(serve, exporter):
    torch = pytest.importorskip("torch")
    code = snippet("torch")
    if exporter == "older":
        options = f"{quoted('dynamo=')}, {quoted('dynamic_axes=')},"
        code = re.sub("dynamic_shapes=.*", options, code)
    else:
        pytest.importorskip("onnxscript")
    nn = torch.nn
    model = nn.Sequential(nn.Linear(84, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 7))
    exec(code, {"torch": torch, "model": model})
    assert_close(serve(X)[0], model(torch.from_numpy(X)).detach().numpy())


@pytest.fixture
def keras():
    pytest.importorskip("tensorflow")
    pytest.importorskip("tf2onnx")
    return pytest.importorskip("keras")


def test_keras(serve, keras):
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(7, "softmax")]
    model = keras.Sequential([keras.Input((84,)), *layers])
    expected = model(X).numpy()
    exec(snippet("model.export"), {"model": model})
    assert_close(serve(X)[0], expected)


def test_saved_model_with_an_unrolled_layer(serve, keras):
    x = X.reshape(-1, 4, 21)
    model = keras.Sequential([keras.Input((4, 21)), keras.layers.LSTM(5, unroll=True)])
    expected = model(x).numpy()
    model.export("DIR", format="tf_saved_model")
    subprocess.run([sys.executable, *shlex.split(quoted("python -m tf2onnx"))[1:]], check=True)
    assert_close(serve(x)[0], expected)


def test_scikit_learn(serve):
    skl2onnx = pytest.importorskip("skl2onnx")
    ensemble = pytest.importorskip("sklearn.ensemble")
    model = ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0)
    model.fit(X, np.where(X[:, 0] + X[:, 1] > 0, 7, 3))
    exec(snippet("skl2onnx"), {"onnx": onnx, "skl2onnx": skl2onnx, "model": model, "x": X})
    labels, probabilities = serve(X)
    assert_close(labels, model.predict(X))
    assert_close(probabilities, model.predict_proba(X))
