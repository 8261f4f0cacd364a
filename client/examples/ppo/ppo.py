"""PPO on a gymnasium environment with discrete actions.

The actors are processes that share one daemon, and need neither a copy of the network nor a GPU
context. The learner trains on their rollouts and pushes its weights.

    pip install gymnasium torch onnx onnxscript
    python ppo.py --actors 8
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import gpud

DISCOUNT, TRACE_DECAY, CLIP = 0.99, 0.95, 0.2
STEPS_PER_UPDATE, EPOCHS, MINIBATCH = 2048, 10, 256


def mlp(inputs: int, outputs: int) -> Any:
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


class Policy(nn.Module):
    def __init__(self, observations: int, actions: int) -> None:
        super().__init__()
        self.actor, self.critic = mlp(observations, actions), mlp(observations, 1)

    def forward(self, obs: Any, action: Any = None) -> dict[str, Any]:
        choice = torch.distributions.Categorical(logits=self.actor(obs))
        action = choice.sample() if action is None else action
        value = self.critic(obs)[:, 0]
        return {"action": action, "log_prob": choice.log_prob(action), "value": value}


class Rollout(NamedTuple):
    columns: list[Any]  # Observations, actions, log-probabilities, advantages and values.
    scores: list[float]  # Of the episodes that ended.


class Actor:
    """Steps one environment, with one call of the model for each step."""

    def __init__(self, policy: gpud.Model, env_name: str, seed: int) -> None:
        self.policy, self.env, self.score = policy, gym.make(env_name), 0.0
        self.obs, _ = self.env.reset(seed=seed)

    def rollout(self, length: int) -> Rollout:
        steps, scores = [], []
        out = self.policy(self.obs)
        for _ in range(length):
            obs, taken = self.obs, out
            self.obs, reward, failed, timed_out, _ = self.env.step(int(taken["action"]))
            self.score += float(reward)
            out = self.policy(self.obs)
            error = reward + (0 if failed else DISCOUNT * out["value"]) - taken["value"]
            steps.append((obs, taken, error, failed or timed_out))
            if failed or timed_out:
                scores.append(self.score)
                (self.obs, _), self.score = self.env.reset(), 0.0
                out = self.policy(self.obs)

        rows, advantage = [], 0.0
        for obs, taken, error, ended in reversed(steps):
            advantage = error + (0 if ended else DISCOUNT * TRACE_DECAY * advantage)
            rows.append((obs, taken["action"], taken["log_prob"], advantage, taken["value"]))
        return Rollout([np.array(column) for column in zip(*rows, strict=True)], scores)


def learn(policy: Policy, optimizer: Any, rollouts: list[Rollout]) -> None:
    device = next(policy.parameters()).device
    obs, action, old_log_prob, advantage, value = (
        torch.as_tensor(np.concatenate(parts), dtype=torch.float32, device=device)
        for parts in zip(*(rollout.columns for rollout in rollouts), strict=True)
    )
    target = advantage + value
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs), device=device).split(MINIBATCH):
            out = policy(obs[rows], action[rows])
            ratio = (out["log_prob"] - old_log_prob[rows]).exp()
            gain = torch.min(
                ratio * advantage[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[rows]
            )
            loss = 0.5 * (out["value"] - target[rows]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def train(
    policy: Policy,
    collect: Callable[[int], list[Rollout]],
    push: Callable[[], object],
    options: argparse.Namespace,
) -> bool:
    """Returns whether the mean score of an update's episodes reached the target."""
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    start = time.monotonic()
    for update in range(1, options.updates + 1):
        rollouts = collect(STEPS_PER_UPDATE // options.actors)
        scores = [score for rollout in rollouts for score in rollout.scores]
        mean = statistics.fmean(scores) if scores else float("nan")
        print(
            f"update {update}: score {mean:.0f} after {time.monotonic() - start:.0f} s", flush=True
        )
        if mean >= options.target:
            return True
        learn(policy, optimizer, rollouts)
        push()
    return False


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="PPO with actors that share gpud")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--updates", type=int, default=100, help="the most to make")
    parser.add_argument("--target", type=float, default=475, help="the mean score to stop at")
    return parser.parse_args()


def new_policy(env_name: str) -> tuple[Policy, Any]:
    """Also gives an example of its input."""
    env = gym.make(env_name)
    obs, _ = env.reset()
    return Policy(len(obs), int(env.action_space.n)), obs[None]


def act(learner: Any, policy: gpud.Model, env_name: str, seed: int) -> None:
    actor = Actor(policy, env_name, seed)
    while length := learner.recv():
        learner.send(actor.rollout(length))


def main() -> None:
    options = read_options()
    torch.set_num_threads(1)
    policy, example = new_policy(options.env)
    with gpud.serve() as client:
        client.push("policy", policy, example)

        context, pipes = multiprocessing.get_context("spawn"), []
        for seed in range(options.actors):
            ours, theirs = context.Pipe()
            arguments = (theirs, client.model("policy"), options.env, seed)
            context.Process(target=act, args=arguments, daemon=True).start()
            theirs.close()
            pipes.append(ours)

        def collect(length: int) -> list[Rollout]:
            for pipe in pipes:
                pipe.send(length)
            return [pipe.recv() for pipe in pipes]

        solved = train(policy, collect, lambda: client.push("policy", policy), options)
        for pipe in pipes:
            pipe.send(0)
    raise SystemExit(0 if solved else "the target was not reached")


if __name__ == "__main__":
    main()
