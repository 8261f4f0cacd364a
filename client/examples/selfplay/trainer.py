"""Teaches a network connect four, from random weights, by playing itself through gpud.

It starts a daemon and the players, trains on their games, and pushes new weights every second.
Now and then the network plays a match against the same search with random playouts.
"""

import argparse
import contextlib
import csv
import io
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

import gpud

NAME = "connect4"
PLANES, SAMPLE = 84, 93  # Floats in connect4.c's struct sample: its planes, and all of it.
WINDOW = 200_000  # The most positions that are trained on: the newer half, up to this many.
REUSE = 12  # How often a position is trained on, on average.


class Network(nn.Module):
    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()

        def conv(inputs: int = channels) -> nn.Module:
            return nn.Conv2d(inputs, channels, 3, padding=1)

        self.stem = conv(2)
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(blocks))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(channels * 42, 128), nn.ReLU())
        self.policy, self.value = nn.Linear(128, 7), nn.Linear(128, 1)

    def forward(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        h = self.stem(planes).relu()
        for block in self.blocks:
            h = (h + block(h)).relu()
        h = self.head(h)
        return self.policy(h).log_softmax(1), self.value(h).tanh()


def export(network: Network) -> bytes:
    """With nothing folded, the initializers are the tensors of state_dict(), by the same names."""
    file, names = io.BytesIO(), ["planes", "policy", "value"]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(network, (torch.zeros(2, 2, 6, 7),), file),
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "batch"} for name in names},
            do_constant_folding=False,
            dynamo=False,
        )
    return file.getvalue()


class Trainer:
    def __init__(self, network: Network, games: IO[bytes], device: str, batch: int) -> None:
        self.network, self.batch = network.to(device), batch
        self.optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3, weight_decay=0.01)
        self.window = torch.zeros(WINDOW, SAMPLE, device=device)
        self.positions, self.trained, self.loss = 0, 0, torch.tensor(float("nan"))
        self.arrivals: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self.listen, args=[games], daemon=True).start()

    def listen(self, games: IO[bytes]) -> None:
        while chunk := games.read(256 * SAMPLE * 4):
            self.arrivals.put(chunk)

    def take_arrivals(self) -> None:
        for _ in range(self.arrivals.qsize()):
            samples = torch.tensor(np.frombuffer(self.arrivals.get(), np.float32)).view(-1, SAMPLE)
            places = torch.arange(self.positions, self.positions + len(samples)) % WINDOW
            self.window[places] = samples.to(self.window.device)
            self.positions += len(samples)

    def step(self) -> None:
        """Trains on one batch, or waits a little if the games have been used enough."""
        self.take_arrivals()
        if self.trained + self.batch > REUSE * self.positions:
            time.sleep(0.005)
            return
        oldest = max(self.positions // 2, self.positions - WINDOW)
        places = torch.randint(oldest, self.positions, [self.batch], device=self.window.device)
        samples = self.window[places % WINDOW]
        planes, policy = samples[:, :PLANES].view(-1, 2, 6, 7), samples[:, PLANES:-2]
        half = self.batch // 2  # The game is the same in a mirror.
        planes[:half], policy[:half] = planes[:half].flip(-1), policy[:half].flip(-1)
        value = samples[:, -2:].mean(1, keepdim=True)  # The search's value steadies the result.

        guessed_policy, guessed_value = self.network(planes)
        loss = (guessed_value - value).square().mean() - (policy * guessed_policy).sum(1).mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        self.optimizer.step()
        self.trained, self.loss = self.trained + self.batch, loss.detach()

    def weights(self) -> dict[str, Any]:
        return {name: value.cpu().numpy() for name, value in self.network.state_dict().items()}


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    process = subprocess.Popen([str(word) for word in command], **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def own_daemon(options: argparse.Namespace) -> Iterator[gpud.Client]:
    with tempfile.TemporaryDirectory(prefix="gpud-") as folder:
        os.environ["GPUD_SERVER"] = socket = f"{folder}/gpud.sock"
        flags = ["--socket", socket, "--device", options.device, "--log-level", "error"]
        with running([options.build / "bin/gpud", *flags]) as daemon:
            while daemon.poll() is None:
                try:
                    client = gpud.connect()
                except gpud.UnavailableError:
                    time.sleep(0.05)
                    continue
                with client:
                    yield client
                return
    sys.exit("the daemon did not start")


def players(options: argparse.Namespace, mode: str, *more: int) -> list[str]:
    program = options.build / "examples/connect4"
    return [str(w) for w in (program, mode, NAME, options.threads, options.simulations, *more)]


def match(options: argparse.Namespace, version: int, games: int) -> list[int]:
    """The wins, draws and losses of one version."""
    output = subprocess.check_output(players(options, "match", version, games))
    return [int(count) for count in output.split()]


def train(client: gpud.Client, options: argparse.Namespace, curve: IO[str]) -> int:
    """Returns the last version."""
    on_gpu = client.status()["device"]["kind"] == "cuda"
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    network = Network(options.channels, options.blocks)
    version = client.load(
        NAME,
        export(network),
        precision="fp16" if on_gpu else "fp32",
        max_batch=256,
        persist=False,
        result_cache=64 * 2**20,
    )
    columns = ["seconds", "version", "positions", "calls", "cached_pct", "loss", "won_percent"]
    csv.writer(curve).writerow(columns)
    print(f"gpud on {client.status()['device']['name']}, PyTorch on {device}")
    print(*(f"{column:>11}" for column in columns))

    with running(players(options, "play"), stdout=subprocess.PIPE) as games:
        assert games.stdout
        trainer = Trainer(network, games.stdout, device, options.batch)
        start = next_match = time.monotonic()
        while games.poll() is None:
            seconds = time.monotonic() - start
            if seconds >= options.seconds or time.monotonic() >= next_match:
                won = 100 * match(options, version, options.games)[0] / options.games
                status, loss = client.status(), round(trainer.loss.item(), 3)
                calls, hits = status["requests"], status["cache_hits"]
                cached = round(100 * hits / (hits + status["cache_misses"]), 1)
                row = [
                    round(seconds),
                    version,
                    trainer.positions,
                    calls,
                    cached,
                    loss,
                    round(won, 1),
                ]
                csv.writer(curve).writerow(row)
                print(*(f"{cell:>11}" for cell in row), flush=True)
                if seconds >= options.seconds or won >= options.target:
                    return version
                next_match = time.monotonic() + options.match_every
            next_push = time.monotonic() + 1
            while time.monotonic() < next_push:
                trainer.step()
            version = client.push_weights(NAME, trainer.weights(), persist=False)
    sys.exit("the players have stopped")


def parse_options() -> argparse.Namespace:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--build", type=Path, default="build", help="holds bin/gpud and examples/connect4")
    add("--device", default="auto", help="gpud's device")
    add("--curve", type=Path, default="learning-curve.csv", help="gets the table that is printed")
    add("--seconds", type=float, default=240, help="the longest that it trains")
    add("--target", type=float, default=95, help="it stops once it wins this percentage")
    add("--match-every", type=float, default=5, help="seconds between matches")
    add("--games", type=int, default=200, help="in each match")
    add("--threads", type=int, default=128, help="of players")
    add("--simulations", type=int, default=64, help="for each move, of either side")
    add("--channels", type=int, default=64, help="of the network")
    add("--blocks", type=int, default=2, help="of the network")
    add("--batch", type=int, default=512, help="positions in a training step")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(1)  # The players need the cores.
    with own_daemon(options) as client, options.curve.open("w", newline="") as curve:
        version = train(client, options, curve)
        # The match that ended the training was picked for its score, so it does not count.
        wins, draws, losses = match(options, version, options.games)
    print(f"final match: version {version} won {wins}, drew {draws} and lost {losses}")


if __name__ == "__main__":
    main()
