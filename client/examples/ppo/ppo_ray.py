"""ppo.py on a Ray cluster. Each actor uses the daemon of its own node.

pip install gymnasium torch onnx onnxscript ray     # and gpud, on every node
RAY_ADDRESS=auto python ppo_ray.py --actors 64
"""

import ppo
import ray
import torch

import gpud.ray


def main() -> None:
    options = ppo.read_options()
    torch.set_num_threads(1)
    policy, example = ppo.new_policy(options.env)
    ray.cloudpickle.register_pickle_by_value(ppo)  # The other nodes need not have these files.
    ray.init()

    class Actor(ppo.Actor):
        def __init__(self, cluster: gpud.ray.Cluster, seed: int) -> None:
            super().__init__(cluster.model("policy"), options.env, seed)

    with gpud.ray.serve() as cluster:
        cluster.push("policy", policy, example)
        placed = ray.remote(Actor).options(
            num_cpus=1, scheduling_strategy="SPREAD", max_restarts=-1, max_task_retries=-1
        )
        actors = [placed.remote(cluster, seed) for seed in range(options.actors)]

        def collect(length: int) -> list[ppo.Rollout]:
            return list(ray.get([actor.rollout.remote(length) for actor in actors]))

        solved = ppo.train(policy, collect, lambda: cluster.push("policy", policy), options)
    raise SystemExit(0 if solved else "the target was not reached")


if __name__ == "__main__":
    main()
