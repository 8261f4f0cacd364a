"""The networks that gpud's speed is judged on, with seeded random weights.

`python3 networks.py DIR [NAME...]` writes DIR/NAME.onnx, with a dynamic batch axis.
It needs torch; the image classifiers also need torchvision, and minilm needs transformers.
"""

import copy
import functools
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from spec import Network
from variations import VARIATIONS
from zoo import HEADS, ZOO, mlp


class DenseTower(nn.Module):
    """AlphaGPU's connect-four evaluator: 84 -> 512, four residual layers, two heads."""

    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Linear(84, 512, bias=False)
        self.tower = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(4))
        self.policy = nn.Linear(512, 7)
        self.value = nn.Linear(512, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.base(x).relu()
        for layer in self.tower:
            h = (h + layer(h).relu()).relu()
        return self.policy(h), self.value(h).tanh()


def conv_bn(inputs: int, outputs: int, size: int) -> nn.Sequential:
    norm = nn.BatchNorm2d(outputs)
    norm.get_buffer("running_mean").normal_(0, 0.1)
    norm.get_buffer("running_var").uniform_(0.2, 0.6)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), norm)


class BoardTower(nn.Module):
    """A residual tower with policy and value heads, shaped like AlphaZero.jl's."""

    def __init__(self, squares: int, moves: int, blocks: int, filters: int) -> None:
        super().__init__()
        self.stem = conv_bn(3, filters, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv_bn(filters, filters, 3), nn.ReLU(), conv_bn(filters, filters, 3))
            for _ in range(blocks)
        )
        self.policy = nn.Sequential(
            *(conv_bn(filters, 32, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * squares, moves), nn.Softmax(1)),
        )
        self.value = nn.Sequential(
            *(conv_bn(filters, 32, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * squares, filters), nn.ReLU(), nn.Linear(filters, 1), nn.Tanh()),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.stem(x).relu()
        for block in self.blocks:
            h = (h + block(h)).relu()
        return self.policy(h), self.value(h)


class MiniLM(nn.Module):
    """The shape of all-MiniLM-L6-v2, mean-pooled."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        )
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.bert(input_ids=x).last_hidden_state.mean(1)


def resnet50() -> nn.Module:
    from torchvision import models

    return models.resnet50()


NETWORKS = {
    "surrogate": Network(
        lambda: mlp([32, 128, 128, 8], nn.Tanh), lambda n: torch.randn(n, 32), ("y",), (1, 1024)
    ),
    "dense-tower": Network(DenseTower, lambda n: torch.rand(n, 84), HEADS, (1, 64, 32768)),
    "connect4": Network(
        lambda: BoardTower(squares=42, moves=7, blocks=5, filters=128),
        lambda n: torch.rand(n, 3, 6, 7).round(),
        HEADS,
        (1, 64, 1024),
    ),
    "resnet50": Network(resnet50, lambda n: torch.randn(n, 3, 224, 224), ("logits",), (1, 64)),
    "minilm": Network(
        MiniLM, lambda n: torch.randint(1000, 30000, (n, 128)), ("embedding",), (1, 64)
    ),
    # These two show that speed does not depend on the sizes above.
    "elu-256": Network(
        lambda: mlp([48, 256, 256, 256, 256, 256, 12], nn.ELU),
        lambda n: torch.randn(n, 48),
        ("y",),
        (1, 64, 1024),
    ),
    "tower-9x9": Network(
        lambda: BoardTower(squares=81, moves=82, blocks=7, filters=64),
        lambda n: torch.rand(n, 3, 9, 9).round(),
        HEADS,
        (1, 64, 1024),
    ),
    **ZOO,
    **VARIATIONS,
}


@functools.cache
def build_once(name: str) -> nn.Module:
    torch.manual_seed(0)
    return NETWORKS[name].make().eval()


def build(name: str) -> nn.Module:
    return copy.deepcopy(build_once(name))


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def export(name: str, folder: Path) -> Path:
    """Writes the network, unless the folder has it already."""
    network, path = NETWORKS[name], folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        tensors = [*network.inputs, *network.outputs]
        # The exporter cannot write the one operator that this path runs.
        torch.backends.mha.set_fastpath_enabled(False)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                build(name),
                as_tuple(network.draw(2)),
                unfinished,
                input_names=list(network.inputs),
                output_names=list(network.outputs),
                dynamic_axes={name: {0: network.first_axes.get(name, "batch")} for name in tensors},
                opset_version=network.opset,
                dynamo=False,
            )
        torch.backends.mha.set_fastpath_enabled(True)
        unfinished.rename(path)
    return path


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for chosen in sys.argv[2:] or NETWORKS:
        print(export(chosen, Path(sys.argv[1])))
