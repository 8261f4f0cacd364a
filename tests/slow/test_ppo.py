"""The PPO example, alone and on Ray. It needs torch, onnxscript, gymnasium and ray.

PATH=build/bin:$PATH pytest tests/slow/test_ppo.py
"""

import os
import re
import subprocess
import sys

import pytest

from harness.programs import ROOT, find_python_package

pytest.importorskip("gymnasium")
LIMIT_S = 900


def run(*command, **variables):
    env = os.environ | {"PYTHONPATH": str(find_python_package())} | variables
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=LIMIT_S)
    print(done.stdout)
    assert done.returncode == 0
    return [int(score) for score in re.findall(r"^update \d+: score (\d+)", done.stdout, re.M)]


def test_the_example_learns_cartpole():
    scores = run(sys.executable, ROOT / "client/examples/ppo/ppo.py", "--actors", "2")
    assert scores[0] < 50 and scores[-1] >= 475


def test_two_ray_nodes_go_on_after_a_daemon_is_killed(tmp_path):
    pytest.importorskip("ray")
    only_loopback = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        'ip link set lo up; exec "$@"',
        "sh",
    ]
    scores = run(
        *only_loopback,
        *(sys.executable, ROOT / "tests/slow/ray_cluster.py"),
        HOME=str(tmp_path),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray then seeks no address but 127.0.0.1.
    )
    assert len(scores) > 2 and scores[-1] >= 150
