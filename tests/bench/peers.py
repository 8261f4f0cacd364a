"""An expert's PyTorch, inside the caller's process: float32 on the host in, and the same out.

The buffers are pinned, images are channels-last, and one CUDA graph holds both copies and the
network. Each of the rotating inputs has a graph of its own, so that no call pays for a host copy.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cases import CASE_COUNT, Cases
from common import Record, load_arrays
from networks import NETWORKS, as_tuple, build

Forward = Callable[[Tensor], tuple[Tensor, ...]]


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
    net, dtype = build(network).cuda(), torch.float
    if peer.precision == "fp16":
        net, dtype = net.half().to(memory_format=torch.channels_last), torch.half

    def forward(x: Tensor) -> tuple[Tensor, ...]:
        if x.is_floating_point():
            x = x.to(dtype)
        if x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        return tuple(output.float() for output in as_tuple(net(x)))

    return torch.compile(forward, dynamic=False) if peer.compiled else forward


def repeat_us(replays: Sequence[Callable[[], object]], calls: int, seconds: float) -> list[float]:
    """Calls them in turn, and times each until the GPU has finished."""
    clock, synchronize = time.perf_counter, torch.cuda.synchronize
    times: list[float] = []
    end = clock() + seconds
    while len(times) < calls or clock() < end:
        replay = replays[len(times) % len(replays)]
        start = clock()
        replay()
        synchronize()
        times.append(clock() - start)
    return [each * 1e6 for each in times]


class Graphs:
    """Holds every tensor whose address the graphs have baked in."""

    def __init__(self, forward: Forward, cases: Cases) -> None:
        example = NETWORKS[cases.network].draw(cases.rows)
        self.forward = forward
        self.inputs = [example.pin_memory() for _ in range(CASE_COUNT)]
        self.on_device = example.cuda()
        for _ in range(3):
            sample = forward(self.on_device)
        self.outputs = [torch.empty(output.shape).pin_memory() for output in sample]
        self.graphs = [torch.cuda.CUDAGraph() for _ in self.inputs]
        pool = torch.cuda.graph_pool_handle()
        for graph, x in zip(self.graphs, self.inputs, strict=True):
            with torch.cuda.graph(graph, pool=pool):
                self.call(x)

    def call(self, x: Tensor) -> None:
        self.on_device.copy_(x, non_blocking=True)
        for host, output in zip(self.outputs, self.forward(self.on_device), strict=True):
            host.copy_(output, non_blocking=True)

    def answers(self) -> list[Tensor]:
        """For each output, what every graph gives."""
        each = []
        for graph in self.graphs:
            graph.replay()
            torch.cuda.synchronize()
            each.append([output.clone() for output in self.outputs])
        return [torch.stack(output) for output in zip(*each, strict=True)]


def time_graphs(graphs: Graphs, cases: Cases, name: str, calls: int, seconds: float) -> Record:
    """A peer whose outputs miss the tolerance keeps its time, and the record says so."""
    for pinned, x in zip(graphs.inputs, load_arrays(cases.path("inputs"))["x"], strict=True):
        pinned.copy_(torch.from_numpy(x))
    replays = [graph.replay for graph in graphs.graphs]
    repeat_us(replays, calls=5, seconds=0.05)
    times = repeat_us(replays, calls, seconds)
    median, p99 = np.percentile(times, [50, 99])
    record: Record = {"calls": len(times), "median_us": median, "p99_us": p99}
    answers = [answer.numpy() for answer in graphs.answers()]
    outputs = dict(zip(NETWORKS[cases.network].outputs, answers, strict=True))
    return record | cases.check(outputs, PEERS[name].precision)
