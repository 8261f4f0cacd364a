"""Sixteen networks of the kinds that gpud's users run, with seeded random weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spec import Draw, Network


def conv(inputs: int, outputs: int, size: int = 3, bias: bool = True) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def batch_norm(channels: int) -> nn.Module:
    norm = nn.BatchNorm2d(channels)
    norm.get_buffer("running_mean").normal_(0, 0.1)
    norm.get_buffer("running_var").uniform_(0.5, 1.5)
    return norm


def mlp(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    parts = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), activation())]
    return nn.Sequential(*parts[:-1])


def normed_mlp(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(
        *(
            part
            for a, b in pairwise(widths)
            for part in (nn.Linear(a, b), nn.LayerNorm(b), activation())
        )
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class LstmPolicy(nn.Module):
    """One step of a recurrent actor. The caller carries the state."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(64, 256), nn.ELU(), nn.Linear(256, 256), nn.ELU())
        self.cell, self.policy, self.value = (
            nn.LSTM(256, 256),
            nn.Linear(256, 12),
            nn.Linear(256, 1),
        )

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        _, (h, c) = self.cell(self.encode(x)[None], (h[None], c[None]))
        return self.policy(h[0]), self.value(h[0]), h[0], c[0]


class PixelPolicy(nn.Module):
    """Takes frames as bytes."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.policy, self.value = body, nn.Linear(width, 18), nn.Linear(width, 1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        h = self.body(frames.to(self.policy.weight.dtype) / 255)
        return self.policy(h), self.value(h)


def atari() -> nn.Module:
    return PixelPolicy(
        nn.Sequential(
            nn.Conv2d(4, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(3136, 512),
            nn.ReLU(),
        ),
        512,
    )


def impala() -> nn.Module:
    def stage(a: int, b: int) -> nn.Module:
        blocks = (Residual(nn.ReLU(), conv(b, b), nn.ReLU(), conv(b, b)) for _ in range(2))
        return nn.Sequential(conv(a, b), nn.MaxPool2d(3, 2, 1), *blocks)

    return PixelPolicy(
        nn.Sequential(
            stage(3, 16),
            stage(16, 32),
            stage(32, 32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2048, 256),
            nn.ReLU(),
        ),
        256,
    )


class PooledBias(nn.Module):
    """Some channels are pooled over the board, and bias the others."""

    def __init__(self, channels: int, pooled: int) -> None:
        super().__init__()
        self.local, self.pooled = (
            conv(channels, channels, bias=False),
            conv(channels, pooled, bias=False),
        )
        self.norm, self.mix = batch_norm(pooled), nn.Linear(2 * pooled, channels)

    def forward(self, x: Tensor) -> Tensor:
        g = F.mish(self.norm(self.pooled(x)))
        return (
            self.local(x)
            + self.mix(torch.cat([g.mean((2, 3)), g.amax((2, 3))], 1))[:, :, None, None]
        )


class Go(nn.Module):
    """Ten pre-activation blocks of 128 on 19 x 19, with Mish and global pooling, as in KataGo."""

    def __init__(self, c: int = 128) -> None:
        super().__init__()
        self.stem, self.rules = conv(22, c, bias=False), nn.Linear(19, c)
        self.blocks = nn.Sequential(
            *(
                Residual(
                    batch_norm(c),
                    nn.Mish(),
                    PooledBias(c, 32) if i % 3 == 2 else conv(c, c, bias=False),
                    batch_norm(c),
                    nn.Mish(),
                    conv(c, c, bias=False),
                )
                for i in range(10)
            ),
            batch_norm(c),
            nn.Mish(),
        )
        self.policy = nn.Sequential(conv(c, 32, 1), nn.Mish(), conv(32, 1, 1), nn.Flatten())
        self.value = nn.Sequential(
            conv(c, 32, 1), nn.Mish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)
        )

    def forward(self, board: Tensor, rules: Tensor) -> tuple[Tensor, Tensor]:
        h = self.blocks(self.stem(board) + self.rules(rules)[:, :, None, None])
        return self.policy(h), self.value(h)


class Excited(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(c, c), batch_norm(c), nn.ReLU(), conv(c, c), batch_norm(c))
        self.gate = nn.Sequential(nn.Linear(c, 32), nn.ReLU(), nn.Linear(32, 2 * c))

    def forward(self, x: Tensor) -> Tensor:
        h = self.body(x)
        scale, shift = self.gate(h.mean((2, 3)))[:, :, None, None].chunk(2, 1)
        return (x + h * scale.sigmoid() + shift).relu()


class ChessResNet(nn.Module):
    """Ten squeeze-and-excitation blocks of 128 on 8 x 8, in lc0's manner."""

    def __init__(self, c: int = 128) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(112, c), batch_norm(c), nn.ReLU(), *(Excited(c) for _ in range(10))
        )
        self.policy = nn.Sequential(conv(c, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 1858))
        self.value = nn.Sequential(
            conv(c, 32, 1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2048, 128),
            nn.ReLU(),
            nn.Linear(128, 3),
        )

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        h = self.body(planes.to(self.body[0].weight.dtype))
        return self.policy(h), self.value(h)


class Encoder(nn.Module):
    """Pre-norm transformer layers."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.LayerNorm(width),
                    *(nn.Linear(width, width) for _ in range(4)),
                    Residual(
                        nn.LayerNorm(width),
                        nn.Linear(width, 4 * width),
                        nn.GELU(),
                        nn.Linear(4 * width, width),
                    ),
                ]
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        rows, tokens = x.shape[:2]
        for norm, *projections, out, feed in self.layers:
            h = norm(x)
            q, k, v = (
                p(h).view(rows, tokens, self.heads, self.width // self.heads).transpose(1, 2)
                for p in projections
            )
            x = feed(
                x
                + out(
                    F.scaled_dot_product_attention(q, k, v, mask)
                    .transpose(1, 2)
                    .reshape(rows, tokens, self.width)
                )
            )
        return self.norm(x)


class ChessTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.place = nn.Linear(112, 256), nn.Parameter(torch.randn(64, 256) * 0.1)
        self.encoder, self.policy, self.value = (
            Encoder(8, 256, 8),
            nn.Linear(256, 29),
            nn.Linear(256, 3),
        )

    def forward(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        h = self.encoder(self.embed(squares.to(self.place.dtype)) + self.place)
        return self.policy(h).flatten(1), self.value(h.mean(1))


class WorldModel(nn.Module):
    """A latent step with its reward, as a planner calls it."""

    def __init__(self) -> None:
        super().__init__()
        self.step = normed_mlp([536, 512, 512, 512], nn.Mish)
        self.reward = nn.Sequential(normed_mlp([536, 512, 512], nn.Mish), nn.Linear(512, 101))

    def forward(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([latent, action], 1)
        return self.step(both), self.reward(both)


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


def field() -> nn.Module:
    """A narrow surrogate, called on every cell of a grid."""
    return nn.Sequential(
        nn.Linear(4, 64),
        Sine(),
        *(p for _ in range(4) for p in (nn.Linear(64, 64), nn.SiLU())),
        nn.Linear(64, 3),
    )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(a: int, b: int) -> nn.Module:
            return nn.Sequential(
                conv(a, b), nn.GroupNorm(8, b), nn.SiLU(), conv(b, b), nn.GroupNorm(8, b), nn.SiLU()
            )

        self.down = nn.ModuleList(block(a, b) for a, b in pairwise((4, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.out = conv(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for i, down in enumerate(self.down):
            x = down(F.max_pool2d(x, 2) if i else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.out(x)


class MeshGraph(nn.Module):
    """Six rounds of message passing. A row is a node, with six edges."""

    def __init__(self, c: int = 128) -> None:
        super().__init__()
        self.nodes, self.edges = normed_mlp([12, c], nn.ReLU), normed_mlp([3, c], nn.ReLU)

        def mlp(inputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(inputs, c), nn.ReLU(), nn.Linear(c, c), nn.LayerNorm(c))

        self.message, self.update = (
            nn.ModuleList(mlp(3 * c) for _ in range(6)),
            nn.ModuleList(mlp(2 * c) for _ in range(6)),
        )
        self.out = nn.Linear(c, 3)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        n, e = self.nodes(nodes), self.edges(edges)
        for message, update in zip(self.message, self.update, strict=True):
            e = e + message(torch.cat([e, n[senders], n[receivers]], 1))
            n = n + update(
                torch.cat(
                    [n, torch.zeros_like(n).scatter_add(0, receivers[:, None].expand_as(e), e)], 1
                )
            )
        return self.out(n)


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.out = nn.GRU(16, 128, 2, batch_first=True), nn.Linear(128, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.gru(x)[0][:, -1])


class Bert(nn.Module):
    """BERT-base's size, with a padding mask."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.place = nn.Embedding(30522, 768), nn.Parameter(torch.randn(512, 768) * 0.1)
        self.encoder = Encoder(12, 768, 12)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(
            self.words(ids) + self.place[: ids.shape[1]], mask[:, None, None, :] != 0
        )[:, 0]


class Speech(nn.Module):
    """The size of Whisper-tiny's encoder: 1,500 tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU()
        )
        self.place, self.encoder = nn.Parameter(torch.randn(1500, 384) * 0.1), Encoder(4, 384, 6)

    def forward(self, mel: Tensor) -> Tensor:
        return self.encoder(self.stem(mel).transpose(1, 2) + self.place)


def vision(name: str) -> Callable[[], nn.Module]:
    """Untrained batch norms let the signal die away, so they first see some data."""

    def make() -> nn.Module:
        from torchvision import models

        net = getattr(models, name)()
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
            if isinstance(layer, nn.Linear) and not layer.weight.any():
                layer.reset_parameters()
        with torch.no_grad():
            net.train()(torch.randn(4, 3, 224, 224))
        return net

    return make


def normal(*shapes: tuple[int, ...]) -> Draw:
    return lambda n: tuple(torch.randn(n, *shape) for shape in shapes)


def octets(top: int, *shape: int) -> Draw:
    return lambda n: (torch.randint(0, top, (n, *shape), dtype=torch.uint8),)


def mesh(n: int) -> tuple[Tensor, ...]:
    return (
        torch.randn(n, 12),
        torch.randn(6 * n, 3),
        torch.randint(0, n, (6 * n,)),
        torch.randint(0, n, (6 * n,)),
    )


def sentences(n: int) -> tuple[Tensor, ...]:
    return torch.randint(1000, 30000, (n, 512)), (
        torch.arange(512) < torch.randint(400, 513, (n, 1))
    ).long()


IMAGES = normal((3, 224, 224))
HEADS, Y = ("policy", "value"), ("y",)
EDGE_INPUTS = ("edges", "senders", "receivers")
network = partial(Network, opset=18)
ZOO = {
    "lstm-policy": network(
        LstmPolicy,
        normal((64,), (256,), (256,)),
        (*HEADS, "next_h", "next_c"),
        (1, 256),
        ("x", "h", "c"),
    ),
    "world-model": network(
        WorldModel, normal((512,), (24,)), ("next", "reward"), (1, 512), ("latent", "action")
    ),
    "atari": network(atari, octets(256, 4, 84, 84), HEADS, (1, 256)),
    "impala": network(impala, octets(256, 3, 64, 64), HEADS, (1, 256)),
    "go": network(
        Go,
        lambda n: (torch.rand(n, 22, 19, 19).round(), torch.rand(n, 19)),
        HEADS,
        (1, 128),
        ("board", "rules"),
    ),
    "chess-resnet": network(ChessResNet, octets(2, 112, 8, 8), HEADS, (1, 256)),
    "chess-transformer": network(ChessTransformer, octets(2, 64, 112), HEADS, (1, 256)),
    "field": network(field, normal((4,)), Y, (4096, 1 << 20)),
    "unet": network(UNet, normal((4, 128, 128)), Y, (1, 16)),
    "mesh-graph": network(
        MeshGraph,
        mesh,
        Y,
        (2000, 20000),
        ("nodes", *EDGE_INPUTS),
        dict.fromkeys(EDGE_INPUTS, "edge_count"),
    ),
    "forecaster": network(Forecaster, normal((100, 16)), Y, (1, 256)),
    "mobilenet": network(vision("mobilenet_v3_large"), IMAGES, Y, (1, 64)),
    "convnext": network(vision("convnext_tiny"), IMAGES, Y, (1, 64)),
    "vit": network(vision("vit_b_16"), IMAGES, Y, (1, 64)),
    "bert": network(Bert, sentences, Y, (1, 16), ("ids", "mask")),
    "speech": network(Speech, normal((80, 3000)), Y, (1, 8)),
}
