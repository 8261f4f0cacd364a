"""A PyTorch trainer that shares the GPU with gpud, for swapping.py.

It reads one command a line, and prints a line once that is in effect: "train" trains connect4 until
the next command, and "fill" takes all the device memory that it can get.
"""

import select
import sys

import torch

import networks

BATCH = 1024


def train() -> None:
    network = networks.build("connect4").cuda().train()
    optimizer = torch.optim.Adam(network.parameters())
    boards, steps = networks.as_tuple(networks.NETWORKS["connect4"].draw(BATCH))[0].cuda(), 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        policy, value = network(boards)
        optimizer.zero_grad()
        (value.square().mean() + policy.square().mean()).backward()
        optimizer.step()
        steps += 1
        if steps == 3:
            print("training", flush=True)


def fill(hoard: list[torch.Tensor]) -> None:
    size = 2**33
    while size >= 2**21:
        try:
            hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except RuntimeError:
            size //= 2
    print("full", flush=True)


def main() -> None:
    hoard: list[torch.Tensor] = []
    for command in sys.stdin:
        if command.strip() == "train":
            train()
        else:
            fill(hoard)


if __name__ == "__main__":
    main()
