"""An expert's PyTorch, inside the caller's process: float32 on the host in, and the same out.

The buffers are pinned, images are channels-last, and one CUDA graph holds both copies and the
network. Each of the rotating inputs has a graph of its own, so that no call pays for a host copy.
"""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cases import CASE_COUNT, Cases, stack
from common import Record, load_arrays
from networks import NETWORKS, as_tuple, build

# torch.compile then treats weights as constants, and folds batch norms. The processes that compile
# inherit this.
os.environ["TORCHINDUCTOR_FREEZING"] = "1"

Forward = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class Peer:
    precision: str
    compiled: bool = False


PEERS = {
    "graph-fp32": Peer("fp32"),
    "graph-tf32": Peer("tf32"),
    "graph-fp16": Peer("fp16"),
    "compiled": Peer("fp16", compiled=True),
}


def make_forward(network: str, peer: Peer) -> Forward:
    warnings.filterwarnings("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = peer.precision != "fp32"
    torch.backends.cuda.matmul.allow_tf32 = peer.precision == "tf32"
    dtype = torch.half if peer.precision == "fp16" else torch.float
    net = build(network)
    has_volumes = any(weight.dim() == 5 for weight in net.parameters())
    rank, layout = (5, torch.channels_last_3d) if has_volumes else (4, torch.channels_last)
    net = net.cuda().to(dtype, memory_format=layout)

    def convert(x: Tensor) -> Tensor:
        if x.is_floating_point():
            x = x.to(dtype)
        return x.contiguous(memory_format=layout) if x.dim() == rank else x

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = net(*[convert(x) for x in inputs])
        return tuple([output.float() for output in as_tuple(outputs)])

    return torch.compile(forward, dynamic=False) if peer.compiled else forward


def repeat_us(
    replays: Sequence[Callable[[], object]],
    calls: int,
    seconds: float,
    synchronize: Callable[[], object] = torch.cuda.synchronize,
) -> list[float]:
    """Calls them in turn, and times each until the GPU has finished."""
    clock = time.perf_counter
    times: list[float] = []
    end = clock() + seconds
    while len(times) < calls or clock() < end:
        replay = replays[len(times) % len(replays)]
        start = clock()
        replay()
        synchronize()
        times.append(clock() - start)
    return [each * 1e6 for each in times]


def time_warm(
    replays: Sequence[Callable[[], object]],
    calls: int,
    seconds: float,
    synchronize: Callable[[], object] = torch.cuda.synchronize,
) -> Record:
    repeat_us(replays, 5, 0.05, synchronize)
    times = repeat_us(replays, calls, seconds, synchronize)
    median, p99 = np.percentile(times, [50, 99])
    return {"calls": len(times), "median_us": median, "p99_us": p99}


class Graphs:
    """Holds every tensor whose address the graphs have baked in."""

    def __init__(self, forward: Forward, cases: Cases) -> None:
        example = as_tuple(NETWORKS[cases.network].draw(cases.rows))
        self.forward = forward
        self.inputs = [[x.pin_memory() for x in example] for _ in range(CASE_COUNT)]
        self.on_device = [x.cuda() for x in example]
        for _ in range(3):
            sample = forward(*self.on_device)
        self.outputs = [torch.empty(output.shape).pin_memory() for output in sample]
        self.graphs = [torch.cuda.CUDAGraph() for _ in self.inputs]
        pool = torch.cuda.graph_pool_handle()
        for graph, inputs in zip(self.graphs, self.inputs, strict=True):
            with torch.cuda.graph(graph, pool=pool):
                self.call(inputs)

    def call(self, inputs: Sequence[Tensor]) -> None:
        for on_device, host in zip(self.on_device, inputs, strict=True):
            on_device.copy_(host, non_blocking=True)
        for host, output in zip(self.outputs, self.forward(*self.on_device), strict=True):
            host.copy_(output, non_blocking=True)

    def answers(self) -> list[list[Tensor]]:
        """Each graph's outputs."""
        each = []
        for graph in self.graphs:
            graph.replay()
            torch.cuda.synchronize()
            each.append([output.clone() for output in self.outputs])
        return each


def time_graphs(graphs: Graphs, cases: Cases, name: str, calls: int, seconds: float) -> Record:
    """A peer whose outputs miss the tolerance keeps its time, and the record says so."""
    network, inputs = NETWORKS[cases.network], load_arrays(cases.path("inputs"))
    for case, tensors in enumerate(graphs.inputs):
        for pinned, input_name in zip(tensors, network.inputs, strict=True):
            pinned.copy_(torch.from_numpy(inputs[input_name][case]))
    record = time_warm([graph.replay for graph in graphs.graphs], calls, seconds)
    outputs = stack(network.outputs, graphs.answers())
    return record | cases.check(outputs, PEERS[name].precision)
