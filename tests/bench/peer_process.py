"""A process that makes a peer's graphs early, and keeps them until it is their turn to be timed."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from cases import Cases
from common import Record
from harness.programs import PATIENCE_S
from networks import NETWORKS, as_tuple, build_once
from peers import PEERS, Forward, Graphs, make_forward, time_graphs

CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

forwards: dict[tuple[Cases, str], Forward] = {}
graphs: dict[tuple[Cases, str], Graphs] = {}

# PyTorch remembers cuDNN's algorithms for each thread. So the first call, which compiles and runs
# beside other work, leaves this thread to choose them by timing when the GPU is quiet. The thread
# must outlive its graphs.
tuning_thread = ThreadPoolExecutor(1)


def build(cases: Cases, peer: str) -> Record:
    forwards[cases, peer] = make_forward(cases.network, PEERS[peer])
    torch.backends.cudnn.benchmark = False
    example = as_tuple(NETWORKS[cases.network].draw(cases.rows))
    forwards[cases, peer](*[x.cuda() for x in example])
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    layers = build_once(cases.network).modules()
    return {"convolves": any(isinstance(layer, CONVOLUTIONS) for layer in layers)}


def capture(cases: Cases, peer: str) -> None:
    torch.backends.cudnn.benchmark = True
    tuning_thread.submit(torch.set_grad_enabled, False).result()
    graphs[cases, peer] = tuning_thread.submit(Graphs, forwards[cases, peer], cases).result()
    torch.cuda.empty_cache()


def measure(cases: Cases, peer: str, calls: int, seconds: float) -> Record:
    return time_graphs(graphs[cases, peer], cases, peer, calls, seconds)


class PeerProcess:
    """Runs this module's functions in turn, at one precision: PyTorch's settings are global."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def call(self, job: Callable[..., Any], *arguments: object) -> Any:
        return self.pool.submit(job, *arguments).result(PATIENCE_S)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
