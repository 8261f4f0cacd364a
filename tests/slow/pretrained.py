"""Checks large networks, as both of PyTorch's exporters write them, against ONNX Runtime.

It needs torch, onnxscript, timm and transformers, and build/bin on PATH. The trained weights come
from Hugging Face; --seeded uses the same architectures with random weights and no network.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

import harness
from harness import Arrays

EXPORTERS = ("torchscript", "dynamo")


def resnet50(seeded: bool) -> Any:
    model = timm.create_model("resnet50.a1_in1k", pretrained=not seeded, zero_init_last=False)
    if seeded:  # Gives the batch norms statistics that fit their inputs.
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
        for block in model.modules():  # An untrained branch at full gain amplifies any rounding.
            if hasattr(block, "bn3"):
                torch.nn.init.constant_(block.bn3.weight, 0.1)
    return model


def vit(seeded: bool) -> Any:
    kind = transformers.ViTForImageClassification
    if seeded:
        return kind(transformers.ViTConfig(num_labels=1000))
    return kind.from_pretrained("google/vit-base-patch16-224")


def minilm(seeded: bool) -> Any:
    if seeded:
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        return transformers.BertModel(transformers.BertConfig(**sizes))
    return transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def images(rows: int) -> Arrays:
    random = np.random.default_rng(rows)
    return {"pixels": random.standard_normal((rows, 3, 224, 224), np.float32)}


def sentences(*lengths: int) -> Arrays:
    """Padded to the longest."""
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    tokens = np.random.default_rng(lengths).integers(1000, 30000, mask.shape)
    return {"tokens": tokens * mask, "mask": mask.astype(np.int64)}


@dataclass(frozen=True)
class Network:
    make: Callable[[bool], Any]
    calls: list[Arrays]  # The first is also the exporter's example.
    axes: dict[int, str]  # The dynamic axes of every input and of the output.


NETWORKS = {
    "resnet50": Network(resnet50, [images(2), images(1), images(3)], {0: "batch"}),
    "vit": Network(vit, [images(2), images(1), images(3)], {0: "batch"}),
    "minilm": Network(
        minilm,
        [sentences(9, 5), sentences(1), sentences(3, 37, 20), sentences(128, 1, 77, 128, 64)],
        {0: "batch", 1: "length"},
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        outputs = self.model(*inputs)
        return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


def export(network: Network, exporter: str, seeded: bool, path: Path) -> None:
    torch.manual_seed(0)
    names = list(network.calls[0])
    dynamic: dict[str, Any] = (
        {"dynamic_shapes": (tuple(network.axes for _ in names),)}
        if exporter == "dynamo"
        else {"dynamic_axes": dict.fromkeys([*names, "output"], network.axes)}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput(network.make(seeded)).eval(),
            tuple(torch.from_numpy(x) for x in network.calls[0].values()),
            path,
            input_names=names,
            output_names=["output"],
            dynamo=exporter == "dynamo",
            verbose=False,
            **dynamic,
        )


def check(network: Network, path: Path, device: str, precision: str) -> str:
    """Returns the largest error and the batching, or raises."""
    reference, errors = harness.reference(path), []
    with harness.Daemon({"net": path.parent}, device=device, precision=precision) as daemon:
        for inputs in network.calls:
            actual, expected = daemon.model("net").infer(inputs), reference(inputs)
            harness.assert_outputs_close(actual, expected, harness.TOLERANCES[precision])
            errors.append(harness.relative_error(actual["output"], expected["output"]))
        report = daemon.model_report("net")
    reason = f": {report['batching_reason']}" if report["batching_reason"] else ""
    return f"error {max(errors):.1e}, batched by {report['batching']}{reason}"


def run(options: argparse.Namespace, work: Path) -> bool:
    passed = True
    for name in options.networks:
        for exporter in options.exporters:
            path = work / f"{name}-{exporter}{'-seeded' * options.seeded}" / "model.onnx"
            if not path.exists():
                export(NETWORKS[name], exporter, options.seeded, path)
            for precision in options.precisions:
                try:
                    result = check(NETWORKS[name], path, options.device, precision)
                except (AssertionError, harness.GpudError) as error:
                    result, passed = f"FAILED: {error}", False
                print(f"{name:9} {exporter:12} {precision}  {result}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--precisions", nargs="+", choices=harness.TOLERANCES, default=["fp32"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seeded", action="store_true")
    parser.add_argument("--work", type=Path, help="keeps the exports for later runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not run(options, options.work or Path(scratch)))


if __name__ == "__main__":
    main()
