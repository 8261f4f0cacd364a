"""A process that makes a peer's graphs early, and keeps them until it is their turn to be timed."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from cases import Cases
from common import Record
from harness.programs import PATIENCE_S
from networks import NETWORKS
from peers import PEERS, Forward, Graphs, make_forward, time_graphs

forwards: dict[Cases, Forward] = {}
graphs: dict[Cases, Graphs] = {}

# PyTorch remembers cuDNN's algorithms for each thread. So the first call, which compiles and runs
# beside other work, leaves this thread to choose them by timing when the GPU is quiet. The thread
# must outlive its graphs.
tuning_thread = ThreadPoolExecutor(1)


def build(cases: Cases, peer: str) -> Record:
    forwards[cases] = make_forward(cases.network, PEERS[peer])
    torch.backends.cudnn.benchmark = False
    example = NETWORKS[cases.network].draw(cases.rows)
    forwards[cases](example.cuda())
    torch.cuda.synchronize()
    return {"convolves": example.dim() == 4}


def capture(cases: Cases) -> None:
    torch.backends.cudnn.benchmark = True
    tuning_thread.submit(torch.set_grad_enabled, False).result()
    graphs[cases] = tuning_thread.submit(Graphs, forwards[cases], cases).result()


def measure(cases: Cases, peer: str, calls: int, seconds: float) -> Record:
    return time_graphs(graphs[cases], cases, peer, calls, seconds)


class PeerProcess:
    """Runs this module's functions in turn, for one peer, since PyTorch's settings are global."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def call(self, job: Callable[..., Any], *arguments: object) -> Any:
        return self.pool.submit(job, *arguments).result(PATIENCE_S)

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)
