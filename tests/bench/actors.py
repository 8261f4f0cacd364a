"""Steps a second of RL actors in processes, each asking for one observation's answer at a time.

The same actors use gpud, their own CPU copies of the policy, and TorchRL's inference server if
that is installed. A step does nothing but get the answer and choose an action from it.

PATH=build/bin:$PATH PYTHONPATH=build/python python3 tests/bench/actors.py
"""

import argparse
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import gpud
import zoo

WARM_UP_S = 0.5
HAS_TORCHRL = importlib.util.find_spec("torchrl") is not None
PROCESSES = multiprocessing.get_context("fork")


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.policy, self.value = nn.Linear(64, 6), nn.Linear(64, 1)

    def forward(self, obs: Any) -> tuple[Any, Any]:
        hidden = self.body(obs)
        return self.policy(hidden), self.value(hidden)


def make_network(name: str) -> tuple[Any, Any]:
    """The policy, and one observation."""
    random = np.random.default_rng(0)
    if name == "mlp":
        return Mlp().eval(), random.random(17, np.float32)
    frames = random.integers(256, size=(3, 64, 64), dtype=np.uint8)
    return zoo.impala().eval(), frames


class Actors:
    """Forked at once, before this process has a CUDA context, and idle until they are timed."""

    def __init__(self, policy: Any, obs: Any, count: int) -> None:
        self.policy, self.obs, self.pipes = policy, obs, []
        self.together = PROCESSES.Barrier(count)
        if HAS_TORCHRL:
            from tensordict import TensorDict
            from torchrl.modules.inference_server import ProcessSlotTransport

            self.request = TensorDict(obs=torch.from_numpy(obs))
            with torch.no_grad():
                logits, value = policy(self.request["obs"][None])
            response = TensorDict(logits=logits[0], value=value[0])
            self.transport = ProcessSlotTransport(
                self.request, response, num_slots=count, ctx=PROCESSES
            )
        for _ in range(count):
            ours, theirs = PROCESSES.Pipe()
            remote = self.transport.client() if HAS_TORCHRL else None
            PROCESSES.Process(target=self._run, args=(theirs, remote), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)

    def _logits_by(self, backend: str, model: Any, remote: Any) -> Callable[[Any], Any]:
        if backend == "gpud":
            return lambda obs: model(obs)[0]
        if backend == "own copy":
            return lambda obs: self.policy(torch.from_numpy(obs)[None])[0][0].numpy()
        from tensordict import TensorDict

        return lambda obs: remote(TensorDict(obs=torch.from_numpy(obs)))["logits"].numpy()

    def _run(self, pipe: Any, remote: Any) -> None:
        try:
            self._act(pipe, remote)
        finally:
            self.together.abort()  # Or the others would wait for this one for ever.

    def _act(self, pipe: Any, remote: Any) -> None:
        torch.set_grad_enabled(False)
        expected = self._logits_by("own copy", None, None)(self.obs)
        while True:
            backend, model, seconds = pipe.recv()
            logits = self._logits_by(backend, model, remote)
            error = np.linalg.norm(logits(self.obs) - expected) / np.linalg.norm(expected)
            assert error < 1e-2, f"{backend} is wrong by {error}"
            for length in (WARM_UP_S, seconds):
                self.together.wait()
                steps, start = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - start) < length:
                    logits(self.obs).argmax()
                    steps += 1
            pipe.send(steps / elapsed)

    def rate(self, backend: str, seconds: float, model: gpud.Model | None = None) -> float:
        for pipe in self.pipes:
            pipe.send((backend, model, seconds))
        return float(sum(pipe.recv() for pipe in self.pipes))


def torchrl_rate(actors: Actors, device: str, seconds: float) -> float:
    """The server has its transport of shared slots and, on a GPU, the policy in a CUDA graph."""
    from tensordict.nn import TensorDictModule
    from torchrl.modules.inference_server import InferenceServer

    count = len(actors.pipes)
    with InferenceServer(
        TensorDictModule(actors.policy.to(device), ["obs"], ["logits", "value"]),
        actors.transport,
        request_spec=actors.request,
        max_batch_size=count,
        static_batch_size=None if device == "cpu" else count,
        policy_device=device,
        output_device="cpu",
        collect_stats=False,
        policy_version_key=None,
    ):
        return actors.rate("torchrl", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", help="of gpud and of TorchRL's server")
    parser.add_argument("--actors", type=int, default=max(len(os.sched_getaffinity(0)) - 2, 2))
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument(
        "--networks", nargs="+", choices=["mlp", "impala"], default=["mlp", "impala"]
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    by_network = {name: Actors(*make_network(name), options.actors) for name in options.networks}

    with gpud.serve(device=options.device) as client:
        print(f"{options.actors} actors, fp32, on {client.status()['device']['name']}\n")
        print("| Policy | gpud | Own CPU copy | TorchRL's server |\n|---|--:|--:|--:|")
        for name, actors in by_network.items():
            client.push(name, actors.policy, actors.obs[None])
            client.model(name)(actors.obs[None])
            while any(model["tuning_plans"] for model in client.models()):
                time.sleep(0.01)
            rates = [actors.rate("gpud", options.seconds, client.model(name))]
            rates.append(actors.rate("own copy", options.seconds))
            if HAS_TORCHRL:
                rates.append(torchrl_rate(actors, options.device, options.seconds))
            cells = [f"{rate:,.0f}" for rate in rates] + ["not installed"] * (not HAS_TORCHRL)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
