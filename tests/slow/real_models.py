"""Files of the kinds that people have, each with inputs, compared with ONNX Runtime.

    PATH=build/bin:$PATH python3 tests/slow/real_models.py [--keep DIR] [NAME...]

It needs torch, torchvision, torch_geometric, skl2onnx, pandas, tensorflow, tf2onnx and
huggingface_hub, each only for its own models.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

from harness import Arrays, Daemon, GpudError, assert_outputs_close, reference
from onnx_strings import coded

RANDOM = np.random.default_rng(0)
MINILM = "Xenova/all-MiniLM-L6-v2"


def download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def export(module: Any, inputs: Arrays, path: Path, **options: Any) -> Arrays:
    import torch

    example = tuple(torch.from_numpy(array) for array in inputs.values())
    torch.onnx.export(
        module.eval(), example, path, input_names=list(inputs), dynamo=False, **options
    )
    return inputs


def tokens(rows: int, length: int) -> Arrays:
    ids = RANDOM.integers(1000, 20000, (rows, length))
    mask = (np.arange(length) < np.linspace(length, length // 2, rows)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def piper(path: Path) -> Arrays:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copy(download("rhasspy/piper-voices", voice), path)
    return {
        "input": RANDOM.integers(1, 60, (1, 41)),
        "input_lengths": np.array([41]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro(path: Path) -> Arrays:
    """It takes the phases of silent frequencies, which rounding decides. So they are zeroed.

    It also takes sines of thousands of radians, so ONNX Runtime's own answer moves by about the
    tolerance when its optimiser is turned off.
    """
    model = onnx.load(download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (angle,) = (node for node in model.graph.node if node.op_type == "Atan")
    (phase,) = (n for n in model.graph.node if n.op_type == "Where" and angle.output[0] in n.input)
    phase.op_type = "Sub"
    phase.input[:] = [angle.output[0]] * 2
    onnx.save(model, path)
    return {
        "input_ids": RANDOM.integers(1, 100, (1, 12)),
        "style": RANDOM.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def minilm_quantized(path: Path) -> Arrays:
    shutil.copy(download(MINILM, "onnx/model_quantized.onnx"), path)
    return tokens(2, 24)


def minilm_optimized(path: Path) -> Arrays:
    from onnxruntime.transformers.optimizer import optimize_model

    source = download(MINILM, "onnx/model.onnx")
    optimize_model(source, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))
    return tokens(2, 24)


def detector(name: str, path: Path, **options: Any) -> Arrays:
    """Seeded weights give every box nearly one score, unless the batch norms have seen images."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=5, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    target = {"boxes": torch.tensor([[20.0, 20, 90, 90]]), "labels": torch.tensor([1])}
    target["masks"] = torch.ones(1, 160, 160, dtype=torch.uint8)
    with torch.no_grad():
        model.train()(list(torch.rand(2, 3, 160, 160)), [target, target])
    return export(model, {"images": RANDOM.random((1, 3, 160, 160), np.float32)}, path)


def ssdlite(path: Path) -> Arrays:
    return detector("ssdlite320_mobilenet_v3_large", path, detections_per_img=20)


def faster_rcnn(path: Path) -> Arrays:
    return detector("fasterrcnn_mobilenet_v3_large_320_fpn", path, box_detections_per_img=20)


def mask_rcnn(path: Path) -> Arrays:
    sizes = {"min_size": 160, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 6}
    return detector("maskrcnn_resnet50_fpn", path, **sizes)


def keras_lstm(path: Path) -> Arrays:
    import keras

    keras.utils.set_random_seed(0)
    steps = keras.Input((None, 5), name="x")
    layers = keras.layers
    hidden = layers.Bidirectional(layers.LSTM(8, return_sequences=True))(layers.Masking()(steps))
    model = keras.Model(steps, layers.GRU(4)(layers.LSTM(6, return_sequences=True)(hidden)))
    x = RANDOM.normal(size=(3, 9, 5)).astype(np.float32)
    x[1, 6:] = 0
    model(x)
    model.export(str(path), format="onnx")
    return {"x": x}


def gcn(path: Path) -> Arrays:
    import torch
    from torch_geometric.nn import GCNConv

    torch.manual_seed(0)
    inputs: Arrays = {
        "x": RANDOM.normal(size=(30, 8)).astype(np.float32),
        "edges": RANDOM.integers(0, 30, (2, 120)),
    }
    axes = {"x": {0: "nodes"}, "edges": {1: "links"}}
    return export(GCNConv(8, 4), inputs, path, dynamic_axes=axes)


def tabular(path: Path, estimator: Any) -> Arrays:
    import pandas
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    table = pandas.DataFrame(
        {
            "city": RANDOM.choice(["Oslo", "São Paulo", "Kyoto"], 90).astype(object),
            "size": RANDOM.choice(["S", "M", "L"], 90).astype(object),
            "age": RANDOM.normal(40, 9, 90).astype(np.float32),
        }
    ).astype({"city": object, "size": object})
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]),
        (OrdinalEncoder(), ["size"]),
        (StandardScaler(), ["age"]),
    )
    labels = np.where(table.age > 44, "old", np.where(table.city == "Oslo", "north", "other"))
    model = make_pipeline(columns, estimator).fit(table[:60], labels[:60])
    options = {id(estimator): {"zipmap": False}}
    path.write_bytes(to_onnx(model, table[:1], options=options).SerializeToString())
    return {name: table[[name]][60:].to_numpy() for name in table}


def sklearn_forest(path: Path) -> Arrays:
    from sklearn.ensemble import RandomForestClassifier

    return tabular(path, RandomForestClassifier(5, random_state=0))


def sklearn_svm(path: Path) -> Arrays:
    from sklearn.svm import SVC

    return tabular(path, SVC(probability=True, random_state=0))


def sklearn_neighbours(path: Path) -> Arrays:
    from sklearn.neighbors import KNeighborsClassifier

    return tabular(path, KNeighborsClassifier(3, weights="distance"))


def sklearn_process(path: Path) -> Arrays:
    from skl2onnx import to_onnx
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF

    x = RANDOM.normal(size=(40, 3))
    model = GaussianProcessRegressor(RBF(), alpha=0.1).fit(x[:30], np.sin(x[:30, 0]))
    path.write_bytes(to_onnx(model, x[:1]).SerializeToString())
    return {"X": x[30:]}


# Dynamic quantization turns a difference in the last bit into one of a whole step.
MODELS: dict[Callable[[Path], Arrays], float] = {
    piper: 1e-3,
    minilm_quantized: 5e-2,
    minilm_optimized: 1e-4,
    ssdlite: 1e-3,
    faster_rcnn: 1e-3,
    mask_rcnn: 1e-3,
    keras_lstm: 1e-4,
    gcn: 1e-4,
    sklearn_forest: 1e-4,
    sklearn_svm: 1e-4,
    sklearn_neighbours: 1e-4,
    sklearn_process: 1e-4,
    kokoro: 1e-2,
}


def prepare(make: Callable[[Path], Arrays], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    inputs = make(folder / "model.onnx")
    np.savez(folder / "inputs.npz", allow_pickle=False, **coded(inputs))
    np.savez(
        folder / "expected.npz",
        allow_pickle=False,
        **coded(reference(folder / "model.onnx")(inputs)),
    )


def check(folder: Path, device: str, tolerance: float) -> str:
    with Daemon({"net": folder / "model.onnx"}, device=device) as daemon:
        start = time.monotonic()
        try:
            outputs = daemon.model("net").infer(dict(np.load(folder / "inputs.npz")))
            assert_outputs_close(outputs, dict(np.load(folder / "expected.npz")), tolerance)
        except (GpudError, AssertionError) as error:
            return f"FAILED: {error}"
        return f"matches, in {time.monotonic() - start:.1f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder in which the files are kept and reused")
    options = parser.parse_args()
    known = [make.__name__ for make in MODELS]
    names = options.names or known
    if unknown := sorted(set(names) - set(known)):
        parser.error(f"no model is named {unknown[0]}; they are {', '.join(known)}")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for make, tolerance in MODELS.items():
            folder = (options.keep or Path(scratch)) / make.__name__
            if make.__name__ not in names:
                continue
            if not (folder / "expected.npz").exists():
                prepare(make, folder)
            outcome = check(folder, options.device, tolerance)
            failed |= outcome.startswith("FAILED")
            print(f"{make.__name__}: {outcome}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
