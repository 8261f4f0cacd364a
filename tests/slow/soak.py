"""Runs clients and models that come and go, and checks that the daemon's memory stays flat.

It needs build/bin on PATH. It reads only the daemon's own memory, so others may use the GPU
meanwhile. It exits with 1 if an answer is wrong, a counter does not return to its baseline, or
either memory rises. With --leak the daemon leaks, and so the run must fail.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

from harness import Client, Daemon, GpudError, assert_close, make_model, node, normal, tensor
from harness.device import DeviceCall, DeviceTensor
from harness.programs import PATIENCE_S
from harness.state import State

MIB = 2**20
WIDTH = 64
SESSIONS = 4  # Of each client that is not killed, in a round.
SETTLING_S = 20
MARKER_MIB = 346  # A rise that no other process is likely to make at the same moment.

Counters = dict[str, int]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="gpud's device (default: cuda)")
    add("--seconds", type=float, default=300, help="the least time (default: 300)")
    add("--rounds", type=int, default=12, help="the least rounds (default: 12)")
    add("--rise", type=float, default=16, help="the MiB that a memory may rise (default: 16)")
    add("--leak", action="store_true", help="run gpud-faulty, which leaks 2 MiB with each plan")
    return parser.parse_args()


WEIGHTS = normal(0, WIDTH, WIDTH)


def dense() -> onnx.ModelProto:
    ports = [tensor("x", ["n", WIDTH])], [tensor("y", ["n", WIDTH])]
    return make_model([node("MatMul", "x w", "y")], *ports, {"w": WEIGHTS})


def convolution(seed: int) -> onnx.ModelProto:
    ports = [tensor("x", ["n", 8, "height", 8])], [tensor("y", ["n", 16, "height", 8])]
    layers = [node("Conv", "x w", "h", pads=[1] * 4), node("Relu", "h", "y")]
    return make_model(layers, *ports, {"w": normal(seed, 16, 8, 3, 3)})


def session(server: Path, seed: int) -> None:
    """One connection's life. It leaves a tensor, a state, a buffer and some calls behind."""
    draw = random.Random(seed)
    x = normal(seed, draw.choice([1, 30, 5000]), WIDTH)
    with Client(server, shared_memory=draw.random() < 0.7) as client:
        model, buffer = client.model("dense"), client.buffer(x.shape)
        buffer[:] = x
        assert_close(model.infer({"x": buffer})["y"], x @ WEIGHTS)
        DeviceTensor(client, draw.randrange(40 * MIB))
        with DeviceTensor(client, 2 * x.nbytes + 4) as held:
            y = held.view(x.shape, x.nbytes + draw.choice([0, 4]))
            DeviceCall(model, {"x": held.upload(x)}, {"y": y}).run()
            assert_close(held.download(y), x @ WEIGHTS)
        state = State(model, {"y": "x"}, len(x))
        state.step({"x": x})
        state.step({})
        assert_close(state.read("x"), x @ WEIGHTS @ WEIGHTS)
        try:
            images = {"x": normal(seed, 2, 8, draw.choice([4, 6]), 8)}
            client.model("conv").infer(images)
            computed, cached = (client.model("snapshot").infer(images)["y"] for _ in range(2))
            assert_close(cached, computed)
        except GpudError as error:
            if error.status != "not_found":
                raise
        with client.queue() as queue:
            for _ in range(8):
                queue.submit(model, {"x": x})


def run_sessions(server: Path, seed: int, count: int) -> None:
    for index in range(count):
        session(server, 1000 * seed + index)


def run_round(daemon: Daemon, seed: int) -> None:
    fork = multiprocessing.get_context("fork")
    victim, *others = clients = [
        fork.Process(target=run_sessions, args=(daemon.socket, 3 * seed + i, count), daemon=True)
        for i, count in enumerate([1000, SESSIONS, SESSIONS])
    ]
    daemon.client.load("conv", convolution(seed), persist=False, warm_up="x=1x8x4x8")
    daemon.client.snapshot("snapshot", "conv", persist=False, result_cache=MIB)
    for client in clients:
        client.start()
    daemon.client.load("conv", {"w": normal(seed + 1, 16, 8, 3, 3)}, persist=False)
    victim.join(random.Random(seed).uniform(0, 0.1))
    victim.kill()
    daemon.client.unload("conv")
    daemon.client.unload("snapshot")
    for client in clients:
        client.join(PATIENCE_S)
    if any(client.exitcode != 0 for client in others) or victim.exitcode == 1:
        sys.exit(f"FAILED: a client failed in round {seed}")


def read_counters(daemon: Daemon) -> Counters:
    status, process = daemon.client.report("status"), Path(f"/proc/{daemon.pid}")
    return {
        **{key: status["pool"][key] for key in ("used_bytes", "reserved_bytes", "tensor_bytes")},
        **{key: status[key] for key in ("pinned_bytes", "connections")},
        "descriptors": len(list((process / "fd").iterdir())),
        "shared mappings": (process / "maps").read_text().count("/memfd:gpud-"),
    }


def settle(daemon: Daemon, baseline: Counters) -> Counters:
    deadline = time.monotonic() + SETTLING_S
    while (now := read_counters(daemon)) != baseline and time.monotonic() < deadline:
        time.sleep(0.02)
    return now


def find_baseline(daemon: Daemon) -> Counters:
    """The counters at rest after one round, since a GPU's libraries keep the descriptors that they
    open on first use."""
    run_round(daemon, 0)
    earlier = None
    while (now := read_counters(daemon)) != earlier:
        earlier = now
        time.sleep(0.5)
    return now


def device_mib_by_process() -> dict[str, int]:
    query = ["--query-compute-apps=gpu_uuid,pid,used_memory", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=PATIENCE_S)
        return {key: int(mib) for key, mib in re.findall(r"^(.*), (\d+)$", text, re.MULTILINE)}
    return {}


def find_on_gpu(daemon: Daemon) -> str | None:
    """In a container, the driver knows the daemon by another number. So it is made to stand out."""
    for _ in range(3):
        before = device_mib_by_process()
        with DeviceTensor(daemon.client, MARKER_MIB * MIB):
            after = device_mib_by_process()
        for key, mib in after.items():
            if abs(mib - before.get(key, 0) - MARKER_MIB) <= 4:
                return key
        time.sleep(0.5)
    return None


def is_flat(name: str, mibs: list[float], most_rise: float) -> bool:
    third = len(mibs) // 3
    first, last = statistics.median(mibs[:third]), statistics.median(mibs[-third:])
    flat = last - first <= most_rise
    print(f"{name} through the run:", *(f"{mib:.0f}" for mib in mibs[:: len(mibs) // 12 + 1]))
    print(f"{name}: {first:,.1f} MiB, then {last:,.1f} MiB: {'flat' if flat else 'RISES'}")
    return flat


def soak(daemon: Daemon, arguments: argparse.Namespace) -> bool:
    on_gpu = daemon.client.report("status")["device"]["kind"] != "cpu"
    process = find_on_gpu(daemon) if on_gpu else None
    baseline, began = find_baseline(daemon), time.monotonic()
    host: list[float] = []
    device: list[float] = []
    for seed in itertools.count(1):
        run_round(daemon, seed)
        if (now := settle(daemon, baseline)) != baseline:
            print(f"after round {seed}: {now}\nat the baseline: {baseline}")
            return False
        host.append(daemon.memory_bytes() / MIB)
        if process:
            device.append(device_mib_by_process()[process])
        if seed >= max(arguments.rounds, 3) and time.monotonic() - began >= arguments.seconds:
            break
    print(f"{len(host)} rounds in {time.monotonic() - began:.0f} s, each ending at {baseline}")
    if on_gpu and not process:
        print("device memory: NOT MEASURED, since nvidia-smi does not show it by process")
    verdicts = [is_flat("host memory", host, arguments.rise)]
    verdicts += [is_flat("device memory", device, arguments.rise)] if process else []
    return all(verdicts)


def main() -> int:
    arguments = parse_arguments()
    leaky: dict[str, Any] = {"program": "gpud-faulty", "env": {"GPUD_FAULTY_LEAKS": "1"}}
    options = leaky if arguments.leak else {}
    with Daemon({"dense": dense()}, device=arguments.device, **options) as daemon:
        passed = soak(daemon, arguments)
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
