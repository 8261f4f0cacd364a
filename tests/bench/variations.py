"""Networks of the zoo's kinds with other widths, boards, activations and norms, in 1-D and 3-D too.

They show whether a fast path is general.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spec import Network
from zoo import (
    HEADS,
    IMAGES,
    ZOO,
    Residual,
    Y,
    batch_norm,
    conv,
    mlp,
    network,
    normal,
    normed_mlp,
    vision,
)


class GruPolicy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.cell = normed_mlp([48, 192, 192], nn.Tanh), nn.GRU(192, 384)
        self.policy = mlp([384, 128, 7], nn.SiLU)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(self.encode(x)[None], h[None])[1][0]
        return self.policy(h).softmax(1), h


class Recurrent(nn.Module):
    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        self.layers = layers
        self.out = nn.Linear(layers.hidden_size * (1 + layers.bidirectional), 5)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.layers(x)[0].mean(1))


def dilated() -> nn.Module:
    def block(dilation: int) -> nn.Module:
        wide = nn.Conv1d(96, 96, 5, padding=2 * dilation, dilation=dilation)
        return Residual(wide, nn.GroupNorm(1, 96), nn.GELU(), nn.Conv1d(96, 96, 1))

    blocks = (block(2**i) for i in range(8))
    return nn.Sequential(nn.Conv1d(12, 96, 7, padding=3), *blocks, nn.AdaptiveAvgPool1d(1))


class Volume(nn.Module):
    """A 3-D U-Net."""

    def __init__(self) -> None:
        super().__init__()

        def block(*widths: int) -> nn.Module:
            layers = [
                (nn.Conv3d(a, b, 3, padding=1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU())
                for a, b in pairwise(widths)
            ]
            return nn.Sequential(*(part for layer in layers for part in layer))

        self.down = nn.ModuleList([block(2, 16, 16), block(16, 32, 32), block(32, 64, 64)])
        self.up = nn.ModuleList([block(96, 32, 32), block(48, 16, 16)])
        self.out = nn.Conv3d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for i, down in enumerate(self.down):
            x = down(F.max_pool3d(x, 2) if i else x)
            skips.append(x)
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([F.interpolate(x, scale_factor=2, mode="trilinear"), skip], 1))
        return self.out(x)


class Board(nn.Module):
    def __init__(self, side: int, c: int, block: Callable[[int], nn.Module], blocks: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(6, c), *(block(c) for _ in range(blocks)))
        self.policy = nn.Sequential(conv(c, 2, 1), nn.ReLU(), nn.Flatten())
        self.moves = nn.Linear(2 * side * side, side * side + 1)
        self.value = mlp([c, 64, 1], nn.ReLU)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.body(x)
        return self.moves(self.policy(h)).log_softmax(1), self.value(h.mean((2, 3))).tanh()


def preactivated(c: int) -> nn.Module:
    return Residual(batch_norm(c), nn.SiLU(), conv(c, c), batch_norm(c), nn.SiLU(), conv(c, c))


def leaky(c: int) -> nn.Module:
    body = Residual(conv(c, c), batch_norm(c), nn.LeakyReLU(), conv(c, c), batch_norm(c))
    return nn.Sequential(body, nn.LeakyReLU())


def group_normed(c: int) -> nn.Module:
    body = Residual(conv(c, c), nn.GroupNorm(4, c), nn.ELU(), conv(c, c), nn.GroupNorm(4, c))
    return nn.Sequential(body, nn.ELU())


class Radiance(nn.Module):
    """Fourier features, and a skip that joins them to a hidden layer."""

    def __init__(self) -> None:
        super().__init__()
        self.octaves = nn.Parameter(2.0 ** torch.arange(6) / 4)
        self.first = mlp([39, 128, 128, 128], nn.ReLU)
        self.second = mlp([167, 128, 128, 4], nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        angles = (x[:, :, None] * self.octaves).flatten(1)
        features = torch.cat([x, angles.sin(), angles.cos()], 1)
        return self.second(torch.cat([self.first(features).relu(), features], 1)).sigmoid()


class GraphAttention(nn.Module):
    """A softmax over each node's edges."""

    def __init__(self, c: int = 64) -> None:
        super().__init__()
        self.nodes, self.out = nn.Linear(12, c), nn.Linear(c, 2)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(c, c), mlp([2 * c + 3, c, 1], nn.SiLU), nn.LayerNorm(c)])
            for _ in range(4)
        )

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        n = self.nodes(nodes)
        for value, score, norm in self.layers:
            weights = score(torch.cat([n[senders], n[receivers], edges], 1)).exp()
            totals = torch.zeros_like(n[:, :1]).scatter_add(0, receivers[:, None], weights)
            messages = value(n)[senders] * (weights / totals[receivers])
            places = receivers[:, None].expand_as(messages)
            n = norm(n + F.elu(torch.zeros_like(n).scatter_add(0, places, messages)))
        return self.out(n)


class Decoder(nn.Module):
    """Causal attention with rotary positions and shared keys, RMS norms and gated feed-forwards."""

    def __init__(self, width: int = 384, tokens: int = 160) -> None:
        super().__init__()
        self.words, self.out = nn.Embedding(4000, width), nn.Linear(width, 500)
        sizes = [(width, width), (width, 96), (width, 96), (width, width)]
        sizes += [(width, 1024), (width, 1024), (1024, width)]
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in sizes) for _ in range(6)
        )
        angles = torch.arange(tokens)[:, None] * 1e4 ** -(torch.arange(24) / 24).repeat(2)
        self.cos, self.sin = nn.Parameter(angles.cos()), nn.Parameter(angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        return x * self.cos + torch.cat([-x[..., 24:], x[..., :24]], -1) * self.sin

    def forward(self, ids: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

        x = self.words(ids)
        for *projections, out, gate, up, down in self.layers:
            h = norm(x)
            q, k, v = (p(h).unflatten(2, (-1, 48)).transpose(1, 2) for p in projections)
            k, v = (t.repeat_interleave(4, 1) for t in (self.rotate(k), v))
            h = F.scaled_dot_product_attention(self.rotate(q), k, v, is_causal=True)
            x = x + out(h.transpose(1, 2).flatten(2))
            h = norm(x)
            x = x + down(F.silu(gate(h)) * up(h))
        return self.out(norm(x[:, -1]))


class Swap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


def conformer(c: int = 144) -> nn.Module:
    def block() -> nn.Module:
        local = Residual(
            *(nn.LayerNorm(c), Swap(), nn.Conv1d(c, 2 * c, 1), nn.GLU(1)),
            *(nn.Conv1d(c, c, 31, padding=15, groups=c), nn.SiLU(), nn.Conv1d(c, c, 1), Swap()),
        )
        return nn.Sequential(nn.TransformerEncoderLayer(c, 4, 4 * c, batch_first=True), local)

    return nn.Sequential(nn.Linear(40, c), *(block() for _ in range(4)), nn.Linear(c, 30))


def mixer(c: int = 192, tokens: int = 64) -> nn.Module:
    def block() -> nn.Module:
        across = Residual(nn.LayerNorm(c), Swap(), mlp([tokens, 128, tokens], nn.GELU), Swap())
        return nn.Sequential(across, Residual(nn.LayerNorm(c), mlp([c, 4 * c, c], nn.GELU)))

    stem = nn.Sequential(nn.Conv2d(3, c, 4, 4), nn.Flatten(2), Swap())
    return nn.Sequential(stem, *(block() for _ in range(6)), Swap(), nn.AdaptiveAvgPool1d(1))


def points() -> nn.Module:
    layers = [(nn.Conv1d(a, b, 1), nn.ReLU()) for a, b in pairwise([3, 64, 128, 512])]
    pool = nn.Sequential(nn.MaxPool1d(1024), nn.Flatten())
    return nn.Sequential(
        *(p for layer in layers for p in layer), pool, mlp([512, 256, 40], nn.ReLU)
    )


def painter() -> nn.Module:
    """Decodes a latent to a 64 x 64 picture."""
    layers = [
        (nn.ConvTranspose2d(a, b, 4, 2, 1), nn.SiLU()) for a, b in pairwise([256, 128, 64, 32])
    ]
    start = nn.Sequential(nn.Linear(230, 4096), nn.Unflatten(1, (256, 4, 4)))
    end = nn.ConvTranspose2d(32, 3, 4, 2, 1)
    return nn.Sequential(start, *(part for layer in layers for part in layer), end)


class Ensemble(nn.Module):
    """Seven dynamics models as batched products."""

    def __init__(self) -> None:
        super().__init__()
        sizes = list(pairwise([23, 200, 200, 200, 18]))
        self.weights = nn.ParameterList(torch.randn(7, a, b) / a**0.5 for a, b in sizes)
        self.biases = nn.ParameterList(torch.randn(7, 1, b) / 10 for _, b in sizes)

    def forward(self, x: Tensor) -> Tensor:
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (F.silu(x) if i else x) @ weight + bias
        return x.mean(0)


def odd_actor() -> nn.Module:
    """No width is a multiple of 8."""
    hidden = [
        nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.Mish())
        for a, b in pairwise([111, 300, 150])
    ]
    return nn.Sequential(*hidden, nn.Linear(150, 17), nn.Tanh())


def wrapped(c: int) -> nn.Module:
    """A block for a board whose edges meet."""
    return Residual(nn.Conv2d(c, c, 3, padding=1, padding_mode="circular"), nn.ReLU())


class ShapeDecoder(nn.Module):
    """Joins one code for a whole cloud to each of its points."""

    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = mlp([3, 64, 256], nn.ReLU), mlp([259, 128, 128, 1], nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        code = self.encode(x).amax(1, keepdim=True).expand(-1, x.shape[1], -1)
        return self.decode(torch.cat([code, x], 2))


def sparse_board() -> nn.Module:
    """Sums the embeddings of the pieces on a board, as a chess engine's evaluator does."""
    bag = nn.EmbeddingBag(40960, 256, mode="sum")
    return nn.Sequential(bag, nn.Hardtanh(0, 1), mlp([256, 32, 32, 1], nn.ReLU))


def pieces(n: int) -> tuple[Tensor]:
    return (torch.randint(0, 40960, (n, 30)),)


class Entities(nn.Module):
    """Pools the visible units of a game, from observations that may not be finite."""

    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decide = mlp([24, 128, 256], nn.ReLU), mlp([256, 512, 512, 20], nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        h = self.encode(x.nan_to_num())
        return self.decide(h.masked_fill(x[..., :1] > 1, torch.finfo(h.dtype).min).amax(1))


def words(n: int) -> tuple[Tensor]:
    return (torch.randint(0, 4000, (n, 160)),)


def plain(make: Callable[[], nn.Module], shape: tuple[int, ...], *rows: int) -> Network:
    return network(make, normal(shape), Y, rows)


def board(side: int, c: int, block: Callable[[int], nn.Module], blocks: int) -> Network:
    return network(lambda: Board(side, c, block, blocks), normal((6, side, side)), HEADS, (1, 256))


VARIATIONS = {
    "gru-policy": network(
        GruPolicy, normal((48,), (384,)), ("policy", "next_h"), (1, 256), ("x", "h")
    ),
    "lstm-256": plain(lambda: Recurrent(nn.LSTM(24, 256, 2, batch_first=True)), (60, 24), 1, 128),
    "lstm-512": plain(lambda: Recurrent(nn.LSTM(32, 512, batch_first=True)), (40, 32), 1, 64),
    "bilstm-64": plain(
        lambda: Recurrent(nn.LSTM(10, 64, batch_first=True, bidirectional=True)), (200, 10), 1, 256
    ),
    "dilated": plain(dilated, (12, 1000), 1, 64),
    "volume": plain(Volume, (2, 48, 48, 48), 1, 4),
    "hex": board(11, 96, preactivated, 8),
    "gomoku": board(15, 64, leaky, 8),
    "latent-board": board(6, 192, group_normed, 6),
    "odd-board": board(13, 100, preactivated, 6),
    "torus": board(9, 48, wrapped, 8),
    "odd-actor": plain(odd_actor, (111,), 1, 4096),
    "shape-decoder": plain(ShapeDecoder, (2000, 3), 1, 64),
    "pinn": plain(lambda: mlp([3, *[40] * 6, 2], nn.Tanh), (3,), 2048, 1 << 19),
    "radiance": plain(Radiance, (3,), 4096, 1 << 18),
    "graph-attention": replace(ZOO["mesh-graph"], make=GraphAttention, rows=(1000, 30000)),
    "decoder": network(Decoder, words, Y, (1, 32)),
    "conformer": plain(conformer, (400, 40), 1, 32),
    "mixer": plain(mixer, (3, 32, 32), 1, 256),
    "points": plain(points, (3, 1024), 1, 128),
    "painter": plain(painter, (230,), 1, 128),
    "ensemble": plain(Ensemble, (23,), 1, 4096),
    "sparse-board": network(sparse_board, pieces, Y, (1, 4096)),
    "entities": plain(Entities, (48, 24), 1, 512),
    "efficientnet": network(vision("efficientnet_b0"), IMAGES, Y, (1, 32)),
    "regnet": network(vision("regnet_y_800mf"), IMAGES, Y, (1, 32)),
    "densenet": network(vision("densenet121"), IMAGES, Y, (1, 32)),
    "shufflenet": network(vision("shufflenet_v2_x1_0"), IMAGES, Y, (1, 32)),
    "swin": network(vision("swin_t"), IMAGES, Y, (1, 32)),
}
