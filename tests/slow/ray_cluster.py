"""Runs on a local Ray cluster of two nodes. test_ppo.py starts it where there is only loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import gpud.ray

EXAMPLE = Path(__file__).resolve().parents[2] / "client/examples/ppo/ppo_ray.py"
X = np.ones((1, 4), np.float32)


class Caller:
    def __init__(self, cluster: gpud.ray.Cluster) -> None:
        self.client = cluster.connect()
        self.model = self.client.model("net")

    def call(self) -> tuple[Any, int]:
        return self.model(X), self.client.status()["pid"]


def assert_persisted(cluster: gpud.ray.Cluster) -> None:
    """A daemon that restarts itself after a GPU fault has only its state directory."""
    (daemon,) = cluster._own_daemons()
    version = cluster.connect().models()[0]["version"]
    assert (Path(daemon.address).resolve().parent / f"state/versions/net/{version}.onnx").exists()


def check_restarts(nodes: list[Any]) -> None:
    """Each node has its own daemon, whose first answer after a kill is from the newest weights."""
    net = torch.nn.Linear(4, 2)

    def daemons_that_match() -> list[int]:
        answers = ray.get([caller.call.remote() for caller in callers])
        for y, _ in answers:
            np.testing.assert_allclose(y, net(torch.from_numpy(X)).detach(), atol=1e-6)
        return [pid for _, pid in answers]

    try:
        gpud.ray.serve(precision="fp12")
    except gpud.InvalidError as error:
        assert "fp12" in str(error)
    else:
        raise AssertionError("a wrong setting was taken")

    with gpud.ray.serve() as cluster:
        cluster.push("net", net, X)
        strategies = [NodeAffinitySchedulingStrategy(node.node_id, soft=False) for node in nodes]
        remote = ray.remote(Caller)
        callers = [remote.options(scheduling_strategy=s).remote(cluster) for s in strategies]
        assert len(set(daemons_that_match())) == 2
        for victim, pushes_while_down in ((1, False), (1, True), (0, True)):
            net.bias.data += 1
            cluster.push("net", net, persist=False)
            before = daemons_that_match()
            assert_persisted(cluster)
            os.kill(before[victim], signal.SIGKILL)
            if pushes_while_down:
                net.bias.data += 1
                cluster.push("net", net)
            after = daemons_that_match()
            assert after[victim] != before[victim] and after[1 - victim] == before[1 - victim]
    assert not any(Path(f"/proc/{pid}").exists() for pid in after)


def check_example(address: str) -> None:
    """It goes on, and learns, after a daemon that its actors were using is killed."""
    command = [sys.executable, str(EXAMPLE), "--actors", "2", "--target", "150"]
    earlier, killed = set(Path("/tmp").glob("gpud-ray-*")), None
    env = os.environ | {"RAY_ADDRESS": address}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as example:
        for line in example.stdout or ():
            print(line, end="", flush=True)
            if line.startswith("update 2:"):
                folders = set(Path("/tmp").glob("gpud-ray-*")) - earlier
                statuses = [gpud.connect(folder / "gpud.sock").status() for folder in folders]
                assert len(statuses) == 2 and all(s["requests"] > 1000 for s in statuses)
                os.kill(killed := statuses[0]["pid"], signal.SIGKILL)
    assert killed and example.returncode == 0


def main() -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    cluster = Cluster()
    try:
        options = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
        nodes = [cluster.add_node(include_dashboard=False, **options) for _ in range(2)]
        ray.init(address=cluster.address)
        check_restarts(nodes)
        ray.shutdown()
        check_example(cluster.address)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
