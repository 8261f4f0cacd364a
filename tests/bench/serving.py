"""Measures a daemon: one caller's time, its start, memory and idling, and a large neighbour."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import Cases
from common import Record, load_arrays, run_callers
from harness import Daemon

IDLE_CLIENTS = 100
IDLE_SECONDS = 3
STREAM_SECONDS = 3.5


def time_gpud(
    daemon: Daemon, cases: Cases, precision: str, buffers: bool, calls: int, seconds: float
) -> Record:
    if daemon.process.poll() is not None:
        daemon.start()
    outputs = daemon.folder / "outputs.npz"
    options = ["--calls", calls, "--seconds", seconds, "--outputs", outputs]
    options += ["--buffers"] if buffers else []
    try:
        report = run_callers(daemon, cases.network, cases.path("inputs"), *options)
    except RuntimeError as error:
        if daemon.process.poll() is None:
            raise
        raise RuntimeError(f"gpud died with {daemon.process.poll()}:\n{daemon.log()}") from error
    latency = report["latency_us"]
    record = {"calls": report["calls"], "median_us": latency["median"], "p99_us": latency["p99"]}
    return record | cases.check(load_arrays(outputs), precision)


def time_start(daemon: Daemon, cases: Cases) -> Record:
    """Starts the daemon, and times it until it has answered a call."""
    inputs, start = cases.first(), time.perf_counter()
    daemon.start()
    daemon.model(cases.network).infer(inputs)
    return {"seconds": time.perf_counter() - start}


def query_mib(query: str) -> dict[str, int]:
    """nvidia-smi's rows of a key and a size, less those whose size it does not know."""
    words = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.run(words, capture_output=True, text=True, check=True, timeout=20).stdout
    rows = (line.partition(", ") for line in lines.splitlines())
    return {key: int(size) for key, _, size in rows if size.strip().isdigit()}


def cards_memory() -> Record:
    return {"mib": sum(query_mib("--query-gpu=index,memory.used").values())}


def daemon_memory(daemon: Daemon, cards_before: Record) -> Record:
    """Where the driver hides processes, the rise in the cards' total since the daemon's start."""
    own = query_mib("--query-compute-apps=pid,used_memory").get(str(daemon.pid))
    mib = own or cards_memory()["mib"] - cards_before["mib"]
    if mib <= 0:
        raise RuntimeError(f"nvidia-smi shows no memory for gpud: {mib} MiB")
    return {"megabytes": mib * 2**20 / 1e6, "source": "process" if own else "card"}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def watch_idle(daemon: Daemon, cases: Cases) -> Record:
    """Every client makes one call first."""
    for _ in range(IDLE_CLIENTS):
        daemon.connect().model(cases.network).infer(cases.first())
    time.sleep(0.1)
    batches, used = daemon.client.report("status")["batches"], cpu_seconds(daemon.pid)
    time.sleep(IDLE_SECONDS)
    return {
        "core_percent": 100 * (cpu_seconds(daemon.pid) - used) / IDLE_SECONDS,
        "batches": daemon.client.report("status")["batches"] - batches,
    }


def time_beside_stream(daemon: Daemon, small: Cases, large: Cases, calls: int) -> Record:
    def requests() -> int:
        return int(daemon.model_report(large.network)["requests"])

    outputs, before = daemon.folder / "streamed.npz", requests()
    options = ["--buffers", "--calls", 4, "--seconds", STREAM_SECONDS, "--outputs", outputs]
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(run_callers, daemon, large.network, large.path("inputs"), *options)
        while requests() < before + 2 and not stream.done():
            time.sleep(0.01)
        record = time_gpud(daemon, small, "fp16", True, calls, STREAM_SECONDS / 3)
        outlasted = not stream.done()
        record["stream"] = stream.result() | large.check(load_arrays(outputs), "fp16")
    if "failure" in record["stream"]:
        record["failure"] = record["stream"]["failure"]
    elif not outlasted:
        record["failure"] = "the stream ended before the one-row caller had made its calls"
    return record
